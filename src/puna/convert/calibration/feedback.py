"""Quantizes each layer's matrices with error feedback, as soon as calibration has measured their inputs."""

import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import IO

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from puna import settings
from puna.convert.calibration.layerwise import LayerwiseModel, Samples
from puna.convert.calibration.statistics import InputStatistics, iterate_statistics
from puna.convert.quantize import QuantizedTensor, Rows, build_overflow_error
from puna.errors import DiskError
from puna.formats.gguf import keys
from puna.formats.tensor import Tensor
from puna.quant.error_feedback import FeedbackFactors, factor_hessian, quantize_with_feedback
from puna.quant.packing import BLOCK_LAYOUTS
from puna.quant.types import GgmlType
from puna.store import ProgressCallback
from puna.system import count_usable_cores

_ROWS_PER_TASK = 192
# Each diagonal element of a Hessian grows by this multiple of itself times width / token count, which discounts
# correlations that are only sampling noise.
_SHRINKAGE = 4.0
_DAMPING = 0.05  # and by this multiple of the median element, for inputs that the text did not activate
_TIED_DAMPING = 0.5  # a tied head is also the embedding, whose every column counts


def quantize_calibrated(
    model: LayerwiseModel,
    samples: Samples,
    tensors: Mapping[str, Tensor],
    types: Mapping[str, GgmlType],
    scratch_file: IO[bytes],
    report: ProgressCallback,
) -> dict[str, Tensor]:
    """Return those of `tensors` that calibration improves, in `types`. They are read from `scratch_file`.

    An expert sees too few tokens for a Hessian, so its columns are only weighted by their importance.
    """
    quantized: dict[str, Tensor] = {}
    lock = threading.Lock()
    pool = ThreadPoolExecutor(settings.get_thread_count() or count_usable_cores())
    with ExitStack() as stack:
        # BLAS runs in the pool instead of its own threads, which would spin while the model's threads work.
        stack.enter_context(threadpool_limits(1, "blas"))
        stack.callback(pool.shutdown, cancel_futures=True)
        for statistics in iterate_statistics(model, samples, report, pool):
            feedback_types = {}
            for name, inputs in statistics.items():
                type = types.get(name)
                # At 8 bits, the error is too small for feedback to matter.
                if type is None or type in (tensors[name].type, GgmlType.Q8_0) or type not in BLOCK_LAYOUTS:
                    continue
                if inputs.segments:
                    feedback_types[name] = type
                else:
                    quantized[name] = QuantizedTensor(name, tensors[name], type, inputs.importance)
            for name, chunks in _submit_stage(tensors, feedback_types, statistics, pool).items():
                quantized[name] = _ScratchTensor(scratch_file, lock, tensors[name], types[name])
                _write_chunks(name, tensors[name], types[name], chunks, scratch_file)
            statistics.clear()  # frees the Hessians before the next stage allocates its own
    return quantized


def _submit_stage(
    tensors: Mapping[str, Tensor],
    types: Mapping[str, GgmlType],
    statistics: Mapping[str, InputStatistics],
    pool: Executor,
) -> dict[str, Iterator[Rows]]:
    """Start to quantize each tensor of `types`, and return an iterator over its rows."""
    # Every factorization is queued before the tasks that wait for one, so the pool cannot deadlock.
    names = sorted(types, key=lambda name: tensors[name].shape[-1])
    factors: dict[str, list[Future[FeedbackFactors]]] = {}
    shared_factors: dict[tuple[InputStatistics, int, int], list[Future[FeedbackFactors]]] = {}
    for name in reversed(names):
        inputs = statistics[name]
        key = inputs, types[name].block_weights, BLOCK_LAYOUTS[types[name]].grid.group_size
        if key not in shared_factors:
            damping = _TIED_DAMPING if name == keys.TOKEN_EMBD_WEIGHT else _DAMPING
            shared_factors[key] = [
                pool.submit(_factor_damped, inputs, index, damping, types[name])
                for index in range(len(inputs.segments))
            ]
        factors[name] = shared_factors[key]
    return {
        name: pool.map(
            partial(_quantize_rows, tensors[name], types[name], statistics[name].segments, factors[name]),
            range(0, tensors[name].row_count, _ROWS_PER_TASK),
        )
        for name in names
    }


def _factor_damped(inputs: InputStatistics, segment_index: int, damping: float, type: GgmlType) -> FeedbackFactors:
    hessian = inputs.build_hessian(segment_index)
    diagonal = hessian.diagonal()
    floor = damping * (np.median(diagonal) or diagonal.mean() or 1)
    # The constant term exceeds the rounding error of float32, so the result is positive definite.
    np.fill_diagonal(hessian, diagonal * (1.002 + _SHRINKAGE * len(hessian) / int(inputs.counts[0])) + floor)
    return factor_hessian(hessian, type)


def _quantize_rows(
    source: Tensor, type: GgmlType, segments: list[slice], factors: list[Future[FeedbackFactors]], first_row: int
) -> Rows:
    values = source.read_floats(first_row, min(_ROWS_PER_TASK, source.row_count - first_row))
    pairs = zip(segments, factors, strict=True)
    return np.hstack([quantize_with_feedback(type, values[:, columns], factor.result()) for columns, factor in pairs])


def _write_chunks(name: str, source: Tensor, type: GgmlType, chunks: Iterator[Rows], file: IO[bytes]) -> None:
    try:
        for rows in chunks:
            file.write(rows.data)
        file.flush()
    except OverflowError:
        raise build_overflow_error(name, source, type) from None
    except OSError as error:
        raise DiskError(f"cannot save the quantized tensor {name}: {error.strerror}. Free some disk space.") from None


class _ScratchTensor(Tensor):
    """The tensor that is written next at `file`'s current position. It may be read only after all writes."""

    def __init__(self, file: IO[bytes], lock: threading.Lock, source: Tensor, type: GgmlType) -> None:
        super().__init__(source.shape, type, source.origin)
        self._file = file
        self._lock = lock
        self._offset = file.tell()

    def read_into(self, first_row: int, out: NDArray[np.uint8]) -> None:
        with self._lock:
            self._file.seek(self._offset + first_row * self.row_bytes)
            out[:] = np.frombuffer(self._file.read(out.size), np.uint8).reshape(out.shape)
