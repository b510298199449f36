"""Tiny random draft heads, built from transformers' layers, which also give their reference outputs."""

import copy
import sys

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer, MtpLayerHC

from tests.support.model_configs import DECODERS, TOKENS, edit_config, make_tiny_model

_QWEN_MTP_NAMES = {
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "post_norm": "norm",
    "mtp_block": "layers.0",
    "e_proj": "fc_embedding",
    "h_proj": "fc_hidden",
    "hyper_connection_mixer": "hyper_connection_mixer",
}


def randomize_weights(module):
    torch.manual_seed(1)
    with torch.no_grad():
        for name, values in module.state_dict().items():
            if values.ndim == 1:
                values += torch.randn_like(values) / 5
            else:
                values.normal_(std=0.1)
            if "q_norm" in name:
                values /= 4


def load_target(name, directory, **changes):
    make_tiny_model(name, directory, **changes)
    model = transformers.AutoModelForCausalLM.from_pretrained(directory, attn_implementation="eager")
    return model.eval().requires_grad_(False)


class MtpReference:
    """A Qwen 3.5 model with an MTP layer, saved in `directory`."""

    def __init__(self, name, directory, **changes):
        self.directory = directory
        self.target = load_target(name, directory, **changes)
        self.head = self.create_head(self.target.model.layers[-1], len(self.target.model.layers) - 1)
        randomize_weights(self.head)
        self.save_head()

    def create_head(self, last_layer, last_index):
        return MtpLayer(self.target.config, type(last_layer), type(last_layer.input_layernorm), last_index)

    def get_saved_weights(self):
        parts = ((name.partition("."), values) for name, values in self.head.state_dict().items())
        return {f"mtp.{_QWEN_MTP_NAMES[module]}.{rest}": values for (module, _, rest), values in parts}

    def save_head(self):
        weights = load_file(self.directory / "model.safetensors") | self.get_saved_weights()
        weights = {name: values.clone() for name, values in weights.items()}
        save_file(weights, self.directory / "model.safetensors", {"format": "pt"})
        edit_config(self.directory, mtp_num_hidden_layers=1)

    def compute_rotation(self, hidden_states, positions):
        return self.target.model.rotary_emb(hidden_states, positions.expand(3, 1, -1))

    def compute_hidden_states(self, tokens):
        return self.target.model(torch.tensor([tokens])).last_hidden_state

    def run_head(self, hidden_states, next_tokens):
        """Return the head's hidden states, from each of the target's and the token that follows it."""
        model = self.target.model
        positions = torch.arange(len(next_tokens))[None]
        mask = torch.full((len(next_tokens),) * 2, -torch.inf).triu(1)[None, None]
        rotation = self.compute_rotation(hidden_states, positions)
        return self.head(
            model.embed_tokens(torch.tensor([next_tokens])), hidden_states, rotation, mask, positions, None
        )

    def compute_logits(self, state):
        return self.target.lm_head(state)

    @torch.no_grad()
    def compute_draft_logits(self, tokens, next_tokens):
        """The target computes `tokens`. Return the head's logits after each of `next_tokens`."""
        hidden_states = self.compute_hidden_states(tokens)
        logits = []
        for count in range(1, len(next_tokens) + 1):
            state = self.run_head(hidden_states, [*tokens[1:], *next_tokens[:count]])[:, -1:]
            hidden_states = torch.cat([hidden_states, state], 1)
            logits.append(self.compute_logits(state)[0, 0].numpy())
        return logits


class LatentMtpReference(MtpReference):
    """A DeepSeek model, whose MTP layer is saved after its last one. Position 0 has an entry with no hidden state."""

    def save_head(self):
        weights = load_file(self.directory / "model.safetensors")
        for name, values in self.head.state_dict().items():
            local_name = name.removeprefix("mtp_block.").replace("post_norm.", "shared_head.norm.")
            weights[f"model.layers.{len(self.target.model.layers)}.{local_name}"] = values
        weights = {name: values.clone() for name, values in weights.items()}
        save_file(weights, self.directory / "model.safetensors", {"format": "pt"})
        edit_config(self.directory, num_nextn_predict_layers=1)

    def compute_rotation(self, hidden_states, positions):
        return self.target.model.rotary_emb(hidden_states, positions)

    def run_head(self, hidden_states, next_tokens):
        padded_states = torch.nn.functional.pad(hidden_states, (0, 0, 1, 0))
        return super().run_head(padded_states, [TOKENS[0], *next_tokens])[:, 1:]


