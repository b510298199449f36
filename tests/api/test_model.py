import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from msgspec.structs import replace

import puna
from puna import Message, Model, Options, Request
from puna.checkpoint import open_checkpoint
from puna.engine.latency_model import StepLatencyModel
from puna.engine.spec_decode.draft_model import DraftModelProposer
from puna.errors import InferenceError, RequestError
from puna.models.build import build_graph
from puna.store import resolve_local_model
from tests.support.interpreter import interpret_graph
from tests.support.tiny import write_tiny_directory

SUPPRESS_EOS = {0: -100.0, 2: -100.0}
SAMPLING_SETTINGS = [
    {"temperature": 0},
    {"seed": 7},
    {"seed": 8, "temperature": 1.5, "top_k": 0, "repeat_penalty": 1.3},
]


@pytest.fixture
def cheap_drafts(monkeypatch):
    """Give steps the latency curve of a large model, independent of this machine's load."""
    monkeypatch.setattr(StepLatencyModel, "estimate_seconds", lambda self, tokens: 1 + tokens / 20)


def get_logprobs(reply):
    return [(entry.token, entry.logprob) for entry in reply.logprobs]


def run_chat(model, text, **settings):
    return model.chat(text, **{"num_predict": 40, "top_logprobs": 0, "logit_bias": SUPPRESS_EOS} | settings)


def render_request(model, **fields):
    return next(model.events(Request(render_only=True, **fields)))


def test_greedy_output_matches_reference_logits(model, tiny_directory):
    checkpoint = open_checkpoint(tiny_directory)
    prompt = model.tokenize("the thin line")
    reply = model.generate(prompt, temperature=0, num_predict=8, top_logprobs=2)
    tokens = prompt + [entry.token for entry in reply.logprobs]
    logits = interpret_graph(build_graph(checkpoint.metadata, checkpoint.tensors), checkpoint.tensors, tokens)
    logprobs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    expected = logprobs[len(prompt) - 1 : -1, : len(model.tokenizer.byte_table)].max(-1)
    np.testing.assert_allclose([entry.top[0].logprob for entry in reply.logprobs], expected, atol=0.05)
    row, cached = model.logits(tokens)
    np.testing.assert_allclose(row, logits[-1], atol=0.05)
    assert cached == len(tokens) - 1


@pytest.mark.parametrize("sampling", SAMPLING_SETTINGS)
def test_output_is_invariant_to_batching_and_prefix_caching(tiny_directory, sampling):
    text = "the thing in the thin tin " * 8
    with puna.load(tiny_directory) as model:
        unbatched = run_chat(model, text, **sampling)
        from_cache = run_chat(model, text, **sampling)
    with puna.load(tiny_directory) as model, ThreadPoolExecutor(16) as pool:
        texts = [f"{index} {text[: 13 * index]}" for index in range(15)]
        others = [model.stream(other, num_predict=1500, logit_bias=SUPPRESS_EOS) for other in texts]
        list(pool.map(next, others))
        batched = run_chat(model, text, **sampling)
        assert model.stats().running == 15
    assert (unbatched.done.cached_tokens, from_cache.done.cached_tokens) == (0, unbatched.done.prompt_tokens - 1)
    assert len(get_logprobs(unbatched)) == 40
    assert get_logprobs(unbatched) == get_logprobs(from_cache) == get_logprobs(batched)


@pytest.mark.parametrize("sampling", [*SAMPLING_SETTINGS[:1], {"seed": 3, "temperature": 0.1}])
@pytest.mark.usefixtures("cheap_drafts")
def test_speculative_decoding_is_lossless(tiny_directory, sampling):
    with puna.load(tiny_directory) as model:
        baseline = run_chat(model, "in the", num_predict=300, draft_num_predict=0, **sampling)
        assert not model.stats().drafted_tokens
        assert get_logprobs(run_chat(model, "in the", num_predict=300, **sampling)) == get_logprobs(baseline)
        assert model.stats().drafted_tokens > model.stats().accepted_tokens > 0


