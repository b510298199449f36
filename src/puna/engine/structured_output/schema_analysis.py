"""Static analysis of schemas from `normalize_schema`: their allowed types and constants, and their disjointness."""

from collections.abc import Iterable, Iterator
from itertools import permutations
from typing import Any

from puna.engine.structured_output.budget import check_budget
from puna.protocol import Json

DEFINITIONS_PREFIX = "#/$defs/"
JSON_TYPES = frozenset(("null", "boolean", "integer", "number", "string", "array", "object"))
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_MAX_BRANCHES = 256
_MAX_LOOKUPS = 2000


def iterate_subschemas(node: Json) -> Iterator[Json]:
    parts = [node.get("items"), node.get("additionalProperties")]
    for keyword in ("prefixItems", "anyOf", "oneOf", "allOf"):
        parts += node.get(keyword, ())
    for keyword in ("properties", "patternProperties"):
        parts += node.get(keyword, {}).values()
    return (part for part in parts if isinstance(part, dict))


def convert_to_object(schema: Json | bool) -> Json:
    """Return the object form of a boolean `schema`, which llguidance requires at the top level."""
    if isinstance(schema, dict):
        return schema
    return {} if schema else {"allOf": [False]}


def get_json_type(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def get_constants(node: Json) -> list[Any] | None:
    return [node["const"]] if "const" in node else node.get("enum")


def get_allowed_types(node: Json) -> set[str]:
    """Return the JSON types that `node` allows. If it includes `number`, it includes `integer`."""
    types = set(node.get("type", JSON_TYPES))
    if "number" in types:
        types.add("integer")
    values = get_constants(node)
    return types if values is None else types & set(map(get_json_type, values))


def restrict_types(node: Json, types: Iterable[str]) -> Json:
    """Return `node` restricted to values of `types`."""
    allowed_types = get_allowed_types({"type": types})
    # llguidance reads ["integer", "number"] as `integer`.
    node = node | {"type": sorted(allowed_types - {"integer"} if "number" in allowed_types else allowed_types)}
    allowed_values = [value for value in node.get("enum", ()) if get_json_type(value) in allowed_types]
    return node | {"enum": allowed_values} if allowed_values else node


def expand_alternatives(schema: Json | bool, definitions: Json) -> list[Json]:
    """Return schemas without a top-level reference or union. Together they allow a superset of what `schema` does."""
    expanded: list[Json] = []
    pending: list[tuple[Json, list[Json | bool]]] = [({}, [schema])]
    for _ in range(_MAX_LOOKUPS):
        if not pending:
            return expanded
        check_budget()
        merged, parts = pending.pop()
        if not parts:
            expanded.append(merged)
            continue
        part, *rest = parts
        if isinstance(part, bool):
            pending += [(merged, rest)] if part else []
            continue
        direct_keywords = {
            key: value for key, value in part.items() if key not in ("$ref", "$defs", "allOf", "anyOf", "oneOf")
        }
        rest += part.get("allOf", ())
        rest += [definitions[part["$ref"].removeprefix(DEFINITIONS_PREFIX)]] if "$ref" in part else []
        merged = _merge_schemas(merged, direct_keywords)
        branches = part.get("anyOf") or part.get("oneOf") or [True]
        pending += [(merged, [branch, *rest]) for branch in reversed(branches)]
    return [{}]


def _merge_schemas(first: Json, second: Json) -> Json:
    """Combine `required`, `type` and `properties`. For any other keyword that both have, `second` wins."""
    merged = first | second
    conflicts = {key for key in first.keys() & second.keys() if first[key] != second[key]}
    if "required" in conflicts:
        merged["required"] = list(dict.fromkeys(first["required"] + second["required"]))
    if "type" in conflicts:
        merged["type"] = sorted(get_allowed_types(first) & get_allowed_types(second))
    if "properties" in conflicts:
        merged["properties"] = first["properties"] | second["properties"]
    return merged


def build_exclusive_branches(node: Json, definitions: Json) -> list[Json] | None:
    """Return the branches of a `oneOf` as disjoint schemas, requiring a discriminator if needed. None if impossible."""
    shared = {key: node[key] for key in ("type", "required") if key in node}
    options = [expand_alternatives({"allOf": [shared, branch]}, definitions) for branch in node["oneOf"]]
    if sum(map(len, options)) > _MAX_BRANCHES:
        return None
    # Pydantic leaves a union's discriminator optional if it has a default.
    flat = [option for branch in options for option in branch]
    property_names = flat[0].get("properties", ()) if flat else ()
    discriminators = [key for key in property_names if all(_has_constants(option, key, definitions) for option in flat)]
    for required in ([], *([discriminator] for discriminator in discriminators)):
        if all(
            _are_disjoint(_merge_schemas(first, {"required": required}), second, definitions, depth=3)
            for first_options, second_options in permutations(options, 2)
            for first in first_options
            for second in second_options
        ):
            return [{"allOf": [branch, {"required": required}]} if required else branch for branch in node["oneOf"]]
    return None


def _has_constants(node: Json, key: str, definitions: Json) -> bool:
    options = expand_alternatives(node.get("properties", {}).get(key, True), definitions)
    return all(get_constants(option) is not None for option in options)


def _are_disjoint(first: Json, second: Json, definitions: Json, depth: int) -> bool:
    """Return whether types, constants, bounds or keys prove that no value of `first` is valid under `second`."""
    check_budget()
    numbers = {"integer", "number"}
    first_types, second_types = (
        types | numbers if types & numbers else types for types in map(get_allowed_types, (first, second))
    )
    common = first_types & second_types
    first_values = get_constants(first)
    second_values = get_constants(second)
    if first_values is not None and second_values is not None:
        return not any(value in second_values for value in first_values)
    if _is_range_below(first, second) or _is_range_below(second, first):
        common -= numbers
    for type_name, suffix in (("string", "Length"), ("array", "Items")):
        for shorter, longer in permutations((first, second)):
            if f"max{suffix}" in shorter and shorter[f"max{suffix}"] < longer.get(f"min{suffix}", 0):
                common -= {type_name}
    if "object" in common and depth and _has_disjoint_keys(first, second, definitions, depth):
        common -= {"object"}
    return not common


def _is_range_below(low: Json, high: Json) -> bool:
    upper_bounds = [(low[key], key != "maximum") for key in ("maximum", "exclusiveMaximum") if key in low]
    lower_bounds = [(high[key], key != "minimum") for key in ("minimum", "exclusiveMinimum") if key in high]
    return any(
        upper < lower or (upper == lower and (is_upper_exclusive or is_lower_exclusive))
        for upper, is_upper_exclusive in upper_bounds
        for lower, is_lower_exclusive in lower_bounds
    )


def _has_disjoint_keys(first: Json, second: Json, definitions: Json, depth: int) -> bool:
    first_properties = first.get("properties", {})
    second_properties = second.get("properties", {})
    is_closed = first.get("additionalProperties") is False and "patternProperties" not in first
    if is_closed and any(key not in first_properties for key in second.get("required", ())):
        return True
    return any(
        all(
            _are_disjoint(first_option, second_option, definitions, depth - 1)
            for first_option in expand_alternatives(first_properties[key], definitions)
            for second_option in expand_alternatives(second_properties[key], definitions)
        )
        for key in (*first.get("required", ()), *second.get("required", ()))
        if key in first_properties and key in second_properties
    )
