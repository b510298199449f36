"""The checks of `puna doctor`: what this machine offers, and a next step for each problem."""

import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from puna import settings, system
from puna.backends.llamacpp import bindings, devices
from puna.errors import PunaError, UnsupportedError
from puna.jit.isa import get_best_isa, get_selected_isa, get_supported_isas
from puna.runtime import gpu_advice
from puna.runtime.memory.budget import describe_limit, get_process_limits
from puna.store import Store
from puna.system import gpus, processes, topology
from puna.units import format_size
from puna.version import __version__

MAX_LOGIT_ERROR = 0.1  # 8-bit activations cause about 0.03
_SELF_TEST_COMMAND = (sys.executable, "-P", "-m", "puna.tools.kernel_self_test")
_SELF_TEST_TIMEOUT_SECONDS = 300
_MIN_FREE_MEMORY_BYTES = 500_000_000
_MIN_FREE_DISK_BYTES = 1_000_000_000


class Finding(NamedTuple):
    text: str
    next_step: str = ""  # empty unless there is a problem
    is_failure: bool = False  # whether the problem stops models from running or being stored


Check = Callable[[], Iterator[Finding]]


def run_check(check: Check) -> Iterator[Finding]:
    """Yield the findings of `check`. An error, such as an invalid setting, is one more."""
    try:
        yield from check()
    except PunaError as error:
        yield Finding("the check failed", str(error), is_failure=True)


def check_versions() -> Iterator[Finding]:
    yield Finding(f"puna {__version__}, Python {platform.python_version()}, {platform.platform(terse=True)}")


def check_processor() -> Iterator[Finding]:
    yield Finding(topology.get_processor_name())
    usable_count = system.count_usable_cores()
    thread_count = settings.get_thread_count() or topology.count_compute_threads()
    next_step = f"Unset PUNA_THREADS, or set it to at most {usable_count}." if thread_count > usable_count else ""
    yield Finding(f"compute threads: {thread_count}, usable logical cores: {usable_count}", next_step)


def check_instruction_set() -> Iterator[Finding]:
    isa = get_selected_isa()
    best_isa = get_best_isa()
    yield Finding(isa.name, "" if isa == best_isa else f"Unset PUNA_ISA to use {best_isa.name}, which is faster.")


def check_memory() -> Iterator[Finding]:
    for limit in get_process_limits(None):
        next_step = ""
        if limit.free_bytes < _MIN_FREE_MEMORY_BYTES:
            next_step = "Few models fit. " + ("Raise the limit." if limit.total_bytes else "Close other programs.")
        yield Finding(f"{format_size(max(limit.free_bytes, 0))} free under {describe_limit(limit)}", next_step)


def check_gpus() -> Iterator[Finding]:
    names = [gpu.name for gpu in gpus.list_installed_gpus()]
    yield Finding(", ".join(names) or "none found", gpu_advice.describe_unused_gpu() or "")


def check_backends() -> Iterator[Finding]:
    from puna.backends import registry

    if name := registry.get_requested_backend():
        yield Finding(f"PUNA_BACKEND is {name}")
    yield Finding("cpu: built in")
    yield _check_cuda(is_requested=name == "cuda")
    yield _check_llama_cpp(is_required=name == "llamacpp")


def check_store() -> Iterator[Finding]:
    store = Store()
    yield _check_directory(store.root, "PUNA_MODELS")
    listing = store.list_models()
    yield Finding(f"stored models: {len(listing.models)}")
    for problem in listing.problems:
        yield Finding(problem, "Run `puna check`.")


def check_cache() -> Iterator[Finding]:
    # Without a cache, models still run, but every process compiles its kernels.
    yield _check_directory(settings.get_cache_directory(), "PUNA_CACHE")._replace(is_failure=False)


