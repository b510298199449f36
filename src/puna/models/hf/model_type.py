"""The type that declares a Hugging Face `model_type`, and the config keys that several types share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from puna.formats.tensor import Tensor
from puna.models.family import Family
from puna.models.hf.rope import GgufKeys
from puna.models.hparams import ConfigReader

# Of two aliases, the one that transformers prefers comes first.
LAYER_COUNT_KEY = "num_hidden_layers|n_layer"
HIDDEN_SIZE_KEY = "n_embed|hidden_size|n_embd"
HEAD_COUNT_KEY = "num_attention_heads|n_head"

GPT2_KEYS = ("n_layer", "n_embd", "n_head", "n_positions", "n_inner", "layer_norm_epsilon", "activation_function")
LLAMA_KEYS = ("head_dim", "num_key_value_heads", "intermediate_size", "hidden_act")
EXPERT_COUNT_KEYS = ("num_local_experts", "num_experts")
# Keys that the shared config readers know but transformers reads for only some model types. Each type opts in.
_TYPE_SPECIFIC_KEYS = frozenset(
    (
        *GPT2_KEYS,
        *EXPERT_COUNT_KEYS,
        *("text_config", "n_embed", "seq_length", "layer_norm_eps", "hidden_activation"),
        *("rotary_emb_base", "rotary_emb_fraction", "partial_rotary_factor", "llama_4_scaling_beta"),
        *("use_bidirectional_attention", "layer_types", "sliding_window_pattern"),
        *("top_k_experts", "moe_intermediate_size", "expert_intermediate_size", "shared_expert_intermediate_size"),
    )
)


def _read_no_keys(config: ConfigReader) -> GgufKeys:
    return {}


@dataclass(frozen=True)
class HfModelType:
    family: Family
    # A config may omit values that equal its transformers class's defaults, as a nested `text_config` usually does.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    read_extra_keys: Callable[[ConfigReader], GgufKeys] = _read_no_keys
    required_values: Mapping[str, Any] = field(default_factory=dict)  # any other value of these keys is unsupported
    bidirectional_family: Family | None = None  # replaces `family` if `use_bidirectional_attention` is true
    moe_family: Family | None = None  # replaces `family` if `num_experts` is set
    positions_follow_padding: bool = False  # RoBERTa's first position is the padding id plus one
    ignored_keys: frozenset[str] = _TYPE_SPECIFIC_KEYS  # config keys that transformers ignores for this type
    read_classifier_keys: Callable[[ConfigReader], GgufKeys] = _read_no_keys  # only for a sequence classifier
    aliases: Mapping[str, str] = field(default_factory=dict)  # this type's config keys, to the usual names for them
    # Returns values that transformers' config class computes from other keys.
    derive_values: Callable[[ConfigReader], Mapping[str, Any]] = _read_no_keys
    # Edits the checkpoint's tensors, by their Hugging Face names, and returns any GGUF keys that they hold.
    prepare_tensors: Callable[[ConfigReader, dict[str, Tensor]], GgufKeys] | None = None

    def with_keys(self, *config_keys: str) -> HfModelType:
        return replace(self, ignored_keys=self.ignored_keys.difference(config_keys))

    def without_keys(self, *config_keys: str) -> HfModelType:
        return replace(self, ignored_keys=self.ignored_keys.union(config_keys))

    def with_defaults(self, family: Family | None = None, **defaults: Any) -> HfModelType:
        return replace(self, family=family or self.family, defaults={**self.defaults, **defaults})
