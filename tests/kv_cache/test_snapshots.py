"""Prefix reuse on sliding-window and recurrent models, from the scheduler down to the CPU kernels."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import puna
from puna.backends.cpu.memory_estimate import estimate_memory
from puna.backends.cpu.runner import CpuRunner
from puna.backends.interface import RunnerOptions
from puna.engine.loop import run_step
from puna.engine.prefix_cache import MAX_CACHED_SNAPSHOTS, CacheBudget, PrefixCache
from puna.engine.request import LogitsRequest
from puna.engine.scheduler import GenerationScheduler
from puna.engine.snapshots import choose_snapshot_lengths, find_message_boundaries
from puna.errors import InferenceError
from puna.graph.ops import Attention, StridedSlice
from puna.protocol import Message
from tests.backends.cpu.test_gated_delta_net import make_hybrid_graph
from tests.support.runners import compute_logits
from tests.support.tiny import write_tiny_directory

SYSTEM_LENGTH = 300


def make_tokens(length, seed):
    return np.random.default_rng(seed).integers(50, size=length).tolist()


def make_graph(kind):
    graph, tensors = make_hybrid_graph()
    ops = graph.ops
    if "sliding" in kind:
        ops = tuple(replace(op, sliding_window=12) if isinstance(op, Attention) else op for op in ops)
    if "recurrent" not in kind:
        slices = [StridedSlice("x", target, start=0, size=288, stride=288) for target in ("first", "second")]
        ops = (ops[0], *slices, *ops[-3:])
    return replace(graph, ops=ops), tensors


class Engine:
    def __init__(self, kind, cache_bytes=1 << 28, max_cached_bytes=1 << 28):
        graph, tensors = make_graph(kind)
        options = RunnerOptions(cache_bytes, max_num_batched_tokens=128, thread_count=1)
        self.runner = CpuRunner(graph, tensors, options)
        self.get_sequence_bytes = estimate_memory(graph, tensors, options).get_cache_bytes
        budget = CacheBudget(self.get_sequence_bytes, cache_bytes, max_cached_bytes)
        self.cache = PrefixCache(self.runner, budget, use_snapshots=graph.needs_snapshots)
        self.scheduler = GenerationScheduler(self.cache)

    def run_prompts(self, prompts, boundaries=(), cache_salt=""):
        """Return each prompt's logits as bytes, and its cached token count."""
        results = [[] for _ in prompts]
        for prompt, events in zip(prompts, results, strict=True):
            self.scheduler.add_request(
                LogitsRequest(emit=events.append, tokens=prompt, message_boundaries=boundaries, cache_salt=cache_salt)
            )
        while self.scheduler.has_unfinished_requests():
            run_step(self.scheduler)
        return [event for (event,) in results]

    def get_cached_count(self, prompt, boundaries=(), cache_salt=""):
        ((logits, cached_count),) = self.run_prompts([prompt], boundaries, cache_salt)
        assert logits == self.compute_uncached_logits(prompt)
        return cached_count

    def compute_uncached_logits(self, prompt):
        sequence_id = self.runner.create_sequence()
        rows = compute_logits(self.runner, sequence_id, prompt, range(64, len(prompt), 64))
        self.runner.free_sequence(sequence_id)
        return rows[-1].tobytes()

    def close(self):
        self.scheduler.fail_all_requests(InferenceError())
        assert self.runner.get_used_cache_bytes() == 0
        self.runner.close()


@pytest.fixture(params=["sliding", "recurrent", "sliding and recurrent"])
def kind(request):
    return request.param


@pytest.fixture
def engine(kind):
    with closing(Engine(kind)) as engine:
        yield engine


def test_forks_of_a_system_prompt_resume_from_its_end(engine):
    system = make_tokens(SYSTEM_LENGTH, 0)

    counts = [engine.get_cached_count(system + make_tokens(400, seed), [SYSTEM_LENGTH]) for seed in (1, 2, 3)]

    assert counts == [0, 288, 288]
    assert engine.get_cached_count(system + make_tokens(400, 4), [SYSTEM_LENGTH], cache_salt="other") == 0


def test_concurrent_forks_prefill_the_system_prompt_once(engine):
    prompts = [make_tokens(SYSTEM_LENGTH, 0) + make_tokens(400, seed) for seed in (1, 2, 3)]

    results = engine.run_prompts(prompts, [SYSTEM_LENGTH])

    assert [logits for logits, _ in results] == list(map(engine.compute_uncached_logits, prompts))
    assert [cached_count for _, cached_count in results] == [0, 288, 288]


