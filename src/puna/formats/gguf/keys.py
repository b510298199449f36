"""GGUF metadata keys and tensor names that several modules share, and the parser of `blk.N.` tensor names."""

import re

ARCHITECTURE = "general.architecture"
ALIGNMENT = "general.alignment"
BASE_MODEL_NAME = "general.base_model.0.name"
FILE_TYPE = "general.file_type"
NAME = "general.name"
TYPE = "general.type"

HADAMARD_PREFIX = "prism.hadamard."
HADAMARD_VERSION = "prism.hadamard.version"

SPLIT_INDEX = "split.no"
SPLIT_COUNT = "split.count"
SPLIT_TENSOR_COUNT = "split.tensors.count"

TOKENIZER_PREFIX = "tokenizer."
TOKENIZER_GGML_PREFIX = "tokenizer.ggml."
CHAT_TEMPLATE = "tokenizer.chat_template"
TOKENIZER_MODEL = "tokenizer.ggml.model"
TOKENIZER_PRE = "tokenizer.ggml.pre"
TOKENS = "tokenizer.ggml.tokens"
TOKEN_TYPE_COUNT = "tokenizer.ggml.token_type_count"

# Hyperparameters. In a file, each follows the architecture and a dot, as in `llama.block_count`.
BLOCK_COUNT = "block_count"
CONTEXT_LENGTH = "context_length"
EMBEDDING_LENGTH = "embedding_length"
FEED_FORWARD_LENGTH = "feed_forward_length"
MAX_INPUT_LENGTH = "max_input_length"
POOLING_TYPE = "pooling_type"
VOCAB_SIZE = "vocab_size"
EMBEDDING_LENGTH_OUT = "embedding_length_out"

CLASSIFIER_ACTIVATION = "classifier.activation"
CLASSIFIER_IS_LM_HEAD = "classifier.is_lm_head"  # its rows are tokens' rows of the LM head, with that head's scaling
CLASSIFIER_OUTPUT_LABELS = "classifier.output_labels"
CLASSIFIER_POOLING_TYPE = "classifier.pooling_type"

EXPERT_COUNT = "expert_count"
EXPERT_USED_COUNT = "expert_used_count"
EXPERT_FEED_FORWARD_LENGTH = "expert_feed_forward_length"
EXPERT_SHARED_COUNT = "expert_shared_count"
EXPERT_SHARED_FEED_FORWARD_LENGTH = "expert_shared_feed_forward_length"
EXPERT_GATING_FUNCTION = "expert_gating_func"
EXPERT_GROUP_COUNT = "expert_group_count"
EXPERT_GROUP_USED_COUNT = "expert_group_used_count"
EXPERT_WEIGHTS_NORM = "expert_weights_norm"
EXPERT_WEIGHTS_SCALE = "expert_weights_scale"
MOE_LATENT_SIZE = "moe_latent_size"
LEADING_DENSE_BLOCK_COUNT = "leading_dense_block_count"

ATTENTION_CAUSAL = "attention.causal"
ATTENTION_SCALE = "attention.scale"
ATTENTION_TEMPERATURE_SCALE = "attention.temperature_scale"
HEAD_COUNT = "attention.head_count"
HEAD_COUNT_KV = "attention.head_count_kv"
KEY_LENGTH = "attention.key_length"
KEY_LENGTH_SWA = "attention.key_length_swa"
VALUE_LENGTH = "attention.value_length"
RMS_EPSILON = "attention.layer_norm_rms_epsilon"
MAX_ALIBI_BIAS = "attention.max_alibi_bias"
RECURRENT_LAYERS = "attention.recurrent_layers"
ROPE_PATTERN = "attention.rope_pattern"
SHARED_KV_LAYERS = "attention.shared_kv_layers"
SLIDING_WINDOW = "attention.sliding_window"
SLIDING_WINDOW_PATTERN = "attention.sliding_window_pattern"

