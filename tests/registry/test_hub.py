"""Hub pulls: file selection by tag, gated repositories, the Hub cache, adapters and sparse models."""

import json
from pathlib import Path

import pytest

from puna.errors import ModelFileError, ModelNotFoundError, RegistryError
from puna.formats.gguf import read_gguf_set
from puna.registry import open_model_headers, pull_model, resolve_or_pull
from puna.store import ModelName, resolve_local_model
from puna.store.details import build_tags_response
from puna.store.hub_files import select_model_files
from puna.tools.split import split_gguf
from tests.support import tiny
from tests.support.registry import compute_digest
from tests.support.stores import list_verified_blobs, put_model

pytestmark = pytest.mark.parametrize("registry", [{"redirect": 302}], indirect=True, ids=[""])

GGUF_FILES = [
    *(f"M-1B-{quant_type}.gguf" for quant_type in ("Q4_K_M", "Q4_K_S", "IQ4_XS", "UD-Q4_K_XL", "f16")),
    *(f"Q8_0/M-1B-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)),
    "Q6_K/M-1B-Q6_K-00001-of-00002.gguf",
    "mmproj-F16.gguf",
    "config.json",
]


@pytest.fixture(autouse=True)
def add_unneeded_files(hub, files):
    hub["Org/Tiny"] = files | {"onnx/model.bin": b"x", "training_args.bin": b"x", "modeling.py": b"x"}


def read_directory(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.suffix != ".link"}


def build_adapter_files(base):
    return {"adapter_config.json": json.dumps({"base_model_name_or_path": base}).encode(), "adapter_model.bin": b"x"}


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("latest", GGUF_FILES[:1]),
        ("q4_k_s", GGUF_FILES[1:2]),
        ("IQ4_XS", GGUF_FILES[2:3]),
        ("Q4_K_XL", GGUF_FILES[3:4]),
        ("F16", GGUF_FILES[4:5]),
        ("M-1B-f16.gguf", GGUF_FILES[4:5]),
        ("Q8_0", GGUF_FILES[5:7]),
    ],
)
def test_tag_selects_gguf(tag, expected):
    assert select_model_files(ModelName.parse(f"hf.co/o/m:{tag}"), GGUF_FILES, None) == expected


def test_unknown_tag_and_missing_part_are_reported():
    with pytest.raises(ModelNotFoundError, match="Its tags are F16, IQ4_XS, Q4_K_M, Q4_K_S, Q6_K, Q8_0, UD-Q4_K_XL"):
        select_model_files(ModelName.parse("hf.co/o/m:Q4"), GGUF_FILES, None)
    with pytest.raises(ModelFileError, match="1 of the 2 parts"):
        select_model_files(ModelName.parse("hf.co/o/m:Q6_K"), GGUF_FILES, None)


def test_only_indexed_shards_are_selected():
    repository_files = [
        "config.json",
        "model.safetensors.index.json",
        "a.safetensors",
        "consolidated.safetensors",
        "../a.gguf",
    ]
    index = json.dumps({"weight_map": {"w": "a.safetensors"}}).encode()
    assert select_model_files(ModelName.parse("hf.co/o/m"), repository_files, lambda _: index) == repository_files[:3]


@pytest.mark.parametrize("name", ["hf.co/Org/Tiny", "https://huggingface.co/Org/Tiny", "Org/Tiny"])
def test_only_required_files_are_downloaded_once(store, registry, files, name):
    resolved_model = resolve_or_pull(name)
    assert read_directory(resolved_model.weights) == files
    (entry,) = build_tags_response(store)["models"]
    assert entry["name"].endswith(".co/Org/Tiny:latest") and entry["details"]["format"] == "safetensors"

    registry.requests.clear()
    assert resolve_or_pull(name) == resolve_local_model("huggingface.co/org/tiny") == resolved_model
    assert not registry.requests


def test_gguf_is_stored_with_repository_parameters(store, hub, gguf_path):
    hub["Org/G"] = {"t-Q8_0.gguf": gguf_path.read_bytes(), "t-Q2_K.gguf": b"x", "params": b'{"stop": ["."], "new": 1}'}
    resolved_model = resolve_or_pull("hf.co/Org/G:q8_0")

    assert Path(resolved_model.weights) == store.find_blob(compute_digest(gguf_path.read_bytes()))
    assert resolved_model.parameters.stop == (".",)


