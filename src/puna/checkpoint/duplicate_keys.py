"""Resolves duplicate GGUF keys by choosing the value that is consistent with the tensors and the vocabulary."""

import math
import re
from itertools import product

from puna.errors import ModelFileError, PunaError
from puna.formats.gguf import GgufSet, Metadata, MetadataValue, keys
from puna.models.build import build_graph
from puna.models.gguf_compat import translate_legacy_gguf
from puna.tokenizer import Tokenizer
from puna.tokenizer.vocabulary import TokenType

MAX_COMBINATIONS = 32

_DESCRIPTIVE_KEY = re.compile(r"general\.(?!architecture$|type$)|quantize\.")
_TOKEN_ID_KEY = re.compile(r"tokenizer\.ggml\.(\w+)_token_id")
_START_PATTERN = r"\[cls\]|<s>|bos|begin|start"
_END_PATTERN = r"\[sep\]|</s>|eos|end|eot"
# The usual text of each special token. "seperator" is the spelling in llama.cpp's key.
_TOKEN_PATTERNS = {
    **dict.fromkeys(("bos", "cls"), _START_PATTERN),
    **dict.fromkeys(("eos", "eot", "seperator", "separator"), _END_PATTERN),
    **{"unknown": "unk", "padding": "pad", "mask": "mask"},
}


def resolve_duplicate_keys(gguf: GgufSet) -> tuple[Metadata, tuple[str, ...]]:
    """Return metadata with one value per key, and a note for each conflict. Raise if a conflict is ambiguous."""
    conflicts = gguf.parts[0].conflicts
    if not conflicts:
        return gguf.metadata, ()
    candidates = {key: _filter_plausible_values(gguf.metadata, key, values) for key, values in conflicts.items()}
    for key, values in candidates.items():
        if not values or math.prod(map(len, candidates.values())) > MAX_COMBINATIONS:
            raise _build_ambiguous_key_error(gguf, key)
    combinations = [dict(zip(candidates, values, strict=True)) for values in product(*candidates.values())]
    if len(combinations) > 1:
        consistent = [combination for combination in combinations if _is_consistent(gguf, gguf.metadata | combination)]
        combinations = consistent or combinations
    for key in candidates:
        if len({combination[key] for combination in combinations}) > 1:
            raise _build_ambiguous_key_error(gguf, key)
    notes = (
        f"duplicate key {key} has the values {_format_values(conflicts[key])}; using {value}."
        for key, value in combinations[0].items()
    )
    return gguf.metadata | combinations[0], tuple(notes)


def _filter_plausible_values(metadata: Metadata, key: str, values: list[MetadataValue]) -> list[MetadataValue]:
    """Narrow the `values` of a special token id to tokens that exist, are special and have the usual text."""
    if _DESCRIPTIVE_KEY.match(key):
        return values[:1]  # These keys do not affect inference.
    role = _TOKEN_ID_KEY.fullmatch(key)
    if not role or not metadata.get_length(keys.TOKENS):
        return values
    tokens = metadata[keys.TOKENS]
    values = [value for value in values if type(value.decoded) is int and 0 <= value.decoded < len(tokens)]
    if metadata.get_length("tokenizer.ggml.token_type") == len(tokens):
        types = metadata["tokenizer.ggml.token_type"]
        values = [value for value in values if types[value.decoded] != TokenType.NORMAL] or values
    pattern = _TOKEN_PATTERNS.get(role[1], "")
    return [value for value in values if re.search(pattern, str(tokens[value.decoded]).lower())] or values


def _is_consistent(gguf: GgufSet, metadata: Metadata) -> bool:
    """Return whether `metadata` builds a valid graph and has one token per embedding row."""
    try:
        normalized, tensors = translate_legacy_gguf(metadata, gguf.tensors)
        build_graph(normalized, tensors)
        return (
            keys.TOKEN_EMBD_WEIGHT not in tensors
            or len(Tokenizer.from_gguf(normalized)) == tensors[keys.TOKEN_EMBD_WEIGHT].row_count
        )
    except PunaError:
        return False


def _format_values(values: list[MetadataValue]) -> str:
    return " and ".join(map(str, values[:4]))


def _build_ambiguous_key_error(gguf: GgufSet, key: str) -> ModelFileError:
    first_part = gguf.parts[0]
    return ModelFileError(
        f"{first_part.path}: duplicate key {key} has the values {_format_values(first_part.conflicts[key])}, and the "
        f"rest of the file does not determine which is correct. Choose with `puna repair FILE OUT --set {key}=VALUE`."
    )
