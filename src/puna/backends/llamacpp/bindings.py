"""Loads llama-cpp-python. puna uses only its ctypes bindings to llama.h, and the ggml libraries beside them."""

import ctypes
import logging
import re
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from puna import settings
from puna.errors import UnsupportedError

_INSTALL_HINT = "install puna's llamacpp extra: `pip install '.[llamacpp]'` in a clone of puna"

log = logging.getLogger("puna")

_GPU_LIBRARY = re.compile(r"ggml-(metal|vulkan|hip|cuda|sycl|opencl|musa|cann)\b")
_ERROR_LEVEL = 4
_errors: list[str] = []
# The functions of ggml-backend.h that llama-cpp-python does not bind, by library: their result and argument types.
_SIZE_POINTER = ctypes.POINTER(ctypes.c_size_t)
_GGML_PROTOTYPES: dict[str, dict[str, tuple[Any, ...]]] = {
    "ggml": {
        "ggml_backend_dev_count": (ctypes.c_size_t,),
        "ggml_backend_dev_get": (ctypes.c_void_p, ctypes.c_size_t),
    },
    "ggml-base": {
        "ggml_backend_cpu_buffer_type": (ctypes.c_void_p,),
        "ggml_backend_dev_backend_reg": (ctypes.c_void_p, ctypes.c_void_p),
        "ggml_backend_dev_description": (ctypes.c_char_p, ctypes.c_void_p),
        "ggml_backend_dev_memory": (None, ctypes.c_void_p, _SIZE_POINTER, _SIZE_POINTER),
        "ggml_backend_dev_type": (ctypes.c_int, ctypes.c_void_p),
        "ggml_backend_reg_name": (ctypes.c_char_p, ctypes.c_void_p),
    },
}


def find_library_directory() -> Path | None:
    """Return the directory of llama.cpp's shared libraries, or None if llama-cpp-python is not installed."""
    spec = find_spec("llama_cpp")
    if spec is None or spec.origin is None:
        return None
    return settings.get_llama_cpp_library_path() or Path(spec.origin).parent / "lib"


def find_built_gpu_api() -> str | None:
    """Return the GPU API that llama.cpp was built for. This imports nothing, which takes longer than a small load."""
    directory = find_library_directory()
    paths = sorted(directory.glob("*ggml-*")) if directory else []
    return next((match[1] for path in paths if (match := _GPU_LIBRARY.search(path.name))), None)


def detect_gpu_api() -> str | None:
    """Return `metal`, `vulkan` or the like if llama.cpp was built with GPU support and finds a GPU."""
    gpu_api = find_built_gpu_api()
    return gpu_api if gpu_api and _can_offload(gpu_api) else None


@cache  # so that each warning is logged once
def _can_offload(gpu_api: str) -> bool:
    try:
        if load_bindings().llama_supports_gpu_offload():
            return True
        log.warning("llama.cpp was built for %s, but finds no GPU. Check the GPU's driver.", gpu_api)
    except UnsupportedError as error:
        log.warning("%s", error)
    return False


@cache
def load_bindings() -> Any:
    if find_spec("llama_cpp") is None:
        raise UnsupportedError(f"To run a model on llama.cpp, {_INSTALL_HINT}.")
    try:
        import llama_cpp
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        gpu_api = find_built_gpu_api()
        hint = f"install the {gpu_api} driver and runtime libraries that it was built for" if gpu_api else _INSTALL_HINT
        raise UnsupportedError(f"llama-cpp-python cannot be loaded: {error}. To fix this, {hint}.") from error
    llama_cpp.llama_log_set(_make_log_callback(llama_cpp.llama_log_callback), None)
    llama_cpp.llama_backend_init()
    return llama_cpp


@cache
def load_ggml() -> Any:
    """Return a namespace of the functions in `_GGML_PROTOTYPES`.

    A wheel has copies of a library in place of its symlinks, so loading one by name may give a second instance, with
    its own static objects. A lookup in libllama also searches the instances that it links to, except on Windows.
    """
    load_library = partial(load_bindings().load_shared_library, base_path=find_library_directory())
    llama_library = load_library("llama")
    functions: dict[str, Any] = {}
    for library_name, prototypes in _GGML_PROTOTYPES.items():
        for name, types in prototypes.items():
            library = llama_library if hasattr(llama_library, name) else load_library(library_name)
            functions[name] = ctypes.CFUNCTYPE(*types)((name, library))
    return SimpleNamespace(**functions)


def pop_last_error() -> str:
    """Return and clear the first error that llama.cpp logged since the last call. Later errors follow from it."""
    cause = _errors[0] if _errors else "no error was logged"
    _errors.clear()
    return re.sub(r"^(\w+: )?(error loading model: )?", "", cause).rstrip(".")


@cache  # keeps the callback alive: native code holds only its address
def _make_log_callback(callback_type: Any) -> Any:
    def on_log(level: int, text: bytes, _: object) -> None:
        line = text.decode(errors="replace").strip()
        log.debug("llama.cpp: %s", line)
        if level == _ERROR_LEVEL and not _errors:
            _errors.append(line)

    return callback_type(on_log)
