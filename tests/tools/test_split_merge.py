"""`puna split` and `puna merge`, and their compatibility with llama-gguf-split."""

import hashlib
import subprocess
import sys

import gguf
import numpy as np
import pytest

from puna.convert import output
from puna.errors import DiskError
from puna.formats.gguf import MetadataValue
from puna.formats.tensor import ArrayTensor
from puna.tools.merge import merge_gguf
from tests.support.corruption import flip_tensor_bit, rewrite_gguf

UNALIGNED_TENSORS = {"extra.bias": ArrayTensor(np.arange(3.0))}
VARIANTS = {
    "plain": {},
    "an unaligned last tensor": {"tensors": UNALIGNED_TENSORS},
    "no closing padding": {"tensors": UNALIGNED_TENSORS, "pad_end": False},
    "alignment 64": {"tensors": UNALIGNED_TENSORS, "metadata": {"general.alignment": 64}},
    "version 2": {"version": 2},
    "a duplicate key": {"duplicate_entries": [("general.architecture", MetadataValue.encode("llama"))]},
    "split keys left by a merge": {"metadata": {"split.no": 0, "split.count": 0, "split.tensors.count": 21}},
}


def compute_sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def list_parts(directory):
    return sorted(directory.glob("part-*.gguf"))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("limit", [("--max-size", "400K"), ("--max-tensors", 7), ("--max-size", "1G")])
def test_splitting_then_merging_gives_the_original_bytes(q8_gguf, tmp_path, run_cli, variant, limit):
    source = rewrite_gguf(q8_gguf, tmp_path / "my model.gguf", **VARIANTS[variant])
    stdout = run_cli("split", source, tmp_path / "part", *limit).out
    assert stdout.splitlines() == [f"{compute_sha256(part)}  {part}" for part in list_parts(tmp_path)]

    stdout = run_cli("merge", list_parts(tmp_path)[-1], tmp_path / "whole.gguf").out

    assert (tmp_path / "whole.gguf").read_bytes() == source.read_bytes()
    assert stdout.startswith(compute_sha256(source))


def test_parts_respect_max_size_and_gguf_package_reads_them(checksummed_gguf, tmp_path, run_cli):
    run_cli("split", checksummed_gguf, tmp_path / "new directory" / "part", "--max-size", "300K")

    parts = list_parts(tmp_path / "new directory")
    assert all(part.stat().st_size <= 300_000 for part in parts)
    tensors = [tensor for part in parts for tensor in gguf.GGUFReader(part).tensors]
    for actual, expected in zip(tensors, gguf.GGUFReader(checksummed_gguf).tensors, strict=True):
        assert (actual.name, actual.data.tobytes()) == (expected.name, expected.data.tobytes())


def test_parts_are_byte_identical_to_llama_cpp(q8_gguf, tmp_path, run_cli, run_llama_cpp):
    run_cli("split", q8_gguf, tmp_path / "part", "--max-tensors", 8)
    run_llama_cpp("gguf-split", "--split-max-tensors", 8, q8_gguf, tmp_path / "llama_cpp")

    assert list(map(compute_sha256, list_parts(tmp_path))) == list(
        map(compute_sha256, sorted(tmp_path.glob("llama_cpp*")))
    )


@pytest.mark.parametrize("options", [(), ("--no-tensor-first-split",)])
def test_merge_prints_llama_cpp_sha256_and_check_accepts_both(q8_gguf, tmp_path, run_cli, run_llama_cpp, options):
    run_llama_cpp("gguf-split", "--split-max-tensors", 8, *options, q8_gguf, tmp_path / "part")
    first = list_parts(tmp_path)[0]
    actual = tmp_path / "puna.gguf"
    expected = tmp_path / "llama_cpp.gguf"
    run_llama_cpp("gguf-split", "--merge", first, expected)

    assert compute_sha256(expected) in run_cli("merge", first, actual).out
    assert actual.read_bytes() == q8_gguf.read_bytes()
    for target in (first, actual, expected):
        assert [run_cli("check", target, "--sha256", compute_sha256(file)).code for file in (actual, expected)] == [
            0,
            0,
        ]


