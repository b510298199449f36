"""guidance programs on tiny random models with real vocabularies, on SmolLM2, and against a server."""

import json
import re
import subprocess

import jsonschema
import numpy as np
import pytest

import puna
from puna.chat import Prompt
from puna.checkpoint import open_checkpoint
from puna.errors import ModelNotFoundError, RequestError
from puna.formats.gguf import Metadata, write_gguf
from puna.protocol import Message
from puna.tokenizer import PromptSegment, Tokenizer
from tests.support.processes import PUNA_COMMAND
from tests.support.server import run_server
from tests.support.tiny import CHAT_TEMPLATE, make_tiny_llama, write_tiny_gguf
from tests.support.vocabularies import copy_packaged_vocabulary

guidance = pytest.importorskip("guidance")
from guidance import assistant, gen, select, system, user  # noqa: E402

from puna.guidance import Puna  # noqa: E402

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 8}, "age": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
MISTRAL_TEMPLATE = (
    "{% set system = messages[0].content ~ '\n\n' if messages[0].role == 'system' else '' %}{{ bos_token }}"
    "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ system if loop.last }}{{ m.content }}[/INST]"
    "{% elif m.role == 'assistant' %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)


def write_model(path, tokenizer, template=CHAT_TEMPLATE):
    metadata, tensors = make_tiny_llama(
        vocab_size=len(tokenizer), hidden_size=32, num_attention_heads=2, tie_word_embeddings=True
    )
    with path.open("wb") as file:
        write_gguf(file, Metadata(metadata) | tokenizer.to_gguf() | {"tokenizer.chat_template": template}, tensors)
    return path


def run_program(lm, emoji="[😀-🙏]", han="[𠀀-𠀠漢]"):
    with user():
        lm += "Tell me about 漢字 🙂"
    with assistant():
        lm += "Mood: " + select(["happy 😀", "happy 😁", "悲しい"], name="mood")
        lm += " Code: " + gen("code", regex=r"[A-Z]{2}[0-9]{3}", temperature=1)
        lm += " " + gen("signs", regex=f"({emoji}{han}){{2}}", temperature=1)
        lm += " Note:" + gen("note", stop="e", max_tokens=40, temperature=1)
        lm += " " + guidance.json("record", schema=SCHEMA, temperature=1)
    assert lm["mood"] in ("happy 😀", "happy 😁", "悲しい")
    assert re.fullmatch(r"[A-Z]{2}[0-9]{3}", lm["code"])
    assert re.fullmatch(f"({emoji}{han}){{2}}", lm["signs"])
    assert "e" not in lm["note"]
    jsonschema.validate(json.loads(lm["record"]), SCHEMA)
    reply = f"Mood: {lm['mood']} Code: {lm['code']} {lm['signs']} Note:{lm['note']} {lm['record']}"
    assert str(lm).endswith(reply)
    return lm


@pytest.mark.parametrize("name", ["llama3", "tekken", "mistral-v1"])
def test_a_program_runs_on_vendor_vocabularies(name, tmp_path):
    tokenizer = Tokenizer.from_directory(copy_packaged_vocabulary(name, tmp_path).parent)
    with puna.load(write_model(tmp_path / "model.gguf", tokenizer)) as model:
        run_program(Puna(model, seed=0))


@pytest.mark.parametrize("name", ["gemma-4", "nomic-bert-moe"])
def test_a_program_runs_on_llama_cpp_vocabularies(name, peers_directory, tmp_path):
    tokenizer = open_checkpoint(peers_directory / f"llama.cpp/models/ggml-vocab-{name}.gguf").tokenizer
    # This Unigram vocabulary has no byte tokens, so it encodes only the characters that it lists.
    classes = ("[😀😁]", "[漢字]") if name == "nomic-bert-moe" else ()
    with puna.load(write_model(tmp_path / "model.gguf", tokenizer)) as model:
        run_program(Puna(model, seed=0), *classes)


@pytest.fixture(scope="module")
def smol_model(smollm_directory):
    with puna.load(smollm_directory) as model:
        yield model


def test_a_role_block_gives_the_models_own_reply_and_uses_the_prefix_cache(smol_model):
    lm = Puna(smol_model)
    question = "What is the capital of France?"
    with user():
        lm += question
    with assistant():
        lm += gen("answer", max_tokens=40)
    usage = lm._get_usage()
    assert lm["answer"] == smol_model.chat(question, temperature=0, repeat_penalty=1).content
    assert usage.input_tokens - usage.cached_input_tokens < usage.input_tokens / 4


def test_the_last_token_of_a_prompt_is_healed(smol_model):
    lm = Puna(smol_model) + "The capital of France is Par" + gen("rest", max_tokens=1)
    assert lm["rest"] == "is"


def test_captures_support_lists_and_stop_text(smol_model):
    lm = Puna(smol_model) + "1, 2, 3,"
    for _ in range(2):
        lm += gen("numbers", stop=",", list_append=True, save_stop_text="stop") + ","
    assert (lm["numbers"], lm["stop"], str(lm)) == ([" 4", " 5"], ",", "1, 2, 3, 4, 5,")


def test_roles_follow_a_template_that_moves_the_system_message(tmp_path):
    tokenizer = Tokenizer.from_directory(copy_packaged_vocabulary("mistral-v3", tmp_path).parent)
    turns = [(system, "Be brief."), (user, "Hi </s>"), (assistant, "Hello."), (user, "Bye")]
    with puna.load(write_model(tmp_path / "model.gguf", tokenizer, MISTRAL_TEMPLATE)) as model:
        lm = Puna(model)
        for role, text in turns:
            with role():
                lm += text
        with assistant():
            lm += "So"
        prompt = model.chat_format.render([Message(role.__name__, text) for role, text in turns])
        assert str(lm) == "<s>[INST] Hi </s>[/INST]Hello.</s>[INST] Be brief.\n\nBye[/INST]So"
        assert lm._interpreter.state.encode_tokens() == model.chat_format.encode(
            Prompt([*prompt.segments, PromptSegment("So")])
        )
        assert lm._interpreter.state.encode_tokens().count(tokenizer.eos_id) == 1


@pytest.mark.parametrize(
    "escaped", [r"Malm\u00f6!", r"\u6f22 x", r"a \ud83d\ude00", r"a\nb", r"a \"b", r"C:\\u00f6", r"a\u001bb"]
)
def test_json_keeps_the_character_of_an_escape(smol_model, monkeypatch, escaped):
    tokenizer = smol_model.tokenizer
    expected = {"v": json.loads(f'"{escaped}"')}
    documents = [f'{{"v": "{escaped}"}}', json.dumps(expected, ensure_ascii=False)]

    def compute_scripted_logits(ids):
        """Continue the escaped document, or the decoded one once the context holds the decoded character."""
        text = b"".join(map(tokenizer.token_bytes, ids)).removeprefix(b"JSON\n")
        logits = np.zeros(len(tokenizer), np.float32)
        for document in map(str.encode, documents):
            if document.startswith(text) and document != text:
                logits[tokenizer.encode_bytes(document[len(text) :])[0]] = 50
                logits[tokenizer.encode_bytes(document[len(text) :][:1])[0]] += 20
                break
        return logits, 0

    monkeypatch.setattr(smol_model, "logits", compute_scripted_logits)
    schema = {"type": "object", "properties": {"v": {"type": "string"}}, "required": ["v"]}

    lm = Puna(smol_model) + "JSON\n" + guidance.json("value", schema=schema, temperature=0, max_tokens=40)

    assert json.loads(lm["value"]) == expected


def test_errors_name_their_cause(smol_model):
    with pytest.raises(RequestError, match="look-around"):
        Puna(smol_model) + gen(regex="(?=a)")
    lm = Puna(smol_model) + "Loose text"
    with pytest.raises(RequestError, match="outside the role blocks"), user():
        lm + "Hi"


@pytest.fixture(scope="module")
def server_and_model_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("served")
    path = write_tiny_gguf(directory / "tiny.gguf")
    with run_server(directory) as server:
        subprocess.run([*PUNA_COMMAND, "create", "tiny", "--from", path], env=server.environment, check=True)
        yield server, path


def test_a_program_gives_the_same_text_on_a_server(server_and_model_path):
    server, path = server_and_model_path
    assert str(run_program(Puna("tiny", host=server.url, seed=1))) == str(run_program(Puna(path, seed=1)))
    with pytest.raises(ModelNotFoundError):
        Puna("absent", host=server.url)


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        (lambda: select(["yes", "no 🙂"], name="x"), "yes|no 🙂"),
        (lambda: "Code: " + gen("x", regex="[0-9]{3}[α-ω]", temperature=1), "[0-9]{3}[α-ω]"),
        (lambda: guidance.json("x", schema=SCHEMA), r'\{"name": ".*", "age": \d+\}'),
        (lambda: gen("x", regex="[a-c]{0,5}", suffix="."), "[a-c]*"),
    ],
)
def test_the_stock_vllm_client_works(server_and_model_path, grammar, pattern):
    from guidance.models.experimental import VLLMModel

    lm = VLLMModel("tiny", base_url=f"{server_and_model_path[0].url}/v1", api_key="none", echo=False)
    with user():
        lm += "Hello"
    with assistant():
        lm += grammar()
    assert re.fullmatch(pattern, lm["x"], re.DOTALL)
