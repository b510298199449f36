"""Accessors for every setting. Environment variables are read on each call, and the configuration file once."""

import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from puna.config_file import ValueType, read_config_file, suggest_name
from puna.errors import RequestError
from puna.units import parse_duration, parse_size

# Every setting needs a row: the table defines the configuration file's keys and the known variables.
SETTING_TYPES = {
    "PUNA_ALLOWED_HOSTS": ValueType.LIST,
    "PUNA_API_KEY": ValueType.LIST,
    "PUNA_API_KEYS_FILE": ValueType.PATH,
    "PUNA_BACKEND": ValueType.STRING,
    "PUNA_CACHE": ValueType.PATH,
    "PUNA_CONTEXT_LENGTH": ValueType.COUNT,
    "PUNA_DEBUG": ValueType.BOOLEAN,
    "PUNA_FLOAT_MATMUL": ValueType.BOOLEAN,
    "PUNA_HOST": ValueType.STRING,
    "PUNA_ISA": ValueType.STRING,
    "PUNA_KEEP_ALIVE": ValueType.DURATION,
    "PUNA_KV_CACHE_TYPE": ValueType.STRING,
    "PUNA_LOAD_TIMEOUT": ValueType.DURATION,
    "PUNA_LOG_FORMAT": ValueType.STRING,
    "PUNA_MAX_LOADED_MODELS": ValueType.COUNT,
    "PUNA_MAX_MEMORY": ValueType.SIZE,
    "PUNA_MAX_QUEUE": ValueType.COUNT,
    "PUNA_MODELS": ValueType.PATH,
    "PUNA_NOHISTORY": ValueType.BOOLEAN,
    "PUNA_NUM_PARALLEL": ValueType.COUNT,
    "PUNA_MAX_IMAGE_TOKENS": ValueType.COUNT,
    "PUNA_ORIGINS": ValueType.LIST,
    "PUNA_PREFIX_CACHE": ValueType.SIZE,
    "PUNA_PRELOAD": ValueType.LIST,
    "PUNA_PROMPT_STORE": ValueType.SIZE,
    "PUNA_REGISTRY": ValueType.STRING,
    "PUNA_REGISTRY_LOGIN": ValueType.STRING,
    "PUNA_SPECULATE": ValueType.BOOLEAN,
    "PUNA_THREADS": ValueType.COUNT,
    "PUNA_VERIFY": ValueType.BOOLEAN,
    "PUNA_WEIGHT_CACHE": ValueType.SIZE,
}
_OLLAMA_NAMES = (
    "CONTEXT_LENGTH",
    "DEBUG",
    "HOST",
    "KEEP_ALIVE",
    "KV_CACHE_TYPE",
    "LOAD_TIMEOUT",
    "MAX_LOADED_MODELS",
    "MAX_QUEUE",
    "MODELS",
    "NOHISTORY",
    "NUM_PARALLEL",
    "ORIGINS",
)


def find_unknown_variables() -> dict[str, str]:
    """Return a suggestion for each `PUNA_` environment variable that puna and its test scripts do not read."""
    known_names = [*SETTING_TYPES, "PUNA_CONFIG"]
    # Kubernetes sets these for a service named puna.
    service_link = r"PORT(_\d+_\w+)?|SERVICE_(HOST|PORT\w*)"
    names = [name for name in os.environ if re.match(rf"PUNA_(?!(TEST_\w*|ARM_ROOT|{service_link})$)", name)]
    return {name: suggest_name(name, known_names) for name in names if name not in known_names}


def export_config_file() -> None:
    """Copy the configuration file into the environment, so that subprocesses are unaffected by later edits to it."""
    os.environ.update(_get_file_variables(), PUNA_CONFIG="off")


def _get_file_variables() -> dict[str, str]:
    """Return the configuration file's settings, except for those that an environment variable overrides."""
    values = _load_config_file(_read_variable("PUNA_CONFIG"), _read_variable("XDG_CONFIG_HOME"))
    return {name: value for name, value in values.items() if not _is_set_in_environment(name)}


@cache
def _load_config_file(configured_path: str, config_home: str) -> dict[str, str]:
    path = Path(configured_path or Path(config_home or "~/.config") / "puna/config.toml")
    with suppress(RuntimeError):  # the user has no home directory
        path = path.expanduser()
    is_enabled = _parse_bool(configured_path, True) if configured_path else path.exists()
    return read_config_file(path, SETTING_TYPES) if is_enabled else {}


