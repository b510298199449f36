"""Pulls from a mock registry with injected faults."""

import errno
import os
import re
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from puna.errors import DiskError, ModelNotFoundError, RegistryError, RequestError, UnsupportedError
from puna.registry import download, partial_blob, pull_model, resolve_or_pull
from puna.registry.partial_blob import MIN_PART_BYTES, read_part_progress
from puna.store import MediaType, prune_store
from puna.system import file_io
from tests.support.processes import PUNA_COMMAND, find_free_port, run_process
from tests.support.registry import MockRegistry
from tests.support.stores import build_environment, list_verified_blobs, make_random_bytes, put_model, run_puna

BLOB_SIZE = 1_200_000


@pytest.fixture
def published(registry, other_store):
    model = put_model(other_store, "source", make_random_bytes(BLOB_SIZE))
    return registry.publish(other_store, model), model


def assert_model_stored(store, name, model):
    assert store.get_model(name).data == model.data
    assert list_verified_blobs(store) == {layer.digest.replace(":", "-") for layer in model.manifest.blobs}


def test_pull_reports_ollama_statuses_and_fetches_each_byte_once(store, registry, published):
    name, model = published
    events = []
    pull_model(name, events.append, insecure=True)

    assert_model_stored(store, name, model)
    assert registry.sent_bytes == model.manifest.size
    layers = [f"pulling {layer.digest[7:19]}" for layer in model.manifest.blobs]
    statuses = list(dict.fromkeys(line.status for line in events))
    assert statuses == ["pulling manifest", *layers, "verifying sha256 digest", "writing manifest", "success"]
    counts = [line.completed for line in events if line.status == layers[0]]
    assert counts == sorted(counts) and counts[-1] == BLOB_SIZE

    pull_model(name, insecure=True)
    assert registry.sent_bytes == model.manifest.size


@pytest.mark.parametrize(
    "faults",
    [
        ["stall", None, "stall", "stall"],
        ["hang", None, "hang"],
        [None, None, "slow"],
        ["drop"] * 20,
        [None, "corrupt"],
        [None, None, "ignore_range"],
        [429, 429, None, 503, 429, 500, 502],
        ["drop", 429, "stall", "corrupt", "drop", 503, "hang", "ignore_range"],
    ],
    ids=str,
)
@pytest.mark.parametrize("registry", [{}, {"redirect": 307}], indirect=True, ids=["direct", "redirected"])
def test_pull_recovers_from_faults(store, registry, published, faults, short_stall_timeout):
    registry.faults.extend(faults)
    pull_model(published[0], insecure=True)

    assert not registry.faults
    assert_model_stored(store, *published)


def test_blob_is_sent_once_without_range_support(store, registry, published):
    registry.ignore_ranges = True
    pull_model(published[0], insecure=True)

    assert registry.sent_bytes == published[1].manifest.size
    assert_model_stored(store, *published)


def test_dropped_connection_is_retried_without_range_support(store, registry, published, short_stall_timeout):
    registry.ignore_ranges = True
    registry.faults.extend(["drop", "drop", "stall"])
    pull_model(published[0], insecure=True)
    assert_model_stored(store, *published)


def test_pull_succeeds_with_one_connection(store, registry, published):
    registry.max_downloads = 1
    registry.rate = 3_000_000
    pull_model(published[0], insecure=True)
    assert_model_stored(store, *published)


@pytest.mark.parametrize("registry", [{"redirect": 307, "auth": "key"}], indirect=True)
def test_expired_tokens_and_signed_urls_are_renewed(store, registry, published):
    registry.token_uses = 2
    registry.link_uses = 2
    pull_model(published[0], insecure=True)

    assert registry.issued_token_count > 3
    assert_model_stored(store, *published)


def test_persistent_digest_mismatch_stores_nothing(store, registry, published):
    name, model = published
    digest = model.manifest.layers[0].digest
    registry.blobs[digest] = make_random_bytes(BLOB_SIZE, seed=1)

    with pytest.raises(RegistryError, match=f"digest mismatch.*{digest}"):
        pull_model(name, insecure=True)
    assert not list_verified_blobs(store) and not store.list_models().models


def test_pull_fails_after_max_attempts(store, registry, published):
    registry.faults.extend([503] * 100)
    with pytest.raises(RegistryError, match=r"503.*next pull resumes"):
        pull_model(published[0], insecure=True)


