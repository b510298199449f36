"""Embeddings and reranking over HTTP."""

import base64
import json
import os
import subprocess

import numpy as np
import ollama
import openai
import pytest

from tests.support.processes import PUNA_COMMAND

TEXTS = ["The cat sat on the mat.", "A kitten rests on a rug.", "Interest rates rose again."]
MAX_INPUT_TOKENS = 256  # `max_seq_length` in this model's sentence-transformers config


def test_every_route_returns_the_same_unit_vectors(server, embedder, ollama_client, openai_client):
    vectors = np.array(ollama_client.embed(embedder, TEXTS).embeddings)
    through_openai = openai_client.embeddings.create(model=embedder, input=TEXTS)
    base64_item = server.post("/v1/embeddings", model=embedder, input=TEXTS[0], encoding_format="base64")["data"][0]

    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
    assert vectors[0] @ vectors[1] > 0.5 > vectors[0] @ vectors[2]
    np.testing.assert_allclose([item.embedding for item in through_openai.data], vectors, atol=1e-7)
    np.testing.assert_allclose(np.frombuffer(base64.b64decode(base64_item["embedding"]), "<f4"), vectors[0], atol=1e-7)
    np.testing.assert_allclose(ollama_client.embeddings(embedder, TEXTS[1]).embedding, vectors[1], atol=1e-7)
    assert ollama_client.embed(embedder, []).embeddings == []


def test_dimensions_truncate_and_renormalize(embedder, ollama_client):
    full, truncated = (
        np.array(ollama_client.embed(embedder, TEXTS[0], dimensions=n).embeddings[0]) for n in (None, 32)
    )

    np.testing.assert_allclose(truncated, full[:32] / np.linalg.norm(full[:32]), atol=1e-6)


def test_unknown_encoding_error_lists_valid_encodings(embedder, openai_client):
    with pytest.raises(openai.BadRequestError, match="`float` or `base64`"):
        openai_client.embeddings.create(model=embedder, input="a", encoding_format="int8")


def test_overlong_input_is_truncated_or_rejected(embedder, ollama_client):
    exact, over, far_over = (
        "word " * (MAX_INPUT_TOKENS - 2 + extra_count) for extra_count in (0, 1, 10 * MAX_INPUT_TOKENS)
    )

    short, *long = ollama_client.embed(embedder, [TEXTS[0], exact, over, far_over], options={"num_batch": 8}).embeddings

    assert long[1:] == [pytest.approx(long[0], abs=1e-5)] * 2
    tolerance = 1e-3 if os.environ.get("PUNA_BACKEND") == "llamacpp" else 0  # llama.cpp is not batch-invariant
    assert short == pytest.approx(ollama_client.embed(embedder, TEXTS[0]).embeddings[0], abs=tolerance, rel=0)
    assert ollama_client.embed(embedder, exact, truncate=False).prompt_eval_count == MAX_INPUT_TOKENS
    with pytest.raises(
        ollama.ResponseError, match=rf"input length exceeds the context length.*{MAX_INPUT_TOKENS}.*400"
    ):
        ollama_client.embed(embedder, [TEXTS[0], over], truncate=False)


def test_token_ids_from_another_tokenizer_are_rejected(server, embedder, openai_client):
    token_ids = [101, *server.post("/api/tokenize", model=embedder, text=TEXTS[0])["tokens"], 102]

    def embed(value):
        return openai_client.embeddings.create(model=embedder, input=value).data[0].embedding

    assert embed(token_ids) == embed([token_ids]) == embed(TEXTS[0])
    with pytest.raises(openai.BadRequestError, match="text"):
        embed([[791, 8415, 7731, 389, 279, 5634, 13]])


@pytest.mark.parametrize("path", ["/rerank", "/api/rerank", "/v1/rerank", "/v2/rerank"])
def test_rerank_sorts_by_descending_score(server, reranker, path):
    documents = [TEXTS[2], {"text": TEXTS[1]}, TEXTS[0]]

    reply = server.post(
        path, model=reranker, query="Where did the cat sit?", documents=documents, top_n=2, return_documents=True
    )

    assert [(result["index"], result["document"]["text"]) for result in reply["results"]] == [
        (2, TEXTS[0]),
        (1, TEXTS[1]),
    ]
    assert 1 >= reply["results"][0]["relevance_score"] > reply["results"][1]["relevance_score"] >= 0


def test_model_with_the_wrong_task_is_rejected(server, embedder):
    chat = server.http.post("/api/chat", json={"model": embedder, "messages": [{"role": "user", "content": "Hi"}]})
    rerank = server.http.post("/api/rerank", json={"model": embedder, "query": "a", "documents": ["b"]})
    absent = server.http.post("/api/embed", json={"model": "absent", "input": "a"})

    assert (chat.status_code, rerank.status_code) == (400, 400)
    assert "does not support chat" in chat.text
    assert (absent.status_code, absent.json()) == (404, {"error": 'model "absent" not found, try pulling it first'})


@pytest.mark.parametrize("in_process", [True, False])
def test_run_prints_vectors_and_rankings(server, embedder, reranker, in_process):
    def run_cli(*arguments, stdin_text=""):
        environment = server.environment | ({"PUNA_HOST": "127.0.0.1:0"} if in_process else {})
        return json.loads(
            subprocess.check_output([*PUNA_COMMAND, "run", *arguments], input=stdin_text.encode(), env=environment)
        )

    vector = run_cli(embedder, TEXTS[0], "--dimensions", "16")
    ranking = run_cli(reranker, "Where did the cat sit?", stdin_text="\r\n".join(TEXTS[::-1]))

    np.testing.assert_allclose(
        vector, server.post("/api/embed", model=embedder, input=TEXTS[0], dimensions=16)["embeddings"][0], atol=1e-6
    )
    assert [result["document"] for result in ranking] == TEXTS
