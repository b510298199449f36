"""The CUDA back end: Triton kernels, launched through NVIDIA's driver API as CUDA graphs."""
