"""Opens a Hugging Face model directory (safetensors or PyTorch) as a `Checkpoint`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from puna.checkpoint.checkpoint import EOS_IDS_KEY, Checkpoint
from puna.checkpoint.projector import attach_hf_projector
from puna.errors import ModelFileError
from puna.formats.gguf import Metadata, keys
from puna.formats.hub_quantized import dequantize_hub_tensors
from puna.formats.json_file import read_json, read_small_file
from puna.formats.model_directory import MODEL_CONFIG, WeightFiles, find_weights
from puna.formats.weights import read_weights
from puna.models.hf.draft_heads import convert_with_draft_head
from puna.models.sampling_defaults import GENERATION_CONFIG
from puna.models.vision.hf_tensors import select_text_tensors
from puna.tokenizer import Tokenizer
from puna.tokenizer.vocabulary import TokenType


def open_hf_directory(paths: Sequence[Path]) -> Checkpoint:
    """Open a model without verifying its weights. `paths` is its directory, or weight files in that directory."""
    directory = paths[0] if paths[0].is_dir() else paths[0].parent
    if not (directory / MODEL_CONFIG).exists():
        raise ModelFileError(
            f"{directory}: no {MODEL_CONFIG} in this directory, so the weights cannot be loaded. "
            "Copy it from the base model."
        )
    config = read_json(directory / MODEL_CONFIG)
    file_sets = [files for path in paths if (files := find_weights(path))]
    weight_paths = list(dict.fromkeys(path for files in file_sets for path in files.paths))
    weights = WeightFiles(weight_paths, file_sets[0].weight_map)
    hf_tensors = dequantize_hub_tensors(config, read_weights(weights), directory)
    metadata, tensors = convert_with_draft_head(config, select_text_tensors(hf_tensors), directory)
    if keys.TOKEN_EMBD_WEIGHT not in tensors:
        raise ModelFileError(
            f"{directory}: the token embedding ({keys.TOKEN_EMBD_WEIGHT}) is missing. Fetch or save the model again."
        )
    templates = read_template_metadata(directory)
    tokenizer = Tokenizer.from_directory(directory)
    tokenizer = tokenizer.resize_to_embeddings(
        tensors[keys.TOKEN_EMBD_WEIGHT].row_count, templates.get(keys.CHAT_TEMPLATE, "")
    )
    vocabulary = tokenizer.to_gguf() | build_eos_metadata(read_declared_eos_ids(directory), tokenizer)
    checkpoint = Checkpoint(str(directory), tuple(weights.paths), Metadata(metadata) | vocabulary | templates, tensors)
    return attach_hf_projector(checkpoint, config, hf_tensors, directory)


def read_template_metadata(directory: Path) -> dict[str, Any]:
    """Return the chat templates under their GGUF keys. As in transformers, .jinja files override the configs."""
    files = {path.stem: path for path in sorted(directory.glob("additional_chat_templates/[!.]*.jinja"))}
    if (default := directory / "chat_template.jinja").exists():
        files["default"] = default
    templates = {name: _read_text(path) for name, path in files.items()}
    for path in (directory / "tokenizer_config.json", directory / "chat_template.json"):
        if "default" not in templates and path.exists():
            templates = _parse_named_templates(read_json(path).get("chat_template"), path) | templates
    metadata: dict[str, Any] = {keys.CHAT_TEMPLATE: templates.pop("default")} if "default" in templates else {}
    if templates:
        metadata |= {f"{keys.CHAT_TEMPLATE}.{name}": source for name, source in templates.items()}
        metadata[f"{keys.CHAT_TEMPLATE}s"] = list(templates)
    return metadata


def read_declared_eos_ids(directory: Path) -> list[int]:
    """Return every `eos_token_id` in the configs. They often disagree, and generation stops at any of them."""
    paths = (directory / GENERATION_CONFIG, directory / MODEL_CONFIG)
    configs = [read_json(path) for path in paths if path.exists()]
    configs += [config["text_config"] for config in configs if isinstance(config.get("text_config"), dict)]
    values = [config.get("eos_token_id") for config in configs]
    token_ids = [token_id for value in values for token_id in (value if isinstance(value, list) else [value])]
    return [token_id for token_id in token_ids if type(token_id) is int]


def build_eos_metadata(declared_ids: Sequence[int], tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the EOS id list as a GGUF entry, or nothing if it has only the tokenizer's EOS id.

    Ids of normal tokens are dropped: they are library defaults left in a config, and would truncate replies.
    """
    types = tokenizer.vocabulary.types
    token_ids = {
        token_id for token_id in declared_ids if 0 <= token_id < len(tokenizer) and types[token_id] != TokenType.NORMAL
    }
    token_ids |= {tokenizer.eos_id} if tokenizer.eos_id is not None else set()
    return {EOS_IDS_KEY: sorted(token_ids)} if token_ids - {tokenizer.eos_id} else {}


def _parse_named_templates(value: Any, path: Path) -> dict[str, str]:
    match value:
        case None | "":
            return {}
        case str():
            value = {"default": value}
        case list() if all(isinstance(item, dict) and isinstance(item.get("name"), str) for item in value):
            value = {item["name"]: item.get("template") for item in value}
    if not isinstance(value, dict) or not all(isinstance(source, str) for source in value.values()):
        raise ModelFileError(f"{path}: chat_template must be a string or a list of named templates. Correct it.")
    return value


def _read_text(path: Path) -> str:
    try:
        return read_small_file(path).decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise ModelFileError(f"{path}: the file is not UTF-8 text. Save it as UTF-8.") from None
