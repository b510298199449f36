"""Runs the examples of each page, and compares their output with the page."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from puna.convert.convert import convert_model
from puna.store import Store
from tests.docs.output_matching import WILDCARD, matches_output
from tests.docs.pages import PAGES, ROOT, parse_steps
from tests.docs.session import Session, starts_server
from tests.support import registry as registry_module
from tests.support.model_store import add_model
from tests.support.scripted import TOOLS_TEMPLATE, write_scripted_directory
from tests.support.server import run_server
from tests.support.store_fixtures import link_kernel_cache

HUB_REPOSITORIES = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
)
PAGES_WITH_EMPTY_STORE = ("getting-started.md", "routes.md")  # they list the stored models
TRIAL_REPLY_PIECES = ["Hello!", " How can I", " help you today?"]


def write_adapter(directory, base_directory):
    directory.mkdir()
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "base_model_name_or_path": str(base_directory)}
    (directory / "adapter_config.json").write_text(json.dumps(config))
    prefix = "base_model.model.model.layers.0.self_attn.q_proj"
    rows = np.full((2, 64), 0.01, np.float32)
    tensors = {f"{prefix}.lora_A.weight": rows, f"{prefix}.lora_B.weight": rows.T}
    save_file(tensors, directory / "adapter_model.safetensors")


@pytest.fixture(scope="module")
def reader_files(tmp_path_factory):
    """The files that the examples expect the reader to have. Each model is a tiny one with a fixed reply."""
    directory = tmp_path_factory.mktemp("files")
    base = write_scripted_directory(directory / "base", TRIAL_REPLY_PIECES)
    weights = load_file(base / "model.safetensors")
    weights["model.embed_tokens.weight"][:3, -3:] = np.eye(3)  # `create` warns if the control tokens' rows are parallel
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    shutil.copytree(base, directory / "my-model")
    write_adapter(directory / "lora", base)
    convert_model(str(base), directory / "model.gguf")
    (directory / "notes.txt").write_text("Some notes.\n")
    (directory / "docs").mkdir()
    for name in ("sign.png", "docs/sign.png"):
        shutil.copy(ROOT / "docs/sign.png", directory / name)
    return directory


@pytest.fixture(scope="module")
def registry(tmp_path_factory, download_hub_model):
    """Serves the real Hub models that the examples pull, and a tiny model in place of qwen3:8b."""
    directory = tmp_path_factory.mktemp("registry")
    model_directory = write_scripted_directory(directory / "model", TRIAL_REPLY_PIECES, template=TOOLS_TEMPLATE)
    add_model(directory / "store", "qwen3", model_directory)
    store = Store(directory / "store")
    with registry_module.MockRegistry() as registry, pytest.MonkeyPatch.context() as patch:
        for name in ("compute_digest", "build_tree_entry"):  # the mock would hash each file on every request
            patch.setattr(registry_module, name, cache(getattr(registry_module, name)))
        registry.publish(store, store.get_model("qwen3"), "library/qwen3", "8b")
        for repository in HUB_REPOSITORIES:
            snapshot = download_hub_model(repository)
            paths = [path for path in snapshot.rglob("*") if path.is_file()]
            paths = [path for path in paths if path.suffix in (".json", ".txt", ".jinja", ".safetensors")]
            registry.hub[repository] = {str(path.relative_to(snapshot)): path.read_bytes() for path in paths}
        yield registry


@pytest.fixture(scope="module")
def variables(registry, tmp_path_factory):
    hub_home = tmp_path_factory.mktemp("hub")
    return {
        "HF_ENDPOINT": registry.url,
        "HF_HOME": str(hub_home),
        "HF_HUB_CACHE": str(hub_home / "hub"),
        "HF_HUB_OFFLINE": "0",
        "HF_TOKEN": "",
        "PUNA_REGISTRY": registry.url,
        "PUNA_CACHE": str(link_kernel_cache(tmp_path_factory.mktemp("cache"))),
        "PUNA_WEIGHT_CACHE": "1M",  # enables the tokenizer cache, and holds no model
        "PUNA_THREADS": "1",
        "PUNA_MAX_IMAGE_TOKENS": "64",
    }


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory, variables, reader_files):
    directory = tmp_path_factory.mktemp("server")
    add_model(directory / "store", "mine", reader_files / "base")
    with run_server(directory, **variables) as server:
        yield server


@pytest.fixture
def session(page, registry, shared_server, reader_files, tmp_path):
    """Pages share a server, unless they start their own."""
    shutil.copytree(reader_files, tmp_path, dirs_exist_ok=True)
    server = None if any(map(starts_server, parse_steps(page))) else shared_server
    environment = shared_server.environment | {"PUNA_HOST": "127.0.0.1:0"}
    if page in PAGES_WITH_EMPTY_STORE:
        environment["PUNA_MODELS"] = str(tmp_path / "store")
    with Session(tmp_path, environment, registry, server) as session:
        yield session


@pytest.mark.parametrize("page", [page for page in PAGES if parse_steps(page)])
def test_examples_print_the_documented_output(page, session):
    for step in parse_steps(page):
        assert step.text.strip() != WILDCARD, f"{page} must show the output of: {step.source}"

        exit_status, output = session.run_step(step)

        report = f"{step.source}\n--- {page} shows:\n{step.text}\n--- actual output:\n{output[-3000:]}"
        assert exit_status == int(step.text.startswith("Error:")), report
        assert matches_output(step.text, output), report


@pytest.mark.parametrize(
    ("expected", "actual", "is_match"),
    [
        ("…\nParis.", "pulling\nsuccess\nParis.\n", True),
        ("Paris.", "Warning: slow\nParis.\n", False),
        ("smol  3f2a9c0b11de  272 MB  2 seconds ago", "smol 0123456789ab 1.1 GB About a minute ago", True),
        ("8 tokens", "9 tokens", False),
        ('{"count": 8, "total_duration": 5, "score": 0.5}', '{"score":0.51,"count":8,"total_duration":7}', True),
        ('{"count": 8}', '{"count": 9}', False),
        ('{"score": 0.5}', '{"score": 0.6}', False),
        ('{"count": 8}', '{"count": 8, "other": 1}', False),
        ('{"ids": [1, "…"], "…": "…"}', '{"ids": [1, 2, 3], "other": 1}', True),
        ('{"ids": [1, "…"]}', '{"ids": []}', False),
        ('{"count": 8}', "Error: not JSON", False),
    ],
)
def test_output_matching_ignores_only_what_varies(expected, actual, is_match):
    assert matches_output(expected, actual) is is_match
