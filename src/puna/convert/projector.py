"""Separates a model's vision tower from its text model, as the mmproj file that llama.cpp and Ollama load."""

from dataclasses import replace

from puna.checkpoint import Checkpoint
from puna.checkpoint.integrity.verify import enable_verification
from puna.checkpoint.projector import find_projector_error
from puna.convert.gguf_contents import GgufContents
from puna.models.vision.gguf_compat import VISION_PREFIXES


def build_projector_contents(checkpoint: Checkpoint) -> GgufContents | None:
    """Return the mmproj file of `checkpoint`, or None if it has no usable tower. The tensors keep their types."""
    if checkpoint.projector is None or find_projector_error(checkpoint):
        return None
    projector = enable_verification(checkpoint.projector)
    return GgufContents(projector.metadata, projector.tensors)


def list_projector_notes(checkpoint: Checkpoint) -> list[str]:
    error = find_projector_error(checkpoint)
    return [f"this model will refuse images. {error}"] if error else []


def remove_embedded_tower(checkpoint: Checkpoint) -> Checkpoint:
    """Return `checkpoint` without the tower that Ollama's files embed, if `build_projector_contents` keeps it."""
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if not _is_tower_tensor(name)}
    if len(tensors) == len(checkpoint.tensors) or find_projector_error(checkpoint):
        return checkpoint
    return replace(checkpoint, tensors=tensors)


def _is_tower_tensor(name: str) -> bool:
    return name.startswith(VISION_PREFIXES) and not name.startswith("mm.a.")
