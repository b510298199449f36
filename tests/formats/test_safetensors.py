import json
import struct

import numpy as np
import pytest
from safetensors.numpy import save

from puna.errors import ModelFileError, PunaError
from puna.formats.safetensors import read_safetensors

ARRAYS = {"a": np.arange(12, dtype=np.float32).reshape(3, 4), "b": np.arange(5, dtype=np.float16), "c": np.array(7)}


def _read_from_bytes(tmp_path, data):
    (tmp_path / "model.safetensors").write_bytes(data)
    return read_safetensors(tmp_path / "model.safetensors")


def _make_file(**entries):
    header = json.dumps(entries).encode()
    return struct.pack("<Q", len(header)) + header + bytes(64)


def _make_entry(shape=(2,), offsets=(0, 8), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def test_reads_safetensors_library_output(tmp_path):
    tensors = _read_from_bytes(tmp_path, save(ARRAYS, {"format": "pt"}))

    assert {name: tensor.read().tobytes() for name, tensor in tensors.items()} == {
        name: values.tobytes() for name, values in ARRAYS.items()
    }
    assert tensors["a"].shape == (3, 4)


def test_every_truncation_is_detected(tmp_path):
    data = save(ARRAYS)

    for size in range(9, len(data)):
        with pytest.raises(ModelFileError, match="incomplete"):
            _read_from_bytes(tmp_path, data[:size])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (struct.pack("<Q", 1 << 30) + b"{}", "the limit is 100,000,000"),
        (_make_file(a=_make_entry(shape=[1] * 9)), "9 dimensions, and the limit is 8"),
        (_make_file(a=_make_entry(shape=[1 << 40, 1 << 40])), "impossible shape"),
        (_make_file(a=_make_entry(shape=[-2, -1])), "impossible shape"),
        (_make_file(a=_make_entry(offsets=[0, 4])), "its shape needs 8"),
        (_make_file(a=_make_entry(), b=_make_entry(offsets=[4, 12])), "a and b overlap"),
        (_make_file(a=_make_entry(dtype="F4")), "type F4"),
        (_make_file(a=[]), "header cannot be read"),
        (struct.pack("<Q", 200_005) + b'{"a":' + b"[" * 200_000, "header cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_header_is_rejected(tmp_path, data, message):
    with pytest.raises(PunaError, match=message):
        _read_from_bytes(tmp_path, data)