def test_a_missing_or_foreign_part_is_named(q8_gguf, tmp_path, run_cli):
    run_cli("split", q8_gguf, tmp_path / "part", "--max-tensors", 8)
    run_cli("split", q8_gguf, tmp_path / "other", "--max-tensors", 7)
    first, second, _ = list_parts(tmp_path)
    for corrupt in (second.unlink, lambda: (tmp_path / "other-00002-of-00003.gguf").rename(second)):
        corrupt()
        for result in (run_cli("merge", first, tmp_path / "whole.gguf"), run_cli("check", first)):
            assert result.code == 1
            assert second.name in result.out + result.err
        assert not (tmp_path / "whole.gguf").exists()


def test_corruption_aborts_split_and_merge_without_output(checksummed_gguf, tmp_path, run_cli):
    last = "blk.1.ffn_down.weight"
    corrupt_path = flip_tensor_bit(checksummed_gguf, tmp_path / "bad.gguf", last, 9)
    assert last in run_cli("split", corrupt_path, tmp_path / "part", "--max-tensors", 4).err
    assert list(tmp_path.iterdir()) == [corrupt_path]

    run_cli("split", checksummed_gguf, tmp_path / "part", "--max-tensors", 1)
    part = next(part for part in list_parts(tmp_path)[1:] if last.encode() in part.read_bytes())
    flip_tensor_bit(part, part, last, 9)
    before = set(tmp_path.iterdir())
    assert f"{part}: tensor {last}" in run_cli("merge", part, tmp_path / "whole.gguf").err
    assert set(tmp_path.iterdir()) == before


def test_read_back_mismatch_fails_merge(q8_gguf, tmp_path, run_cli, monkeypatch):
    run_cli("split", q8_gguf, tmp_path / "part", "--max-tensors", 8)
    read_from_disk = output.read_from_disk
    monkeypatch.setattr(output, "read_from_disk", lambda file: (data[:-1] + b"?" for data in read_from_disk(file)))

    with pytest.raises(DiskError, match="read back differs"):
        merge_gguf(tmp_path, tmp_path / "whole.gguf")
    assert sorted(tmp_path.iterdir()) == list_parts(tmp_path)


def test_killed_merge_leaves_no_files(q8_gguf, tmp_path, run_cli):
    run_cli("split", q8_gguf, tmp_path / "part", "--max-tensors", 8)
    script = "import os; os.fsync = lambda _: os.kill(os.getpid(), 15); from puna.cli.main import main; main()"

    result = subprocess.run([sys.executable, "-c", script, "merge", tmp_path, tmp_path / "whole.gguf"])

    assert result.returncode == 128 + 15
    assert sorted(tmp_path.iterdir()) == list_parts(tmp_path)


def test_input_is_never_overwritten(q8_gguf, tmp_path, run_cli):
    run_cli("split", q8_gguf, tmp_path / "part", "--max-tensors", 8)
    first = list_parts(tmp_path)[0]
    before = list(map(compute_sha256, list_parts(tmp_path)))

    assert "already exists" in run_cli("merge", first, first).err
    assert "already exists" in run_cli("split", first, tmp_path / "part", "--max-tensors", 7).err
    assert list(map(compute_sha256, list_parts(tmp_path))) == before


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [((), "--max-size"), (("--max-size", "much"), "not a size"), (("--max-size", "50K"), "cannot hold tensor")],
)
def test_invalid_split_options_are_reported(q8_gguf, tmp_path, run_cli, options, expected_message):
    assert expected_message in run_cli("split", q8_gguf, tmp_path / "part", *options).err
    assert not any(tmp_path.iterdir())
