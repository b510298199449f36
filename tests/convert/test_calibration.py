"""Calibration, importance matrices, size limits, per-tensor types and the cost report."""

import json
import re

import gguf
import numpy as np
import pytest

from puna.checkpoint import open_checkpoint
from puna.convert.allocation import allocate_types
from puna.convert.calibration import statistics
from puna.convert.calibration.layerwise import LayerwiseModel
from puna.convert.calibration.sensitivity import _measure_errors, _select_probe_samples, predict_divergences
from puna.convert.convert import convert_model
from puna.convert.quantize import QuantizedTensor
from puna.formats.tensor import ArrayTensor
from puna.models.build import build_graph
from puna.protocol import Options
from puna.quant.types import GgmlType as T
from puna.runtime.memory.budget import MemoryBudget
from puna.runtime.memory.planner import plan_memory
from puna.runtime.model_spec import ModelSpec
from puna.system import MemoryLimit
from tests.convert.support import edit_json, edit_weights, list_stored_files, write_unpadded_model
from tests.support.interpreter import interpret_graph
from tests.support.llama_perplexity import score_with_llama_perplexity


def make_text(seed, length=1500):
    rng = np.random.default_rng(seed)
    return " ".join(rng.choice(["the", "river", "bank", "runs", "north", "of", "town", "slowly"], length))[:length]


@pytest.fixture(scope="module")
def wide_directory(tmp_path_factory):
    """A model whose rows are wide enough for K-quants."""
    return write_unpadded_model(tmp_path_factory.mktemp("wide") / "wide", hidden_size=256, intermediate_size=512)


@pytest.fixture
def text_path(tmp_path):
    (tmp_path / "text.txt").write_text(make_text(0))
    return tmp_path / "text.txt"


@pytest.fixture
def run_ok(run_cli):
    def run(*arguments):
        result = run_cli(*arguments)
        assert result.code == 0, result.err
        return result

    return run


def compute_divergence(source, tensors, tokens):
    """Return the mean KL divergence of `tensors` from `source`, by the NumPy interpreter."""
    graph = build_graph(source.metadata, source.tensors)
    logits = np.float64([interpret_graph(graph, weights, tokens) for weights in (source.tensors, tensors)])
    expected, actual = logits - np.logaddexp.reduce(logits, axis=2, keepdims=True)
    return (np.exp(expected) * (expected - actual)).sum(axis=1).mean()


def measure_held_out_divergence(directory, path):
    source = open_checkpoint(directory)
    return compute_divergence(source, open_checkpoint(path).tensors, source.tokenizer.encode(make_text(1, 200)))


def read_types(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors if len(tensor.shape) > 1}


def convert_to_experts(directory):
    """Turn the Llama in `directory` into a Mixtral with four experts."""
    edit_json(directory / "config.json", model_type="mixtral", architectures=["MixtralForCausalLM"])
    edit_json(directory / "config.json", num_local_experts=4, num_experts_per_tok=2)
    rng = np.random.default_rng(0)

    def change(weights):
        for layer in range(2):
            prefix = f"model.layers.{layer}"
            weights[f"{prefix}.block_sparse_moe.gate.weight"] = rng.standard_normal((4, 64), np.float32)
            for name, role in (("w1", "gate"), ("w2", "down"), ("w3", "up")):
                values = weights.pop(f"{prefix}.mlp.{role}_proj.weight")
                for expert in range(4):
                    weights[f"{prefix}.block_sparse_moe.experts.{expert}.{name}.weight"] = rng.permuted(values)

    edit_weights(directory, change)


@pytest.mark.parametrize("has_experts", [False, True])
def test_imatrix_matches_llama_imatrix_and_is_read_by_llama_quantize(
    run_ok, run_llama_cpp, model_directory, tmp_path, has_experts
):
    if has_experts:
        convert_to_experts(model_directory)
    model_path, text_path, expected_path, actual_path = (tmp_path / f"{name}.gguf" for name in "abcd")
    convert_model(str(model_directory), model_path)
    # Two whole windows, since llama-imatrix drops a partial one. Each of these characters is one token.
    text_path.write_text("".join(np.random.default_rng(0).choice(list("abcdfgklmopqrsuvwxyz"), 1024)))
    run_llama_cpp("imatrix", "-m", model_path, "-f", text_path, "-o", expected_path, "-c", 512, "-b", 512, "-t", 1)

    run_ok("imatrix", model_directory, actual_path, "--text", text_path)

    expected, actual = (
        {tensor.name: tensor.data.ravel() for tensor in gguf.GGUFReader(path).tensors}
        for path in (expected_path, actual_path)
    )
    assert any("_exps" in name for name in expected) == has_experts
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, rtol=0.05, atol=0.002 * values.max(), err_msg=name)
    run_llama_cpp("quantize", "--imatrix", actual_path, model_path, tmp_path / "out.gguf", "Q4_0", 1)
    run_ok("convert", model_path, tmp_path / "own.gguf", "-q", "q4_0", "--imatrix", actual_path)
    entry_count = gguf.GGUFReader(tmp_path / "out.gguf").fields["quantize.imatrix.entries_count"].contents()
    assert entry_count == len(actual) // 2


