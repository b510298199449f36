"""Back ends, which execute a model graph: the CPU, CUDA, llama.cpp, and pipelines of CPU and CUDA stages."""
