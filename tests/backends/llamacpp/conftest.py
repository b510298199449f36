import pytest


@pytest.fixture
def llamacpp_backend(monkeypatch):
    pytest.importorskip("llama_cpp")
    monkeypatch.setenv("PUNA_BACKEND", "llamacpp")
