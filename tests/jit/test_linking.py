"""A kernel's code and constant tables must be mapped within 2 GB of each other, whatever else is mapped."""

import subprocess
import sys

PROGRAM = """
import mmap
from puna.jit import I32, Pointer, kernel

@kernel(I32, returns=I32)
def lookup(isa, index, *, size):
    return Pointer.from_table(I32, range(size))[index]

lookup.compile(size=5)
pages = [mmap.mmap(-1, 4096) for _ in range(900)]
for size in range(20_000, 20_004):
    # Fill the nearby address space as a model does, then free a gap that fits the code but not the table.
    pages += [mmap.mmap(-1, 1 << bits, prot=0) for bits in (32, *[20] * 100, *[16] * 300, *[12] * 300)]
    pages[size % 4 * 9].close()
    assert lookup.compile(size=size)(size - 1) == size - 1
"""


def test_kernels_link_in_fragmented_address_space(tmp_path):
    script = tmp_path / "program.py"
    script.write_text(PROGRAM)

    result = subprocess.run([sys.executable, script], capture_output=True, text=True)

    assert result.returncode == 0, result.stderr
