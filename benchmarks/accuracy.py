"""Measure the KL divergence of puna and of llama.cpp from the unquantized model, on the same quantized files.

    python benchmarks/accuracy.py PEERS TEXT MODEL-f16.gguf MODEL-q4_k_m.gguf ...

The reference is the logits that `llama-perplexity` saves for the first file.
"""

import argparse
import re
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

from puna.backends.interface import RunnerOptions, ScheduledSequence
from puna.backends.registry import create_runner
from puna.checkpoint import open_checkpoint
from puna.models.build import build_graph


def read_reference(path):
    """Yield each chunk's token ids, and the reference log-probabilities for its second half."""
    context, vocab_size, chunks = np.fromfile(path, np.int32, 3, offset=8).tolist()
    tokens = np.fromfile(path, np.int32, context * chunks, offset=20).reshape(chunks, context)
    rows = np.memmap(path, np.uint16, "r", 20 + tokens.nbytes).reshape(chunks, context - 1 - context // 2, -1)
    for chunk, packed in zip(tokens, rows, strict=True):
        scale, offset = packed[:, :4].copy().view(np.float32).T[:, :, None]
        yield chunk.tolist(), packed[:, 4 : 4 + vocab_size] * scale + offset


def compute_kl_divergence(model, reference):
    checkpoint = open_checkpoint(model)
    graph = build_graph(checkpoint.metadata, checkpoint.tensors)
    options = RunnerOptions(cache_bytes=1 << 31, max_output_rows=512)
    divergences = []
    with closing(create_runner(graph, checkpoint.tensors, options)) as runner:
        for tokens, expected in read_reference(reference):
            sequence = runner.create_sequence()
            runner.allocate_slots(sequence, len(tokens))
            logits = runner.execute_model([ScheduledSequence(sequence, tokens[:-1], len(expected))])[0].rows
            runner.free_sequence(sequence)
            logits -= logits.max(axis=1, keepdims=True)
            actual = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
            # llama-perplexity also omits the terms with a log-probability below -16.
            divergences.append((np.exp(expected) * (expected - actual) * (expected > -16)).sum(axis=1))
    return float(np.mean(divergences))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("peers", "text", "unquantized"):
        parser.add_argument(name, type=Path)
    parser.add_argument("quantized", type=Path, nargs="+")
    parser.add_argument("--chunks", default="4")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        reference = Path(directory, "reference")

        def run_perplexity(model, *extra_flags):
            command = [arguments.peers / "build/bin/llama-perplexity", "-m", model, "-f", arguments.text]
            command += ["-c", "512", "-b", "512"]
            command += ["--chunks", arguments.chunks, "--kl-divergence-base", reference, *extra_flags]
            return subprocess.run(
                command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True
            ).stdout

        run_perplexity(arguments.unquantized)
        for model in arguments.quantized:
            peer_divergence = float(re.search(r"Mean +KLD: +(\S+)", run_perplexity(model, "--kl-divergence"))[1])
            puna_divergence = compute_kl_divergence(model, reference)
            ratio = puna_divergence / peer_divergence
            print(
                f"{model.name}: llama.cpp {peer_divergence:.6f}, puna {puna_divergence:.6f}, ratio {ratio:.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