def measure_resumed_bytes(store, source, model):
    """Pull `model` from a new registry, and return the number of bytes that it sent."""
    with MockRegistry() as registry:
        name = registry.publish(source, model)
        pull_model(name, insecure=True)
    assert_model_stored(store, name, model)
    return registry.sent_bytes


def test_interrupted_pull_keeps_partial_blob(store, other_store, registry, published):
    name, model = published
    registry.pause_after_bytes = BLOB_SIZE // 2

    def interrupt(progress):
        if progress.completed >= BLOB_SIZE // 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pull_model(name, interrupt, insecure=True)
    assert not list_verified_blobs(store)
    for path in store.root.rglob("*"):
        os.utime(path, (0, 0))
    prune_store(store)

    assert measure_resumed_bytes(store, other_store, model) <= model.manifest.size - BLOB_SIZE // 2


def test_pull_resumes_after_repeated_kills(store, other_store):
    model = put_model(other_store, "large", make_random_bytes(1 << 20) * 40)
    layer = model.manifest.layers[0]
    partial_path = store.layout.private / "downloads" / layer.digest.replace(":", "-")
    recorded_bytes = 0
    for megabytes in (3, 20):
        with MockRegistry() as registry:
            registry.pause_after_bytes = megabytes << 20
            command = [*PUNA_COMMAND, "pull", "--insecure", registry.publish(other_store, model)]
            with subprocess.Popen(command, env=build_environment(store)) as process:
                assert registry.paused.wait(300)
                # A kill loses the data in the socket buffers, so wait until nearly all of it is recorded.
                while sum(read_part_progress(partial_path, layer.size)) < recorded_bytes + registry.sent_bytes - (
                    1 << 20
                ):
                    time.sleep(0.005)
                process.kill()
            recorded_bytes = sum(read_part_progress(partial_path, layer.size))
        assert not list_verified_blobs(store)

    assert measure_resumed_bytes(store, other_store, model) <= model.manifest.size - (21 << 20)


@pytest.mark.parametrize("interruption", ["client disconnects", "server is killed"])
def test_api_pull_resumes(store, other_store, registry, published, interruption, monkeypatch):
    import ollama

    monkeypatch.setattr(partial_blob, "MIN_PART_BYTES", MIN_PART_BYTES)  # as in the server
    name, model = published
    registry.pause_after_bytes = model.manifest.config.size + 1  # the config and the first megabyte are sent
    host = f"127.0.0.1:{find_free_port()}"
    with run_process(
        [*PUNA_COMMAND, "serve"], build_environment(store, PUNA_HOST=host), url=f"http://{host}"
    ) as server:
        events = ollama.Client(host).pull(name, insecure=True, stream=True)
        received_bytes = next(line.completed for line in events if line.completed)
        if interruption == "server is killed":
            server.kill()
        else:
            events.close()
        # If the first pull still held the blob lock, this one would block.
        assert measure_resumed_bytes(store, other_store, model) <= model.manifest.size - received_bytes


def test_disk_space_is_checked_before_download(store, registry, published, monkeypatch):
    usage = shutil.disk_usage("/")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    name, model = published

    with pytest.raises(DiskError, match=rf"\({model.manifest.size} bytes\).*\(1000 bytes\)"):
        pull_model(name, insecure=True)
    assert registry.sent_bytes == 0


def test_pull_resumes_after_disk_full(store, other_store, published, monkeypatch):
    name, model = published
    write = file_io.write_at

    def write_until_full(descriptor, data, offset):
        if offset > BLOB_SIZE // 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, data, offset)

    with monkeypatch.context() as patch, pytest.raises(DiskError, match=r"needs .* \(\d+ bytes\).* free") as error_info:
        patch.setattr(file_io, "write_at", write_until_full)
        pull_model(name, insecure=True)
    required_bytes = int(re.search(r"\((\d+) bytes", str(error_info.value))[1])
    assert measure_resumed_bytes(store, other_store, model) == required_bytes < BLOB_SIZE


