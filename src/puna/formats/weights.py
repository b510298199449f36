"""Opens the safetensors or PyTorch shards of a Hugging Face model as one mapping of tensors."""

import re
from collections.abc import Mapping
from pathlib import Path

from puna.errors import ModelFileError
from puna.formats.file_type import FileType, read_file_type
from puna.formats.model_directory import WeightFiles
from puna.formats.pytorch import read_pytorch
from puna.formats.safetensors import read_safetensors
from puna.formats.tensor import Tensor

# The attribute under which each training wrapper holds the module that it wraps. It can occur at any depth of a name.
_WRAPPER_ATTRIBUTES = (
    "_orig_mod",  # torch.compile
    "module",  # DataParallel, DistributedDataParallel, DeepSpeed, AveragedModel
    "_fsdp_wrapped_module",
    "_fpw_module",  # FSDP in FairScale and PyTorch/XLA
    "_orig_module",  # FSDPv2 in PyTorch/XLA
    "_checkpoint_wrapped_module",
    "_forward_module",  # Lightning
    "_original_module",  # Lightning Fabric
    "_module",  # Opacus
    "pretrained_model",  # TRL
    "base_layer",  # PEFT
)
_WRAPPER_PATTERN = re.compile(rf"(?<![^.])(?:{'|'.join(_WRAPPER_ATTRIBUTES)})\\?\.")


def strip_wrappers(name: str) -> str:
    """Remove training wrappers from a tensor name, or from a regular expression that matches one."""
    return _WRAPPER_PATTERN.sub("", name)


def unwrap_tensor_names(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    saved_names: dict[str, str] = {}
    for saved_name, tensor in tensors.items():
        first_name = saved_names.setdefault(strip_wrappers(saved_name), saved_name)
        if first_name != saved_name:
            raise ModelFileError(
                f"{tensor.origin}: tensors {first_name} and {saved_name} name the same parameter. "
                "Save the model again with only one of them."
            )
    return {name: tensors[saved_name] for name, saved_name in saved_names.items()}


def read_weight_file(path: Path) -> dict[str, Tensor]:
    """Read a safetensors or PyTorch file. The content decides which; the suffix only selects the error message."""
    file_type = read_file_type(path)
    if file_type in (FileType.ZIP, FileType.PICKLE) or (
        file_type is not FileType.SAFETENSORS and path.suffix != ".safetensors"
    ):
        return read_pytorch(path)
    return dict(read_safetensors(path))


def read_weights(files: WeightFiles) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for path in files.paths:
        for name, tensor in read_weight_file(path).items():
            if files.weight_map.get(name, path) != path:
                continue  # a duplicate of a tensor that the index assigns to another file
            if name in tensors:
                raise ModelFileError(
                    f"{path}: tensor {name} is also in {tensors[name].origin}. Fetch all the shards from one source."
                )
            tensors[name] = tensor
    for name, path in files.weight_map.items():
        if name not in tensors:
            raise ModelFileError(
                f"{path}: the index lists tensor {name} in this file, but it is not there. "
                "Fetch the index and all the shards from one source."
            )
    return unwrap_tensor_names(tensors)
