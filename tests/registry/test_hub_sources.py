"""Hub pulls: file selection, revisions, rate limits, expired tokens, unsupported models, sources and the cache."""

import hashlib
import json
import subprocess
import sys
import time
from email.utils import formatdate
from pathlib import Path

import gguf as gguf_package
import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import load, save

import puna
from puna.convert.convert import convert_model
from puna.errors import ModelFileError, ModelNotFoundError, RegistryError, RequestError, UnsupportedError
from puna.registry import http, open_model_headers, preflight, pull_model, resolve_or_pull
from puna.server.api.ollama import models as model_routes
from puna.store import ModelName, hub_digests, resolve_local_model
from puna.store.hub_files import select_model_files
from puna.tools.check import check_models
from tests.support import registry as mock
from tests.support.stores import put_model

pytestmark = pytest.mark.usefixtures("hub")


@pytest.fixture
def intercept(monkeypatch):
    """Installs a function of (path, Authorization header) that returns (status, body, headers), or None to pass."""
    original = mock._Handler._serve_hub

    def install(build_reply):
        def handle(handler, path):
            reply = build_reply(path, handler.headers["Authorization"])
            return handler._send_response(*reply) if reply else original(handler, path)

        monkeypatch.setattr(mock._Handler, "_serve_hub", handle)

    return install


