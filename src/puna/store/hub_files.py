"""Selects the files of one model in a Hugging Face Hub repository, and finds them in the local Hub cache."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from msgspec import Struct

from puna import settings
from puna.errors import ModelFileError, ModelNotFoundError, PunaError
from puna.store.layout import list_directory
from puna.store.manifest import decode_json, is_safe_file_name
from puna.store.names import DEFAULT_TAG, ModelName

if TYPE_CHECKING:
    from puna.formats.gguf import GgufHeader

# The order among types of one bit width: K-quants, then I-quants, then the legacy types.
_PREFERRED_VARIANTS = ("K_M", "K_XL", "K_L", "K", "K_S", "XS", "NL", "M", "S", "XXS", "MOE", "", "0", "1")
_DRAFT_KINDS = "mtp|eagle3|dflash|dspark"
# llama.cpp's file name prefixes for the files that accompany a model.
_AUXILIARY_NAME = re.compile(rf"mmproj|^({_DRAFT_KINDS})[-_.]", re.IGNORECASE)
# Elsewhere in a path, these words may also describe a full model that includes its draft head.
_AUXILIARY_WORD = re.compile(rf"(?<![a-z0-9])({_DRAFT_KINDS}|draft|projector)(?![a-z0-9])", re.IGNORECASE)
_AUXILIARY_ARCHITECTURES = ("clip", "eagle3", "dflash", "dspark", "gemma4-assistant")
SPLIT_SUFFIX = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
QUANT_TYPE = re.compile(r"(?:^|[-_./])((?:UD-)?(?:[IT]?Q\d\w*|B?FP?(?:16|32)|MXFP4\w*))(?=[-./])", re.IGNORECASE)
_WEIGHT_FILES = (
    "model.safetensors",
    "pytorch_model.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "adapters.safetensors",
)
CONFIG_FILES = re.compile(
    r"(config|generation_config|adapter_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab"
    r"|chat_template|modules|sentence_bert_config|config_sentence_transformers|tekken"
    r"|preprocessor_config|processor_config)\.json"
    r"|(tokenizer|spiece|sentencepiece\.bpe)\.model|(vocab|merges)\.txt|[^/]+\.tiktoken"
    r"|(chat_template|additional_chat_templates/[^/]+)\.jinja|\d+_\w+/(config\.json|model\.safetensors|pytorch_model\.bin)"
)
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.txt",
    "vocab.json",
    "tekken.json",
    "spiece.model",
    "sentencepiece.bpe.model",
)


class _ShardIndex(Struct):
    weight_map: dict[str, str]


def select_model_files(
    name: ModelName,
    repository_files: Collection[str],
    read_file: Callable[[str], bytes],
    is_auxiliary: Callable[[str], bool] = lambda path: False,
) -> list[str]:
    """Return the files of a model directory, or else the parts of the GGUF that the tag of `name` selects.

    `is_auxiliary` inspects the header of each GGUF that is not already excluded by its name.
    """
    files = sorted(filter(is_safe_file_name, repository_files))
    is_directory_model = name.variant.lower() == DEFAULT_TAG and {"config.json", "adapter_config.json"} & {*files}
    if is_directory_model and (weights := _select_weight_files(name, files, read_file)):
        return [*filter(CONFIG_FILES.fullmatch, files), *weights]
    return _select_gguf_parts(name, files, is_auxiliary)


def _select_weight_files(name: ModelName, files: list[str], read_file: Callable[[str], bytes]) -> list[str]:
    for file_name in _WEIGHT_FILES:
        if file_name in files:
            return [file_name]
        index = f"{file_name}.index.json"
        if index in files:
            shards = sorted({*decode_json(read_file(index), _ShardIndex, f"{name}: {index}").weight_map.values()})
            if missing := [shard for shard in shards if shard not in files]:
                raise ModelFileError(f"{name}: {index} lists {missing[0]}, which is missing from the repository.")
            return [index, *shards]
    return [file for file in files if re.fullmatch(r"[^/]+\.safetensors", file) and not has_auxiliary_name(file)]


def _select_gguf_parts(name: ModelName, files: list[str], is_auxiliary: Callable[[str], bool]) -> list[str]:
    ggufs = [file for file in files if file.lower().endswith(".gguf")]
    if not ggufs:
        if name.variant.lower() != DEFAULT_TAG:
            raise ModelNotFoundError(f"{name}: a tag selects a GGUF, but this repository has none. Omit the tag.")
        raise ModelNotFoundError(f"{name}: the repository has no GGUF, and no config.json with weights.")
    models: dict[str, list[str]] = defaultdict(list)
    for file in ggufs:
        if not has_auxiliary_name(file):
            models[SPLIT_SUFFIX.sub("", file)].append(file)
    for model in _rank_matches(name.variant, list(models)):
        parts = [part for part in models[model] if not SPLIT_SUFFIX.search(part)] or models[model]
        split_match = SPLIT_SUFFIX.search(parts[0])
        if split_match and len(parts) != int(split_match[1]):
            raise ModelFileError(
                f"{name}: the repository has {len(parts)} of the {int(split_match[1])} parts of {model}."
            )
        if not is_auxiliary(parts[0]):
            return parts
        del models[model]
    if not models:
        raise ModelNotFoundError(
            f"{name}: the repository has only draft heads, projectors or importance matrices, such as {ggufs[0]}. "
            "Pull the repository of the main model."
        )
    tags = ", ".join(sorted({*map(parse_quant_type, models)}))
    raise ModelNotFoundError(f"{name}: the repository has no such GGUF. Its tags are {tags}.")


def _rank_matches(tag: str, paths: list[str]) -> list[str]:
    """Return the `paths` that `tag` selects, best first. Within one type, the shortest name is the main model."""
    if tag.lower() == DEFAULT_TAG:
        return sorted(
            paths, key=lambda path: (_may_be_auxiliary(path), rank_quant_type(parse_quant_type(path)), len(path))
        )
    tag = tag.upper()
    matches = [
        path
        for path in paths
        if tag in (parse_quant_type(path), parse_quant_type(path).removeprefix("UD-"))
        or tag in (PurePosixPath(path).name.upper(), PurePosixPath(path).stem.upper())
    ]
    return sorted(matches, key=lambda path: (_may_be_auxiliary(path), parse_quant_type(path) != tag, len(path)))


def parse_quant_type(path: str) -> str:
    """Return the quantization type in `path`, or else the file's stem."""
    return str((QUANT_TYPE.findall(path) or [PurePosixPath(path).stem])[-1]).upper()