def test_write_failure_is_reported_without_traceback(store, published):
    import resource

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (BLOB_SIZE // 2, BLOB_SIZE // 2))

    result = run_puna(store, "pull", "--insecure", published[0], preexec_fn=limit_file_size)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("Error: not enough disk space")


@pytest.mark.parametrize("media_type", [MediaType.MODEL, MediaType.TEMPLATE])
def test_pull_repairs_corrupt_layer(store, registry, published, media_type):
    name, model = published
    stored = pull_model(name, insecure=True)
    (layer,) = model.manifest.filter_layers(media_type)
    with store.get_blob_path(stored, layer).open("r+b") as file:
        file.seek(layer.size // 2)
        file.write(bytes(4))

    (problem,) = store.find_corrupt_layers(stored, verify_digests=True)
    assert name in problem and layer.digest in problem and layer.label in problem
    registry.sent_bytes = 0
    pull_model(name, insecure=True)
    assert registry.sent_bytes == layer.size
    assert_model_stored(store, name, model)


def test_pull_restores_empty_manifest_without_download(store, registry, published):
    name, model = published
    pull_model(name, insecure=True).path.write_bytes(b"")
    registry.sent_bytes = 0
    pull_model(name, insecure=True)

    assert registry.sent_bytes == 0
    assert_model_stored(store, name, model)


def test_concurrent_pulls_download_blob_once(store, registry, published, other_store):
    name, model = published
    second = registry.publish(other_store, model, tag="second")
    registry.rate = 1_000_000
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda model_name: pull_model(model_name, insecure=True), [name, second, name]))

    # Each pull may fetch the config blob, to check `requires`; every other blob is fetched once.
    assert registry.sent_bytes - model.manifest.size in [count * model.manifest.config.size for count in range(3)]
    assert_model_stored(store, second, model)


def test_update_fetches_only_new_layers_and_keeps_old_ones(store, registry, published, other_store):
    name, _ = published
    pull_model(name, insecure=True)
    newer = put_model(other_store, "source", make_random_bytes(BLOB_SIZE), template="new {{ .Prompt }}")
    registry.publish(other_store, newer)
    registry.sent_bytes = 0

    old_blobs = list_verified_blobs(store)
    events = []
    pull_model(name, events.append, insecure=True)
    assert registry.sent_bytes < 1000
    assert store.get_model(name).data == newer.data and events[-2].status.startswith(f"replaced model '{name}'")
    assert list_verified_blobs(store) == old_blobs | {layer.digest.replace(":", "-") for layer in newer.manifest.blobs}


def test_the_rate_limit_is_shared_by_all_connections(published):
    started = time.monotonic()
    pull_model(published[0], insecure=True, limit_rate=2 * BLOB_SIZE)
    assert time.monotonic() - started > 0.5 - 3 * download.TICK_SECONDS


def test_memory_warning_precedes_download(published, monkeypatch):
    monkeypatch.setenv("PUNA_MAX_MEMORY", "1M")
    events = []
    pull_model(published[0], events.append, insecure=True)
    assert re.match(r"warning: .* take 1.2 MB, and PUNA_MAX_MEMORY leaves 1.0 MB", events[1].status)


def test_bare_name_is_pulled_once_from_default_registry(registry, published, other_store, monkeypatch):
    registry.publish(other_store, published[1], "library/tiny")
    monkeypatch.setenv("PUNA_REGISTRY", registry.url)

    assert resolve_or_pull("tiny").name == "tiny:latest"
    requests = len(registry.requests)
    assert resolve_or_pull("TINY").template == "{{ .Prompt }}!"
    assert len(registry.requests) == requests


def test_pull_errors_state_cause(registry, published, monkeypatch):
    name, model = published
    with pytest.raises(ModelNotFoundError, match="pull model manifest: file does not exist"):
        pull_model(f"{registry.host}/team/absent", insecure=True)
    with pytest.raises(RegistryError, match="--insecure"):
        pull_model(name)
    with pytest.raises(RequestError, match="--insecure"):
        pull_model(f"http://{name}")
    registry.manifests["team/page", "latest"] = b"<html>Sign in to the network</html>"
    with pytest.raises(RegistryError, match="is a registry"):
        pull_model(f"{registry.host}/team/page", insecure=True)
    registry.manifests["team/mlx", "latest"] = model.data.replace(b"image.model", b"image.tensor")
    with pytest.raises(UnsupportedError, match="no GGUF layer"):
        pull_model(f"{registry.host}/team/mlx", insecure=True)
    monkeypatch.setenv("PUNA_REGISTRY", f"http://127.0.0.1:{find_free_port()}")
    with pytest.raises(RegistryError, match=r"'typo:latest' is not on this machine.*cannot reach 127"):
        resolve_or_pull("typo")
