"""Adapters, with PEFT as the oracle. Each is checked in place, from the store, and merged into one GGUF."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from puna.api import Model
from puna.checkpoint import apply_adapters, open_checkpoint
from puna.convert.convert import convert_model
from puna.convert.create import create_model
from puna.errors import ModelFileError, PunaError, UnsupportedError
from puna.formats.modelfile import read_modelfile
from puna.store import Store
from tests.convert.support import (
    TOKENS,
    add_tokens,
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
from tests.support.model_configs import make_tiny_model

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
PROJECTIONS = [*ATTENTION, "gate_proj", "up_proj", "down_proj"]
WEIGHTS = "adapter_model.safetensors"


def train_adapter(model, directory, seed=0, save_embedding_layers=False, **config):
    """Add noise to every trainable parameter of a new PEFT model, save it in `directory` and return it."""
    import peft
    import torch

    torch.manual_seed(seed)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"target_modules": PROJECTIONS, "r": 4} | config))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += torch.randn_like(parameter) / 30
    model.save_pretrained(directory, save_embedding_layers=save_embedding_layers)
    return model


@pytest.fixture(scope="module")
def lora(base_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("lora") / "my adapter"
    return directory, compute_reference_logits(train_adapter(load_reference_model(base_directory), directory))


def assert_logits_match(base, adapter, expected, tmp_path, tokens=TOKENS):
    assert np.abs(compute_logits(open_checkpoint(base)) - expected[: len(TOKENS), :263]).max() > 0.05
    convert_model(str(base), tmp_path / "merged.gguf", adapters=[str(adapter)])
    stored = open_stored_model(create_stored_model(base, adapters=[adapter]))
    for checkpoint in (open_checkpoint(base, [adapter]), stored, open_checkpoint(tmp_path / "merged.gguf")):
        np.testing.assert_allclose(compute_logits(checkpoint, tokens), expected, atol=2e-4)


CONFIGS = {
    "plain": {},
    "rslora": {"r": 16, "lora_alpha": 32, "use_rslora": True},
    "patterns": {
        "use_rslora": True,
        "rank_pattern": {"layers.1.self_attn.q_proj": 2, "up_proj": 6},
        "alpha_pattern": {r"layers\.0\..*\.k_proj": 3, "up_proj": 20},
    },
    "dora": {"use_dora": True},
    "some-layers": {"layers_to_transform": [1]},
    "saved-norms": {"modules_to_save": ["norm", "input_layernorm"]},
    "saved-projection": {"target_modules": ["v_proj"], "modules_to_save": ["q_proj"]},
    "saved-embedding": {"modules_to_save": ["embed_tokens"]},
    "saved-head": {"modules_to_save": ["lm_head"]},
    "saved-both": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "saved-and-kept-tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "adapted-embedding": {"target_modules": ["embed_tokens", "q_proj"]},
    "adapted-head": {"target_modules": ["lm_head"]},
    "adapted-both": {"target_modules": ["embed_tokens", "lm_head"]},
    "adapted-and-kept-tied": {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True},
    "dora-on-both": {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True},
    "adapted-and-saved-whole": {"target_modules": ["embed_tokens", "lm_head"], "save_embedding_layers": True},
    "trainable-tokens": {"trainable_token_indices": TOKENS[:3]},
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("kind", CONFIGS)
def test_logits_match_peft(tmp_path, kind, tied):
    base = write_unpadded_model(tmp_path / "base", tie_word_embeddings=tied)

    expected = compute_reference_logits(
        train_adapter(load_reference_model(base), tmp_path / "adapter", **CONFIGS[kind])
    )

    assert_logits_match(base, tmp_path / "adapter", expected, tmp_path)


FAMILIES = [
    *("llama-biased", "qwen2", "qwen3", "qwen3.5", "gemma2", "gemma3", "gemma4", "phi2", "phi3", "command-r"),
    *("granite", "bloom", "gpt2", "gemma3-vision"),
    *("laguna-moe", "olmo3", "exaone", "glm4", "stablelm-parallel", "starcoder", "falcon-40b"),
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", FAMILIES)
def test_all_linear_dora_matches_peft_in_each_family(tmp_path, family):
    import transformers

    base = make_tiny_model(family, tmp_path / "base").directory
    auto = transformers.AutoModelForImageTextToText if "vision" in family else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(base, attn_implementation="eager")
    config = {"target_modules": "all-linear", "use_dora": True, "bias": "all"}

    expected = compute_reference_logits(train_adapter(model, tmp_path / "adapter", **config))

    notes = []
    resolved_model = create_stored_model(base, adapters=[tmp_path / "adapter"], notes=notes)
    np.testing.assert_allclose(compute_logits(open_stored_model(resolved_model)), expected, atol=5e-4)
    assert not any("outside the text model" in note for note in notes)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lora_b_bias_is_added(tmp_path):
    base = make_tiny_model("llama-biased", tmp_path / "base").directory

    expected = compute_reference_logits(train_adapter(load_reference_model(base), tmp_path / "adapter", lora_bias=True))

    np.testing.assert_allclose(
        compute_logits(open_stored_model(create_stored_model(base, adapters=[tmp_path / "adapter"]))),
        expected,
        atol=5e-4,
    )


@pytest.mark.parametrize("dora", [False, True], ids=["lora", "dora"])
def test_engine_runs_lora_on_quantized_base(base_directory, tmp_path, dora):
    expected = compute_reference_logits(
        train_adapter(load_reference_model(base_directory), tmp_path / "adapter", use_dora=dora)
    )[-1]
    convert_model(str(base_directory), tmp_path / "base.gguf", quantize="q8_0")
    resolved_model = create_stored_model(tmp_path / "base.gguf", adapters=[tmp_path / "adapter"])

    with Model(resolved_model) as model:
        actual, _ = model.logits(TOKENS)

    assert Path(resolved_model.weights).read_bytes() == (tmp_path / "base.gguf").read_bytes()
    base_logits = compute_logits(open_checkpoint(base_directory))[-1]
    assert np.linalg.norm(actual - expected) < np.linalg.norm(base_logits - expected) / 5


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_adapter_adds_tokens_without_modifying_base(tmp_path, tied):
    base = write_unpadded_model(tmp_path / "base", tie_word_embeddings=tied)
    adapter = tmp_path / "adapter"
    before = create_stored_model(base, "base")
    model = load_reference_model(base)
    model.resize_token_embeddings(265, mean_resizing=False)
    model = train_adapter(model, adapter, modules_to_save=["embed_tokens", "lm_head"])
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(base / name, adapter)
    tokens = [*TOKENS, *add_tokens(adapter, "<tool>", "<done>")]

    tuned = create_stored_model("base", "tuned", adapters=[adapter])

    assert open_stored_model(tuned).tokenizer.encode("<tool><done>", special=True) == [263, 264]
    assert tuned.weights == before.weights
    assert Store().resolve_model(Store().get_model("base")) == before
    assert_logits_match(base, adapter, compute_reference_logits(model, tokens), tmp_path, tokens)


def test_two_adapters_apply_in_order(base_directory, tmp_path):
    first = train_adapter(load_reference_model(base_directory), tmp_path / "first", use_dora=True).merge_and_unload()
    expected = compute_reference_logits(train_adapter(first, tmp_path / "second", seed=1, use_dora=True))
    create_stored_model(base_directory, "first", adapters=[tmp_path / "first"])

    both = create_stored_model("first", adapters=[tmp_path / "second"])

    np.testing.assert_allclose(compute_logits(open_stored_model(both)), expected, atol=2e-4)


def test_adapted_models_share_base_blob_and_tensors(base_directory, lora, tmp_path):
    train_adapter(
        load_reference_model(base_directory),
        tmp_path / "other",
        save_embedding_layers=True,
        target_modules=["lm_head", "q_proj"],
    )

    one = create_stored_model(base_directory, "one", adapters=[lora[0]])
    other = create_stored_model(base_directory, "other", adapters=[tmp_path / "other"])

    assert one.weights == other.weights == create_stored_model(base_directory, "base").weights
    assert one.adapters != other.adapters
    base = open_checkpoint(Path(one.weights))
    assert all(apply_adapters(base, [Path(model.adapters[0])]).tensors is base.tensors for model in (one, other))


def test_all_adapter_path_forms_create_same_model(base_directory, lora, tmp_path, monkeypatch):
    project_directory = tmp_path / "my project"
    shutil.copytree(lora[0], project_directory / "my adapter")
    shutil.copy(lora[0] / WEIGHTS, project_directory / "my adapter" / "final weights")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    references = [
        "my adapter",
        f"./my adapter/{WEIGHTS}",
        '"my adapter/final weights"',
        r".\my adapter",
        project_directory / "my adapter",
    ]

    digests = set()
    for reference in references:
        (project_directory / "Modelfile").write_text(
            f"FROM {base_directory}\nADAPTER {reference}\n", "utf-8-sig", newline="\r\n"
        )
        digests.add(create_model("tuned", read_modelfile(Path("../my project/Modelfile")), trial=False).digest)

    assert digests == {create_stored_model(base_directory, adapters=[lora[0]]).digest}


def test_adapter_source_resolves_declared_base(lora):
    np.testing.assert_allclose(compute_logits(open_stored_model(create_stored_model(lora[0]))), lora[1], atol=2e-4)


def test_pytorch_adapter_with_bom_and_crlf_config_loads(base_directory, lora, tmp_path):
    import torch

    adapter = Path(shutil.copytree(lora[0], tmp_path / "adapter"))
    torch.save(
        {name: torch.tensor(v) for name, v in load_file(adapter / WEIGHTS).items()}, adapter / "adapter_model.bin"
    )
    (adapter / WEIGHTS).unlink()
    config = adapter / "adapter_config.json"
    config.write_text(config.read_text(), "utf-8-sig", newline="\r\n")

    assert_logits_match(base_directory, adapter, lora[1], tmp_path)


def test_mlx_scale_is_not_divided_by_rank(tmp_path):
    base, merged_directory = (
        write_unpadded_model(tmp_path / name, num_hidden_layers=6) for name in ("base", "reference")
    )
    adapter = tmp_path / "mlx"
    rng = np.random.default_rng(0)
    saved = {}

    def merge(weights):
        for module in (f"model.layers.{n}.self_attn.{name}" for n in range(2, 6) for name in ATTENTION):
            outputs, inputs = weights[f"{module}.weight"].shape
            a = saved[f"{module}.lora_a"] = rng.standard_normal((inputs, 8), np.float32) / 30
            b = saved[f"{module}.lora_b"] = rng.standard_normal((8, outputs), np.float32) / 30
            weights[f"{module}.weight"] += 20 * (a @ b).T

    edit_weights(merged_directory, merge)
    adapter.mkdir()
    save_file(saved, adapter / "adapters.safetensors")
    save_file({name: values * 0 for name, values in saved.items()}, adapter / "0000100_adapters.safetensors")
    config = {"fine_tune_type": "lora", "num_layers": 4, "lora_parameters": {"rank": 8, "scale": 20.0, "dropout": 0.0}}
    (adapter / "adapter_config.json").write_text(json.dumps(config))

    assert_logits_match(base, adapter, compute_reference_logits(load_reference_model(merged_directory)), tmp_path)


def test_llama_cpp_gguf_adapter_matches_peft(base_directory, lora, tmp_path):
    import gguf

    writer = gguf.GGUFWriter(tmp_path / "lora.gguf", "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 8.0)
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, 2)
    for saved, data in load_file(lora[0] / WEIGHTS).items():
        module, _, suffix = saved.removeprefix("base_model.model.").removesuffix(".weight").rpartition(".")
        if suffix == "lora_B" and module.endswith(("q_proj", "k_proj")):
            data = data.reshape(-1, 2, 8, 4).swapaxes(1, 2).reshape(data.shape)
        writer.add_tensor(f"{names.get_name(module)}.weight.{suffix.lower()}", data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    assert_logits_match(base_directory, tmp_path / "lora.gguf", lora[1], tmp_path)
    with pytest.raises(ModelFileError, match="an adapter, not a complete model"):
        create_stored_model(tmp_path / "lora.gguf")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"intermediate_size": 96}, r"ffn_down.* is 64 x 128 in the adapter and 64 x 96 in the base"),
        ({"num_hidden_layers": 1}, r"blk\.1\..*which the base does not have"),
    ],
)
def test_wrong_base_error_names_tensor_and_shapes(lora, tmp_path, changes, message):
    with pytest.raises(ModelFileError, match=message):
        create_stored_model(write_unpadded_model(tmp_path / "other", **changes), adapters=[lora[0]])
    assert list_stored_files() == []


Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


def _edit_config(**changes):
    return lambda directory: edit_json(directory / "adapter_config.json", **changes)


def _edit_weights(change):
    return lambda directory: edit_weights(directory, change, WEIGHTS)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (
            lambda directory: (directory / "adapter_config.json").unlink(),
            r"my adapter: there is no adapter_config\.json",
        ),
        (lambda directory: (directory / WEIGHTS).unlink(), f"no {WEIGHTS}"),
        (shutil.rmtree, "no such adapter"),
        (_edit_config(peft_type="IA3"), "IA3"),
        (_edit_config(init_lora_weights="pissa_niter_4"), "pissa_niter_4.*randomized"),
        (_edit_config(init_lora_weights="corda"), "corda"),
        (_edit_config(alora_invocation_tokens=[5]), "alora"),
        (_edit_config(rank_pattern={"(.*)*x": 4}), "not a simple regular expression"),
        (_edit_config(alpha_pattern={"[": 4}), "not a simple regular expression"),
        (_edit_config(r=8), "has rank 4"),
        (_edit_config(lora_alpha="high"), "lora_alpha"),
        (_edit_config(use_dora=True), "lora_magnitude_vector"),
        (_edit_weights(lambda w: w.pop(f"{Q_PROJ}.lora_B.weight")), "q_proj.lora_B is missing"),
        (_edit_weights(lambda w: w.update({f"{Q_PROJ}.lora_E": np.ones(4, np.float32)})), "lora_E"),
        (_edit_weights(lambda w: w.update({"base_model.model.score.weight": np.ones((2, 64), np.float32)})), "score"),
        (_edit_weights(lambda w: w[f"{Q_PROJ}.lora_A.weight"].fill(np.nan)), "attn_q.*NaN"),
    ],
)
def test_invalid_adapter_is_rejected_and_not_stored(base_directory, lora, tmp_path, corrupt, message):
    adapter = Path(shutil.copytree(lora[0], tmp_path / "my adapter"))
    corrupt(adapter)

    with pytest.raises(PunaError, match=message):
        create_stored_model(base_directory, adapters=[adapter])
    assert list_stored_files() == []


def test_unsupported_peft_method_is_named(base_directory, tmp_path):
    import peft

    peft.get_peft_model(
        load_reference_model(base_directory), peft.LoHaConfig(target_modules=["q_proj"])
    ).save_pretrained(tmp_path)

    with pytest.raises(UnsupportedError, match="LOHA"):
        create_stored_model(base_directory, adapters=[tmp_path])
