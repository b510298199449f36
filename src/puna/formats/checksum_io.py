"""Writes tensor checksums into a new GGUF, and reads and writes checksum sidecars for immutable blobs."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from puna.errors import PunaError
from puna.files import atomic_write
from puna.formats import checksum
from puna.formats.gguf import Metadata, encode_header, read_gguf, write_gguf

if TYPE_CHECKING:
    from puna.formats.tensor import Tensor


def write_gguf_with_checksums(
    out: BinaryIO,
    metadata: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    on_chunk: Callable[[str, memoryview], None] | None = None,
) -> None:
    """Like `write_gguf`, but embed a checksum for each tensor. `out` must be seekable."""
    hashers = {name: checksum.Hash() for name in tensors}

    def hash_chunk(name: str, data: memoryview) -> None:
        hashers[name].update(data)
        if on_chunk:
            on_chunk(name, data)

    start = out.tell()
    placeholders = dict.fromkeys(tensors, checksum.PLACEHOLDER_DIGEST)
    write_gguf(out, add_checksums(metadata, tensors, placeholders), tensors, on_chunk=hash_chunk)
    end = out.tell()
    out.seek(start)
    digests = {name: hasher.hexdigest() for name, hasher in hashers.items()}
    out.write(encode_header(add_checksums(metadata, tensors, digests), tensors))
    out.seek(end)


def add_checksums(metadata: Mapping[str, Any], tensors: Mapping[str, Tensor], digests: Mapping[str, str]) -> Metadata:
    entries = [checksum.format_entry(name, tensor, digests[name]) for name, tensor in tensors.items()]
    return Metadata(metadata).without(checksum.METADATA_KEY) | ({checksum.METADATA_KEY: entries} if entries else {})


def read_sidecar(sidecar: Path, tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Return digests by tensor name. A missing file or a corrupt line gives no digest."""
    try:
        text = sidecar.read_text("utf-8", "replace")
    except OSError:
        return {}
    return checksum.filter_current_digests(checksum.parse_entries(text.split("\n")), tensors)


def write_sidecar(sidecar: Path, tensors: Mapping[str, Tensor], digests: Mapping[str, str]) -> None:
    """Write `digests` to `sidecar`. Errors are ignored, because the next load retries."""
    with suppress(OSError, PunaError):
        sidecar.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(sidecar) as out:
            out.writelines(
                f"{checksum.format_entry(name, tensors[name], digests[name])}\n".encode() for name in digests
            )


def write_checksum_sidecar(path: Path, sidecar: Path) -> None:
    """Record the checksums that the GGUF blob at `path` does not embed. The caller must have verified its SHA-256."""
    with suppress(PunaError):  # the blob may not be a GGUF
        blob = read_gguf(path)
        embedded_digests = checksum.filter_current_digests(checksum.parse_metadata(blob.metadata), blob.tensors)
        missing_names = [name for name in blob.tensors if name not in embedded_digests]
        if missing_names:
            digests = {name: checksum.compute_digest(blob.tensors[name]) for name in missing_names}
            write_sidecar(sidecar, blob.tensors, digests)
