"""Offloading to GPUs, with stand-in devices: each has a chosen amount of free memory, and is ggml's CPU device."""

import json
import logging
import os
import re
import shutil
import subprocess
import sys
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
import pytest

from puna.backends import registry
from puna.backends.interface import GpuLayerRange, RunnerOptions
from puna.backends.llamacpp import bindings, devices
from puna.backends.llamacpp.graph import wrap_graph
from puna.checkpoint import open_checkpoint
from puna.cli.commands import fit
from puna.formats.tensor import ArrayTensor
from puna.formats.views import ComputedTensor
from puna.models.build import build_graph
from puna.protocol import Options
from puna.quant.types import GgmlType
from puna.runtime.memory.planner import plan_memory
from puna.runtime.model_spec import ModelSpec
from puna.system import MemoryLimit
from tests.models.outputs import write_model_gguf
from tests.support.model_store import add_model
from tests.support.processes import PUNA_COMMAND
from tests.support.runners import compute_logits
from tests.support.server import run_server
from tests.support.tiny import write_tiny_gguf

pytestmark = pytest.mark.usefixtures("llamacpp_backend")

GB = 10**9
LAYER_COUNT = 8
TOKENS = list(range(3, 40))
# Gives a worker one GPU: the device of type 0, which is the CPU.
STAND_IN_PROGRAM = """
from puna.backends.llamacpp import bindings, devices

bindings.detect_gpu_api = lambda: "vulkan"
devices._DISCRETE_GPU = 0
devices.LlamaDevice.get_free_bytes = lambda self: 10**9
"""
BUFFER_TYPE_PROGRAM = """
import ctypes
import llama_cpp
from puna.backends.llamacpp import bindings

get_expected = ctypes.CFUNCTYPE(ctypes.c_void_p)(("ggml_backend_cpu_buffer_type", llama_cpp.llama_cpp._lib))
assert bindings.load_ggml().ggml_backend_cpu_buffer_type() == get_expected()
"""


@dataclass(frozen=True)
class StandInDevice(devices.LlamaDevice):
    free_bytes: int

    def get_free_bytes(self):
        return self.free_bytes


def get_cpu_handle():
    ggml = bindings.load_ggml()
    handles = map(ggml.ggml_backend_dev_get, range(ggml.ggml_backend_dev_count()))
    return next(handle for handle in handles if ggml.ggml_backend_dev_type(handle) == 0)


@pytest.fixture
def set_gpus(monkeypatch):
    def set_free_bytes(*sizes, is_unified=False):
        gpus = [StandInDevice(get_cpu_handle(), f"GPU {n}", is_unified, int(size)) for n, size in enumerate(sizes)]
        monkeypatch.setattr(devices, "list_gpus", lambda: gpus)

    return set_free_bytes


@pytest.fixture(scope="module")
def dense_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dense")
    return write_tiny_gguf(directory / "dense.gguf", num_hidden_layers=LAYER_COUNT, max_position_embeddings=1 << 16)


@pytest.fixture(scope="module")
def moe_model(dense_model):
    """The dense model as a Mixtral, with four experts in each layer."""
    checkpoint = open_checkpoint(dense_model)
    rng = np.random.default_rng(0)
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        if re.search(r"ffn_(up|down|gate)", name):
            tensor = ArrayTensor(rng.standard_normal((4, *tensor.shape)) / 10)
            name = name.replace(".weight", "_exps.weight")
        tensors[name] = tensor
    for layer in range(LAYER_COUNT):
        tensors[f"blk.{layer}.ffn_gate_inp.weight"] = ArrayTensor(rng.standard_normal((4, 64)))
    metadata = dict(checkpoint.metadata.list_entries()) | {"llama.expert_count": 4, "llama.expert_used_count": 4}
    return write_model_gguf(dense_model.with_name("moe.gguf"), metadata, tensors)


