"""Reads the sentence-transformers modules that follow a model: Pooling, Dense and Normalize, or LogitScore."""

from dataclasses import dataclass, field
from pathlib import Path

from puna.errors import ModelFileError, UnsupportedError
from puna.formats.gguf import keys
from puna.formats.json_file import read_json
from puna.formats.model_directory import MODEL_CONFIG, find_weights, is_contained_path
from puna.formats.tensor import Tensor
from puna.formats.weights import read_weights
from puna.models.hf.rope import GgufKeys
from puna.models.hparams import ConfigReader
from puna.models.layers.activation import parse_activation
from puna.models.layers.output_heads import FIRST_DENSE_INDEX, POOLING_STEPS_KEY
from puna.models.message_format import MessageFormat
from puna.models.sentence_prompts import INCLUDE_PROMPT_KEY, SentencePrompts
from puna.models.task import PoolingType

_SBERT_CONFIG = "sentence_bert_config.json"
_PROCESSOR_CONFIGS = ("processor_config.json", "preprocessor_config.json")
_POOLING_TYPES = {
    "mean": PoolingType.MEAN,
    "mean_tokens": PoolingType.MEAN,
    "cls": PoolingType.FIRST,
    "cls_token": PoolingType.FIRST,
    "lasttoken": PoolingType.LAST,
}


@dataclass(frozen=True)
class SentenceModules:
    entries: GgufKeys = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    score_token_ids: tuple[int, ...] = ()  # LogitScore's true token, and its false token if it has one


def read_sentence_modules(directory: Path) -> SentenceModules:
    """Read the modules in modules.json. The result is empty if there is no such file."""
    modules_path = directory / "modules.json"
    if not modules_path.is_file():
        return SentenceModules()
    entries = _read_prompt_keys(directory)
    tensors: dict[str, Tensor] = {}
    steps: list[str] = []
    score_token_ids: tuple[int, ...] = ()
    for index, entry in enumerate(read_json(modules_path, list)):
        module = ConfigReader(entry if isinstance(entry, dict) else {}, str(modules_path))
        module_type = module.get_string("type")
        path = Path(module.get_string("path", ""))
        if not is_contained_path(str(path)):
            raise module.make_invalid_value_error("path", "inside the model's directory")
        name = module_type.rpartition(".")[2] if module_type.startswith("sentence_transformers.") else None
        if name == "Transformer" and index == 0:
            entries |= _read_message_format_keys(directory / path) | _read_input_length_keys(directory / path)
        elif name == "LogitScore" and index == 1:
            score_token_ids = _read_score_token_ids(_read_config(directory / path / MODEL_CONFIG))
        elif name == "Pooling" and index == 1:
            config = _read_config(directory / path / MODEL_CONFIG)
            entries[keys.POOLING_TYPE] = int(_read_pooling_type(config))
            if not config.get("include_prompt", True) and entries[keys.POOLING_TYPE] != PoolingType.LAST:
                entries[INCLUDE_PROMPT_KEY] = False
        elif name == "Dense" and keys.POOLING_TYPE in entries:
            tensors |= _read_dense_tensors(directory / path, f"dense_{FIRST_DENSE_INDEX + steps.count('dense')}")
            steps += ["dense", *_read_dense_activation(_read_config(directory / path / MODEL_CONFIG))]
        elif name == "Normalize" and keys.POOLING_TYPE in entries:
            steps.append("normalize")
        else:
            raise UnsupportedError(
                f"{modules_path}: the module {module_type} is not supported at index {index}. Choose a model made of a "
                "Transformer and either a LogitScore, or a Pooling and any Dense and Normalize modules."
            )
    if steps:
        entries |= {POOLING_STEPS_KEY: steps, "normalize_embeddings": steps[-1] == "normalize"}
    return SentenceModules(entries, tensors, score_token_ids)


def _read_config(path: Path) -> ConfigReader:
    return ConfigReader(read_json(path), str(path))


def _read_score_token_ids(config: ConfigReader) -> tuple[int, ...]:
    names = ("true_token_id", "false_token_id") if "false_token_id" in config else ("true_token_id",)
    return tuple(config.get_int(name, minimum=0) for name in names)


def _read_message_format_keys(directory: Path) -> GgufKeys:
    if not (directory / _SBERT_CONFIG).is_file():
        return {}
    has_processor = any((directory / name).is_file() for name in _PROCESSOR_CONFIGS)
    message_format = MessageFormat.from_config(_read_config(directory / _SBERT_CONFIG), has_processor)
    return message_format.to_gguf_keys() if message_format else {}


def _read_prompt_keys(directory: Path) -> GgufKeys:
    path = directory / "config_sentence_transformers.json"
    config = _read_config(path) if path.is_file() else ConfigReader({}, str(path))
    return SentencePrompts.from_config(config).to_gguf_keys()


def _read_input_length_keys(directory: Path) -> GgufKeys:
    """Older sentence-transformers versions save the limit as `max_seq_length`, and newer ones in the tokenizer."""
    for name, key in ((_SBERT_CONFIG, "max_seq_length"), ("tokenizer_config.json", "model_max_length")):
        if not (directory / name).is_file():
            continue
        config = _read_config(directory / name)
        if config.get_float(key, 1e30) < 1e9:  # transformers writes 1e30 for no limit
            return {keys.MAX_INPUT_LENGTH: config.get_int(key)}
    return {}


def _read_pooling_type(config: ConfigReader) -> PoolingType:
    flag_names = [key.removeprefix("pooling_mode_") for key in config.values if key.startswith("pooling_mode_")]
    modes = config.get("pooling_mode") or [mode for mode in flag_names if config.get(f"pooling_mode_{mode}")]
    mode = " and ".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if mode not in _POOLING_TYPES:
        raise UnsupportedError(
            f"{config.origin}: pooling by {mode or 'nothing'} is not supported. Choose a model that pools by the mean, "
            "the CLS token or the last token."
        )
    return _POOLING_TYPES[mode]


def _read_dense_tensors(directory: Path, stem: str) -> dict[str, Tensor]:
    files = find_weights(directory) if directory.is_dir() else None
    if not files:
        raise ModelFileError(f"{directory}: the weights of this Dense module are missing. Fetch the model again.")
    return {f"{stem}.{name.removeprefix('linear.')}": tensor for name, tensor in read_weights(files).items()}


def _read_dense_activation(config: ConfigReader) -> list[str]:
    if config.get("use_residual"):
        raise UnsupportedError(f"{config.origin}: a Dense module with use_residual is not supported. Choose another.")
    name = config.get_string("activation_function", "Tanh").rpartition(".")[2].lower()
    if name == "identity":
        return []
    parse_activation(name, config.origin)
    return [name]
