"""Pull and push of manifest lists, and the `requires` check."""

import json

import pytest

from puna.errors import ModelFileError, RegistryError, UnsupportedError
from puna.registry import pull_model, push_model
from puna.store import copy_model
from tests.support.ollama_layout import (
    LIST_TYPE,
    MANIFEST_TYPE,
    backdate_blobs,
    build_list,
    build_manifest,
    encode_json,
    get_blob_path,
    link_entry,
    write_blob,
)
from tests.support.stores import list_verified_blobs, read_weights, run_ollama_server
from tests.support.tiny import write_tiny_gguf


def publish(registry, source_store, document):
    registry.manifests["team/m", "latest"] = encode_json(document)
    registry.blobs |= {path.name.replace("-", ":"): path for path in source_store.root.glob("blobs/*")}
    return f"{registry.host}/team/m"


def test_pull_of_manifest_list_fetches_one_child(store, other_store, registry):
    document = build_list(other_store, "mlx", "ggml", "llamacpp")
    name = publish(registry, other_store, document)
    model = pull_model(name, insecure=True)

    assert registry.requests[0].headers["Accept"].startswith(LIST_TYPE)
    assert read_weights(name) == b"llamacpp" and model.digest == document["manifests"][2]["digest"][7:]
    v2_path = store.root / "manifests-v2" / registry.host.replace(":", "%3A") / "team/m/latest"
    assert v2_path.read_bytes() == encode_json(document) and not v2_path.readlink().is_absolute()
    # Old versions of Ollama delete every blob that the legacy manifest does not list.
    anchor = json.loads((store.root / "manifests" / registry.host / "team/m/latest").read_bytes())
    assert {get_blob_path(store, layer).name for layer in (*anchor["layers"], anchor["config"])} == list_verified_blobs(
        store
    )
    assert len(list_verified_blobs(store)) == 4

    with pytest.raises(ModelFileError, match="mlx variant is not in the store"):
        push_model(name, insecure=True)
    copy_model(store, name, f"{name}:copy")
    push_model(f"{name}:copy", insecure=True)
    assert registry.manifests["team/m", "copy"] == model.data


def test_push_of_manifest_list_uploads_every_child(store, registry):
    document = build_list(store, "mlx", "llamacpp")
    expected_digests = {name.replace("-", ":") for name in list_verified_blobs(store)}
    link_entry(store, document, f"manifests-v2/{registry.host.replace(':', '%3A')}/team/m/latest")
    push_model(f"{registry.host}/team/m", insecure=True)
    assert registry.manifests["team/m", "latest"] == encode_json(document) and set(registry.blobs) == expected_digests


def test_pull_rejects_unusable_manifest_list(store, other_store, registry):
    with pytest.raises(UnsupportedError, match=r"no GGUF variant.*mlx"):
        pull_model(publish(registry, other_store, build_list(other_store, "mlx")), insecure=True)
    document = build_list(other_store, "ggml")
    name = publish(registry, other_store, document)
    registry.blobs[document["manifests"][0]["digest"]] = encode_json(build_manifest(other_store, b"other"))
    with pytest.raises(RegistryError, match="digest mismatch"):
        pull_model(name, insecure=True)
    assert not list_verified_blobs(store)


def test_requires_is_checked_before_weights_are_downloaded(store, other_store, registry):
    manifest = build_manifest(other_store, b"weights", requires="0.100.0")
    with pytest.raises(UnsupportedError, match=r"requires Ollama 0\.100\.0"):
        pull_model(publish(registry, other_store, manifest), insecure=True)
    assert not any(manifest["layers"][0]["digest"] in request.path for request in registry.requests)
    for requires in ("0.40.26", "v0.9", "malformed"):
        name = publish(registry, other_store, build_manifest(other_store, b"weights", requires=requires))
        assert store.read_config(pull_model(f"{name}:local", insecure=True)).requires == requires


def test_old_ollama_opens_pulled_manifest_list_and_keeps_its_blobs(
    store, other_store, registry, peers_directory, tmp_path
):
    weights = write_tiny_gguf(tmp_path / "tiny.gguf").read_bytes()
    child = write_blob(
        other_store, MANIFEST_TYPE, encode_json(build_manifest(other_store, weights, model_format="gguf"))
    )
    document = {"schemaVersion": 2, "mediaType": LIST_TYPE, "manifests": [child | {"runner": "llamacpp"}]}
    copy_model(store, str(pull_model(publish(registry, other_store, document), insecure=True).name), "m")
    backdate_blobs(store)
    expected_blobs = list_verified_blobs(store)

    with run_ollama_server(peers_directory, store, tmp_path) as ollama:  # it deletes unreferenced blobs at start-up
        assert "llama" in ollama("show", "m")
    assert list_verified_blobs(store) == expected_blobs and read_weights("m") == weights
