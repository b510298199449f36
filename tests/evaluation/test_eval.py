import json
import re

import numpy as np
import pytest

from puna.checkpoint import open_checkpoint
from puna.convert.convert import convert_model
from tests.convert.support import compute_logits, load_reference_model, write_scripted_model, write_unpadded_model
from tests.support.llama_perplexity import score_with_llama_perplexity
from tests.support.tiny import write_tiny_directory

TEXT = " ".join(f"Line {index} of the text is in the file." for index in range(12))
MESSAGES = [
    {"role": "user", "content": "Name a color."},
    {"role": "assistant", "content": "Green."},
    {"role": "user", "content": "And another?"},
    {"role": "assistant", "content": "The next is blue."},
]


@pytest.fixture
def run_eval(run_cli):
    def run(*arguments):
        result = run_cli("eval", *arguments, "--json")
        assert result.code == 0, result.err
        return json.loads(result.out)

    return run


@pytest.fixture
def text_path(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


@pytest.fixture(scope="module")
def quantized_path(base_directory):
    path = base_directory.with_name("q4_0.gguf")
    convert_model(str(base_directory), path, quantize="q4_0")
    return path


def compute_log_probabilities(path, windows):
    checkpoint = open_checkpoint(path)
    logits = np.concatenate([compute_logits(checkpoint, window)[32:-1] for window in windows]).astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def test_metrics_match_their_definitions(run_eval, base_directory, text_path, tmp_path):
    other_directory = write_unpadded_model(tmp_path / "other", rope_theta=5000.0)
    tokens = open_checkpoint(base_directory).tokenizer.encode(TEXT)
    windows = [tokens[start : start + 64] for start in range(0, len(tokens) - 63, 64)]
    targets = [token for window in windows for token in window[33:]]
    reference, other = (compute_log_probabilities(path, windows) for path in (base_directory, other_directory))
    divergences = (np.exp(reference) * (reference - other)).sum(axis=1)

    output = run_eval(
        other_directory, base_directory, "--reference", base_directory, "--text", text_path, "--context", 64
    )

    result, identical = output["models"]
    assert result["token_count"] == len(targets)
    assert result["perplexity"] == pytest.approx(np.exp(-other[range(len(targets)), targets].mean()), rel=1e-3)
    assert result["kl_divergence"] == pytest.approx(divergences.mean(), rel=0.01)
    assert result["kl_divergence_error"] == pytest.approx(divergences.std(ddof=1) / len(targets) ** 0.5, rel=0.01)
    assert result["kl_divergence_p99"] == pytest.approx(np.percentile(divergences, 99), rel=0.01)
    is_agreed = reference.argmax(axis=1) == other.argmax(axis=1)
    assert result["top1_agreement"] == pytest.approx(is_agreed.mean(), abs=0.015)
    assert result["disagreements"][0]["kl_divergence"] == pytest.approx(divergences[~is_agreed].max(), rel=0.02)
    assert identical["kl_divergence"] < 1e-6
    assert (identical["top1_agreement"], identical["disagreements"]) == (1, [])
    assert identical["perplexity"] == output["reference"]["perplexity"]


def test_chat_perplexity_matches_transformers_on_assistant_tokens(run_eval, base_directory, tmp_path):
    import torch
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(base_directory)
    text = tokenizer.apply_chat_template(MESSAGES, tokenize=False)
    replies = [range(*match.span(1)) for match in re.finditer(r"assistant\n(.*?<\|im_end\|>)", text)]
    encoding = tokenizer(text, return_offsets_mapping=True)
    is_scored = torch.tensor([[any(start in reply for reply in replies) for start, _ in encoding.offset_mapping]])
    token_ids = torch.tensor([encoding.input_ids])
    loss = load_reference_model(base_directory)(token_ids, labels=token_ids.where(is_scored, -100)).loss
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": MESSAGES}))

    (result,) = run_eval(base_directory, "--text", tmp_path / "chats.jsonl")["models"]

    assert result["token_count"] == is_scored.sum()
    assert result["perplexity"] == pytest.approx(loss.exp().item(), rel=1e-3)
    assert result["kl_divergence"] is None


def test_results_match_llama_perplexity(run_eval, run_llama_cpp, base_directory, quantized_path, text_path, tmp_path):
    source_path = tmp_path / "f32.gguf"
    convert_model(str(base_directory), source_path)
    text_path.write_text(TEXT * 3)
    _, reference = score_with_llama_perplexity(run_llama_cpp, source_path, text_path, 256)
    log_likelihoods, quantized = score_with_llama_perplexity(run_llama_cpp, quantized_path, text_path, 256)
    perplexity = np.exp(-log_likelihoods.mean())
    divergences = (np.exp(reference) * (reference - quantized)).sum(axis=1)
    root_count = len(divergences) ** 0.5

    output = run_eval(quantized_path, "--reference", source_path, "--text", text_path, "--context", 256)

    (result,) = output["models"]
    assert result["token_count"] == len(log_likelihoods)
    assert result["perplexity"] == pytest.approx(perplexity, rel=0.005)
    assert result["perplexity_error"] == pytest.approx(perplexity * log_likelihoods.std(ddof=1) / root_count, rel=0.02)
    assert result["kl_divergence"] == pytest.approx(divergences.mean(), abs=2 * divergences.std(ddof=1) / root_count)


def test_generated_text_is_the_references_replies(run_eval, base_directory, tmp_path):
    scripted_directory = write_scripted_model(tmp_path / "scripted")

    output = run_eval(base_directory, "--reference", scripted_directory, "--max-tokens", 128)

    assert output["reference"]["perplexity"] == pytest.approx(1, abs=0.01)
    assert {entry["reference_token"] for entry in output["models"][0]["disagreements"]} <= {"o", "k", "<|im_end|>"}
    assert output["models"][0]["kl_divergence"] > 1


def test_table_has_a_row_per_model_and_notes_the_token_limit(run_cli, base_directory, quantized_path, text_path):
    result = run_cli("eval", quantized_path, "--reference", base_directory, "--text", text_path, "--max-tokens", 100)

    header, reference_row, row = result.out.splitlines()[:3]
    assert "KL DIVERGENCE" in header and reference_row.endswith("reference")
    assert re.match(rf"{re.escape(str(quantized_path))} +\d+ KB +100 ", row)
    assert "only the first 100 tokens are scored" in result.err


def test_another_vocabulary_is_compared_only_by_perplexity(run_cli, run_eval, base_directory, text_path, tmp_path):
    other_directory = write_tiny_directory(tmp_path / "other")

    result = run_cli("eval", other_directory, "--reference", base_directory)

    assert result.code == 1 and "it has 320 tokens, not 263" in result.err
    assert len(run_eval(other_directory, base_directory, "--text", text_path)["models"]) == 2


def test_text_with_nothing_to_score_is_rejected(run_cli, base_directory, text_path):
    text_path.write_text("a")
    assert "no token can be scored" in run_cli("eval", base_directory, "--text", text_path).err
