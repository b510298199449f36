"""The cache of repacked weights. The expected logits come from a load with the cache disabled."""

import json
import mmap
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import puna
from puna import settings, system
from puna.backends.common import weight_cache
from puna.backends.cpu.weights import HostWeights
from puna.errors import ModelFileError
from puna.formats import file_version
from puna.formats.gguf import read_gguf
from puna.store import Store, prune_store, remove_model, weight_cache_checksums, weight_cache_files
from puna.system import file_mapping, memory
from tests.support.model_store import add_model
from tests.support.server import wait_until
from tests.support.tiny import write_tiny_directory, write_tiny_gguf

TOKENS = [5, 9, 200, 31, 77]
SHAPE = {"hidden_size": 256, "intermediate_size": 512}


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    """PUNA_CACHE is unchanged, so that kernels are not compiled again."""
    directory = tmp_path / "weights"
    monkeypatch.setenv("PUNA_WEIGHT_CACHE", "1G")
    monkeypatch.setattr(settings, "get_weight_cache_directory", lambda: directory)
    monkeypatch.setattr(weight_cache, "MIN_CACHED_BYTES", 1)
    monkeypatch.setattr(weight_cache_checksums, "SEGMENT_BYTES", 2 << 20)
    monkeypatch.setattr(weight_cache_files, "MIN_FREE_DISK_BYTES", 0)
    monkeypatch.setattr(file_mapping, "is_memory_backed", lambda directory: False)
    monkeypatch.setattr(file_mapping, "would_copy_gain_huge_pages", lambda memory: False)
    monkeypatch.setattr(file_version, "_FINE_TICK_NS", 0)
    monkeypatch.setattr(file_version, "_COARSE_TICK_NS", 0)
    return directory


@pytest.fixture
def model_path(tmp_path):
    return write_tiny_gguf(tmp_path / "model.gguf", **SHAPE)


@pytest.fixture
def repacked_names(monkeypatch):
    """The names of the tensors that have been read and repacked."""
    names = []
    load_tensor = HostWeights._load_tensor

    def record_name(self, name, *arguments):
        names.append(name)
        load_tensor(self, name, *arguments)

    monkeypatch.setattr(HostWeights, "_load_tensor", record_name)
    return names


def compute_logits(source):
    with puna.load(source) as model:
        return model.logits(TOKENS)[0]


def compute_uncached_logits(source):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PUNA_WEIGHT_CACHE", "0")
        return compute_logits(source)


def overwrite_bytes(path, offset, data):
    """Overwrite part of a file, and restore its modification time."""
    stat = path.stat()
    with path.open("r+b") as file:
        file.seek(offset, os.SEEK_END if offset < 0 else os.SEEK_SET)
        file.write(data)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


@pytest.mark.parametrize("suffix", [".gguf", ".source"])
def test_second_load_repacks_nothing_and_gives_identical_logits(model_path, cache_directory, repacked_names, suffix):
    source = model_path.with_suffix(suffix)
    expected = compute_uncached_logits(source)
    assert not cache_directory.exists()
    assert np.array_equal(compute_logits(source), expected)
    repacked_names.clear()
    assert np.array_equal(compute_logits(source), expected)
    assert not repacked_names
    (cache_file,) = cache_directory.iterdir()
    if sys.platform != "win32":  # which has ACLs instead of a mode
        assert cache_file.stat().st_mode & 0o077 == 0


CORRUPTIONS = {
    "first byte": lambda path: overwrite_bytes(path, 0, bytes([path.read_bytes()[0] ^ 1])),
    "second segment": lambda path: overwrite_bytes(path, (2 << 20) + 100, bytes(64)),
    "checksum": lambda path: overwrite_bytes(path, -8, b"abcd"),
    "trailer length": lambda path: overwrite_bytes(path, -4, b"\xff" * 4),
    "truncated": lambda path: os.truncate(path, 100_000),
    "empty": lambda path: os.truncate(path, 0),
    "missing weights": lambda path: path.write_bytes(path.read_bytes()[4096:]),
}


