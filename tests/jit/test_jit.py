import math
import os
import subprocess
import sys

import numpy as np
import pytest

from puna.errors import PunaError
from puna.jit import F32, I64, U16, get_selected_isa, kernel, loop, math_ops
from puna.jit.isa import get_best_isa, get_supported_isas
from puna.jit.pool import ThreadPool, make_phase, task_kernel
from puna.jit.records import PackedRecords

BEST_AND_PORTABLE_ISA = pytest.mark.parametrize(
    "isa", [get_best_isa(), get_supported_isas()[-1]], ids=lambda isa: isa.name
)


@kernel(F32.pointer, I64)
def apply_function(isa, values, count, *, name):
    for i in loop(0, count, 4):
        values[i] = getattr(math_ops, name)(values.load(i, 4))


@kernel(F32.pointer, U16.pointer, I64)
def round_trip_f16(isa, values, f16_bits, count):
    for i in loop(0, count, 4):
        f16_bits[i] = math_ops.to_f16(values.load(i, 4))
        values[i] = math_ops.from_f16(f16_bits.load(i, 4))


@BEST_AND_PORTABLE_ISA
@pytest.mark.parametrize(
    ("name", "reference", "low", "high"),
    [
        ("exp2", np.exp2, -120, 120),
        ("exp", np.exp, -10, 10),
        ("log", np.log, 1e-6, 50),
        ("tanh", np.tanh, -100, 100),
        ("tanh", np.tanh, -1, 1),
        ("erf", np.vectorize(math.erf), -6, 6),
        ("round_nearest", np.rint, -1000, 1000),
    ],
)
def test_functions_match_numpy(isa, name, reference, low, high):
    values = np.linspace(low, high, 4000, dtype=np.float32)
    expected = reference(values.astype(np.float64))

    apply_function.compile(isa, name=name)(values, len(values))

    np.testing.assert_allclose(values, expected, rtol=2e-6, atol=6e-7 * (name == "erf"))


@BEST_AND_PORTABLE_ISA
def test_f16_rounding_matches_numpy(isa):
    all_f16 = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    with np.errstate(all="ignore"):
        values = np.concatenate(
            [all_f16, all_f16 * np.float32(1.0003), (all_f16 + np.roll(all_f16, 1)) / 2, all_f16 * 3]
        )
        expected = values.astype(np.float16)
    f16_bits = np.zeros(len(values), np.uint16)

    round_trip_f16.compile(isa)(values, f16_bits, len(values))

    np.testing.assert_array_equal(f16_bits.view(np.float16), expected)
    np.testing.assert_array_equal(values, expected.astype(np.float32))


@task_kernel
def add_rotated(isa, arguments, first, end, scratch, *, source, target):
    counters = arguments.cast(I64)
    for item in loop(first, end):
        counters[target + item] += counters[source + (item + 37) % 100] % 1009 + 1


@pytest.mark.parametrize("thread_count", [1, 2, 9])
def test_each_work_item_runs_once_and_phases_run_in_order(thread_count):
    counters = PackedRecords(np.zeros(200, np.int64), [])
    expected = np.zeros((2, 100), np.int64)
    pool = ThreadPool(thread_count, 0)
    phases = [
        make_phase(add_rotated.compile(source=100 * i, target=100 - 100 * i), counters, factor=100) for i in (0, 1)
    ]
    for _ in range(40):
        pool.run(PackedRecords.concatenate(phases * 50))
        for source in (0, 1) * 50:
            expected[1 - source] += np.roll(expected[source], -37) % 1009 + 1
    pool.close()

    np.testing.assert_array_equal(counters.words, expected.ravel())


def can_dequantize_with_cache(directory):
    script = "import numpy, puna.quant.dequantize as d; print(d.dequantize(d.GgmlType.F16, numpy.array([0, 60], 'u1')))"
    result = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"PUNA_CACHE": str(directory)}, capture_output=True
    )
    return (result.stdout.strip(), result.stderr) == (b"[1.]", b"")


def test_cached_kernel_is_reused_and_recompiled_if_corrupt(tmp_path):
    assert can_dequantize_with_cache(tmp_path)
    (cached,) = tmp_path.glob("kernels/*")
    original = cached.read_bytes()
    mtime = cached.stat().st_mtime_ns
    assert can_dequantize_with_cache(tmp_path) and cached.stat().st_mtime_ns == mtime

    cached.write_bytes(original[:100] + bytes(200) + original[300:])

    assert can_dequantize_with_cache(tmp_path) and cached.read_bytes() == original


def test_unwritable_cache_is_ignored(tmp_path):
    (tmp_path / "file").touch()

    assert can_dequantize_with_cache(tmp_path / "file" / "cache")


def test_unsupported_isa_is_rejected(monkeypatch):
    monkeypatch.setenv("PUNA_ISA", "Portable")
    assert get_selected_isa().name == "portable"
    monkeypatch.setenv("PUNA_ISA", "avx2" if get_best_isa().architecture == "aarch64" else "neon")
    with pytest.raises(PunaError, match=r"cannot run.*portable"):
        get_selected_isa()
