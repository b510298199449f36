"""Write `releases/NAME.tar.xz`, the files that a release stores, and `releases/NAME.json`, its results on them.

    PYTHONPATH=RELEASE/src python -m tests.compatibility.write_fixtures NAME

RELEASE is the absolute path of a checkout of that release. The helpers come from this checkout, so they must use only
puna's public interfaces. Existing fixtures are never overwritten: add those of a later release instead.
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers

from tests.compatibility import observations
from tests.compatibility.observations import run_puna
from tests.support.registry import MockRegistry, compute_digest
from tests.support.server import run_server
from tests.support.tiny import write_tiny_directory

DIRECTORY = Path(__file__).resolve().parent

DIMENSIONS = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
MODELFILE = """FROM ./source
SYSTEM Answer briefly.
PARAMETER temperature 0.25
PARAMETER stop END
MESSAGE user Hi
MESSAGE assistant Hello
LICENSE Public domain
"""


def write_source(directory):
    """A model whose normalizer, pre-tokenizer and added token the standard GGUF keys cannot describe."""
    path = str(write_tiny_directory(directory, **DIMENSIONS) / "tokenizer.json")
    tokenizer = Tokenizer.from_file(path)
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(r"\d{2}|n"), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.add_tokens([AddedToken("<extra>", lstrip=True, rstrip=True, normalized=False)])
    tokenizer.save(path)


def write_peft_adapter(directory):
    """DoRA with a replaced head, so that its GGUF has `.lora_a`, `.lora_b`, `.row_scale` and `.whole` tensors."""
    random = np.random.default_rng(1)
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    tensors = {
        f"{module}.lora_A.weight": random.standard_normal((4, 32), np.float32) / 4,
        f"{module}.lora_B.weight": random.standard_normal((32, 4), np.float32) / 4,
        f"{module}.lora_magnitude_vector": 1 + 3 * random.random(32, np.float32),
        "base_model.model.lm_head.weight": random.standard_normal((320, 32), np.float32) / 6,
    }
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "use_dora": True, "modules_to_save": ["lm_head"]}
    directory.mkdir()
    save_file(tensors, directory / "adapter_model.safetensors")
    (directory / "adapter_config.json").write_text(json.dumps(config | {"target_modules": ["q_proj"]}))


def pull_models():
    """Pull a GGUF model and a safetensors repository from a loopback registry. Return their names."""
    with MockRegistry() as registry, tempfile.TemporaryDirectory() as directory:
        remote = write_tiny_directory(Path(directory, "remote"), seed=2, **DIMENSIONS)
        store = os.environ["PUNA_MODELS"]
        os.environ["PUNA_MODELS"] = f"{directory}/store"
        run_puna("create", "remote", "--from", str(remote), "-q", "f16")
        os.environ["PUNA_MODELS"] = store
        registry.manifests["team/pulled", "latest"] = next(Path(directory).rglob("remote/latest")).read_bytes()
        registry.blobs |= {
            compute_digest(data): data for data in map(Path.read_bytes, Path(directory).rglob("blobs/sha256-*"))
        }
        registry.hub["team/tiny"] = {path.name: path.read_bytes() for path in remote.iterdir()}
        os.environ["HF_ENDPOINT"] = registry.url
        names = [f"{registry.host}/team/pulled:latest", "hf.co/team/tiny"]
        for name in names:
            run_puna("pull", name, "--insecure")
    return names


def write_files():
    """Fill the working directory. Return the names of the models in it."""
    write_source(Path("source"))
    write_peft_adapter(Path("peft"))
    Path("Modelfile").write_text(MODELFILE)
    run_puna("create", "created", "-f", "Modelfile", "-q", "q8_0")
    run_puna("create", "adapted", "--from", "created", "--adapter", "./peft")
    run_puna("export", "adapted", "adapted.tar")
    run_puna("convert", "./source", "custom.gguf")
    run_puna("split", "custom.gguf", "split", "--max-tensors", "7")
    layers = json.loads(next(Path("store/manifests").rglob("adapted/latest")).read_text())["layers"]
    (digest,) = (layer["digest"] for layer in layers if layer["mediaType"].endswith(".adapter"))
    shutil.copyfile(f"store/blobs/{digest.replace(':', '-')}", "adapter.gguf")
    shutil.rmtree("source")
    shutil.rmtree("peft")
    Path("Modelfile").unlink()
    data = bytearray(Path("custom.gguf").read_bytes())
    data[-1000] ^= 1
    Path("corrupt.gguf").write_bytes(data)
    return ["created", "adapted", *pull_models(), "./custom.gguf", "./split-00001-of-00003.gguf"]


def main(release):
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryDirectory() as home, chdir(directory):
        os.environ.update(PUNA_MODELS=f"{directory}/store", PUNA_HOST="127.0.0.1:0", PUNA_THREADS="1", HF_HOME=home)
        expected = {"models": {name: observations.evaluate_model(name) for name in write_files()}}
        expected["commands"] = {name: observations.run_json_command(name) for name in observations.JSON_COMMANDS}
        with run_server(Path(home), PUNA_MODELS=f"{directory}/store") as server:
            expected["routes"] = observations.fetch_responses(server)
        with tarfile.open(DIRECTORY / f"releases/{release}.tar.xz", "x:xz") as archive:
            archive.add(".")
        sections = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in expected.items())
        text = "{\n" + ",\n".join(sections).replace(directory, ".") + "\n}\n"
        (DIRECTORY / f"releases/{release}.json").write_text(text)


if __name__ == "__main__":
    main(*sys.argv[1:])