@pytest.mark.parametrize("corrupt_file", CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_corrupt_cache_file_is_replaced(model_path, cache_directory, caplog, corrupt_file):
    expected = compute_logits(model_path)
    (cache_file,) = cache_directory.iterdir()
    contents = cache_file.read_bytes()
    corrupt_file(cache_file)
    assert np.array_equal(compute_logits(model_path), expected)
    assert cache_file.read_bytes() == contents
    assert "cannot use these cached weights" in caplog.text


@pytest.mark.parametrize("corruption_time", ["never", "before", "after"])
def test_early_checksums_hide_no_corruption(model_path, cache_directory, repacked_names, corruption_time):
    expected = compute_logits(model_path)
    (cache_file,) = cache_directory.iterdir()
    repacked_names.clear()
    if corruption_time == "before":
        overwrite_bytes(cache_file, 100, bytes(64))
    with weight_cache_checksums.compute_checksums_early(model_path):
        pass
    assert weight_cache_checksums._early_checksums
    if corruption_time == "after":
        overwrite_bytes(cache_file, 100, bytes(64))
        os.utime(cache_file, (1, 1))
    assert np.array_equal(compute_logits(model_path), expected)
    assert bool(repacked_names) == (corruption_time != "never")


@pytest.mark.parametrize("change", ["overwrite", "truncate", "delete"])
def test_cache_file_changed_while_mapped_does_not_change_logits(model_path, cache_directory, change):
    expected = compute_logits(model_path)
    (cache_file,) = cache_directory.iterdir()
    os.utime(cache_file, (1, 1))
    with puna.load(model_path) as model:
        if change == "delete":
            shutil.rmtree(cache_directory)
        else:
            cache_file.write_bytes(bytes(cache_file.stat().st_size if change == "overwrite" else 0))
        assert np.array_equal(model.logits(TOKENS)[0], expected)


def test_source_edited_with_its_mtime_restored_is_read_again(model_path, cache_directory):
    original = compute_logits(model_path)
    offset = read_gguf(model_path).tensor_infos["blk.0.ffn_down.weight"].offset
    overwrite_bytes(model_path, offset, np.full(64, 0.5, np.float32).tobytes())
    edited = compute_logits(model_path)
    assert np.array_equal(edited, compute_uncached_logits(model_path)) and not np.array_equal(edited, original)
    assert len(list(cache_directory.iterdir())) == 1
    overwrite_bytes(model_path, offset, np.full(64, np.nan, np.float32).tobytes())
    with pytest.raises(ModelFileError, match="corrupt"):
        compute_logits(model_path)


def test_weights_cached_without_verification_are_not_used_with_it(model_path, monkeypatch):
    offset = read_gguf(model_path).tensor_infos["blk.0.ffn_down.weight"].offset
    overwrite_bytes(model_path, offset, np.full(64, np.nan, np.float32).tobytes())
    monkeypatch.setenv("PUNA_VERIFY", "0")
    puna.load(model_path).close()
    monkeypatch.delenv("PUNA_VERIFY")
    with pytest.raises(ModelFileError, match="corrupt"):
        puna.load(model_path)


def test_config_edit_that_permutes_rows_invalidates_the_cache(tmp_path):
    directory = write_tiny_directory(tmp_path / "model", **SHAPE)
    compute_logits(directory)
    config = json.loads((directory / "config.json").read_text())
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    config["num_attention_heads"] *= 2
    config["num_key_value_heads"] *= 2
    (directory / "config.json").write_text(json.dumps(config | {"head_dim": head_size // 2}))
    assert np.array_equal(compute_logits(directory), compute_uncached_logits(directory))


def test_source_written_within_a_timestamp_tick_is_not_cached(model_path, cache_directory, monkeypatch):
    monkeypatch.setattr(file_version, "_FINE_TICK_NS", 10**15)
    monkeypatch.setattr(file_version, "_COARSE_TICK_NS", 10**15)
    compute_logits(model_path)
    assert not cache_directory.exists()


def test_least_recently_used_file_is_evicted_at_the_size_limit(tmp_path, cache_directory, repacked_names, monkeypatch):
    first, second, third = (write_tiny_gguf(tmp_path / f"{seed}.gguf", seed, **SHAPE) for seed in range(3))
    compute_logits(first)
    (cache_file,) = cache_directory.iterdir()
    monkeypatch.setenv("PUNA_WEIGHT_CACHE", str(cache_file.stat().st_size * 5 // 2))
    for path in (second, first, third):
        compute_logits(path)
    assert len(list(cache_directory.iterdir())) == 2
    repacked_names.clear()
    compute_logits(first)
    compute_logits(third)
    assert not repacked_names


@pytest.mark.parametrize("cause", ["size limit", "full disk", "tmpfs", "not a directory"])
def test_unusable_cache_directory_changes_no_result(model_path, cache_directory, monkeypatch, caplog, cause):
    if cause == "size limit":
        monkeypatch.setenv("PUNA_WEIGHT_CACHE", "1000")
    elif cause == "full disk":
        monkeypatch.setattr(weight_cache_files, "MIN_FREE_DISK_BYTES", 1 << 60)
    elif cause == "tmpfs":
        monkeypatch.setattr(file_mapping, "is_memory_backed", lambda directory: True)
    else:
        cache_directory.touch()
    assert np.array_equal(compute_logits(model_path), compute_uncached_logits(model_path))
    assert not list(cache_directory.glob("*")) and not caplog.text


def test_removing_a_model_deletes_its_cached_weights(model_path, cache_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("PUNA_MODELS", str(tmp_path / "store"))
    add_model(tmp_path / "store", "tiny", model_path)
    compute_logits("tiny")
    assert list(cache_directory.iterdir())
    remove_model(Store(), "tiny")
    assert not list(cache_directory.iterdir())


def test_model_deleted_during_the_write_leaves_no_cached_weights(model_path, cache_directory, monkeypatch):
    def delete_model_and_encode_trailer(trailer):
        model_path.unlink()
        weight_cache_files.remove_orphaned_files()
        return weight_cache_files.encode_trailer(trailer)

    monkeypatch.setattr(weight_cache, "encode_trailer", delete_model_and_encode_trailer)
    compute_logits(model_path)
    assert not model_path.exists()
    assert not list(cache_directory.iterdir())


def test_pruning_an_empty_store_deletes_orphaned_weights(model_path, cache_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("PUNA_MODELS", str(tmp_path / "store"))
    compute_logits(model_path)
    model_path.unlink()
    prune_store(Store(), dry_run=True)
    assert list(cache_directory.iterdir())
    prune_store(Store())
    assert not list(cache_directory.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc (expected)")
class TestLinuxMappings:
    def test_copy_to_huge_pages_replaces_the_mapping(self, model_path, cache_directory, monkeypatch):
        expected = compute_logits(model_path)
        monkeypatch.setattr(file_mapping, "would_copy_gain_huge_pages", lambda memory: True)
        with puna.load(model_path) as model:
            wait_until(lambda: str(cache_directory) not in Path("/proc/self/maps").read_text())
            assert np.array_equal(model.logits(TOKENS)[0], expected)

    def test_mapped_cache_file_counts_as_used_memory(self, tmp_path, monkeypatch):
        size = 1 << 30
        monkeypatch.setattr(memory, "_get_available_memory", lambda _pids: 4 * size)
        free_bytes = system.get_memory_limits()[0].free_bytes
        with (tmp_path / f"sparse{memory.WEIGHT_CACHE_SUFFIX}").open("w+b") as file:
            file.truncate(size)
            with mmap.mmap(file.fileno(), size):
                assert system.get_memory_limits()[0].free_bytes <= free_bytes - size
