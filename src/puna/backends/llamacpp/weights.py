"""Loads weights and LoRA adapters into llama.cpp, which reads only files. puna verifies every tensor first."""

import ctypes
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from puna import settings
from puna.backends.interface import GpuLayerRange
from puna.backends.llamacpp import devices
from puna.backends.llamacpp.bindings import load_bindings, load_ggml, pop_last_error
from puna.backends.llamacpp.graph import LlamaCppGraph
from puna.backends.llamacpp.memory_estimate import EXPERT_PATTERN, is_fully_offloaded
from puna.checkpoint import Checkpoint
from puna.checkpoint.integrity.verify import VerifiedTensor
from puna.checkpoint.lora.adapter_weights import AdapterWeights
from puna.checkpoint.lora.lora_weights import LoraWeights
from puna.errors import DiskError, OutOfMemoryError, UnsupportedError
from puna.files import create_scratch_file
from puna.formats import views
from puna.formats.file_tensor import FileTensor
from puna.formats.file_type import FileType, read_file_type
from puna.formats.gguf import Metadata, keys, read_gguf_set, write_gguf
from puna.formats.gguf.precision import requires_f32_upcast
from puna.formats.tensor import ArrayTensor, Tensor
from puna.graph.lora import LoraAdapter
from puna.models.builder import NON_TEXT_PREFIXES
from puna.quant.types import GgmlType

_ALLOCATION_ERROR = re.compile(r"(failed|unable) to allocate|out of memory|OutOfDeviceMemory")


def merge_dora_weights(checkpoint: Checkpoint) -> Checkpoint:
    """Merge DoRA adapters into the base weights: llama.cpp's runtime LoRA has no per-row scale."""
    merged = {}
    for name, lora in checkpoint.lora_weights.items():
        if lora.row_scale:
            weight = checkpoint.tensors[name]
            merged[name] = lora.merge_into(weight, exact=weight.type is GgmlType.F32)
    if not merged:
        return checkpoint
    remaining = {name: lora for name, lora in checkpoint.lora_weights.items() if name not in merged}
    return replace(checkpoint, tensors={**checkpoint.tensors, **merged}, lora_weights=remaining)


def load_model(graph: LlamaCppGraph, tensors: Mapping[str, Tensor], gpu_ranges: Sequence[GpuLayerRange]) -> Any:
    """Return a `llama_model`. A GGUF that needs no translation is loaded in place, and any other through a copy."""
    api = load_bindings()
    checkpoint = graph.checkpoint
    parameters = _build_model_parameters(graph, gpu_ranges)
    if paths := _find_reusable_files(checkpoint, tensors):
        for tensor in tensors.values():
            if isinstance(tensor, VerifiedTensor):
                tensor.verify()
        model = api.llama_model_load_from_splits((ctypes.c_char_p * len(paths))(*paths), len(paths), parameters)
    else:
        with _write_temporary_gguf(*_prepare_gguf(checkpoint, tensors)) as path:
            model = api.llama_model_load_from_file(path, parameters)
    if model:
        return model
    cause = pop_last_error()
    if gpu_ranges and _ALLOCATION_ERROR.search(cause):
        raise OutOfMemoryError(
            f"{checkpoint.origin}: llama.cpp cannot allocate the model's weights: {cause}. "
            "Close other programs that use the GPU, or load the model with a lower `num_gpu`."
        )
    raise UnsupportedError(
        f"{checkpoint.origin}: llama.cpp cannot load this {checkpoint.architecture} model: {cause}. "
        "Choose another file, or set PUNA_BACKEND=cpu for a family that puna runs itself."
    )


def load_adapter(model: Any, adapter: LoraAdapter, checkpoint: Checkpoint) -> Any:
    assert all(lora.row_scale is None for lora in adapter.values()), "merge_dora_weights must run first"
    lora_weights = {name: LoraWeights(ArrayTensor(lora.a), ArrayTensor(lora.b)) for name, lora in adapter.items()}
    metadata, tensors = AdapterWeights(checkpoint.origin, (), lora_weights).to_gguf(checkpoint.architecture)
    with _write_temporary_gguf(metadata, tensors) as path:
        handle = load_bindings().llama_adapter_lora_init(model, path)
    if not handle:
        raise UnsupportedError(
            f"{checkpoint.origin}: llama.cpp cannot apply the adapter: {pop_last_error()}. "
            "Merge it with `puna convert`."
        )
    return handle


