"""Importing GGUFs: single files, split files, corrupt files and duplicate keys."""

import hashlib
from pathlib import Path

import gguf
import numpy as np
import pytest

from puna.checkpoint import open_checkpoint
from puna.convert.create import create_model
from puna.errors import ModelFileError
from puna.formats.gguf import MetadataValue, build_part_metadata, format_part_path, read_gguf, write_gguf
from puna.formats.modelfile import Modelfile
from puna.formats.tensor import ArrayTensor
from puna.store import MediaType, Store
from tests.convert.support import assert_same_tensors, create_stored_model, list_stored_files, open_stored_model


@pytest.fixture(scope="module")
def source_checkpoint(base_directory):
    return open_checkpoint(base_directory)


def write_gguf_file(path, metadata, tensors):
    with path.open("wb") as file:
        write_gguf(file, metadata, tensors)
    return path


@pytest.fixture
def gguf_path(source_checkpoint, tmp_path):
    return write_gguf_file(tmp_path / "model.bin", source_checkpoint.metadata, source_checkpoint.tensors)


def test_gguf_is_stored_unchanged_with_checksum_sidecar(gguf_path):
    digest = hashlib.sha256(gguf_path.read_bytes()).hexdigest()

    blob = Path(create_stored_model(gguf_path).weights)

    assert blob.name == f"sha256-{digest}"
    assert "token_embd.weight" in Store().get_checksum_path(f"sha256:{digest}").read_text()


@pytest.mark.parametrize("get_size", [lambda size: 500, lambda size: size // 2, lambda size: size - 100])
def test_truncated_file_is_not_stored(gguf_path, get_size):
    gguf_path.write_bytes(gguf_path.read_bytes()[: get_size(gguf_path.stat().st_size)])

    with pytest.raises(ModelFileError, match=r"model\.bin: the file is incomplete"):
        create_stored_model(gguf_path)
    assert list_stored_files() == []


def test_corrupt_tensor_is_not_stored(source_checkpoint, tmp_path):
    corrupt = ArrayTensor(np.full((64, 128), np.nan, np.float32))
    file = write_gguf_file(
        tmp_path / "bad.gguf",
        source_checkpoint.metadata,
        {**source_checkpoint.tensors, "blk.1.ffn_down.weight": corrupt},
    )

    with pytest.raises(ModelFileError, match=r"bad\.gguf: tensor blk\.1\.ffn_down\.weight is corrupt"):
        create_stored_model(file)
    assert list_stored_files() == []


@pytest.mark.parametrize("in_store", [False, True], ids=["elsewhere", "inside the store directory"])
def test_all_split_set_references_store_one_merged_file(source_checkpoint, tmp_path, in_store):
    directory = (Store().root if in_store else tmp_path) / "downloads"
    directory.mkdir()
    names = list(source_checkpoint.tensors)
    parts = [
        write_gguf_file(
            format_part_path(directory / "model", part_index, 3),
            (source_checkpoint.metadata if part_index == 0 else {}) | build_part_metadata(part_index, 3, len(names)),
            {name: source_checkpoint.tensors[name] for name in part_names},
        )
        for part_index, part_names in enumerate(([], names[:9], names[9:]))
    ]

    forms = ([parts[0]], [parts[1]], [directory], parts)
    digests = {create_model("split", Modelfile(sources=tuple(map(str, form))), trial=False).digest for form in forms}

    resolved_model = Store().resolve_model(Store().get_model("split"))
    assert len(digests) == 1
    assert "split.count" not in gguf.GGUFReader(resolved_model.weights).fields
    assert_same_tensors(open_stored_model(resolved_model), source_checkpoint)


def test_projector_is_stored_as_separate_layer(source_checkpoint, tmp_path):
    file = write_gguf_file(tmp_path / "model.gguf", source_checkpoint.metadata, source_checkpoint.tensors)
    projector = write_gguf_file(
        tmp_path / "mmproj-f16.gguf", {"general.architecture": "clip"}, {"v.w": ArrayTensor(np.ones(4))}
    )

    for sources in ((projector, file), (tmp_path,)):
        stored = create_model("seeing", Modelfile(sources=tuple(map(str, sources))), trial=False)
        sizes = [
            [layer.size for layer in stored.manifest.filter_layers(kind)]
            for kind in (MediaType.MODEL, MediaType.PROJECTOR)
        ]
        assert sizes == [[file.stat().st_size], [projector.stat().st_size]]


def _write_with_duplicate_key(model, path, key, value, is_first):
    entries = model.metadata.list_entries()
    extra = [(key, MetadataValue.encode(value))]
    return write_gguf_file(path, extra + entries if is_first else entries + extra, model.tensors)


@pytest.mark.parametrize("is_first", [False, True], ids=["after", "before"])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("llama.block_count", 2),
        ("llama.block_count", np.int64(2)),
        ("llama.block_count", 5),
        ("llama.embedding_length", 128),
        ("tokenizer.ggml.eos_token_id", 100),
        ("tokenizer.ggml.eos_token_id", 9999),
        ("tokenizer.ggml.tokens", ["a", "b"]),
    ],
)
def test_duplicate_key_resolves_to_consistent_value(source_checkpoint, tmp_path, key, value, is_first):
    file = _write_with_duplicate_key(source_checkpoint, tmp_path / "twice.gguf", key, value, is_first)

    checkpoint = open_checkpoint(file)
    stored = create_stored_model(file).weights

    assert checkpoint.metadata[key] == source_checkpoint.metadata[key]
    assert [key in note for note in checkpoint.notes] == ([] if source_checkpoint.metadata[key] == value else [True])
    assert read_gguf(Path(stored)).duplicate_keys == []
    assert gguf.GGUFReader(stored).fields[key].contents() == source_checkpoint.metadata[key]


def test_ambiguous_duplicate_key_error_has_both_values(source_checkpoint, tmp_path):
    file = _write_with_duplicate_key(
        source_checkpoint, tmp_path / "twice.gguf", "llama.rope.freq_base", 5e5, is_first=False
    )

    with pytest.raises(ModelFileError, match=r"llama\.rope\.freq_base has the values 10000\.0 and 500000\.0"):
        open_checkpoint(file)