@pytest.mark.usefixtures("cheap_drafts")
def test_draft_model_is_lossless_and_must_share_the_vocabulary(
    model, tiny_directory, tmp_path, smollm_directory, monkeypatch
):
    # A draft model as large as the target model gives no speedup and would never run, so its cost is set to zero.
    monkeypatch.setattr(DraftModelProposer, "estimate_token_seconds", lambda *_: 0.0)
    with Model(replace(resolve_local_model(str(tiny_directory)), draft=str(tiny_directory))) as drafted:
        assert get_logprobs(run_chat(drafted, "hello", seed=1)) == get_logprobs(run_chat(model, "hello", seed=1))
        assert drafted.stats().accepted_tokens > 5
    mismatched = write_tiny_directory(tmp_path / "foreign", tokenizer=smollm_directory)
    with Model(replace(resolve_local_model(str(tiny_directory)), draft=str(mismatched))) as undrafted:
        assert any("foreign" in warning and "same vocabulary" in warning for warning in undrafted.info.warnings)
        assert get_logprobs(run_chat(undrafted, "hello", seed=1)) == get_logprobs(run_chat(model, "hello", seed=1))


def test_unseeded_outputs_differ(model):
    assert get_logprobs(run_chat(model, "hello")) != get_logprobs(run_chat(model, "hello"))


def test_streamed_deltas_concatenate_to_the_reply(model):
    settings = {"seed": 2, "num_predict": 30, "logit_bias": SUPPRESS_EOS}
    assert "".join(delta.content for delta in model.stream("hi", **settings)) == model.chat("hi", **settings).content


def test_closing_a_stream_frees_its_kv_cache(tiny_directory, monkeypatch):
    monkeypatch.setenv("PUNA_PREFIX_CACHE", "0")
    with puna.load(tiny_directory) as model:
        for _ in model.stream("hi", num_predict=2000, logit_bias=SUPPRESS_EOS):
            break
        stats = model.stats()
        assert (stats.running, stats.cache_bytes) == (0, 0) and stats.reply_tokens < 2000


def test_closed_model_raises_and_unreferenced_model_is_closed(tiny_directory):
    def count_engine_threads():
        return sum(thread.name == "puna-engine" for thread in threading.enumerate())

    initial_thread_count = count_engine_threads()
    model = puna.load(tiny_directory)
    model.close()
    with pytest.raises(InferenceError, match="unloaded"):
        model.chat("hi")
    assert puna.load(tiny_directory).chat("hi", num_predict=1).done.reply_tokens == 1
    gc.collect()
    assert count_engine_threads() == initial_thread_count


def test_model_and_request_stop_strings_both_apply(model, tiny_directory):
    letters = {token: 100.0 for letter in "abcdefgh" for token in model.tokenize(letter)}
    settings = {"seed": 1, "num_predict": 60, "logit_bias": letters}
    text = model.chat("hi", **settings).content
    early = text[10:18]
    late = text[40:48]
    with Model(replace(resolve_local_model(str(tiny_directory)), parameters=Options(stop=(late,)))) as model_with_stop:
        model_stop_reply = model_with_stop.chat("hi", stop="never", **settings)
        request_stop_reply = model_with_stop.chat("hi", stop=early, **settings)
    assert model_stop_reply.content == text.partition(late)[0]
    assert (model_stop_reply.done.reason, model_stop_reply.done.stop_string) == ("stop", None)
    assert (request_stop_reply.content, request_stop_reply.done.stop_string) == (text.partition(early)[0], early)


def test_model_system_prompt_and_messages_precede_the_request(tiny_directory):
    history = (Message("user", "U"), Message("assistant", "A"))
    with Model(replace(resolve_local_model(str(tiny_directory)), system="S", messages=history)) as model:

        def render_contents(**fields):
            turns = render_request(model, **fields).rendered.split("<|im_end|>")[:-1]
            return "".join(turn[-1] for turn in turns)

        assert render_contents(prompt="Q") == render_contents(messages=(Message("user", "Q"),)) == "SUAQ"
        assert (
            render_contents(prompt="Q", system="T")
            == render_contents(messages=(Message("system", "T"), Message("user", "Q")))
            == "TUAQ"
        )
        assert render_request(model, prompt="Q", raw=True).rendered == "Q"
        assert render_request(model, prompt="Q", template="[{{ .Prompt }}]").rendered.endswith("[Q]")


def test_request_continues_from_returned_context(model):
    options = Options(num_predict=5, seed=1)
    *_, first = model.events(Request(prompt="one", return_context=True, options=options))
    *_, second = model.events(Request(prompt="two", context=first.context, return_context=True, options=options))
    assert second.context[: len(first.context)] == first.context
    assert second.cached_tokens == len(first.context) - 1 and "two" in model.detokenize(second.context)


