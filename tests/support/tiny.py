"""A tiny random Llama, built without torch: in memory, or as a model directory or a GGUF."""

import json

import numpy as np

CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "eos_token_id": 2,
}

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def make_llama_weights(seed=0, **changes):
    """Return a config, and float32 arrays by their Hugging Face names."""
    config = CONFIG | changes
    rng = np.random.default_rng(seed)
    hidden_size = config["hidden_size"]
    intermediate_size = config["intermediate_size"]
    head_count = config["num_attention_heads"]
    head_size = config.get("head_dim", hidden_size // head_count)
    shapes = {"model.embed_tokens": (config["vocab_size"], hidden_size), "model.norm": (hidden_size,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = (config["vocab_size"], hidden_size)
    layer_shapes = {
        "input_layernorm": (hidden_size,),
        "self_attn.q_proj": (head_count * head_size, hidden_size),
        "self_attn.k_proj": (config["num_key_value_heads"] * head_size, hidden_size),
        "self_attn.v_proj": (config["num_key_value_heads"] * head_size, hidden_size),
        "self_attn.o_proj": (hidden_size, head_count * head_size),
        "post_attention_layernorm": (hidden_size,),
        "mlp.gate_proj": (intermediate_size, hidden_size),
        "mlp.up_proj": (intermediate_size, hidden_size),
        "mlp.down_proj": (hidden_size, intermediate_size),
    }
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer_shapes.items()}

    def draw_weights(shape):
        values = rng.standard_normal(shape, np.float32)
        return 1 + values / 8 if len(shape) == 1 else values * shape[1] ** -0.5

    return config, {f"{name}.weight": draw_weights(shape) for name, shape in shapes.items()}


def make_tiny_llama(seed=0, **changes):
    """Return GGUF metadata and tensors, with no tokenizer. `changes` override the config."""
    # Imported here so that tests/compatibility can use this module with an earlier release of puna.
    from puna.formats.tensor import ArrayTensor
    from puna.models.hf.convert import convert_hf_checkpoint

    config, weights = make_llama_weights(seed, **changes)
    return convert_hf_checkpoint(config, {name: ArrayTensor(values) for name, values in weights.items()})


def write_tokenizer(directory):
    """Write three special tokens, the 256 bytes and a few merges, with a ChatML template."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    merges = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("i", "n")]
    tokens = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(directory / "tokenizer.json"))
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "chat_template": CHAT_TEMPLATE,
    }
    (directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))


def write_tiny_directory(directory, seed=0, tokenizer=None, **changes):
    """`tokenizer` is a model directory whose tokenizer replaces the tiny one."""
    from safetensors.numpy import save_file

    directory.mkdir(parents=True, exist_ok=True)
    if tokenizer:
        changes.setdefault("vocab_size", json.loads((tokenizer / "config.json").read_text())["vocab_size"])
        for name in ("tokenizer.json", "tokenizer_config.json"):
            (directory / name).write_bytes((tokenizer / name).read_bytes())
    else:
        write_tokenizer(directory)
    config, weights = make_llama_weights(seed, **changes)
    (directory / "config.json").write_text(json.dumps(config))
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    return directory


def write_tiny_gguf(path, seed=0, tokenizer=None, **changes):
    """Write an F32 GGUF. Its source directory remains next to it, with the suffix `.source`."""
    from puna.checkpoint.loader import open_checkpoint
    from puna.formats.gguf import write_gguf

    checkpoint = open_checkpoint(write_tiny_directory(path.with_suffix(".source"), seed, tokenizer, **changes))
    with path.open("wb") as file:
        write_gguf(file, checkpoint.metadata, checkpoint.tensors)
    return path
