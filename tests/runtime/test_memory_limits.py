"""Memory planning under limits. The cgroup files are fakes in a temporary directory."""

import json
import subprocess
import sys
from bisect import bisect_left

import pytest

import puna
from puna import settings, system
from puna.errors import OutOfMemoryError, RequestError
from puna.protocol import Options
from puna.runtime.memory.budget import MemoryBudget
from puna.runtime.memory.load_planner import LoadPlanner
from puna.runtime.memory.planner import plan_memory
from puna.store import resolve_local_model
from puna.system import MemoryLimit
from tests.support.tiny import write_tiny_directory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cgroups and these resource limits require Linux")

GIB = 2**30
MOUNTINFO = {
    1: "30 25 0:26 / /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
    "31 25 0:27 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu,cpuacct\n",
    2: "30 25 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw\n",
}
CGROUP_PATHS = {1: "4:memory:/slice/service\n3:cpu,cpuacct:/slice/service\n", 2: "0::/slice/service\n"}


@pytest.fixture(params=[1, 2], ids=["v1", "v2"])
def set_cgroup_limits(request, tmp_path, monkeypatch):
    """A function that writes fake limits and usage for the parent of this process's cgroup."""
    version = request.param

    def write_limits(limit=None, process=0, cache=0, quota=None):
        files = {
            1: {
                "memory/slice/memory.limit_in_bytes": limit or 2**63 - 4096,
                "memory/slice/memory.usage_in_bytes": process + cache,
                "memory/slice/memory.stat": f"inactive_file 0\ntotal_inactive_file {cache}\ntotal_rss {process}",
                "cpu/slice/cpu.cfs_quota_us": quota or -1,
                "cpu/slice/cpu.cfs_period_us": 100_000,
            },
            2: {
                "slice/memory.max": limit or "max",
                "slice/memory.current": process + cache,
                "slice/memory.stat": f"anon {process}\ninactive_file {cache}",
                "slice/cpu.max": f"{quota or 'max'} 100000",
                "slice/service/memory.max": "max",
            },
        }[version]
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        files |= {"proc/self/cgroup": CGROUP_PATHS[version], "proc/self/mountinfo": MOUNTINFO[version]}
        for name, text in (files | {"proc/meminfo": "MemAvailable: 16000000 kB"}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}".rstrip() + "\n")

    monkeypatch.setattr("puna.system.procfs.ROOT", tmp_path)
    return write_limits


def test_page_cache_counts_as_free_and_process_memory_does_not(set_cgroup_limits, tiny_directory):
    nearly_all = 2 * GIB - 20_000_000
    for values in ({"limit": 2 * GIB, "cache": nearly_all}, {"process": nearly_all}):
        set_cgroup_limits(**values)
        assert puna.load(tiny_directory).info.context_length == 2048
    set_cgroup_limits(2 * GIB, process=nearly_all)
    with pytest.raises(OutOfMemoryError, match=r"needs \d+ MB .* 20 MB is free under the control group's .* of 2.1 GB"):
        puna.load(tiny_directory)


def test_a_cpu_quota_bounds_the_threads(set_cgroup_limits, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(16)))
    for quota, thread_count in ((250_000, 2), (30_000, 1), (None, 16)):
        set_cgroup_limits(quota=quota)
        assert system.count_usable_cores() == thread_count
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {3, 5})
    assert system.count_usable_cores() == 2


