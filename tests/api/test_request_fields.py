"""The Python API implements a setting or message key, or rejects it by name."""

import pytest

import puna
from puna.protocol import Delta, Done
from tests.support.scripted import write_scripted_directory


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with puna.load(write_scripted_directory(tmp_path_factory.mktemp("model"), ["Hello", " there"])) as model:
        yield model


@pytest.mark.parametrize(
    ("message", "settings", "name"),
    [
        ({"images": ["AA=="]}, {}, "images"),
        ({"reasoning_content": "Hmm"}, {}, "reasoning_content"),
        ({"role": "system"}, {"system": "Rule A"}, "system"),
        ({}, {"tool_choice": {"type": "function", "function": {"name": "read"}}}, "tool_choice"),
    ],
)
def test_chat_rejects_unsupported_fields(model, message, settings, name):
    with pytest.raises(puna.PunaError, match=name):
        model.chat([{"role": "user", "content": "Hi"} | message], **settings)


def test_chat_accepts_empty_unknown_keys(model):
    assert (
        model.chat([{"role": "user", "content": "Hi", "images": [], "audio": None}], temperature=0).content
        == "Hello there"
    )


def test_a_raw_prompt_rejects_a_system_message(model):
    with pytest.raises(puna.PunaError, match="`system`"):
        model.generate("Hi", raw=True, system="Rule A")


def test_stop_settings_apply(model):
    second_token = model.chat("Hi", temperature=0, top_logprobs=0).logprobs[1].token

    assert model.chat("Hi", temperature=0, stop_token_ids=[second_token]).content == "Hello"
    assert model.chat("Hi", num_predict=9, ignore_eos=True).done.reply_tokens == 9
    assert model.chat("Hi", min_tokens=5, logit_bias={2: 100}).done.reply_tokens == 6


def test_stream_warns_of_a_truncated_prompt(model):
    with pytest.warns(UserWarning, match="tokens were"):
        list(model.stream("x" * 100, num_ctx=64, truncate=True))


def test_stream_warns_when_memory_ends_the_reply(model, monkeypatch):
    events = [Delta("Hello"), Done(reason="length", reply_tokens=1, out_of_memory=True)]
    monkeypatch.setattr(model, "events", lambda request: (event for event in events))

    with pytest.warns(UserWarning, match="memory"):
        assert list(model.stream("Hi")) == events[:1]


def test_embed_warns_of_a_truncated_input(download_hub_model):
    with puna.load(download_hub_model("sentence-transformers/all-MiniLM-L6-v2")) as embedder:
        limit = embedder.info.context_length
        with pytest.warns(UserWarning, match="^12 tokens"):
            embedder.embed("word " * (limit + 10))