def test_oversized_message_is_rejected_unless_truncate_is_set(model):
    with pytest.raises(RequestError, match=r"has 419 tokens.* 256 tokens \(set by `num_ctx`\)"):
        model.chat("x" * 400, num_ctx=256)
    with pytest.raises(RequestError, match=r"2048 tokens \(the model's trained length"):
        model.chat("x" * 3000, num_ctx=100_000)
    with pytest.raises(RequestError, match=r"has 5000\d+ characters"):
        model.chat("x" * 5_000_000)
    done = model.chat("x" * 400, num_ctx=256, num_predict=6, truncate=True).done
    assert (done.prompt_tokens, done.dropped_tokens) == (250, 169)
    assert model.chat("x" * 1500, num_predict=1).done.prompt_tokens == 1519


def test_chat_truncation_drops_oldest_turns_and_reports_the_count(model):
    turns = [Message(role, f"{role[0]}{index} ....") for index in range(30) for role in ("user", "assistant")]
    messages = (Message("system", "rules"), *turns, Message("user", "latest"))
    done = render_request(model, messages=messages, options=Options(num_ctx=256))
    assert done.dropped_messages % 2 == 0 and 150 < done.prompt_tokens <= 192
    assert (
        done.rendered == render_request(model, messages=(messages[0], *messages[1 + done.dropped_messages :])).rendered
    )
    assert model.chat(messages, num_ctx=256).done.dropped_messages == done.dropped_messages
    with pytest.raises(RequestError, match="exceeds the context length"):
        model.chat(messages, num_ctx=256, truncate=False)


def test_generation_ends_at_num_predict_or_num_ctx_unless_shift_is_set(model):
    def get_finish_state(**settings):
        done = run_chat(model, "hi", **settings).done
        return done.reason, done.reply_tokens

    assert get_finish_state(num_predict=0) == ("length", 0)
    assert (
        get_finish_state(num_predict=10**9, num_ctx=64)
        == get_finish_state(num_predict=-1, num_ctx=64)
        == ("length", 64 - 21)
    )
    assert get_finish_state(num_predict=150, num_ctx=64, shift=True) == ("length", 150)


def test_padding_token_ids_are_never_sampled(model):
    assert run_chat(model, "hi", num_predict=1, logit_bias={319: 100.0}).logprobs[0].token != 319


@pytest.mark.parametrize(
    ("settings", "expected_error"),
    [
        ({"temprature": 1}, "`temprature` is not a setting"),
        ({"temperature": "hot"}, "`temperature`"),
        ({"temperature": float("nan")}, "`temperature` is nan"),
        ({"top_p": -1}, "`top_p` is -1"),
        ({"logit_bias": {5000: 1}}, "token 5000"),
        ({"top_logprobs": 99}, "`top_logprobs` is 99"),
        ({"stop": ["x"] * 1000}, "at most 256"),
        ({"format": "yaml"}, "`format`"),
        ({"think": True}, "does not support thinking"),
    ],
)
def test_invalid_setting_error_names_the_setting(model, settings, expected_error):
    with pytest.raises(RequestError, match=expected_error):
        model.chat("hi", **settings)


def test_invalid_input_error_names_the_cause(model):
    for call, expected_error in [
        (lambda: model.chat([{"content": "hi"}]), "`role`"),
        (lambda: model.chat([]), "`messages` is empty"),
        (lambda: model.generate([1, 99_999]), "id 99999"),
        (lambda: model.generate("", raw=True), "prompt is empty"),
        (lambda: model.detokenize([-1]), "id -1"),
        (lambda: model.embed("hi"), "does not support embeddings"),
    ]:
        with pytest.raises(RequestError, match=expected_error):
            call()


def test_extreme_settings_are_accepted(model):
    extreme_values = dict.fromkeys(
        ("seed", "top_k", "repeat_last_n", "num_keep", "num_ctx", "draft_num_predict"), 2**62
    )
    assert run_chat(model, "hi", repeat_penalty=0, typical_p=0, top_p=7, **extreme_values).done.reply_tokens == 40


def test_in_process_model_imports_no_event_loop_or_http_client(tiny_directory):
    script = "import puna, sys; puna.load(sys.argv[1]).chat('hi', num_predict=1); print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", script, tiny_directory], capture_output=True, text=True, check=True
    ).stdout
    assert "numpy" in modules and not {"asyncio", "httpx", "llguidance", "rich", "torch"} & set(modules.split())
