"""Bounds the work of validating a value, which is exponential where `$ref` reaches one subschema along many paths."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from puna.engine.structured_output.budget import check_budget
from puna.engine.structured_output.references import SchemaIndex
from puna.protocol import Json

MAX_EVALUATIONS = 250_000

_IN_PLACE_KEYWORDS = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
_ANY_MEMBER_KEYWORDS = (
    *("items", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
)
_SAME_VALUE = None
_ANY_MEMBER = -1


class _Edge(NamedTuple):
    member: str | int | None  # the key or index that `subschema` applies to, _ANY_MEMBER or _SAME_VALUE
    subschema: Any


def count_evaluations(index: SchemaIndex) -> int:
    """Return the most subschema evaluations along one path into a value, or the first count above MAX_EVALUATIONS.

    A recursive reference counts as zero.
    """
    counts: dict[int, Counter[str | int | None]] = {}  # by subschema identity, and then by member
    totals: dict[int, int] = {}
    pending: list[tuple[Any, list[_Edge] | None]] = [(index.root, None)]
    while pending:
        check_budget()
        node, edges = pending.pop()
        if edges is None:
            if isinstance(node, dict) and id(node) not in counts:
                counts[id(node)] = Counter()
                edges = list(_iterate_edges(node, index))
                pending += [(node, edges), *((edge.subschema, None) for edge in edges)]
            continue
        node_counts: Counter[str | int | None] = Counter({_SAME_VALUE: 1})
        for member, subschema in edges:
            check_budget()
            if member is _SAME_VALUE:
                node_counts.update(counts.get(id(subschema), ()))
            else:
                node_counts[member] += totals.get(id(subschema), 0)
        counts[id(node)] = node_counts
        named_counts = (count for member, count in node_counts.items() if member not in (_SAME_VALUE, _ANY_MEMBER))
        totals[id(node)] = node_counts[_SAME_VALUE] + node_counts[_ANY_MEMBER] + max(named_counts, default=0)
        if totals[id(node)] > MAX_EVALUATIONS:
            break
    return max(totals.values(), default=0)


def _iterate_edges(node: Json, index: SchemaIndex) -> Iterator[_Edge]:
    for keyword, value in node.items():
        if keyword in ("$ref", "$dynamicRef", "$recursiveRef") and isinstance(value, str):
            yield _Edge(_SAME_VALUE, index.resolve_reference(node, keyword))
        elif keyword in _IN_PLACE_KEYWORDS:
            yield from (_Edge(_SAME_VALUE, part) for part in (value if isinstance(value, list) else [value]))
        elif keyword in ("prefixItems", "items") and isinstance(value, list):
            yield from map(_Edge._make, enumerate(value))
        elif keyword in _ANY_MEMBER_KEYWORDS:
            yield _Edge(_ANY_MEMBER, value)
        elif keyword == "properties" and isinstance(value, dict):
            yield from map(_Edge._make, value.items())
        elif keyword in ("patternProperties", "dependentSchemas", "dependencies") and isinstance(value, dict):
            member = _ANY_MEMBER if keyword == "patternProperties" else _SAME_VALUE
            yield from (_Edge(member, part) for part in value.values())
