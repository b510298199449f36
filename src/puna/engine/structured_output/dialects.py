"""Translates the nonstandard keywords that clients emit into JSON Schema that the validator accepts."""

import json
from typing import Any

from puna.engine.structured_output.lark import normalize_pattern
from puna.engine.structured_output.references import SchemaIndex
from puna.protocol import Json


def normalize_dialect(schema: Any, *, applies_nullable: bool = False) -> Any:
    """Return a copy of `schema` without null keywords, upper-case types, a boolean `required` or lenient patterns.

    `applies_nullable` also translates OpenAPI's `nullable`, which JSON Schema ignores.
    """
    index = SchemaIndex(json.loads(json.dumps(schema)))
    for node in index.subschemas:
        _normalize_subschema(node)
        if applies_nullable and node.get("nullable") is True and isinstance(node.get("type"), str):
            node["type"] = list(dict.fromkeys([node["type"], "null"]))
    return index.root


def _normalize_subschema(node: Json) -> None:
    for keyword in [keyword for keyword, value in node.items() if value is None and keyword != "const"]:
        del node[keyword]
    required = node.get("required")
    if isinstance(required, bool):
        del node["required"]
    elif isinstance(required, list) and all(isinstance(key, str) for key in required):
        node["required"] = list(dict.fromkeys(required))
    if isinstance(node.get("type"), str):
        node["type"] = node["type"].lower()
    if isinstance(node.get("pattern"), str):
        node["pattern"] = normalize_pattern(node["pattern"])
    if isinstance(patterns := node.get("patternProperties"), dict):
        node["patternProperties"] = {normalize_pattern(pattern): member for pattern, member in patterns.items()}