def build_gguf(path, architecture, tensor_name="blk.0.attn_q.weight", general_type="model"):
    writer = gguf_package.GGUFWriter(path, architecture)
    writer.add_type(general_type)
    writer.add_tensor(tensor_name, np.ones((1024, 1024), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.read_bytes()


def write_snapshot(files, commit="a" * 40, ref="main"):
    """Write `files` as huggingface_hub caches Org/Tiny, and return the snapshot directory."""
    repository = Path.home() / ".cache/huggingface/hub/models--Org--Tiny"
    snapshot = repository / "snapshots" / commit
    for directory in (snapshot, repository / "refs", repository / "blobs"):
        directory.mkdir(parents=True, exist_ok=True)
    (repository / "refs" / ref).write_text(commit)
    for name, data in files.items():
        digest = hashlib.new("sha256" if name.endswith((".safetensors", ".gguf")) else "sha1", data).hexdigest()
        (repository / "blobs" / digest).write_bytes(data)
        (snapshot / name).symlink_to(f"../../blobs/{digest}")
    return snapshot


@pytest.mark.parametrize(
    ("tag", "expected", "others"),
    [
        ("latest", "m-UD-Q4_K_XL.gguf", ["mtp-m.gguf", "MTP/mtp-m-Q4_0.gguf", "m-Q8_0.gguf"]),
        ("latest", "m-Q8_0.gguf", ["eagle3-m-Q4_K_M.gguf", "dflash-m-Q4_0.gguf", "dspark-m-Q4_0.gguf"]),
        ("latest", "m-Q8_0.gguf", ["MTP/m-Q4_K_M.gguf", "m-draft-Q4_0.gguf", "m.mmproj-Q4_0.gguf"]),
        ("latest", "m-instruct-IQ2_M.gguf", ["imatrix_m.gguf", "m.imatrix.gguf", "m-IQ1_S.gguf"]),
        ("latest", "m-Q4_K_M-imatrix.gguf", ["m-Q8_0-imatrix.gguf"]),
        ("latest", "m-MTP-Q4_K_M.gguf", ["m-MTP-Q8_0.gguf"]),
        ("latest", "m-Q4_K_M.gguf", ["m-UD-Q4_K_M.gguf", "m-Q4_0.gguf", "m-Q4_0_4_4.gguf"]),
        ("latest", "m-IQ4_XS.gguf", ["m-IQ1_S.gguf", "m-Q3_K_M.gguf", "m-Q5_K_M.gguf"]),
        ("latest", "m-MXFP4.gguf", ["m-F16.gguf"]),
        ("latest", "m-Q3_K_M.gguf", ["m-IQ3_M.gguf", "m-Q2_K.gguf", "m-TQ1_0.gguf"]),
        ("latest", "m-Q6_K.gguf", ["m.gguf", "m-BF16.gguf", "m-Q8_0.gguf"]),
        ("Q8_0", "Q8_0/m-instruct-Q8_0.gguf", ["mtp-m-Q8_0.gguf", "m-mtp-Q8_0.gguf"]),
    ],
)
def test_file_names_select_main_model(tag, expected, others):
    assert select_model_files(ModelName.parse(f"hf.co/o/m:{tag}"), [*others, expected], None) == [expected]


@pytest.mark.parametrize(
    "fields",
    [("eagle3",), ("gemma4-assistant",), ("clip",), ("llama", "blk.9.nextn.eh_proj.weight"), ("", "a", "imatrix")],
)
def test_header_identifies_auxiliary_file_with_ordinary_name(hub, gguf_path, tmp_path, fields):
    hub["Org/G"] = {"m-Q4_K_M.gguf": build_gguf(tmp_path / "auxiliary.gguf", *fields)}
    with pytest.raises(ModelNotFoundError, match="only draft heads, projectors or importance matrices"):
        resolve_or_pull("hf.co/Org/G")
    hub["Org/G"]["m-Q8_0.gguf"] = gguf_path.read_bytes()
    assert Path(resolve_or_pull("hf.co/Org/G").weights).read_bytes() == gguf_path.read_bytes()


@pytest.mark.parametrize(
    ("text", "variant", "revision"),
    [
        ("hf.co/o/m@v1.0", "latest", "v1.0"),
        ("o/m:Q8_0@refs/pr/1", "Q8_0", "refs/pr/1"),
        ("hf.co/o/m@" + "a" * 40 + ":Q8_0", "Q8_0", "a" * 40),
        ("o/m@main", "latest", "main"),
    ],
)
def test_revision_survives_in_stored_name(text, variant, revision):
    name = ModelName.parse(str(ModelName.parse(text)))
    assert (name.host, name.variant, name.revision) == ("hf.co", variant, revision)


@pytest.mark.parametrize("text", ["m@v1", "example.com/o/m@v1", "o/m@sha256:1", "o/m@../x", "o/m@a@b", "o/m@"])
def test_invalid_revision_is_refused(text):
    with pytest.raises(RequestError, match="invalid model name"):
        ModelName.parse(text)


def test_revision_is_pulled_beside_main(hub, files, intercept):
    old_commit = "d" * 40
    old_config = files["config.json"] + b"\n"
    old_tree = [
        mock.build_tree_entry(name, data, False) for name, data in (files | {"config.json": old_config}).items()
    ]

    def build_reply(path, _):
        if path.endswith("/revision/refs/pr/1"):
            return 200, json.dumps({"sha": old_commit}).encode()
        if path.endswith("/revision/absent"):
            return 404, b"", {"X-Error-Code": "RevisionNotFound"}
        if path.endswith(f"/tree/{old_commit}"):
            return 200, json.dumps(old_tree).encode()
        if old_commit in path:
            return 200, (files | {"config.json": old_config})[path.rpartition("/")[2]]

    intercept(build_reply)
    assert Path(resolve_or_pull("hf.co/Org/Tiny").weights, "config.json").read_bytes() == files["config.json"]
    adapter_config = {"base_model_name_or_path": "Org/Tiny", "revision": "refs/pr/1"}
    hub["Org/Lora"] = {"adapter_config.json": json.dumps(adapter_config).encode(), "adapter_model.bin": b"x"}
    assert Path(resolve_or_pull("hf.co/Org/Lora").weights, "config.json").read_bytes() == old_config
    assert Path(resolve_local_model("hf.co/Org/Tiny@refs/pr/1").weights, "config.json").read_bytes() == old_config
    assert Path(resolve_local_model("hf.co/Org/Tiny").weights, "config.json").read_bytes() == files["config.json"]
    with pytest.raises(ModelNotFoundError, match="has no revision 'absent'"):
        pull_model("hf.co/Org/Tiny@absent")


def test_cached_revision_is_used(files, registry):
    main = write_snapshot(files)
    tagged = write_snapshot(files, "b" * 40, "v1")
    texts = ("hf.co/Org/Tiny", "hf.co/Org/Tiny@v1", "Org/Tiny@bbbbbbb")
    assert [resolve_or_pull(text).weights for text in texts] == [str(main), str(tagged), str(tagged)]
    assert not registry.requests


@pytest.mark.parametrize("route", ["/revision/", "/tree/", "model.safetensors"])
def test_rate_limit_is_awaited(intercept, route):
    request_times = []

    def build_reply(path, _):
        if route in path:
            request_times.append(time.monotonic())
            return (429, b"", {"RateLimit": '"api";r=0;t=2'}) if len(request_times) == 1 else None

    intercept(build_reply)
    resolve_or_pull("hf.co/Org/Tiny")
    assert request_times[1] - request_times[0] >= 2


def test_long_rate_limit_is_reported(intercept):
    intercept(lambda *_: (429, b"", {"Retry-After": formatdate(time.time() + 3600, usegmt=True)}))
    with pytest.raises(RegistryError, match=r"429.*Try again in 60 minutes"):
        resolve_or_pull("hf.co/Org/Tiny")


def test_expired_token_does_not_block_public_repository(intercept, monkeypatch, caplog):
    intercept(lambda _, authorization: authorization and (401, b"OAuth token has expired"))
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    resolve_or_pull("hf.co/Org/Tiny")
    assert "rejected your token as expired or invalid" in caplog.text
    with pytest.raises(RegistryError, match=r"private or does not exist.*hf auth login"):
        resolve_or_pull("hf.co/Org/Private")


def test_token_is_read_again_when_it_expires_during_pull(intercept):
    token_path = Path(constants.HF_TOKEN_PATH)
    token_path.parent.mkdir(parents=True, exist_ok=True)
    token_path.write_text("hf_old")

    def build_reply(path, authorization):
        if path.endswith("model.safetensors") and token_path.read_text() == "hf_old":
            token_path.write_text("hf_new")
        return None if authorization == f"Bearer {token_path.read_text()}" else (401, b"expired")

    intercept(build_reply)
    assert Path(resolve_or_pull("hf.co/Org/Tiny").weights, "model.safetensors").exists()


def test_requests_carry_no_telemetry(registry):
    resolve_or_pull("hf.co/Org/Tiny")
    assert {request.headers["User-Agent"] for request in registry.requests} == {http.USER_AGENT}
    assert all("/Org/Tiny/" in request.path for request in registry.requests)


@pytest.mark.parametrize("fetch", [resolve_or_pull, pull_model])
@pytest.mark.parametrize(
    ("config_changes", "tensor_name", "message"),
    [
        ({"model_type": "whisper"}, "model.norm.weight", "'whisper'"),
        ({"quantization_config": {"quant_method": "hqq"}}, "model.norm.weight", "hqq"),
        ({}, "model.layers.0.unknown.weight", "unknown.weight"),
    ],
)
def test_unsupported_directory_is_refused_before_download(
    store, registry, files, fetch, config_changes, tensor_name, message
):
    files["config.json"] = json.dumps(json.loads(files["config.json"]) | config_changes).encode()
    files["model.safetensors"] = save(load(files["model.safetensors"]) | {tensor_name: np.ones(1 << 20, np.float32)})
    with pytest.raises(UnsupportedError, match=f"^hf.co/Org/Tiny.*{message}"):
        fetch("hf.co/Org/Tiny")
    assert registry.sent_bytes < 100_000 and not store.root.exists()


def test_vision_tensors_do_not_make_a_directory_unsupported(store, files):
    names = ("model.connector.modality_projection.proj.weight", "model.embed_vision.embedding_projection.weight")
    vision_tensors = {name: np.ones((8, 8), np.float32) for name in names}
    files["model.safetensors"] = save(load(files["model.safetensors"]) | vision_tensors)

    pull_model("hf.co/Org/Tiny")

    assert store.find_model("hf.co/Org/Tiny")


def test_unsupported_gguf_is_reported_before_download(store, registry, hub, tmp_path, monkeypatch):
    monkeypatch.setattr(preflight, "find_spec", lambda name: None)
    hub["Org/G"] = {"m.gguf": (data := build_gguf(tmp_path / "m.gguf", "novel"))}
    with pytest.raises(UnsupportedError, match="'novel' is not supported"):
        resolve_or_pull("hf.co/Org/G")
    assert registry.sent_bytes < len(data) / 2 and not store.root.exists()

    progress = []
    pull_model("hf.co/Org/G", progress.append)
    warning_index = next(index for index, line in enumerate(progress) if "puna cannot run" in line.status)
    assert not any(line.digest for line in progress[:warning_index]) and store.find_model("hf.co/Org/G")


def test_listing_describes_unsupported_model_once(store, monkeypatch):
    pull_model("hf.co/Org/Tiny")
    calls = []

    def refuse_description(resolved_model, store):
        calls.append(resolved_model.name)
        raise UnsupportedError("unsupported")

    monkeypatch.setattr(model_routes, "describe_model", refuse_description)
    for _ in range(3):
        assert [entry["name"] for entry in model_routes._build_listing(store)["models"]] == ["hf.co/Org/Tiny:latest"]
    assert calls == ["hf.co/Org/Tiny:latest"]


@pytest.mark.parametrize("command", ["obtain", "pull", "outline"])
@pytest.mark.parametrize("expected", ["Org/Tiny:latest", "hf.co/Org/Tiny:latest"])
def test_bare_name_has_one_source(registry, other_store, gguf_path, monkeypatch, command, expected):
    monkeypatch.setenv("PUNA_REGISTRY", registry.url)
    if not expected.startswith("hf.co"):
        registry.publish(other_store, put_model(other_store, "m", gguf_path.read_bytes()), "Org/Tiny")
    progress = []
    if command == "outline":
        with open_model_headers("Org/Tiny", progress.append) as resolved_model:
            name = resolved_model.name
    else:
        name = {"obtain": resolve_or_pull, "pull": pull_model}[command]("Org/Tiny", progress.append).name
    assert str(name) == expected
    assert any(f" {expected} from {registry.host}" in line.status for line in progress)


def test_pull_updates_model_that_run_finds_in_hub_cache(registry, other_store, gguf_path, files, monkeypatch):
    monkeypatch.setenv("PUNA_REGISTRY", registry.url)
    registry.publish(other_store, put_model(other_store, "m", gguf_path.read_bytes()), "Org/Tiny")
    write_snapshot(files)
    assert resolve_or_pull("Org/Tiny").name == str(pull_model("Org/Tiny").name) == "hf.co/Org/Tiny:latest"


@pytest.mark.parametrize("command", ["show", "check"])
def test_command_prints_source_of_bare_name(command):
    pull_model("Org/Tiny")
    arguments = [sys.executable, "-c", "from puna.cli.main import main; main()", command, "Org/Tiny"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "Org/Tiny is hf.co/Org/Tiny:latest in the store" in result.stderr


@pytest.mark.parametrize("layout", ["symlinks", "shared-blobs", "copies"])
def test_cached_weights_are_verified_once(files, tmp_path, monkeypatch, layout):
    weights = write_snapshot(files) / "model.safetensors"
    blob = weights.resolve()
    data = files["model.safetensors"]
    if layout == "shared-blobs":
        blob.symlink_to(blob.rename(tmp_path / ("e" * 64)))
    elif layout == "copies":
        blob.replace(weights)
        (trees := blob.parents[1] / "trees").mkdir()
        (trees / f"{'a' * 40}.json").write_text(json.dumps({"files": {weights.name: {"lfs_sha256": blob.name}}}))
    hashed_paths = []
    file_digest = hub_digests.compute_file_digest
    monkeypatch.setattr(hub_digests, "compute_file_digest", lambda path: hashed_paths.append(path) or file_digest(path))
    monkeypatch.setenv("PUNA_CACHE", str(tmp_path / "cache"))

    for index in range(2):
        convert_model("hf.co/Org/Tiny", tmp_path / f"{index}.gguf")
    assert hashed_paths == [weights]
    assert next(check_models(["hf.co/Org/Tiny"])).ok

    # The lowest mantissa bit of one weight: no scan of the values can find it.
    weights.write_bytes(data[:-4] + bytes([data[-4] ^ 1]) + data[-3:])
    with pytest.raises(ModelFileError, match=f"expected {blob.name}.*hf download Org/Tiny model.safetensors"):
        puna.load("hf.co/Org/Tiny")
    assert not next(check_models(["hf.co/Org/Tiny"])).ok


def test_cached_adapter_is_verified_on_conversion(gguf_path, tmp_path):
    shapes = {"A": (2, 64), "B": (64, 2)}
    data = save({f"model.layers.0.self_attn.q_proj.lora_{k}.weight": np.ones(v, "f") for k, v in shapes.items()})
    snapshot = write_snapshot(
        {"adapter_config.json": b'{"peft_type": "LORA", "r": 2}', "adapter_model.safetensors": data}
    )
    (snapshot / "adapter_model.safetensors").write_bytes(data[:-4] + b"\1" + data[-3:])
    with pytest.raises(ModelFileError, match=r"adapter_model.safetensors is corrupt: its SHA-256"):
        convert_model(str(gguf_path), tmp_path / "merged.gguf", adapters=[str(snapshot)])
