"""Model metadata for listings, in the schemas of Ollama's API. This module does not import NumPy."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from puna.errors import ModelFileError, PunaError
from puna.protocol import Json
from puna.store.manifest import ModelConfig
from puna.store.store import Store, StoredModel

if TYPE_CHECKING:
    from puna.quant.types import GgmlType

# The names of the `general.file_type` values, from 0. A dash marks a removed value.
_FILE_TYPES = (
    "F32 F16 Q4_0 Q4_1 - - - Q8_0 Q5_0 Q5_1 Q2_K Q3_K_S Q3_K_M Q3_K_L Q4_K_S Q4_K_M Q5_K_S Q5_K_M Q6_K IQ2_XXS IQ2_XS "
    "Q2_K_S IQ3_XS IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ3_M IQ2_S IQ2_M IQ4_XS IQ1_M BF16 - - - TQ1_0 TQ2_0 MXFP4 NVFP4 Q1_0 "
    "Q2_0 F8_E4M3"
)
FILE_TYPES = {number: name for number, name in enumerate(_FILE_TYPES.split()) if name != "-"}


class TensorDescriptor(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def type(self) -> GgmlType: ...


def build_tags_response(store: Store) -> Json:
    """Return the body of `/api/tags`. Corrupt models are reported in `warnings`, and do not affect the others."""
    listing = store.list_models()
    layer_problems = [problem for model in listing.models for problem in store.find_corrupt_layers(model)]
    response: Json = {"models": [build_model_summary(store, model) for model in listing.models]}
    if warnings := listing.problems + layer_problems:
        response["warnings"] = warnings
    return response


def build_model_summary(store: Store, model: StoredModel) -> Json:
    try:
        config = store.read_config(model)
    except ModelFileError:
        config = ModelConfig()
    return {
        "name": str(model.name),
        "model": str(model.name),
        "modified_at": format_timestamp(model.modified),
        "size": model.manifest.size,
        "digest": model.digest,
        "details": build_model_details(config),
    }


def build_model_details(config: ModelConfig) -> Json:
    return {
        "parent_model": "",
        "format": config.model_format,
        "family": config.model_family,
        "families": list(config.model_families or ()) or None,
        "parameter_size": config.model_type,
        "quantization_level": config.file_type,
    }


def format_timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).astimezone().isoformat()


def build_config_from_weights(path: Path) -> ModelConfig:
    """Build the config from the headers of a GGUF or a model directory. It is empty if the weights are unreadable."""
    from puna.formats.gguf import keys, read_gguf_set
    from puna.formats.json_file import read_json
    from puna.formats.model_directory import MODEL_CONFIG, find_weights

    try:
        files = find_weights(path) if path.is_dir() and (path / MODEL_CONFIG).exists() else None
        if files:
            from puna.formats.weights import read_weights

            model_format = "safetensors" if files.paths[0].suffix == ".safetensors" else "pytorch"
            metadata = {keys.ARCHITECTURE: read_json(path / MODEL_CONFIG).get("model_type", "")}
            return build_config_from_tensors(model_format, metadata, read_weights(files).values())
        gguf = read_gguf_set(path)
        return build_config_from_tensors("gguf", gguf.metadata, gguf.tensor_infos.values())
    except PunaError:
        return ModelConfig()


def build_config_from_tensors(
    model_format: str, metadata: Mapping[str, Any], tensors: Iterable[TensorDescriptor]
) -> ModelConfig:
    from puna.formats.gguf import keys

    parameter_counts: Counter[str] = Counter()
    for tensor in tensors:
        parameter_counts[tensor.type.name] += math.prod(tensor.shape)
    family = str(metadata.get(keys.ARCHITECTURE, ""))
    file_type = max(parameter_counts, key=parameter_counts.__getitem__, default="unknown")
    declared_file_type = metadata.get(keys.FILE_TYPE)
    if isinstance(declared_file_type, int):
        file_type = FILE_TYPES.get(declared_file_type, file_type)
    return ModelConfig(
        model_format=model_format,
        model_family=family,
        model_families=(family,),
        model_type=format_parameter_count(parameter_counts.total()),
        file_type=file_type,
    )


def format_parameter_count(count: int) -> str:
    """Format a parameter count as Ollama does: `134.52M`, `8.0B`."""
    for unit, suffix, digits in ((10**9, "B", 1), (10**6, "M", 2), (10**3, "K", 0)):
        if count >= unit:
            return f"{count / unit:.{digits if count % unit else 0}f}{suffix}"
    return str(count)
