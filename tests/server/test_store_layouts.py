"""Split GGUFs, unusable draft layers and replaced names, through the server."""

import pytest

from puna.formats.gguf import MetadataValue, read_gguf, write_gguf
from puna.registry import open_model_headers, push_model
from puna.store import MediaType, ModelConfig, ModelName, ResolvedModel, Store, open_store_writer, remove_model
from puna.tools.split import split_gguf
from tests.support.registry import MockRegistry
from tests.support.stores import put_model
from tests.support.tiny import write_tiny_gguf


@pytest.fixture
def model_store(store):
    """The server's store. The models that a test adds are removed afterwards."""
    model_store = Store(store)
    old_names = {model.name for model in model_store.list_models().models}
    yield model_store
    for name in {model.name for model in model_store.list_models().models} - old_names:
        remove_model(model_store, str(name))


@pytest.fixture
def gguf_path(tmp_path):
    return write_tiny_gguf(tmp_path / "whole.gguf", seed=11)


def save_model(model_store, name, model_paths, draft_paths=()):
    with open_store_writer(model_store) as writer:
        layers = [writer.add_file(MediaType.MODEL, path) for path in model_paths]
        layers += [writer.add_file(MediaType.DRAFT, path) for path in draft_paths]
        return writer.save_layers(ModelName.parse(name), layers, ResolvedModel(name=name, weights=""), ModelConfig())


def generate_text(server, name):
    options = {"temperature": 0, "num_predict": 8}
    return server.post("/api/generate", model=name, prompt="Hi", raw=True, stream=False, options=options)["response"]


def test_split_model_equals_whole_model(server, model_store, gguf_path, tmp_path):
    split_gguf(gguf_path, tmp_path / "part", max_tensors=7)
    part_paths = sorted(tmp_path.glob("part-*.gguf"))
    save_model(model_store, "layout-whole", [gguf_path])
    save_model(model_store, "layout-split", part_paths)
    server.post("/api/create", model="layout-derived", stream=False, **{"from": "layout-split"})

    expected_text = generate_text(server, "layout-whole")
    assert expected_text and len(part_paths) > 2
    assert generate_text(server, "layout-split") == generate_text(server, "layout-derived") == expected_text
    assert len(model_store.get_model("layout-derived").manifest.filter_layers(MediaType.MODEL)) == 1
    assert len(server.post("/api/show", model="layout-split")["tensors"]) == len(read_gguf(gguf_path).tensor_infos)
    assert server.post("/api/check", model="layout-split")["ok"] is True

    with MockRegistry() as registry:
        name = f"{registry.host}/team/split"
        source_store = Store(tmp_path / "source")
        save_model(source_store, name, part_paths)
        push_model(name, store=source_store, insecure=True)
        with open_model_headers(name, store=model_store, insecure=True) as resolved_model:
            assert resolved_model.weights.endswith(f"-00001-of-{len(part_paths):05}.gguf")


@pytest.mark.parametrize("architecture", ["eagle3", "llama"])
def test_draft_head_does_not_prevent_running_or_deriving(server, model_store, gguf_path, tmp_path, architecture):
    source = read_gguf(gguf_path)
    head_path = tmp_path / "head.gguf"
    with head_path.open("wb") as file:
        metadata = source.metadata | {"general.architecture": MetadataValue.encode(architecture)}
        write_gguf(file, metadata, {name: tensor for name, tensor in source.tensors.items() if "blk.1." in name})
    save_model(model_store, "layout-whole", [gguf_path])
    drafted = save_model(model_store, "layout-drafted", [gguf_path], [head_path])
    server.post("/api/create", model="layout-derived", stream=False, **{"from": "layout-drafted"})

    assert generate_text(server, "layout-drafted") == generate_text(server, "layout-whole")
    assert "layout-drafted:latest: its draft model is unusable" in server.log
    assert model_store.get_model("layout-derived").manifest.filter_layers(
        MediaType.DRAFT
    ) == drafted.manifest.filter_layers(MediaType.DRAFT)


@pytest.mark.parametrize("route", ["copy", "create"])
def test_replacement_is_reported_over_http(server, model_store, route):
    old_model = put_model(model_store, "layout-replaced", b"old weights")
    body = {"source": "hello", "destination": "layout-replaced"}
    if route == "create":
        body = {"from": "hello", "model": "layout-replaced", "stream": False}

    warnings = server.post(f"/api/{route}", **body)["warnings"]
    assert warnings[-1].startswith(f"replaced model 'layout-replaced:latest' (ID {old_model.digest[:12]})")
    assert not model_store.find_corrupt_layers(old_model)
