"""`puna repair`, with the gguf package as the strict reader."""

import gguf
import numpy as np
import pytest

from puna.formats.gguf import MetadataValue, ValueType, read_gguf
from puna.quant.types import GgmlType
from tests.support.corruption import (
    dequantize_reference,
    flip_tensor_bit,
    overwrite_tensor_bytes,
    quantize_reference,
    rewrite_gguf,
    write_q8_0_copy,
)
from tests.support.tiny import write_tiny_gguf

UP = "blk.1.ffn_up.weight"
EOS = "tokenizer.ggml.eos_token_id"


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "out.gguf"


def read_reference_metadata(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


def test_duplicate_and_stale_keys_are_removed(q8_gguf, tmp_path, output_path, run_cli):
    stale = {"split.no": 0, "split.count": 3, "split.tensors.count": 21}
    corrupt_path = rewrite_gguf(
        q8_gguf, tmp_path / "bad.gguf", stale, duplicate_entries=[(EOS, MetadataValue.encode(2))]
    )
    with pytest.raises(KeyError):
        read_reference_metadata(corrupt_path)

    assert EOS in run_cli("repair", corrupt_path, output_path).out
    assert output_path.read_bytes() == q8_gguf.read_bytes()


def test_duplicate_key_keeps_consistent_value(q8_gguf, tmp_path, output_path, run_cli):
    corrupt_path = rewrite_gguf(
        q8_gguf, tmp_path / "bad.gguf", {EOS: 100}, duplicate_entries=[(EOS, MetadataValue.encode(2))]
    )
    run_cli("repair", corrupt_path, output_path)
    assert output_path.read_bytes() == q8_gguf.read_bytes()


def test_ambiguous_duplicate_key_requires_set(q8_gguf, tmp_path, output_path, run_cli):
    corrupt_path = rewrite_gguf(
        q8_gguf, tmp_path / "bad.gguf", duplicate_entries=[("llama.context_length", MetadataValue.encode(512))]
    )

    assert "--set llama.context_length=VALUE" in run_cli("repair", corrupt_path, output_path).err
    run_cli("repair", corrupt_path, output_path, "--set", "llama.context_length=512")
    assert read_reference_metadata(output_path)["llama.context_length"] == 512


def test_wrong_eos_token_is_repaired(q8_gguf, tmp_path, output_path, run_cli):
    run_cli("repair", rewrite_gguf(q8_gguf, tmp_path / "bad.gguf", {EOS: 0}), output_path)

    assert read_reference_metadata(output_path)[EOS] == 2
    assert read_reference_metadata(output_path)[f"{EOS}s"] == [0, 2]
    assert "warning" not in run_cli("check", output_path).out


@pytest.mark.parametrize("kind", ["flipped", "zeroed", "cut"])
@pytest.mark.parametrize("source", ["q8_gguf", "checksummed_gguf"])
def test_corrupt_tensors_are_replaced_from_split_set(request, tmp_path, output_path, run_cli, kind, source):
    reference_path = request.getfixturevalue(source)
    corrupt_path = tmp_path / "bad.gguf"
    run_cli("split", reference_path, tmp_path / "part", "--max-tensors", 8)
    if kind == "flipped":
        flip_tensor_bit(reference_path, corrupt_path, UP, 9)
    elif kind == "zeroed":
        overwrite_tensor_bytes(reference_path, corrupt_path, UP, 100_000, bytes(60_000))
    else:
        corrupt_path.write_bytes(reference_path.read_bytes()[: read_gguf(reference_path).tensor_infos[UP].offset + 5])

    flags = ("--overwrite", UP) if (kind, source) == ("flipped", "q8_gguf") else ()  # Only a checksum shows a bit flip.

    assert (
        f"took {UP}"
        in run_cli("repair", corrupt_path, output_path, "--from", tmp_path / "part-00001-of-00003.gguf", *flags).out
    )
    assert output_path.read_bytes() == reference_path.read_bytes()


@pytest.mark.parametrize("reference_fixture", ["q8_gguf", "checksummed_gguf"])
def test_a_difference_without_provable_corruption_is_never_overwritten_by_default(
    request, q8_gguf, tmp_path, output_path, run_cli, reference_fixture
):
    reference_path = request.getfixturevalue(reference_fixture)
    down = "blk.0.ffn_down.weight"
    tuned = flip_tensor_bit(q8_gguf, tmp_path / "tuned.gguf", down, 9)
    corrupt = overwrite_tensor_bytes(tuned, tmp_path / "corrupt.gguf", UP, 0, b"\xff\xff")

    for flags in ((), ("--overwrite", "blk.1.*")):
        error = run_cli("repair", corrupt, output_path, "--from", reference_path, *flags).err
        assert f"show no corruption: {down}." in error
        assert not output_path.exists()

    changes = run_cli("repair", corrupt, output_path, "--from", reference_path, "--reseal").out
    assert f"took {UP}" in changes and f"kept {down}" in changes
    assert run_cli("diff", tuned, output_path).code == 0

    run_cli("repair", corrupt, tmp_path / "base.gguf", "--from", reference_path, "--overwrite", "*")
    assert (tmp_path / "base.gguf").read_bytes() == q8_gguf.read_bytes()


def test_overwrite_needs_a_good_copy_and_a_matching_tensor(q8_gguf, output_path, run_cli):
    assert "Specify it with --from" in run_cli("repair", q8_gguf, output_path, "--overwrite", "*").err
    assert "no tensor" in run_cli("repair", q8_gguf, output_path, "--from", q8_gguf, "--overwrite", "typo").err
    assert not output_path.exists()


@pytest.mark.parametrize("source", ["q8_gguf", "checksummed_gguf"])
def test_different_model_is_rejected_as_reference(request, tmp_path, output_path, run_cli, source):
    other = write_tiny_gguf(tmp_path / "other.gguf", seed=1, hidden_size=256, intermediate_size=512)
    corrupt_path = overwrite_tensor_bytes(request.getfixturevalue(source), tmp_path / "bad.gguf", UP, 0, b"\xff\xff")

    assert (
        "is not a copy of"
        in run_cli("repair", corrupt_path, output_path, "--from", write_q8_0_copy(other, tmp_path / "q8.gguf")).err
    )
    assert not output_path.exists()


def test_reseal_accepts_edit_but_not_corruption(checksummed_gguf, tmp_path, output_path, run_cli):
    broken = overwrite_tensor_bytes(checksummed_gguf, tmp_path / "broken.gguf", UP, 0, b"\xff\xff")
    assert UP in run_cli("repair", broken, output_path, "--reseal").err

    edited = flip_tensor_bit(checksummed_gguf, tmp_path / "edited.gguf", UP, 9)
    assert "--reseal" in run_cli("repair", edited, output_path).err
    run_cli("repair", edited, output_path, "--reseal")
    assert "21 of 21 tensors match" in run_cli("check", output_path).out
    assert run_cli("diff", edited, output_path).code == 0


def test_set_keeps_types_and_normalizes_bom_and_crlf(q8_gguf, tmp_path, output_path, run_cli):
    (tmp_path / "a template").write_bytes(b"\xef\xbb\xbfone\r\ntwo")
    edits = ["llama.rope.freq_base=500000", "general.name=a=b", "x.flag=True", "x.list=[1,2]"]
    edits.append(f"tokenizer.chat_template=@{tmp_path / 'a template'}")

    assert run_cli("repair", q8_gguf, output_path, *(word for edit in edits for word in ("--set", edit))).code == 0

    assert [read_reference_metadata(output_path)[edit.partition("=")[0]] for edit in edits] == [
        500000,
        "a=b",
        True,
        [1, 2],
        "one\ntwo",
    ]
    assert read_gguf(output_path).metadata.get_encoded("llama.rope.freq_base").type is ValueType.FLOAT32


@pytest.mark.parametrize("edit", ["no equals sign", f"{EOS}=-1", f"{EOS}=two", f"{EOS}=1.5", "general.alignment=7"])
def test_invalid_set_value_is_rejected(q8_gguf, output_path, run_cli, edit):
    assert edit.partition("=")[0] in run_cli("repair", q8_gguf, output_path, "--set", edit).err
    assert not output_path.exists()


@pytest.mark.parametrize("type", [GgmlType.F16, GgmlType.BF16], ids=lambda type: type.name)
def test_16_bit_norms_pass_check_and_are_widened(q8_gguf, tmp_path, output_path, run_cli, type):
    norms = {
        name: dequantize_reference(tensor)
        for name, tensor in read_gguf(q8_gguf).tensors.items()
        if tensor.row_count == 1
    }
    half_norms = {name: quantize_reference(values, type) for name, values in norms.items()}
    assert run_cli("check", rewrite_gguf(q8_gguf, tmp_path / "narrow.gguf", tensors=half_norms)).code == 0

    run_cli("repair", tmp_path / "narrow.gguf", output_path)

    for name, tensor in half_norms.items():
        np.testing.assert_array_equal(
            read_gguf(output_path).tensors[name].read().view(np.float32)[0], dequantize_reference(tensor)
        )


def test_repaired_duplicate_key_loads_in_llama_cpp(cases_directory, output_path, run_cli, run_llama_cpp):
    run_cli("repair", cases_directory / "gguf/duplicate-key.gguf", output_path)

    assert output_path.read_bytes() == (cases_directory / "gguf/encoder.gguf").read_bytes()
    assert "pp8" in run_llama_cpp("bench", "-m", output_path, "-p", 8, "-n", 0, "-r", 1, "-t", 1, "-embd", 1)


def test_reseal_with_a_good_copy_replaces_a_tensor_that_fails_its_checksum(
    checksummed_gguf, tmp_path, output_path, run_cli
):
    corrupt = flip_tensor_bit(checksummed_gguf, tmp_path / "corrupt.gguf", UP, 9)

    assert f"took {UP}" in run_cli("repair", corrupt, output_path, "--from", checksummed_gguf, "--reseal").out
    assert output_path.read_bytes() == checksummed_gguf.read_bytes()


def test_overwrite_replaces_a_tensor_with_a_valid_checksum(q8_gguf, checksummed_gguf, tmp_path, output_path, run_cli):
    tuned = flip_tensor_bit(q8_gguf, tmp_path / "tuned.gguf", UP, 9)

    assert f"took {UP}" in run_cli("repair", checksummed_gguf, output_path, "--from", tuned, "--overwrite", UP).out
    assert run_cli("diff", tuned, output_path).code == 0
    assert run_cli("repair", output_path, tmp_path / "verified.gguf").code == 0
