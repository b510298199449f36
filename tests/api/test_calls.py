"""Lists of prompts, the asyncio methods, alternative spellings of settings, adapters, and wrong arguments."""

import asyncio
import json
from contextlib import aclosing
from typing import Literal

import numpy as np
import pydantic
import pytest
from safetensors.numpy import load_file, save_file

import puna
from tests.support.model_store import WEATHER_ARGUMENTS, WEATHER_TOOL
from tests.support.scripted import TOOLS_TEMPLATE, write_scripted_directory
from tests.support.server import wait_until
from tests.support.tiny import write_tiny_directory

GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}
UNBOUNDED = {"max_tokens": 10**9, "ignore_eos": True, "shift": True}


class Verdict(pydantic.BaseModel):
    label: Literal["spam", "ham"]


def test_a_list_gives_the_replies_of_separate_calls_in_order(model):
    texts = ["the thin line " * 9, "a", "in"]
    ids = list(map(model.tokenize, texts))
    expected_chats = [model.chat(text, **GREEDY).content for text in texts]
    expected_completions = [model.generate(text, raw=True, **GREEDY).content for text in texts]
    conversations = [[{"role": "user", "content": text}] for text in texts]

    assert len(set(expected_completions)) == 3
    for replies in (model.chat(texts, **GREEDY), model.chat(conversations, **GREEDY), model.generate(texts, **GREEDY)):
        assert list(map(str, replies)) == expected_chats
    assert list(map(str, model.generate(ids, **GREEDY))) == expected_completions
    assert list(map(str, asyncio.run(model.achat(texts, **GREEDY)))) == expected_chats
    assert asyncio.run(model.agenerate(np.array(ids[0]), **GREEDY)).content == expected_completions[0]
    assert model.generate([]) == []


def test_an_invalid_prompt_is_reported_by_index_before_any_runs(model):
    step_count = model.stats().steps

    with pytest.raises(puna.PunaError, match=r"index 1: .*exceeds the context length"):
        model.generate(["a", "x" * 3000])

    assert model.stats().steps == step_count


def test_prompt_logprobs_match_the_logits_of_each_prefix(model):
    ids = model.tokenize("the thin line")
    rows = [model.logits(ids[:end])[0] for end in range(1, len(ids))]
    expected = [row[token] - np.log(np.exp(row).sum()) for row, token in zip(rows, ids[1:], strict=True)]

    reply = model.generate(ids, prompt_logprobs=1, max_tokens=0)

    np.testing.assert_allclose([entry.logprob for entry in reply.prompt_logprobs], [0, *expected], atol=1e-4)
    assert [entry.top[0].token for entry in reply.prompt_logprobs[1:]] == [row.argmax() for row in rows]


def test_cancelling_a_task_stops_its_requests(model):
    async def cancel_task():
        task = asyncio.create_task(model.agenerate(["a", "b"], **UNBOUNDED))
        await asyncio.to_thread(wait_until, lambda: model.stats().running == 2)
        task.cancel()
        await asyncio.wait([task])
        return model.stats().running

    assert asyncio.run(cancel_task()) == 0


def test_astream_yields_the_reply_and_closing_it_stops_the_request(model):
    async def read_streams():
        text = "".join([delta.content async for delta in model.astream("a", **GREEDY)])
        async with aclosing(model.astream("a", **UNBOUNDED)) as deltas:
            await anext(deltas)
        return text, model.stats().running

    assert asyncio.run(read_streams()) == (model.chat("a", **GREEDY).content, 0)


def test_aembed_and_arerank_equal_the_blocking_methods(download_hub_model):
    with puna.load(download_hub_model("sentence-transformers/all-MiniLM-L6-v2")) as embedder:
        np.testing.assert_array_equal(asyncio.run(embedder.aembed(["a", "b"])), embedder.embed(["a", "b"]))
    with puna.load(download_hub_model("cross-encoder/ms-marco-MiniLM-L6-v2")) as reranker:
        np.testing.assert_array_equal(asyncio.run(reranker.arerank("a", ["a", "b"])), reranker.rerank("a", ["a", "b"]))


