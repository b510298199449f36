"""Compiles Triton kernels for a GPU architecture. It needs no GPU, torch or C compiler."""

import dataclasses
import functools
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from puna import settings
from puna.backends.cuda.device import Argument, KernelLaunch, Pointer, flatten_argument
from puna.errors import UnsupportedError

_MAX_STAGES = 3

triton.knobs.cache.dir = str(settings.get_cache_directory() / "triton")


class KernelVariant(NamedTuple):
    """The parts of a launch that its machine code depends on."""

    kernel: Any
    types: tuple[Any, ...]
    aligned: tuple[tuple[int, ...], ...]  # argument paths of the 16-byte-aligned pointers
    constants: tuple[tuple[str, Any], ...]
    warps: int

    @classmethod
    def from_launch(cls, launch: KernelLaunch) -> KernelVariant:
        aligned = (
            path
            for path, value in flatten_argument(launch.arguments)
            if isinstance(value, Pointer) and not value.address % 16
        )
        return cls(
            launch.kernel,
            _get_signature_type(launch.arguments),
            tuple(aligned),
            tuple(launch.constants.items()),
            launch.warps,
        )


def _get_signature_type(value: Argument) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_get_signature_type, value))
    return f"*{value.dtype}" if isinstance(value, Pointer) else "fp32" if isinstance(value, float) else "i32"


@functools.cache
def compile_variant(variant: KernelVariant, architecture: int, max_shared_bytes: int) -> Any:
    """Compile with the most pipeline stages that fit `max_shared_bytes`. Triton caches the result on disk."""
    constants = {name: _mark_constexpr(value) for name, value in variant.constants}
    signature = dict(zip(variant.kernel.arg_names, (*variant.types, *["constexpr"] * len(constants)), strict=True))
    hints = {path: [["tt.divisibility", 16]] for path in variant.aligned}
    source = ASTSource(variant.kernel, signature, constants, hints)
    target = GPUTarget("cuda", architecture, 32)
    for stages in range(_MAX_STAGES, 0, -1):
        compiled = triton.compile(source, target, {"num_warps": variant.warps, "num_stages": stages})
        metadata = compiled.metadata
        # `Gpu` launches with exactly these warps, and passes no scratch memory.
        assert metadata.num_warps == variant.warps
        assert not metadata.global_scratch_size and not metadata.profile_scratch_size
        if metadata.shared <= max_shared_bytes:
            return compiled
    raise UnsupportedError(
        f"Kernel {metadata.name} needs {metadata.shared} bytes of shared memory, and the GPU has {max_shared_bytes}. "
        "Set `num_gpu` to 0 for this model."
    )


def _mark_constexpr(value: Any) -> Any:
    """Wrap each field of a dataclass in `constexpr`; otherwise Triton does not treat the fields as constants."""
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return value
    fields = {name: triton.language.constexpr(_mark_constexpr(field)) for name, field in vars(value).items()}
    return dataclasses.replace(value, **fields)
