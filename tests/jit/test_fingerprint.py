"""The fingerprint that invalidates cached machine code and saved KV state."""

import ast
import re
import shutil
from pathlib import Path

import pytest

import puna
from puna.jit import compiler
from puna.jit.isa import get_best_isa

PACKAGE_DIRECTORY = Path(puna.__file__).parent
MATMUL_KERNEL = "backends/cpu/kernels/matmul.py"
CPU_RUNNER = "backends/cpu/runner.py"  # its fingerprint is the runner's `state_key`
# A module that only allocates arrays or names instruction sets emits no code.
KERNEL_IMPORT = re.compile(rb"from puna\.jit(?!\.memory|\.isa)")
# Kernel modules use these only in Python code, so nothing from them reaches machine code.
HOST_ONLY_MODULES = ("errors", "files", "formats", "models/vision/build", "multimodal/patches", "settings", "system")


def clear_caches():
    compiler.compute_fingerprint.cache_clear()
    compiler.hash_sources.cache_clear()


@pytest.fixture(scope="module")
def package_copy(tmp_path_factory):
    directory = tmp_path_factory.mktemp("package") / "puna"
    return shutil.copytree(PACKAGE_DIRECTORY, directory, ignore=shutil.ignore_patterns("__pycache__"))


@pytest.fixture
def compute_fingerprints(package_copy, monkeypatch):
    def compute():
        clear_caches()
        sources = (package_copy / MATMUL_KERNEL, package_copy / CPU_RUNNER)
        return {compiler.compute_fingerprint(str(source), get_best_isa()) for source in sources}

    monkeypatch.setattr(compiler, "_PACKAGE_DIRECTORY", package_copy)
    yield compute
    clear_caches()


def append_comment(path):
    path.write_bytes(path.read_bytes() + b"# edited\n")


@pytest.mark.parametrize(
    "module",
    [
        "jit/values.py",
        "quant/k_quants.py",
        "graph/ops.py",
        "kv_cache/config.py",
        "sampling/params.py",
        "backends/interface.py",
        "backends/common/paged_runner.py",
        "backends/cpu/batch.py",
        "backends/cpu/kernels/attention.py",
    ],
)
def test_editing_a_dependency_changes_kernel_and_runner_fingerprints(package_copy, compute_fingerprints, module):
    before = compute_fingerprints()
    append_comment(package_copy / module)
    assert compute_fingerprints().isdisjoint(before)


@pytest.mark.parametrize("module", ["api/__init__.py", "backends/cuda/runner.py"])
def test_editing_an_unrelated_module_keeps_the_fingerprints(package_copy, compute_fingerprints, module):
    before = compute_fingerprints()
    append_comment(package_copy / module)
    assert compute_fingerprints() == before


def list_imported_paths(source):
    """Return the path, without a suffix, of each name that `source` imports from puna."""
    return [
        PACKAGE_DIRECTORY.joinpath(*node.module.split(".")[1:], alias.name)
        for node in ast.walk(ast.parse(source.read_bytes()))
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "puna"
        for alias in node.names
    ]


def test_fingerprint_covers_every_import_of_a_kernel_module():
    sources = [
        source
        for source in PACKAGE_DIRECTORY.rglob("*.py")
        if KERNEL_IMPORT.search(source.read_bytes()) and "cuda" not in source.relative_to(PACKAGE_DIRECTORY).parts
    ]
    assert PACKAGE_DIRECTORY / MATMUL_KERNEL in sources
    for source in sources:
        covered = [path.with_suffix("") for path in compiler.list_fingerprint_paths(source)]
        covered += [PACKAGE_DIRECTORY / name for name in HOST_ONLY_MODULES]
        for imported in list_imported_paths(source):
            assert any(imported.is_relative_to(path) for path in covered), f"{source} imports {imported}"