def check_kernels() -> Iterator[Finding]:
    isa = get_selected_isa()
    if failure := _run_self_test():
        fallbacks = get_supported_isas()[get_supported_isas().index(isa) + 1 :]
        next_step = f"Try PUNA_ISA={fallbacks[0].name}" if fallbacks else "Try PUNA_BACKEND=llamacpp"
        yield Finding(f"the self-test {failure}", f"{next_step}, and report this output as a bug.", is_failure=True)
    else:
        yield Finding("the self-test passed: a small model's logits match NumPy's")


def _run_self_test() -> str | None:
    """Return how the self-test failed, or None if it passed."""
    try:
        result = subprocess.run(
            _SELF_TEST_COMMAND, capture_output=True, text=True, errors="replace", timeout=_SELF_TEST_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"did not finish in {_SELF_TEST_TIMEOUT_SECONDS} seconds"
    if result.returncode:
        return ": ".join([processes.describe_exit(result.returncode), *result.stderr.splitlines()[-1:]])
    error = float(result.stdout)
    return None if error <= MAX_LOGIT_ERROR else f"failed: the logits differ from NumPy's by {error:.0%}"


def _check_cuda(is_requested: bool) -> Finding:
    if not find_spec("triton"):
        return Finding("cuda: not installed")
    gpu = next(filter(gpu_advice.is_cuda_candidate, gpus.list_installed_gpus()), None)
    if gpu is None:
        return Finding("cuda: installed, but there is no NVIDIA GPU")
    if not is_requested:
        return Finding("cuda: installed, but used only with PUNA_BACKEND=cuda")
    from puna.backends.cuda import discovery

    if usable := discovery.get_usable_devices():
        return Finding("cuda: " + "; ".join(_describe_device(item.name, item.get_free_bytes()) for item in usable))
    next_step = f"Update NVIDIA's driver. For an older GPU, {gpu_advice.describe_llama_cpp_installation(gpu)}"
    return Finding("cuda: installed, but cannot use the GPU", next_step)


def _check_llama_cpp(is_required: bool) -> Finding:
    if not bindings.find_library_directory() and not is_required:
        return Finding("llamacpp: not installed")
    try:
        bindings.load_bindings()
    except UnsupportedError as error:  # unless it is required, models run on the CPU back end
        return Finding("llamacpp: cannot be loaded", str(error), is_failure=is_required)
    gpu_api = bindings.find_built_gpu_api()
    if not gpu_api:
        return Finding("llamacpp: built for the CPU only")
    if usable := devices.list_gpus():
        descriptions = (_describe_device(device.name, device.get_free_bytes()) for device in usable)
        return Finding(f"llamacpp: {gpu_api}, " + "; ".join(descriptions))
    return Finding(f"llamacpp: built for {gpu_api}, but finds no GPU", f"Install the GPU's {gpu_api} driver.")


def _describe_device(name: str, free_bytes: int) -> str:
    return f"{name} with {format_size(free_bytes)} free"


def _check_directory(directory: Path, variable: str) -> Finding:
    """Check `directory`, or its nearest existing parent, without creating anything that remains."""
    directory = directory.absolute()
    try:
        existing = next((path for path in (directory, *directory.parents) if path.exists()), directory)
        tempfile.TemporaryFile(dir=existing).close()
        free_bytes = shutil.disk_usage(existing).free
    except OSError as error:
        next_step = f"Fix its permissions, or set {variable} to another directory."
        return Finding(f"{directory} is not writable: {error.strerror}", next_step, is_failure=True)
    next_step = f"Free some disk space, or set {variable} to a directory on another disk."
    return Finding(
        f"{directory}, {format_size(free_bytes)} free", next_step if free_bytes < _MIN_FREE_DISK_BYTES else ""
    )


CHECKS: dict[str, Check] = {
    "Version": check_versions,
    "Processor": check_processor,
    "Instruction set": check_instruction_set,
    "Memory": check_memory,
    "GPUs": check_gpus,
    "Back ends": check_backends,
    "Store": check_store,
    "Cache": check_cache,
    "Kernels": check_kernels,
}