def _build_model_parameters(graph: LlamaCppGraph, gpu_ranges: Sequence[GpuLayerRange]) -> Any:
    """Return a `llama_model_params` that places each tensor as `gpu_ranges` says. It keeps its arrays alive."""
    api = load_bindings()
    parameters = api.llama_model_default_params()
    gpus = [devices.list_gpus()[gpu_range.gpu_index] for gpu_range in gpu_ranges]
    layer_counts = [len(gpu_range.layers) for gpu_range in gpu_ranges]
    if layer_counts:
        layer_counts[-1] += graph.hparams.mtp_layer_count + 1  # llama.cpp counts these, and the output head, as layers
    parameters.n_gpu_layers = sum(layer_counts)
    parameters.tensor_split = (ctypes.c_float * api.llama_max_devices())(*layer_counts)
    # With an empty list of devices, llama.cpp uses no GPU even for large batches.
    parameters.devices = parameters.device_list = _make_pointer_list([gpu.handle for gpu in gpus])
    if layers := "|".join(str(layer) for gpu_range in gpu_ranges for layer in gpu_range.cpu_expert_layers):
        parameters.pattern = ctypes.create_string_buffer(rf"^blk\.({layers})\.{EXPERT_PATTERN}".encode())
        override = [ctypes.addressof(parameters.pattern), load_ggml().ggml_backend_cpu_buffer_type()]
        parameters.tensor_buft_overrides = parameters.override_list = _make_pointer_list(override)
    if any(gpu.is_unified for gpu in gpus) and not is_fully_offloaded(gpu_ranges):
        # Metal would map the file from the first offloaded tensor to the last, with the CPU's tensors between them.
        parameters.load_mode = api.LLAMA_LOAD_MODE_NONE
    return parameters


def _make_pointer_list(addresses: Sequence[int]) -> ctypes.c_void_p:
    """Return a pointer that owns an array of `addresses`. Two nulls follow, which end a list of pointers or pairs."""
    return ctypes.cast((ctypes.c_void_p * (len(addresses) + 2))(*addresses), ctypes.c_void_p)


def _find_reusable_files(checkpoint: Checkpoint, tensors: Mapping[str, Tensor]) -> list[bytes]:
    """Return the checkpoint's GGUF paths if they hold exactly `tensors` and its hyperparameters, else an empty list."""
    paths = checkpoint.files[: checkpoint.part_count]
    origins = {tensor.origin for tensor in tensors.values()}
    if read_file_type(checkpoint.files[0]) is not FileType.GGUF or not origins <= set(map(str, paths)):
        return []
    ggufs = read_gguf_set(paths)
    if ggufs.parts[0].duplicate_keys or ggufs.tensor_infos.keys() != tensors.keys():
        return []
    for name, tensor in tensors.items():
        inner = tensor.source if isinstance(tensor, VerifiedTensor) else tensor
        if not isinstance(inner, FileTensor) or name.startswith(NON_TEXT_PREFIXES) or requires_f32_upcast(name, tensor):
            return []
    if _drop_tokenizer_keys(checkpoint.metadata).list_entries() != _drop_tokenizer_keys(ggufs.metadata).list_entries():
        return []
    return [os.fsencode(part.path) for part in ggufs.parts]


def _prepare_gguf(checkpoint: Checkpoint, tensors: Mapping[str, Tensor]) -> tuple[Metadata, dict[str, Tensor]]:
    """Return the text model without its vocabulary, because puna does the tokenization."""
    vocabulary_keys = {
        keys.TOKENIZER_MODEL: "none",
        f"{checkpoint.architecture}.{keys.VOCAB_SIZE}": tensors[keys.TOKEN_EMBD_WEIGHT].row_count,
    }
    text_tensors = {
        name: views.as_f32(tensor) if requires_f32_upcast(name, tensor) else tensor
        for name, tensor in tensors.items()
        if not name.startswith(NON_TEXT_PREFIXES)
    }
    return _drop_tokenizer_keys(checkpoint.metadata) | vocabulary_keys, text_tensors


def _drop_tokenizer_keys(metadata: Metadata) -> Metadata:
    dropped = [key for key in metadata if key.startswith(keys.TOKENIZER_PREFIX) and key != keys.TOKEN_TYPE_COUNT]
    return metadata.without(*dropped)


@contextmanager
def _write_temporary_gguf(metadata: Metadata, tensors: Mapping[str, Tensor]) -> Iterator[bytes]:
    """Yield the path of a scratch file, which is valid until the block ends."""
    directory = settings.get_cache_directory()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with create_scratch_file(directory) as (file, path):
            write_gguf(file, metadata, tensors)
            file.seek(0)
            yield os.fsencode(path)
    except OSError as error:
        raise DiskError(
            f"{directory}: cannot write a copy of the model for llama.cpp: {error.strerror}. "
            "Free some disk space, or set PUNA_CACHE to another directory."
        ) from error
