"""Sampling: the GPU applies token masks and selects top-k candidates, and the CPU sampler draws from those."""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from puna.backends.common.batch_sampler import BatchSampler
from puna.backends.cuda.device import Device, Pointer, ceil_div, make_launch, next_power_of_two
from puna.backends.cuda.kernels.topk import (
    LOGITS_PER_BLOCK,
    MAX_CANDIDATES,
    RECORD_WORDS,
    compute_block_maxima,
    topk_candidates,
)
from puna.backends.interface import ScheduledSequence, SequenceOutput
from puna.sampling.params import SampledToken, TokenMask

_MAX_CANDIDATES = 160  # below the kernel's MAX_CANDIDATES, since its threshold admits extra logits
_EXCLUDED_LOGIT = -1e30
_BLOCKS_PER_PROGRAM = 16


def _get_candidate_count(scheduled: ScheduledSequence) -> int:
    """Return how many top logits include every token that could be sampled, or 0 if the full row is needed."""
    sampling = scheduled.sampling
    if sampling is None or sampling.logit_bias or sampling.top_logprobs is not None:
        return 0
    count = 1 if sampling.temperature <= 0 else max(sampling.top_k, 0)
    penalties = sampling.repeat_penalty - 1, sampling.presence_penalty, sampling.frequency_penalty
    if any(penalties) and count:
        # Each penalized token may drop out of the top k and admit another.
        history = scheduled.history
        penalized = set[int]()
        for length in range(len(history) - scheduled.output_count + 1, len(history) + 1):
            if sampling.repeat_penalty != 1:
                penalized.update(sampling.get_recent_tokens(history, length))
            if sampling.presence_penalty or sampling.frequency_penalty:
                penalized.update(sampling.get_counted_tokens(history, length))
        count = count + len(penalized) if min(penalties) >= 0 else 0
    return count if count <= _MAX_CANDIDATES else 0


class GpuSampler:
    def __init__(self, device: Device, logits: Pointer, vocab_size: int, capacity: int) -> None:
        self._device = device
        self._logits = logits
        self._vocab_size = vocab_size
        self._sampler = BatchSampler(vocab_size)
        self._host_logits = np.full((capacity, vocab_size), _EXCLUDED_LOGIT, np.float32)
        self._mask_words = ceil_div(vocab_size, 32)
        block_count = next_power_of_two(ceil_div(vocab_size, LOGITS_PER_BLOCK.value))
        self._requests = device.allocate(2 * capacity, "i32")
        self._masks = device.allocate(capacity * self._mask_words, "i32")
        self._records = device.allocate(capacity * RECORD_WORDS.value, "i32")
        self._capacity = capacity
        operands = logits, self._masks, self._requests, device.allocate(capacity * block_count, "i32")
        sizes = {"VOCAB_SIZE": vocab_size, "BLOCK_COUNT": block_count}
        launches = [
            make_launch(
                compute_block_maxima,
                (capacity, ceil_div(block_count, _BLOCKS_PER_PROGRAM)),
                *operands,
                warps=4,
                **sizes,
                TILE=_BLOCKS_PER_PROGRAM,
            ),
            make_launch(
                topk_candidates,
                [capacity],
                *operands,
                self._records,
                warps=4,
                **sizes,
                TILE=_BLOCKS_PER_PROGRAM * LOGITS_PER_BLOCK.value,
            ),
        ]
        self._get_cuda_graph = cache(partial(device.compile_graph, launches))

    def sample_batch(self, batch: Sequence[ScheduledSequence], positions: Sequence[int]) -> list[SequenceOutput | None]:
        """Return each sequence's sampled output, or None. Token masks are awaited during the forward pass."""
        masks = [scheduled.get_masks() for scheduled in batch]
        records = self._read_candidates([_get_candidate_count(scheduled) for scheduled in batch], masks)
        results: list[SequenceOutput | None] = []
        first_row = 0
        for scheduled, position in zip(batch, positions, strict=True):
            result = None
            if scheduled.sampling and scheduled.output_count:
                has_candidates = _get_candidate_count(scheduled) > 0
                candidates = records[first_row : first_row + scheduled.output_count] if has_candidates else None
                result = self._sample_sequence(scheduled, first_row, candidates, position)
            results.append(result)
            first_row += scheduled.output_count
        return results

    def _read_candidates(self, counts: Sequence[int], masks: Sequence[Sequence[TokenMask | None]]) -> NDArray[np.int32]:
        rows = [(count, mask) for count, sequence_masks in zip(counts, masks, strict=True) for mask in sequence_masks]
        requests = np.zeros((self._capacity, 2), np.int32)
        records = np.empty((len(rows), RECORD_WORDS.value), np.int32)
        for row, (count, mask) in enumerate(rows):
            requests[row] = count, mask is not None
            if count and mask is not None:
                words = np.ascontiguousarray(mask[: self._mask_words])
                self._device.write((self._masks + row * self._mask_words).address, words)
        if requests[:, 0].any():
            self._device.write(self._requests.address, requests)
            replay_graph = self._get_cuda_graph()
            replay_graph()
            self._device.read(self._records.address, records)
        return records

    def _sample_sequence(
        self, scheduled: ScheduledSequence, first_row: int, records: NDArray[np.int32] | None, position: int
    ) -> SequenceOutput:
        if records is not None and not records[:, 1].all():
            return SequenceOutput(is_finite=False)
        if records is None or records[:, 0].max() > MAX_CANDIDATES.value:
            rows = np.empty((scheduled.output_count, self._vocab_size), np.float32)
            self._device.read((self._logits + first_row * self._vocab_size).address, rows)
            return self._sampler.sample_batch(rows, [scheduled], [position])[0]
        if (records[:, 0] == 1).all():
            return SequenceOutput([SampledToken(token) for token in records[:, 2].tolist()])
        candidates = [record[2 : 2 + 2 * record[0]] for record in records]
        for row, pairs in zip(self._host_logits, candidates, strict=False):
            row[pairs[::2]] = pairs[1::2].view(np.float32)
        result = self._sampler.sample_batch(self._host_logits, [scheduled], [position])[0]
        for row, pairs in zip(self._host_logits, candidates, strict=False):
            row[pairs[::2]] = _EXCLUDED_LOGIT
        return result
