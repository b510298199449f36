"""Times `puna pull` and `ollama pull`, alternately, from a registry on loopback that redirects to its blobs.

    python -m benchmarks.pull PEERS MODEL.gguf [--rounds 3] [--only clean|stalled|killed]

Ollama's server is already running when its clock starts; puna's time includes starting Python, and syncing the
blob to the disk, which Ollama omits.
"""

import argparse
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from puna.registry.download import MAX_CONNECTIONS
from puna.store import ModelName, ResolvedModel, Store, StoredModel, open_store_writer
from puna.store.details import build_config_from_weights
from tests.support.processes import PUNA_COMMAND
from tests.support.registry import MockRegistry
from tests.support.stores import build_environment, run_ollama_server

# The second and fourth parts stop halfway, and their connections stay open.
FAULTS = {"clean": [], "stalled": [None, "stall", None, "stall"]}


def time_pull(program: str, peers: Path, source: Store, model: StoredModel, faults: list[str | None]) -> float:
    with tempfile.TemporaryDirectory() as directory, MockRegistry(redirect=307) as registry:
        store = Store(Path(directory) / "models")
        name = registry.publish(source, model)
        registry.faults.extend(faults)
        if program == "puna":
            start_time = time.perf_counter()
            subprocess.run(
                [*PUNA_COMMAND, "pull", "--insecure", name],
                env=build_environment(store),
                capture_output=True,
                check=True,
            )
            seconds = time.perf_counter() - start_time
        else:
            with run_ollama_server(peers, store, directory) as ollama:
                start_time = time.perf_counter()
                ollama("pull", "--insecure", name)
                seconds = time.perf_counter() - start_time
        assert not registry.faults and not store.find_corrupt_layers(store.get_model(name), verify_digests=True)
    return seconds


def measure_refetched_bytes(source: Store, model: StoredModel, fraction: float) -> int:
    """Kill a pull at full speed once `fraction` of the model has been sent, and pull again."""
    with tempfile.TemporaryDirectory() as directory, MockRegistry(redirect=307) as registry:
        store = Store(Path(directory))
        name = registry.publish(source, model)
        command = [*PUNA_COMMAND, "pull", "--insecure", name]
        with subprocess.Popen(command, env=build_environment(store), stderr=subprocess.DEVNULL) as process:
            while registry.sent_bytes < fraction * model.manifest.size and process.poll() is None:
                time.sleep(0.001)
            process.kill()
        subprocess.run(command, env=build_environment(store), capture_output=True, check=True)
        assert not store.find_corrupt_layers(store.get_model(name), verify_digests=True)
        return registry.sent_bytes - model.manifest.size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peers", type=Path, help="the directory that contains ollama/bin/ollama")
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=[*FAULTS, "killed"])
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as directory:
        source = Store(Path(directory))
        with open_store_writer(source) as writer:
            resolved_model = ResolvedModel(name="model", weights=str(arguments.gguf))
            model = writer.save_model(
                ModelName.parse("model"), resolved_model, build_config_from_weights(arguments.gguf)
            )
        for case, faults in FAULTS.items():
            if arguments.only in (None, case):
                rounds = [
                    [time_pull(program, arguments.peers, source, model, faults) for program in ("puna", "ollama")]
                    for _ in range(arguments.rounds)
                ]
                puna_seconds, ollama_seconds = map(statistics.median, zip(*rounds, strict=True))
                speedup = ollama_seconds / puna_seconds
                print(f"{case}: puna {puna_seconds:.2f} s, Ollama {ollama_seconds:.2f} s, {speedup:.2f}x")
        if arguments.only in (None, "killed"):
            fractions = [random.Random(seed).uniform(0.05, 0.95) for seed in range(arguments.rounds)]
            max_refetched_bytes = max(measure_refetched_bytes(source, model, fraction) for fraction in fractions)
            print(
                f"killed: at most {max_refetched_bytes / 1e6:.1f} MB fetched twice, over {MAX_CONNECTIONS} connections"
            )


if __name__ == "__main__":
    main()
