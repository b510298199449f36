"""Fuzz targets for each reader of untrusted files, with valid seed inputs. A reader may raise only `PunaError`."""

import io
import json
import shutil
import tempfile
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fuzz import parsers
from puna.formats.checksum_io import write_gguf_with_checksums
from puna.formats.gguf import MetadataValue, read_gguf_set, write_gguf
from puna.formats.modelfile import format_modelfile, parse_modelfile
from puna.formats.safetensors import read_safetensors
from puna.formats.tensor import ArrayTensor
from puna.store import ModelName, ResolvedModel, Store, ignore_progress, open_store_writer
from puna.store.archive import export_model, import_model
from puna.store.details import build_config_from_weights
from puna.tools.diff import get_content_metadata
from puna.tools.tensor_scan import scan_tensor


class FuzzTarget(NamedTuple):
    read: Callable[[bytes, Path], None]  # takes the input and a working directory
    make_seeds: Callable[[Path], list[bytes]]
    accepts_any_input: bool = False


def _write_input(data, directory):
    (directory / "input").write_bytes(data)
    return directory / "input"


def _read_gguf(data, directory):
    gguf_set = read_gguf_set(_write_input(data, directory))
    for value in chain(get_content_metadata(gguf_set.metadata).values(), *gguf_set.parts[0].conflicts.values()):
        str(value), value.decoded
    for name, tensor in gguf_set.tensors.items():
        scan_tensor(name, tensor, None)


def _make_gguf_seeds(directory):
    metadata = {"general.architecture": "llama", "count": 2, "rate": 0.5, "on": True, "names": ["a", "é"]}
    tensors = {"norm.weight": ArrayTensor(np.ones(3)), "up.weight": ArrayTensor(np.eye(2, 32))}
    files = [io.BytesIO() for _ in range(3)]
    write_gguf_with_checksums(files[0], metadata | {"lists": [[1], [2, 3]], "general.alignment": 64}, tensors)
    write_gguf(files[1], metadata | {"split.no": 0, "split.count": 1, "split.tensors.count": 2}, tensors)
    write_gguf(files[2], [("twice", MetadataValue.encode(1)), ("twice", MetadataValue.encode("1"))], {}, version=2)
    return [file.getvalue() for file in files]


def _read_safetensors(data, directory):
    for name, tensor in read_safetensors(_write_input(data, directory)).items():
        scan_tensor(name, tensor, None)


def _make_safetensors_seeds(directory):
    header = json.dumps(
        {
            "__metadata__": {"format": "pt"},
            "up.weight": {"dtype": "BF16", "shape": [2, 32], "data_offsets": [0, 128]},
            "step": {"dtype": "I64", "shape": [], "data_offsets": [128, 136]},
            "none": {"dtype": "F32", "shape": [0, 4], "data_offsets": [136, 136]},
        }
    ).encode()
    return [len(header).to_bytes(8, "little") + header + bytes(range(136))]


def _read_modelfile(data, directory):
    format_modelfile(parse_modelfile(data))


def _make_modelfile_seeds(directory):
    text = (
        '# a comment\nFROM ./model\nADAPTER "./my adapter"\nPARAMETER temperature 0.2\nPARAMETER stop "<|end|>"\n'
        'PARAMETER num_ctx 4096\nPARAMETER use_mmap true\nTEMPLATE """{{ .System }}\n{{ .Prompt }}"""\n'
        "SYSTEM Be brief.\nMESSAGE user Hello\nLICENSE MIT\nRENDERER a\nPARSER b\nREQUIRES 0.1.0\n"
    )
    return [text.encode(), text.replace("\n", "\r\n").encode("utf-8-sig"), text.encode("utf-16")]


def _read_archive(data, directory):
    with tempfile.TemporaryDirectory(dir=directory) as parent:
        store = Store(Path(parent) / "store")
        try:
            assert not store.find_corrupt_layers(import_model(store, io.BytesIO(data), "input"), verify_digests=True)
        finally:
            assert set(Path(parent).iterdir()) <= {store.root}, "something was written outside the store"


def _make_archive_seeds(directory):
    weights = _write_input(_make_gguf_seeds(directory)[0], directory)
    store = Store(directory / "source")
    archive = io.BytesIO()
    resolved_model = ResolvedModel(name="seed", weights=str(weights), system="Be brief.")
    with open_store_writer(store, ignore_progress) as writer:
        writer.save_model(ModelName.parse("seed"), resolved_model, build_config_from_weights(weights))
    export_model(store, store.get_model("seed"), archive)
    shutil.rmtree(store.root)
    return [archive.getvalue()]


TARGETS = {
    "gguf": FuzzTarget(_read_gguf, _make_gguf_seeds),
    "safetensors": FuzzTarget(_read_safetensors, _make_safetensors_seeds),
    "modelfile": FuzzTarget(_read_modelfile, _make_modelfile_seeds),
    "archive": FuzzTarget(_read_archive, _make_archive_seeds),
    "go-template": FuzzTarget(parsers.read_go_template, parsers.make_go_template_seeds),
    "gbnf": FuzzTarget(parsers.read_gbnf, parsers.make_gbnf_seeds),
    "lark": FuzzTarget(parsers.read_lark, parsers.make_lark_seeds, accepts_any_input=True),
    "pickle": FuzzTarget(parsers.read_pickle, parsers.make_pickle_seeds),
    "sentencepiece": FuzzTarget(parsers.read_sentencepiece_model, parsers.make_sentencepiece_seeds),
    "manifest": FuzzTarget(parsers.read_manifest, parsers.make_manifest_seeds),
    "reply": FuzzTarget(parsers.read_reply, parsers.make_reply_seeds, accepts_any_input=True),
}
