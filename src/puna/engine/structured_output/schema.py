"""Rewrites a JSON Schema into the subset of keywords that llguidance compiles.

Keywords that no grammar expresses are dropped here and enforced by `validation`.
"""

import json
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from puna.engine.structured_output import lark
from puna.engine.structured_output.budget import check_budget
from puna.engine.structured_output.matchers import find_grammar_error
from puna.engine.structured_output.patterns import relax_pattern
from puna.engine.structured_output.references import SchemaIndex
from puna.engine.structured_output.schema_analysis import (
    DEFINITIONS_PREFIX,
    JSON_TYPES,
    build_exclusive_branches,
    convert_to_object,
    expand_alternatives,
    get_constants,
    get_json_type,
    iterate_subschemas,
    restrict_types,
)
from puna.protocol import Json

MAX_DEPTH = 48
MAX_TOTAL_DEPTH = 1000  # llguidance follows references on the native stack, which must not overflow
MAX_ITEMS = 4096  # a bound costs llguidance a rule for each item
MAX_OPTIONAL_PROPERTIES = 1000  # each is a candidate for the next key in llguidance's parser
MAX_EXACT_INTEGER = 2**53 - 1  # llguidance reads numbers as 64-bit floats

# The keywords to leave to the validator, in successive attempts, when llguidance cannot compile their combination.
_OBJECT_KEYWORDS = ("dependencies", "patternProperties", "minProperties", "maxProperties")
_REFERENCE_SIBLINGS = "siblings of $ref"  # llguidance cannot merge a recursive reference with other keywords
_SCALAR_KEYWORDS = ("pattern", "format", "multipleOf", "maxLength")
OMISSION_LEVELS = (
    (),
    (_REFERENCE_SIBLINGS,),
    (_REFERENCE_SIBLINGS, *_OBJECT_KEYWORDS),
    (_REFERENCE_SIBLINGS, *_OBJECT_KEYWORDS, *_SCALAR_KEYWORDS),
    (_REFERENCE_SIBLINGS, *_OBJECT_KEYWORDS, "allOf", "oneOf", "anyOf"),
)