ROPE_DIMENSION_COUNT = "rope.dimension_count"
ROPE_DIMENSION_COUNT_SWA = "rope.dimension_count_swa"
ROPE_DIMENSION_SECTIONS = "rope.dimension_sections"
ROPE_FREQ_BASE = "rope.freq_base"
ROPE_FREQ_BASE_SWA = "rope.freq_base_swa"
ROPE_SCALING_TYPE = "rope.scaling.type"
ROPE_SCALING_FACTOR = "rope.scaling.factor"
ROPE_SCALING_ATTN_FACTOR = "rope.scaling.attn_factor"
ROPE_SCALING_BETA = "rope.scaling_beta"
YARN_ATTN_FACTOR = "rope.scaling.yarn_attn_factor"
YARN_BETA_FAST = "rope.scaling.yarn_beta_fast"
YARN_BETA_SLOW = "rope.scaling.yarn_beta_slow"
YARN_LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"
YARN_TRUNCATE = "rope.scaling.yarn_truncate"

KV_LORA_RANK = "attention.kv_lora_rank"
Q_LORA_RANK = "attention.q_lora_rank"
KEY_LENGTH_MLA = "attention.key_length_mla"
VALUE_LENGTH_MLA = "attention.value_length_mla"

COMPRESS_RATIOS = "attention.compress_ratios"
INDEXER_HEAD_COUNT = "attention.indexer.head_count"
INDEXER_KEY_LENGTH = "attention.indexer.key_length"
INDEXER_TOP_K = "attention.indexer.top_k"

HYPER_CONNECTION_COUNT = "hyper_connection.count"
HYPER_CONNECTION_RANK = "hyper_connection.low_rank"

PER_LAYER_INPUT_LENGTH = "embedding_length_per_layer_input"
PLE_CONV_KERNEL = "ple.conv_kernel"
PLE_EOS_TOKEN_ID = "ple.eos_token_id"
PLE_HEAD_OFFSETS = "ple.head_offsets"
PLE_HEAD_SIZES = "ple.head_vocab_sizes"
PLE_HEADS_PER_NGRAM = "ple.heads_per_ngram"
PLE_IMAGE_TOKEN_ID = "ple.image_token_id"
PLE_LAYERS = "ple.layers"
PLE_MULTIPLIERS = "ple.layer_multipliers"
PLE_NGRAM_SIZE = "ple.ngram_size"

SHORT_CONV_KERNEL = "shortconv.l_cache"
SSM_GATE_ACTIVATION = "ssm.gate_activation"  # present only if it differs from the family's
SSM_CONV_KERNEL = "ssm.conv_kernel"
SSM_GROUP_COUNT = "ssm.group_count"
SSM_INNER_SIZE = "ssm.inner_size"
SSM_STATE_SIZE = "ssm.state_size"
SSM_TIME_STEP_RANK = "ssm.time_step_rank"

# Tensors outside the layers.
TOKEN_EMBD_WEIGHT = "token_embd.weight"
PER_LAYER_TOKEN_EMBD_WEIGHT = "per_layer_token_embd.weight"
POSITION_EMBD_WEIGHT = "position_embd.weight"
TOKEN_TYPES_WEIGHT = "token_types.weight"
OUTPUT_NORM_WEIGHT = "output_norm.weight"
OUTPUT_WEIGHT = "output.weight"
OUTPUT_BIAS = "output.bias"
CLS_WEIGHT = "cls.weight"
CLS_OUTPUT_WEIGHT = "cls.output.weight"
CLS_OUTPUT_BIAS = "cls.output.bias"

# The digit limit keeps a hostile name from reaching `int`'s own limit.
_LAYER_PATTERN = re.compile(r"blk\.(\d{1,9})\.")


def format_layer_name(layer_index: int) -> str:
    """Return `blk.N`, which a dot and the tensor's own name follow."""
    return f"blk.{layer_index}"


def split_layer_name(tensor_name: str) -> tuple[int | None, str]:
    """Split `blk.3.attn_q.weight` into (3, "attn_q.weight"). Return (None, `tensor_name`) outside the layers."""
    match = _LAYER_PATTERN.match(tensor_name)
    if match is None:
        return None, tensor_name
    return int(match[1]), tensor_name[match.end() :]


def parse_layer_index(tensor_name: str, default: int = -1) -> int:
    """Return N of a `blk.N.` tensor name, or `default` for a tensor outside the layers."""
    layer_index, _ = split_layer_name(tensor_name)
    return default if layer_index is None else layer_index
