"""A tool's parameter schema, prepared for the grammar and for the validator."""

from decimal import Decimal
from typing import Any

from puna.engine.structured_output.dialects import normalize_dialect
from puna.engine.structured_output.references import SchemaIndex
from puna.engine.structured_output.schema import OMISSION_LEVELS, normalize_schema
from puna.engine.structured_output.validation import SchemaValidator
from puna.errors import RequestError
from puna.protocol import Json


class Tool:
    """A defect in the schema raises RequestError if `strict`. Otherwise it sets `warning` and clears `validator`."""

    def __init__(self, name: str, parameters: Json, strict: bool) -> None:
        self.name = name
        self.strict = strict
        self.warning = ""
        self.validator: SchemaValidator | None = None
        self._subject = f"the schema of the tool {name!r}"
        self._omission_level = 0
        parameters = parameters or {"properties": {}}
        if parameters.get("properties") in ({}, []) and not parameters.get("required"):
            parameters = {"additionalProperties": False} | parameters | {"properties": {}}
        if not strict:
            parameters = normalize_dialect(parameters, applies_nullable=True)
        try:
            self.validator = SchemaValidator(parameters, self._subject)
            self._index = self.validator.index
        except RequestError as error:
            if strict:
                raise
            self.warning = f"{error} Until then, its arguments are not validated."
            self._index = SchemaIndex(parameters)
        self.parameters = parameters
        self.grammar_schema = normalize_schema(self._index, self.report_defect)

    def accepts_arguments(self, arguments: Json) -> bool:
        return self.validator is None or self.validator.is_valid(_convert_floats(arguments))

    def report_defect(self, defect: str) -> None:
        if self.strict:
            raise RequestError(f"{self._subject} cannot be enforced: {defect}.")
        self.validator = None
        self.warning = f"{self._subject} cannot be enforced: {defect}. Its arguments are not validated."

    def relax_grammar(self, cause: str) -> bool:
        """Leave more keywords to the validator after the compile error `cause`. Return whether another try remains."""
        self._omission_level += 1
        if self._omission_level == len(OMISSION_LEVELS):
            self.discard_grammar(cause)
            return False
        self.grammar_schema = normalize_schema(self._index, self.report_defect, OMISSION_LEVELS[self._omission_level])
        return True

    def discard_grammar(self, cause: str) -> None:
        self.report_defect(cause)
        self.grammar_schema = {}


def _convert_floats(value: Any) -> Any:
    """Return `value` with each float as a Decimal of the digits that the model wrote."""
    if isinstance(value, list):
        return list(map(_convert_floats, value))
    if isinstance(value, dict):
        return {key: _convert_floats(member) for key, member in value.items()}
    return Decimal(repr(value)) if isinstance(value, float) else value