@pytest.mark.parametrize("segment_width", [4096, 256])
def test_calibration_halves_held_out_divergence(
    run_ok, wide_directory, text_path, tmp_path, monkeypatch, segment_width
):
    monkeypatch.setattr(statistics, "_MAX_SEGMENT_WIDTH", segment_width)
    text_path.write_text(make_text(0, 6000))  # several tokens per column, so that the Hessians are not damped much
    run_ok("convert", wide_directory, tmp_path / "plain.gguf", "-q", "q3_k_m")

    run_ok("convert", wide_directory, tmp_path / "calibrated.gguf", "-q", "q3_k_m", "--calibrate", text_path)

    assert read_types(tmp_path / "calibrated.gguf") == read_types(tmp_path / "plain.gguf")
    plain, calibrated = (
        measure_held_out_divergence(wide_directory, tmp_path / name) for name in ("plain.gguf", "calibrated.gguf")
    )
    assert calibrated < plain / 2


def test_calibration_generates_text_and_handles_experts(run_ok, model_directory, tmp_path):
    convert_to_experts(model_directory)
    paths = [tmp_path / "first.gguf", tmp_path / "second.gguf"]

    for path in paths:
        result = run_ok("convert", model_directory, path, "--target-size", "200K", "--calibration-tokens", 256)

    assert "generating text" in result.err
    assert paths[0].read_bytes() == paths[1].read_bytes()
    assert measure_held_out_divergence(model_directory, paths[0]) < 0.02


def test_predicted_divergence_matches_quantizing_one_tensor(base_directory):
    source = open_checkpoint(base_directory)
    tokens = np.random.default_rng(0).integers(3, 256, 256).tolist()
    names = [
        "token_embd.weight",
        "blk.0.attn_v.weight",
        "blk.0.ffn_down.weight",
        "blk.1.attn_q.weight",
        "output.weight",
    ]

    predictions = predict_divergences(LayerwiseModel(source), [tokens], dict.fromkeys(names, (T.Q4_0, T.Q5_0)), id)

    for name in names:
        quantized = source.tensors | {name: QuantizedTensor(name, source.tensors[name], T.Q5_0, None)}
        assert predictions[name][1] == pytest.approx(compute_divergence(source, quantized, tokens), rel=0.4), name


def test_one_dominant_column_does_not_make_two_bits_look_better_than_four():
    tensor = ArrayTensor(np.random.default_rng(0).standard_normal((64, 512)))
    importance = np.full((1, 512), 1e-6, np.float32)
    importance[0, 7] = 512

    four_bit_error, two_bit_error = _measure_errors("down", tensor, [T.Q4_0, T.Q2_K], importance)

    assert two_bit_error > 8 * four_bit_error


def test_allocation_spends_bytes_where_they_remove_the_most_divergence():
    tensors = dict.fromkeys("abc", ArrayTensor(np.zeros((2, 32))))
    candidates = dict.fromkeys("abc", (T.Q4_0, T.Q5_0, T.Q8_0))
    divergences = {"a": [16, 4, 0.06], "b": [1, 0.25, 0.004], "c": [0.01, 0.003, 0]}

    types = allocate_types(
        tensors, candidates, divergences, lambda types: sum(t.block_bytes for t in types.values()) < 76
    )

    assert types == {"a": T.Q8_0, "b": T.Q5_0, "c": T.Q4_0}


def test_target_size_is_met_and_runs_in_llama_cpp(run_ok, run_llama_cpp, wide_directory, text_path, tmp_path):
    run_ok("convert", wide_directory, tmp_path / "preset.gguf", "-q", "q4_k_m")
    size = (tmp_path / "preset.gguf").stat().st_size
    path = tmp_path / "sized.gguf"

    flags = ("--target-size", size, "--calibrate", text_path, "--tensor-type", "blk.0.attn_k=iq4_xs")
    run_ok("convert", wide_directory, path, *flags)

    assert 0.99 * size <= path.stat().st_size <= size
    assert read_types(path)["blk.0.attn_k.weight"] == "IQ4_XS"
    preset_divergence = measure_held_out_divergence(wide_directory, tmp_path / "preset.gguf")
    assert measure_held_out_divergence(wide_directory, path) < preset_divergence / 2
    log_likelihoods, _ = score_with_llama_perplexity(run_llama_cpp, path, text_path, 512)
    (result,) = json.loads(run_ok("eval", path, "--text", text_path, "--json").out)["models"]
    assert result["token_count"] == len(log_likelihoods)
    assert result["perplexity"] == pytest.approx(np.exp(-log_likelihoods.mean()), rel=0.01)


