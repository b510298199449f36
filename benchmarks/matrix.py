"""Benchmark prefill and decode against the faster of llama.cpp and ik_llama.cpp. From the root:

    python -m benchmarks.matrix PEERS [SUITE ...] --ik DIRECTORY [--only WORD ...]

A test is p<tokens> (prefill), d<depth> (single-stream decode) or s<streams> (batched decode). Runs are interleaved with
the same thread count, and results are medians. The first round tries each peer at each setting, and later rounds those
within a fifth of the best. Results accumulate in --results, from which --report writes docs/performance.md's tables.
"""

import argparse
import json
import os
import statistics
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks import interfaces, shapes
from benchmarks.peer_engines import DECODE_TOKENS, list_peer_settings
from puna.backends.cpu.roofline import RooflineProbe
from puna.backends.interface import RunnerOptions
from puna.checkpoint import open_checkpoint
from puna.quant.registry import FORMATS
from puna.system import count_usable_cores
from puna.tools.bench import Benchmark

DEFAULT_TESTS = ("p512", "d0", "s16")
SUITES = {
    "models": dict.fromkeys(("smol-1.7b-q4_k_m", "llama-8b", "qwen-moe"), DEFAULT_TESTS),
    "families": dict.fromkeys(("qwen3.5-4b", "qwen4-moe", "nemotron-h", "lfm2", "glm-4.7-flash"), DEFAULT_TESTS),
    "long": {"smol-135m-q8_0": ("p8000",)},
    "sizes": {"llama-1b": ("p8", "p37", "p1000", "d2048", "s3", "s7", "s33")},
    "formats": {f"format-{type.name}": DEFAULT_TESTS for type in FORMATS},
    "interfaces": dict.fromkeys(interfaces.INTERFACES, DEFAULT_TESTS),
}
SERVED_MODEL = "smol-135m-q4_k_m"  # the model of the interfaces suite
CONTENDER_SHARE = 0.8  # of the best peer's first rate, that another setting needs to run in later rounds


def parse_test(test):
    """Split a test name such as "p512" into its kind and size."""
    return test[0], int(test[1:])


def compute_roofline(bench, probe, test):
    """Return the token rate allowed by memory bandwidth or by multiply-accumulate throughput, whichever is lower."""
    kind, size = parse_test(test)
    batch_size, depth = (1, size) if kind == "d" else (size, 4)
    memory_bound_rate = batch_size * probe.measure_bandwidth() / bench.get_bytes_per_token(depth)
    return min(memory_bound_rate, probe.measure_mac_rate() / bench.get_macs_per_token(has_output=kind != "p"))


def measure_test(peer_settings, model, bench, probe, test, rounds):
    kind, size = parse_test(test)
    puna_rates = []
    rooflines = []
    peer_rates = {setting: [] for setting in peer_settings}
    batch_size, depth = (1, size) if kind == "d" else (size, 4)
    with ExitStack() as stack:
        sequences = kind != "p" and stack.enter_context(bench.prefill_sequences(batch_size, depth))
        for _ in range(rounds):
            rate = (
                bench.measure_decode_rate(sequences, DECODE_TOKENS) if sequences else bench.measure_prefill_rate(size)
            )
            puna_rates.append(rate)
            rooflines.append(compute_roofline(bench, probe, test))
            for setting, rates in peer_rates.items():
                rates.append(setting.measure_rate(model, kind, size))
            threshold = CONTENDER_SHARE * max(rates[0] for rates in peer_rates.values())
            peer_rates = {setting: rates for setting, rates in peer_rates.items() if rates[0] >= threshold}
    best = max(peer_rates, key=lambda setting: statistics.median(peer_rates[setting]))
    medians = map(statistics.median, (puna_rates, peer_rates[best], rooflines))
    return dict(zip(("puna", "peer", "limit"), medians, strict=True)) | {"setting": best.label}


def measure_model(arguments, probe, suite, name):
    model = shapes.get_model_file(arguments.peers, SERVED_MODEL if suite == "interfaces" else name)
    all_tests = SUITES[suite][name]
    tests = [test for test in all_tests if test in arguments.only] or all_tests
    with closing(Benchmark(open_checkpoint(model), RunnerOptions(cache_bytes=1 << 34))) as bench:
        if suite == "interfaces":
            rates = interfaces.measure_interface(arguments.peers, model, name, tests, arguments.rounds)
            for test, puna_rate, peer_rate in rates:
                roofline = compute_roofline(bench, probe, test)
                yield test, {"puna": puna_rate, "peer": peer_rate, "limit": roofline, "setting": "llama-server"}
        else:
            peer_settings = list_peer_settings(arguments.peers / "build/bin", arguments.ik, arguments.flash)
            for test in tests:
                yield test, measure_test(peer_settings, model, bench, probe, test, arguments.rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peers", type=Path)
    parser.add_argument("suites", nargs="*", default=list(SUITES))
    parser.add_argument("--ik", type=Path, help="the directory of ik_llama.cpp's llama-bench and llama-batched-bench")
    parser.add_argument("--only", nargs="+", default=[], help="run only the models or tests with these names")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--flash", nargs="+", default=["on", "off"], help="the peers' -fa values; the best is used")
    parser.add_argument("--results", type=Path, default=Path(tempfile.gettempdir(), "puna-matrix.json"))
    parser.add_argument("--report", action="store_true")
    arguments = parser.parse_args()
    os.environ["PUNA_VERIFY"] = "0"  # the corruption scan would reject random blocks
    results = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
    with closing(RooflineProbe(count_usable_cores(), 1 << 29)) as probe:
        for suite in arguments.suites:
            for name in [name for name in SUITES[suite] if name in arguments.only] or SUITES[suite]:
                for test, result in measure_model(arguments, probe, suite, name):
                    results.setdefault(suite, {}).setdefault(name, {})[test] = result
                    arguments.results.write_text(json.dumps(results))
                    print(
                        f"{name:18} {test:7} puna {result['puna']:7.1f}  peer {result['peer']:7.1f} "
                        f"({result['setting']}) {result['puna'] / result['peer']:5.2f}x  "
                        f"{result['puna'] / result['limit']:4.0%} of the roofline",
                        flush=True,
                    )
    if arguments.report:
        from benchmarks.report import write_report

        write_report(results, Path(__file__).parents[1] / "docs")


if __name__ == "__main__":
    main()
