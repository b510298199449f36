"""Conversion of Hugging Face checkpoints and configs to GGUF metadata and tensors."""
