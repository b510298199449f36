"""llama.cpp as an oracle: its converter, and the outputs of its server."""

import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np


def convert_directories(peers, directories):
    script = Path(__file__).with_name("llama_cpp_convert.py")
    subprocess.run([sys.executable, script, peers / "llama.cpp", *directories], check=True, capture_output=True)


@contextmanager
def _run_server(peers, model, *flags):
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile() as log:
        socket = f"{directory}/peer.sock"
        command = [peers / "build/bin/llama-server", "-m", model, "--host", socket, "-c", "256", "-np", "1", "-t", "1"]
        precision_flags = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-warmup"]
        process = subprocess.Popen([*command, *precision_flags, *flags], stdout=log, stderr=log)
        try:
            with httpx.Client(transport=httpx.HTTPTransport(uds=socket), base_url="http://peer", timeout=60) as client:
                while process.poll() is None:
                    with suppress(httpx.TransportError):
                        if client.get("/health").is_success:
                            yield client
                            return
                    time.sleep(0.01)
            log.seek(0)
            raise AssertionError(f"llama.cpp failed to load {model}: {log.read().decode(errors='replace')[-1500:]}")
        finally:
            process.kill()
            process.wait()


def fetch_logprobs(peers, model, tokens, vocab_size):
    """Return the next token's log probabilities, by token id."""
    with _run_server(peers, model) as client:
        # The server reports probabilities only for output that is valid UTF-8, so force an ASCII token.
        request = {"prompt": tokens, "n_predict": 1, "n_probs": vocab_size, "logit_bias": [[40, 1000]]}
        response = client.post("/completion", json=request).raise_for_status().json()
    by_id = {entry["id"]: entry["logprob"] for entry in response["completion_probabilities"][0]["top_logprobs"]}
    return np.array([by_id[token] for token in range(vocab_size)])


def fetch_embedding(peers, model, tokens):
    with _run_server(peers, model, "--embeddings") as client:
        response = client.post("/embedding", json={"input": tokens, "embd_normalize": -1}).raise_for_status().json()
    # A reranker's row is padded with uninitialized values, and JSON gives a NaN among them as null.
    return np.array(response[0]["embedding"], float)
