from pathlib import Path

import pytest
from huggingface_hub import constants

from puna.registry import download
from puna.store import notices
from tests.support import tiny
from tests.support.store_fixtures import other_store, registry, store  # noqa: F401


@pytest.fixture
def short_stall_timeout(monkeypatch):
    """Only for stall tests: in other tests, a loaded machine would cause a part to be downloaded twice."""
    monkeypatch.setattr(download, "STALL_TIMEOUT_SECONDS", 0.3)


@pytest.fixture(scope="module")
def gguf_path(tmp_path_factory):
    return tiny.write_tiny_gguf(tmp_path_factory.mktemp("hub") / "tiny.gguf")


@pytest.fixture
def files(gguf_path):
    return {path.name: path.read_bytes() for path in gguf_path.with_suffix(".source").iterdir()}


@pytest.fixture
def hub(registry, store, files, monkeypatch):  # noqa: F811
    """The repositories of a mock Hub, by name. Org/Tiny has `files`."""
    monkeypatch.setenv("HF_ENDPOINT", registry.url)
    monkeypatch.delenv("HF_HUB_OFFLINE")
    # huggingface_hub reads its environment on import.
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(Path.home() / "token"))
    monkeypatch.setattr(constants, "HF_STORED_TOKENS_PATH", str(Path.home() / "stored_tokens"))
    notices.warn_once.cache_clear()
    registry.hub["Org/Tiny"] = files
    return registry.hub
