"""Helpers that write tiny model directories, import them, and compute logits with puna and with transformers."""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from puna.checkpoint import open_checkpoint
from puna.convert.create import create_model
from puna.formats.modelfile import Modelfile
from puna.models.build import build_graph
from puna.store import Store
from tests.support.interpreter import interpret_graph
from tests.support.tiny import write_tiny_directory

TOKENS = np.random.default_rng(0).integers(3, 256, 24).tolist()


def edit_json(path, *, without=(), **changes):
    content = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in without}))


def edit_weights(directory, change, file="model.safetensors"):
    weights = load_file(directory / file)
    change(weights)
    save_file(
        {name: np.ascontiguousarray(values) for name, values in weights.items()}, directory / file, {"format": "pt"}
    )


def add_tokens(directory, *names, special=True):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    (tokenizer.add_special_tokens if special else tokenizer.add_tokens)(list(names))
    tokenizer.save(str(directory / "tokenizer.json"))
    return [tokenizer.token_to_id(name) for name in names]


def write_unpadded_model(directory, seed=0, **changes):
    """Write a tiny Llama with exactly one embedding row per token."""
    return write_tiny_directory(directory, seed, vocab_size=263, **changes)


def write_scripted_model(directory, script="ok", end_id=2):
    """Write a Llama that, after a newline, generates `script` and then `end_id`. The letters must be distinct.

    With `end_id=None`, it repeats `script` indefinitely.
    """
    write_unpadded_model(directory)
    vocabulary = json.loads((directory / "tokenizer.json").read_text())["model"]["vocab"]
    chain = [vocabulary["Ċ"], *(vocabulary[letter] for letter in script)]
    chain.append(chain[1] if end_id is None else end_id)

    def change(weights):
        for name in weights:
            if "o_proj" in name or "down_proj" in name:
                weights[name] = weights[name] / 1000
        weights["model.norm.weight"] = np.ones_like(weights["model.norm.weight"])
        for token, next_token in pairwise(chain):
            weights["lm_head.weight"][next_token] += 4 * weights["model.embed_tokens.weight"][token]

    edit_weights(directory, change)
    return directory


def compute_logits(checkpoint, tokens=TOKENS):
    lora_weights = checkpoint.lora_weights
    tensors = {
        name: lora_weights[name].merge_into(tensor) if name in lora_weights else tensor
        for name, tensor in checkpoint.tensors.items()
    }
    return interpret_graph(build_graph(checkpoint.metadata, tensors), tensors, tokens)


def load_reference_model(directory):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32).eval()


def compute_reference_logits(model, tokens=TOKENS):
    import torch

    with torch.no_grad():
        return model.eval()(torch.tensor([tokens])).logits[0].numpy()


def read_tensor_values(checkpoint):
    return {name: tensor.read_floats() for name, tensor in checkpoint.tensors.items()}


def assert_same_tensors(actual, expected, **tolerance):
    actual = read_tensor_values(actual)
    expected = read_tensor_values(expected)
    assert actual.keys() == expected.keys()
    for name in actual:
        np.testing.assert_allclose(actual[name], expected[name], **({"rtol": 0} | tolerance), err_msg=name)


def create_stored_model(source, name="made", *, adapters=(), notes=None, trial=False, quantize=None, **fields):
    """Create model `name` and return its `ResolvedModel`. Status lines are appended to `notes`."""
    modelfile = Modelfile(sources=(str(source),), adapters=tuple(map(str, adapters)), **fields)
    lines = [] if notes is None else notes
    model = create_model(
        name, modelfile, lambda progress: lines.append(progress.status), trial=trial, quantize=quantize
    )
    return Store().resolve_model(model)


def open_stored_model(resolved_model):
    adapters = [Path(adapter) for adapter in resolved_model.adapters]
    return open_checkpoint(Path(resolved_model.weights), adapters, resolved_model.projector_path)


def list_stored_files():
    root = Store().root
    return sorted(path for name in ("blobs", "manifests") for path in (root / name).rglob("*") if path.is_file())
