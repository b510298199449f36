"""MTP heads and Gemma 4's assistant: against transformers, through the store, and in the engine."""

import shutil
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch

import puna
from puna.backends import registry
from puna.backends.interface import RunnerOptions, ScheduledSequence
from puna.checkpoint import open_checkpoint
from puna.convert.convert import convert_model
from puna.convert.create import create_model
from puna.engine.latency_model import StepLatencyModel
from puna.engine.spec_decode.autoregressive import AutoregressiveProposer
from puna.engine.spec_decode.ngram import NgramProposer
from puna.formats.gguf import keys, write_gguf
from puna.formats.modelfile import Modelfile
from puna.models import draft_heads
from puna.runtime.memory.load_planner import LoadPlanner
from puna.store import ResolvedModel, resolve_local_model
from tests.support.draft_heads import (
    AssistantReference,
    HyperConnectedMtpReference,
    LatentMtpReference,
    MtpReference,
    TwoBlockMtpReference,
)
from tests.support.model_configs import TOKENS
from tests.support.runners import compute_logits, run_step

SAMPLINGS = [{"temperature": 0}, {"seed": 5}]


@pytest.fixture(scope="module")
def mtp(tmp_path_factory):
    return MtpReference("qwen3.5", tmp_path_factory.mktemp("mtp"))


@pytest.fixture(scope="module")
def qwen4_mtp(tmp_path_factory):
    return HyperConnectedMtpReference("qwen4-exp-moe", tmp_path_factory.mktemp("qwen4"))


@pytest.fixture(scope="module")
def assistant(tmp_path_factory):
    return AssistantReference(tmp_path_factory.mktemp("gemma"), tmp_path_factory.mktemp("assistant"))


@pytest.fixture
def cheap_drafts(monkeypatch):
    """Draft only with networks, at the costs that a large model has, independent of this machine's load."""
    monkeypatch.setattr(StepLatencyModel, "estimate_seconds", lambda self, tokens: 1 + tokens / 100)
    monkeypatch.setattr(AutoregressiveProposer, "estimate_token_seconds", lambda *_: 0.0)
    monkeypatch.setattr(NgramProposer, "estimate_acceptance", lambda *_: [])


def open_head_runner(resolved_model):
    planner = LoadPlanner(resolved_model)
    assert planner.draft_error is None
    spec = planner.draft_head
    return closing(registry.create_runner(spec.graph, spec.checkpoint.tensors, RunnerOptions(1 << 24, 128, 128, 1)))


def compute_draft_logits(runner, sequence_id, tokens, next_tokens):
    rows = []
    for count in range(1, len(next_tokens) + 1):
        history = [*tokens, *next_tokens[:count]]
        assert runner.allocate_slots(sequence_id, count)
        rows += [runner.execute_draft_head([ScheduledSequence(sequence_id, history[-1:], 1, None, history)])[0].rows[0]]
    return rows


def assert_head_matches(resolved_model, reference, tolerance=0.01):
    """Draft after a chunked prefill, and again after a step whose last two tokens are rejected."""
    with open_head_runner(resolved_model) as runner:
        sequence_id = runner.create_sequence()
        run_step(runner, ScheduledSequence(sequence_id, TOKENS[:20]))
        run_step(runner, ScheduledSequence(sequence_id, TOKENS[20:62], 1))
        first = compute_draft_logits(runner, sequence_id, TOKENS[:62], [TOKENS[62], 5, 6, 7])
        assert runner.allocate_rollback_state(sequence_id, 63)
        compute_logits(runner, sequence_id, [*TOKENS[62:64], 8, 9])
        assert runner.truncate_sequence(sequence_id, 64) == 64
        second = compute_draft_logits(runner, sequence_id, TOKENS[:64], TOKENS[64:66])

    np.testing.assert_allclose(
        first, reference.compute_draft_logits(TOKENS[:62], [TOKENS[62], 5, 6, 7]), atol=tolerance
    )
    np.testing.assert_allclose(second, reference.compute_draft_logits(TOKENS[:64], TOKENS[64:66]), atol=tolerance)


def split_mtp_file(directory, output_directory):
    """Write the model without its MTP layer, and that layer as llama.cpp's sibling file. Return the model's path."""
    checkpoint = open_checkpoint(directory)
    head = {name: tensor for name, tensor in checkpoint.tensors.items() if keys.parse_layer_index(name) == 4}
    body = {name: tensor for name, tensor in checkpoint.tensors.items() if name not in head}
    for name, tensors in (("tiny-F32.gguf", body), ("mtp-tiny-F16.gguf", head)):
        with (output_directory / name).open("wb") as file:
            write_gguf(file, checkpoint.metadata, tensors)
    return output_directory / "tiny-F32.gguf"


def generate_tokens(model, prompt=TOKENS[:20], **settings):
    reply = model.generate(prompt, max_tokens=60, ignore_eos=True, top_logprobs=0, repeat_penalty=1.0, **settings)
    return [(entry.token, entry.logprob) for entry in reply.logprobs]


def test_an_embedded_mtp_head_matches_transformers_and_survives_convert_and_create(mtp, tmp_path):
    convert_model(str(mtp.directory), tmp_path / "model.gguf")
    create_model("embedded", Modelfile(sources=(str(mtp.directory),)), trial=False)

    for source in (str(mtp.directory), str(tmp_path / "model.gguf"), "embedded"):
        assert_head_matches(resolve_local_model(source), mtp)


def test_a_quantized_mtp_head_stays_close(mtp, tmp_path):
    convert_model(str(mtp.directory), tmp_path / "model.gguf", quantize="q8_0")

    assert_head_matches(resolve_local_model(str(tmp_path / "model.gguf")), mtp, tolerance=0.3)


