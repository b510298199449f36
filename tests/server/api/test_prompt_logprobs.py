"""`echo` with `logprobs`, and `prompt_logprobs`, compared with transformers."""

import numpy as np
import pytest

from tests.support.model_store import SUPPRESS_EOS_BIAS

PROMPTS = [np.random.default_rng(length).integers(3, 259, length).tolist() for length in (150, 1, 2, 40)]


@pytest.fixture(scope="module")
def compute_reference(server_directory, store):
    """Return a function that gives the logprobs of all tokens after each position of a prompt."""
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(server_directory / "tiny", dtype=torch.float32)
    return lambda tokens: model(torch.tensor([tokens])).logits[0].log_softmax(-1).detach().numpy()


def complete(server, **fields):
    return server.post("/v1/completions", **{"model": "tiny", "temperature": 0, "max_tokens": 1} | fields)["choices"]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_logprobs_match_transformers(server, compute_reference, max_tokens):
    complete(server, prompt=PROMPTS)  # fills the prefix cache, which holds no logits

    choices = complete(server, prompt=PROMPTS, echo=True, logprobs=1, max_tokens=max_tokens)

    for choice, prompt in zip(choices, PROMPTS, strict=True):
        reference = compute_reference(prompt)[:-1]
        logprobs = choice["logprobs"]
        assert {len(values) for values in logprobs.values()} == {len(prompt) + max_tokens}
        assert (logprobs["token_logprobs"][0], logprobs["top_logprobs"][0]) == (None, None)
        expected = [row[token] for row, token in zip(reference, prompt[1:], strict=True)]
        np.testing.assert_allclose(logprobs["token_logprobs"][1 : len(prompt)], expected, atol=0.01)
        highest = [max(top.values()) for top in logprobs["top_logprobs"][1 : len(prompt)]]
        np.testing.assert_allclose(highest, reference.max(-1), atol=0.01)


def test_prompt_logprobs_have_vllms_format(server, compute_reference):
    prompt = PROMPTS[3]

    [choice] = complete(server, prompt=prompt, prompt_logprobs=2)

    assert (choice["logprobs"], choice["prompt_logprobs"][0]) == (None, None)
    for entry, token, row in zip(
        choice["prompt_logprobs"][1:], prompt[1:], compute_reference(prompt)[:-1], strict=True
    ):
        assert {candidate["rank"] for candidate in entry.values()} == {1, 2, entry[str(token)]["rank"]}
        for token_id, candidate in entry.items():
            assert candidate["logprob"] == pytest.approx(row[int(token_id)], abs=0.01)
            assert candidate["logprob"] == pytest.approx(np.sort(row)[-candidate["rank"]], abs=0.01)


def test_chat_completions_return_prompt_logprobs(server):
    messages = [{"role": "user", "content": "Hi"}]

    reply = server.post("/v1/chat/completions", model="hello", messages=messages, prompt_logprobs=0)

    texts = [candidate["decoded_token"] for entry in reply["prompt_logprobs"][1:] for candidate in entry.values()]
    assert "".join(texts) == "user\nHi<|im_end|>\n<|im_start|>assistant\n"


def test_a_generated_eos_token_has_the_last_logprob(server):
    """lm-evaluation-harness discards the last entry, so without this one it would not score the last prompt token."""
    [choice] = complete(server, prompt="abc", echo=True, logprobs=1, logit_bias={"2": 100})

    assert (choice["text"], choice["finish_reason"]) == ("abc", "stop")
    assert choice["logprobs"]["tokens"] == ["a", "b", "c", "<|im_end|>"]


def test_a_greedy_token_equals_its_top_logprob_exactly(server):
    """lm-evaluation-harness tests this equality to decide whether a continuation is the greedy one."""
    prompt = PROMPTS[3]
    [choice] = complete(server, prompt=[*prompt, 3], prompt_logprobs=1, max_tokens=0)
    greedy_token = next(int(token) for token, entry in choice["prompt_logprobs"][-1].items() if entry["rank"] == 1)

    [choice] = complete(server, prompt=[*prompt, greedy_token], echo=True, logprobs=20, max_tokens=0)

    assert choice["logprobs"]["token_logprobs"][-1] == max(choice["logprobs"]["top_logprobs"][-1].values())


def test_streamed_echo_equals_the_whole_response(openai_client, server):
    ids = server.post("/api/tokenize", model="tiny", text="é the x")["tokens"]
    fields = {"prompt": ids, "echo": True, "logprobs": 2, "max_tokens": 3, "logit_bias": SUPPRESS_EOS_BIAS}
    [expected] = complete(server, **fields)

    chunks = [
        chunk.choices[0]
        for chunk in openai_client.completions.create(model="tiny", temperature=0, stream=True, **fields)
    ]

    assert expected["text"].startswith("é the x")
    assert expected["logprobs"]["text_offset"][:6] == [0, 1, 1, 5, 6, 7]
    assert "".join(chunk.text for chunk in chunks) == expected["text"]
    for name, values in expected["logprobs"].items():
        assert [value for chunk in chunks for value in getattr(chunk.logprobs, name)] == values


def test_a_constraint_that_forces_the_whole_reply_keeps_the_prompt_logprobs(server):
    [choice] = complete(server, prompt="abc", prompt_logprobs=0, regex="yes", max_tokens=9)

    assert (choice["text"], len(choice["prompt_logprobs"])) == ("yes", 3)