_COUNT_KEYWORDS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_BOUND_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_PROBED_KEYWORDS = ("pattern", "format", "patternProperties", *_COUNT_KEYWORDS[::-1], *_BOUND_KEYWORDS[::-1])
_BRANCH_KEYWORDS = ("anyOf", "oneOf", "allOf")
_CONDITIONAL_KEYWORDS = ("if", "dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef")
_MAX_DEPENDENCIES = 4  # of one object; each doubles its grammar
_LLGUIDANCE_FORMATS = ("duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_MONTH_AND_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"(([1-9][0-9]{{3}}|0[1-9][0-9]{{2}}|00[1-9][0-9]|000[1-9])-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?([Zz]|[+-]{_CLOCK})"
_URI_TEXT = "([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})*"
_URI_REFERENCE = f"^{_URI_TEXT}(#{_URI_TEXT})?$"
_WEB_URL = f"^https?://[a-z0-9]+([.-][a-z0-9]+)*(:[0-9]{{1,4}})?([/?]{_URI_TEXT})?(#{_URI_TEXT})?$"
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-V[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_FORMAT_PATTERNS = {
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}[Tt]{_TIME}$",
    **dict.fromkeys(("uri", "url", "iri"), _WEB_URL),
    **dict.fromkeys(("uri-reference", "iri-reference"), _URI_REFERENCE),
    **{f"uuid{version}": _UUID.replace("V", str(version)) for version in range(1, 9)},
}


def normalize_schema(index: SchemaIndex, report_defect: Callable[[str], None], omitted: Collection[str] = ()) -> Json:
    """Return the rewritten schema, without the `omitted` keywords. References all point into `$defs`.

    A keyword that is malformed, unsatisfiable or over a limit is passed to `report_defect`, and dropped if it returns.
    """
    return _Rewriter(index, report_defect, omitted).rewrite_root()


def attach_definitions(subschema: Json, definitions: Json) -> Json:
    """Return `subschema`, a part of a normalized schema, with the `$defs` that it references."""
    used: Json = {}
    pending = [subschema]
    while pending:
        node = pending.pop()
        pending += iterate_subschemas(node)
        if "$ref" not in node:
            continue
        name = node["$ref"].removeprefix(DEFINITIONS_PREFIX)
        if name not in used:
            used[name] = definitions[name]
            pending.append(used[name])
    return subschema | {"$defs": used} if used else subschema


@lru_cache(maxsize=4096)
def _find_schema_error(schema_text: str) -> str:
    return find_grammar_error(f"start: {lark.format_json_rule(json.loads(schema_text))}")


class _Rewriter:
    def __init__(self, index: SchemaIndex, report_defect: Callable[[str], None], omitted: Collection[str]) -> None:
        self._index = index
        self._report_defect = report_defect
        self._omitted = omitted
        self._names: dict[str, str] = {}  # of definitions, by the JSON pointer of their source
        self._has_conditionals = False
        self._unique_arrays: list[Json] = []
        self._pending: list[tuple[str, Any]] = []
        self._total_depth = 0  # the sum of the depths of the definitions rewritten so far
        self._max_depth = 0  # of the current definition
        self._nodes: list[tuple[str, Json]] = []

    def rewrite_root(self) -> Json:
        root = convert_to_object(self._rewrite_subschema(self._index.root, "#", 0))
        definitions = {}
        while self._pending:
            pointer, target = self._pending.pop()
            self._total_depth += self._max_depth + 1
            self._max_depth = 0
            definitions[self._names[pointer]] = convert_to_object(self._rewrite_subschema(target, pointer, 0))
        for pointer in self._names:
            self._break_cycle(pointer, definitions)
        if not self._has_conditionals and not any(_merges_objects(node) for _, node in self._nodes):
            for _, node in self._nodes:
                _forbid_additional_properties(node)
        for node in self._unique_arrays:
            _limit_unique_items(node, definitions)
        unions = [node for _, node in self._nodes if "oneOf" in node]
        for node, branches in [(union, build_exclusive_branches(union, definitions)) for union in unions]:
            union = {"anyOf": branches or node["oneOf"]}
            del node["oneOf"]
            node |= {"allOf": [*node.get("allOf", ()), union]} if "anyOf" in node else union
        return root | {"$defs": definitions} if definitions else root

    def _break_cycle(self, pointer: str, definitions: Json) -> None:
        start = node = definitions[self._names[pointer]]
        for _ in definitions:
            if "$ref" not in node:
                return
            node = definitions[node["$ref"].removeprefix(DEFINITIONS_PREFIX)]
            if node is start:
                self._reject_keyword("$ref", pointer, "it refers only to itself")
                del start["$ref"]

    def _reject_keyword(self, keyword: str, pointer: str, reason: str) -> None:
        self._report_defect(f"`{keyword}` at {pointer}: {reason}")

    def _rewrite_subschema(self, source: Any, pointer: str, depth: int) -> Json | bool:
        check_budget()
        if isinstance(source, bool):
            return source
        if not isinstance(source, dict) or depth > MAX_DEPTH:
            reason = f"it is more than {MAX_DEPTH} levels deep" if depth > MAX_DEPTH else "a schema must be an object"
            self._reject_keyword(unquote(pointer.rpartition("/")[2]), pointer, reason)
            return {}
        self._max_depth = max(self._max_depth, depth)
        node: Json = {}
        if isinstance(source.get("$ref"), str) and _REFERENCE_SIBLINGS in self._omitted:
            try:
                return {"$ref": self._rewrite_reference(source)}
            except _InvalidKeywordError as error:
                self._reject_keyword("$ref", pointer, *error.args)
        for keyword, value in _upgrade_keywords(source):
            try:
                if keyword == "$ref":
                    node[keyword] = self._rewrite_reference(source)
                elif keyword in self._omitted and (keyword not in _BRANCH_KEYWORDS or _merges_objects(source)):
                    self._has_conditionals |= keyword in _BRANCH_KEYWORDS  # the omitted branches may name more keys
                else:
                    node |= self._rewrite_keyword(keyword, value, pointer, depth + 1)
            except _InvalidKeywordError as error:
                self._reject_keyword(keyword, pointer, *error.args)
        dependencies = [] if "dependencies" in self._omitted else _expand_dependencies(source)
        if dependencies:
            node["allOf"] = [*node.get("allOf", ()), *dependencies]
        if "patternProperties" in source and "patternProperties" in self._omitted:
            node["additionalProperties"] = True
        if source.get("uniqueItems") is True:
            self._unique_arrays.append(node)
        if _REFERENCE_SIBLINGS in self._omitted and node.keys() - {"type"} in ({"anyOf"}, {"oneOf"}, {"allOf"}):
            node.pop("type", None)  # llguidance would merge it with each reference among the branches
        self._apply_compiler_limits(node, pointer)
        self._nodes.append((pointer, node))
        return node

    def _rewrite_keyword(self, keyword: str, value: Any, pointer: str, depth: int) -> Json:
        """Return the llguidance keywords that enforce `keyword`: none for an annotation or an unknown keyword."""

        def rewrite_child(schema: Any, *segments: object) -> Json | bool:
            return self._rewrite_subschema(schema, "/".join(map(str, (pointer, keyword, *segments))), depth)

        if keyword in _CONDITIONAL_KEYWORDS:
            self._has_conditionals = True
        elif keyword in ("items", "additionalProperties"):
            return {keyword: rewrite_child(value)}
        elif keyword in ("prefixItems", *_BRANCH_KEYWORDS):
            items = _require_type(value, list, non_empty=True)
            return {keyword: [rewrite_child(item, index) for index, item in enumerate(items)]}
        elif keyword in ("properties", "patternProperties"):
            translate_key = _translate_pattern if keyword == "patternProperties" else str
            members = _require_type(value or {}, dict)
            return {keyword: {translate_key(key): rewrite_child(item, key) for key, item in members.items()}}
        elif keyword == "type":
            names = [_require_type(name, str).lower() for name in (value if isinstance(value, list) else [value])]
            if not names or not JSON_TYPES.issuperset(names):
                raise _InvalidKeywordError(f"{json.dumps(value)} is not a JSON type")
            return {keyword: list(dict.fromkeys(names))}
        elif keyword == "required":
            return {keyword: list(dict.fromkeys(_require_type(name, str) for name in _require_type(value or [], list)))}
        elif keyword == "pattern":
            if len(_require_type(value, str)) > lark.MAX_PATTERN_CHARACTERS:
                raise _InvalidKeywordError(f"it is longer than {lark.MAX_PATTERN_CHARACTERS:,} characters")
            return {keyword: _translate_pattern(value)}
        elif keyword == "format":
            return {keyword: value} if _require_type(value, str) in (*_LLGUIDANCE_FORMATS, *_FORMAT_PATTERNS) else {}
        elif keyword in _COUNT_KEYWORDS:
            return {keyword: int(min(_require_type(value, int | float), 2**31))}
        elif keyword in _BOUND_KEYWORDS:
            return _relax_bound(keyword, _require_type(value, int | float))
        elif keyword in ("enum", "const"):
            values = [value] if keyword == "const" else _require_type(value, list, non_empty=True)
            if any(map(_has_inexact_integer, values)):
                return {"anyOf": [_relax_constant(constant) for constant in values]}
            return {keyword: value}
        return {}

    def _rewrite_reference(self, subschema: Json) -> str:
        reference = _require_type(subschema["$ref"], str)
        target = self._index.resolve_reference(subschema)
        if target is None:
            raise _InvalidKeywordError(f"the schema does not contain {reference}, and no other document is retrieved")
        pointer = self._index.get_pointer(target) or reference
        if pointer not in self._names:
            if self._total_depth > MAX_TOTAL_DEPTH or len(self._names) > MAX_TOTAL_DEPTH:
                raise _InvalidKeywordError(
                    f"the depths of the schema's definitions add up to more than {MAX_TOTAL_DEPTH}"
                )
            self._names[pointer] = f"d{len(self._names)}"
            self._pending.append((pointer, target))
        return DEFINITIONS_PREFIX + self._names[pointer]

    def _apply_compiler_limits(self, node: Json, pointer: str) -> None:
        """Clamp or drop the keywords that llguidance cannot compile. Its errors name neither keyword nor pointer."""
        if "type" in node:
            node |= restrict_types(node, node["type"])
        if "string" not in node.get("type", ["string"]):
            node.pop("format", None)
        if node.get("format") in _FORMAT_PATTERNS:
            pattern = {"pattern": _FORMAT_PATTERNS[node.pop("format")]}
            if "pattern" in node and pattern["pattern"] == _WEB_URL:  # the schema may ask for another scheme
                pattern = {"pattern": _URI_REFERENCE}
            node |= {"allOf": [*node.get("allOf", ()), pattern]} if "pattern" in node else pattern
        if node.get("maxItems", 0) > MAX_ITEMS:
            node["maxItems"] = MAX_ITEMS
        if node.get("minItems", 0) > MAX_ITEMS:
            self._reject_keyword("minItems", pointer, f"the limit is {MAX_ITEMS}")
            del node["minItems"]
        if node.get("minProperties", 0) > len(node.get("required", ())) + 1:
            node["minProperties"] = len(node.get("required", ())) + 1
        if len(node.get("properties", {}).keys() - node.get("required", ())) > MAX_OPTIONAL_PROPERTIES:
            self._reject_keyword("properties", pointer, f"the limit is {MAX_OPTIONAL_PROPERTIES} optional properties")
            del node["properties"]
            node["additionalProperties"] = True
        while candidates := [keyword for keyword in _PROBED_KEYWORDS if keyword in node]:
            reason = _find_shallow_error(node)
            if not reason:
                break
            failing_keyword = next(
                (keyword for keyword in candidates if not _find_shallow_error(node, keyword)), candidates[0]
            )
            if "unsatisfiable" in reason.lower():
                self._reject_keyword(failing_keyword, pointer, reason)
            del node[failing_keyword]
            if failing_keyword == "patternProperties":
                node["additionalProperties"] = True


class _InvalidKeywordError(Exception):
    """A keyword cannot be enforced. The message is the reason."""


def _require_type(value: Any, expected_type: Any, non_empty: bool = False) -> Any:
    if not isinstance(value, expected_type) or isinstance(value, bool) or (non_empty and not value):
        raise _InvalidKeywordError(f"{json.dumps(value)[:80]} is not a valid value for this keyword")
    return value


def _translate_pattern(pattern: str) -> str:
    return lark.translate_pattern(relax_pattern(pattern), in_json=True)


def _relax_bound(keyword: str, bound: float) -> Json:
    """Return the bound, or only its sign if llguidance would round it."""
    if abs(bound) <= MAX_EXACT_INTEGER:
        return {keyword: bound}
    if keyword.lower().endswith("minimum" if bound > 0 else "maximum"):
        return {keyword: 0}
    return {}


def _has_inexact_integer(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_has_inexact_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > MAX_EXACT_INTEGER


def _relax_constant(value: Any) -> Json:
    if not _has_inexact_integer(value):
        return {"const": value}
    if isinstance(value, int):
        return {"type": ["integer"], "minimum" if value > 0 else "maximum": 0}
    return {"type": [get_json_type(value)]}


def _expand_dependencies(schema: Json) -> list[Json]:
    """Express dependent keys as unions. Keys have a fixed order, so a skipped one could not be written later."""
    unions: list[Json] = []
    for keyword in ("dependencies", "dependentRequired"):
        for key, names in schema[keyword].items() if isinstance(schema.get(keyword), dict) else ():
            if isinstance(names, list) and all(isinstance(name, str) for name in names):
                unions.append({"anyOf": [{"properties": {key: False}}, {"required": list(dict.fromkeys(names))}]})
    return unions[:_MAX_DEPENDENCIES]


def _limit_unique_items(node: Json, definitions: Json) -> None:
    """Limit a set of constants to their count: a further comma would be a dead end."""
    options = expand_alternatives(node.get("items", True), definitions)
    values = [[True, False] if option.get("type") == ["boolean"] else get_constants(option) for option in options]
    if "prefixItems" not in node and None not in values:
        value_count = len({json.dumps(value) for group in values for value in group or ()})
        node["maxItems"] = min(node.get("maxItems", MAX_ITEMS), value_count)


def _upgrade_keywords(source: Json) -> Iterator[tuple[str, Any]]:
    """Yield the keywords of `source`, with those of drafts 3 to 7 converted to draft 2020-12."""
    node = {keyword: value for keyword, value in source.items() if value is not None or keyword == "const"}
    if isinstance(node.get("items"), list):
        node["prefixItems"] = node["items"]
        node["items"] = node.get("additionalItems", True)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    if isinstance(node.get("required"), bool):
        del node["required"]
    yield from node.items()


def _find_shallow_error(node: Json, excluded_keyword: str = "") -> str:
    """Return llguidance's error for the keywords of `node` itself, ignoring its subschemas."""
    shallow = {
        key: node[key] for key in ("type", "required", *_PROBED_KEYWORDS) if key in node and key != excluded_keyword
    }
    for keyword in ("properties", "patternProperties"):
        if keyword in node and keyword != excluded_keyword:
            shallow[keyword] = dict.fromkeys(node[keyword], True)
    return _find_schema_error(json.dumps(shallow))


def _merges_objects(node: Json) -> bool:
    """Return whether `node` combines several schemas for one object, so that none of them lists all its keys."""
    source_count = len(node.get("allOf", ())) + sum(keyword in node for keyword in ("anyOf", "oneOf", "$ref"))
    has_object_keywords = any(
        keyword in node for keyword in ("properties", "required", "patternProperties", "minProperties")
    )
    return "object" in node.get("type", ["object"]) and source_count > 0 and source_count + has_object_keywords > 1


def _forbid_additional_properties(node: Json) -> None:
    """Forbid unlisted keys unless the schema mentions them: a model could otherwise generate keys indefinitely."""
    if node.get("properties") and not node.keys() & {"additionalProperties", "patternProperties", "minProperties"}:
        node["properties"] |= {key: True for key in node.get("required", ()) if key not in node["properties"]}
        node["additionalProperties"] = False
