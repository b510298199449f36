"""`puna create` and `puna convert`, and creating from uploaded blobs."""

import struct
from pathlib import Path

import gguf
import numpy as np
import pytest

from puna.checkpoint import open_checkpoint
from puna.cli.main import app
from puna.convert.create import create_model
from puna.errors import ModelFileError, ModelNotFoundError, PunaError, RequestError
from puna.formats import checksum
from puna.formats.modelfile import Modelfile
from puna.protocol import Message, Options
from puna.store import Store, open_store_writer, remove_model
from tests.convert.support import (
    compute_logits,
    create_stored_model,
    edit_json,
    list_stored_files,
    open_stored_model,
    write_unpadded_model,
)


def run_puna(*arguments):
    app(list(map(str, arguments)), result_action="return_value", exit_on_error=False)


def resolve_stored_model(name):
    return Store().resolve_model(Store().get_model(name))


def test_create_defaults_to_modelfile_then_working_directory(model_directory, monkeypatch, capsys):
    monkeypatch.chdir(model_directory)
    run_puna("create", "bare", "--no-trial")
    Path("Modelfile").write_text('FROM .\nSYSTEM "Be brief."\nPARAMETER Top_K 5\nPARAMETER mirostat 1\nMESSAGE user Hi')
    run_puna("create", "dressed", "--no-trial")

    default = resolve_stored_model("bare")
    configured = resolve_stored_model("dressed")
    assert (configured.weights, configured.system, configured.parameters.top_k) == (default.weights, "Be brief.", 5)
    assert configured.messages == (Message("user", "Hi"),)
    log = capsys.readouterr().err
    assert "mirostat is deprecated" in log
    assert log.endswith("writing manifest\nsuccess\n")


def test_show_modelfile_round_trips(base_directory, tmp_path, capsys):
    first = create_stored_model(
        base_directory, "first", system="Two\nlines", parameters=Options(temperature=0.2), licenses=("MIT",)
    )
    run_puna("show", "first", "--modelfile")
    (tmp_path / "Modelfile").write_text(capsys.readouterr().out)

    run_puna("create", "second", "-f", tmp_path / "Modelfile", "--no-trial")

    assert resolve_stored_model("second").digest == first.digest


def test_quantized_model_has_file_type_and_close_logits(tmp_path):
    directory = write_unpadded_model(tmp_path / "wide", hidden_size=256, intermediate_size=256)
    run_puna("create", "small", "--from", directory, "-q", "Q5_k_m", "--no-trial")

    checkpoint = open_stored_model(resolve_stored_model("small"))
    exact = compute_logits(open_checkpoint(directory))

    assert Store().read_config(Store().get_model("small")).file_type == "Q5_K_M"
    assert checkpoint.tensors["blk.0.attn_q.weight"].type.name == "Q5_K"
    assert 0 < np.linalg.norm(compute_logits(checkpoint) - exact) < 0.2 * np.linalg.norm(exact)


def test_convert_writes_checksummed_gguf_that_gguf_package_reads(base_directory, tmp_path):
    run_puna("convert", base_directory, tmp_path / "out.gguf", "-q", "q8_0")

    reader = gguf.GGUFReader(tmp_path / "out.gguf")
    head = next(tensor for tensor in reader.tensors if tensor.name == "output.weight")
    expected = open_checkpoint(base_directory).tensors["output.weight"].read_floats()
    np.testing.assert_allclose(gguf.dequantize(head.data, head.tensor_type), expected, atol=3e-3)
    assert reader.fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q8_0
    assert len(reader.fields[checksum.METADATA_KEY].contents()) == len(reader.tensors)


def test_convert_reports_dropped_settings_and_requantization(base_directory, tmp_path, capsys):
    create_stored_model(base_directory, system="Be brief.", quantize="q8_0")

    run_puna("convert", "made", tmp_path / "out.gguf", "-q", "q4_0")

    log = capsys.readouterr().err
    assert "cannot store the model's SYSTEM." in log
    assert "already quantized" in log


def test_failed_convert_overwrites_and_leaves_no_files(base_directory, tmp_path):
    (tmp_path / "out.gguf").write_text("mine")

    with pytest.raises(RequestError, match="already exists"):
        run_puna("convert", base_directory, tmp_path / "out.gguf")
    with pytest.raises(PunaError, match=r"nowhere/out\.gguf: cannot write"):
        run_puna("convert", base_directory, tmp_path / "nowhere" / "out.gguf")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("bad name", {}, "invalid model name"),
        ("made", {"quantize": "q9"}, "Choose one of.*Q4_K_M"),
        ("made", {"template": "{{ .Prompt "}, "template"),
    ],
)
def test_invalid_request_is_rejected_before_conversion(base_directory, name, fields, message):
    notes = []

    with pytest.raises(RequestError, match=message):
        create_stored_model(base_directory, name, notes=notes, **fields)
    assert notes == []


