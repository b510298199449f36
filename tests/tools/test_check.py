"""`puna check` and `puna diff`."""

import hashlib
import json
import shutil

import numpy as np
import pytest

from puna.formats.gguf import MetadataValue, read_gguf
from puna.formats.tensor import ArrayTensor
from puna.store import ModelName, ResolvedModel, Store, ignore_progress, open_store_writer
from puna.store.details import build_config_from_weights
from tests.support.corruption import flip_tensor_bit, overwrite_tensor_bytes, rewrite_gguf
from tests.support.tiny import CHAT_TEMPLATE, write_tiny_directory

UP = "blk.1.ffn_up.weight"


@pytest.fixture
def run_check(run_cli):
    def run(*arguments):
        result = run_cli("check", "--json", *arguments)
        (check_result,) = json.loads(result.out)
        assert result.code == (0 if check_result["ok"] else 1)
        return check_result

    return run


@pytest.fixture
def store(q8_gguf, tmp_path, monkeypatch):
    monkeypatch.setenv("PUNA_MODELS", str(tmp_path / "store"))
    resolved_model = ResolvedModel(name="mine", weights=str(q8_gguf), template="{{ .Prompt }} and then")
    with open_store_writer(Store(), ignore_progress) as writer:
        writer.save_model(ModelName.parse("mine"), resolved_model, build_config_from_weights(q8_gguf))
    return Store()


def test_valid_file_lists_unverified_claims(q8_gguf, checksummed_gguf, run_check):
    plain = run_check(q8_gguf)
    checksummed = run_check(checksummed_gguf)

    assert (plain["damage"], plain["warnings"], checksummed["damage"], checksummed["warnings"]) == ([], [], [], [])
    assert plain["sha256"] == {str(q8_gguf): hashlib.sha256(q8_gguf.read_bytes()).hexdigest()}
    assert "no checksum" in plain["unproved"][0]
    assert "21 of 21 tensors match their checksums" in checksummed["proved"]


def test_content_digest_depends_only_on_content(q8_gguf, checksummed_gguf, tmp_path, run_cli, run_check):
    run_cli("split", q8_gguf, tmp_path / "part", "--max-tensors", 8)
    same = [q8_gguf, checksummed_gguf, tmp_path, tmp_path / "part-00002-of-00003.gguf"]
    assert len({run_check(path)["content_digest"] for path in same}) == 1

    flipped = flip_tensor_bit(q8_gguf, tmp_path / "flipped.gguf", UP, 9)
    renamed = rewrite_gguf(q8_gguf, tmp_path / "renamed.gguf", {"general.name": "other"})
    assert len({run_check(path)["content_digest"] for path in (q8_gguf, flipped, renamed)}) == 3


def test_every_corrupt_tensor_is_named(checksummed_gguf, tmp_path, run_check):
    corrupt_path = flip_tensor_bit(checksummed_gguf, tmp_path / "bad.gguf", UP, 9)
    overwrite_tensor_bytes(corrupt_path, corrupt_path, "blk.0.attn_q.weight", 1000, bytes(20_000))

    errors = "\n".join(run_check(corrupt_path)["damage"])

    assert f"{UP} is corrupt: its bytes do not match" in errors
    assert "blk.0.attn_q.weight is corrupt: rows 3 to 77" in errors


def test_published_sha256_is_compared(q8_gguf, tmp_path, run_cli, run_check):
    published = hashlib.sha256(q8_gguf.read_bytes()).hexdigest()

    assert run_check(q8_gguf, "--sha256", published.upper())["unproved"] == []
    assert not run_check(flip_tensor_bit(q8_gguf, tmp_path / "bad.gguf", UP, 9), "--sha256", published)["ok"]
    assert "64 hex digits" in run_cli("check", q8_gguf, "--sha256", "abc").err


def test_wrong_shape_is_error_and_unknown_family_is_not(q8_gguf, tmp_path, run_check):
    misshapen = rewrite_gguf(q8_gguf, tmp_path / "a.gguf", tensors={UP: ArrayTensor(np.ones((64, 256)))})
    unknown = run_check(rewrite_gguf(q8_gguf, tmp_path / "b.gguf", {"general.architecture": "novel"}))

    assert UP in run_check(misshapen)["damage"][0]
    assert unknown["ok"]
    assert "novel" in unknown["unproved"][0]


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"eos_token_id": 0}, "ends a turn with <|im_end|>, but the stop token (EOS) is <|endoftext|>"),
        ({"bos_token_id": 0, "add_bos_token": True}, "doubled BOS"),
    ],
)
def test_chat_template_problems_are_reported(q8_gguf, tmp_path, run_check, changes, expected_message):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    metadata["tokenizer.chat_template"] = "{{ bos_token }}" + CHAT_TEMPLATE

    check_result = run_check(rewrite_gguf(q8_gguf, tmp_path / "variant.gguf", metadata))

    assert check_result["ok"]
    assert expected_message in check_result["warnings"][0]


