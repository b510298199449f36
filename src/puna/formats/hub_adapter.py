"""Reads LoRA, rsLoRA, DoRA, PiSSA and OLoRA adapters saved by PEFT and mlx-lm, with Hugging Face tensor names."""

import math
import re
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

import msgspec

from puna.errors import ModelFileError, UnsupportedError
from puna.formats import views
from puna.formats.json_file import read_json
from puna.formats.model_directory import ADAPTER_CONFIG
from puna.formats.tensor import Tensor
from puna.formats.weights import read_weight_file, strip_wrappers, unwrap_tensor_names

CONVERSION_ADVICE = "Save the adapter as a plain LoRA, with PEFT's path_initial_model_for_weight_conversion."
MAX_PATTERNS = 4096
_MAX_PATTERN_OPERATORS = 6
_MAX_NAME_LENGTH = 200
_Pattern = Annotated[str, msgspec.Meta(max_length=512)]
_PATTERN_COUNT_LIMIT = msgspec.Meta(max_length=MAX_PATTERNS // 2)

_DEFAULT_FILE_NAMES = ("adapter_model.safetensors", "adapters.safetensors", "adapter_model.bin")
_WRAPPER_PATTERN = re.compile(r"^base_model\.model\.|\.(?:modules_to_save|token_adapter|default)(?=\.|$)")
_LORA_TENSOR_PATTERN = re.compile(
    r"(.+)\.(lora_[AB](?=\.weight$)|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector|lora_[ab]|m"
    r"|trainable_tokens_delta)(?:\.weight)?"
)
# If any of these is set, the adapter is not an additive update of the base weights.
_UNSUPPORTED_OPTIONS = (
    *("alora_invocation_tokens", "layer_replication", "use_qalora", "use_bdlora"),
    *("arrow_config", "kasa_config", "monteclora_config"),
)
_SUPPORTED_INITIALIZATIONS = (True, False, None, "gaussian", "eva", "orthogonal", "loftq")
_RESIDUAL_INITIALIZATIONS = ("pissa", "olora")  # deterministic functions of the base weight, and subtracted from it
# PEFT nests one wrapper for each targeted parameter of a module, and the first parameter's is the innermost.
_PARAMETER_LORA_PATTERN = re.compile(
    r"(?P<module>.{1,200}?)(?P<wrappers>(?:\.base_layer){0,8})\.(?P<matrix>lora_[AB]\..*)"
)


@dataclass(frozen=True)
class Lora:
    """The update `weight += scale * b @ a`. With `magnitude` (DoRA), each row is then rescaled to that norm."""

    a: Tensor  # (rank, in_features)
    b: Tensor  # (out_features, rank)
    scale: float
    magnitude: Tensor | None = None
    by_column: bool = False  # `magnitude` holds column norms, as for PEFT's embeddings
    initialization: str | None = None  # "pissa" or "olora": training subtracted the initial update from the weight
    expert_count: int = 1  # for a stacked parameter, the rank axis of `a` and `b` has this many times the rank


@dataclass
class HubAdapter:
    files: tuple[Path, ...]
    keeps_tied_weights: bool  # whether updates of the embedding also apply to a tied output head
    declared_base: str = ""  # the base model named in the config
    loras: dict[str, Lora] = field(default_factory=dict)  # by weight name
    replaced: dict[str, Tensor] = field(default_factory=dict)  # whole tensors that replace the base's
    added_biases: dict[str, Tensor] = field(default_factory=dict)
    replaced_rows: dict[str, tuple[list[int], Tensor]] = field(default_factory=dict)  # (token ids, their rows)


class _MlxParameters(msgspec.Struct):
    scale: float | None = None


class _AdapterConfig(msgspec.Struct):
    peft_type: str | None = None
    base_model_name_or_path: str | None = None
    model: Any = None  # mlx-lm's key for the base model
    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool | None = False
    use_dora: bool | None = False
    rank_pattern: Annotated[dict[_Pattern, int], _PATTERN_COUNT_LIMIT] | None = None
    alpha_pattern: Annotated[dict[_Pattern, float], _PATTERN_COUNT_LIMIT] | None = None
    ensure_weight_tying: bool | None = False
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None
    init_lora_weights: bool | str | None = None
    target_parameters: Annotated[list[_Pattern], _PATTERN_COUNT_LIMIT] | None = None
    fine_tune_type: str | None = None
    lora_parameters: _MlxParameters | None = None

    @property
    def residual_initialization(self) -> str | None:
        initialization = str(self.init_lora_weights).lower()
        return initialization if initialization in _RESIDUAL_INITIALIZATIONS else None


def read_hub_adapter(path: Path) -> HubAdapter:
    """Read the adapter at `path`, which is its directory or its weight file under any name."""
    directory = path if path.is_dir() else path.parent
    weights_path = find_adapter_weights(path)
    saved_tensors = read_weight_file(weights_path)
    config = _read_config(directory / ADAPTER_CONFIG)
    tensors = unwrap_tensor_names(_name_target_parameters(config, saved_tensors))
    is_mlx = config.peft_type is None and (config.lora_parameters is not None or config.fine_tune_type is not None)
    adapter = HubAdapter((weights_path, directory / ADAPTER_CONFIG), is_mlx or bool(config.ensure_weight_tying))
    adapter.declared_base = config.base_model_name_or_path or (config.model if isinstance(config.model, str) else "")
    build_lora = _build_mlx_lora if is_mlx else _build_peft_lora
    modules: dict[str, dict[str, Tensor]] = {}
    for saved_name, tensor in tensors.items():
        if len(saved_name) > _MAX_NAME_LENGTH:
            raise _make_invalid_adapter_error(
                weights_path, f"the name of tensor {saved_name:.80} is over the limit of {_MAX_NAME_LENGTH} characters"
            )
        name = _WRAPPER_PATTERN.sub("", saved_name)
        if ".original_module." in name:
            continue  # the frozen copy of a module in `modules_to_save`, which the forward pass does not use
        if match := _LORA_TENSOR_PATTERN.fullmatch(name):
            modules.setdefault(match[1], {})[match[2]] = tensor
        else:
            adapter.replaced[name] = tensor
    for module, parts in modules.items():
        if rows := parts.pop("trainable_tokens_delta", None):
            adapter.replaced_rows[f"{module}.weight"] = _get_trained_token_ids(config, module, rows), rows
        if parts:
            lora = build_lora(config, module, parts)
            is_parameter = _is_target_parameter(config, module)
            adapter.loras[module if is_parameter else f"{module}.weight"] = lora
            if bias := parts.pop("lora_B.bias", None):
                adapter.added_biases[f"{module}.bias"] = scale_tensor(bias, lora.scale)
        if parts:
            raise _make_invalid_adapter_error(
                weights_path, f"tensor {module}.{next(iter(parts))} is not part of the method that the config names"
            )
    if not modules and not adapter.replaced:
        raise _make_invalid_adapter_error(weights_path, "it holds no tensors")
    return adapter


def scale_tensor(tensor: Tensor, scale: float) -> Tensor:
    return tensor if scale == 1 else views.map_values(tensor, lambda values: values * scale)


def find_adapter_weights(path: Path) -> Path:
    """Return the weight file in the adapter directory `path`, or `path` itself if it is a file."""
    if not path.is_dir():
        return path
    default_paths = [path / name for name in _DEFAULT_FILE_NAMES if (path / name).exists()]
    candidates = default_paths[:1] or sorted(path.glob("[!.]*.safetensors"))
    if len(candidates) != 1:
        raise ModelFileError(
            f"{path}: there is no {_DEFAULT_FILE_NAMES[0]} or {_DEFAULT_FILE_NAMES[1]} in this directory. "
            "Give the adapter's own directory, or the path of its weight file."
        )
    return candidates[0]


def _name_target_parameters(config: _AdapterConfig, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename the LoRA tensors of `target_parameters`, which PEFT names after their module, to include the parameter."""
    if not config.target_parameters:
        return tensors
    wrapper_depths: dict[str, set[int]] = {}
    matches = {name: match for name in tensors if (match := _PARAMETER_LORA_PATTERN.fullmatch(name))}
    for match in matches.values():
        wrapper_depths.setdefault(match["module"], set()).add(len(match["wrappers"]))
    # Modules register the down projection last.
    parameters = sorted(
        {target.rpartition(".")[2] for target in config.target_parameters}, key=lambda name: "down" in name
    )
    renamed = dict(tensors)
    for name, match in matches.items():
        module = match["module"]
        targets = [f"{module}.{parameter}" for parameter in parameters]
        targets = [target for target in targets if _is_target_parameter(config, strip_wrappers(target))]
        depths = sorted(wrapper_depths[module], reverse=True)
        if len(targets) == len(depths):
            target = targets[depths.index(len(match["wrappers"]))]
            renamed[f"{target}.{match['matrix']}"] = renamed.pop(name)
    return renamed


def _is_target_parameter(config: _AdapterConfig, name: str) -> bool:
    # A target such as `down_proj` also matches the modules of that name in dense MLPs and shared experts.
    is_parameter = name.endswith(".weight") or name.split(".")[-2:-1] == ["experts"]
    return is_parameter and f".{name}".endswith(tuple(f".{target}" for target in config.target_parameters or ()))


def _read_config(path: Path) -> _AdapterConfig:
    if not path.exists():
        raise ModelFileError(
            f"{path.parent}: there is no {path.name} in this directory, and the adapter's scale is unknown without it. "
            "Copy it there from the training output."
        )
    fields = read_json(path)
    try:
        config = msgspec.convert(fields, _AdapterConfig)
    except msgspec.ValidationError as error:
        raise ModelFileError(f"{path}: {error}. Fix it, or save the adapter again.") from None
    if str(config.init_lora_weights).startswith("pissa_niter_"):
        raise UnsupportedError(
            f"{path}: {config.init_lora_weights:.40} subtracted a randomized SVD from the base's weights, which cannot "
            f"be computed again. {CONVERSION_ADVICE}"
        )
    if method := _find_unsupported_method(config, fields):
        raise UnsupportedError(
            f"{path}: the adapter uses {method}, but puna supports only LoRA, rsLoRA, DoRA, PiSSA and OLoRA. "
            "Merge it into its base with the library that trained it, and import the merged directory."
        )
    return config


def _find_unsupported_method(config: _AdapterConfig, fields: dict[str, Any]) -> str | None:
    if (config.peft_type or "LORA").upper() != "LORA":
        return config.peft_type
    if config.fine_tune_type not in (None, "lora", "dora", "full"):
        return config.fine_tune_type
    if config.init_lora_weights not in _SUPPORTED_INITIALIZATIONS and not config.residual_initialization:
        return f"{config.init_lora_weights}, which changes the base's weights"
    return next((name for name in _UNSUPPORTED_OPTIONS if fields.get(name)), None)


def _build_peft_lora(config: _AdapterConfig, module: str, parts: dict[str, Tensor]) -> Lora:
    is_embedding = "lora_embedding_A" in parts or "lora_embedding_B" in parts
    if is_embedding:
        b, a = map(views.transpose, _pop_matrix_pair(module, parts, "lora_embedding_A", "lora_embedding_B"))
    else:
        if "patch_" in module:  # a patch embedding is a convolution without overlap, which is a matmul
            parts |= {name: _flatten_kernel(parts[name]) for name in ("lora_A", "lora_B") if name in parts}
        a, b = _pop_matrix_pair(module, parts, "lora_A", "lora_B")
    rank = _match_module_pattern(config.rank_pattern, module, a.origin) or config.r
    expert_count = a.shape[0] // rank if rank > 0 and _is_target_parameter(config, module) else 1
    if rank * expert_count != a.shape[0]:
        raise _make_invalid_adapter_error(a.origin, f"{module} has rank {a.shape[0]}, and {ADAPTER_CONFIG} says {rank}")
    alpha = _match_module_pattern(config.alpha_pattern, module, a.origin)
    scale = (config.lora_alpha if alpha is None else alpha) / (math.sqrt(rank) if config.use_rslora else rank)
    magnitude = parts.pop("lora_magnitude_vector", None)
    if config.use_dora and magnitude is None:
        raise _make_invalid_adapter_error(a.origin, f"it is a DoRA, and {module} has no lora_magnitude_vector")
    initialization = None if is_embedding else config.residual_initialization
    return Lora(a, b, scale, magnitude, is_embedding, initialization, expert_count)


def _flatten_kernel(tensor: Tensor) -> Tensor:
    return views.reshape(tensor, (tensor.shape[0], math.prod(tensor.shape[1:])))


def _build_mlx_lora(config: _AdapterConfig, module: str, parts: dict[str, Tensor]) -> Lora:
    first, second = _pop_matrix_pair(module, parts, "lora_a", "lora_b")
    is_embedding = re.search(r"embed|wte", module.rpartition(".")[2])
    a, b = (second, first) if is_embedding else (views.transpose(first), views.transpose(second))
    settings = config.lora_parameters or _MlxParameters()
    if settings.scale is None:
        raise _make_invalid_adapter_error(a.origin, f"{ADAPTER_CONFIG} has no lora_parameters.scale")
    return Lora(a, b, settings.scale, parts.pop("m", None))


def _pop_matrix_pair(module: str, parts: dict[str, Tensor], first: str, second: str) -> tuple[Tensor, Tensor]:
    for name in (first, second):
        if name not in parts:
            raise _make_invalid_adapter_error(next(iter(parts.values())).origin, f"tensor {module}.{name} is missing")
        if len(parts[name].shape) != 2 or not parts[name].nbytes:
            raise UnsupportedError(
                f"{parts[name].origin}: tensor {module}.{name} has the shape {parts[name].shape}, but LoRA supports "
                "only matrices. Merge the adapter into its base, and import the merged directory."
            )
    return parts.pop(first), parts.pop(second)


def _match_module_pattern(patterns: dict[str, Any] | None, module: str, origin: str) -> Any:
    """Return the value of the first regex in `patterns` that matches the end of `module`, as PEFT does."""
    for pattern, value in (patterns or {}).items():
        expression = _compile_pattern(strip_wrappers(pattern))
        if expression is None:
            raise _make_invalid_adapter_error(
                origin, f"{pattern!r:.80} in {ADAPTER_CONFIG} is not a simple regular expression"
            )
        if expression.fullmatch(module):
            return value
    return None


@lru_cache(maxsize=MAX_PATTERNS)
def _compile_pattern(pattern: str) -> re.Pattern[str] | None:
    """Return None if `pattern` is invalid or could backtrack heavily: a repeated group, or many quantifiers."""
    if len(re.findall(r"[*+?{(]", pattern)) > _MAX_PATTERN_OPERATORS or re.search(r"\)[*+{]", pattern):
        return None
    try:
        return re.compile(rf"(?:.*\.)?(?:{pattern})")
    except re.error, OverflowError:
        return None


def _get_trained_token_ids(config: _AdapterConfig, module: str, rows: Tensor) -> list[int]:
    tokens = config.trainable_token_indices
    if isinstance(tokens, dict):
        tokens = next((ids for key, ids in tokens.items() if module.endswith(key)), next(iter(tokens.values()), None))
    if not tokens or len(tokens) != rows.row_count or min(tokens) < 0:
        raise _make_invalid_adapter_error(
            rows.origin, f"trainable_token_indices does not list the {rows.row_count} rows saved for {module}"
        )
    return tokens


def _make_invalid_adapter_error(origin: object, cause: str) -> ModelFileError:
    return ModelFileError(f"{origin}: the adapter is invalid: {cause}. Save it again, with its own config.")
