"""The GGUF reader and writer, against the gguf package."""

import io
import struct

import gguf
import numpy as np
import pytest

from puna.errors import ModelFileError, PunaError, UnsupportedError
from puna.formats.gguf import read_gguf, read_gguf_set, read_header, write_gguf
from puna.formats.tensor import ArrayTensor
from puna.quant.types import GgmlType

VALUES = np.random.default_rng(0).standard_normal((6, 64), np.float32)


def write_reference(path, count=3, alignment=None, **split):
    writer = gguf.GGUFWriter(path, "llama", **split)
    if alignment:
        writer.add_custom_alignment(alignment)
    for kind, value in {"uint8": 200, "int16": -3, "uint64": 1 << 40, "float64": 0.1, "bool": True}.items():
        getattr(writer, f"add_{kind}")(f"test.{kind}", value)
    writer.add_array("test.words", ["a", "", "模型"])
    writer.add_array("test.nested", [[1, 2], [3]])
    for index in range(count):
        writer.add_tensor(f"t{index}", VALUES + index)
    writer.add_tensor("odd", np.arange(5, dtype=np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture
def gguf_path(tmp_path):
    return write_reference(tmp_path / "model.gguf")


def test_type_sizes_match_the_gguf_package():
    for kind, sizes in gguf.GGML_QUANT_SIZES.items():
        assert (GgmlType(kind).name, GgmlType(kind).block_weights, GgmlType(kind).block_bytes) == (kind.name, *sizes)


@pytest.mark.parametrize("alignment", [None, 64])
def test_gguf_package_file_round_trips_byte_for_byte(tmp_path, alignment):
    path = write_reference(tmp_path / "model.bin", alignment=alignment)

    parsed = read_gguf(path)
    out = io.BytesIO()
    write_gguf(out, parsed.metadata, parsed.tensors)

    assert parsed.metadata["test.words"] == ["a", "", "模型"]
    assert parsed.metadata["test.nested"] == [[1, 2], [3]]
    assert (parsed.metadata["test.int16"], parsed.metadata["test.float64"]) == (-3, 0.1)
    np.testing.assert_array_equal(parsed.tensors["t2"].read_floats(1, 3), VALUES[1:4] + 2)
    assert out.getvalue() == path.read_bytes()


def test_new_values_get_the_types_that_llama_cpp_expects(tmp_path):
    with (tmp_path / "new.gguf").open("wb") as out:
        write_gguf(out, {"count": 3, "scale": 0.5, "on": True, "ids": [1, -1]}, {"t": ArrayTensor(VALUES)})

    reader = gguf.GGUFReader(tmp_path / "new.gguf")

    types = [reader.fields[key].types[-1].name for key in ("count", "scale", "on", "ids")]
    assert types == ["UINT32", "FLOAT32", "BOOL", "INT32"]
    np.testing.assert_array_equal(reader.tensors[0].data, VALUES)


def test_trailing_padding_is_optional(gguf_path):
    gguf_path.write_bytes(gguf_path.read_bytes()[:-22])

    assert read_gguf(gguf_path).tensors["odd"].read().view(np.float16).tolist() == [[0, 1, 2, 3, 4]]


def test_every_truncation_is_detected(gguf_path):
    data = gguf_path.read_bytes()[:-22]

    for size in (*range(1, 600), *range(600, len(data), 97), len(data) - 1):
        with pytest.raises(ModelFileError, match="incomplete"):
            read_header(io.BytesIO(data[:size]), "truncated")


def test_truncation_error_reports_sizes_and_first_affected_tensor(gguf_path):
    data = gguf_path.read_bytes()[:-22]
    gguf_path.write_bytes(data[:-2000])

    with pytest.raises(ModelFileError, match=f"{len(data) - 2000:,} bytes of {len(data):,}.* is t1"):
        read_gguf(gguf_path)


def test_corrupt_header_byte_raises_only_puna_errors(gguf_path):
    data = gguf_path.read_bytes()
    rejected_count = 0

    for offset in range(read_gguf(gguf_path).data_offset):
        for byte in (0, 9, 0xFF):
            try:
                dict(read_header(io.BytesIO(data[:offset] + bytes([byte]) + data[offset + 1 :]), "changed").metadata)
            except PunaError:
                rejected_count += 1

    assert rejected_count > 500


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"<!DOCTYPE html><html>", "an HTML page.*Download the file itself"),
        (b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer.*git lfs pull"),
        (b"", "an empty file.*again"),
        (b"tjgg\x03\0\0\0", "an old GGML model.*Download a GGUF"),
        (struct.pack("<Q", 2) + b"{}", "a safetensors file.*directory"),
    ],
)
def test_wrong_file_type_error_reports_type_and_next_step(tmp_path, data, message):
    (tmp_path / "model.gguf").write_bytes(data)

    with pytest.raises(ModelFileError, match=message):
        read_gguf(tmp_path / "model.gguf")


