"""Compiles kernels with LLVM, caches the object files on disk, and links them into this process."""

import ctypes
import functools
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from puna import settings
from puna.errors import PunaError
from puna.files import atomic_write, hash_sources
from puna.jit.function import build_function
from puna.jit.isa import HOST_ARCHITECTURE, Isa, get_best_isa, get_selected_isa
from puna.jit.types import F32, F64, I32, I64, PointerType, Type
from puna.jit.values import Pointer, Value
from puna.system import native_code

_C_TYPES: dict[Type, Any] = {I32: ctypes.c_int32, I64: ctypes.c_int64, F32: ctypes.c_float, F64: ctypes.c_double}
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# Any kernel may inline code or constants from these, so they are part of every fingerprint.
_SHARED_SOURCES = ("jit", "quant", "graph", "kv_cache", "sampling", "backends/common", "backends/interface.py")
_FUNCTION_ATTRIBUTES = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'
_CHECKSUM_BYTES = 16
_compile_lock = threading.RLock()
_symbol_addresses: dict[str, int] = {}


class CompiledKernel:
    """A callable native function. Pointer arguments are NumPy arrays or addresses. A call releases the GIL."""

    def __init__(self, address: int, parameters: tuple[Type | PointerType, ...], returns: Type | None) -> None:
        types = [_C_TYPES[parameter] if isinstance(parameter, Type) else ctypes.c_void_p for parameter in parameters]
        self.address = address
        self.native = ctypes.CFUNCTYPE(_C_TYPES[returns] if returns else None, *types)(address)

    def __call__(self, *arguments: Any) -> Any:
        return self.native(
            *[argument.ctypes.data if hasattr(argument, "ctypes") else argument for argument in arguments]
        )


class Kernel:
    """The definition of a kernel: `body(isa, *parameters, **constants)` emits its LLVM IR.

    `parameters` are passed at run time, and `constants` are fixed at compile time. The `repr` of each constant is
    part of the cache key, so it must identify everything that affects the generated code.
    """

    def __init__(
        self, body: Callable[..., Value | None], parameters: tuple[Type | PointerType, ...], returns: Type | None
    ) -> None:
        self.body = body
        self.parameters = parameters
        self.returns = returns
        self._compiled: dict[object, CompiledKernel] = {}

    def compile(self, isa: Isa | None = None, **constants: object) -> CompiledKernel:
        """Return the kernel specialized for `constants` and `isa` (by default, the selected ISA). Thread-safe."""
        isa = isa or get_selected_isa()
        key = (isa, *constants.items())
        if key not in self._compiled:
            with _compile_lock:
                self._compiled[key] = CompiledKernel(self._link(isa, constants), self.parameters, self.returns)
        return self._compiled[key]

    def emit_object(self, isa: Isa, symbol: str = "kernel", **constants: object) -> bytes:
        """Return the object code for `isa`, which the host need not support."""
        return bytes(_get_target_machine(isa).emit_object(self._build_module(isa, symbol, constants)))

    def emit_assembly(self, isa: Isa, **constants: object) -> str:
        return str(_get_target_machine(isa).emit_assembly(self._build_module(isa, "kernel", constants)))

    def _link(self, isa: Isa, constants: dict[str, object]) -> int:
        """Load the kernel from the disk cache, or compile and cache it. Return its address."""
        import llvmlite.binding as llvm

        fingerprint = compute_fingerprint(self.body.__code__.co_filename, isa)
        identity = fingerprint, self.body.__qualname__, sorted(constants.items())
        symbol = f"{self.body.__name__}_{xxhash.xxh3_128_hexdigest(repr(identity).encode())}"
        if symbol not in _symbol_addresses:
            path = settings.get_cache_directory() / "kernels" / f"{symbol}.o"
            code = _read_cached_object(path)
            if code is None:
                code = self.emit_object(isa, symbol, **constants)
                _write_cached_object(path, code)
            engine = _get_execution_engine()
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _symbol_addresses[symbol] = engine.get_function_address(symbol)
        return _symbol_addresses[symbol]

    def _build_module(self, isa: Isa, symbol: str, constants: dict[str, object]) -> Any:
        import llvmlite.binding as llvm

        machine = _get_target_machine(isa)
        target = get_best_isa() if isa.emulated else isa
        with build_function(isa) as function:
            arguments = [
                Value(parameter, function.create_name())
                if isinstance(parameter, Type)
                else Pointer(parameter.element, function.create_name())
                for parameter in self.parameters
            ]
            function.entry.append("entry:")
            result = self.body(isa, *arguments, **constants)
            function.lines.append("ret void" if result is None else f"ret {result.ir}")
        attributes = _FUNCTION_ATTRIBUTES + (f' "tune-cpu"="{target.tune}"' if target.tune else "")
        if native_code.has_inline_stack_probes(machine.triple):
            attributes += ' "probe-stack"="inline-asm"'
        else:
            # A call to the probe needs a GOT entry, for which the linker has room only in a writable section's page.
            function.globals["got_page"] = "@got_page = private global i64 1"
        return_type = self.returns.ir if self.returns else "void"
        argument_list = ", ".join(argument.ir for argument in arguments)
        module = llvm.parse_assembly(function.render(f"define {return_type} @{symbol}({argument_list}) {attributes}"))
        module.triple = machine.triple
        module.data_layout = str(machine.target_data)
        module.verify()
        # Kernels are vectorized and unrolled by hand, so only promote variables to registers and remove dead code.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_aggressive_dce_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return module


