"""The server's cache of resolved names must follow every change to the store."""

import pytest

from puna.errors import ModelFileError, ModelNotFoundError
from puna.store import Store, remove_model, resolution_cache, resolve_local_model
from tests.support.stores import put_model


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(resolution_cache, "MIN_FILE_AGE_NS", -(10**9))
    store = Store(tmp_path)
    put_model(store, "tiny", system="first")
    return store


def resolve_name(store):
    return resolve_local_model("tiny", store, allow_paths=False)


def test_unchanged_model_is_resolved_once(store):
    assert resolve_name(store) is resolve_name(store)


def test_recently_written_model_is_not_cached(store, monkeypatch):
    monkeypatch.setattr(resolution_cache, "MIN_FILE_AGE_NS", 10**15)
    assert resolve_name(store) is not resolve_name(store)


def test_replaced_and_removed_models_are_noticed(store):
    assert resolve_name(store).system == "first"
    put_model(store, "tiny", system="the second")
    assert resolve_name(store).system == "the second"
    remove_model(store, "tiny")
    with pytest.raises(ModelNotFoundError):
        resolve_name(store)


def test_each_deleted_blob_is_noticed(store):
    for layer in store.get_model("tiny").manifest.blobs:
        resolve_name(store)
        blob = store.find_blob(layer.digest)
        moved_blob = blob.rename(store.root / "moved")
        with pytest.raises(ModelFileError, match="missing"):
            resolve_name(store)
        moved_blob.rename(blob)
