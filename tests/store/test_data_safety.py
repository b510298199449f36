"""Commands that remove or replace a model act on the one that the name resolves to, and report it."""

import io
import re

import pytest

from puna.errors import ModelFileError, ModelNotFoundError, RequestError
from puna.store import ModelName, Store, copy_model, prune_store, remove_model
from puna.store.archive import export_model, import_model
from tests.support.ollama_layout import (
    V2_ENTRY,
    backdate_blobs,
    build_list,
    build_manifest,
    encode_json,
    get_blob_path,
    link_entry,
    write_blob,
    write_file,
)
from tests.support.processes import PUNA_COMMAND, find_free_port, run_process
from tests.support.stores import build_environment, list_verified_blobs, put_model, read_weights, run_puna


def export_archive(store, name):
    archive = io.BytesIO()
    export_model(store, store.get_model(name), archive)
    return io.BytesIO(archive.getvalue())


@pytest.mark.parametrize(("name", "writable_name"), [("org/m", "hf.co/org/m"), ("m:local", "m")])
def test_rm_of_read_only_model_keeps_other_candidates(store, other_store, name, writable_name):
    put_model(other_store, name, b"service")
    put_model(store, writable_name, b"writable")
    with pytest.raises(RequestError, match="only reads"):
        remove_model(Store(store.root, read_only=(other_store.root,)), name)
    assert read_weights(writable_name) == b"writable"


@pytest.mark.parametrize("host", ["registry.ollama.ai", "ollama.com"])
def test_explicit_registry_host_never_resolves_to_hub(store, host):
    put_model(store, "hf.co/org/m", b"hub")
    with pytest.raises(ModelNotFoundError):
        remove_model(store, f"{host}/org/m")
    assert read_weights("org/m") == b"hub"


def test_bare_name_prints_source_with_and_without_server(store, tmp_path):
    def assert_prints_source(*arguments, env=None):
        put_model(store, "hf.co/org/m")
        result = run_puna(store, *arguments, env=env)
        assert result.returncode == 0
        assert re.search(r"org/m is hf\.co/org/m:latest in the (server's )?store", result.stderr)

    assert_prints_source("cp", "org/m", "copy")
    assert_prints_source("export", "org/m", tmp_path / "m.tar")
    assert_prints_source("rm", "org/m")
    env = {"PUNA_HOST": f"127.0.0.1:{find_free_port()}"}
    with run_process([*PUNA_COMMAND, "serve"], build_environment(store, **env), url=f"http://{env['PUNA_HOST']}"):
        assert_prints_source("cp", "org/m", "copy", env=env)
        assert_prints_source("rm", "org/m", env=env)


def test_import_of_stored_child_keeps_manifest_list(store):
    link_entry(store, build_list(store, "mlx", "llamacpp"))
    expected = list_verified_blobs(store)
    import_model(store, export_archive(store, "m"), "m.tar")
    backdate_blobs(store)
    assert prune_store(store).file_count == 0 and list_verified_blobs(store) == expected


def test_replacing_list_with_its_own_child_is_reported(store):
    link_entry(store, build_list(store, "mlx", "llamacpp"))
    import_model(store, export_archive(store, "m"), "m.tar", ModelName.parse("plain"))
    (warning,) = copy_model(store, "plain", "m")
    assert warning.startswith("replaced model 'm:latest'")


def test_import_replaces_unreadable_model_only_by_explicit_name(store, other_store):
    put_model(other_store, "m", b"archived")
    write_file(store, V2_ENTRY, b'{"schemaVersion": 3}')
    with pytest.raises(RequestError, match="already stored as m:latest"):
        import_model(store, export_archive(other_store, "m"), "m.tar")
    assert (store.root / V2_ENTRY).read_bytes() == b'{"schemaVersion": 3}'
    import_model(store, export_archive(other_store, "m"), "m.tar", ModelName.parse("m"))
    assert read_weights("m") == b"archived"


def test_hidden_index_keeps_blobs_and_volume_metadata_does_not(store):
    write_file(store, ".index/m", encode_json(build_manifest(store, b"indexed")))
    write_file(store, ".Trash-1000/file", b"\0")
    write_blob(store, "unused", b"unused")
    assert prune_store(store).file_count == 1 and len(list_verified_blobs(store)) == 2
    write_file(store, ".index.db", b"SQLite format 3\0")
    with pytest.raises(ModelFileError, match="unknown format"):
        prune_store(store)


def test_prune_keeps_every_link_in_a_symlink_chain(store):
    manifest = build_manifest(store, b"weights")
    link_entry(store, manifest)
    first = get_blob_path(store, manifest["layers"][0])
    second, last = (first.with_name(f"sha256-{digit * 64}") for digit in "12")
    first.rename(last)
    second.symlink_to(last.name)
    first.symlink_to(second.name)
    assert prune_store(store).file_count == 0 and read_weights("m") == b"weights"
