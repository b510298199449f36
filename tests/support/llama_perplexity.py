"""Reads llama-perplexity's results from the file that it saves.

Its printed output is not reliable: a background thread writes the log, and the process exits without flushing it. On a
loaded machine the last lines are lost, so the last printed perplexity may cover only the first windows.
"""

import tempfile
from pathlib import Path

import numpy as np


def score_with_llama_perplexity(run_llama_cpp, model_path, text_path, context_length):
    """Return each scored token's log-likelihood, and the log-probabilities of the vocabulary at its position."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "logits")
        flags = ("-c", context_length, "-b", context_length, "-t", 1, "--kl-divergence-base", path)
        run_llama_cpp("perplexity", "-m", model_path, "-f", text_path, *flags)
        data = path.read_bytes()
    vocabulary_size, window_count = np.frombuffer(data, np.int32, 2, offset=12)
    windows = np.frombuffer(data, np.int32, window_count * context_length, offset=20).reshape(window_count, -1)
    targets = windows[:, context_length // 2 + 1 :].ravel()
    # A row is a float32 scale and offset, then a 16-bit code per token.
    rows = np.frombuffer(data, np.uint16, offset=20 + windows.nbytes).reshape(len(targets), -1)
    scales, offsets = np.float64(rows[:, :4].copy().view(np.float32)).T[:, :, None]
    log_probabilities = rows[:, 4 : 4 + vocabulary_size] * scales + offsets
    return log_probabilities[np.arange(len(targets)), targets], log_probabilities
