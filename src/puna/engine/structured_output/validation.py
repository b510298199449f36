"""Validation against the user's original JSON Schema, by jsonschema-rs, which shares no code with llguidance."""

import json
import re
from functools import lru_cache
from typing import Any, NamedTuple

import jsonschema_rs

from puna.engine.structured_output.dialects import normalize_dialect
from puna.engine.structured_output.references import SchemaIndex
from puna.engine.structured_output.simple_schema import is_simple_schema
from puna.engine.structured_output.trial import run_trial
from puna.engine.structured_output.validation_cost import MAX_EVALUATIONS, count_evaluations
from puna.errors import RequestError

# Patterns without look-around or back-references match in linear time. The others fail at this backtrack limit.
_OPTIONS: dict[str, Any] = {
    "offline": True,
    "validate_formats": True,
    "ignore_unknown_formats": True,
    "pattern_options": jsonschema_rs.FancyRegexOptions(backtrack_limit=100_000),
}
_DRAFTS = {
    "2020-12": "https://json-schema.org/draft/2020-12/schema",
    "2019-09": "https://json-schema.org/draft/2019-09/schema",
    "draft-07": "http://json-schema.org/draft-07/schema#",
    "draft-06": "http://json-schema.org/draft-06/schema#",
    "draft-04": "http://json-schema.org/draft-04/schema#",
}
_UNIQUE_ITEMS = jsonschema_rs.validator_for({"uniqueItems": True})


class _CompiledSchema(NamedTuple):
    draft: str
    root: Any
    root_validator: jsonschema_rs.Validator
    validators: jsonschema_rs.ValidatorMap  # by JSON pointer


def compile_validators(schema: Any) -> _CompiledSchema:
    """Compile `schema` under the first draft that accepts it. Raises ValueError if none does."""
    errors = []
    for draft in _list_candidate_drafts(schema):
        root = schema | {"$schema": _DRAFTS[draft]} if isinstance(schema, dict) else schema
        try:
            root_validator = jsonschema_rs.validator_for(root, **_OPTIONS)
            return _CompiledSchema(draft, root, root_validator, jsonschema_rs.validator_map_for(root, **_OPTIONS))
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            errors.append(error)
    raise ValueError(_describe_error(errors[0]))


class SchemaValidator:
    """Validates values against a schema and its subschemas. Raises RequestError if the schema is invalid."""

    def __init__(self, schema: Any, subject: str = "the schema") -> None:
        schema = normalize_dialect(schema)
        if not is_simple_schema(schema):
            run_trial("compile_schema", json.dumps(schema))
        try:
            compiled = compile_validators(schema)
        except ValueError as error:
            raise RequestError(f"{subject} is not a valid JSON Schema: {error}. Correct it.") from None
        self._root_validator = compiled.root_validator
        self._validators = compiled.validators
        self.index = SchemaIndex(compiled.root, "id" if compiled.draft == "draft-04" else "$id")
        if count_evaluations(self.index) > MAX_EVALUATIONS:
            raise RequestError(
                f"{subject} needs more than {MAX_EVALUATIONS:,} subschema evaluations to validate one value. "
                "Remove repeated `$ref`s from its `allOf`, `anyOf` and `oneOf`."
            )
        self.ignores_reference_siblings = compiled.draft.startswith("draft-")
        self.has_look_ahead = any("(?!" in str(node.get("pattern")) for node in self.index.subschemas)

    def is_valid(self, value: Any) -> bool:
        return self._root_validator.is_valid(value)

    def matches_subschema(self, subschema: Any, value: Any) -> bool:
        """Return whether `value` is valid under `subschema`, a node of `index.root`. True if that is unknown."""
        if isinstance(subschema, bool):
            return subschema
        pointer = self.index.get_pointer(subschema)
        validator = self._validators.get(pointer) if pointer else None
        return validator is None or validator.is_valid(value)


def has_unique_items(items: list[Any]) -> bool:
    return _UNIQUE_ITEMS.is_valid(items)


def matches_pattern(pattern: str, text: str) -> bool:
    validator = _compile_pattern(pattern)
    return validator is not None and validator.is_valid(text)


@lru_cache(maxsize=1024)
def _compile_pattern(pattern: str) -> jsonschema_rs.Validator | None:
    try:
        return jsonschema_rs.validator_for({"pattern": pattern}, **_OPTIONS)
    except ValueError:
        return None


def _list_candidate_drafts(schema: Any) -> list[str]:
    """Return the draft that `$schema` names. Without one, the newest draft that the schema conforms to applies."""
    declared = str(schema.get("$schema")) if isinstance(schema, dict) else ""
    return [draft for draft in _DRAFTS if draft in declared] or list(_DRAFTS)


def _describe_error(error: Exception) -> str:
    message = re.sub(r"\s+", " ", getattr(error, "message", str(error)))[:300].rstrip(".")
    path = getattr(error, "instance_path", None)
    return f"`{path[-1]}` at {'/'.join(map(str, ['#', *path[:-1]]))}: {message}" if path else message
