"""`puna doctor`, and the line about an unused GPU."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

from puna.backends.cuda import discovery
from puna.backends.llamacpp import bindings
from puna.cli.commands import doctor as doctor_command
from puna.errors import PunaError
from puna.runtime import gpu_advice
from puna.system import gpus, procfs
from puna.system.gpus import InstalledGpu
from puna.tools import doctor, kernel_self_test
from tests.support.processes import PUNA_COMMAND


@pytest.fixture
def set_machine(monkeypatch):
    def set_properties(vendors, packages=("pip",), gpu_api=None, is_linux=True, backend="", cublas=None):
        monkeypatch.setenv("PUNA_BACKEND", backend)
        library_names = {"cublas": f"libcublas.so.{cublas}", f"cublas64_{cublas}": "cublas.dll"} if cublas else {}
        monkeypatch.setattr("ctypes.util.find_library", library_names.get)
        monkeypatch.setattr(
            gpus, "list_installed_gpus", lambda: [InstalledGpu(name, f"{name} GPU") for name in vendors]
        )
        monkeypatch.setattr(gpus, "supports_triton", lambda: is_linux)
        monkeypatch.setattr(bindings, "find_built_gpu_api", lambda: gpu_api)
        for module in (gpu_advice, doctor):
            monkeypatch.setattr(module, "find_spec", lambda name: name in packages)

    return set_properties


def test_doctor_describes_the_machine_and_creates_no_store(tmp_path):
    environment = os.environ | {"PUNA_MODELS": str(tmp_path / "store")}

    result = subprocess.run([*PUNA_COMMAND, "doctor"], env=environment, capture_output=True, text=True)

    assert result.returncode == 0, result.stdout + result.stderr
    assert re.findall(r"^(\w.*?)   ", result.stdout, re.MULTILINE) == list(doctor.CHECKS)
    assert "the self-test passed" in result.stdout and str(tmp_path / "store") in result.stdout
    assert not list(tmp_path.iterdir())


def test_each_problem_has_a_next_step_and_the_other_checks_still_run(set_machine, tmp_path, monkeypatch, capsys):
    set_machine(["AMD"])
    (tmp_path / "file").touch()
    monkeypatch.setenv("PUNA_MODELS", str(tmp_path / "file/store"))
    monkeypatch.setenv("PUNA_ISA", "z80")
    monkeypatch.setenv("PUNA_BACKEND", "gpu")
    monkeypatch.setenv("PUNA_THREADS", "1000")

    with pytest.raises(PunaError, match="failed: Instruction set, Back ends, Store, Kernels"):
        doctor_command.command()

    steps = "".join(re.findall(r"-> .*", capsys.readouterr().out))
    assert all(word in steps for word in ("PUNA_THREADS", "'z80'", "whl/vulkan", "'gpu'", "PUNA_MODELS"))


@pytest.mark.parametrize(
    ("program", "expected"),
    [("print(0.5)", "differ from NumPy's by 50%"), ("print('nan')", "differ"), ("raise SystemExit('Bad')", "1: Bad")],
)
def test_failed_self_test_suggests_another_instruction_set(monkeypatch, program, expected):
    monkeypatch.setattr(doctor, "_SELF_TEST_COMMAND", (sys.executable, "-c", program))

    (finding,) = doctor.check_kernels()

    assert finding.is_failure and expected in finding.text and "Try PUNA_" in finding.next_step


def test_self_test_detects_wrong_attention(monkeypatch):
    assert kernel_self_test.measure_logit_error() < doctor.MAX_LOGIT_ERROR / 2
    monkeypatch.setattr(kernel_self_test, "_ROPE_BASE", 100.0)  # only the reference reads it at run time
    assert kernel_self_test.measure_logit_error() > doctor.MAX_LOGIT_ERROR


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        ({"vendors": ["Intel", "NVIDIA"], "backend": "cuda"}, r"NVIDIA GPU\. .* -m pip install triton==[\d.]+$"),
        ({"vendors": ["NVIDIA"], "packages": ["triton"], "cublas": 13}, r"To use it, run: .*/whl/cu130$"),
        ({"vendors": ["NVIDIA"], "backend": "llamacpp", "cublas": 12}, r"To use it, run: .*/whl/cu125$"),
        ({"vendors": ["NVIDIA"], "is_linux": False}, r"CUDA Toolkit 12 .*vulkan.*--only-binary .*/whl/cu125$"),
        ({"vendors": ["Intel", "AMD"], "packages": ["triton"]}, r"AMD GPU\. .*uv pip install --python .*/whl/vulkan$"),
        ({"vendors": ["Apple"], "packages": ["pip", "llama_cpp"]}, r"/whl/metal --force-reinstall --no-deps$"),
    ],
)
def test_unused_gpu_gets_the_install_command_for_its_machine(set_machine, monkeypatch, machine, expected):
    set_machine(**machine)

    assert re.search(expected, gpu_advice.describe_unused_gpu())
    monkeypatch.setenv("PUNA_BACKEND", "cpu")
    assert gpu_advice.describe_unused_gpu() is None


@pytest.mark.parametrize(
    "machine",
    [
        {"vendors": []},
        {"vendors": ["NVIDIA"], "packages": ["triton"], "backend": "cuda"},
        {"vendors": ["NVIDIA"], "gpu_api": "cuda"},
        {"vendors": ["AMD"], "gpu_api": "hip"},
    ],
)
def test_no_advice_without_an_unused_gpu(set_machine, machine):
    set_machine(**machine)

    assert gpu_advice.describe_unused_gpu() is None


def test_nvidia_gpu_that_cuda_cannot_use_is_referred_to_llama_cpp(set_machine, monkeypatch):
    set_machine(["NVIDIA"], packages=["triton"])
    monkeypatch.setattr(discovery, "get_usable_devices", lambda: ())

    assert "whl/cu125" in doctor._check_cuda(is_requested=True).next_step


def test_cuda_is_not_reported_as_used_unless_it_is_requested(set_machine):
    set_machine(["NVIDIA"], packages=["triton"])

    assert "only with PUNA_BACKEND=cuda" in doctor._check_cuda(is_requested=False).text


@pytest.mark.parametrize("is_required", [False, True])
def test_gpu_wheel_without_its_runtime_libraries_names_them(set_machine, tmp_path, monkeypatch, is_required):
    set_machine(["NVIDIA"], gpu_api="cuda")
    (tmp_path / "llama_cpp.py").write_text("raise RuntimeError('libcudart.so.12: no such file')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "llama_cpp", raising=False)
    monkeypatch.setattr(bindings, "load_bindings", bindings.load_bindings.__wrapped__)

    finding = doctor._check_llama_cpp(is_required)

    assert finding.is_failure == is_required
    assert re.search("libcudart.* install the cuda driver and runtime libraries", finding.next_step)


def test_install_commands_have_the_versions_of_the_extras():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]

    assert extras["llamacpp"] == [gpu_advice.LLAMA_CPP_REQUIREMENT]
    assert extras["cuda"][0].partition(";")[0] == gpu_advice.TRITON_REQUIREMENT


def test_linux_gpus_are_those_with_a_device_file(tmp_path, monkeypatch):
    monkeypatch.setattr(procfs, "ROOT", tmp_path)
    for module in (procfs, gpus):
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform="linux"))
    files = {
        "dev/nvidia0": "",
        "dev/nvidiactl": "",
        "dev/dri/renderD128": "",
        "dev/dri/renderD129": "",
        "dev/dri/renderD130": "",
    }
    for index, vendor_id in enumerate(["0x10de", "0x1002", "0x1af4", "0x8086"], 128):
        files[f"sys/class/drm/renderD{index}/device/vendor"] = f"{vendor_id}\n"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    assert [gpu.vendor for gpu in gpus.list_installed_gpus()] == ["NVIDIA", "AMD"]
