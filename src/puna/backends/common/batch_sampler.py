"""Samples the output rows of a scheduled batch from logits in host memory."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from puna.backends.interface import ScheduledSequence, SequenceOutput
from puna.jit.pool import ThreadPool
from puna.sampling.native_sampler import NativeSampler, is_natively_supported
from puna.sampling.params import SampledToken
from puna.sampling.penalties import LogitsAdjuster
from puna.sampling.sampler import Sampler


class BatchSampler:
    def __init__(self, vocab_size: int, pool: ThreadPool | None = None) -> None:
        """`pool` samples rows in parallel. By default, the calling thread samples them."""
        self._vocab_size = vocab_size
        self._sampler = Sampler(vocab_size)
        self._adjuster = LogitsAdjuster(vocab_size)
        self._native_sampler = NativeSampler(vocab_size, pool or ThreadPool(1, 0))
        self._logits: NDArray[np.float32] | None = None  # the last argument, whose address is slow to look up
        self._logits_address = 0

    def sample_batch(
        self, logits: NDArray[np.float32], batch: Sequence[ScheduledSequence], positions: Sequence[int]
    ) -> list[SequenceOutput]:
        """Sample one token from each row of `logits`, which holds the output rows of `batch` in order.

        `positions` gives the position of each sequence's first sampled token. A sequence without sampling parameters
        gets a copy of its rows. `logits` is unchanged on return.
        """
        try:
            tokens = self._draw_tokens(logits, batch, positions)
        finally:
            self._adjuster.restore_rows()
        outputs = []
        end_row = 0
        for scheduled in batch:
            first_row = end_row
            end_row += scheduled.output_count
            params = scheduled.sampling
            sequence_tokens = tokens[first_row:end_row]
            if not sequence_tokens:
                outputs.append(SequenceOutput())
            elif params is None:
                outputs.append(SequenceOutput.from_rows(logits[first_row:end_row].copy()))
            elif -1 in sequence_tokens:
                outputs.append(SequenceOutput(is_finite=False))
            elif params.top_logprobs is None:
                outputs.append(SequenceOutput([SampledToken(token) for token in sequence_tokens]))
            else:
                pairs = zip(logits[first_row:end_row, : self._vocab_size], sequence_tokens, strict=True)
                sampled_tokens = [self._sampler.compute_logprobs(*pair, params.top_logprobs) for pair in pairs]
                outputs.append(SequenceOutput(sampled_tokens))
        return outputs

    def _draw_tokens(
        self, logits: NDArray[np.float32], batch: Sequence[ScheduledSequence], positions: Sequence[int]
    ) -> list[int]:
        """Return the token of each output row, or -1. Only a row's own parameters decide which sampler draws it."""
        if logits is not self._logits:
            assert logits.strides[1] == 4 and logits.shape[1] >= self._vocab_size
            self._logits = logits
            self._logits_address = logits.ctypes.data
            self._native_sampler.reserve_rows(len(logits))
        native_sampler = self._native_sampler
        row_bytes = logits.strides[0]
        batch_masks = []  # keeps them alive
        row_index = 0
        for scheduled, position in zip(batch, positions, strict=True):
            assert row_index + scheduled.output_count <= len(logits)
            params = scheduled.sampling
            masks = scheduled.get_masks() if params else ()
            batch_masks.append(masks)
            for offset in range(scheduled.output_count):
                address = self._logits_address + row_index * row_bytes
                if params and params.adjusts_logits:
                    # The history ends with any draft tokens, and a row's penalties exclude those after it.
                    history_length = len(scheduled.history) - scheduled.output_count + 1 + offset
                    self._adjuster.adjust_row(address, params, scheduled.history, history_length)
                if params is None:
                    native_sampler.set_token(row_index, -1)
                elif is_natively_supported(params):
                    native_sampler.set_row(row_index, address, params, masks[offset], position + offset)
                else:
                    row = logits[row_index, : self._vocab_size]
                    token = self._sampler.draw_token(row, masks[offset], params, position + offset)
                    native_sampler.set_token(row_index, token)
                row_index += 1
        return native_sampler.draw_tokens(row_index) if row_index else []
