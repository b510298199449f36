"""A model with an op that has no CUDA kernel runs on the CPU. These tests need no GPU."""

from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from puna.backends import registry
from puna.backends.cuda import discovery
from puna.graph.ops import Activation, GatedActivation
from puna.models.build import build_graph
from tests.support.runners import make_split_options
from tests.support.tiny import make_tiny_llama


@pytest.fixture(autouse=True)
def fake_gpu(monkeypatch):
    gpu = SimpleNamespace(name="fake", get_free_bytes=lambda: 1 << 30, release_idle_context=lambda: None)
    monkeypatch.setenv("PUNA_BACKEND", "cuda")
    monkeypatch.setattr(discovery, "get_usable_devices", lambda: [gpu])


def test_model_without_a_cuda_kernel_gets_no_gpu_and_a_warning(caplog):
    metadata, tensors = make_tiny_llama()
    graph = build_graph(metadata, tensors)
    ops = [
        replace(op, activation=Activation.RELU_SQUARED) if isinstance(op, GatedActivation) else op for op in graph.ops
    ]
    cpu_only_graph = replace(graph, ops=tuple(ops))

    with closing(registry.create_runner(cpu_only_graph, tensors, make_split_options())) as runner:
        assert runner.description.startswith("cpu")

    assert len(registry.get_free_vram(graph)) == 1
    assert registry.get_free_vram(cpu_only_graph) == []
    assert "no kernel for the RELU_SQUARED activation, so this model runs on the CPU" in caplog.text
