"""Readers and writers of file formats: GGUF, safetensors, PyTorch, adapters, Modelfiles and JSON."""
