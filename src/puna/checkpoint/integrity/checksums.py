"""Per-tensor checksums: embedded in a GGUF's metadata or, for blobs in the store, kept in a sidecar file."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from puna.errors import ModelFileError
from puna.formats import checksum
from puna.formats.checksum_io import read_sidecar, write_sidecar
from puna.formats.gguf import GgufSet
from puna.formats.tensor import Tensor
from puna.store import Store
from puna.store.layout import parse_blob_digest
from puna.store.store import compute_file_digest

RESTORE_HINT = "Pull or create the model again; `puna check` lists every affected model."


def get_embedded_digests(gguf_set: GgufSet) -> dict[str, str]:
    """Return the checksums in the GGUF's metadata, except stale ones, whose tensor has another type or shape."""
    return checksum.filter_current_digests(checksum.parse_metadata(gguf_set.metadata), gguf_set.tensors)


class TensorChecksums:
    """The checksums of `tensors`, which are stored in `files`: one GGUF, or a directory's weight files.

    If `files` are blobs, the sidecar is named after the digest of the first.
    """

    def __init__(
        self, files: Sequence[Path], tensors: Mapping[str, Tensor], embedded_digests: Mapping[str, str]
    ) -> None:
        self.tensors = tensors
        self.embedded_digests = embedded_digests
        self.blob_digests = {file: digest for file in files if (digest := parse_blob_digest(file))}
        self.primary_blob_digest = self.blob_digests.get(files[0])
        self._observed_digests: dict[str, str] = {}

    @cached_property
    def sidecar_digests(self) -> dict[str, str]:
        if not self.primary_blob_digest:
            return {}
        return read_sidecar(Store().get_checksum_path(self.primary_blob_digest), self.tensors)

    def has_checksum(self, name: str) -> bool:
        return name in self.embedded_digests or self.primary_blob_digest is not None

    def verify_digest(self, name: str, digest: str) -> bool:
        """Return whether `digest` is valid for tensor `name`, and keep it for `save_observed_digests`."""
        if name in self.embedded_digests:
            return digest == self.embedded_digests[name]
        self._observed_digests[name] = digest
        # Another config or puna version may convert a directory differently, so the blobs' SHA-256 decides a mismatch.
        return self.sidecar_digests.get(name, digest) == digest or self._corrupt_blob is None

    def save_observed_digests(self) -> None:
        """Write new digests from `verify_digest` to the sidecar. Raise if a blob does not match its SHA-256."""
        if self._should_save(self._observed_digests):
            if self._corrupt_blob:
                raise ModelFileError(
                    f"{self._corrupt_blob} is corrupt: its SHA-256 does not match its file name. {RESTORE_HINT}"
                )
            self.save_digests(self._observed_digests)

    def save_digests(self, digests: Mapping[str, str]) -> None:
        """Write `digests` to the sidecar. The caller must have verified the blobs' SHA-256."""
        new_digests = {name: digest for name, digest in digests.items() if name not in self.embedded_digests}
        if self.primary_blob_digest and self._should_save(new_digests):
            sidecar_path = Store().get_checksum_path(self.primary_blob_digest)
            write_sidecar(sidecar_path, self.tensors, self.sidecar_digests | new_digests)

    def _should_save(self, digests: Mapping[str, str]) -> bool:
        """Return whether `digests` are new and can be saved. A read-only store relies on the scan alone."""
        if not self.primary_blob_digest or digests.items() <= self.sidecar_digests.items():
            return False
        store = Store()
        if not store.find_blob(self.primary_blob_digest):
            return False
        with suppress(OSError):
            store.layout.checksums.mkdir(parents=True, exist_ok=True)
        return os.access(store.layout.checksums, os.W_OK)

    @cached_property
    def _corrupt_blob(self) -> Path | None:
        return next((file for file, digest in self.blob_digests.items() if compute_file_digest(file) != digest), None)
