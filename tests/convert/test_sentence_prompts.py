"""Prompts of sentence-transformers models, with that library as the oracle."""

import json
import subprocess

import numpy as np
import pytest

import puna
from puna.backends.llamacpp import unsupported
from puna.checkpoint import open_checkpoint
from puna.convert.convert import convert_model
from puna.errors import ModelFileError, RequestError
from tests.convert.support import create_stored_model, edit_json
from tests.support.model_store import add_model
from tests.support.processes import PUNA_COMMAND
from tests.support.server import run_server

PROMPTS = {"query": "find this: ", "passage": "[MASK] a text, "}
TEXTS = ["brick kiln", "a", "warm climate " * 20]  # The last one is truncated.
TOLERANCE = 2e-3


def write_bert(directory, class_name="BertModel", **config):
    import torch
    import transformers

    letters = "abcdefghijklmnopqrstuvwxyz:,"
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    transformers.BertTokenizer(vocab=vocabulary, model_max_length=48).save_pretrained(directory)
    config |= {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(tokens), initializer_range=0.15, **config)
    getattr(transformers, class_name)(config).save_pretrained(directory)
    return str(directory)


def write_embedder(directory, pooling_mode="mean", include_prompt=True):
    """Return the reference model, which is saved in `directory`."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

    encoder = Transformer(write_bert(directory.with_name("bert")))
    modules = [encoder, Pooling(64, pooling_mode, include_prompt=include_prompt), Normalize()]
    reference = SentenceTransformer(modules=modules, prompts=PROMPTS, default_prompt_name="passage", device="cpu")
    reference.save(str(directory), create_model_card=False)
    return reference


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize("pooling_mode", ["mean", "cls", "lasttoken"])
def test_embeddings_match_in_place_converted_and_stored(tmp_path, pooling_mode, include_prompt):
    directory = tmp_path / "model"
    reference = write_embedder(directory, pooling_mode, include_prompt)
    expected = {name: reference.encode(TEXTS, prompt_name=name) for name in (None, "query", "document")}
    expected[""] = reference.encode(TEXTS, prompt="")
    convert_model(str(directory), tmp_path / "model.gguf")

    assert np.abs(expected[None] - expected["query"]).max() > 5 * TOLERANCE
    for source in (directory, tmp_path / "model.gguf", create_stored_model(directory, trial=True).name):
        with puna.load(source) as model:
            for name, vectors in expected.items():
                np.testing.assert_allclose(model.embed(TEXTS, prompt_name=name), vectors, atol=TOLERANCE)


def test_cross_encoder_prompt_is_prepended_to_query(tmp_path):
    from sentence_transformers import CrossEncoder

    source = write_bert(tmp_path / "bert", "BertForSequenceClassification", num_labels=1)
    reference = CrossEncoder(source, prompts=PROMPTS, default_prompt_name="query", device="cpu")
    reference.save_pretrained(str(tmp_path / "model"), create_model_card=False)

    with puna.load(tmp_path / "model") as model:
        for name in (None, "passage"):
            expected = reference.predict([("heat", text) for text in TEXTS], prompt_name=name)
            np.testing.assert_allclose(model.rerank("heat", TEXTS, prompt_name=name), expected, atol=TOLERANCE)


def test_prompt_name_over_http_and_cli(tmp_path):
    reference = write_embedder(tmp_path / "model", include_prompt=False)
    add_model(tmp_path / "store", "embedder", tmp_path / "model")
    text = TEXTS[0]

    with run_server(tmp_path) as server:
        for fields in ({}, {"prompt_name": "query"}):
            body = {"model": "embedder"} | fields
            command = [*PUNA_COMMAND, "run", "embedder", text, *(f"--prompt-name={name}" for name in fields.values())]
            vectors = [
                server.post("/api/embed", input=text, **body)["embeddings"][0],
                server.post("/api/embeddings", prompt=text, **body)["embedding"],
                server.post("/v1/embeddings", input=text, **body)["data"][0]["embedding"],
                json.loads(subprocess.check_output(command, env=server.environment, stdin=subprocess.DEVNULL)),
            ]
            np.testing.assert_allclose(vectors, [reference.encode(text, **fields)] * 4, atol=TOLERANCE)
        response = server.http.post("/v1/embeddings", json={"model": "embedder", "input": text, "prompt_name": "x"})

    assert response.status_code == 400
    assert "'query', 'document', 'passage'" in response.text


@pytest.mark.parametrize("include_prompt", [True, False])
def test_llama_cpp_is_not_given_model_that_excludes_prompt(tmp_path, include_prompt):
    write_embedder(tmp_path / "model", include_prompt=include_prompt)

    unsupported_features = list(unsupported.find_unsupported_in_header(open_checkpoint(tmp_path / "model")))

    assert unsupported_features == ([] if include_prompt else ["pooling without the prompt"])


def test_prompt_with_token_ids_is_rejected(tmp_path):
    reference = write_embedder(tmp_path / "model")
    token_ids = reference.tokenizer(TEXTS[0]).input_ids

    with puna.load(tmp_path / "model") as model:
        with pytest.raises(RequestError, match="prompt_name"):
            model.embed([token_ids])
        actual = model.embed([token_ids], prompt_name="")

    np.testing.assert_allclose(actual, reference.encode(TEXTS[:1], prompt=""), atol=TOLERANCE)


@pytest.mark.parametrize("changes", [{"default_prompt_name": "absent"}, {"prompts": {"query": 1}}])
def test_invalid_prompt_config_names_file_and_key(tmp_path, changes):
    write_embedder(tmp_path / "model")
    edit_json(tmp_path / "model" / "config_sentence_transformers.json", **changes)

    with pytest.raises(ModelFileError, match=rf"config_sentence_transformers\.json: .* {next(iter(changes))} "):
        puna.load(tmp_path / "model")