def test_split_gguf_opens_as_one_model(hub, gguf_path, tmp_path):
    parts = split_gguf(gguf_path, tmp_path / "t-F32", max_tensors=8).sha256
    hub["Org/S"] = {f"F32/{path.name}": path.read_bytes() for path in parts}

    pulled = read_gguf_set(Path(resolve_or_pull("hf.co/Org/S:F32").weights))
    assert len(pulled.parts) == 3 and pulled.tensor_infos.keys() == read_gguf_set(gguf_path).tensor_infos.keys()


def test_pull_updates_and_repairs(store, hub, files, registry):
    weights = Path(resolve_or_pull("Org/Tiny").weights)
    (weights / "model.safetensors").write_bytes(bytes(len(files["model.safetensors"])))
    hub["Org/Tiny"]["config.json"] = files["config.json"] = files["config.json"] + b"\n"

    assert read_directory(store.resolve_model(pull_model("Org/Tiny")).weights) == files
    # The replaced version's config.json and config blob stay until `prune`.
    assert len(list_verified_blobs(store)) == len(files) + 3 and weights.exists()


def test_gated_repository_needs_token_sent_only_to_hub(registry, monkeypatch):
    registry.gated["Org/Tiny"] = "hf_right"
    with pytest.raises(RegistryError, match=f"gated. Accept its terms at {registry.url}/Org/Tiny, then set HF_TOKEN"):
        resolve_or_pull("hf.co/Org/Tiny")
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(RegistryError, match="your token has no access"):
        resolve_or_pull("hf.co/Org/Tiny")

    monkeypatch.setenv("HF_TOKEN", "hf_right\r\n")
    resolve_or_pull("hf.co/Org/Tiny")
    assert {"Authorization" in request.headers for request in registry.requests if request.is_storage} == {False}


def test_missing_repository_and_offline_mode_are_reported(monkeypatch):
    with pytest.raises(ModelNotFoundError, match=r"Org/Nope.* was not found.*set HF_TOKEN"):
        resolve_or_pull("hf.co/Org/Nope")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(ModelNotFoundError, match="HF_HUB_OFFLINE"):
        resolve_or_pull("hf.co/Org/Tiny")


def test_complete_hub_cache_is_used_in_place(registry, files):
    repository = Path.home() / ".cache/huggingface/hub/models--Org--Tiny"
    snapshot = repository / "snapshots/abc"
    for directory in (snapshot, repository / "refs"):
        directory.mkdir(parents=True)
    (repository / "refs/main").write_text("abc")
    for name, data in files.items():
        (snapshot / name).write_bytes(data)

    assert resolve_or_pull("hf.co/Org/Tiny").weights == str(snapshot) and not registry.requests
    (snapshot / "tokenizer.json").unlink()
    assert read_directory(resolve_or_pull("hf.co/Org/Tiny").weights) == files


@pytest.mark.parametrize("base", ["Org/Tiny", "/home/x/.cache/huggingface/hub/models--Org--Tiny/snapshots/abc"])
def test_adapter_pull_includes_base_model(hub, files, base):
    hub["Org/Lora"] = build_adapter_files(base)
    pull_model("hf.co/Org/Lora")

    resolved_model = resolve_local_model("hf.co/Org/Lora", allow_paths=False)
    assert read_directory(resolved_model.weights) == files
    assert [read_directory(directory) for directory in resolved_model.adapters] == [hub["Org/Lora"]]


def test_only_local_adapter_may_reference_base_by_path(hub, gguf_path, tmp_path):
    hub["Org/Lora"] = build_adapter_files(str(gguf_path))
    with pytest.raises(ModelNotFoundError, match="--from BASE --adapter PATH"):
        resolve_or_pull("hf.co/Org/Lora")

    for name, data in hub["Org/Lora"].items():
        (tmp_path / name).write_bytes(data)
    resolved_model = resolve_or_pull(str(tmp_path))
    assert (resolved_model.weights, resolved_model.adapters) == (str(gguf_path), (str(tmp_path),))
    assert resolve_or_pull(str(tmp_path), with_base=False).weights == str(tmp_path)


@pytest.mark.parametrize("source", ["hub", "registry"])
def test_sparse_model_has_shapes_without_weights(store, other_store, registry, hub, tmp_path, source):
    path = tiny.write_tiny_gguf(tmp_path / "wide.gguf", intermediate_size=8192)
    hub["Org/G"] = {"t.gguf": path.read_bytes()}
    name = (
        "hf.co/Org/G"
        if source == "hub"
        else registry.publish(other_store, put_model(other_store, "m", path.read_bytes()))
    )

    with open_model_headers(name, insecure=True) as resolved_model:
        assert read_gguf_set(Path(resolved_model.weights)).tensor_infos == read_gguf_set(path).tensor_infos
    assert registry.sent_bytes < path.stat().st_size / 4
    assert not store.root.exists()
