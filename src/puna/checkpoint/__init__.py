"""Opens a GGUF, a split GGUF or a Hugging Face directory, with optional LoRA adapters, as one `Checkpoint`."""

from puna.checkpoint.checkpoint import Checkpoint
from puna.checkpoint.loader import apply_adapters, open_checkpoint

__all__ = ["Checkpoint", "apply_adapters", "open_checkpoint"]
