"""Recognizes the JSON Schemas whose compile cost is bounded by their size, so that they need no trial process."""

import json
from typing import Any

MAX_SIMPLE_CHARACTERS = 4096
_ANNOTATIONS = frozenset(("$schema", "$comment", "title", "description", "default", "examples"))


def is_simple_schema(schema: Any) -> bool:
    """Return whether `schema` is small, and has no keyword that makes a compiler expand or copy anything.

    This is an allowlist. It excludes references, patterns, formats, counts, numbers and intersections of subschemas.
    """
    if len(json.dumps(schema)) > MAX_SIMPLE_CHARACTERS:
        return False
    pending = [schema]
    while pending:
        node = pending.pop()
        if isinstance(node, bool):
            continue
        if not isinstance(node, dict):
            return False
        keywords = node.keys() - _ANNOTATIONS
        for keyword in keywords:
            match keyword, node[keyword]:
                case "properties", dict(properties):
                    pending += properties.values()
                case "items", items:
                    pending.append(items)
                case "anyOf", list(branches) if len(keywords) == 1:  # a sibling would be copied into every branch
                    pending += branches
                case "enum" | "required", list(values) if all(isinstance(value, str | None) for value in values):
                    pass
                case "type", list(names) if all(names.count(name) == 1 for name in names):
                    pass
                # An `additionalProperties` subschema would be copied for every required key.
                case ("type" | "const", str()) | ("additionalProperties", bool()):
                    pass
                case _:
                    return False
    return True
