"""Detects that an incomplete JSON document has no valid completion, so that its last token can be resampled.

This is only an early rejection: it may pass a prefix that has no valid completion. The whole document is validated
when it closes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from puna.engine.structured_output.patterns import list_forbidden_prefixes
from puna.engine.structured_output.validation import SchemaValidator, has_unique_items, matches_pattern
from puna.protocol import Json

_ANNOTATIONS = {"title", "description", "$comment"}


@dataclass(frozen=True, slots=True)
class OpenContainer:
    """An unclosed array or object. `members` holds the closed members, and is never mutated."""

    members: list[Any] | Json
    key: str | None = None  # of the object member being written


@dataclass(frozen=True, slots=True)
class ScalarPrefix:
    """The start of a value. `type_name` is None if only its key has been written."""

    type_name: str | None = None
    text: str = ""


def has_valid_completion(validator: SchemaValidator, containers: Sequence[OpenContainer], leaf: Any) -> bool:
    """`leaf` is the closed value or the ScalarPrefix inside the innermost of `containers`."""
    try:
        return _PrefixCheck(validator, containers, leaf).check_schema(validator.index.root, 0, False)
    except RecursionError:
        return True


class _PrefixCheck:
    def __init__(self, validator: SchemaValidator, containers: Sequence[OpenContainer], leaf: Any) -> None:
        self._validator = validator
        self._containers = containers
        self._leaf = leaf
        self._results: dict[tuple[int, int, bool], bool] = {}

    def check_schema(self, schema: Any, depth: int, in_union: bool) -> bool:
        """Check the value at `depth`. With `in_union`, its earlier members are checked too: they select the branch."""
        if not isinstance(schema, dict):
            return schema is not False
        if depth == len(self._containers) and not isinstance(self._leaf, ScalarPrefix):
            return self._validator.matches_subschema(schema, self._leaf)
        key = (id(schema), depth, in_union)
        if key not in self._results:
            self._results[key] = True  # terminates reference cycles
            self._results[key] = self._check_open_value(schema, depth, in_union)
        return self._results[key]

    def _check_open_value(self, schema: Json, depth: int, in_union: bool) -> bool:
        if "$ref" in schema:
            if not self.check_schema(self._validator.index.resolve_reference(schema), depth, in_union):
                return False
            if self._validator.ignores_reference_siblings:
                return True
        if depth == len(self._containers):
            passes = _check_scalar_prefix(schema, self._leaf)
        elif isinstance(members := self._containers[depth].members, list):
            passes = self._check_array(schema, members, depth, in_union)
        else:
            passes = self._check_object(schema, members, depth, in_union)
        unions = [schema[keyword] for keyword in ("anyOf", "oneOf") if keyword in schema]
        return (
            passes
            and all(self.check_schema(part, depth, in_union) for part in schema.get("allOf", ()))
            and all(any(self.check_schema(branch, depth, True) for branch in union) for union in unions)
        )

    def _check_array(self, schema: Json, items: list[Any], depth: int, in_union: bool) -> bool:
        if not _allows_type(schema, "array"):
            return False
        closes_item = depth == len(self._containers) - 1 and not isinstance(self._leaf, ScalarPrefix)
        if closes_item and schema.get("uniqueItems") and not has_unique_items([*items, self._leaf]):
            return False
        return self.check_schema(_get_item_schema(schema, len(items)), depth + 1, in_union)

    def _check_object(self, schema: Json, members: Json, depth: int, in_union: bool) -> bool:
        key = self._containers[depth].key
        assert key is not None
        matches = self._validator.matches_subschema
        keys = {*members, key}
        if not _allows_type(schema, "object") or len(keys) > schema.get("maxProperties", len(keys)):
            return False
        if not matches(schema.get("propertyNames", True), key) or _is_satisfied_by_keys(schema.get("not"), keys):
            return False
        if sum(_is_satisfied_by_keys(branch, keys) for branch in schema.get("oneOf", ())) > 1:
            return False
        if in_union and not all(
            matches(part, value) for name, value in members.items() for part in _iterate_member_schemas(schema, name)
        ):
            return False
        return all(self.check_schema(part, depth + 1, in_union) for part in _iterate_member_schemas(schema, key))


def _get_item_schema(schema: Json, index: int) -> Any:
    if isinstance(schema.get("items"), list):
        prefix = schema["items"]
        rest = schema.get("additionalItems", True)
    else:
        prefix = schema.get("prefixItems", ())
        rest = schema.get("items", True)
    return prefix[index] if isinstance(prefix, list) and index < len(prefix) else rest


def _iterate_member_schemas(schema: Json, key: str) -> Iterator[Any]:
    parts = [part for pattern, part in schema.get("patternProperties", {}).items() if matches_pattern(pattern, key)]
    if key in schema.get("properties", ()):
        parts.append(schema["properties"][key])
    yield from parts or [schema.get("additionalProperties", True)]


def _is_satisfied_by_keys(schema: Any, keys: set[str]) -> bool:
    """Return whether every object that has `keys` is valid under `schema`."""
    return isinstance(schema, dict) and schema.keys() - _ANNOTATIONS == {"required"} and keys >= set(schema["required"])


def _list_types(schema: Json) -> list[str]:
    types = schema.get("type", [])
    return [types] if isinstance(types, str) else types


def _allows_type(schema: Json, type_name: str) -> bool:
    types = _list_types(schema)
    return not types or type_name in types or (type_name == "number" and "integer" in types)


def _check_scalar_prefix(schema: Json, prefix: ScalarPrefix) -> bool:
    if prefix.type_name is None:
        return True
    if not _allows_type(schema, prefix.type_name):
        return False
    if prefix.type_name == "number":
        return _check_number_prefix(schema, prefix.text)
    forbidden = list_forbidden_prefixes(schema.get("pattern", ""))
    return not any(matches_pattern(pattern, prefix.text) for pattern in forbidden)


def _check_number_prefix(schema: Json, text: str) -> bool:
    """Check integer constants and bounds exactly: llguidance reads them as 64-bit floats."""
    constants = [schema["const"]] if "const" in schema else schema.get("enum")
    if constants is not None:
        return any(isinstance(value, float) or str(value).startswith(text) for value in constants)
    types = _list_types(schema)
    if "integer" not in types or "number" in types or not text.removeprefix("-").isdigit():
        return True
    lower_bounds = [schema["minimum"]] if "minimum" in schema else []
    upper_bounds = [schema["maximum"]] if "maximum" in schema else []
    if type(schema.get("exclusiveMinimum")) in (int, float):
        lower_bounds.append(schema["exclusiveMinimum"] // 1 + 1)
    if type(schema.get("exclusiveMaximum")) in (int, float):
        upper_bounds.append(-(-schema["exclusiveMaximum"] // 1) - 1)
    if text.startswith("-"):
        lower_bounds, upper_bounds = [-bound for bound in upper_bounds], [-bound for bound in lower_bounds]
    # Each appended digit maps the interval of reachable magnitudes [low, high] to [10 low, 10 high + 9].
    low = high = abs(int(text))
    while low and any(high < bound for bound in lower_bounds):
        low = low * 10
        high = high * 10 + 9
    return all(low <= bound for bound in upper_bounds) and all(high >= bound for bound in lower_bounds)
