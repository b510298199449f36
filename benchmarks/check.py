"""Time `puna check`, load-time verification and `puna merge`, each against the tool or baseline that it replaces.

python benchmarks/check.py MODEL.gguf --llama-cpp BIN_DIRECTORY [--large-gb 10]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measure import PUNA, Cost, run_interleaved, time_commands


def print_comparison(title, costs, target):
    (puna_name, puna_cost), (peer_name, peer_cost) = costs.items()
    ratio = peer_cost.seconds / puna_cost.seconds
    print(f"{title}: {puna_name} {puna_cost}; {peer_name} {peer_cost}; {ratio:.2f}x (target {target})", flush=True)


def time_check(model, rounds):
    costs = run_interleaved(
        rounds,
        puna=lambda: time_commands([PUNA, "check", model]),
        sha256sum=lambda: time_commands(["sha256sum", model]),
    )
    print_comparison("check", costs, "2x")


def time_load(model, rounds):
    def load(verify):
        command = [sys.executable, __file__, model, "--load"]
        return Cost(*map(float, subprocess.check_output(command, env=os.environ | {"PUNA_VERIFY": verify}).split()))

    load("1")  # compiles the kernels
    costs = run_interleaved(rounds, verified=lambda: load("1"), unverified=lambda: load("0"))
    overhead = costs["verified"].seconds / costs["unverified"].seconds - 1
    print(f"load {model.name}: {costs['verified']} against {costs['unverified']}; {overhead:+.1%} (target under 10%)")


def load_once(model):
    """Print the time and RSS of opening `model` and creating its runner, excluding imports and the tokenizer."""
    from puna.backends.interface import RunnerOptions
    from puna.backends.registry import create_runner
    from puna.checkpoint import open_checkpoint
    from puna.checkpoint.integrity.verify import enable_verification, verify_unread_tensors
    from puna.models.build import build_graph
    from puna.system import get_resident_bytes

    start = time.perf_counter()
    checkpoint = enable_verification(open_checkpoint(model))
    runner = create_runner(
        build_graph(checkpoint.metadata, checkpoint.tensors), checkpoint.tensors, RunnerOptions(1 << 28)
    )
    verify_unread_tensors(checkpoint)
    print(time.perf_counter() - start, get_resident_bytes() / 1e6)
    runner.close()


def time_merge(model, bin_directory, directory, rounds):
    time_commands([PUNA, "split", model, directory / "part", "--max-size", model.stat().st_size // 2])
    parts = sorted(directory.glob("part-*"))
    out = directory / "merged.gguf"

    def merge(*commands):
        time_commands(["cksum", *parts])  # both start with the parts in the page cache
        cost = time_commands(*commands)
        out.unlink()
        return cost

    costs = run_interleaved(
        rounds,
        puna=lambda: merge([PUNA, "merge", parts[0], out]),
        llama_cpp=lambda: merge([bin_directory / "llama-gguf-split", "--merge", parts[0], out], ["sha256sum", out]),
    )
    print_comparison("merge", costs, "1x")


def measure_large(model, directory, size):
    """Measure peak memory on a GGUF of `size` bytes, made by repeating the model's tensors under new names."""
    from puna.formats.checksum_io import write_gguf_with_checksums
    from puna.formats.gguf import read_gguf

    file = read_gguf(model)
    large = directory / "large.gguf"
    copy_count = -(-size // file.size)
    tensors = {f"{copy}.{name}": tensor for copy in range(copy_count) for name, tensor in file.tensors.items()}
    with large.open("wb") as out:
        write_gguf_with_checksums(out, file.metadata | {"general.architecture": "large"}, tensors)
    print(f"{large.stat().st_size / 1e9:.1f} GB (target under 300 MB): check {time_commands([PUNA, 'check', large])}")
    print(f"split {time_commands([PUNA, 'split', large, directory / 'large', '--max-size', '4G'])}")
    large.unlink()
    print(f"merge {time_commands([PUNA, 'merge', min(directory.glob('large-*')), large])}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--llama-cpp", type=Path, help="the directory with llama-gguf-split")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--large-gb", type=int, help="only measure memory, on a file of this size")
    parser.add_argument("--load", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.load:
        return load_once(arguments.model)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        if arguments.large_gb:
            return measure_large(arguments.model, directory, arguments.large_gb * 10**9)
        checksummed = directory / "checksummed.gguf"
        time_commands([PUNA, "repair", arguments.model, checksummed, "--reseal"], ["cksum", checksummed])
        time_check(arguments.model, arguments.rounds)
        for model in (arguments.model, checksummed):
            time_load(model, 3 * arguments.rounds)
        if arguments.llama_cpp:
            time_merge(arguments.model, arguments.llama_cpp, directory, arguments.rounds)


if __name__ == "__main__":
    main()