def kernel(
    *parameters: Type | PointerType, returns: Type | None = None
) -> Callable[[Callable[..., Value | None]], Kernel]:
    """Decorate a function as a `Kernel` with these run-time parameter types and return type."""
    return lambda body: Kernel(body, parameters, returns)


@functools.cache
def compute_fingerprint(source: str, isa: Isa) -> str:
    """Hash everything that can change the machine code of the kernels defined in the file `source`."""
    import llvmlite.binding as llvm

    digests = [hash_sources(path) for path in list_fingerprint_paths(Path(source))]
    # The directory name distinguishes files of the same name in one back end.
    source_name = Path(source).parts[-2:]
    identity = digests, source_name, isa, get_best_isa(), llvm.llvm_version_info, _get_host_triple()
    return xxhash.xxh3_128_hexdigest(repr(identity).encode())


def list_fingerprint_paths(source: Path) -> list[Path]:
    """Return the files and directories from which the kernels in `source` may take code or constants.

    Those are `_SHARED_SOURCES`, and the whole back end that contains `source` or else its own directory.
    """
    backends_directory = _PACKAGE_DIRECTORY / "backends"
    backend_directories = (parent for parent in source.parents if parent.parent == backends_directory)
    own_directory = next(backend_directories, source.parent)
    return [*(_PACKAGE_DIRECTORY / name for name in _SHARED_SOURCES), own_directory]


def _read_cached_object(path: Path) -> bytes | None:
    """Return the cached object code, or None if the file is missing or fails its checksum."""
    with suppress(OSError):
        content = path.read_bytes()
        code = content[_CHECKSUM_BYTES:]
        if content[:_CHECKSUM_BYTES] == _compute_checksum(path, code):
            return code
    return None


def _write_cached_object(path: Path, code: bytes) -> None:
    # A failed write is ignored: it only costs compile time in the next process.
    with suppress(OSError, PunaError):
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        # `atomic_write` lists its staging directory, and the kernels' own directory has thousands of files.
        with atomic_write(path, staging_directory=settings.get_cache_directory(), sync=False) as file:
            file.write(_compute_checksum(path, code) + code)


def _compute_checksum(path: Path, code: bytes) -> bytes:
    return xxhash.xxh3_128_digest(path.name.encode() + code)


def _get_host_triple() -> str:
    import llvmlite.binding as llvm

    return native_code.get_jit_triple(llvm.get_process_triple())


@functools.cache
def _get_target_machine(isa: Isa) -> Any:
    return _create_target_machine(get_best_isa() if isa.emulated else isa)


def _create_target_machine(isa: Isa) -> Any:
    import llvmlite.binding as llvm

    if isa.architecture in ("", HOST_ARCHITECTURE):
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.initialize_native_asmparser()
        triple = _get_host_triple()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        triple = f"{isa.architecture}-unknown-linux-gnu"
    target = llvm.Target.from_triple(triple)
    features = ",".join(f"+{feature}" for feature in isa.features)
    return target.create_target_machine(features=features, opt=2, reloc="pic", codemodel="small", jit=True)


@functools.cache
def _get_execution_engine() -> Any:
    import llvmlite.binding as llvm

    for name, address in native_code.get_runtime_symbols().items():
        llvm.add_symbol(name, address)
    # llvmlite's memory manager allocates an object's sections contiguously. LLVM's own may place them on both sides
    # of a mapped model, out of relocation range, and then aborts.
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _create_target_machine(get_best_isa()), use_lmm=True)
