import pytest

from tests.convert.support import write_unpadded_model
from tests.support.gguf_fixtures import f32_gguf, q8_gguf, run_cli, run_llama_cpp  # noqa: F401


@pytest.fixture(autouse=True)
def _isolated_store(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("PUNA_MODELS", str(tmp_path_factory.mktemp("store")))
    monkeypatch.setenv("PUNA_HOST", "127.0.0.1:0")
    monkeypatch.setenv("PUNA_THREADS", "1")


@pytest.fixture
def model_directory(tmp_path):
    """A valid model directory that the test may modify."""
    return write_unpadded_model(tmp_path / "my model")


@pytest.fixture(scope="session")
def base_directory(tmp_path_factory):
    """The same model, shared between tests, which must not modify it."""
    return write_unpadded_model(tmp_path_factory.mktemp("shared") / "base")
