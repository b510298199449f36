"""Estimate the matmul inner loop's throughput on Arm with llvm-mca: python -m benchmarks.arm_loops [LLVM_MCA]"""

import re
import subprocess
import sys

from puna.backends.common.panels import get_panel_rows
from puna.backends.cpu.kernels.matmul import matmul_panel
from puna.jit.isa import ISAS
from puna.quant.registry import FORMATS
from puna.quant.types import GgmlType

CORES = {
    "neon": ["cortex-a72"],
    "neon-dotprod": ["apple-m1", "neoverse-n1", "neoverse-v2"],
    "neon-i8mm": ["neoverse-v2"],
}
MULTIPLY = re.compile(r"sdot|smmla|smull")

for name, cores in CORES.items():
    isa = ISAS[name]
    assembly = matmul_panel.emit_assembly(isa, format=FORMATS[GgmlType.Q4_K], is_multi_token=True)
    loops = (match[1] for match in re.finditer(r"(?s)(?=((\.LBB\w+):.*\s\2\n))", assembly))
    loop = min(filter(MULTIPLY.search, loops), key=len)
    mac_count = get_panel_rows(isa) * 32 * (2 if isa.targets_feature("i8mm") else 1)
    for core in cores:
        command = [sys.argv[1] if sys.argv[1:] else "llvm-mca", "-mtriple=aarch64", f"-mcpu={core}"]
        report = subprocess.run(command, input=loop, capture_output=True, text=True, check=True).stdout
        instructions, cycles = (
            int(re.search(rf"{key}: +(\d+)", report)[1]) / 100 for key in ("Instructions", "Total Cycles")
        )
        spills = len(re.findall(r"Spill|Reload", loop))
        rate = mac_count / cycles
        print(f"{name:13} {core:12} {instructions:3.0f} instructions, {spills} spills, {rate:.1f} MACs per cycle")
