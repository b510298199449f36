import pytest

from tests.convert.support import write_unpadded_model
from tests.support.gguf_fixtures import run_cli, run_llama_cpp  # noqa: F401


@pytest.fixture(autouse=True)
def _isolate_environment(monkeypatch):
    monkeypatch.setenv("PUNA_HOST", "127.0.0.1:0")
    monkeypatch.setenv("PUNA_THREADS", "1")


@pytest.fixture(scope="session")
def base_directory(tmp_path_factory):
    return write_unpadded_model(tmp_path_factory.mktemp("evaluation") / "base")
