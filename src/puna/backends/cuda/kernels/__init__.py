"""Triton kernels. Each reads its row count from device memory, so one CUDA graph serves many batch sizes."""
