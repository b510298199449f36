"""What the JIT needs to know of the host: its architecture, its object format and its runtime symbols."""

import os
import sys


def get_architecture() -> str:
    """Return LLVM's name for the architecture of this interpreter, which may run under emulation."""
    if sys.platform == "win32":
        import sysconfig

        machine = sysconfig.get_platform().removeprefix("win-")
    else:
        machine = os.uname().machine.lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


def get_jit_triple(process_triple: str) -> str:
    """Return the target triple of kernels. On Windows they keep its calling convention, but MCJIT links only ELF."""
    return f"{process_triple}-elf" if "-windows-" in process_triple else process_triple


def has_inline_stack_probes(triple: str) -> bool:
    """Return whether LLVM can inline stack probes for `triple`. For Windows, it always calls `__chkstk`."""
    return "-windows-" not in triple


def get_runtime_symbols() -> dict[str, int]:
    """Return the addresses of the functions that LLVM emits calls to, and that the C library does not export."""
    if sys.platform == "win32":
        import ctypes

        return {"__chkstk": ctypes.cast(ctypes.windll.ntdll["__chkstk"], ctypes.c_void_p).value or 0}
    return {}