@pytest.mark.parametrize("edited_index", range(4))
def test_an_edited_message_resumes_from_its_start(engine, edited_index):
    boundaries = [128, 320, 512, 704]
    conversation = make_tokens(900, 0)
    engine.get_cached_count(conversation, boundaries)

    edited = conversation[: boundaries[edited_index] + 5] + make_tokens(50, 1)

    assert engine.get_cached_count(edited, boundaries[: edited_index + 1]) == boundaries[edited_index]
    assert engine.get_cached_count([*conversation, 1], boundaries) == len(conversation)


def test_a_raw_prefix_is_reused_once_two_prompts_have_diverged_from_it(engine):
    prefix = make_tokens(SYSTEM_LENGTH, 0)

    counts = [engine.get_cached_count(prefix + make_tokens(400, seed)) for seed in (1, 2, 3)]

    assert counts == [0, 0, 288]


def test_snapshots_are_bounded_and_the_system_prompt_outlasts_the_others(engine):
    system = make_tokens(128, 0)
    for seed in range(1, MAX_CACHED_SNAPSHOTS + 8):
        ((_, cached_count),) = engine.run_prompts([system + make_tokens(250, seed)], [128])
        assert cached_count == (128 if seed > 1 else 0)

    assert len(engine.runner._sequences) == engine.cache.cached_sequence_count + MAX_CACHED_SNAPSHOTS


def test_snapshots_yield_to_running_requests_and_respect_the_budget(kind, engine):
    prompts = [make_tokens(900, seed) for seed in range(3)]
    boundaries = [128, 320, 512, 704]
    expected = list(map(engine.compute_uncached_logits, prompts))
    sequence_bytes = engine.get_sequence_bytes(900)

    for limits in ({"cache_bytes": sequence_bytes}, {"max_cached_bytes": 1}):
        with closing(Engine(kind, **limits)) as limited:
            assert [logits for logits, _ in limited.run_prompts(prompts, boundaries)] == expected
            assert limited.runner.get_used_cache_bytes() <= sequence_bytes


def test_the_number_of_snapshots_does_not_grow_with_the_number_of_messages():
    lengths = choose_snapshot_lengths(100_000, 0, 0, range(6000, 99_900, 50))

    assert (lengths[0], lengths[-2:]) == (6000, [99_850, 99_984])
    assert len(lengths) <= 12


@pytest.mark.parametrize("template", ["<system>{}<end><user>{}<end><bot>{}<end><user>{}<end>", "<user>{}\n\n{}<{}>{}<"])
def test_boundaries_precede_user_content_in_any_template(template):
    messages = [
        Message("system", "Say hi."),
        Message("user", " hi\n"),
        Message("assistant", "hi"),
        Message("user", "é"),
    ]
    text = template.format(*(message.content.strip() for message in messages)).encode()

    boundaries = find_message_boundaries(messages, list(text), lambda token: bytes([token]))

    first_length = len("{}".join(template.split("{}")[:2]).format("Say hi."))
    assert boundaries == [first_length - 1, text.index("é".encode()) - 1]


def test_a_sliding_window_chat_model_reuses_its_system_prompt_and_history(tmp_path, monkeypatch):
    directory = write_tiny_directory(
        tmp_path, model_type="mistral", architectures=["MistralForCausalLM"], sliding_window=12
    )
    system = {"role": "system", "content": "Obey. " * 50}
    history = [system, {"role": "user", "content": "a" * 300}, {"role": "assistant", "content": "b" * 300}]
    conversations = [
        [*history, {"role": "user", "content": "c" * 700}],
        [*history, {"role": "user", "content": "edited"}],
        [system, {"role": "user", "content": "forked"}],
    ]

    def run_chats():
        with puna.load(directory, num_thread=1) as model:
            return [model.chat(messages, seed=1, max_tokens=8, top_logprobs=1) for messages in conversations]

    cached = run_chats()
    monkeypatch.setenv("PUNA_PREFIX_CACHE", "0")
    uncached = run_chats()

    assert [reply.done.cached_tokens for reply in cached] == [0, 928, 288]
    assert [reply.logprobs for reply in cached] == [reply.logprobs for reply in uncached]
