"""Model names, lookup, removal, pruning and the atomicity of store writes."""

import errno
import itertools
import json
import os
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from puna.errors import ModelFileError, ModelNotFoundError, PunaError, RequestError
from puna.protocol import Message, Options
from puna.store import (
    MediaType,
    ModelName,
    Store,
    copy_model,
    open_store_writer,
    prune_store,
    remove_model,
    resolve_local_model,
)
from puna.store import store as store_module
from puna.store.details import FILE_TYPES, build_tags_response
from tests.support.stores import list_verified_blobs, put_model, read_weights


def backdate_files(store):
    for path in store.root.rglob("*"):
        os.utime(path, (0, 0), follow_symlinks=not path.is_symlink())


def add_orphan_blob(store, data=b"orphan"):
    with open_store_writer(store, keep_blobs=True) as writer:
        return writer.add_chunks([data])


@pytest.mark.parametrize(
    ("text", "parts", "display_name"),
    [
        ("m", ("registry.ollama.ai", "library", "m", "latest"), "m:latest"),
        ("me/llama3.2:1b-q4_K_M", ("registry.ollama.ai", "me", "llama3.2", "1b-q4_K_M"), "me/llama3.2:1b-q4_K_M"),
        ("registry.ollama.ai/library/m:t", ("registry.ollama.ai", "library", "m", "t"), "m:t"),
        ("http://host:5000/a/b", ("host:5000", "a", "b", "latest"), "host:5000/a/b:latest"),
        ("huggingface.co/A/B:Q8_0", ("huggingface.co", "A", "B", "Q8_0"), "huggingface.co/A/B:Q8_0"),
    ],
)
def test_names_follow_ollamas_grammar(text, parts, display_name):
    assert (ModelName.parse(text).parts, str(ModelName.parse(text))) == (parts, display_name)


@pytest.mark.parametrize(
    "text", ["", "..", "../a/b", "a/../b", "m:..", "/m", "a/b/c/d", "a b", "m\n", "é", "m@sha256:1"]
)
def test_name_cannot_escape_store(text):
    with pytest.raises(RequestError, match="invalid model name"):
        ModelName.parse(text)


@pytest.mark.parametrize("text", ["hf.co/gpt2", "hf.co/a/b/", "https://huggingface.co/a/b/blob/main/c.gguf"])
def test_invalid_hub_name_error_shows_syntax(text):
    with pytest.raises(RequestError, match=r"hf\.co/ORG/REPO"):
        resolve_local_model(text)


def test_model_settings_round_trip(store):
    settings = {
        "system": "Sé breve.\n",
        "parameters": Options(stop=("a", "b"), temperature=0.0, use_mmap=False),
        "messages": (Message("user", "Hi"), Message("assistant", "Hello")),
        "licenses": ("one", "two"),
        "requires": "0.14.0",
    }
    resolved_model = store.resolve_model(put_model(store, "m", **settings))
    assert {key: getattr(resolved_model, key) for key in settings} == settings


def test_lookup_ignores_case_and_keeps_stored_case(store):
    put_model(store, "Team/Model:Tag", b"old")
    put_model(store, "team/model:tag", b"new")
    put_model(store, "TEAM/second")

    assert {str(model.name) for model in store.list_models().models} == {"Team/Model:Tag", "Team/second:latest"}
    assert read_weights("TEAM/MODEL:TAG") == b"new"


