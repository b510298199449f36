"""Isolates every test from the user's store and server, and provides fixtures for external test data."""

import gc
import os
import sys
from functools import cache
from pathlib import Path

import pytest

from tests.support.skips import EXPECTED_SUFFIX, SkipChecker

SHARED_DIRECTORY = Path(__file__).resolve().parents[2] / "shared"
# ../shared cannot be installed, so skipping the tests that depend on it is expected where it is absent.
_SHARED_SUFFIX = "" if SHARED_DIRECTORY.is_dir() else EXPECTED_SUFFIX
# Triton reads this when it is imported, which torch may do first.
os.environ.setdefault("TRITON_INTERPRET", "1")
# huggingface_hub overflows on a timeout of more than 24 days.
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.environ.get("HF_HUB_ETAG_TIMEOUT", "60")), 600))
# pytest-xdist runs a worker on every core. The thread pools of torch and NumPy would spin at barriers, waiting for
# threads that have no core. They read these variables when they are imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="report each unexpected skip as a failure")


def pytest_configure(config):
    gc.set_threshold(50_000)  # as in puna's own processes
    # Hypothesis looks for the owner of its generator with `gc.get_referrers`, which does not see frozen objects.
    config.addinivalue_line("filterwarnings", "ignore:It looks like `register_random`")
    if sys.platform == "win32":
        config.pluginmanager.import_plugin("tests.support.windows")
    if config.getoption("fail_on_skip"):
        config.pluginmanager.register(SkipChecker())


def pytest_unconfigure():
    gc.unfreeze()  # Triton reports objects that outlive the interpreter as leaks


@pytest.fixture(scope="session", autouse=True)
def _isolate_settings(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("OLLAMA_") or name in ("PUNA_HOST", "PUNA_API_KEY"):
                patch.delenv(name)
        patch.setenv("PUNA_CONFIG", "off")
        patch.setenv("PUNA_REGISTRY", "off")
        patch.setenv("PUNA_WEIGHT_CACHE", "0")
        patch.setenv("PUNA_MODELS", str(tmp_path_factory.mktemp("store")))
        yield


@pytest.fixture(scope="module", autouse=True)
def _freeze_heap():
    """Exempt existing objects from garbage collection. With torch and transformers, traversing them takes a second."""
    gc.collect()
    gc.freeze()


def _require_directory(directory, description):
    """Skip the test unless `directory` exists."""
    if not directory or not Path(directory).is_dir():
        pytest.skip(f"needs {description}")
    return Path(directory)


@pytest.fixture(scope="session")
def shared_directory():
    return _require_directory(SHARED_DIRECTORY, f"the shared directory beside the checkout{_SHARED_SUFFIX}")


@pytest.fixture(scope="session")
def peers_directory():
    return _require_directory(os.environ.get("PUNA_TEST_PEERS"), "llama.cpp and Ollama, in PUNA_TEST_PEERS")


@pytest.fixture(scope="session")
def cases_directory():
    return _require_directory(
        os.environ.get("PUNA_TEST_CASES"), f"the founding cases, in PUNA_TEST_CASES{_SHARED_SUFFIX}"
    )


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Return a function from a name to a cached `TinyModel`, whose directory a test must not modify."""
    from tests.support.model_configs import make_tiny_model

    root = tmp_path_factory.mktemp("tiny_models")
    return cache(lambda name: make_tiny_model(name, root / name))


@pytest.fixture(scope="session")
def download_hub_model():
    """Return a function that downloads a small public model, unless it is cached, and returns its directory."""
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.txt", "*.model", "*.jinja", "model.safetensors"]
    return lambda name: Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["onnx/*", "openvino/*"]))


@pytest.fixture(scope="session")
def smollm_directory(download_hub_model):
    return download_hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