def test_duplicate_key_is_reported(q8_gguf, tmp_path, run_check):
    check_result = run_check(
        rewrite_gguf(
            q8_gguf,
            tmp_path / "twice.gguf",
            duplicate_entries=[("general.architecture", MetadataValue.encode("llama"))],
        )
    )
    assert check_result["ok"]
    assert "general.architecture" in check_result["warnings"][0]


@pytest.mark.parametrize("kept_bytes", [2000, 700_000, -100])
def test_truncated_file_is_reported(q8_gguf, tmp_path, run_check, run_cli, kept_bytes, monkeypatch):
    monkeypatch.setenv("PUNA_MODELS", str(tmp_path / "store"))
    truncated_path = tmp_path / "truncated.gguf"
    truncated_path.write_bytes(q8_gguf.read_bytes()[:kept_bytes])
    expected_texts = ["incomplete", f"{truncated_path.stat().st_size:,}"]
    if kept_bytes != 2000:
        truncated_tensor = next(
            name for name, info in read_gguf(q8_gguf).tensor_infos.items() if info.end > truncated_path.stat().st_size
        )
        expected_texts += [f"{q8_gguf.stat().st_size:,}", truncated_tensor]

    for message in (run_check(truncated_path)["damage"][0], run_cli("create", "cut", "--from", truncated_path).err):
        assert all(text in message for text in expected_texts), message
    assert not list((tmp_path / "store").glob("blobs/*"))


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [
        (b"<!DOCTYPE html><html>", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"", "empty"),
        (b"tjgg\3\0\0\0", "GGML"),
        (b"\2\0\0\0\0\0\0\0{}", "safetensors"),
    ],
)
def test_non_gguf_file_type_is_identified(tmp_path, run_check, data, expected_message):
    (tmp_path / "model.gguf").write_bytes(data)
    assert expected_message in run_check(tmp_path / "model.gguf")["damage"][0]


def test_other_extension_padding_and_alignment_are_valid(q8_gguf, tmp_path, run_check):
    changes = {"metadata": {"general.type": "imatrix"}, "tensors": {"extra": ArrayTensor(np.arange(3.0))}}
    assert run_check(shutil.copy(q8_gguf, tmp_path / "model.bin"))["ok"]
    assert run_check(rewrite_gguf(q8_gguf, tmp_path / "wide.gguf", {"general.alignment": 64}))["ok"]
    padded, unpadded = (
        run_check(rewrite_gguf(q8_gguf, tmp_path / "variant.gguf", **changes, pad_end=pad)) for pad in (True, False)
    )
    assert padded["ok"]
    assert padded["content_digest"] == unpadded["content_digest"]


def test_directory_and_weight_file_are_checked(tmp_path, run_check):
    weights = write_tiny_directory(tmp_path) / "model.safetensors"
    assert list(run_check(tmp_path)["sha256"]) == [str(weights)]
    assert run_check(tmp_path)["ok"]

    weights.write_bytes(weights.read_bytes()[:-4] + b"\xff" * 4)
    assert "not a finite number" in run_check(tmp_path)["damage"][0]
    assert "not a finite number" in run_check(weights)["damage"][0]


def test_directory_of_unknown_family_is_scanned(tmp_path, run_check):
    weights = write_tiny_directory(tmp_path, model_type="novel") / "model.safetensors"
    check_result = run_check(tmp_path)
    assert check_result["ok"]
    assert "novel" in check_result["unproved"][0]

    weights.write_bytes(weights.read_bytes()[:-4] + b"\xff" * 4)
    assert "not a finite number" in run_check(tmp_path)["damage"][0]


def test_each_gguf_in_directory_with_config_is_checked(q8_gguf, f32_gguf, tmp_path, run_cli):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    copies = [shutil.copy(file, tmp_path) for file in (f32_gguf, q8_gguf)]

    check_result = json.loads(run_cli("check", "--json", tmp_path).out)

    assert [(result["target"], result["ok"]) for result in check_result] == [(copy, True) for copy in copies]


