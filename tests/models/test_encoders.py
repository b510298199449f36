"""Encoder settings and input lengths that the tiny models of `model_configs` do not reach."""

import json

import numpy as np

from puna.backends.interface import ScheduledSequence
from tests.models.outputs import run_reference
from tests.models.test_on_cpu import open_runner
from tests.support.model_configs import TOKENS, edit_config
from tests.support.runners import run_step


def test_mpnet_matches_transformers_beyond_the_last_distance_bucket(tiny_model):
    import torch
    from transformers import AutoModel

    directory = tiny_model("mpnet").directory
    tokens = (TOKENS * 3)[:250]
    expected = AutoModel.from_pretrained(directory)(torch.tensor([tokens])).last_hidden_state.mean(1).detach().numpy()

    with open_runner(directory)[1] as runner:
        actual = run_step(runner, ScheduledSequence(runner.create_sequence(), tokens, 1))[0].rows

    np.testing.assert_allclose(run_reference(directory, tokens), expected, atol=2e-5)
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_modern_bert_reads_the_published_config_keys(make_editable_model):
    settings = {"global_attn_every_n_layers": 2, "global_rope_theta": 500.0, "local_rope_theta": 50.0, "norm_eps": 0.1}
    biases = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)
    head = {"classifier_pooling": "mean", "classifier_activation": "silu"}
    model = make_editable_model("modern-bert-reranker", hidden_activation="silu", **settings, **biases, **head)
    assert json.loads((model.directory / "config.json").read_text())["layer_types"][2] == "full_attention"

    edit_config(model.directory, layer_types=None, rope_parameters=None, **settings)

    np.testing.assert_allclose(run_reference(model.directory), model.expected, atol=3e-4)
