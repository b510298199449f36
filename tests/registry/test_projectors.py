"""Which vision projector a GGUF gets: in a directory, in a Hub repository and in the Hub's cache."""

from pathlib import Path

import gguf
import numpy as np
import pytest

from puna.registry import open_model_headers, pull_model
from puna.store import resolve_local_model
from puna.store.projector_files import select_repository_projector


def write_gguf(path, width=64):
    is_projector = "mmproj" in path.name
    writer = gguf.GGUFWriter(path, "clip" if is_projector else "llama")
    writer.add_name(path.name)
    writer.add_uint32("clip.vision.projection_dim" if is_projector else "llama.embedding_length", width)
    writer.add_tensor("weight", np.ones(8, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize(
    ("model", "expected", "others"),
    [
        ("a-Q4_K_M.gguf", "mmproj-a-f16.gguf", ["mmproj-a-Q8_0.gguf", "b-Q4_K_M.gguf", "mmproj-b-f16.gguf"]),
        ("a.i1-Q4_K_M.gguf", "a.mmproj-f16.gguf", ["b.gguf"]),
        ("a-q4_0.gguf", "mmproj-a-q4_0.gguf", ["a-f16.gguf", "mmproj-a-f16.gguf"]),
        ("a-UD-Q4_K_XL.gguf", "mmproj-F16.gguf", ["a-Q8_0.gguf", "mmproj-BF16.gguf", "mmproj-F32.gguf"]),
        ("ggml-model-q4_k.gguf", "mmproj-model-f16.gguf", []),
        ("renamed.gguf", "mmproj-a-f16.gguf", []),
        ("a.gguf", None, ["b.gguf", "mmproj-F16.gguf"]),
        ("a.gguf", None, ["b.gguf", "mmproj-b.gguf"]),
        ("a.gguf", None, ["mmproj-b.gguf", "mmproj-c.gguf"]),
    ],
)
def test_a_gguf_gets_only_its_own_projector(tmp_path, store, model, expected, others):
    for name in filter(None, (model, expected, *others)):
        write_gguf(tmp_path / name)

    projectors = resolve_local_model(str(tmp_path / model)).projectors

    assert projectors == ((str(tmp_path / expected),) if expected else ())


def test_an_unnamed_projector_needs_the_width_of_the_model(tmp_path, store):
    model = write_gguf(tmp_path / "a.gguf")
    write_gguf(tmp_path / "mmproj-F16.gguf", width=128)
    text_only = resolve_local_model(str(model))
    projector = write_gguf(tmp_path / "mmproj-F16.gguf")

    assert text_only.projectors == ()
    assert resolve_local_model(str(tmp_path)).projectors == (str(projector),)
    assert resolve_local_model(str(model)).digest != text_only.digest


def test_a_repository_has_its_projector_in_any_directory():
    files = ["Q4_0/a-Q4_0-00001-of-00002.gguf", "b-Q4_0.gguf", "mmproj-Q8_0.gguf", "mmproj-F16.gguf"]

    assert select_repository_projector(files[0], files) == "mmproj-F16.gguf"
    assert select_repository_projector(files[0], files[:2]) is None


def test_a_pull_adds_the_projector_to_a_model_that_lacked_it(hub, store, gguf_path, tmp_path):
    projector = write_gguf(tmp_path / "mmproj-F16.gguf").read_bytes()
    hub["Org/Vision"] = {"tiny-Q8_0.gguf": gguf_path.read_bytes()}
    assert store.resolve_model(pull_model("hf.co/Org/Vision")).projectors == ()
    hub["Org/Vision"] |= {"mmproj-F16.gguf": projector}
    hub["Org/Remote"] = hub["Org/Vision"]

    resolved_model = store.resolve_model(pull_model("hf.co/Org/Vision"))

    assert [Path(path).read_bytes() for path in resolved_model.projectors] == [projector]
    assert Path(resolved_model.weights).read_bytes() == gguf_path.read_bytes()
    with open_model_headers("hf.co/Org/Remote") as headers:
        assert [Path(path).stat().st_size for path in headers.projectors] == [len(projector)]


def test_a_pull_keeps_the_image_processor_config(hub, store):
    hub["Org/Tiny"] |= {"preprocessor_config.json": b"{}", "processor_config.json": b"{}"}

    directory = Path(store.resolve_model(pull_model("hf.co/Org/Tiny")).weights)

    assert {"preprocessor_config.json", "processor_config.json"} <= {path.name for path in directory.iterdir()}


def test_a_cached_gguf_gets_the_projector_of_its_snapshot(hub):
    repository = Path.home() / ".cache/huggingface/hub/models--Org--Cached"
    snapshot = repository / "snapshots" / ("a" * 40)
    for directory in (snapshot / "Q4_0", repository / "refs"):
        directory.mkdir(parents=True)
    (repository / "refs/main").write_text(snapshot.name)
    write_gguf(snapshot / "Q4_0/a-Q4_0.gguf")
    projector = write_gguf(snapshot / "mmproj-F16.gguf")

    assert resolve_local_model("hf.co/Org/Cached").projectors == (str(projector),)
