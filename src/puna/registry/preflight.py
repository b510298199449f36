"""Detects from configs and headers, before any weight is downloaded, that puna cannot run a remote model.

These checks raise only UnsupportedError. Other defects of a model's files are reported when it is loaded.
"""

import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from puna.errors import ModelFileError, UnsupportedError
from puna.formats.gguf import GgufHeader, keys
from puna.formats.hub_quantized import dequantize_hub_tensors
from puna.formats.json_file import read_json
from puna.formats.model_directory import ADAPTER_CONFIG, MODEL_CONFIG, find_weights
from puna.formats.weights import read_weights
from puna.models.build import build_graph
from puna.models.families import FAMILIES
from puna.models.gguf_compat import translate_legacy_gguf
from puna.models.hf.config import resolve_text_config
from puna.models.hf.convert import convert_hf_checkpoint
from puna.models.hf.draft_heads import ASSISTANT_MODEL_TYPES
from puna.models.layers.short_conv import CenteredConvError
from puna.models.vision.hf_tensors import select_text_tensors
from puna.registry.hub import HubRepository
from puna.registry.sparse_model import write_file_header
from puna.store.layout import translate_disk_errors

_QUANTIZATION_KEYS = ("quantization", "quantization_config")


def require_supported_gguf(header: GgufHeader) -> None:
    """An architecture that puna does not declare passes if the llama.cpp back end is installed."""
    if header.metadata.get(keys.TYPE) == "adapter" or find_spec("llama_cpp"):
        return
    with suppress(ModelFileError):
        architecture = translate_legacy_gguf(header.metadata, {})[0].get(keys.ARCHITECTURE)
        if isinstance(architecture, str) and architecture not in FAMILIES:
            raise UnsupportedError(
                f"{header.origin}: the architecture {architecture!r} is not supported. "
                "Install puna's llamacpp extra, or choose another model."
            )


def require_supported_directory(repository: HubRepository) -> None:
    """Check config.json, and the tensor names and types in the safetensors headers."""
    paths = [file.path for file in repository.model_files]
    if MODEL_CONFIG not in paths or any(path.startswith("adapter") and path != ADAPTER_CONFIG for path in paths):
        return
    with (
        translate_disk_errors(Path(tempfile.gettempdir())),
        tempfile.TemporaryDirectory(prefix="puna-", ignore_cleanup_errors=True) as temporary,
    ):
        try:
            with suppress(ModelFileError):
                _build_graph_from_headers(repository, Path(temporary))
        except UnsupportedError as error:
            raise UnsupportedError(str(error).replace(temporary, str(repository.name))) from None


def _build_graph_from_headers(repository: HubRepository, directory: Path) -> None:
    (directory / MODEL_CONFIG).write_bytes(repository.read_file(MODEL_CONFIG))
    config = read_json(directory / MODEL_CONFIG)
    if config.get("model_type") in ASSISTANT_MODEL_TYPES:  # a draft head has no graph without its target model
        return
    resolve_text_config(config, str(directory / MODEL_CONFIG))
    dequantize_hub_tensors(config, {}, directory)
    # Unpacking quantized tensors reads their data, and a PyTorch file has no separate header.
    is_pytorch = any(file.path.endswith(".bin") for file in repository.model_files)
    if is_pytorch or any(config.get(key) for key in _QUANTIZATION_KEYS):
        return
    for file in repository.model_files:
        if file.path.endswith((".safetensors", ".index.json", "modules.json", "/config.json", "bert_config.json")):
            write_file_header(repository.get_remote_blob(file), directory / file.path, str(repository.name))
    if weights := find_weights(directory):
        hf_tensors = dequantize_hub_tensors(config, read_weights(weights), directory)
        with suppress(CenteredConvError):  # llama.cpp runs such a model
            build_graph(*convert_hf_checkpoint(config, select_text_tensors(hf_tensors), directory))