def rank_quant_type(type_name: str) -> tuple[bool, int, bool, int, bool]:
    """Return a sort key: fewest bits from 4 up, then most bits below 4. A name without a type counts as 16 bits."""
    match = re.fullmatch(r"(?:UD-)?(?:[IT]?Q|B?FP?|MXFP)(\d{1,2})_?(\w*)", type_name)
    bit_count, variant = (int(match[1]), match[2]) if match else (16, "?")
    variant_index = (*_PREFERRED_VARIANTS, variant).index(variant)
    return bit_count < 4, abs(bit_count - 4), "IQ" in type_name and bit_count < 4, variant_index, "UD-" in type_name


def has_auxiliary_name(path: str) -> bool:
    file_name = PurePosixPath(path).name
    # A name with both "imatrix" and a quantization type is a model that was quantized with an importance matrix.
    is_imatrix = "imatrix" in file_name.lower() and not QUANT_TYPE.search(file_name)
    return is_imatrix or bool(_AUXILIARY_NAME.search(file_name))


def _may_be_auxiliary(path: str) -> bool:
    return bool(_AUXILIARY_WORD.search(path))


def is_auxiliary_header(header: GgufHeader) -> bool:
    """Whether a GGUF is a draft head, a projector or an importance matrix."""
    from puna.formats.gguf import keys

    metadata = header.metadata
    if metadata.get(keys.TYPE) in ("imatrix", "mmproj", "projector"):
        return True
    if metadata.get(keys.ARCHITECTURE) in _AUXILIARY_ARCHITECTURES:
        return True
    # An MTP head has its model's architecture, and only the layers after the model's last.
    has_mtp_layer = any(".nextn." in name for name in header.tensor_infos)
    has_first_layer = any(keys.parse_layer_index(name) == 0 for name in header.tensor_infos)
    return has_mtp_layer and not has_first_layer and not metadata.get(keys.SPLIT_COUNT)


def get_hub_cache_directory(name: ModelName) -> Path:
    """Return the directory of repository `name` in the cache of transformers and `hf download`."""
    directory_name = f"models--{name.namespace}--{name.model}"
    root = settings.get_hub_cache_directory()
    matches = (entry for entry in list_directory(root) if entry.name.lower() == directory_name.lower())
    return next(matches, root / directory_name)


def find_cached_model(name: ModelName) -> Path | None:
    """Return the snapshot directory or the first GGUF part of `name` in the Hub cache, or None if it is incomplete."""
    try:
        repository = get_hub_cache_directory(name)
        snapshot = _find_snapshot(repository, name.revision)
        repository_files = [
            file.relative_to(snapshot).as_posix() for file in filter(os.path.isfile, snapshot.rglob("*"))
        ]
        files = select_model_files(
            name,
            repository_files,
            lambda file: (snapshot / file).read_bytes(),
            lambda file: _is_auxiliary_file(snapshot / file),
        )
    except OSError, ValueError, PunaError:
        return None
    if files[0].lower().endswith(".gguf"):
        return snapshot / files[0]
    # Other programs download only the files that they need, so a snapshot may lack the tokenizer.
    has_tokenizer = "tokenizer_config.json" in files and any(file in files for file in _TOKENIZER_FILES)
    is_complete = "adapter_config.json" in files or has_tokenizer
    return snapshot if is_complete else None


def _find_snapshot(repository: Path, revision: str) -> Path:
    """Return the snapshot of `revision`: a branch, a tag, or a full or abbreviated commit hash."""
    snapshots = repository / "snapshots"
    is_commit_hash = re.fullmatch("[0-9a-f]{7,40}", revision)
    matches = list(snapshots.glob(f"{revision}*")) if is_commit_hash else []
    if len(matches) == 1:
        return matches[0]
    return snapshots / (repository / "refs" / revision).read_text().strip()


def _is_auxiliary_file(path: Path) -> bool:
    from puna.formats.gguf import read_header

    try:
        with path.open("rb") as file:
            return is_auxiliary_header(read_header(file, str(path)))
    except PunaError:  # reported when the model is loaded
        return False
