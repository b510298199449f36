"""CPU kernels, written as Python that emits LLVM IR (see `puna.jit`).

A `task_kernel` processes the work items from `first` to `end` of one phase, reads its run-time arguments from the
record at `arguments`, and owns the per-thread memory at `scratch`. Keyword-only parameters are compile-time constants.
Activation buffers are f32, with one row per token and `get_row_stride(width)` floats between rows.
"""
