"""These tests run in Triton's interpreter, or with TRITON_INTERPRET=0 on a GPU."""

import os
from importlib.util import find_spec

import pytest

os.environ.setdefault("TRITON_INTERPRET", "1")
collect_ignore_glob = [] if find_spec("triton") else ["test_*.py"]


@pytest.fixture
def device(monkeypatch):
    """One device, listed three times so that a model can be split into pipeline stages."""
    from puna.backends.cuda import discovery

    monkeypatch.setenv("PUNA_BACKEND", "cuda")
    first = discovery.get_usable_devices()[0]
    monkeypatch.setattr(discovery, "get_usable_devices", lambda: [first] * 3)
    return first
