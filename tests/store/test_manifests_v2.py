"""Stores in the layout of Ollama 0.40, and in unknown layouts."""

import io
import json
import os
from pathlib import Path

import pytest

from puna.errors import ModelFileError
from puna.store import ModelName, copy_model, prune_store, remove_model, resolve_local_model
from puna.store.archive import export_model, import_model
from puna.store.details import build_tags_response
from tests.support.ollama_layout import (
    LEGACY_ENTRY,
    LIST_TYPE,
    V2_ENTRY,
    backdate_blobs,
    build_list,
    build_manifest,
    encode_json,
    get_blob_path,
    link_entry,
    write_blob,
    write_file,
    write_pulled_model,
)
from tests.support.stores import list_verified_blobs, put_model, read_weights


@pytest.mark.parametrize("name", ["m", "M:Latest", "m:local", "m:latest:local", "ollama.com/library/m"])
def test_v2_entry_shadows_legacy_entry(store, name):
    descriptor = link_entry(store, build_manifest(store, b"new"))
    write_file(store, LEGACY_ENTRY, encode_json(build_manifest(store, b"old")))

    assert read_weights(name) == b"new"
    rows = [(row["name"], row["digest"]) for row in build_tags_response(store)["models"]]
    assert rows == [("m:latest", descriptor["digest"][7:])]
    assert prune_store(store).file_count == 0
    remove_model(store, name)
    assert not list_verified_blobs(store) and not list(store.root.glob("manifests*/*"))


@pytest.mark.parametrize(
    ("entry", "name"),
    [
        (V2_ENTRY, "m:latest"),
        ("manifests/ollama.com/library/m/latest", "m:latest"),
        ("manifests-v2/host%3A5000/team/m/v1", "host:5000/team/m:v1"),
    ],
)
def test_copied_entry_is_listed_and_replaced(store, entry, name):
    write_file(store, entry, encode_json(build_manifest(store, b"old")))
    assert [str(model.name) for model in store.list_models().models] == [name]
    assert read_weights(name) == b"old"
    put_model(store, name, b"new")
    assert read_weights(name) == b"new" and not (store.root / entry).exists()


def test_stored_tag_named_local_takes_precedence(store):
    put_model(store, "m", b"latest")
    put_model(store, "m:local", b"tagged")
    assert (read_weights("m"), read_weights("m:local")) == (b"latest", b"tagged")


def test_dangling_v2_entry_falls_back_to_legacy_and_blocks_deletion(store):
    get_blob_path(store, write_pulled_model(store, build_manifest(store, b"weights"))).unlink()
    assert read_weights("m") == b"weights"
    with pytest.raises(ModelFileError, match="does not exist"):
        prune_store(store)


def test_altered_manifest_blob_is_rejected(store):
    descriptor = link_entry(store, build_manifest(store, b"weights"))
    get_blob_path(store, descriptor).write_bytes(encode_json(build_manifest(store, b"other")))
    for operation in (lambda: resolve_local_model("m"), lambda: prune_store(store)):
        with pytest.raises(ModelFileError, match="does not match"):
            operation()


def test_replacement_is_reported_and_frees_nothing_until_prune(store):
    descriptor = write_pulled_model(store, build_manifest(store, b"old"))
    old_blobs = list_verified_blobs(store)
    put_model(store, "new", b"new")

    (warning,) = copy_model(store, "new", "M")
    assert warning.startswith(f"replaced model 'm:latest' (ID {descriptor['digest'][7:19]})")
    assert copy_model(store, "new", "m") == copy_model(store, "new", "unused") == []
    assert read_weights("m") == b"new" and not os.path.lexists(store.root / V2_ENTRY)
    assert old_blobs < list_verified_blobs(store)
    prune_store(store)
    assert not old_blobs & list_verified_blobs(store)


def test_copy_of_manifest_list_keeps_every_local_child(store):
    link_entry(store, build_list(store, "mlx", "ggml", "llamacpp", absent=["future"]))
    assert read_weights("m") == b"llamacpp" and prune_store(store).file_count == 0

    assert copy_model(store, "m", "copy") == ["the copy omits the future variant, which was not pulled"]
    assert remove_model(store, "m").file_count == 1  # the original list
    copied = json.loads((store.root / "manifests-v2/ollama.com/library/copy/latest").read_bytes())
    assert [child["runner"] for child in copied["manifests"]] == ["mlx", "ggml", "llamacpp"]
    anchor = json.loads((store.root / "manifests/registry.ollama.ai/library/copy/latest").read_bytes())
    assert get_blob_path(store, anchor["layers"][0]).read_bytes() == b"ggml"
    remove_model(store, "copy")
    assert not list_verified_blobs(store)