def _is_set_in_environment(variable: str) -> bool:
    name = variable.removeprefix("PUNA_")
    return bool(_read_variable(variable) or (name in _OLLAMA_NAMES and _read_variable(f"OLLAMA_{name}")))


def _read_variable(name: str) -> str:
    """Return the environment variable `name`, stripped of whitespace and quotes as Ollama does."""
    return os.environ.get(name, "").strip().strip("\"'").strip()


def _get_env(*names: str) -> str | None:
    """Return the first non-empty value among `names`, from the environment or else the configuration file."""
    file_variables = _get_file_variables()
    values = (_read_variable(name) or file_variables.get(name) for name in names)
    return next(filter(None, values), None)


def _get_prefixed_env(name: str) -> str | None:
    return _get_env(f"PUNA_{name}", f"OLLAMA_{name}")


def _split_list(text: str | None) -> list[str]:
    return [item.strip() for item in (text or "").split(",") if item.strip()]


def _get_count(*names: str) -> int | None:
    """Parse the first variable in `names` that is set, as a non-negative integer. Zero gives None."""
    for name in names:
        if text := _get_env(name):
            if not text.isdecimal():
                raise RequestError(f"{name} is {text!r}. Set it to a whole number, or unset it.")
            return int(text) or None
    return None


def _get_duration(name: str) -> float:
    variable = f"PUNA_{name}" if _get_env(f"PUNA_{name}") else f"OLLAMA_{name}"
    return parse_duration(_get_env(variable) or "5m", variable)


def _get_size(name: str) -> int | None:
    text = _get_env(name)
    return parse_size(text, name) if text else None


def _parse_bool(text: str | None, default: bool) -> bool:
    return default if text is None else text.lower() not in ("0", "false", "no", "off")


def get_models_directory() -> Path | None:
    text = _get_prefixed_env("MODELS")
    return Path(text).expanduser() if text else None


def get_cache_directory() -> Path:
    if text := _get_env("PUNA_CACHE"):
        return Path(text).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("puna")


def get_host() -> str | None:
    return _get_prefixed_env("HOST")


def get_allowed_origins() -> list[str]:
    return _split_list(_get_prefixed_env("ORIGINS"))


def get_allowed_hosts() -> list[str]:
    """Return the host name patterns that the server accepts in addition to its defaults."""
    patterns = _split_list(_get_env("PUNA_ALLOWED_HOSTS"))
    for pattern in patterns:
        if not re.fullmatch(r"[\w.*-]+", pattern, re.ASCII):
            raise RequestError(
                f"PUNA_ALLOWED_HOSTS contains {pattern!r}. List ASCII host names with no scheme or port, "
                "such as llm.example.com,*.example.org."
            )
    return patterns


def get_api_keys() -> list[str]:
    """Return the keys that the server accepts. An empty list disables authentication."""
    text = _get_env("PUNA_API_KEY")
    keys = _split_list(text)
    if text and not keys:
        raise RequestError(f"PUNA_API_KEY is {text!r}, which contains no key. Set it to KEY or KEY1,KEY2, or unset it.")
    return keys


def get_api_keys_file() -> Path | None:
    text = _get_env("PUNA_API_KEYS_FILE")
    return Path(text).expanduser() if text else None


def get_client_api_key() -> str | None:
    """Return the key that puna sends as a client: the first in PUNA_API_KEY."""
    return next(iter(get_api_keys()), None)