def test_budget_grows_only_into_free_memory(set_cgroup_limits):
    def evict_idle_model():
        set_cgroup_limits(2 * GIB, process=GIB // 2)
        return idle_models and idle_models.pop()

    set_cgroup_limits(2 * GIB, process=2 * GIB - 100_000_000)
    idle_models = ["a model"]
    resident_bytes = system.get_resident_bytes()
    assert MemoryBudget().can_grow_to(resident_bytes + 50_000_000)
    assert not MemoryBudget().can_grow_to(resident_bytes + GIB)
    assert MemoryBudget(evict_idle_model=evict_idle_model).can_grow_to(resident_bytes + GIB) and not idle_models
    assert not MemoryBudget(evict_idle_model=evict_idle_model).can_grow_to(resident_bytes + 2 * GIB)


def plan_with_free_bytes(load_planner, free_bytes, **options):
    return plan_memory(load_planner.spec, Options(**options), [MemoryLimit(free_bytes, "a limit")])


def find_min_free_bytes(load_planner, predicate, **options):
    return bisect_left(
        range(GIB), True, key=lambda free_bytes: predicate(plan_with_free_bytes(load_planner, free_bytes, **options))
    )


def test_planner_shrinks_batch_then_maps_weights_then_shrinks_context(tiny_directory):
    load_planner = LoadPlanner(resolve_local_model(str(tiny_directory)))
    min_free_bytes = find_min_free_bytes(load_planner, lambda plan: plan.fits)
    plans = [
        plan_with_free_bytes(load_planner, free_bytes)
        for free_bytes in range(min_free_bytes, min_free_bytes + 4_000_000, 20_000)
    ]
    assert all(plan.fixed_bytes + plan.options.cache_bytes <= plan.memory_limit.free_bytes for plan in plans)
    assert all(plan.fits and plan.get_cache_bytes(plan.context_length) <= plan.options.cache_bytes for plan in plans)
    steps = [
        (plan.options.max_num_batched_tokens, plan.options.use_mmap, plan.context_length == 2048)
        for plan in reversed(plans)
    ]
    assert list(dict.fromkeys(steps)) == [
        *[(batch, False, True) for batch in (512, 256, 128)],
        (128, True, True),
        *[(batch, True, False) for batch in (128, 64, 32)],
    ]
    assert not plan_with_free_bytes(load_planner, min_free_bytes + 100_000, use_mmap=False).options.use_mmap


def test_minimal_plan_gives_the_same_output_and_reports_the_memory_limit(
    set_cgroup_limits, model, tiny_directory, caplog
):
    caplog.set_level("INFO", "puna")
    load_planner = LoadPlanner(resolve_local_model(str(tiny_directory)))
    set_cgroup_limits(find_min_free_bytes(load_planner, lambda plan: plan.fits) + 120_000)
    settings = {"seed": 1, "num_predict": 20, "top_logprobs": 0}
    with puna.load(tiny_directory) as constrained_model:
        assert constrained_model.info.context_length < 1000 and "more on disk" in caplog.text
        assert (
            constrained_model.chat("thin " * 50, **settings).logprobs == model.chat("thin " * 50, **settings).logprobs
        )
        with pytest.raises(RequestError, match="the most that fits in memory"):
            constrained_model.chat("x" * 1000)


def test_mmap_does_not_reduce_memory_for_tied_embeddings(tmp_path):
    load_planner = LoadPlanner(resolve_local_model(str(write_tiny_directory(tmp_path, tie_word_embeddings=True))))
    min_bytes_with_mmap = find_min_free_bytes(load_planner, lambda plan: plan.fits)
    assert min_bytes_with_mmap == find_min_free_bytes(load_planner, lambda plan: plan.fits, use_mmap=False)


def run_cli(*arguments, limit="unlimited"):
    command = ["sh", "-c", f'ulimit -v {limit}; exec "$@"', "sh", sys.executable, "-m", "puna", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)


def test_fit_prints_the_plan_or_an_oom_error(tiny_directory, monkeypatch):
    values = json.loads(run_cli("fit", tiny_directory, "--json", "--context", 1024).stdout)
    assert values["total"] == sum(values[part] for part in ("weights", "scratch", "process", "cache"))
    assert values["weights"] == pytest.approx((tiny_directory / "model.safetensors").stat().st_size, rel=0.3)
    assert (values["cache"], values["longest_context"]) == (pytest.approx(1024 * 2 * 2 * 32 * 2, rel=0.1), 2048)
    monkeypatch.setenv("PUNA_MAX_MEMORY", "70M")
    rejected = run_cli("fit", tiny_directory)
    assert rejected.returncode == 1 and "weights" in rejected.stdout
    assert "PUNA_MAX_MEMORY of 70 MB. Raise the limit by" in rejected.stderr and "Traceback" not in rejected.stderr


def test_address_space_limit_gives_output_or_an_oom_error(tiny_directory):
    rejected = run_cli("run", tiny_directory, "hi", "--num-predict", 3, limit=250_000)
    accepted = run_cli("run", tiny_directory, "hi", "--num-predict", 3, limit=1_200_000)
    assert rejected.returncode == 1 and "ulimit -v" in rejected.stderr and "Traceback" not in rejected.stderr
    assert accepted.returncode == 0, accepted.stderr


@pytest.mark.parametrize(("text", "size"), [("2G", 2e9), ("1500M", 1.5e9), (' "1.5 gb" ', 1.5e9), ("2GiB", 2 * GIB)])
def test_max_memory_accepts_size_suffixes(monkeypatch, text, size):
    monkeypatch.setenv("PUNA_MAX_MEMORY", text)
    assert settings.get_max_memory() == size


def test_invalid_max_memory_error_names_the_variable(monkeypatch, tiny_directory):
    monkeypatch.setenv("PUNA_MAX_MEMORY", "lots")
    with pytest.raises(RequestError, match="PUNA_MAX_MEMORY: 'lots' is not a size"):
        puna.load(tiny_directory)