def test_auto_uses_q8_0_unless_memory_is_short(run_ok, run_cli, wide_directory, text_path, tmp_path, monkeypatch):
    def plan_file(name, free_bytes):
        return plan_memory(ModelSpec(open_checkpoint(tmp_path / name)), Options(), [MemoryLimit(free_bytes, "a limit")])

    run_ok("convert", wide_directory, tmp_path / "large.gguf", "-q", "auto")
    assert set(read_types(tmp_path / "large.gguf").values()) == {"Q8_0"}
    required_bytes = next(
        size for size in range(40_000_000, 10**8, 50_000) if plan_file("large.gguf", size).meets_targets
    )
    free_bytes = required_bytes - 500_000
    monkeypatch.setattr(MemoryBudget, "get_limits", lambda _: [MemoryLimit(int(free_bytes / 0.9), "a limit")])

    run_ok("convert", wide_directory, tmp_path / "small.gguf", "-q", "auto", "--calibrate", text_path)

    assert plan_file("small.gguf", free_bytes).meets_targets
    assert not plan_file("small.gguf", free_bytes - 100_000).meets_targets
    free_bytes = 10_000_000
    assert "no quantization runs" in run_cli("convert", wide_directory, tmp_path / "none.gguf", "-q", "auto").err


def test_first_matching_override_applies(run_ok, base_directory, tmp_path):
    overrides = ("--tensor-type", r"blk\.1\.ffn_up=IQ4_NL", "--tensor-type", "ffn_=q8_0")

    run_ok("convert", base_directory, tmp_path / "out.gguf", *overrides)

    types = read_types(tmp_path / "out.gguf")
    assert [types[f"blk.1.{role}.weight"] for role in ("ffn_up", "ffn_down", "attn_q")] == ["IQ4_NL", "Q8_0", "F32"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--calibrate", "--calibrate requires a quantized type"),
        ("-q q4_0 --calibrate missing.txt", "missing.txt: cannot read it"),
        ("-q q4_0 --calibrate --imatrix other.gguf", "Remove it or --imatrix"),
        ("-q q4_0 --calibration-tokens 100", "requires --calibrate"),
        ("-q q4_0 --target-size 1M", "Remove -q"),
        ("--target-size big", "is not a size"),
        ("--target-size 10K", "the smallest file for this model has"),
        ("--tensor-type attn_v", "is not PATTERN=TYPE"),
        ("--tensor-type (=q8_0", "not a regular expression"),
        ("--tensor-type attn_x=q8_0", "matches no matrix"),
        ("--tensor-type attn_v=q4_k", "needs a multiple of 256"),
    ],
)
def test_invalid_options_store_nothing(run_cli, base_directory, flags, message):
    result = run_cli("create", "made", "--from", base_directory, *flags.split())

    assert result.code == 1 and message in result.err
    assert not list_stored_files()


def test_missing_output_directory_is_reported_before_calibration(run_cli, base_directory, text_path, tmp_path):
    result = run_cli("convert", base_directory, tmp_path / "missing/out.gguf", "-q", "q4_0", "--calibrate", text_path)

    assert result.code == 1 and "out.gguf: cannot write it" in result.err
    assert "calibrating" not in result.err


def test_calibration_without_effect_is_noted(run_ok, base_directory, text_path, tmp_path):
    result = run_ok("convert", base_directory, tmp_path / "out.gguf", "-q", "q8_0", "--calibrate", text_path)

    assert "--calibrate has no effect" in result.err


def test_sensitivity_is_measured_beyond_a_shared_system_prompt():
    samples = [[1] * 500 + [reply_token] * 30 for reply_token in range(2, 6)]

    assert [tokens[-30:] for tokens in _select_probe_samples(samples)] == [tokens[-30:] for tokens in samples]


@pytest.mark.parametrize(("preset", "is_large"), [("q8_0", False), ("q2_k", True)])
def test_create_reports_the_cost_that_eval_measures(run_ok, wide_directory, preset, is_large):
    log = run_ok("create", "made", "--from", wide_directory, "-q", preset).err

    evaluation = run_ok("eval", "made", "--reference", wide_directory, "--max-tokens", 512, "--json")
    expected = json.loads(evaluation.out)["models"][0]["kl_divergence"]
    assert float(re.search(r"quantization: KL divergence (\S+)", log)[1]) == pytest.approx(expected, rel=0.3, abs=1e-4)
    assert ("Add --calibrate" in log) == is_large
    assert "quantization:" not in run_ok("create", "made", "--from", wide_directory, "-q", preset, "--no-trial").err
