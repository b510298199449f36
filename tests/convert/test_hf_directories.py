"""Importing Hugging Face directories, with the variations that trainers and text editors introduce."""

import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from puna.checkpoint import open_checkpoint
from puna.convert.convert import convert_model
from puna.errors import ModelFileError, PunaError, UnsupportedError
from tests.convert.support import (
    add_tokens,
    assert_same_tensors,
    compute_logits,
    compute_reference_logits,
    create_stored_model,
    edit_json,
    edit_weights,
    list_stored_files,
    load_reference_model,
    open_stored_model,
    write_unpadded_model,
)
from tests.support.tiny import CHAT_TEMPLATE

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_sharded_safetensors_keep_their_type_and_match_transformers(model_directory, tmp_path, dtype):
    import torch

    model = load_reference_model(model_directory).to(getattr(torch, dtype))
    (model_directory / "model.safetensors").unlink()
    model.save_pretrained(model_directory, max_shard_size="100KB")

    checkpoint = open_stored_model(create_stored_model(model_directory))

    assert len(list(model_directory.glob("*.safetensors"))) > 1
    assert checkpoint.tensors["blk.0.attn_q.weight"].type.name == dtype.upper().replace("LOAT", "")
    assert checkpoint.tensors["output_norm.weight"].type.name == "F32"
    np.testing.assert_allclose(
        compute_logits(checkpoint), compute_reference_logits(load_reference_model(model_directory)), atol=1e-4
    )


def test_padding_token_without_row_is_dropped(model_directory, base_directory):
    add_tokens(model_directory, "<pad>")
    edit_json(model_directory / "tokenizer_config.json", pad_token="<pad>")

    checkpoint = open_stored_model(create_stored_model(model_directory))

    assert len(checkpoint.tokenizer) == 263
    assert max(checkpoint.tokenizer.encode("<pad>", special=True)) < 263
    np.testing.assert_array_equal(compute_logits(checkpoint), compute_logits(open_checkpoint(base_directory)))


def test_rows_without_a_token_are_marked_unused(model_directory, base_directory):
    edit_weights(
        model_directory,
        lambda weights: weights.update({name: np.pad(weights[name], ((0, 64), (0, 0))) for name in (EMBEDDING, HEAD)}),
    )
    edit_json(model_directory / "config.json", vocab_size=327)

    checkpoint = open_stored_model(create_stored_model(model_directory))

    assert checkpoint.tokenizer.unused_ids == set(range(263, 327))
    np.testing.assert_allclose(
        compute_logits(checkpoint)[:, :263], compute_logits(open_checkpoint(base_directory)), atol=1e-6
    )


def test_template_token_without_row_is_rejected(model_directory):
    add_tokens(model_directory, "<|turn|>")
    edit_json(model_directory / "tokenizer_config.json", chat_template=CHAT_TEMPLATE.replace("<|im_end|>", "<|turn|>"))

    with pytest.raises(ModelFileError, match=r"<\|turn\|>.*264 tokens.*263 rows"):
        create_stored_model(model_directory)
    assert list_stored_files() == []


SCALINGS = {
    "default": {},
    "linear": {"factor": 4.0},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 64},
    "llama3": {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64},
    "longrope": {
        "short_factor": np.linspace(1, 1.5, 8).tolist(),
        "long_factor": np.linspace(1, 4, 8).tolist(),
        "original_max_position_embeddings": 64,
    },
}


@pytest.mark.parametrize("kind", SCALINGS)
def test_both_rope_layouts_give_one_gguf_that_matches_transformers(tmp_path, kind):
    old, new = (write_unpadded_model(tmp_path / name, max_position_embeddings=256) for name in ("old", "new"))
    edit_json(old / "config.json", rope_theta=500.0, rope_scaling={"type": kind, **SCALINGS[kind]})
    parameters = {"rope_type": kind, "rope_theta": 500.0, **SCALINGS[kind]}
    edit_json(new / "config.json", without=["rope_theta"], rope_parameters=parameters)

    convert_model(str(old), tmp_path / "old.gguf")
    convert_model(str(new), tmp_path / "new.gguf")

    assert (tmp_path / "old.gguf").read_bytes() == (tmp_path / "new.gguf").read_bytes()
    checkpoint = open_checkpoint(tmp_path / "new.gguf")
    reference = load_reference_model(new)
    for length in (20, 200):
        tokens = np.random.default_rng(length).integers(3, 256, length).tolist()
        np.testing.assert_allclose(
            compute_logits(checkpoint, tokens), compute_reference_logits(reference, tokens), atol=5e-4
        )


def test_unknown_rope_scaling_is_named(model_directory):
    edit_json(model_directory / "config.json", rope_scaling={"rope_type": "spiral", "factor": 2})

    with pytest.raises(UnsupportedError, match="spiral"):
        create_stored_model(model_directory)


