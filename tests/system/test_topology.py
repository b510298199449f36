"""The default thread count on Linux, from a stand-in sysfs."""

import os
from types import SimpleNamespace

import pytest

from puna.system import procfs, topology


@pytest.mark.parametrize(
    ("cores", "usable_count", "expected"),
    [
        pytest.param([(2, None)] * 8, 16, 8, id="SMT"),
        pytest.param([(2, None)] * 6 + [(1, None)] * 8, 20, 14, id="Raptor Lake"),
        pytest.param([(1, 1024)] * 4 + [(1, 700)] * 2 + [(1, 400)] * 2, 8, 6, id="little cores"),
        pytest.param([(2, None)], 2, 2, id="small virtual machine"),
        pytest.param([(2, None)] * 3, 6, 4, id="minimum"),
        pytest.param([(2, None)] * 8, 5, 5, id="quota"),
    ],
)
def test_each_fast_physical_core_gets_one_thread(monkeypatch, tmp_path, cores, usable_count, expected):
    """`cores` has each physical core's logical core count and capacity."""
    cpus = [(core, capacity) for core, (count, capacity) in enumerate(cores) for _ in range(count)]
    for cpu, (core, capacity) in enumerate(cpus):
        directory = tmp_path / f"sys/devices/system/cpu/cpu{cpu}"
        (directory / "topology").mkdir(parents=True)
        siblings = [str(other) for other, (other_core, _) in enumerate(cpus) if other_core == core]
        (directory / "topology/thread_siblings_list").write_text(",".join(siblings))
        if capacity:
            (directory / "cpu_capacity").write_text(str(capacity))
    monkeypatch.setattr(procfs, "ROOT", tmp_path)
    for module in (procfs, topology):
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform="linux"))
    monkeypatch.setattr(topology, "count_usable_cores", lambda: usable_count)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(len(cpus)), raising=False)

    assert topology.count_compute_threads() == expected
