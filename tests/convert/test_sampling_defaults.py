"""A model's own sampling defaults apply below the Modelfile's and the request's, and survive conversion."""

import json

import gguf
import pytest

from puna import load
from puna.convert.convert import convert_model
from puna.convert.create import create_model
from puna.formats.modelfile import Modelfile
from puna.models.sampling_defaults import read_generation_config
from puna.protocol import Options
from puna.store import ModelName, ResolvedModel, Store, open_store_writer
from puna.store.details import build_config_from_weights
from puna.tools.show import show_model
from tests.support.corruption import rewrite_gguf
from tests.support.tiny import write_tiny_directory

CONFIG = {"do_sample": True, "temperature": 2, "top_k": 7, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.3}
OPTIONS = {"temperature": 2, "top_k": 7, "top_p": 0.95, "min_p": 0.05, "repeat_penalty": 1.3}


def write_model(directory, config):
    (write_tiny_directory(directory) / "generation_config.json").write_text(json.dumps(config))
    return directory


def sample_replies(source, **options):
    with load(source) as model:
        return [model.generate("Hi", raw=True, seed=seed, num_predict=12, **options).content for seed in range(4)]


@pytest.fixture(scope="module")
def plain_directory(tmp_path_factory):
    return write_tiny_directory(tmp_path_factory.mktemp("plain"))


def test_defaults_equal_the_same_options_in_a_request(plain_directory, tmp_path):
    directory = write_model(tmp_path / "model", CONFIG)
    convert_model(str(directory), tmp_path / "model.gguf")
    create_model("sampled", Modelfile(sources=(str(directory),)), trial=False)
    expected = sample_replies(plain_directory, **OPTIONS)

    assert expected != sample_replies(plain_directory)
    for source in (directory, tmp_path / "model.gguf", "sampled"):
        assert sample_replies(source) == expected
        assert show_model(str(source), allow_paths=True)["generation_defaults"] == OPTIONS


def test_modelfile_and_request_override_defaults(plain_directory, tmp_path, run_cli):
    modelfile = Modelfile(sources=(str(write_model(tmp_path, CONFIG)),), parameters=Options(top_k=3, min_p=0.2))
    create_model("overridden", modelfile, trial=False)

    expected = sample_replies(plain_directory, **OPTIONS | {"top_k": 3, "min_p": 0.0})
    assert sample_replies("overridden", min_p=0.0) == expected
    shown = run_cli("show", "overridden").out.partition("Sampling defaults")[2]
    assert shown.split() == ["temperature", "2.0", "top_p", "0.95", "repeat_penalty", "1.3"]


def test_config_blob_defaults_apply_below_gguf_metadata_and_are_inherited(q8_gguf, tmp_path):
    path = rewrite_gguf(q8_gguf, tmp_path / "model.gguf", {"general.sampling.top_k": 3})
    store = Store()
    with open_store_writer(store) as writer:
        resolved_model = ResolvedModel(
            name="parent", weights=str(path), generation_defaults=Options(temperature=2, top_k=9)
        )
        parent = writer.save_model(ModelName.parse("parent"), resolved_model, build_config_from_weights(path))
    create_model("child", Modelfile(sources=("parent",)), trial=False)

    config = json.loads(store.get_blob_path(parent, parent.manifest.config).read_bytes())
    assert config["generation_defaults"] == {"temperature": 2, "top_k": 9}
    assert show_model("child")["generation_defaults"] == {"temperature": 2, "top_k": 3}
    assert sample_replies("child") == sample_replies(q8_gguf, temperature=2, top_k=3)

    convert_model("child", tmp_path / "child.gguf")
    assert show_model(str(tmp_path / "child.gguf"), allow_paths=True)["generation_defaults"] == {
        "temperature": 2,
        "top_k": 3,
    }


def test_do_sample_false_is_greedy_unless_the_request_sets_a_temperature(plain_directory, tmp_path):
    directory = write_model(tmp_path, {"do_sample": False, "temperature": 0.6})

    assert sample_replies(directory) == sample_replies(plain_directory, temperature=0)
    assert sample_replies(directory, temperature=1) == sample_replies(plain_directory, temperature=1)


def test_conversion_writes_the_keys_and_types_of_llama_cpp(tmp_path):
    convert_model(str(write_model(tmp_path / "model", CONFIG)), tmp_path / "first.gguf")
    convert_model(str(tmp_path / "first.gguf"), tmp_path / "second.gguf", quantize="q8_0")
    reference = gguf.GGUFWriter(None, "llama")
    reference.add_sampling_temp(2)
    reference.add_sampling_top_k(7)
    reference.add_sampling_top_p(0.95)
    reference.add_sampling_min_p(0.05)
    reference.add_sampling_penalty_repeat(1.3)

    fields = gguf.GGUFReader(tmp_path / "second.gguf").fields
    actual = {key: (field.types[0], field.contents()) for key, field in fields.items() if ".sampling." in key}
    entries = reference.kv_data[0].items()
    assert actual == {key: (entry.type, pytest.approx(entry.value)) for key, entry in entries if ".sampling." in key}


@pytest.mark.parametrize(
    ("key", "value"),
    [("temperature", "hot"), ("temperature", float("nan")), ("top_p", 1.5), ("top_k", 2.5), ("top_k", True)],
)
def test_an_invalid_default_is_ignored_with_a_warning(plain_directory, tmp_path, key, value):
    with pytest.warns(UserWarning, match=f"generation_config.json: {key} is .* It is ignored"):
        assert sample_replies(write_model(tmp_path, {key: value})) == sample_replies(plain_directory)


def test_check_reports_unusable_gguf_defaults(q8_gguf, tmp_path, run_cli):
    metadata = {"general.sampling.temp": -1.0, "general.sampling.mirostat": 2, "general.sampling.xtc_probability": 0.0}
    output = run_cli("check", rewrite_gguf(q8_gguf, tmp_path / "model.gguf", metadata)).out

    assert "general.sampling.temp is -1.0" in output
    assert "general.sampling.mirostat is ignored" in output
    assert "xtc" not in output


def test_unsupported_generation_config_keys_are_reported_unless_neutral(tmp_path):
    config = {"num_beams": 1, "bad_words_ids": None, "no_repeat_ngram_size": 3, "suppress_tokens": [0]}
    (tmp_path / "generation_config.json").write_text(json.dumps(config))

    warnings = read_generation_config(tmp_path).warnings

    assert [warning.split()[1] for warning in warnings] == ["no_repeat_ngram_size", "suppress_tokens"]