def plan_large_model(path, host_bytes=64 * GB, **options):
    """Plan the model as if each layer's query matrix took 1 GB, and the experts of each layer 3 GB."""
    checkpoint = open_checkpoint(path)
    tensors = {
        name: ComputedTensor((GB // 4,), name, None, GgmlType.F32) if re.search("attn_q|_exps", name) else tensor
        for name, tensor in checkpoint.tensors.items()
    }
    spec = ModelSpec(replace(checkpoint, tensors=tensors))
    vars(spec)["graph"] = wrap_graph(build_graph(checkpoint.metadata, checkpoint.tensors), spec.checkpoint)
    plan = plan_memory(spec, Options(**options), [MemoryLimit(int(host_bytes), "host")])
    for gpu in plan.gpus:
        assert gpu.get_cache_bytes(plan.context_length) <= gpu.free_bytes
    return plan


def list_ranges(plan):
    return [(item.gpu_index, item.layers, item.cpu_expert_layers) for item in plan.options.gpu_ranges]


def test_model_that_fits_in_vram_needs_little_host_memory(set_gpus, dense_model):
    set_gpus(10 * GB)

    plan = plan_large_model(dense_model, host_bytes=GB)

    assert list_ranges(plan) == [(0, range(8), ())]
    assert plan.meets_targets and not plan.uses_cpu and not plan.is_partially_offloaded


def test_model_larger_than_vram_keeps_its_first_layers_on_the_cpu(set_gpus, dense_model):
    set_gpus(6.8 * GB)  # five layers, a copy of one of the CPU's matrices, and the headroom

    plan = plan_large_model(dense_model)

    assert list_ranges(plan) == [(0, range(3, 8), ())]
    assert (plan.weight_bytes // GB, plan.gpus[0].weight_bytes // GB) == (3, 5)
    assert plan.meets_targets and plan.uses_cpu and plan.is_partially_offloaded


def test_longer_context_takes_the_place_of_a_layer(set_gpus, dense_model):
    set_gpus(6.5 * GB)

    plans = [plan_large_model(dense_model, num_ctx=length) for length in (4096, 65536)]

    assert [len(plan.gpus[0].layers) for plan in plans] == [5, 4]
    assert all(plan.meets_targets for plan in plans)


@pytest.mark.parametrize(("num_gpu", "layer_counts"), [(0, []), (3, [3]), (999, [8]), (-1, [8])])
def test_num_gpu_limits_the_layers(set_gpus, dense_model, num_gpu, layer_counts):
    set_gpus(20 * GB)

    plan = plan_large_model(dense_model, num_gpu=num_gpu)

    assert [len(gpu.layers) for gpu in plan.gpus] == layer_counts
    assert not plan.is_partially_offloaded


def test_full_gpu_is_not_used(set_gpus, dense_model):
    set_gpus(GB)

    plan = plan_large_model(dense_model)

    assert plan.meets_targets and not plan.gpus


def test_layers_are_split_among_gpus_only_if_one_is_too_small(set_gpus, dense_model):
    set_gpus(4 * GB, 6 * GB)
    assert list_ranges(plan_large_model(dense_model)) == [(0, range(3), ()), (1, range(3, 8), ())]

    set_gpus(9 * GB, 12 * GB)
    assert list_ranges(plan_large_model(dense_model)) == [(1, range(8), ())]
    assert list_ranges(plan_large_model(dense_model, main_gpu=0)) == [(0, range(8), ())]


@pytest.mark.parametrize(
    ("gigabytes", "layers", "cpu_expert_layers"),
    [(33, range(8), range(0)), (16, range(8), range(6)), (10, range(8), range(8)), (6, range(4, 8), range(4, 8))],
)
def test_experts_stay_on_the_cpu_before_attention_does(set_gpus, moe_model, gigabytes, layers, cpu_expert_layers):
    set_gpus(gigabytes * GB)

    plan = plan_large_model(moe_model)

    assert list_ranges(plan) == [(0, layers, tuple(cpu_expert_layers))]
    assert plan.uses_cpu == plan.is_partially_offloaded == bool(cpu_expert_layers)
    assert (plan.weight_bytes + plan.gpus[0].weight_bytes) // GB == 32


def test_unified_memory_also_counts_against_the_host(set_gpus, dense_model):
    set_gpus(10 * GB, is_unified=True)

    assert not plan_large_model(dense_model, host_bytes=8 * GB).fits
    plan = plan_large_model(dense_model, host_bytes=10 * GB)
    assert plan.meets_targets and not plan.uses_cpu and plan.host_cache_fraction == 1


def run_model(path, *gpu_ranges):
    """Return the logits of TOKENS, and the VRAM that is reported meanwhile."""
    checkpoint = open_checkpoint(path)
    options = RunnerOptions(64 << 20, 64, 64, thread_count=1, gpu_ranges=gpu_ranges)
    with closing(registry.create_runner(registry.build_model_graph(checkpoint), checkpoint.tensors, options)) as runner:
        return compute_logits(runner, runner.create_sequence(), TOKENS, [30]), registry.get_vram_bytes()


def test_llama_cpp_receives_the_planned_split(set_gpus, moe_model, caplog):
    set_gpus(GB, GB)
    expected, cpu_vram_bytes = run_model(moe_model)

    with caplog.at_level(logging.DEBUG, "puna"):
        gpu_ranges = GpuLayerRange(1, range(2, 5), cpu_expert_layers=(2, 3)), GpuLayerRange(0, range(5, 8))
        logits, vram_bytes = run_model(moe_model, *gpu_ranges)

    np.testing.assert_allclose(logits, expected, atol=0.02)
    assert set(re.findall(r"tensor (\S+) .* buffer type overridden", caplog.text)) == {
        f"blk.{layer}.ffn_{matrix}_exps.weight" for layer in (2, 3) for matrix in ("gate", "up", "down")
    }
    assert (cpu_vram_bytes, vram_bytes > 0, registry.get_vram_bytes()) == (0, True, 0)


def test_output_head_counts_as_a_layer_of_the_last_gpu(set_gpus, dense_model, monkeypatch):
    set_gpus(GB, GB)
    api = bindings.load_bindings()
    received = []

    def record_parameters(paths, count, parameters, load=api.llama_model_load_from_splits):
        received.append((parameters.n_gpu_layers, parameters.tensor_split[:3]))
        return load(paths, count, parameters)

    monkeypatch.setattr(api, "llama_model_load_from_splits", record_parameters)
    run_model(dense_model, GpuLayerRange(1, range(1, 5)), GpuLayerRange(0, range(5, 8)))
    run_model(dense_model)

    assert received == [(8, [4, 4, 0]), (0, [0, 0, 0])]


def test_devices_and_their_memory_are_read_from_ggml(monkeypatch):
    monkeypatch.setattr(bindings, "detect_gpu_api", lambda: "vulkan")
    monkeypatch.setattr(devices, "_DISCRETE_GPU", 0)  # the type of the CPU

    (device,) = devices.list_gpus.__wrapped__()

    assert device.name and device.handle == get_cpu_handle() and device.get_free_bytes() > GB // 10


def test_ggml_functions_are_those_that_llama_cpp_calls(tmp_path):
    """pip installs each of a library's symlinks as a copy. llama.cpp recognizes the CPU's buffer type by address."""
    shutil.copytree(bindings.find_library_directory(), tmp_path / "lib")
    environment = os.environ | {"LLAMA_CPP_LIB_PATH": str(tmp_path / "lib")}

    subprocess.run([sys.executable, "-c", BUFFER_TYPE_PROGRAM], env=environment, check=True)


def test_fit_shows_the_split(set_gpus, moe_model, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("PUNA_MODELS", str(tmp_path))
    set_gpus(GB)
    fit.command(str(moe_model), json=True)
    (gpu,) = json.loads(capsys.readouterr().out)["cards"]
    assert (gpu["name"], gpu["layers"], gpu["cpu_expert_layers"]) == ("GPU 0", 8, 0)

    set_gpus(gpu["total"] - 1)
    fit.command(str(moe_model))

    assert "GPU 0, 8 of the layers (the experts of 1 are on the CPU)" in capsys.readouterr().out


def test_server_honors_num_gpu_and_ps_shows_the_split(dense_model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(STAND_IN_PROGRAM)
    python_path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    add_model(tmp_path / "store", "tiny", dense_model)

    with run_server(tmp_path, PYTHONPATH=python_path) as server:
        server.post("/api/generate", model="tiny", prompt="Hi", stream=False, options={"num_gpu": 3, "num_predict": 2})
        table = subprocess.run([*PUNA_COMMAND, "ps"], env=server.environment, capture_output=True, text=True).stdout

    assert "3 of the layers" in (tmp_path / "server.log").read_text()
    assert re.search(r"\d+%/\d+% CPU/GPU \(llamacpp\)", table)
