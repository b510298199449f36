"""Per-tensor checksums, stored in GGUF metadata or, for an immutable blob, in a sidecar file.

Each entry is a string `DIGEST TYPE SHAPE NAME`. Digests have a fixed length, so a streaming writer can write
placeholders first and overwrite them after the tensor data.
"""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import xxhash

if TYPE_CHECKING:
    from puna.formats.tensor import Tensor

METADATA_KEY = "puna.checksums.xxh3"
PLACEHOLDER_DIGEST = "0" * 16
Hash = xxhash.xxh3_64

_ENTRY_PATTERN = re.compile(r"([0-9a-f]{16}) (\w+ [\dx]*) (.*)", re.DOTALL)


class Checksum(NamedTuple):
    digest: str
    layout: str  # the tensor's type and shape when the digest was computed


def format_layout(tensor: Tensor) -> str:
    return f"{tensor.type.name} {'x'.join(map(str, tensor.shape))}"


def format_entry(name: str, tensor: Tensor, digest: str = PLACEHOLDER_DIGEST) -> str:
    """Format one item of the `METADATA_KEY` array. `digest` is the hex `Hash` of the tensor's unpadded bytes."""
    return f"{digest} {format_layout(tensor)} {name}"


def parse_entries(entries: object) -> dict[str, Checksum]:
    """Return checksums by tensor name. Malformed entries are skipped."""
    texts = [text for text in entries if isinstance(text, str)] if isinstance(entries, list | tuple) else []
    return {match[3]: Checksum(match[1], match[2]) for text in texts if (match := _ENTRY_PATTERN.fullmatch(text))}


def parse_metadata(metadata: Mapping[str, object]) -> dict[str, Checksum]:
    return parse_entries(metadata.get(METADATA_KEY))


def filter_current_digests(checksums: Mapping[str, Checksum], tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Return the digests whose layout matches `tensors`. Other tools copy stale checksums when they requantize."""
    return {
        name: checksum.digest
        for name, checksum in checksums.items()
        if name in tensors and checksum.layout == format_layout(tensors[name])
    }


def compute_digest(tensor: Tensor) -> str:
    hasher = Hash()
    for _, chunk in tensor.iterate_chunks():
        hasher.update(chunk.data)
    return hasher.hexdigest()
