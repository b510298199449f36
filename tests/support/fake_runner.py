"""A ModelRunner that derives each token from a hash of its context, and asserts the interface's preconditions."""

import itertools
import zlib
from array import array

import numpy as np

from puna.backends.interface import RunnerOptions, SequenceOutput
from puna.engine.loop import run_step
from puna.engine.outputs.processor import OutputProcessor
from puna.engine.prefix_cache import CacheBudget, PrefixCache
from puna.engine.request import GenerationRequest
from puna.engine.scheduler import GenerationScheduler
from puna.engine.spec_decode.ngram import NgramProposer
from puna.protocol import Delta
from puna.sampling.params import SampledToken

VOCABULARY_SIZE = 27
END_TOKEN = 26
BLOCK_SIZE = 8


def token_to_bytes(token):
    return bytes([ord("a") + token])


def predict_next_token(tokens, seed=0, adapter_id=None, long_rope=False):
    """Usually repeat the token ten positions back, so that drafts are often accepted. Depends on all arguments."""
    digest = zlib.crc32(array("q", [*tokens, seed, -1 if adapter_id is None else adapter_id, long_rope]))
    return tokens[-10] if len(tokens) >= 10 and digest % 8 else digest // 8 % END_TOKEN


def generate_reference_text(prompt, max_tokens, seed=0, adapter_id=None):
    """The oracle: decode one token at a time, without a cache."""
    tokens = list(prompt)
    for _ in range(max_tokens):
        tokens.append(predict_next_token(tokens, seed, adapter_id))
    return b"".join(map(token_to_bytes, tokens[len(prompt) :])).decode()


def count_blocks(token_count):
    return -(-token_count // BLOCK_SIZE)


class FakeRunner:
    """A KV block takes one byte. Truncation rounds the length down to a multiple of `rollback_granularity`."""

    def __init__(
        self,
        block_count=10_000,
        max_num_batched_tokens=64,
        max_output_rows=32,
        rollback_granularity=1,
        model=predict_next_token,
    ):
        self.options = RunnerOptions(block_count, max_num_batched_tokens, max_output_rows)
        self.budget = CacheBudget(count_blocks, block_count, max_cached_bytes=block_count)
        self.sequences = {}
        self.sequence_options = {}
        self.reserved = {}
        self.batches = []
        self._elapsed_milliseconds = 0
        self._ids = itertools.count()
        self._rollback_granularity = rollback_granularity
        self._model = model

    def get_time(self):
        """A simulated clock: a step takes 10 ms, plus 1 ms for each token."""
        return self._elapsed_milliseconds / 1000

    def create_sequence(self, adapter_id=None, long_rope=False):
        sequence_id = next(self._ids)
        self.sequences[sequence_id] = []
        self.sequence_options[sequence_id] = (adapter_id, long_rope)
        self.reserved[sequence_id] = 0
        return sequence_id

    def fork_sequence(self, sequence_id, length):
        assert length <= len(self.sequences[sequence_id])
        length = 0 if self.get_used_cache_bytes() + count_blocks(length) > self.options.cache_bytes else length
        forked_id = self.create_sequence(*self.sequence_options[sequence_id])
        self.sequences[forked_id] = list(self.sequences[sequence_id])
        return forked_id, self.truncate_sequence(forked_id, length)

    def truncate_sequence(self, sequence_id, length):
        assert length <= len(self.sequences[sequence_id])
        length -= length % self._rollback_granularity if length < len(self.sequences[sequence_id]) else 0
        del self.sequences[sequence_id][length:]
        self.reserved[sequence_id] = length
        return length

    def free_sequence(self, sequence_id):
        del self.sequences[sequence_id], self.reserved[sequence_id]

    def allocate_slots(self, sequence_id, token_count):
        length = max(len(self.sequences[sequence_id]) + token_count, self.reserved[sequence_id])
        new_block_count = count_blocks(length) - count_blocks(self.reserved[sequence_id])
        if self.get_used_cache_bytes() + new_block_count > self.options.cache_bytes:
            return False
        self.reserved[sequence_id] = length
        return True

    def allocate_rollback_state(self, sequence_id, length):
        return True

    def get_used_cache_bytes(self):
        return sum(map(count_blocks, self.reserved.values()))

    def execute_model(self, batch):
        assert len({scheduled.sequence_id for scheduled in batch}) == len(batch)
        assert sum(len(scheduled.tokens) for scheduled in batch) <= self.options.max_num_batched_tokens
        assert sum(scheduled.output_count for scheduled in batch) <= self.options.max_output_rows
        self.batches.append([len(scheduled.tokens) for scheduled in batch])
        self._elapsed_milliseconds += 10 + sum(self.batches[-1])
        return [self._run_sequence(scheduled) for scheduled in batch]

    def _run_sequence(self, scheduled):
        tokens = self.sequences[scheduled.sequence_id]
        tokens += scheduled.tokens
        assert scheduled.tokens and len(tokens) <= self.reserved[scheduled.sequence_id]
        if not scheduled.output_count:
            return SequenceOutput()
        if scheduled.sampling is None:
            return SequenceOutput(rows=np.array([[sum(tokens), len(tokens)]] * scheduled.output_count, np.float32))
        assert list(scheduled.history) == tokens
        masks = scheduled.get_masks()
        sampled_tokens = []
        for end, mask in zip(range(len(tokens) - scheduled.output_count + 1, len(tokens) + 1), masks, strict=True):
            token = self._model(tokens[:end], scheduled.sampling.seed, *self.sequence_options[scheduled.sequence_id])
            if token is None:
                return SequenceOutput(is_finite=False)
            while mask is not None and not mask[0] >> token & 1:
                token = (token + 1) % VOCABULARY_SIZE
            sampled_tokens.append(SampledToken(token, -float(end)))
        return SequenceOutput(sampled_tokens)


def create_scheduler(runner, draft_model=None, **options):
    proposers = [NgramProposer(), *([draft_model] if draft_model else [])]
    return GenerationScheduler(PrefixCache(runner, runner.budget), proposers=proposers, **options)


def run_fake_step(scheduler):
    """Run one step, timed by the FakeRunner's simulated clock."""
    run_step(scheduler, scheduler.runner.get_time)


class RequestRecorder:
    """Creates a GenerationRequest, and records the events that it emits."""

    def __init__(self, prompt, max_tokens, sampling, stops=(), **fields):
        self.events = []
        fields = {"context_length": 100_000, "end_ids": frozenset([END_TOKEN])} | fields
        output_processor = OutputProcessor(token_to_bytes, stops)
        self.request = GenerationRequest(
            emit=self.events.append,
            tokens=list(prompt),
            sampling=sampling,
            output_processor=output_processor,
            max_tokens=max_tokens,
            **fields,
        )

    @property
    def text(self):
        return "".join(event.content for event in self.events if isinstance(event, Delta))

    @property
    def last_event(self):
        return self.events[-1]
