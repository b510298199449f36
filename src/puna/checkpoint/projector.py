"""Opens a model's vision tower and projector, from any source, as a `Checkpoint` in the form of an mmproj file."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from puna.checkpoint.checkpoint import Checkpoint
from puna.checkpoint.integrity.verify import get_verified_tensors
from puna.errors import ModelFileError, PunaError, UnsupportedError
from puna.formats import views
from puna.formats.gguf import Metadata, keys, read_gguf_set
from puna.formats.json_file import read_json
from puna.formats.model_directory import MODEL_CONFIG
from puna.formats.tensor import Tensor
from puna.models.hparams import ConfigReader, HParams
from puna.models.vision import build
from puna.models.vision.build import VisionModel
from puna.models.vision.config import MMPROJ_ARCHITECTURE, get_tower
from puna.models.vision.gguf_compat import extract_vision_tower, translate_legacy_mmproj
from puna.models.vision.hf_config import convert_vision_config
from puna.models.vision.hf_tensors import convert_vision_tensors, is_vision_tensor
from puna.models.vision.towers import PIXTRAL

PREPROCESSOR_CONFIG = "preprocessor_config.json"
PROCESSOR_CONFIG = "processor_config.json"


def build_vision_model(checkpoint: Checkpoint) -> VisionModel:
    """Build, and so validate, the graph of `checkpoint.projector` for the text model `checkpoint`."""
    projector = checkpoint.projector
    if projector is None:
        raise UnsupportedError(checkpoint.projector_error or f"{checkpoint.origin} has no vision tower.")
    text_hparams = HParams(checkpoint.metadata, checkpoint.origin)
    return build.build_vision_model(projector.metadata, projector.tensors, text_hparams)


def find_projector_error(checkpoint: Checkpoint) -> str:
    """Return why the vision tower of `checkpoint` cannot run, or an empty string if it can or there is none."""
    try:
        if checkpoint.projector:
            build_vision_model(checkpoint)
    except PunaError as error:
        return str(error)
    return checkpoint.projector_error


def open_mmproj(path: Path) -> Checkpoint:
    """Open an mmproj file, or the tower inside one of Ollama's model files. No tensor data is read."""
    gguf = read_gguf_set([path])
    origin = gguf.parts[0].origin
    files = tuple(part.path for part in gguf.parts)
    tensors = get_verified_tensors(gguf)
    if not any(name.startswith("v.") for name in tensors):
        raise ModelFileError(f"{origin}: this file has no vision tower. Specify the model's mmproj file.")
    if gguf.metadata.get(keys.ARCHITECTURE) != MMPROJ_ARCHITECTURE:
        metadata, tensors = extract_vision_tower(HParams(gguf.metadata, origin), tensors)
        return Checkpoint(origin, files, Metadata(metadata), tensors, part_count=len(files))
    tensors = translate_legacy_mmproj(gguf.metadata, tensors)
    return Checkpoint(origin, files, Metadata(gguf.metadata), tensors, part_count=len(files))


def attach_mmproj(checkpoint: Checkpoint, path: Path) -> Checkpoint:
    return _attach_projector(checkpoint, lambda: open_mmproj(path))


def attach_embedded_projector(checkpoint: Checkpoint) -> Checkpoint:
    """Attach the tower that the `v.*` and `mm.*` tensors of a GGUF `checkpoint` hold."""

    def open_projector() -> Checkpoint:
        hparams = HParams(checkpoint.metadata, checkpoint.origin)
        return _make_projector(checkpoint, *extract_vision_tower(hparams, checkpoint.tensors))

    is_model = checkpoint.architecture != MMPROJ_ARCHITECTURE
    return _attach_projector(checkpoint, open_projector) if is_model else checkpoint


def attach_hf_projector(
    checkpoint: Checkpoint, config: Mapping[str, Any], hf_tensors: Mapping[str, Tensor], directory: Path
) -> Checkpoint:
    """Attach the tower among the tensors of a Hugging Face `directory`, if it has one."""

    def open_projector() -> Checkpoint:
        origin = str(directory / MODEL_CONFIG)
        embedding_size = HParams(checkpoint.metadata, origin).hidden_size
        metadata = convert_vision_config(
            ConfigReader(config, origin), _read_processor_config(directory), embedding_size
        )
        return _make_projector(checkpoint, metadata, convert_vision_tensors(metadata, hf_tensors, origin))

    return _attach_projector(checkpoint, open_projector) if any(map(is_vision_tensor, hf_tensors)) else checkpoint


def _attach_projector(checkpoint: Checkpoint, open_projector: Callable[[], Checkpoint]) -> Checkpoint:
    """A tower that cannot be opened does not prevent text generation. Its error is raised by the first image."""
    try:
        return replace(checkpoint, projector=open_projector(), projector_error="")
    except PunaError as error:
        return replace(checkpoint, projector=None, projector_error=str(error))


def _make_projector(text_model: Checkpoint, metadata: dict[str, Any], tensors: dict[str, Tensor]) -> Checkpoint:
    if get_tower(metadata, text_model.origin) is PIXTRAL:
        tensors[build.ROW_BREAK_EMBEDDING] = _get_token_embedding(text_model, "[IMG_BREAK]")
    return Checkpoint(
        text_model.origin, text_model.files, Metadata(metadata), tensors, part_count=text_model.part_count
    )


def _get_token_embedding(text_model: Checkpoint, token_text: str) -> Tensor:
    def read_row(first_row: int, row_count: int) -> views.Floats:
        token = text_model.tokenizer.find_token_id(token_text)
        if token is None:
            raise ModelFileError(f"{text_model.origin}: the vocabulary lacks {token_text}. Fetch the model again.")
        return text_model.tensors[keys.TOKEN_EMBD_WEIGHT].read_floats(token, 1)

    hidden_size = HParams(text_model.metadata, text_model.origin).hidden_size
    return views.ComputedTensor((hidden_size,), text_model.origin, read_row)


def _read_processor_config(directory: Path) -> ConfigReader:
    """Return the image processor's settings. As in transformers, a section of the processor's config comes first."""
    path = directory / PROCESSOR_CONFIG
    if path.exists() and "image_processor" in (config := ConfigReader(read_json(path), str(path))):
        return config.get_section("image_processor")
    path = directory / PREPROCESSOR_CONFIG
    return ConfigReader(read_json(path) if path.exists() else {}, str(path))
