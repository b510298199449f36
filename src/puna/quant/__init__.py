"""The ggml quantization formats, each described once, and kernels that quantize and dequantize them."""
