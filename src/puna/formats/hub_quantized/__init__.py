"""Lazy decoding of the quantized weights of a Hugging Face directory."""

from puna.formats.hub_quantized.loader import dequantize_hub_tensors

__all__ = ["dequantize_hub_tensors"]
