"""Finds a GPU for which no back end is installed, and the command that installs one. It imports no back end."""

import sys
from importlib.util import find_spec

from puna import settings
from puna.backends.llamacpp import bindings
from puna.system import gpus
from puna.system.gpus import InstalledGpu
from puna.system.processes import format_command

# The same as in the `cuda` and `llamacpp` extras.
TRITON_REQUIREMENT = "triton==3.9.0"
LLAMA_CPP_REQUIREMENT = "llama-cpp-python==0.3.38"
_WHEEL_INDEX = "https://abetlen.github.io/llama-cpp-python/whl"  # of llama-cpp-python's maintainer
_CUDA_WHEEL_VARIANTS = {13: "cu130", 12: "cu125"}  # by the major version of the toolkit that the wheel links to


def describe_unused_gpu() -> str | None:
    """Return one line about a GPU that puna cannot use until a package is installed. PUNA_BACKEND=cpu disables it."""
    backend_name = settings.get_backend_name()
    if backend_name == "cpu":
        return None
    installed = sorted(gpus.list_installed_gpus(), key=lambda gpu: (gpu.vendor != "NVIDIA", gpu.vendor == "Intel"))
    if not installed:
        return None
    gpu = installed[0]
    if backend_name == "cuda" and is_cuda_candidate(gpu):  # that back end runs only on request
        next_step = None if find_spec("triton") else f"run: {_build_install_command(TRITON_REQUIREMENT)}"
    else:
        next_step = None if bindings.find_built_gpu_api() else describe_llama_cpp_installation(gpu)
    return next_step and f"puna is not using this machine's {gpu.name}. To use it, {next_step}"


def is_cuda_candidate(gpu: InstalledGpu) -> bool:
    return gpu.vendor == "NVIDIA" and gpus.supports_triton()


def describe_llama_cpp_installation(gpu: InstalledGpu) -> str:
    """Return an imperative clause that ends in the command that installs a prebuilt wheel for `gpu`."""
    if gpu.vendor != "NVIDIA":
        return f"run: {_build_wheel_command('metal' if gpu.vendor == 'Apple' else 'vulkan')}"
    if variant := _CUDA_WHEEL_VARIANTS.get(gpus.find_cuda_toolkit_version(_CUDA_WHEEL_VARIANTS)):
        return f"run: {_build_wheel_command(variant)}"
    variant = _CUDA_WHEEL_VARIANTS[12]
    return (
        f"install CUDA Toolkit 12 (or replace {variant} with vulkan, which needs only the driver) "
        f"and run: {_build_wheel_command(variant)}"
    )


def _build_wheel_command(variant: str) -> str:
    index = f"{_WHEEL_INDEX}/{variant}"
    replace_flags = ("--force-reinstall", "--no-deps") if find_spec("llama_cpp") else ()  # the version is the same
    return _build_install_command(
        LLAMA_CPP_REQUIREMENT, "--only-binary", "llama-cpp-python", "--extra-index-url", index, *replace_flags
    )


def _build_install_command(*arguments: str) -> str:
    """Install into puna's own environment. One that uv created has no pip."""
    if find_spec("pip"):
        return format_command([sys.executable, "-m", "pip", "install", *arguments])
    return format_command(["uv", "pip", "install", "--python", sys.executable, *arguments])