def test_failed_target_does_not_stop_other_checks(q8_gguf, run_cli):
    result = run_cli("check", "--json", "absent.gguf", q8_gguf)
    assert result.code == 1
    assert [check_result["ok"] for check_result in json.loads(result.out)] == [False, True]


def test_valid_stored_model_is_fully_verified(store, run_check):
    for check_result in (run_check(), run_check("mine")):
        assert (check_result["damage"], check_result["unproved"]) == ([], [])


@pytest.mark.parametrize("label", ["model", "template"])
@pytest.mark.parametrize("corruption", ["zeros", "missing"])
def test_corrupt_layer_is_named_with_its_model(store, run_check, label, corruption):
    layer = next(layer for layer in store.get_model("mine").manifest.blobs if layer.label == label)
    blob = store.find_blob(layer.digest)
    data = blob.read_bytes()
    half = layer.size // 2
    blob.unlink()
    if corruption == "zeros":
        blob.write_bytes(data[:half] + bytes(layer.size - half))

    for check_result in (run_check(), run_check("mine")):
        assert f"mine:latest: its {label} layer, {layer.digest}" in check_result["damage"][0]


def test_a_flipped_bit_in_a_stored_model_is_traced_to_its_tensor(store, q8_gguf, run_check, tmp_path):
    assert run_check("mine")["ok"]
    flip_tensor_bit(q8_gguf, tmp_path / "bad", UP, 9).replace(store.resolve_model(store.get_model("mine")).weights)
    assert UP in run_check("mine")["damage"][1]


def test_diff_names_what_differs(q8_gguf, checksummed_gguf, tmp_path, run_cli):
    changed = rewrite_gguf(q8_gguf, tmp_path / "b.gguf", {"llama.context_length": 99}, {"new": ArrayTensor(np.ones(4))})
    result = run_cli("diff", q8_gguf, flip_tensor_bit(changed, changed, UP, 272 * 5 + 9))

    assert result.code == 1
    assert result.out.splitlines() == [
        "metadata llama.context_length: 2048 in A, 99 in B",
        f"tensor {UP}: 1 of 139,264 bytes differs, in row 5",
        "tensor new: only in B",
    ]
    run_cli("split", checksummed_gguf, tmp_path / "part", "--max-tensors", 8)
    assert run_cli("diff", q8_gguf, tmp_path / "part-00003-of-00003.gguf").code == 0


def test_diff_accepts_directories_and_stored_models(f32_gguf, q8_gguf, store, run_cli):
    assert run_cli("diff", f32_gguf, f32_gguf.with_suffix(".source")).code == 0
    assert run_cli("diff", "mine", q8_gguf).out.startswith("Modelfile template")


def test_diff_locates_bit_flip_in_real_model(cases_directory, run_cli):
    (line,) = run_cli(
        "diff", cases_directory / "gguf/finetune.gguf", cases_directory / "damaged/one-bit.gguf"
    ).out.splitlines()
    assert json.loads((cases_directory / "expected.json").read_text())["damaged"]["one-bit"] in line


def test_adapter_directory_is_checked_without_base(f32_gguf, tmp_path, run_check):
    from safetensors.numpy import save_file

    config = {"peft_type": "LORA", "r": 2, "base_model_name_or_path": str(f32_gguf.with_suffix(".source"))}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    name = "base_model.model.model.layers.0.mlp.up_proj.lora_A.weight"
    save_file({name: np.full((2, 256), np.nan, np.float32)}, tmp_path / "adapter_model.safetensors")

    assert name in run_check(tmp_path)["damage"][0]


def test_diff_compares_two_adapters(tmp_path, run_cli):
    from safetensors.numpy import save_file

    for alpha in (1, 2):
        directory = tmp_path / str(alpha)
        directory.mkdir()
        (directory / "adapter_config.json").write_text(json.dumps({"r": 2, "lora_alpha": alpha}))
        save_file({"up.lora_A.weight": np.float32([[0, 0], [0, 2 * alpha]])}, directory / "adapter_model.safetensors")

    assert run_cli("diff", tmp_path / "1", tmp_path / "2").out.splitlines() == [
        "metadata lora_alpha: '1' in A, '2' in B",
        "tensor up.lora_A.weight: 1 of 16 bytes differs, in row 1",
    ]
