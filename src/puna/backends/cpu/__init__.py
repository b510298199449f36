"""The CPU back end. It lowers a model graph to phases of JIT-compiled vector kernels, which a thread pool runs."""
