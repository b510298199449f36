"""A decoder without its causal mask matches transformers, or is rejected."""

import numpy as np
import pytest

import puna
from puna.errors import UnsupportedError
from puna.graph.model_graph import Task
from puna.models.layers import short_conv
from tests.models.outputs import convert_to_gguf, load_graph, run_reference
from tests.support import interpreter
from tests.support.model_configs import TOKENS, edit_config


@pytest.mark.parametrize(
    ("name", "changes"),
    [("ministral", {"is_causal": False}), ("qwen3", {"architectures": ["Qwen3BidirectionalModel"]})],
)
def test_a_bidirectional_decoder_matches_transformers(name, changes, make_editable_model):
    import torch
    from transformers import AutoModel

    directory = make_editable_model(name).directory
    model = AutoModel.from_pretrained(directory, attn_implementation="eager").requires_grad_(False)
    model.config.is_causal = False
    expected = model(torch.tensor([TOKENS])).last_hidden_state.mean(1).numpy()

    edit_config(directory, **changes)

    assert load_graph(directory).task is Task.EMBED
    np.testing.assert_allclose(run_reference(directory), expected, atol=3e-4)


@pytest.mark.parametrize(
    ("name", "changes", "block_name"),
    [
        ("lfm2", {"architectures": ["Lfm2BidirectionalModel"]}, "convolution"),
        ("glm4-moe-lite", {"is_causal": False}, "latent attention"),
    ],
)
def test_a_bidirectional_model_with_a_causal_only_block_is_rejected(
    name, changes, block_name, make_editable_model, tmp_path
):
    directory = make_editable_model(name).directory
    edit_config(directory, **changes)

    for source in (directory, convert_to_gguf(directory, tmp_path / "model.gguf")):
        with pytest.raises(UnsupportedError, match=f"bidirectional .* only causal {block_name}"):
            load_graph(source)


def run_centered_conv(self, op):
    padded = np.pad(self.buffers[op.source], ((op.kernel_size // 2,) * 2, (0, 0)))
    taps = enumerate(self.read_weight(op.weight).T)
    self.write_buffer(op.target, sum(padded[tap:][: len(self.tokens)] * weight for tap, weight in taps))


def test_a_bidirectional_lfm2_runs_through_llama_cpp(make_editable_model, monkeypatch):
    pytest.importorskip("llama_cpp")
    monkeypatch.delenv("PUNA_BACKEND", raising=False)
    directory = make_editable_model("lfm2").directory
    edit_config(directory, architectures=["Lfm2BidirectionalModel"])
    text = "Each token also reads the next one."

    with puna.load(directory, num_thread=1) as model:
        actual = model.embed(text)
        tokens = model.tokenize(text)

    monkeypatch.setattr(short_conv, "is_causal", lambda hparams: True)
    monkeypatch.setattr(interpreter._Interpreter, "run_causal_conv", run_centered_conv)
    (expected,) = run_reference(directory, tokens)
    np.testing.assert_allclose(actual, expected / np.linalg.norm(expected), atol=1e-2)
