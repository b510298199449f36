"""Reads the importance matrices (imatrix) of puna and llama-imatrix, in the GGUF and the legacy binary format."""

import struct
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from puna.errors import ModelFileError
from puna.formats.gguf import read_gguf
from puna.formats.gguf.header import MAGIC, MAX_NAME_BYTES, MAX_TENSORS
from puna.formats.open_file import OpenFile
from puna.formats.tensor import Tensor

Floats = NDArray[np.float32]
SUMS_SUFFIX = ".in_sum2"


def read_imatrix(path: Path, tensors: Mapping[str, Tensor]) -> dict[str, Floats]:
    """Return column weights of shape (experts, columns) for each of `tensors` in the file. Each row has mean 1."""
    file = OpenFile(path)
    sums = _read_gguf_sums(path) if file.read(0, 4) == MAGIC else _read_legacy_sums(file)
    importance = {}
    for name in sums.keys() & tensors.keys():
        shape = tensors[name].shape
        expert_count = shape[0] if len(shape) == 3 else 1
        if not 0 < sums[name].size == expert_count * shape[-1]:
            raise _build_mismatch_error(
                path, f"it has {sums[name].size} columns for {name}, not {expert_count * shape[-1]}"
            )
        if not np.isfinite(sums[name]).all() or (sums[name] < 0).any():
            raise _build_invalid_error(path, f"its values for {name} are negative or not finite")
        importance[name] = normalize_importance(sums[name].reshape(expert_count, -1).astype(np.float64))
    if not importance:
        raise _build_mismatch_error(path, "it has none of this model's tensors")
    return importance


def normalize_importance(square_sums: NDArray[np.float64]) -> Floats:
    """Scale each row of `square_sums` to a mean of 1."""
    means = square_sums.mean(axis=1, keepdims=True)
    # An expert that calibration never activated has only zeros, so its columns get equal weights.
    relative = np.divide(square_sums, means, out=np.ones_like(square_sums), where=means > 0)
    return np.maximum(relative, 1e-6).astype(np.float32)


def _read_gguf_sums(path: Path) -> dict[str, Floats]:
    # Only the ratios within a row matter, so the token counts are not read.
    tensors = read_gguf(path).tensors
    names = [name for name in tensors if name.endswith(SUMS_SUFFIX)]
    if not names:
        raise _build_invalid_error(path, f"it has no {SUMS_SUFFIX} tensors")
    return {name.removesuffix(SUMS_SUFFIX): tensors[name].read_floats() for name in names}


def _read_legacy_sums(file: OpenFile) -> dict[str, Floats]:
    offset = 0

    def read_bytes(size: int) -> bytearray:
        nonlocal offset
        offset += size
        if offset > file.size:
            raise _build_invalid_error(file.path, "the file is truncated")
        return file.read(offset - size, size)

    def read_count(limit: int) -> int:
        count: int = struct.unpack("<I", read_bytes(4))[0]
        if not 0 < count <= limit:
            raise _build_invalid_error(file.path, f"count {count:,} at byte {offset - 4:,} is outside 1 to {limit:,}")
        return count

    sums = {}
    for _ in range(read_count(MAX_TENSORS)):
        name = read_bytes(read_count(MAX_NAME_BYTES)).decode(errors="replace")
        read_bytes(4)  # the number of batches
        sums[name] = np.frombuffer(read_bytes(4 * read_count(1 << 28)), np.float32)
    return sums


def _build_invalid_error(path: Path, reason: str) -> ModelFileError:
    return ModelFileError(
        f"{path}: invalid importance matrix: {reason}. Generate one with `puna imatrix` or llama-imatrix."
    )


def _build_mismatch_error(path: Path, reason: str) -> ModelFileError:
    return ModelFileError(
        f"{path}: this importance matrix is for another model: {reason}. Use one made for this model."
    )
