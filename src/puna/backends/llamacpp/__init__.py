"""The llama.cpp back end, for the GPUs and architectures that puna does not implement."""