def test_a_pydantic_class_constrains_and_parses_the_reply(model):
    reply = model.chat("a", format=Verdict, seed=1)

    assert reply.parsed == Verdict(**json.loads(reply.content))
    with pytest.raises(puna.PunaError, match="truncated after 2 tokens"):
        _ = model.chat("a", format=Verdict, max_tokens=2).parsed


def test_constraints_have_plain_spellings(model):
    assert model.chat("a", choices=["red", "green"]).content in ("red", "green")
    assert model.chat("a", regex="[0-9]{3}").content.isdigit()
    assert model.chat("a", grammar='root ::= "yes"').content == "yes"


def test_tool_choice_takes_openais_spellings(tmp_path):
    with puna.load(write_scripted_directory(tmp_path, ["Hello"], template=TOOLS_TEMPLATE)) as model:
        for choice in ("required", {"type": "function", "function": {"name": "weather"}}):
            reply = model.chat(
                "Hi", tools=[WEATHER_TOOL], tool_choice=choice, think=False, temperature=0, max_tokens=200
            )
            assert reply.tool_calls[0].arguments == WEATHER_ARGUMENTS
        assert model.chat("Hi", tools=[WEATHER_TOOL], tool_choice="none", temperature=0).content == "Hello"


def test_an_adapter_equals_its_merged_weights(tiny_directory, tmp_path):
    down, up = np.random.default_rng(0).standard_normal((2, 2, 64), np.float32) / 4
    name = "model.layers.0.self_attn.o_proj"
    adapter = tmp_path / "lora"
    adapter.mkdir()
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "base_model_name_or_path": str(tiny_directory)}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    lora_weights = {
        f"base_model.model.{name}.lora_A.weight": down,
        f"base_model.model.{name}.lora_B.weight": up.T.copy(),
    }
    save_file(lora_weights, adapter / "adapter_model.safetensors")
    merged_directory = write_tiny_directory(tmp_path / "merged")
    weights = load_file(merged_directory / "model.safetensors")
    weights[f"{name}.weight"] += up.T @ down
    save_file(weights, merged_directory / "model.safetensors")

    with puna.load(tiny_directory, adapter=adapter) as adapted, puna.load(merged_directory) as merged:
        np.testing.assert_allclose(adapted.logits([5, 6, 7])[0], merged.logits([5, 6, 7])[0], atol=0.02)
        assert not adapted.notes
    with pytest.warns(UserWarning, match="whose weights differ"):
        puna.load(merged_directory, adapter=adapter).close()


@pytest.mark.parametrize(
    ("call", "expected_error"),
    [
        (lambda model: puna.load(None), "`model`"),
        (lambda model: puna.load("tiny", num_thread="2"), "`num_thread`"),
        (lambda model: puna.load(model.resolved_model.weights, adapter="./absent"), "no such adapter"),
        (lambda model: model.chat(None), "`messages`"),
        (lambda model: model.chat({"role": "user", "content": "a"}), "`messages`"),
        (lambda model: model.generate(5), "`prompt`"),
        (lambda model: model.generate(b"abc"), "`prompt`"),
        (lambda model: model.generate(["a", 5]), "`prompt`"),
        (lambda model: model.chat("a", max_tokens="5"), "`max_tokens`"),
        (lambda model: model.chat("a", max_tokens=5, num_predict=5), "alias"),
        (lambda model: model.chat("a", prompt_logprobs=-1), "`prompt_logprobs`"),
        (lambda model: model.chat("a", tool_choice="always"), "`tool_choice`"),
        (lambda model: model.chat("a", tools=[print]), "`tools`"),
        (lambda model: model.chat("a", choices="yes"), "`choices`"),
        (lambda model: model.chat("a", choices=["yes"], format="json"), "only one constraint"),
        (lambda model: model.chat("a", format={"const": object()}), "`format`"),
        (lambda model: model.chat("a", format=int), "`format`"),
        (lambda model: model.embed(5), "`texts`"),
        (lambda model: model.rerank("a", "b"), "`documents`"),
        (lambda model: model.tokenize(["a"]), "`text`"),
        (lambda model: model.detokenize(["a"]), "`tokens`"),
        (lambda model: model.logits("a"), "`tokens`"),
        (lambda model: next(model.events("a")), "`request`"),
    ],
)
def test_a_wrong_argument_raises_a_puna_error(model, call, expected_error):
    with pytest.raises(puna.PunaError, match=expected_error):
        call(model)
