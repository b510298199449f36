"""Benchmark MiniLM embeddings over HTTP against llama-server, sentence-transformers and ONNX Runtime.

pip install sentence-transformers onnxruntime
python -m benchmarks.http_embed PEERS

The two servers run the same file. The two libraries run in this process, with no HTTP overhead.
All get the same thread count and texts. Runs are interleaved, and results are medians.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks.http_client import connect, post_json, sample_passage
from benchmarks.memory import ensure_stored, start_server
from puna.system import count_usable_cores
from tests.support.server import run_server

BATCH_SIZE = 16  # for the libraries, which pad each batch to its longest text


def make_http_embedder(url):
    connection = connect(url)
    last_used = 0.0

    def embed(texts):
        nonlocal last_used
        if time.monotonic() - last_used > 1:
            connection.close()  # llama-server closes idle connections; the next request reconnects
        response = json.load(post_json(connection, "/v1/embeddings", {"model": "bench", "input": texts}))
        last_used = time.monotonic()
        return np.array([item["embedding"] for item in response["data"]])

    return embed


def make_sentence_transformers_embedder(directory, threads):
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    model = SentenceTransformer(str(directory), device="cpu")
    return lambda texts: model.encode(texts, batch_size=BATCH_SIZE, normalize_embeddings=True)


def make_onnx_embedder(directory, threads):
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), options)
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.enable_padding()

    def embed(texts):
        order = np.argsort([len(text) for text in texts])
        sums = []
        for start in range(0, len(texts), BATCH_SIZE):
            encoded = tokenizer.encode_batch([texts[index] for index in order[start : start + BATCH_SIZE]])
            ids = np.array([encoding.ids for encoding in encoded])
            mask = np.array([encoding.attention_mask for encoding in encoded])
            states = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})[0]
            sums.append(np.einsum("btw,bt->bw", states, mask.astype(np.float32)))
        vectors = np.concatenate(sums)[np.argsort(order)]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


def compare_embedders(title, embedders, rounds, make_requests):
    seconds = {name: [] for name in embedders}
    cosines = dict.fromkeys(embedders, 1.0)
    for _ in range(rounds):
        requests = make_requests()
        vectors = {}
        for name, embed in embedders.items():
            time.sleep(0.3)  # let the previous embedder's threads stop spinning
            start = time.perf_counter()
            vectors[name] = np.concatenate([embed(texts) for texts in requests])
            seconds[name].append((time.perf_counter() - start) / len(requests))
        for name in embedders:
            cosines[name] = min(cosines[name], (vectors[name] * vectors["sentence-transformers"]).sum(1).min())
    print(title)
    for name in embedders:
        median = statistics.median(seconds[name])
        ratio = median / statistics.median(seconds["puna"])
        print(f"  {name:22}{median * 1000:10.2f} ms {ratio:6.2f}x   min cosine {cosines[name]:.5f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peers", type=Path, help="the directory with llama.cpp and its models")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=count_usable_cores())
    options = parser.parse_args()
    rng = random.Random(0)
    weights = options.peers / "models/minilm-f16.gguf"
    source = options.peers / "models/minilm"
    threads = options.threads
    llama_command = [options.peers / "build/bin/llama-server", "-m", weights, "--port", "{port}"]
    llama_command += ["-t", threads, "--embeddings"]

    def make_batch_request():
        return [[sample_passage(rng, round(4 * 40 ** rng.random())) for _ in range(256)]]

    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ensure_stored(directory, "bench", lambda: weights)
        embedders = {
            "sentence-transformers": make_sentence_transformers_embedder(source, threads),
            "ONNX Runtime": make_onnx_embedder(source, threads),
            "puna": make_http_embedder(stack.enter_context(run_server(directory, PUNA_THREADS=threads)).url),
            "llama-server": make_http_embedder(stack.enter_context(start_server(llama_command, "/health"))[1].base_url),
        }
        for embed in embedders.values():
            embed([sample_passage(rng, words) for words in (5, 50, 150)])
        compare_embedders("256 texts of 4 to 160 words, in one request", embedders, options.rounds, make_batch_request)
        compare_embedders(
            "one text of 8 words", embedders, options.rounds, lambda: [[sample_passage(rng, 8)] for _ in range(100)]
        )


if __name__ == "__main__":
    main()