def get_hub_endpoint() -> str:
    return (_get_env("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


def get_hub_home() -> Path:
    return Path(_get_env("HF_HOME") or Path(_get_env("XDG_CACHE_HOME") or "~/.cache") / "huggingface").expanduser()


def get_hub_cache_directory() -> Path:
    return Path(_get_env("HF_HUB_CACHE") or get_hub_home() / "hub").expanduser()


def is_hub_offline() -> bool:
    return _parse_bool(_get_env("HF_HUB_OFFLINE"), False)


def get_default_registry() -> str | None:
    """Return the URL of the registry for model names with no host, or None if it is disabled."""
    text = _get_env("PUNA_REGISTRY") or "https://registry.ollama.ai"
    return text.rstrip("/") if _parse_bool(text, True) else None


def get_registry_login() -> str | None:
    return _get_env("PUNA_REGISTRY_LOGIN")


def get_docker_config_path() -> Path:
    return Path(_get_env("DOCKER_CONFIG") or "~/.docker").expanduser() / "config.json"


def get_keep_alive() -> float:
    return _get_duration("KEEP_ALIVE")


def get_preload_names() -> list[str]:
    return _split_list(_get_env("PUNA_PRELOAD"))


def get_load_timeout() -> float | None:
    seconds = _get_duration("LOAD_TIMEOUT")
    return seconds if seconds > 0 else None


def get_context_length() -> int | None:
    return _get_count("PUNA_CONTEXT_LENGTH", "OLLAMA_CONTEXT_LENGTH")


def get_num_parallel() -> int | None:
    return _get_count("PUNA_NUM_PARALLEL", "OLLAMA_NUM_PARALLEL")


def get_max_image_tokens() -> int:
    return _get_count("PUNA_MAX_IMAGE_TOKENS") or 4096


def get_max_loaded_models() -> int | None:
    return _get_count("PUNA_MAX_LOADED_MODELS", "OLLAMA_MAX_LOADED_MODELS")


def get_max_queue() -> int:
    return _get_count("PUNA_MAX_QUEUE", "OLLAMA_MAX_QUEUE") or 512


def get_kv_cache_type() -> str:
    """Return "f16" or "q8_0". Ollama's `q4_0` maps to `q8_0`, the smallest KV cache type that puna has."""
    text = (_get_prefixed_env("KV_CACHE_TYPE") or "f16").lower()
    if text not in ("f16", "q8_0", "q4_0"):
        raise RequestError(f"OLLAMA_KV_CACHE_TYPE or PUNA_KV_CACHE_TYPE is {text!r}. Set it to f16 or q8_0.")
    return "f16" if text == "f16" else "q8_0"


def get_max_memory() -> int | None:
    return _get_size("PUNA_MAX_MEMORY") or None


def get_prefix_cache_bytes() -> int:
    size = _get_size("PUNA_PREFIX_CACHE")
    return 2_000_000_000 if size is None else size


def get_disk_cache_bytes() -> int:
    return _get_size("PUNA_PROMPT_STORE") or 0


def get_disk_cache_directory() -> Path:
    return get_cache_directory() / "prompts"


def get_weight_cache_bytes() -> int:
    size = _get_size("PUNA_WEIGHT_CACHE")
    return 20_000_000_000 if size is None else size


def get_weight_cache_directory() -> Path:
    return get_cache_directory() / "weights"


def get_tokenizer_cache_directory() -> Path:
    return get_cache_directory() / "tokenizers"


def build_worker_environment() -> dict[str, str]:
    """Return the environment variables for a worker process."""
    # These libraries' thread pools and per-thread malloc arenas cost a worker time and memory, and gain nothing.
    return {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "MALLOC_ARENA_MAX": "1", **os.environ}


def get_runtime_settings() -> dict[str, str]:
    """Return the hardware-independent runtime variables, which a cluster's head node passes to its replicas."""
    names = "KEEP_ALIVE LOAD_TIMEOUT CONTEXT_LENGTH NUM_PARALLEL MAX_LOADED_MODELS KV_CACHE_TYPE"
    values = {name: _get_prefixed_env(name) for name in names.split()}
    values |= {name: _get_env(f"PUNA_{name}") for name in ("PREFIX_CACHE", "VERIFY", "SPECULATE")}
    return {f"PUNA_{name}": value for name, value in values.items() if value}


def get_thread_count() -> int | None:
    return _get_count("PUNA_THREADS")


def get_isa_name() -> str | None:
    return _get_env("PUNA_ISA")


def is_float_matmul_forced() -> bool:
    return _parse_bool(_get_env("PUNA_FLOAT_MATMUL"), False)


def get_backend_name() -> str:
    return (_get_env("PUNA_BACKEND") or "").lower()


def get_llama_cpp_library_path() -> Path | None:
    """Return llama-cpp-python's override for the directory of separately built llama.cpp libraries."""
    text = _get_env("LLAMA_CPP_LIB_PATH")
    return Path(text) if text else None


def is_verification_enabled() -> bool:
    return _parse_bool(_get_env("PUNA_VERIFY"), True)


def is_speculation_enabled() -> bool:
    return _parse_bool(_get_env("PUNA_SPECULATE"), True)


def get_notify_socket() -> str | None:
    """Return the socket on which systemd expects the readiness notification."""
    return _get_env("NOTIFY_SOCKET")


def is_history_enabled() -> bool:
    return not _parse_bool(_get_prefixed_env("NOHISTORY"), False)


def get_log_format() -> str:
    text = (_get_env("PUNA_LOG_FORMAT") or "text").lower()
    if text not in ("text", "json"):
        raise RequestError(f"PUNA_LOG_FORMAT is {text!r}. Set it to text or json.")
    return text


def is_debug_enabled() -> bool:
    return _parse_bool(_get_prefixed_env("DEBUG"), False)