@pytest.mark.parametrize(
    ("name", "create_reference"),
    [
        ("qwen3.5-moe", MtpReference),
        ("deepseek-v3-moe", LatentMtpReference),
        ("nemotron-h-latent-moe", TwoBlockMtpReference),
    ],
)
def test_an_moe_mtp_head_matches_transformers(tmp_path, name, create_reference):
    reference = create_reference(name, tmp_path)

    assert_head_matches(resolve_local_model(str(tmp_path)), reference)


def test_qwen4_mtp_head_matches_transformers_with_llama_cpps_compress_ratios(qwen4_mtp, tmp_path):
    checkpoint = open_checkpoint(qwen4_mtp.directory)
    metadata = checkpoint.metadata | {
        f"qwen4exp.{keys.COMPRESS_RATIOS}": [0, 0, 0, 0, 4]
    }  # zero in the model's own layers
    with (tmp_path / "model.gguf").open("wb") as file:
        write_gguf(file, metadata, checkpoint.tensors)

    assert_head_matches(resolve_local_model(str(tmp_path / "model.gguf")), qwen4_mtp)


def test_a_sibling_mtp_file_is_found_and_survives_create_and_convert(mtp, tmp_path):
    path = split_mtp_file(mtp.directory, tmp_path)
    create_model("sibling", Modelfile(sources=(str(path),)), trial=False)
    convert_model("sibling", tmp_path / "converted.gguf")

    for source in (str(path), "sibling", str(tmp_path / "converted.gguf")):
        assert_head_matches(resolve_local_model(source), mtp)
    assert not resolve_local_model(str(shutil.copy(path, tmp_path / "other-F32.gguf"))).draft


def test_the_assistant_matches_transformers_and_survives_create(assistant):
    directory = str(assistant.directory)
    head_directory = str(assistant.assistant_directory)
    create_model("assisted", Modelfile(sources=(directory,), draft=head_directory), trial=False)

    assert_head_matches(ResolvedModel(name="gemma", weights=directory, draft=head_directory), assistant)
    assert_head_matches(resolve_local_model("assisted"), assistant)


def test_the_reduced_vocabulary_is_used_only_while_it_has_the_recent_tokens(mtp, monkeypatch):
    monkeypatch.setattr(draft_heads, "MIN_REDUCED_VOCABULARY_SIZE", 1)
    with open_head_runner(resolve_local_model(str(mtp.directory))) as runner:
        for tokens, row_count in ((list(range(10, 50)), 80), (list(range(70, 110)), 320)):
            sequence_id = runner.create_sequence()
            compute_logits(runner, sequence_id, tokens)

            (logits,) = compute_draft_logits(runner, sequence_id, tokens, [5])

            np.testing.assert_allclose(logits, mtp.compute_draft_logits(tokens, [5])[0][:row_count], atol=0.01)


@pytest.mark.usefixtures("cheap_drafts")
@pytest.mark.parametrize("kind", ["mtp", "qwen4 mtp", "assistant", "recurrent draft model"])
def test_drafts_change_no_reply(kind, mtp, qwen4_mtp, assistant, monkeypatch):
    directory = {"assistant": assistant, "qwen4 mtp": qwen4_mtp}.get(kind, mtp).directory
    draft = {"assistant": assistant.assistant_directory, "recurrent draft model": mtp.directory}.get(kind)
    prompts = [TOKENS[:20], TOKENS[30:75]]
    settings = {"max_tokens": 40, "ignore_eos": True, "top_logprobs": 0}

    def run_requests():
        with puna.load(directory, draft=draft, num_thread=1) as model:
            replies = [model.generate(prompts, **settings, **sampling) for sampling in SAMPLINGS]
            return [reply.logprobs for batch in replies for reply in batch], model.stats()

    drafted, stats = run_requests()
    monkeypatch.setenv("PUNA_SPECULATE", "0")
    baseline, baseline_stats = run_requests()

    assert drafted == baseline
    assert stats.drafted_tokens > baseline_stats.drafted_tokens == 0
    if kind == "recurrent draft model":  # it is the target model, so it differs only where EOS is masked
        assert stats.accepted_tokens > 0.9 * stats.drafted_tokens > 90


@pytest.mark.usefixtures("cheap_drafts")
def test_a_head_that_is_trained_on_its_model_is_accepted(tmp_path, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # on a loaded machine, threads make small operations far slower
    reference = MtpReference("qwen3.5", tmp_path)
    with puna.load(tmp_path, num_thread=1) as model:
        expected = generate_tokens(model, temperature=0)
        assert model.stats().accepted_tokens < 5
    tokens = [*TOKENS[:20], *(token for token, _ in expected)]
    hidden_states = reference.compute_hidden_states(tokens)
    optimizer = torch.optim.Adam(reference.head.parameters(), 0.01)
    for _ in range(80):
        states = reference.run_head(hidden_states[:, :-1], tokens[1:])
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(states, hidden_states[:, 1:]).backward()
        optimizer.step()
    reference.save_head()

    with puna.load(tmp_path, num_thread=1) as model:
        assert generate_tokens(model, temperature=0) == expected
        assert model.stats().accepted_tokens > 30


def test_a_head_of_another_model_is_skipped_with_a_warning(mtp, assistant):
    with (
        pytest.warns(UserWarning, match="draft head is for a generative gemma4 model"),
        puna.load(mtp.directory, draft=assistant.assistant_directory, num_thread=1) as model,
    ):
        assert len(generate_tokens(model)) == 60
