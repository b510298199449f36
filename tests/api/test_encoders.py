from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import puna
from puna.errors import RequestError
from puna.protocol import EmbedRequest, Options

TEXTS = ["A café by the SEA", "", "word " * 30, "Quarterly revenue rose."]


@pytest.fixture(scope="module")
def embedder(download_hub_model):
    with puna.load(download_hub_model("sentence-transformers/all-MiniLM-L6-v2")) as model:
        yield model


def embed_ids(model, ids, **fields):
    return np.frombuffer(model.compute_vectors(EmbedRequest(inputs=(tuple(ids),), **fields)).data, "<f4")


def test_embedding_is_batch_invariant(embedder):
    unbatched = np.stack([embedder.embed(text) for text in TEXTS])
    with ThreadPoolExecutor(4) as pool:
        for batch in pool.map(embedder.embed, [TEXTS] * 4):
            np.testing.assert_array_equal(batch, unbatched)
    np.testing.assert_allclose(np.linalg.norm(unbatched, axis=1), 1, rtol=1e-5)
    assert embedder.embed("a cafe near the ocean") @ unbatched[0] > 0.7 > 0.2 > unbatched[3] @ unbatched[0]
    assert embedder.embed([]).shape == (0, 384)


def test_dimensions_truncates_and_renormalizes(embedder):
    prefix = embedder.embed(TEXTS[0])[:64]
    np.testing.assert_allclose(embedder.embed(TEXTS[0], dimensions=64), prefix / np.linalg.norm(prefix), atol=1e-6)
    with pytest.raises(RequestError, match="384 values"):
        embedder.embed(TEXTS[0], dimensions=385)


def test_truncation_keeps_the_separator_token(embedder):
    max_word_count = embedder.info.context_length - 2
    word_counts = (max_word_count - 1, max_word_count, max_word_count + 1, 1000 * max_word_count)
    texts = ["word " * word_count for word_count in word_counts]
    under, exact, over, far_over, short = embedder.embed([*texts, "word"])
    assert (exact == over).all() and (exact == far_over).all() and (exact != under).any()
    np.testing.assert_array_equal(short, embedder.embed("word"))
    np.testing.assert_array_equal(embed_ids(embedder, [101, *[2773] * 600, 102], options=Options(num_batch=8)), exact)
    assert embedder.embed("word " * max_word_count, truncate=False).shape == (384,)
    with pytest.raises(RequestError, match=f"exceeds the context length: input 1 .* limit of {max_word_count + 2}"):
        embedder.embed(["word", "word " * (max_word_count + 1)], truncate=False)


def test_token_ids_match_text_and_ids_of_another_tokenizer_are_rejected(embedder):
    token_ids = [101, *embedder.tokenize("hello world"), 102]
    np.testing.assert_array_equal(embed_ids(embedder, token_ids), embedder.embed("hello world"))
    for invalid_ids in ([15339, 1917], [101, 99_999, 102], []):
        with pytest.raises(RequestError, match=r"client tokenized the input.*send text"):
            embed_ids(embedder, invalid_ids)


def test_encoder_rejects_chat(embedder):
    with pytest.raises(RequestError, match="does not support chat"):
        embedder.chat("hi")


def test_reranker_matches_model_card_scores(download_hub_model):
    documents = [
        "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
        "Berlin is well known for its museums.",
    ]
    with puna.load(download_hub_model("cross-encoder/ms-marco-MiniLM-L6-v2")) as model:
        scores = model.rerank("How many people live in Berlin?", [*documents, "", "Berlin " * 5000]).astype(float)
    np.testing.assert_allclose(np.log(scores / (1 - scores))[:2], [8.607, -4.320], atol=0.1)
    assert scores.argmax() == 0