class HyperConnectedMtpReference(MtpReference):
    """A Qwen 4 model, whose hidden state is its residual streams. Position 0 has an entry with no hidden state."""

    def create_head(self, last_layer, last_index):
        mixer = self.target.model.hyper_connection_mixer
        return MtpLayerHC(self.target.config, type(last_layer), type(mixer.hc_norm), type(mixer), last_index)

    def compute_hidden_states(self, tokens):
        return capture_input(self.target.model.hyper_connection_mixer, lambda: self.target(torch.tensor([tokens])))

    def run_head(self, hidden_states, next_tokens):
        embeddings = self.target.model.embed_tokens(torch.tensor([[TOKENS[0], *next_tokens]]))
        padded_states = torch.nn.functional.pad(hidden_states, (0, 0, 1, 0))
        positions = torch.arange(embeddings.shape[1])[None]
        create_mask = sys.modules[type(self.target).__module__].create_compression_mask
        mask = create_mask(config=self.target.config, inputs_embeds=embeddings, attention_mask=None, cache=None)
        arguments = embeddings, padded_states, self.compute_rotation(embeddings, positions), mask, positions, None
        return capture_input(self.head.hyper_connection_mixer, lambda: self.head(*arguments))[:, 1:]

    def compute_logits(self, state):
        return self.target.lm_head(self.head.hyper_connection_mixer(state))


def capture_input(module, run):
    inputs = []
    with module.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0])):
        run()
    return inputs[0]


class TwoBlockMtpReference(MtpReference):
    """A Nemotron model. transformers has no class for its MTP layer, which is an attention block and an MoE block."""

    def create_head(self, last_layer, last_index):
        attention, moe = copy.deepcopy(self.target.model.layers[-2:])
        attention.enorm, attention.hnorm, moe.final_layernorm = (copy.deepcopy(moe.norm) for _ in range(3))
        attention.eh_proj = torch.nn.Linear(2 * moe.config.hidden_size, moe.config.hidden_size, bias=False)
        return torch.nn.ModuleList([attention, moe])

    def get_saved_weights(self):
        weights = {f"mtp.layers.{name}": values for name, values in self.head.state_dict().items()}
        for part in ("up_proj", "down_proj"):  # published checkpoints have a tensor for each expert
            experts = enumerate(weights.pop(f"mtp.layers.1.mixer.experts.{part}"))
            weights |= {f"mtp.layers.1.mixer.experts.{index}.{part}.weight": values for index, values in experts}
        return weights

    def run_head(self, hidden_states, next_tokens):
        attention, moe = self.head
        embeddings = self.target.get_input_embeddings()(torch.tensor([next_tokens]))
        inputs = attention.eh_proj(torch.cat([attention.enorm(embeddings), attention.hnorm(hidden_states)], -1))
        mask = torch.full((len(next_tokens),) * 2, -torch.inf).triu(1)[None, None]
        return moe.final_layernorm(moe(attention(inputs, attention_mask=mask)))


class AssistantReference:
    """A Gemma 4 model in `directory`, and its assistant in `assistant_directory`."""

    def __init__(self, directory, assistant_directory):
        self.directory = directory
        self.assistant_directory = assistant_directory
        self.target = load_target("gemma4", directory)
        text_config = copy.deepcopy(DECODERS["gemma4"][1]) | {
            "model_type": "gemma4_text",
            "hidden_size": 32,
            "hidden_size_per_layer_input": 0,
            "vocab_size_per_layer_input": 0,
            "num_kv_shared_layers": 4,
            "use_double_wide_mlp": False,
            "final_logit_softcapping": None,
        }
        config = transformers.Gemma4AssistantConfig(text_config=text_config, backbone_hidden_size=64)
        self.head = transformers.Gemma4AssistantForCausalLM._from_config(config, attn_implementation="eager").eval()
        randomize_weights(self.head)
        self.head.save_pretrained(assistant_directory)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            (assistant_directory / name).write_bytes((directory / name).read_bytes())

    @torch.no_grad()
    def compute_draft_logits(self, tokens, next_tokens):
        output = self.target.model(torch.tensor([tokens]), return_shared_kv_states=True)
        caches = dict(output.shared_kv_states)
        window = self.target.config.sliding_window
        caches["sliding_attention"] = tuple(values[:, :, -window:] for values in caches["sliding_attention"])
        state = output.last_hidden_state[:, -1:]
        logits = []
        for token in next_tokens:
            embedding = self.target.get_input_embeddings()(torch.tensor([[token]]))
            step = self.head(
                inputs_embeds=torch.cat([embedding, state], -1),
                position_ids=torch.tensor([[len(tokens)]]),
                shared_kv_states=caches,
            )
            state = step.last_hidden_state
            logits.append(step.logits[0, 0].numpy())
        return logits
