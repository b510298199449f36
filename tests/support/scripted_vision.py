"""A scripted model with a tiny, random vision tower in SmolVLM's layout. Writing it does not import torch."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from tests.support.scripted import edit_json, write_scripted_directory

_HIDDEN_SIZE = 64
_VISION_CONFIG = {
    "hidden_size": _HIDDEN_SIZE,
    "intermediate_size": _HIDDEN_SIZE,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
_PREPROCESSOR_CONFIG = {"do_image_splitting": False, "max_image_size": {"longest_edge": 32}}
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


def _make_tower_weights():
    rng = np.random.default_rng(0)
    layer = "encoder.layers.0"
    linear_names = [*(f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")), "mlp.fc1", "mlp.fc2"]
    shapes = {f"{layer}.{name}": (_HIDDEN_SIZE, _HIDDEN_SIZE) for name in linear_names}
    shapes |= dict.fromkeys(("post_layernorm", f"{layer}.layer_norm1", f"{layer}.layer_norm2"), (_HIDDEN_SIZE,))
    shapes["embeddings.patch_embedding"] = (_HIDDEN_SIZE, 3, 8, 8)
    tensor_shapes = {
        **{f"vision_model.{name}.weight": shape for name, shape in shapes.items()},
        **{f"vision_model.{name}.bias": (_HIDDEN_SIZE,) for name in shapes},
        "vision_model.embeddings.position_embedding.weight": (16, _HIDDEN_SIZE),
        "connector.modality_projection.proj.weight": (_HIDDEN_SIZE, 4 * _HIDDEN_SIZE),
    }
    return {f"model.{name}": rng.standard_normal(shape, np.float32) / 8 for name, shape in tensor_shapes.items()}


def write_scripted_vision_directory(directory, pieces):
    """Write a model that accepts images, and generates `pieces` whatever they show."""
    write_scripted_directory(directory, pieces, template=_TEMPLATE)
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    tokenizer.add_special_tokens(["<image>", "<fake_token_around_image>", "<global-img>"])
    tokenizer.save(str(directory / "tokenizer.json"))
    (directory / "preprocessor_config.json").write_text(json.dumps(_PREPROCESSOR_CONFIG))
    edit_json(
        directory / "config.json",
        model_type="idefics3",
        architectures=["Idefics3ForConditionalGeneration"],
        text_config=json.loads((directory / "config.json").read_text()),
        vision_config=_VISION_CONFIG,
        image_token_id=tokenizer.token_to_id("<image>"),
    )
    weights_path = directory / "model.safetensors"
    weights = {name.replace("model.", "model.text_model."): values for name, values in load_file(weights_path).items()}
    save_file(weights | _make_tower_weights(), weights_path, {"format": "pt"})
    return directory
