"""`puna bench`: prefill and decode throughput, compared with the machine's roofline."""

import json as standard_json
import statistics
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Annotated

from cyclopts import Parameter, validators

from puna.cli.output import print_table, print_warnings
from puna.protocol import Json

_Count = Annotated[int, Parameter(validator=validators.Number(gt=0))]
_Counts = Annotated[tuple[int, ...], Parameter(validator=validators.Number(gte=0), negative="", consume_multiple=True)]
_MIN_PROBE_BYTES = 1 << 20
_MAX_PROBE_BYTES = 1 << 29


def command(
    model: str,
    /,
    *,
    prompt: _Counts = (512,),
    depth: _Counts = (0, 2048),
    streams: _Counts = (4, 16),
    tokens: _Count = 32,
    rounds: _Count = 3,
    threads: _Count | None = None,
    json: Annotated[bool, Parameter(negative="")] = False,
) -> None:
    """Measure prefill and decode speed in tokens per second, and the limits set by memory bandwidth and compute.

    Parameters
    ----------
    model
        A file, a directory, a stored model or a Hub name.
    prompt
        Prompt lengths for the prefill test. 0 skips the test.
    depth
        Context lengths at which one stream decodes.
    streams
        Numbers of streams for the batched decode test. 0 skips the test.
    tokens
        The number of tokens that each stream decodes per round.
    rounds
        The number of rounds. The median is shown.
    threads
        The number of threads. By default, one per usable core.
    json
        Print the results as JSON.
    """
    from puna.backends.common.threads import get_thread_count
    from puna.backends.cpu.roofline import RooflineProbe
    from puna.cli.progress import show_progress
    from puna.protocol import Options
    from puna.registry import resolve_or_pull
    from puna.runtime.memory.budget import MemoryBudget
    from puna.runtime.memory.load_planner import LoadPlanner
    from puna.tools.bench import Benchmark

    with show_progress() as report:
        resolved_model = resolve_or_pull(model, report)
    load_planner = LoadPlanner(resolved_model)
    print_warnings(load_planner.spec.checkpoint.notes)
    plan = load_planner.plan_standalone(Options(num_thread=threads), MemoryBudget())
    if not plan.fits:
        raise plan.build_oom_error(resolved_model.name)
    results: list[Json] = []
    # The bandwidth probe reads as many bytes as the weights, so that CPU caches benefit both equally.
    probe_bytes = max(_MIN_PROBE_BYTES, min(plan.weight_bytes, plan.options.cache_bytes // 2, _MAX_PROBE_BYTES))
    with (
        closing(Benchmark(load_planner.spec.checkpoint, plan.options)) as bench,
        closing(RooflineProbe(get_thread_count(plan.options), probe_bytes)) as roofline,
    ):

        def run_test(name: str, measure_rate: Callable[[], float], batch_size: int, context_length: int) -> Json:
            samples = [
                (measure_rate(), roofline.measure_bandwidth(), roofline.measure_mac_rate()) for _ in range(rounds)
            ]
            rate, bandwidth, mac_rate = map(statistics.median, zip(*samples, strict=True))
            limits = {
                "memory": batch_size * bandwidth / bench.get_bytes_per_token(context_length),
                "arithmetic": mac_rate / bench.get_macs_per_token(),
            }
            bound = min(limits, key=limits.__getitem__)
            return {
                "test": name,
                "rate": rate,
                "limit": limits[bound],
                "bound": bound,
                "bytes_per_second": bandwidth,
                "products_per_second": mac_rate,
            }

        backend = bench.runner.description
        for length in filter(None, prompt):
            results.append(run_test(f"prompt of {length}", partial(bench.measure_prefill_rate, length), length, 0))
        decode_tests = [(1, length) for length in depth] + [(count, 0) for count in streams if count]
        for stream_count, length in decode_tests:
            with bench.prefill_sequences(stream_count, length) as sequences:
                measure_rate = partial(bench.measure_decode_rate, sequences, tokens)
                results.append(
                    run_test(_format_decode_test_name(stream_count, length), measure_rate, stream_count, length)
                )
    if json:
        print(standard_json.dumps({"model": resolved_model.name, "backend": backend, "results": results}))
    else:
        print(f"{resolved_model.name} ({backend})")
        print_table([("TEST", "TOKENS/S", "LIMIT", "SHARE", "SET BY"), *map(_format_row, results)])


def _format_decode_test_name(stream_count: int, context_length: int) -> str:
    if stream_count > 1:
        return f"{stream_count} streams"
    return f"one stream, {context_length} deep" if context_length else "one stream"


def _format_row(result: Json) -> tuple[str, ...]:
    if result["bound"] == "memory":
        peak_rate = f"{result['bytes_per_second'] / 1e9:.0f} GB/s"
    else:
        peak_rate = f"{result['products_per_second'] / 1e9:.0f} GMAC/s"
    return (
        result["test"],
        f"{result['rate']:.1f}",
        f"{result['limit']:.1f}",
        f"{result['rate'] / result['limit']:.0%}",
        f"{result['bound']}, {peak_rate}",
    )
