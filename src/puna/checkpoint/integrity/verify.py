"""Verifies weights in the pass that loads them: always by the corruption scan, and by checksum if one exists."""

import shlex
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from puna import settings
from puna.checkpoint.integrity.checksums import RESTORE_HINT, TensorChecksums, get_embedded_digests
from puna.checkpoint.integrity.scan import CorruptionScanner
from puna.errors import ModelFileError
from puna.formats import checksum
from puna.formats.gguf import GgufSet
from puna.formats.tensor import Tensor
from puna.store.hub_digests import verify_cached_files

if TYPE_CHECKING:
    from puna.checkpoint.checkpoint import Checkpoint

CHECKSUM_MISMATCH = "its bytes do not match its checksum"


def enable_verification(checkpoint: Checkpoint) -> Checkpoint:
    """Return `checkpoint` with tensors that raise `ModelFileError` when they read corrupt data."""
    if not settings.is_verification_enabled():
        return checkpoint
    verify_cached_files(checkpoint.files)
    tensors: dict[str, Tensor] = {
        name: tensor if isinstance(tensor, VerifiedTensor) else VerifiedTensor(name, tensor)
        for name, tensor in checkpoint.tensors.items()
    }
    return replace(checkpoint, tensors=tensors)


def get_verified_tensors(gguf_set: GgufSet) -> dict[str, Tensor]:
    """Return the set's tensors, bound to their checksums. A view of such a tensor is verified through it."""
    if not settings.is_verification_enabled():
        return gguf_set.tensors
    embedded_digests = get_embedded_digests(gguf_set)
    tensors: dict[str, Tensor] = {}
    for part in gguf_set.parts:
        checksums = TensorChecksums([part.path], part.tensors, embedded_digests)
        tensors |= {name: VerifiedTensor(name, tensor, checksums) for name, tensor in part.tensors.items()}
    return tensors


def attach_stored_checksums(checkpoint: Checkpoint) -> Checkpoint:
    """Add sidecar checksums, over the converted tensors, to a Hugging Face directory whose files are store blobs."""
    checksums = TensorChecksums(checkpoint.files, checkpoint.tensors, {})
    if not checksums.primary_blob_digest or not settings.is_verification_enabled():
        return checkpoint
    tensors = {name: VerifiedTensor(name, tensor, checksums) for name, tensor in checkpoint.tensors.items()}
    return replace(checkpoint, tensors=tensors)


def verify_unread_tensors(checkpoint: Checkpoint) -> None:
    """After a load, verify the unread tensors that have embedded checksums, and save missing sidecar checksums."""
    checksum_sets = []
    for name, tensor in checkpoint.tensors.items():
        if isinstance(tensor, VerifiedTensor) and tensor.checksums:
            checksum_sets.append(tensor.checksums)
            if name in tensor.checksums.embedded_digests:
                tensor.verify()
    for checksums in dict.fromkeys(checksum_sets):
        checksums.save_observed_digests()


class VerifiedTensor(Tensor):
    """`iterate_chunks` verifies while it streams. Any other read first verifies the whole tensor, once."""

    def __init__(self, name: str, source: Tensor, checksums: TensorChecksums | None = None) -> None:
        super().__init__(source.shape, source.type, source.origin)
        self.source = source
        self.checksums = checksums
        self._name = name
        self._is_verified = False
        self._lock = threading.Lock()

    def read_into(self, first_row: int, out: NDArray[np.uint8]) -> None:
        self.verify()
        self.source.read_into(first_row, out)

    def verify(self) -> None:
        with self._lock:
            if not self._is_verified:
                for _ in self.iterate_chunks():
                    pass

    def iterate_chunks(self, row_multiple: int = 1) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        scanner = CorruptionScanner(self._name, self.source)
        checksums = self.checksums if self.checksums and self.checksums.has_checksum(self._name) else None
        hasher = checksum.Hash()
        for first_row, chunk in self.source.iterate_chunks(row_multiple):
            if reason := scanner.find_corruption(first_row, chunk):
                raise self._build_corruption_error(reason, "If the model is valid, set PUNA_VERIFY=0 to skip the scan.")
            if checksums:
                hasher.update(chunk.data)
            # Compare before yielding the last chunk, because the caller may not resume the generator.
            if first_row + len(chunk) == self.row_count:
                if checksums and not checksums.verify_digest(self._name, hasher.hexdigest()):
                    reseal_hint = (
                        f"If the change is intentional, run `puna repair {shlex.quote(self.origin)} OUT --reseal`."
                    )
                    raise self._build_corruption_error(
                        CHECKSUM_MISMATCH, "" if checksums.primary_blob_digest else reseal_hint
                    )
                self._is_verified = True
            yield first_row, chunk

    def _build_corruption_error(self, reason: str, extra_hint: str) -> ModelFileError:
        hint = "Download the file again."
        if self.checksums and self.checksums.primary_blob_digest:
            hint = RESTORE_HINT
        elif self.checksums:
            hint = f"Download the file again, or run `puna repair {shlex.quote(self.origin)} OUT --from GOOD`."
        return ModelFileError(f"{self.origin}: tensor {self._name} is corrupt: {reason}. {hint} {extra_hint}".strip())