@pytest.fixture
def sharded_directory(model_directory):
    weights = load_file(model_directory / "model.safetensors")
    (model_directory / "model.safetensors").unlink()
    files = ["model-00001-of-00003.safetensors", "the rest.safetensors", "model-00003-of-00003.safetensors"]
    weight_map = {name: files[index % 3] for index, name in enumerate(weights)}
    for file in files:
        save_file({name: weights[name] for name in weights if weight_map[name] == file}, model_directory / file)
    (model_directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (model_directory / "._model.safetensors.index.json").write_bytes(b"\0\5\26\7")  # a macOS AppleDouble file
    save_file({name: values + 1 for name, values in weights.items()}, model_directory / "consolidated.safetensors")
    return model_directory


@pytest.mark.parametrize("relative_path", ["", "the rest.safetensors"])
def test_exactly_the_indexed_shards_are_read(sharded_directory, base_directory, relative_path):
    assert_same_tensors(
        open_stored_model(create_stored_model(sharded_directory / relative_path)), open_checkpoint(base_directory)
    )


def test_a_missing_shard_is_named(sharded_directory):
    (sharded_directory / "the rest.safetensors").unlink()

    with pytest.raises(ModelFileError, match=r"the rest\.safetensors.*missing"):
        create_stored_model(sharded_directory)


def test_index_cannot_reference_file_outside_directory(sharded_directory):
    edit_json(sharded_directory / "model.safetensors.index.json", weight_map={HEAD: "../other.safetensors"})

    with pytest.raises(ModelFileError, match="outside"):
        open_checkpoint(sharded_directory)


def test_stored_lm_head_overrides_tie_word_embeddings(model_directory):
    edit_weights(model_directory, lambda weights: weights.update({HEAD: weights[EMBEDDING] + weights[HEAD] / 10}))
    expected = compute_reference_logits(load_reference_model(model_directory))
    edit_json(model_directory / "config.json", tie_word_embeddings=True)

    np.testing.assert_allclose(
        compute_logits(open_stored_model(create_stored_model(model_directory))), expected, atol=1e-4
    )


def test_lm_head_equal_to_embedding_is_stored_once(tmp_path):
    directory = write_unpadded_model(tmp_path / "tied", tie_word_embeddings=True)
    tied = create_stored_model(directory, "tied")
    edit_weights(directory, lambda weights: weights.update({HEAD: weights[EMBEDDING].copy()}))

    assert create_stored_model(directory).weights == tied.weights


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
@pytest.mark.parametrize("shards", [1, 2])
def test_pytorch_files_give_the_same_tensors(model_directory, base_directory, shards, zipped):
    import torch

    state = load_reference_model(model_directory).state_dict()
    (model_directory / "model.safetensors").unlink()
    files = ["pytorch_model.bin"] if shards == 1 else [f"pytorch_model-0000{n}-of-00002.bin" for n in (1, 2)]
    weight_map = {name: files[index % shards] for index, name in enumerate(state)}
    for file in files:
        part = state if shards == 1 else {name: state[name] for name in state if weight_map[name] == file}
        torch.save(part, model_directory / file, _use_new_zipfile_serialization=zipped)
    if shards > 1:
        (model_directory / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    torch.save(_MkdirOnUnpickle(model_directory / "ran"), model_directory / "training_args.bin")

    for source in (model_directory, model_directory / files[-1]):
        assert create_stored_model(source).weights == create_stored_model(base_directory, "reference").weights
    assert not (model_directory / "ran").exists()


class _MkdirOnUnpickle:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_pickled_code_is_named_and_never_executed(model_directory):
    import torch

    (model_directory / "model.safetensors").unlink()
    torch.save(
        {HEAD: torch.zeros(2, 2), "extra": _MkdirOnUnpickle(model_directory / "ran")},
        model_directory / "pytorch_model.bin",
    )

    with pytest.raises(UnsupportedError, match=r"extra is a call to \w+\.mkdir"):
        create_stored_model(model_directory)
    (model_directory / "pytorch_model.bin").write_bytes(pickle.dumps(_MkdirOnUnpickle(model_directory / "ran")))
    with pytest.raises(ModelFileError, match=r"pytorch_model\.bin"):
        create_stored_model(model_directory)
    assert not (model_directory / "ran").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_encoding_and_crlf_do_not_change_model(model_directory, base_directory, encoding):
    for path in model_directory.glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=2, ensure_ascii=False)
        path.write_text(text + "\n", encoding, newline="\r\n")

    assert create_stored_model(model_directory).weights == create_stored_model(base_directory, "reference").weights


def test_template_file_bom_and_crlf_are_normalized(model_directory):
    edit_json(model_directory / "tokenizer_config.json", without=["chat_template"])
    (model_directory / "chat_template.jinja").write_text(CHAT_TEMPLATE, "utf-8-sig", newline="\r\n")

    assert open_stored_model(create_stored_model(model_directory)).chat_template == CHAT_TEMPLATE


def test_merges_as_strings_or_as_pairs_give_the_same_model(model_directory, base_directory):
    content = json.loads((model_directory / "tokenizer.json").read_text())
    assert isinstance(content["model"]["merges"][0], list)
    edit_json(
        model_directory / "tokenizer.json",
        model=content["model"] | {"merges": list(map(" ".join, content["model"]["merges"]))},
    )

    assert create_stored_model(model_directory).weights == create_stored_model(base_directory, "reference").weights


def test_sentencepiece_only_tokenizer_is_converted(tmp_path):
    import sentencepiece

    directory = write_unpadded_model(tmp_path / "spm")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (directory / name).unlink()
    text = ["the ferry leaves the harbour at dawn", "a heron stands in the reeds"]
    with (directory / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(text), model_writer=file, model_type="bpe", vocab_size=60, minloglevel=2
        )
    reference = sentencepiece.SentencePieceProcessor(model_file=str(directory / "tokenizer.model"))

    tokenizer = open_stored_model(create_stored_model(directory)).tokenizer

    assert tokenizer.encode("the heron leaves at dawn") == reference.encode("the heron leaves at dawn")


def test_a_hub_cache_path_opens_its_current_snapshot(tmp_path, base_directory):
    repository = tmp_path / "models--org--name"
    write_unpadded_model(repository / "snapshots" / "aaa", seed=1)
    (repository / "snapshots" / "bbb").mkdir()
    for file in base_directory.iterdir():
        (repository / "snapshots" / "bbb" / file.name).symlink_to(file)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("bbb")

    assert create_stored_model(repository).weights == create_stored_model(base_directory, "reference").weights


def test_parent_directory_error_suggests_checkpoint(tmp_path):
    write_unpadded_model(tmp_path / "checkpoint-500")

    with pytest.raises(ModelFileError, match=r"such as .*checkpoint-500"):
        create_stored_model(tmp_path)


def _truncate_file(path: Path):
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda directory: (directory / "config.json").unlink(), r"no config\.json"),
        (
            lambda directory: (directory / "config.json").write_text('{"a": 1,}'),
            r"config\.json: this is not valid JSON",
        ),
        (lambda directory: (directory / "config.json").write_text("[" * 100_000), "nested too deeply"),
        (lambda directory: (directory / "tokenizer.json").unlink(), "no tokenizer"),
        (lambda directory: (directory / "model.safetensors").unlink(), "no safetensors, PyTorch or GGUF weights"),
        (
            lambda directory: _truncate_file(directory / "model.safetensors"),
            r"model\.safetensors: the file is incomplete",
        ),
        (
            lambda directory: (directory / "model.safetensors").write_text(
                "version https://git-lfs.github.com/spec/v1\n"
            ),
            "git lfs pull",
        ),
        (lambda directory: edit_weights(directory, lambda weights: weights.pop(EMBEDDING)), "token_embd"),
        (
            lambda directory: edit_weights(directory, lambda weights: weights.pop("model.layers.1.mlp.up_proj.weight")),
            r"blk\.1\.ffn_up",
        ),
        (
            lambda directory: edit_weights(
                directory, lambda weights: weights.update({"value_head.weight": weights[HEAD].copy()})
            ),
            "value_head",
        ),
        (
            lambda directory: edit_weights(directory, lambda weights: weights[HEAD].__setitem__((5, 5), np.nan)),
            r"output\.weight",
        ),
        (lambda directory: edit_json(directory / "config.json", intermediate_size=96), "ffn_"),
        (lambda directory: edit_json(directory / "config.json", quantization_config={"quant_method": "hqq"}), "hqq"),
        (lambda directory: edit_json(directory / "config.json", model_type="rwkv", architectures=["Rwkv"]), "(?i)rwkv"),
        (shutil.rmtree, "no such file or directory"),
    ],
)
def test_invalid_directory_is_rejected_and_not_stored(model_directory, corrupt, message):
    corrupt(model_directory)

    with pytest.raises(PunaError, match=message):
        create_stored_model(model_directory)
    assert list_stored_files() == []


def test_invalid_config_value_error_uses_config_key(model_directory):
    edit_json(model_directory / "config.json", model_type="Llama", num_hidden_layers="2")

    with pytest.raises(ModelFileError, match="the setting num_hidden_layers is '2', but must be an integer"):
        open_checkpoint(model_directory)
