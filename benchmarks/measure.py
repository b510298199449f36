"""Measures the wall time and peak memory of commands."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

PUNA = Path(sys.executable).with_name("puna")


class Cost(NamedTuple):
    seconds: float
    peak_mb: float  # of the largest process

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.peak_mb:.0f} MB"


def time_commands(*commands, environment=None):
    """Run `commands` in sequence and return their total time and highest peak RSS. Exit if one fails."""
    peak = 0
    start = time.perf_counter()
    for command in commands:
        with tempfile.TemporaryFile("w+") as log:
            process = subprocess.Popen(
                list(map(str, command)), stdout=log, stderr=log, env=os.environ | (environment or {})
            )
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                log.seek(0)
                sys.exit(f"{command} failed:\n{log.read()[-2000:]}")
        peak = max(peak, usage.ru_maxrss)
    return Cost(time.perf_counter() - start, peak * 1024 / 1e6)


def run_interleaved(rounds, **candidates):
    """Call the `candidates`, which return a `Cost`, in turn. Return each one's median time and highest peak."""
    costs = [{name: run() for name, run in candidates.items()} for _ in range(rounds)]
    return {
        name: Cost(statistics.median(cost[name].seconds for cost in costs), max(cost[name].peak_mb for cost in costs))
        for name in candidates
    }
