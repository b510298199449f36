"""A store on a file system without symlinks, hard links or colons in names, as on Windows and exFAT."""

import errno
import os
from pathlib import Path

import numpy as np
import pytest

import puna
from puna.errors import ModelNotFoundError, RequestError
from puna.store import (
    MediaType,
    ModelConfig,
    ModelName,
    ResolvedModel,
    layout,
    open_store_writer,
    remove_model,
    resolve_local_model,
)
from puna.store.resolver import is_path
from puna.system import paths
from puna.tools.check import check_stored_model
from tests.support.stores import put_model, read_weights
from tests.support.tiny import write_tiny_directory


def raise_not_supported(*_):
    raise OSError(errno.EPERM, os.strerror(errno.EPERM))


@pytest.fixture(params=["hard links", "copies"])
def source_directory(request, tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "create_symlink", raise_not_supported)
    if request.param == "copies":
        monkeypatch.setattr(Path, "hardlink_to", raise_not_supported)
    return write_tiny_directory(tmp_path / "tiny")


def save_directory(store, directory):
    with open_store_writer(store) as writer:
        resolved_model = ResolvedModel(name="m", weights=str(directory))
        return writer.save_model(ModelName.parse("m"), resolved_model, ModelConfig(model_format="safetensors"))


def test_directory_model_runs_and_is_removed_completely(store, source_directory):
    save_directory(store, source_directory)

    with puna.load("m") as stored_model, puna.load(source_directory) as source_model:
        assert np.array_equal(stored_model.logits([5, 9])[0], source_model.logits([5, 9])[0])

    remove_model(store, "m")
    with pytest.raises(ModelNotFoundError):
        resolve_local_model("m")


def test_linked_file_is_verified_against_its_digest_and_follows_a_repair(store, source_directory):
    model = save_directory(store, source_directory)
    (layer,) = (layer for layer in model.manifest.filter_layers(MediaType.FILE) if layer.name == "model.safetensors")
    link = Path(resolve_local_model("m").weights) / layer.name
    assert not link.is_symlink()
    assert layout.parse_blob_digest(link) == layer.digest
    assert check_stored_model("m").ok

    original = link.read_bytes()
    store.get_blob_path(model, layer).write_bytes(original[:-4] + bytes([original[-4] ^ 1]) + original[-3:])
    os.utime(store.get_blob_path(model, layer), (1, 1))
    assert not check_stored_model("m").ok

    save_directory(store, source_directory)
    assert link.read_bytes() == original
    remove_model(store, "m")
    assert not [*store.layout.blobs.iterdir(), *store.layout.link_directories.iterdir()]


@pytest.fixture
def windows_names(monkeypatch):
    import ntpath

    monkeypatch.setattr(layout, "is_valid_file_name", lambda name: ":" not in name and not ntpath.isreserved(name))


def test_port_in_a_host_is_escaped_and_readable_on_every_system(store, windows_names, monkeypatch):
    put_model(store, "host:5000/a/b")
    assert [path.name for path in store.layout.manifests.iterdir()] == ["host%3A5000"]

    monkeypatch.setattr(layout, "is_valid_file_name", paths.is_valid_file_name)
    assert read_weights("host:5000/a/b") == b"weights"
    put_model(store, "host:5000/a/b", b"newer")
    assert [str(model.name) for model in store.list_models().models] == ["host:5000/a/b:latest"]
    assert read_weights("host:5000/a/b") == b"newer"


@pytest.mark.parametrize("name", ["m.", "m:latest.", "nul", "m:con"])
def test_name_that_windows_would_alter_is_rejected(store, windows_names, name):
    put_model(store, "m")
    with pytest.raises(RequestError, match="as a file name"):
        put_model(store, name, b"other")
    with pytest.raises(ModelNotFoundError):
        remove_model(store, name)
    assert read_weights("m") == b"weights"


@pytest.mark.parametrize("text", ["C:/models/absent", "c:\\models\\absent", "models\\absent", "D:absent\\x"])
def test_windows_path_is_never_a_model_name(text):
    assert is_path(text) and not is_path("c:latest")
    with pytest.raises(ModelNotFoundError, match="no such file"):
        resolve_local_model(text)
