"""Compiles every kernel to a Mach-O object for Apple silicon.

What is specific to the target is the calling convention, the relocations, the stack probes and the calls that LLVM
inserts, so one specialization of each kernel suffices. scripts/test-arm checks the results of the Arm code.
"""

import annotationlib
import importlib
import inspect
import re
import struct
from pathlib import Path

import llvmlite.binding as llvm
import pytest

import puna
from puna.backends.common.op_configs import DeltaNetConfig, NormConfig
from puna.backends.cpu.kernels.activation_format import choose_activation_format
from puna.backends.cpu.kernels.indexer import IndexerConfig
from puna.backends.cpu.kernels.kv_store import AttentionConfig
from puna.backends.cpu.kernels.matmul import matmul_panel
from puna.backends.cpu.kernels.row_attention import RowAttentionConfig
from puna.backends.cpu.kernels.state_space import ConvConfig, ScanConfig
from puna.graph.ops import Activation, Pool, Routing
from puna.jit import compiler
from puna.jit.isa import ISAS
from puna.quant.int16 import Int16Format
from puna.quant.registry import FORMATS
from puna.quant.types import GgmlType

M1 = ISAS["neon-dotprod"]
M2 = ISAS["neon-i8mm"]
NORM = NormConfig(1e-5, True, True, True)
# A constant's value is looked up by its name, and then by its annotation.
VALUES_BY_NAME = {
    "top_k": 2,
    "stream_count": 2,
    "group_count": 2,
    "matrix_count": 2,
    "ngram_size": 2,
    "head_count": 2,
    "interleaved": 1,
    "index_field": "token",
    "activation_format": choose_activation_format(FORMATS[GgmlType.Q4_K], M1, True),
    "source": GgmlType.BF16,
    "source_type": GgmlType.BF16,
    "byte_limits": (60,) * 18,
}
VALUES_BY_ANNOTATION = {
    "int": 32,
    "bool": True,
    "float": 7.0,
    "Activation": Activation.SILU,
    "AttentionConfig": AttentionConfig(2, 1, 32, 0.2, 32, True, (NORM,) * 3, True, 64, 30.0, False, True, False),
    "ConvConfig": ConvConfig(32, 16, 4, 1, True, Activation.SILU),
    "DeltaNetConfig": DeltaNetConfig(1, 2, 16, 16, 4, 64),
    "GgmlType": GgmlType.F16,
    "IndexerConfig": IndexerConfig(2, 32, 4, 2, 16, True, NORM),
    "Int16Format": Int16Format(64),
    "NormConfig": NORM,
    "Pool.Method": Pool.Method.MEAN,
    "QuantFormat": FORMATS[GgmlType.Q4_K],
    "Routing": Routing(),
    "RowAttentionConfig": RowAttentionConfig(2, 1, (32, 16), True, 0.2, 16, True),
    "ScanConfig": ScanConfig(2, 16, 1, 16),
    "T": GgmlType.F16,
}
VALUES_BY_KERNEL = {
    "_quantize_blocks": {"type": GgmlType.Q4_0},
    "_quantize_block_column": {"type": GgmlType.Q4_0},
}
# What libSystem exports, of the functions that LLVM may insert calls to.
SYSTEM_SYMBOLS = {"_memcpy", "_memmove", "_memset", "_bzero", "_memset_pattern16"}
MACH_O_ARM64 = struct.pack("<II", 0xFEEDFACF, 0x0100000C)
LC_SYMTAB = 2


def list_kernels():
    root = Path(puna.__file__).parent
    paths = [path for path in root.rglob("*.py") if re.search(r"^@(task_)?kernel\b", path.read_text("utf-8"), re.M)]
    names = [".".join(("puna", *path.relative_to(root).with_suffix("").parts)) for path in paths]
    modules = [importlib.import_module(name.removesuffix(".__init__")) for name in sorted(names)]
    values = (value for module in modules for value in vars(module).values())
    return list(dict.fromkeys(value for value in values if isinstance(value, compiler.Kernel)))


def choose_constants(kernel):
    signature = inspect.signature(kernel.body, annotation_format=annotationlib.Format.STRING)
    overrides = VALUES_BY_NAME | VALUES_BY_KERNEL.get(kernel.body.__name__, {})
    return {
        name: overrides[name] if name in overrides else VALUES_BY_ANNOTATION[item.annotation.removesuffix(" | None")]
        for name, item in signature.parameters.items()
        if item.kind is item.KEYWORD_ONLY
    }


def read_symbols(code):
    """Return the names of a Mach-O object's external symbols: the defined ones, and the undefined ones."""
    offset = 32
    while (header := struct.unpack_from("<II", code, offset))[0] != LC_SYMTAB:
        offset += header[1]
    table_offset, symbol_count, strings_offset = struct.unpack_from("<III", code, offset + 8)
    names_by_type = {0x0F: set(), 0x01: set()}
    for name_offset, symbol_type, *_ in struct.iter_unpack("<IBBHQ", code[table_offset:][: 16 * symbol_count]):
        name = code[strings_offset + name_offset :].partition(b"\0")[0].decode()
        names_by_type.get(symbol_type, set()).add(name)
    return tuple(names_by_type.values())


@pytest.fixture(autouse=True)
def apple_target(monkeypatch):
    """Create target machines as on a Mac."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    monkeypatch.setattr(compiler, "HOST_ARCHITECTURE", "aarch64")
    monkeypatch.setattr(compiler, "_get_host_triple", lambda: "arm64-apple-darwin24.0.0")
    monkeypatch.setattr(compiler, "_get_target_machine", compiler._create_target_machine)
    # llvmlite has an assembler only for the host's architecture, so the spin loop's hint instruction is removed.
    parse = llvm.parse_assembly
    monkeypatch.setattr(llvm, "parse_assembly", lambda text: parse(re.sub(r'(asm sideeffect) "\w+"', r'\1 ""', text)))


def assert_links_on_macos(kernel, isa, constants):
    code = kernel.emit_object(isa, **constants)

    defined, undefined = read_symbols(code)
    assert code.startswith(MACH_O_ARM64)
    assert defined == {"_kernel"}
    assert undefined <= SYSTEM_SYMBOLS


@pytest.mark.parametrize("kernel", list_kernels(), ids=lambda kernel: kernel.body.__name__)
def test_kernel_compiles(kernel):
    assert_links_on_macos(kernel, M1, choose_constants(kernel))


@pytest.mark.parametrize(
    ("isa", "type"),
    [(M1, GgmlType.F16), (M1, GgmlType.BF16), (M1, GgmlType.IQ4_NL), (M2, GgmlType.Q8_0)],
    ids=lambda value: value.name,
)
def test_matmul_compiles_for_floats_lookup_tables_and_i8mm(isa, type):
    assert_links_on_macos(matmul_panel, isa, {"format": FORMATS[type], "is_multi_token": True})
