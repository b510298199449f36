"""Resolves `$ref` within one JSON Schema document. No other document is ever retrieved."""

from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from puna.errors import RequestError
from puna.protocol import Json

MAX_LOCATION_CHARACTERS = 20_000_000  # summed over all pointers and base URIs, each of which repeats its parent's
_DATA_KEYWORDS = ("const", "enum", "default", "examples")
_MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions", "dependencies", "dependentSchemas")


class SchemaIndex:
    """The JSON pointer and base URI of each subschema of `root`, keyed by object identity."""

    def __init__(self, root: Any, id_keyword: str = "$id") -> None:
        self.root = root
        self.subschemas: list[Json] = []
        self._locations: dict[int, tuple[str, str]] = {}
        self._resources: dict[tuple[str, str], Any] = {("", ""): root}  # by URI and anchor
        pending = [(root, "#", "", False)]
        location_length = 0
        while pending:
            node, pointer, base_uri, is_map = pending.pop()
            if isinstance(node, dict) and not is_map:
                base_uri = self._register_subschema(node, pointer, base_uri, id_keyword)
            is_schema = isinstance(node, dict) and not is_map
            members = node.items() if isinstance(node, dict) else enumerate(node if isinstance(node, list) else ())
            for key, child in members:
                if not isinstance(child, dict | list) or (is_schema and key in _DATA_KEYWORDS):
                    continue
                location_length += len(pointer) + len(base_uri)
                if location_length > MAX_LOCATION_CHARACTERS:
                    raise RequestError(
                        f"the locations of the schema's subschemas total more than {MAX_LOCATION_CHARACTERS:,} "
                        "characters. Shorten its keys and `$id`s."
                    )
                segment = str(key).replace("~", "~0").replace("/", "~1")
                pending.append((child, f"{pointer}/{segment}", base_uri, is_schema and key in _MAP_KEYWORDS))

    def get_pointer(self, subschema: Any) -> str | None:
        return self._locations[id(subschema)][0] if id(subschema) in self._locations else None

    def resolve_reference(self, subschema: Json, keyword: str = "$ref") -> Any:
        """Return the target of `keyword` in `subschema`, or None if the document does not contain it."""
        _, base_uri = self._locations.get(id(subschema), ("#", ""))
        try:
            uri, fragment = _join_uri(base_uri, subschema[keyword])
            if not fragment.startswith("/"):
                return self._resources[uri, fragment]
            target = self._resources[uri, ""]
            for segment in fragment.split("/")[1:]:
                key = segment.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
        except LookupError, TypeError, ValueError:
            return None
        return target

    def _register_subschema(self, node: Json, pointer: str, base_uri: str, id_keyword: str) -> str:
        if isinstance(node.get(id_keyword), str):
            base_uri, anchor = _join_uri(base_uri, node[id_keyword])
            self._resources.setdefault((base_uri, anchor), node)
            self._resources.setdefault((base_uri, ""), node)
        for keyword in ("$anchor", "$dynamicAnchor"):
            if isinstance(node.get(keyword), str):
                self._resources.setdefault((base_uri, node[keyword]), node)
        self._locations[id(node)] = (pointer, base_uri)
        self.subschemas.append(node)
        return base_uri


def _join_uri(base_uri: str, reference: str) -> tuple[str, str]:
    """Return the absolute URI of `reference` and its decoded fragment."""
    path, _, fragment = reference.partition("#")
    try:
        # urljoin discards a base whose scheme is not hierarchical, such as `urn:`.
        return urldefrag(urljoin(base_uri, path)).url if path else base_uri, unquote(fragment)
    except ValueError:
        return path, unquote(fragment)
