"""Weights are verified while they load, by checksum and by the corruption scan."""

import hashlib
import json
import random
import struct
from pathlib import Path

import pytest

from puna.checkpoint import open_checkpoint
from puna.checkpoint.integrity.verify import enable_verification, verify_unread_tensors
from puna.errors import ModelFileError
from puna.formats.gguf import read_gguf
from puna.formats.safetensors import read_safetensors
from puna.store import ModelConfig, ModelName, ResolvedModel, Store, open_store_writer
from tests.support.corruption import flip_tensor_bit, overwrite_tensor_bytes
from tests.support.tiny import write_tiny_directory

UP = "blk.1.ffn_up.weight"


def load_weights(path):
    """Read every tensor in chunks, as a `ModelRunner` does."""
    checkpoint = enable_verification(open_checkpoint(path))
    for tensor in checkpoint.tensors.values():
        for _ in tensor.iterate_chunks(16):
            pass
    verify_unread_tensors(checkpoint)


def test_bit_flip_in_any_checksummed_tensor_is_rejected(checksummed_gguf, tmp_path):
    load_weights(checksummed_gguf)
    rng = random.Random(0)
    for name, info in read_gguf(checksummed_gguf).tensor_infos.items():
        for offset in (0, rng.randrange(info.nbytes), info.nbytes - 1):
            with pytest.raises(ModelFileError, match=f"bad.gguf: tensor {name} is corrupt"):
                load_weights(flip_tensor_bit(checksummed_gguf, tmp_path / "bad.gguf", name, offset, rng.randrange(8)))


def test_reading_one_row_verifies_the_whole_tensor(checksummed_gguf, tmp_path):
    checkpoint = open_checkpoint(flip_tensor_bit(checksummed_gguf, tmp_path / "bad.gguf", UP, 50_009))
    with pytest.raises(ModelFileError, match="--reseal"):
        checkpoint.tensors[UP].read(0, 1)


def test_scan_error_names_puna_verify(q8_gguf, tmp_path, monkeypatch):
    corrupt_path = overwrite_tensor_bytes(q8_gguf, tmp_path / "bad.gguf", UP, 34 * 100, struct.pack("<e", float("nan")))
    with pytest.raises(ModelFileError, match=f"{UP} is corrupt: a scale in row 12 .*PUNA_VERIFY=0"):
        load_weights(corrupt_path)
    monkeypatch.setenv("PUNA_VERIFY", "0")
    load_weights(corrupt_path)


def test_hf_directory_is_scanned(tmp_path):
    file = write_tiny_directory(tmp_path) / "model.safetensors"
    with file.open("r+b") as out:
        out.seek(read_safetensors(file)["model.layers.1.mlp.up_proj.weight"].offset)
        out.write(struct.pack("<f", float("inf")))
    with pytest.raises(ModelFileError, match=f"model.safetensors: tensor {UP}"):
        load_weights(tmp_path)


def test_a_stored_blob_gets_checksums_at_its_first_load(q8_gguf, tmp_path, monkeypatch):
    monkeypatch.setenv("PUNA_MODELS", str(tmp_path))
    digest = hashlib.sha256(q8_gguf.read_bytes()).hexdigest()
    blob = tmp_path / "blobs" / f"sha256-{digest}"
    blob.parent.mkdir()
    blob.write_bytes(q8_gguf.read_bytes())
    load_weights(blob)
    assert Store().get_checksum_path(f"sha256:{digest}").exists()

    with pytest.raises(ModelFileError, match=UP):
        load_weights(flip_tensor_bit(q8_gguf, blob, UP, 9))


def test_blob_corrupted_before_first_load_is_rejected_until_restored(q8_gguf, tmp_path, monkeypatch):
    monkeypatch.setenv("PUNA_MODELS", str(tmp_path))
    blob = tmp_path / "blobs" / f"sha256-{hashlib.sha256(q8_gguf.read_bytes()).hexdigest()}"
    blob.parent.mkdir()
    flip_tensor_bit(q8_gguf, blob, UP, 9)
    for _ in range(2):
        with pytest.raises(ModelFileError, match=f"{blob.name} is corrupt: its SHA-256 does not match"):
            load_weights(blob)

    blob.write_bytes(q8_gguf.read_bytes())
    load_weights(blob)


@pytest.mark.parametrize(("loaded_before", "expected_name"), [(True, f"tensor {UP}"), (False, "model.safetensors")])
def test_bit_flip_in_stored_directory_is_rejected(tmp_path, monkeypatch, run_cli, loaded_before, expected_name):
    monkeypatch.setenv("PUNA_MODELS", str(tmp_path / "store"))
    resolved_model = ResolvedModel(name="pulled", weights=str(write_tiny_directory(tmp_path / "source")))
    with open_store_writer(Store()) as writer:
        directory = Path(
            Store().resolve_model(writer.save_model(ModelName.parse("pulled"), resolved_model, ModelConfig())).weights
        )
    if loaded_before:
        load_weights(directory)
    file = directory / "model.safetensors"
    data = bytearray(file.read_bytes())
    data[read_safetensors(file)["model.layers.1.mlp.up_proj.weight"].offset] ^= 1
    file.write_bytes(data)

    with pytest.raises(ModelFileError, match=f"{expected_name} is corrupt"):
        load_weights(directory)
    assert expected_name in run_cli("check", "pulled").out
    assert f"tensor {UP}: 1 of" in run_cli("diff", "pulled", tmp_path / "source").out


def test_checksummed_file_requantized_by_llama_cpp_loads(checksummed_gguf, tmp_path, run_llama_cpp, run_cli):
    run_llama_cpp("quantize", "--allow-requantize", checksummed_gguf, tmp_path / "q4.gguf", "Q4_K_M", 1)
    load_weights(tmp_path / "q4.gguf")
    result = run_cli("check", tmp_path / "q4.gguf")
    assert result.code == 0
    assert "stale" in result.out


@pytest.mark.parametrize("kind", ["nan-scale", "zeroed-run", "foreign-bytes", "truncated"])
def test_corrupt_real_models_are_rejected(cases_directory, kind, run_cli):
    file = cases_directory / "damaged" / f"{kind}.gguf"
    expected_name = json.loads((cases_directory / "expected.json").read_text())["damaged"].get(kind, file.name)
    with pytest.raises(ModelFileError, match=expected_name):
        load_weights(file)
    result = run_cli("check", file)
    assert result.code == 1
    assert expected_name in result.out