def test_inline_child_manifest_is_read(store):
    child = build_manifest(store, b"inline") | {"runner": "ggml"}
    link_entry(store, {"schemaVersion": 2, "mediaType": LIST_TYPE, "manifests": [child]})
    assert prune_store(store).file_count == 0 and read_weights("m") == b"inline"


def test_archive_of_manifest_list_holds_gguf_child(store, other_store):
    link_entry(store, build_list(store, "mlx", "llamacpp"))
    put_model(other_store, "m", b"old")
    archive = io.BytesIO()
    events = []
    export_model(store, store.get_model("m"), archive, events.append)
    import_model(other_store, io.BytesIO(archive.getvalue()), "m.tar", ModelName.parse("m"), events.append)

    assert (
        read_weights("m", other_store) == b"llamacpp"
        and other_store.get_model("m").digest == store.get_model("m").digest
    )
    assert "omits the mlx variant" in events[0].status and events[-1].status.startswith("replaced model 'm:latest'")


def test_split_gguf_layers_get_part_names_that_survive_prune(store):
    link_entry(store, build_manifest(store, b"first", b"second"))
    first_path = Path(resolve_local_model("m").weights)
    prune_store(store)
    parts = {path.name: path.read_bytes() for path in first_path.parent.iterdir()}
    assert parts == {first_path.name: b"first", "model-00002-of-00002.gguf": b"second"}


def test_missing_draft_blob_does_not_prevent_resolution(store):
    manifest = build_manifest(store, b"weights")
    manifest["layers"] += build_manifest(store, b"draft", kind="draft")["layers"]
    link_entry(store, manifest)
    get_blob_path(store, manifest["layers"][1]).unlink()
    assert read_weights("m") == b"weights" and "draft layer" in build_tags_response(store)["warnings"][0]


@pytest.mark.parametrize("entry", ["manifests-v3/m", "manifests-v3/a/b/c/d/e/f", "refs/m", "index.json", "manifests/m"])
@pytest.mark.parametrize("reference", ["copy", "symlink", "field", "layer"])
def test_unknown_layout_keeps_referenced_blobs(store, entry, reference):
    manifest = build_manifest(store, b"weights")
    if reference == "symlink":
        link_entry(store, manifest, entry)
    elif reference == "copy":
        write_file(store, entry, encode_json(manifest))
    else:
        child = write_blob(store, "application/x-new", encode_json(manifest))
        write_file(
            store, entry, encode_json(build_manifest(store) | {"layers" if reference == "layer" else "new": [child]})
        )
    expected_blobs = list_verified_blobs(store)
    put_model(store, "twin", b"weights")
    write_blob(store, "", b"unreferenced")

    remove_model(store, "twin")
    assert prune_store(store).file_count == 1 and list_verified_blobs(store) == expected_blobs


@pytest.mark.parametrize(
    ("entry", "data"),
    [
        ("manifests-v3/index", b"m = weights"),
        ("manifests-v2/index.json", b"{}"),
        ("manifests.db", b"SQLite format 3\0"),
        ("index.db", b"SQLite format 3\0"),
        (V2_ENTRY, encode_json({"mediaType": LIST_TYPE, "manifests": [{"runner": "ggml"}]})),
        (
            V2_ENTRY,
            encode_json({"schemaVersion": 3, "config": {"mediaType": "", "digest": f"sha256:{0:064}", "size": 0}}),
        ),
    ],
    ids=range(6),
)
def test_unreadable_entry_blocks_every_deletion(store, entry, data):
    put_model(store, "removed")
    backdate_blobs(store)
    expected_blobs = list_verified_blobs(store)
    write_file(store, entry, data)

    assert str(Path(entry)) in remove_model(store, "removed").problems[0]
    with pytest.raises(ModelFileError, match="nothing was pruned"):
        prune_store(store)
    assert list_verified_blobs(store) == expected_blobs


def test_blob_directory_shared_with_another_store_is_marked_from_both(store, other_store):
    link_entry(other_store, build_manifest(other_store, b"weights"))
    store.root.mkdir()
    (store.root / "blobs").symlink_to(other_store.root / "blobs")
    assert prune_store(store).file_count == 0
