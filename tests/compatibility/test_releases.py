"""Files written by earlier releases still open with the same results, and JSON output keeps its keys and types."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

from tests.compatibility.observations import JSON_COMMANDS, evaluate_model, fetch_responses, run_json_command, run_puna
from tests.support.server import run_server

RELEASES_DIRECTORY = Path(__file__).with_name("releases")
RESULTS = {path.stem: json.loads(path.read_text()) for path in sorted(RELEASES_DIRECTORY.glob("*.json"))}


@pytest.fixture(params=RESULTS)
def expected(request, tmp_path, monkeypatch):
    """Extract a release's files into the working directory, and return the results that the release recorded."""
    with tarfile.open(RELEASES_DIRECTORY / f"{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PUNA_MODELS", str(tmp_path / "store"))
    monkeypatch.setenv("PUNA_HOST", "127.0.0.1:0")
    monkeypatch.setenv("PUNA_THREADS", "1")
    monkeypatch.setenv("PUNA_ISA", "portable")  # quantizes activations as the releases did, on any processor
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return RESULTS[request.param]


def assert_same_results(name, expected):
    actual = evaluate_model(name)
    assert actual["token_ids"] == expected["token_ids"], name
    assert actual["chat_prompt_tokens"] == expected["chat_prompt_tokens"], name
    # Activations are quantized to 8 bits for Q8_0 weights, and instruction sets round them differently.
    np.testing.assert_allclose(actual["logits"], expected["logits"], atol=0.06, err_msg=name)


def assert_compatible(actual, expected, path, *, compare_values=False):
    """`actual` may add object keys to `expected`, at any depth, but may not remove one or change a value's type."""
    assert type(actual) is type(expected), f"{path}: expected {type(expected).__name__}, got {actual!r}"
    if isinstance(expected, dict):
        assert not expected.keys() - actual.keys(), f"{path}: missing keys {expected.keys() - actual.keys()}"
        for key, value in expected.items():
            assert_compatible(actual[key], value, f"{path}.{key}", compare_values=compare_values)
    elif isinstance(expected, list):
        assert len(actual) == len(expected) if compare_values else actual or not expected, f"{path}: wrong length"
        for index, items in enumerate(zip(actual, expected, strict=False)):
            assert_compatible(*items, f"{path}[{index}]", compare_values=compare_values)
    elif compare_values:
        assert actual == expected, path


def make_paths_relative(value):
    return json.loads(json.dumps(value).replace(str(Path.cwd()), "."))


def list_blobs():
    return {path.name for path in Path("store/blobs").glob("sha256-*")}


def test_models_give_the_recorded_logits_and_token_ids(expected):
    for name, results in expected["models"].items():
        assert_same_results(name, results)


def test_stored_models_are_listed_and_survive_prune(expected):
    blobs = list_blobs()

    run_puna("prune")

    assert list_blobs() == blobs
    listed = {line.split()[0].removesuffix(":latest") for line in run_puna("list").stdout.splitlines()[1:]}
    assert listed == {name.removesuffix(":latest") for name in expected["models"] if not name.endswith(".gguf")}


def test_removing_a_base_model_keeps_the_adapted_model(expected):
    run_puna("rm", "created")
    run_puna("prune")

    assert_same_results("adapted", expected["models"]["adapted"])


def test_a_gguf_adapter_applies_to_its_base(expected):
    run_puna("create", "readapted", "--from", "created", "--adapter", "./adapter.gguf")

    assert_same_results("readapted", expected["models"]["adapted"])


def test_an_archive_imports_into_an_empty_store(expected, tmp_path, monkeypatch):
    monkeypatch.setenv("PUNA_MODELS", str(tmp_path / "empty"))

    run_puna("import", "adapted.tar")

    assert_same_results("adapted", expected["models"]["adapted"])


def test_a_split_set_merges_into_the_original_bytes(expected):
    run_puna("merge", "split-00002-of-00003.gguf", "merged.gguf")

    assert Path("merged.gguf").read_bytes() == Path("custom.gguf").read_bytes()


@pytest.mark.parametrize("name", JSON_COMMANDS)
def test_a_command_keeps_its_json(expected, name):
    actual = run_json_command(name)
    recorded = expected["commands"][name]

    assert actual["exit_status"] == recorded["exit_status"]
    output = make_paths_relative(actual["output"])
    recorded = recorded["output"]
    if name.startswith("check"):
        output, recorded = ({report["target"]: report for report in reports} for reports in (output, recorded))
        for target, report in recorded.items():
            for key in ("ok", "content_digest"):
                assert output[target][key] == report[key], target
            # The keys of `sha256` are file paths, which are data rather than schema.
            assert list(output[target]["sha256"].values()) == list(report["sha256"].values()), target
        recorded = {target: report | {"sha256": {}} for target, report in recorded.items()}
    assert_compatible(output, recorded, name)


def test_routes_keep_their_json(expected, tmp_path):
    with run_server(tmp_path) as server:
        actual = make_paths_relative(fetch_responses(server))
        recorded = expected["routes"]

    assert_compatible(actual, recorded, "")
    assert_compatible(actual["/api/language"], recorded["/api/language"], "/api/language", compare_values=True)
    for key in ("template", "system", "license", "messages", "parameters"):
        assert actual["/api/show"][key] == recorded["/api/show"][key]


@pytest.mark.parametrize("actual", [{}, {"a": []}, {"a": [{}]}, {"a": [{"b": "1"}]}, {"a": [{"b": 1.0}]}])
def test_the_comparison_rejects_a_removed_or_retyped_key(actual):
    assert_compatible({"a": [{"b": 2, "c": 3}], "d": 4}, {"a": [{"b": 1}]}, "")
    with pytest.raises(AssertionError):
        assert_compatible(actual, {"a": [{"b": 1}]}, "")
