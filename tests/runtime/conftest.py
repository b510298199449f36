import pytest

import puna
from tests.support.tiny import write_tiny_directory


@pytest.fixture(scope="session")
def tiny_directory(tmp_path_factory):
    return write_tiny_directory(tmp_path_factory.mktemp("runtime") / "tiny llama")


@pytest.fixture(scope="module")
def model(tiny_directory):
    with puna.load(tiny_directory) as loaded:
        yield loaded


@pytest.fixture(autouse=True)
def _use_one_thread(monkeypatch):
    monkeypatch.setenv("PUNA_THREADS", "1")
