"""The instruction set architectures (ISAs) that kernels target, and their detection and selection."""

import functools
from dataclasses import dataclass, replace

from puna import settings, system
from puna.errors import PunaError
from puna.system import native_code

HOST_ARCHITECTURE = native_code.get_architecture()


@dataclass(frozen=True)
class Isa:
    name: str
    architecture: str  # empty for the portable ISA
    features: tuple[str, ...]  # LLVM target features
    lanes: int  # 32-bit lanes in a vector register
    register_count: int
    emulated: bool = False  # keep this ISA's layout and tiling, but emit each primitive as generic IR for the host
    tune: str = ""  # the CPU model that LLVM schedules for

    def targets_feature(self, feature: str) -> bool:
        """Return whether layouts and tiling assume `feature`. Emulation does not change this."""
        return feature in self.features

    def can_emit(self, feature: str) -> bool:
        """Return whether generated code may contain instructions of `feature`. Under emulation, the host decides."""
        target = get_best_isa() if self.emulated else self
        return feature in target.features or (target.architecture == "aarch64" and feature in ("fma", "f16c"))

    def as_emulated(self) -> Isa:
        return replace(self, emulated=True)


_AVX2 = ("ssse3", "sse4.2", "avx", "avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

# In order of preference.
ISAS = {
    isa.name: isa
    for isa in (
        Isa("avx512-bf16", "x86_64", (*_AVX512, "avx512vnni", "avx512bf16"), 16, 32),
        Isa("avx512-vnni", "x86_64", (*_AVX512, "avx512vnni"), 16, 32),
        Isa("avx512", "x86_64", _AVX512, 16, 32),
        Isa("avx-vnni", "x86_64", (*_AVX2, "avxvnni"), 8, 16),
        Isa("avx2", "x86_64", _AVX2, 8, 16),
        Isa("ssse3", "x86_64", ("ssse3",), 4, 16),
        Isa("neon-i8mm", "aarch64", ("neon", "dotprod", "i8mm"), 4, 32),
        Isa("neon-dotprod", "aarch64", ("neon", "dotprod"), 4, 32),
        Isa("neon", "aarch64", ("neon",), 4, 32),
        Isa("portable", "", (), 4, 16),
    )
}


@functools.cache
def get_supported_isas() -> tuple[Isa, ...]:
    """Return the ISAs that the host CPU can run, fastest first."""
    import llvmlite.binding as llvm

    if HOST_ARCHITECTURE == "x86_64":
        features = {name for name, present in llvm.get_host_cpu_features().items() if present}
    else:
        # LLVM detects too few Arm features.
        features = system.detect_arm_features() if HOST_ARCHITECTURE == "aarch64" else set()
    return tuple(
        replace(isa, tune=llvm.get_host_cpu_name())
        for isa in ISAS.values()
        if isa.architecture in ("", HOST_ARCHITECTURE) and features.issuperset(isa.features)
    )


def get_best_isa() -> Isa:
    return get_supported_isas()[0]


def get_selected_isa() -> Isa:
    """Return the ISA that `PUNA_ISA` names, or by default the fastest supported one."""
    name = settings.get_isa_name()
    if name is None:
        return get_best_isa()
    for isa in get_supported_isas():
        if isa.name == name.lower().replace("_", "-"):
            return isa
    names = ", ".join(isa.name for isa in get_supported_isas())
    raise PunaError(f"PUNA_ISA is {name!r}, which this processor cannot run. Unset it, or choose from: {names}.")
