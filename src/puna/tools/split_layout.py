"""The single-file layouts of a split GGUF: the original file, and the output of `llama-gguf-split --merge`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from puna.convert.output import GgufLayout
from puna.formats.gguf import SPLIT_KEYS, GgufSet, Metadata, MetadataValue, build_part_metadata, keys

if TYPE_CHECKING:
    from puna.formats.tensor import Tensor

# The first part records the original's own split keys and missing padding, so that merging reproduces its bytes.
PRESERVED_KEY_PREFIX = "puna.unsplit."
UNPADDED_KEY = "puna.split.unpadded"


def is_split_key(key: str) -> bool:
    return key in SPLIT_KEYS or key == UNPADDED_KEY or key.startswith(PRESERVED_KEY_PREFIX)


def build_split_entries(part_index: int, part_count: int, tensor_count: int) -> list[tuple[str, MetadataValue]]:
    """Return a part's split keys in llama-gguf-split's order, which has `split.count` last."""
    return sorted(
        build_part_metadata(part_index, part_count, tensor_count).list_entries(),
        key=lambda entry: entry[0] == keys.SPLIT_COUNT,
    )


def preserve_split_keys(entries: list[tuple[str, MetadataValue]], padded: bool) -> list[tuple[str, MetadataValue]]:
    renamed = [(PRESERVED_KEY_PREFIX + key if is_split_key(key) else key, value) for key, value in entries]
    return renamed if padded else [*renamed, (UNPADDED_KEY, MetadataValue.encode(True))]


def build_original_layout(gguf_set: GgufSet, tensors: Mapping[str, Tensor]) -> GgufLayout:
    first_part = gguf_set.parts[0]
    entries = [
        (key.removeprefix(PRESERVED_KEY_PREFIX), value)
        for key, value in first_part.entries
        if key not in (*SPLIT_KEYS, UNPADDED_KEY)
    ]
    return GgufLayout(entries, tensors, first_part.version, padded=UNPADDED_KEY not in first_part.metadata)


def build_llama_cpp_layouts(gguf_set: GgufSet) -> tuple[GgufLayout, GgufLayout]:
    """Return the merged layouts of current and of older llama-gguf-split builds.

    Both keep the split keys, with `split.count` set to 0. Current builds also move that key to the end.
    """
    first_part = gguf_set.parts[0]
    entries = list(first_part.entries)
    if keys.SPLIT_COUNT not in first_part.metadata:
        entries += build_part_metadata(0, 0, len(gguf_set.tensor_infos)).list_entries()
    zero_count = dict(build_split_entries(0, 0, 0))[keys.SPLIT_COUNT]
    current_entries = [*(entry for entry in entries if entry[0] != keys.SPLIT_COUNT), (keys.SPLIT_COUNT, zero_count)]
    legacy_entries = (Metadata(entries) | {keys.SPLIT_COUNT: zero_count}).list_entries()
    return GgufLayout(current_entries, gguf_set.tensors), GgufLayout(legacy_entries, gguf_set.tensors)
