"""Published models, through the Python API, against transformers and sentence-transformers."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import puna
from puna.errors import RequestError, UnsupportedError
from tests.models.outputs import convert_to_gguf

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    "The quick brown fox jumps over the lazy dog.",
    "Él pidió un CAFÉ en Zürich, naïvely.",
    "今天的天气很好，我们去公园散步吧。 Привет, мир! 🙂",
    "a",
    "def add(a, b):\n\treturn a + b  # " + "and so on " * 20,
]


def load_sentence_transformer(directory):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(directory), device="cpu")


def assert_cosine_similarity(vectors, expected, min_cosine=0.9999):
    expected = np.asarray(expected) / np.linalg.norm(expected, axis=1, keepdims=True)
    assert vectors.shape == expected.shape
    assert (vectors * expected).sum(axis=1).min() > min_cosine


def assert_embeddings_match_reference(directory, texts):
    with puna.load(directory) as model:
        vectors = model.embed(texts)
    assert_cosine_similarity(vectors, load_sentence_transformer(directory).encode(texts))
    return vectors


@pytest.fixture
def minilm_copy(download_hub_model, tmp_path):
    """The weights are linked; the other files may be edited."""

    def copy(source, target):
        return Path(target).symlink_to(source) if source.endswith(".safetensors") else shutil.copyfile(source, target)

    return shutil.copytree(download_hub_model(MINILM), tmp_path / "copy", copy_function=copy)


def edit_json(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def test_gpt2_matches_transformers(download_hub_model):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    directory = download_hub_model("openai-community/gpt2")
    tokens = AutoTokenizer.from_pretrained(directory).encode(" ".join(TEXTS[:2]))
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(directory)(torch.tensor([tokens])).logits[0].numpy()

    with puna.load(directory) as model:
        assert model.tokenize(" ".join(TEXTS[:2])) == tokens
        for length in (1, 7, len(tokens)):
            np.testing.assert_allclose(model.logits(tokens[:length])[0], expected[length - 1], rtol=1e-3)


@pytest.mark.parametrize(
    "name", [MINILM, "intfloat/e5-small-v2", "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"]
)
def test_an_encoder_matches_sentence_transformers(name, download_hub_model):
    assert_embeddings_match_reference(download_hub_model(name), TEXTS)


def test_the_ms_marco_reranker_matches_sentence_transformers(download_hub_model):
    from sentence_transformers import CrossEncoder

    directory = download_hub_model("cross-encoder/ms-marco-MiniLM-L6-v2")
    query = "How many people live in Berlin?"
    documents = ["Berlin has 3,520,031 registered inhabitants.", "Berlin is known for its museums.", *TEXTS[:3]]
    documents.append("People live in Berlin. " * 120)  # exceeds the input limit
    expected = CrossEncoder(str(directory), device="cpu").predict([(query, document) for document in documents])

    with puna.load(directory) as model:
        scores = model.rerank(query, documents).astype(np.float64)

    np.testing.assert_allclose(np.log(scores / (1 - scores)), expected, atol=0.02)


def test_a_bert_gguf_with_a_repeated_key_embeds_capitals_and_accents(cases_directory):
    expected = json.loads((cases_directory / "expected.json").read_text())["embeddings"]

    with puna.load(cases_directory / "gguf/duplicate-key.gguf") as model:
        assert_cosine_similarity(model.embed(list(expected)), list(expected.values()))


def test_llama_cpps_minilm_matches_sentence_transformers(peers_directory, download_hub_model):
    with puna.load(peers_directory / "models/minilm-f16.gguf") as model:
        assert_cosine_similarity(
            model.embed(TEXTS), load_sentence_transformer(download_hub_model(MINILM)).encode(TEXTS), 0.999
        )


def test_long_input_is_truncated_like_the_reference(download_hub_model):
    words = ["red", "green", "sea", "stone", "bread", "king", "cold"] * 400
    under, exact, over, far = (" ".join(words[: tokens - 2]) for tokens in (255, 256, 257, 2560))

    vectors = assert_embeddings_match_reference(
        download_hub_model(MINILM), ["short", under, exact, over, "also short", far]
    )

    np.testing.assert_array_equal(vectors[[3, 5]], vectors[[2, 2]])
    with puna.load(download_hub_model(MINILM)) as model:
        np.testing.assert_array_equal(model.embed(exact, truncate=False), vectors[2])
        with pytest.raises(RequestError, match=r"input 1 .* limit of 256"):
            model.embed(["short", over], truncate=False)


def test_lowercasing_follows_the_tokenizer_config(minilm_copy):
    texts = ["THE BANK RAISED ITS RATES", "the bank raised its rates", "A CAT SLEEPS", "a cat sleeps"]

    uncased = assert_embeddings_match_reference(minilm_copy, texts)
    edit_json(minilm_copy / "tokenizer_config.json", lambda config: config | {"do_lower_case": False})
    cased = assert_embeddings_match_reference(minilm_copy, texts)

    np.testing.assert_array_equal(uncased[::2], uncased[1::2])
    assert uncased[0] @ uncased[2] < 0.5
    assert cased[0] @ cased[1] < 0.9


def test_pooling_follows_the_module_config(minilm_copy):
    first = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    edit_json(minilm_copy / "1_Pooling/config.json", lambda config: config | first)

    assert_embeddings_match_reference(minilm_copy, TEXTS[:2])


def test_a_dense_module_is_kept_by_saving_and_conversion(download_hub_model, tmp_path):
    from sentence_transformers.base.modules import Dense

    reference = load_sentence_transformer(download_hub_model(MINILM))
    reference.append(Dense(384, 128))
    reference.save(str(tmp_path / "dense"))

    vectors = assert_embeddings_match_reference(tmp_path / "dense", TEXTS[:2])

    assert vectors.shape == (2, 128)
    with puna.load(convert_to_gguf(tmp_path / "dense", tmp_path / "dense.gguf")) as model:
        np.testing.assert_array_equal(model.embed(TEXTS[:2]), vectors)


def test_an_unknown_module_is_named_in_the_error(minilm_copy):
    module = {"idx": 3, "name": "3", "path": "3_LSTM", "type": "sentence_transformers.models.LSTM"}
    edit_json(minilm_copy / "modules.json", lambda modules: [*modules, module])

    with pytest.raises(UnsupportedError, match="LSTM"):
        puna.load(minilm_copy)


@pytest.mark.parametrize(
    ("file", "settings", "cause"),
    [
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "chat template"),
    ],
)
def test_embedding_model_without_its_chat_template_is_rejected(file, settings, cause, minilm_copy):
    edit_json(minilm_copy / file, lambda config: config | settings)

    with pytest.raises(UnsupportedError, match=cause):
        puna.load(minilm_copy)


def test_a_decoder_embeds_by_its_last_token(make_editable_model, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    directory = make_editable_model("qwen3").directory
    edit_json(
        directory / "tokenizer_config.json",
        lambda config: config | {"chat_template": None, "pad_token": "<|endoftext|>"},
    )
    decoder = Transformer(str(directory))
    SentenceTransformer(modules=[decoder, Pooling(64, "lasttoken")], device="cpu").save(str(tmp_path / "embedder"))

    assert_embeddings_match_reference(tmp_path / "embedder", TEXTS)
