"""Fixtures that tests/store and tests/registry share."""

import os
from contextlib import suppress

import pytest

from puna import settings
from puna.registry import http, partial_blob, push
from puna.store import Store
from tests.support.registry import MockRegistry


def link_kernel_cache(directory):
    """Return `directory` as a cache that shares only the compiled kernels, since `prune` deletes cached weights."""
    kernel_directory = settings.get_cache_directory() / "kernels"
    with suppress(OSError):  # on Windows, a symlink needs a privilege
        kernel_directory.mkdir(parents=True, exist_ok=True, mode=0o700)
        # `Path.symlink_to` would skip the test under Wine.
        os.symlink(kernel_directory, directory / "kernels", target_is_directory=True)  # noqa: PTH211
    return directory


@pytest.fixture(autouse=True)
def store(tmp_path, tmp_path_factory, monkeypatch):
    """An empty store, in an offline environment with no credentials and no Hub cache."""
    monkeypatch.setenv("PUNA_CACHE", str(link_kernel_cache(tmp_path_factory.mktemp("cache"))))
    for name in ("HF_TOKEN", "HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME", "DOCKER_CONFIG", "PUNA_REGISTRY_LOGIN"):
        monkeypatch.delenv(name, raising=False)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("PUNA_HOST", "127.0.0.1:0")
    monkeypatch.setenv("PUNA_MODELS", str(tmp_path / "my store"))
    return Store()


@pytest.fixture
def other_store(tmp_path):
    return Store(tmp_path / "other")


@pytest.fixture
def registry(request, monkeypatch):
    """A mock registry. Part sizes and backoff are reduced, so that a 1 MB blob takes the multipart code paths."""
    monkeypatch.setattr(partial_blob, "MIN_PART_BYTES", 64 << 10)
    monkeypatch.setattr(push, "MIN_PART_BYTES", 300_000)
    monkeypatch.setattr(http, "INITIAL_BACKOFF_SECONDS", 0.002)
    with MockRegistry(**getattr(request, "param", {})) as running:
        yield running