def test_interrupted_create_keeps_old_model_and_removes_temp_files(base_directory, tmp_path):
    create_stored_model(base_directory)
    before = list_stored_files()
    other = Modelfile(sources=(str(write_unpadded_model(tmp_path / "other", seed=1)),))
    steps = []
    create_model("counted", other, steps.append, trial=False)
    remove_model(Store(), "counted")

    for step in steps:

        def report(progress, last=step):
            if progress == last:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            create_model("made", other, report, trial=False)
        assert list_stored_files() == before
    assert not list(Store().root.rglob("*.gguf")) + list(Store().root.rglob("*.partial"))


def test_corrupt_manifest_keeps_blobs_and_affects_no_other_model(base_directory, tmp_path):
    good = create_stored_model(base_directory, "good")
    broken = create_stored_model(write_unpadded_model(tmp_path / "other", seed=1), "broken")
    manifest = Store().get_model("broken").path
    manifest.write_text("")
    (manifest.parent / "notes.txt").write_text("stray")

    create_stored_model("good", "child", system="Be brief.")
    create_stored_model(base_directory, "child", quantize="f16")

    listing = Store().list_models()
    assert {str(model.name) for model in listing.models} == {"good:latest", "child:latest"}
    assert any("broken:latest" in problem for problem in listing.problems)
    assert Path(broken.weights).exists()
    assert compute_logits(open_stored_model(good)).shape == (24, 263)
    with pytest.raises(ModelFileError, match="puna rm broken"):
        create_stored_model("broken")
    assert create_stored_model(tmp_path / "other", "broken") == broken


def _upload_files(*files):
    with open_store_writer(Store(), keep_blobs=True) as writer:
        return {file.name: writer.add_chunks([file.read_bytes()]).name.replace("-", ":") for file in files}


def test_uploaded_files_match_their_directory(base_directory):
    uploaded = create_model(
        "uploaded", Modelfile(), files=_upload_files(*base_directory.iterdir()), allow_paths=False, trial=False
    )

    assert uploaded.digest == create_stored_model(base_directory).digest


def test_paths_are_rejected_when_disabled(base_directory, tmp_path):
    edit_json(tmp_path / "adapter_config.json", peft_type="LORA", base_model_name_or_path=str(base_directory))
    create_stored_model(base_directory, "base")
    digest = _upload_files(base_directory / "config.json")["config.json"]
    requests = [
        (Modelfile(sources=(str(base_directory),)), {}, "invalid model name"),
        (Modelfile(sources=("base",), adapters=(str(tmp_path),)), {}, "no such adapter"),
        (Modelfile(sources=("base",), draft=str(base_directory)), {}, "invalid model name"),
        (Modelfile(), {"../config.json": digest}, "invalid file name"),
        (Modelfile(), {"a": digest, "a/b": digest}, "invalid file name"),
        (Modelfile(), {"config.json": "../../x"}, "invalid digest"),
        (Modelfile(), {"config.json": "sha256:" + "0" * 64}, "there is no blob"),
    ]

    for modelfile, files, message in requests:
        with pytest.raises((RequestError, ModelNotFoundError), match=message):
            create_model("made", modelfile, files=files, allow_paths=False, trial=False)
    with pytest.raises(ModelFileError, match="an adapter, not a complete model"):
        create_model(
            "made", Modelfile(), files=_upload_files(tmp_path / "adapter_config.json"), allow_paths=False, trial=False
        )


def test_draft_model_is_stored_as_gguf(base_directory, tmp_path):
    draft = write_unpadded_model(tmp_path / "draft", seed=1, num_hidden_layers=1)

    resolved_model = create_stored_model(base_directory, draft=str(draft))

    assert resolved_model.draft == create_stored_model(draft, "draft").weights
    assert create_stored_model("made", "child").draft == resolved_model.draft


def test_imatrix_reduces_error_of_important_columns(tmp_path):
    directory = write_unpadded_model(tmp_path / "wide", hidden_size=256)
    name = "blk.0.attn_q.weight"
    importance = np.where(np.arange(256) % 8, 1e-3, 1).astype("<f4")
    entry = struct.pack("<II", 1, len(name)) + name.encode() + struct.pack("<II", 1, 256) + importance.tobytes()
    (tmp_path / "imatrix.dat").write_bytes(entry)

    run_puna("create", "plain", "--from", directory, "-q", "q4_k_s", "--no-trial")
    run_puna(
        "create", "guided", "--from", directory, "-q", "q4_k_s", "--imatrix", tmp_path / "imatrix.dat", "--no-trial"
    )

    exact = open_checkpoint(directory).tensors[name].read_floats()
    plain, guided = (
        open_stored_model(resolve_stored_model(model)).tensors[name].read_floats() - exact
        for model in ("plain", "guided")
    )
    assert np.linalg.norm(guided[:, ::8]) < 0.9 * np.linalg.norm(plain[:, ::8])