def _make_header(tensor_count, key_count, body=b""):
    return io.BytesIO(b"GGUF" + struct.pack("<IQQ", 3, tensor_count, key_count) + body + bytes(64))


KEY = struct.pack("<Q", 1) + b"k"


@pytest.mark.parametrize(
    ("stream", "description"),
    [
        (_make_header(1 << 40, 0), "tensors"),
        (_make_header(0, 1 << 40), "metadata keys"),
        (_make_header(0, 1, struct.pack("<Q", 1 << 20)), "bytes for one name"),
        (_make_header(0, 1, KEY + struct.pack("<IQ", 8, 1 << 60)), "bytes of header"),
        (_make_header(0, 1, KEY + struct.pack("<IIQ", 9, 8, 1 << 40)), "list items"),
        (_make_header(0, 1, KEY + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 9), "levels of lists"),
        (_make_header(1, 0, KEY + struct.pack("<I", 99)), "dimensions"),
        (_make_header(1, 0, KEY + struct.pack("<IQQ", 2, 1 << 31, 1 << 31)), "values in tensor"),
    ],
)
def test_count_over_limit_is_rejected(stream, description):
    with pytest.raises(ModelFileError, match=f"{description}.*the limit is"):
        read_header(stream, "huge")


def test_big_endian_file_is_rejected():
    with pytest.raises(UnsupportedError, match="big-endian"):
        read_header(io.BytesIO(b"GGUF" + struct.pack(">IQQ", 3, 0, 0)), "big")


def _write_split(directory, count=5, **options):
    directory.mkdir(exist_ok=True)
    write_reference(directory / "model.gguf", count, split_max_tensors=2, **options)
    return sorted(directory.iterdir())


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_split_set_opens_from_part_directory_or_list(tmp_path, small_first_shard):
    parts = _write_split(tmp_path / "set", small_first_shard=small_first_shard)
    unsplit = read_gguf(write_reference(tmp_path / "whole.gguf", 5))
    renamed = [tmp_path / name for name in "dcba"[: len(parts)]]
    for part, link in zip(parts, renamed, strict=True):
        link.symlink_to(part)

    for source in (*parts, tmp_path / "set", parts[::-1], sorted(renamed)):
        actual = read_gguf_set(source)
        assert dict(actual.metadata) == dict(unsplit.metadata)
        assert list(actual.tensors) == list(unsplit.tensors)
        assert all((actual.tensors[name].read() == tensor.read()).all() for name, tensor in unsplit.tensors.items())


def test_missing_part_is_reported(tmp_path):
    parts = _write_split(tmp_path)
    parts[1].unlink()

    with pytest.raises(ModelFileError, match=f"{parts[1].name}: part 2 of 3 is missing"):
        read_gguf_set(parts[2])


@pytest.mark.parametrize(("count", "index"), [(4, 1), (7, 1), (5, 2)])
def test_mismatched_part_is_reported(tmp_path, count, index):
    parts = _write_split(tmp_path / "set")
    parts[1].write_bytes(_write_split(tmp_path / "other", count)[index].read_bytes())

    with pytest.raises(ModelFileError, match=f"{parts[1].name}: this file does not belong"):
        read_gguf_set(parts[0])


def test_directory_with_two_models_is_rejected(tmp_path):
    write_reference(tmp_path / "a.gguf")
    write_reference(tmp_path / "b.GGUF")

    with pytest.raises(ModelFileError, match=r"2 models \(a.gguf, b.GGUF\)"):
        read_gguf_set(tmp_path)