def test_path_takes_precedence_over_stored_model(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored = store.resolve_model(put_model(store, "m"))
    (tmp_path / "m").mkdir()
    assert resolve_local_model("m") == stored  # the directory has no model files

    (tmp_path / "m/model.safetensors").touch()
    assert resolve_local_model("m").weights == str(tmp_path / "m")
    assert resolve_local_model("m", allow_paths=False) == stored
    with pytest.raises(RequestError):
        resolve_local_model(str(tmp_path / "m"), allow_paths=False)
    for missing in ("gone.gguf", "./gone", "~/gone", "/no such/directory"):
        with pytest.raises(ModelNotFoundError, match="no such file or directory"):
            resolve_local_model(missing)


def test_old_blob_names_open_and_are_never_renamed(store):
    put_model(store, "old")
    for blob in list(store.layout.blobs.iterdir()):
        blob.rename(blob.with_name(blob.name.replace("-", ":")))
    before = {path: path.stat().st_ino for path in store.layout.blobs.iterdir()}

    put_model(store, "same")
    copy_model(store, "old", "copy")
    assert read_weights("old") == read_weights("same") == read_weights("copy") == b"weights"
    assert {path: path.stat().st_ino for path in store.layout.blobs.iterdir()} == before


def test_service_store_is_read_only(other_store, monkeypatch):
    put_model(other_store, "theirs")
    before = {path: path.stat().st_mtime_ns for path in other_store.root.rglob("*")}
    monkeypatch.setattr(store_module, "SERVICE_ROOT", other_store.root)
    assert not Store().list_models().models
    monkeypatch.delenv("PUNA_MODELS")
    store = Store()

    assert store.root == Path.home() / ".ollama/models" and read_weights("theirs") == b"weights"
    with pytest.raises(RequestError, match="ollama rm theirs"):
        remove_model(store, "theirs")
    copy_model(store, "theirs", "mine")
    assert list_verified_blobs(store) == list_verified_blobs(other_store)
    remove_model(store, "mine")
    prune_store(store)
    assert {path: path.stat().st_mtime_ns for path in other_store.root.rglob("*")} == before


def test_rm_deletes_only_unshared_blobs(store):
    put_model(store, "kept")
    kept = list_verified_blobs(store)
    put_model(store, "team/gone", system="extra")
    copy_model(store, "team/gone", "alias")

    assert remove_model(store, "team/gone").file_count == 0
    assert remove_model(store, "alias").file_count == 2
    assert list_verified_blobs(store) == kept and not list(store.layout.manifests.glob("*/team"))
    with pytest.raises(ModelNotFoundError, match="model 'alias' not found"):
        remove_model(store, "alias")


def test_layers_of_unknown_types_are_skipped_and_kept(store):
    model = put_model(store, "m")
    manifest = json.loads(model.data)
    blob = add_orphan_blob(store)
    manifest["layers"].append({"mediaType": "application/x-new", "digest": blob.name.replace("-", ":"), "size": 6})
    model.path.write_text(json.dumps(manifest))
    backdate_files(store)

    assert prune_store(store).file_count == 0 and read_weights("m") == b"weights"


def test_prune_keeps_recent_partial_unknown_and_pinned_files(store):
    put_model(store, "m")
    unused = add_orphan_blob(store)
    pinned = add_orphan_blob(store, b"held")
    protected_paths = [unused.with_name(f"{unused.name}-partial"), unused.with_name("notes.txt")]
    for path in protected_paths:
        path.write_bytes(b"x")
    backdate_files(store)
    protected_paths += [add_orphan_blob(store, b"fresh"), pinned]

    with open_store_writer(store) as writer:
        writer.pin_blob(pinned.name)
        assert prune_store(store, dry_run=True).byte_count == 6 and unused.exists()
        assert prune_store(store).file_count == 1
    assert not unused.exists() and all(path.exists() for path in protected_paths) and read_weights("m") == b"weights"


@pytest.mark.parametrize(
    "text", [b"", b"{", b"[]", b"[" * 100_000, b'{"config": {"digest": "../../x"}}', b" " * (5 << 20)], ids=len
)
def test_corrupt_manifest_is_reported_and_blocks_deletion(store, text):
    put_model(store, "healthy")
    put_model(store, "spare", b"spare")
    put_model(store, "broken", b"precious").path.write_bytes(text)
    for directory in list(store.get_model("healthy").path.parents)[1:4]:
        (directory / "notes.txt").write_text("stray")
    before = list_verified_blobs(store)
    backdate_files(store)

    response = build_tags_response(store)
    assert {model["name"] for model in response["models"]} == {"healthy:latest", "spare:latest"}
    assert len(response["warnings"]) == 1 and "puna rm broken:latest" in response["warnings"][0]
    assert read_weights("healthy") == b"weights"
    with pytest.raises(ModelFileError, match="broken:latest"):
        resolve_local_model("broken")
    with pytest.raises(ModelFileError, match="nothing was pruned"):
        prune_store(store)
    assert remove_model(store, "spare").problems
    put_model(store, "healthy", b"newer")
    assert list_verified_blobs(store) > before

    remove_model(store, "broken")
    assert prune_store(store).file_count == 6


def test_dangling_manifest_directory_blocks_deletion(store, tmp_path):
    put_model(store, "m")
    (store.layout.manifests / "elsewhere").symlink_to(tmp_path / "unmounted")
    assert "elsewhere" in remove_model(store, "m").problems[0] and len(list_verified_blobs(store)) == 4


def test_missing_blob_is_reported_with_digest(store):
    put_model(store, "healthy")
    model = put_model(store, "incomplete", b"lost")
    (layer,) = model.manifest.filter_layers(MediaType.MODEL)
    store.get_blob_path(model, layer).unlink()

    response = build_tags_response(store)
    assert len(response["models"]) == 2
    assert [
        f"incomplete:latest: its model layer, {layer.digest}, is missing" in line for line in response["warnings"]
    ] == [True]
    for operation in (lambda: resolve_local_model("incomplete"), lambda: copy_model(store, "incomplete", "healthy")):
        with pytest.raises(ModelFileError, match=layer.digest):
            operation()
    assert read_weights("healthy") == b"weights"


@pytest.mark.parametrize("name", ["../x", "/etc/x", "a/../../x", "a\\..\\x", "", ".x"])
def test_layer_file_name_cannot_escape_store(store, name):
    model = put_model(store, "m")
    manifest = json.loads(model.data)
    manifest["layers"][0] |= {"mediaType": MediaType.FILE, "name": name}
    model.path.write_text(json.dumps(manifest))
    with pytest.raises(ModelFileError, match="not a file name"):
        resolve_local_model("m")


def test_digest_mismatch_stores_nothing(store):
    with pytest.raises(RequestError, match="digest mismatch"), open_store_writer(store, keep_blobs=True) as writer:
        writer.add_chunks([b"bytes"], "sha256:" + "0" * 64)
    assert not list_verified_blobs(store)


OPERATIONS = {
    "replace": lambda store: put_model(store, "m", b"new", template="", parameters=Options()),
    "copy": lambda store: copy_model(store, "unrelated", "m"),
    "remove": lambda store: remove_model(store, "m"),
}
WRITE_CALLS = {"write", "fsync", "replace", "unlink", "rmdir", "mkdir", "symlink"}


def raise_disk_full():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def run_with_fault(operation, store, step, fault):
    """Run `operation` in a child process, and call `fault` before write number `step`. True if it has fewer writes."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, 9), "the change failed with a traceback"
        return status == 0
    writes = itertools.count()
    status = 1

    def inject_fault(_, event, function):
        is_write = (
            event == "c_call"
            and function.__name__ in WRITE_CALLS
            and function.__module__ in ("posix", None)
            and not isinstance(function.__self__, str)
        )
        if is_write and next(writes) == step:
            fault()

    try:
        sys.setprofile(inject_fault)
        operation(store)
        status = 0 if next(writes) <= step else 9
    except PunaError:
        status = 9
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(status)


@pytest.mark.parametrize("fault", [lambda: os._exit(9), raise_disk_full], ids=["killed", "full"])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_operation_is_atomic_under_fault_at_any_write(store, operation, fault, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    put_model(store, "unrelated", b"unrelated")
    outcomes = set()
    for step in itertools.count():
        put_model(store, "m", b"old")
        finished = run_with_fault(OPERATIONS[operation], store, step, fault)

        assert "warnings" not in build_tags_response(store) and list_verified_blobs(store)
        assert read_weights("unrelated") == b"unrelated"
        outcomes.add(read_weights("m") if store.find_model("m") else None)
        if finished:
            break
    assert outcomes == {b"old", {"replace": b"new", "copy": b"unrelated", "remove": None}[operation]}


def test_concurrent_writers_keep_shared_blobs(store):
    def put_and_remove(worker):
        for iteration in range(6):
            data = b"weights %d" % (iteration % 2)
            put_model(store, f"m{worker}", data)
            put_model(store, "contested", data)
            assert read_weights(f"m{worker}") == data
            remove_model(store, f"m{worker}")

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(put_and_remove, range(3)))
    assert "warnings" not in build_tags_response(store) and read_weights("contested") == b"weights 1"


def test_file_types_match_the_gguf_package():
    import gguf

    expected = {kind.value: kind.name.partition("_")[2].removesuffix("_MOE") for kind in gguf.LlamaFileType}
    shared = expected.keys() & FILE_TYPES.keys()
    assert len(shared) > 30 and all(FILE_TYPES[number] == expected[number] for number in shared)
