"""Conversion between a Vocabulary and GGUF metadata.

The standard `tokenizer.ggml.*` keys hold all that they can express, for llama.cpp and Ollama. RULES_KEY holds the
rules that differ from those that the standard keys imply, and NAMES_KEY the tokens that GGUF's encoding changes.
"""

from base64 import b64decode
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from puna.errors import ModelFileError, UnsupportedError
from puna.formats.gguf import keys
from puna.tokenizer import pre_tokenizers, presets
from puna.tokenizer.vocabulary import (
    SPACE_MARK,
    AddedTokenFlags,
    PostProcessor,
    TokenizerRules,
    TokenType,
    Vocabulary,
    adds_leading_space,
    build_pre_tokenizer_sequence,
    flatten_steps,
)

RULES_KEY = "tokenizer.puna.rules"
NAMES_KEY = "tokenizer.puna.names"
# llama.cpp rejects this name. With "default", it would tokenize incorrectly for a pre-tokenizer that it lacks.
CUSTOM_PRE_TOKENIZER = "custom"

_ROLES = ("bos", "eos", "eot", "eom", "mask", "cls", "fim_pre", "fim_suf", "fim_mid", "fim_pad", "fim_rep", "fim_sep")
_ROLE_KEYS = {role: role for role in _ROLES} | {"unk": "unknown", "sep": "seperator", "pad": "padding"}
_DEFAULT_ROLES = {
    "llama": {"unk": 0, "bos": 1, "eos": 2},
    "t5": {"pad": 0, "eos": 1, "unk": 2},
    "bert": {"pad": 0, "unk": 100, "bos": 101, "sep": 102},
}
# For files that predate `tokenizer.ggml.pre`, and for Ollama's files, which often have "default".
_PRE_TOKENIZER_BY_ARCHITECTURE = {
    **dict.fromkeys(("qwen2", "qwen2moe", "qwen3", "qwen3moe", "qwen3next"), "qwen2"),
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen4exp"), "qwen35"),
    **dict.fromkeys(("gpt2", "phi2", "jais"), "gpt-2"),
    **dict.fromkeys(("gptoss", "gpt-oss"), "gpt-4o"),
    **dict.fromkeys(("starcoder", "starcoder2"), "starcoder"),
    **dict.fromkeys(("lfm2", "lfm2moe"), "lfm2"),
    **{name: name for name in ("bloom", "flint", "laguna", "command-r", "falcon", "glm4", "exaone", "exaone4")},
    "mistral3": "tekken",
    "olmo2": "dbrx",
    "stablelm": "stablelm2",
}
# The files of these pre-tokenizers have the model "gpt2", but SentencePiece's tokens instead of byte-level ones.
_MARKED_PRE_TOKENIZERS = {
    **dict.fromkeys(("gemma4", "granite-embed-multi-311m", "sarvam-moe", "domyn-small")),
    "mmbert": presets.build_metaspace("always", split=True),
}
_DEEPSEEK_BOS = "<\uff5cbegin▁of▁sentence\uff5c>"
# A special token at its published id identifies the vocabulary that each of these pre-tokenizers belongs to.
_IDENTIFYING_TOKENS = {
    "llama-bpe": (128000, "<|begin_of_text|>"),
    "qwen2": (151643, "<|endoftext|>"),
    "qwen35": (248044, "<|endoftext|>"),
    "gpt-2": (50256, "<|endoftext|>"),
    "gpt-4o": (199999, "<|endoftext|>"),
    "command-r": (255000, "<|START_OF_TURN_TOKEN|>"),
    "tekken": (999, "<SPECIAL_999>"),
    "starcoder": (1, "<fim_prefix>"),
    "olmo": (1, "<|padding|>"),  # GPT-NeoX's vocabulary, which the 3B StableLM models also have
    "deepseek-coder": (32013, _DEEPSEEK_BOS),
    "deepseek-llm": (100000, _DEEPSEEK_BOS),
    "deepseek-v3": (0, _DEEPSEEK_BOS),
}


class _MetadataReader:
    """Type-checked access to the `tokenizer.ggml.*` values. Keys are given without that prefix."""

    def __init__(self, metadata: Mapping[str, Any], source: str) -> None:
        self.metadata = metadata
        self.source = source

    def get_value[T](self, key: str, default: T) -> T:
        full_key = keys.TOKENIZER_GGML_PREFIX + key
        value = self.metadata.get(full_key, default)
        if not isinstance(value, type(default)):
            raise self.build_error(f"{full_key} has the wrong type")
        return value

    def get_array(self, key: str, item_type: type | tuple[type, ...], count: int = 0) -> Sequence[Any]:
        full_key = keys.TOKENIZER_GGML_PREFIX + key
        values = self.metadata.get(full_key, [])
        if not isinstance(values, list | tuple | bytes) or (values and not isinstance(values[0], item_type)):
            raise self.build_error(f"{full_key} has the wrong type")
        if 0 < len(values) < count:
            raise self.build_error(f"{full_key} has {len(values)} items for {count} tokens")
        return values[:count] if count else values

    def decode_json_value[T](self, key: str, target_type: type[T]) -> T:
        try:
            return msgspec.json.decode(self.metadata.get(key, "{}"), type=target_type)
        except (msgspec.DecodeError, TypeError, UnicodeError, RecursionError) as error:
            raise self.build_error(f"{key} cannot be read ({error})") from None

    def build_error(self, cause: str) -> ModelFileError:
        return ModelFileError(f"{self.source}: {cause}. Download the file again, or convert it again from its source.")


def read_vocabulary(metadata: Mapping[str, Any], source: str) -> Vocabulary:
    reader = _MetadataReader(metadata, source)
    vocabulary = _read_standard_vocabulary(reader)
    names = reader.decode_json_value(NAMES_KEY, dict[int, str])
    if names:
        vocabulary = replace(vocabulary, tokens=[names.get(*item) for item in enumerate(vocabulary.tokens)])
    overrides = reader.decode_json_value(RULES_KEY, dict[str, Any])
    if reader.get_value("pre", "") == CUSTOM_PRE_TOKENIZER and "pre_tokenizer" not in overrides:
        raise reader.build_error(f"it has a custom pre-tokenizer, but {RULES_KEY}, which defines it, is missing")
    try:
        rules = msgspec.convert(msgspec.to_builtins(vocabulary.rules) | overrides, TokenizerRules, str_keys=True)
    except msgspec.ValidationError as error:
        raise reader.build_error(f"{RULES_KEY} cannot be read ({error})") from None
    return replace(vocabulary, rules=rules).validate()


def _read_standard_vocabulary(reader: _MetadataReader) -> Vocabulary:
    tokenizer_model = reader.get_value("model", "")
    tokens = reader.get_array("tokens", str)
    if not tokens:
        raise reader.build_error("the file has no tokenizer")
    types = reader.get_array("token_type", int, len(tokens)) or [TokenType.NORMAL] * len(tokens)
    scores = reader.get_array("scores", (float, int), len(tokens))
    merges = reader.get_array("merges", str) if tokenizer_model in ("gpt2", "llama", "gemma4") else ()
    if tokenizer_model != "bert" and not scores and not merges:
        raise reader.build_error(f"its {tokenizer_model!r} tokenizer has neither scores nor merges")
    defaults = _DEFAULT_ROLES.get(tokenizer_model, {})
    roles = {role: reader.get_value(f"{key}_token_id", defaults.get(role, -1)) for role, key in _ROLE_KEYS.items()}
    roles = {role: token for role, token in roles.items() if 0 <= token < len(tokens)}
    if tokenizer_model == "bert":
        tokens = list(map(_from_gguf_wordpiece, tokens, types, strict=False))
        roles |= {"bos": roles["cls"]} if "cls" in roles else {}
    rules, add_bos = _read_standard_rules(reader, tokenizer_model, tokens, types, roles)

    def get_first_id(*role_names: str) -> tuple[int, ...]:
        return tuple(roles[role] for role in role_names if role in roles)[:1]

    is_encoder = tokenizer_model in ("bert", "t5") or reader.get_value("pre", "") == "roberta-bpe"
    before = get_first_id("bos") if tokenizer_model == "bert" or reader.get_value("add_bos_token", add_bos) else ()
    if tokenizer_model == "bert":
        separator = get_first_id("sep", "eos")
        post_processor = PostProcessor(before, separator, separator)
    else:
        after = get_first_id("eos") if reader.get_value("add_eos_token", is_encoder) else ()
        separator = get_first_id("sep") if reader.get_value("add_sep_token", is_encoder) else ()
        # RoBERTa separates a pair by two tokens. llama.cpp's keys say the same of ModernBERT, which has one.
        has_one_separator = reader.get_value("pre", "") in ("modern-bert", "mmbert")
        post_processor = PostProcessor(before, after, (after or separator) if has_one_separator else after + separator)
    rules = msgspec.structs.replace(
        rules, post_processor=post_processor, added_token_flags=_infer_added_token_flags(reader, tokens, types)
    )
    return Vocabulary(
        source=reader.source, tokens=tokens, types=types, scores=scores, merges=merges, roles=roles, rules=rules
    )


def _read_standard_rules(
    reader: _MetadataReader, tokenizer_model: str, tokens: Sequence[str], types: Sequence[int], roles: dict[str, int]
) -> tuple[TokenizerRules, bool]:
    """Return the rules that the standard keys imply, and the default for `add_bos_token`."""
    unk_token = tokens[roles["unk"]] if "unk" in roles else None
    architecture = str(reader.metadata.get(keys.ARCHITECTURE))
    charsmap = bytes(byte & 0xFF for byte in reader.get_array("precompiled_charsmap", int))
    remove_extra_whitespaces = reader.get_value("remove_extra_whitespaces", False)
    pre_name = reader.get_value("pre", "")
    if tokenizer_model == "gpt2" and pre_name in _MARKED_PRE_TOKENIZERS:
        rules = presets.build_sentencepiece_bpe_rules(unk_token, add_space_prefix=False)
        pre_tokenizer_config = build_pre_tokenizer_sequence(*filter(None, [_MARKED_PRE_TOKENIZERS[pre_name]]))
        return msgspec.structs.replace(rules, pre_tokenizer=pre_tokenizer_config), False
    if tokenizer_model == "gpt2":
        pre_tokenizer = _get_pre_tokenizer(reader, architecture, tokens)
        return presets.build_byte_level_bpe_rules(pre_tokenizer), pre_tokenizer.add_bos
    if tokenizer_model in ("llama", "gemma4"):
        add_space_prefix = reader.get_value(
            "add_space_prefix", tokenizer_model == "llama" and not architecture.startswith("gemma")
        )
        return presets.build_sentencepiece_bpe_rules(unk_token, add_space_prefix=add_space_prefix), True
    if tokenizer_model == "t5":
        rules = presets.build_unigram_rules(
            roles.get("unk"),
            add_space_prefix=reader.get_value("add_space_prefix", False),
            remove_extra_whitespaces=remove_extra_whitespaces,
            charsmap=charsmap,
            byte_fallback=TokenType.BYTE in types,
        )
        return rules, False
    if tokenizer_model == "bert":
        lowercase = reader.get_value("normalizer.lowercase", "A" not in tokens)
        strip_accents = reader.get_value("normalizer.strip_accents", lowercase)
        rules = presets.build_wordpiece_rules(
            unk_token, lowercase=lowercase, strip_accents=None if strip_accents == lowercase else strip_accents
        )
        return rules, True
    raise UnsupportedError(
        f"{reader.source}: unsupported {keys.TOKENIZER_MODEL} {tokenizer_model!r}. "
        "puna supports gpt2, llama, gemma4, t5 and bert."
    )


def find_pre_tokenizer_warning(stored: Mapping[str, Any], normalized: Mapping[str, Any], source: str) -> str | None:
    """Return a warning if a byte-level BPE file names no pre-tokenizer and its vocabulary does not identify one.

    `stored` is the file's metadata. `normalized` is the same after dialect translation, which may fill in a name.
    """
    if stored.get(keys.TOKENIZER_MODEL) != "gpt2" or (stored.get(keys.TOKENIZER_PRE) or "default") != "default":
        return None
    reader = _MetadataReader(normalized, source)
    if "pre_tokenizer" in reader.decode_json_value(RULES_KEY, dict[str, Any]):
        return None
    tokens = reader.get_array("tokens", str)
    name = _resolve_pre_tokenizer(reader, str(normalized.get(keys.ARCHITECTURE)), tokens)
    if _is_vocabulary_of(name, tokens):
        return None
    return (
        f"tokenizer.ggml.pre names no pre-tokenizer, so puna guesses {name!r}. A wrong guess changes token ids and "
        "degrades output. Use the original safetensors, or run `puna repair FILE OUT --set tokenizer.ggml.pre=NAME`."
    )


def _is_vocabulary_of(pre_tokenizer: str, tokens: Sequence[str]) -> bool:
    if pre_tokenizer not in _IDENTIFYING_TOKENS:
        return False
    token_id, text = _IDENTIFYING_TOKENS[pre_tokenizer]
    return token_id < len(tokens) and tokens[token_id] == text


def _resolve_pre_tokenizer(reader: _MetadataReader, architecture: str, tokens: Sequence[str]) -> str:
    name = reader.get_value("pre", "") or "default"
    if name not in ("default", CUSTOM_PRE_TOKENIZER):
        return name
    if name == CUSTOM_PRE_TOKENIZER:
        # RULES_KEY holds the differences from these two, and `write_vocabulary` does not know the architecture.
        return "llama-bpe" if _is_vocabulary_of("llama-bpe", tokens) else "default"
    identified_names = (candidate for candidate in _IDENTIFYING_TOKENS if _is_vocabulary_of(candidate, tokens))
    return next(identified_names, _PRE_TOKENIZER_BY_ARCHITECTURE.get(architecture, "default"))


def _get_pre_tokenizer(
    reader: _MetadataReader, architecture: str, tokens: Sequence[str]
) -> pre_tokenizers.PreTokenizer:
    name = _resolve_pre_tokenizer(reader, architecture, tokens)
    if name not in pre_tokenizers.BY_NAME:
        if "pre_tokenizer" in reader.decode_json_value(RULES_KEY, dict[str, Any]):
            return pre_tokenizers.BY_NAME["default"]
        raise UnsupportedError(
            f"{reader.source}: unknown pre-tokenizer {name!r} in {keys.TOKENIZER_PRE}. "
            "Run or convert the original model directory, whose tokenizer.json defines it."
        )
    return pre_tokenizers.BY_NAME[name]


def _infer_added_token_flags(
    reader: _MetadataReader, tokens: Sequence[str], types: Sequence[int]
) -> dict[int, AddedTokenFlags]:
    # Phi-3's special tokens strip the whitespace after them, which no GGUF key can express.
    if reader.metadata.get(keys.ARCHITECTURE) != "phi3" or reader.get_value("model", "") != "llama":
        return {}
    added = (
        token for token, token_type in enumerate(types) if token_type in (TokenType.CONTROL, TokenType.USER_DEFINED)
    )
    return {token: AddedTokenFlags(rstrip=True) for token in added if tokens[token] not in ("<s>", "<|endoftext|>")}


def _from_gguf_wordpiece(name: str, token_type: int) -> str:
    """Convert a GGUF WordPiece token, where "▁" starts a word, to vocab.txt's format, where "##" continues one."""
    if token_type not in (TokenType.NORMAL, TokenType.USER_DEFINED) or (name.startswith("[") and name.endswith("]")):
        return name
    return name[1:] if name.startswith(SPACE_MARK) else "##" + name


def _to_gguf_token(name: str, token_type: int, token_format: str) -> str:
    if token_format == "marked" and token_type == TokenType.USER_DEFINED:
        return name.replace(SPACE_MARK, " ")
    if token_format != "wordpiece" or token_type not in (TokenType.NORMAL, TokenType.USER_DEFINED):
        return name
    return name[2:] if name.startswith("##") and len(name) > 2 else SPACE_MARK + name


def write_vocabulary(vocabulary: Vocabulary) -> dict[str, Any]:
    rules = vocabulary.rules
    roles = vocabulary.roles
    values: dict[str, Any] = {
        **_build_model_keys(vocabulary),
        "tokens": [
            _to_gguf_token(*item, rules.token_format) for item in zip(vocabulary.tokens, vocabulary.types, strict=True)
        ],
        "token_type": list(map(int, vocabulary.types)),
        **{f"{key}_token_id": roles[role] for role, key in _ROLE_KEYS.items() if role in roles},
        "add_bos_token": roles.get("bos") in rules.post_processor.before,
        "add_eos_token": roles.get("eos") in rules.post_processor.after,
        "add_sep_token": roles.get("sep") in rules.post_processor.between,
    }
    metadata = {keys.TOKENIZER_GGML_PREFIX + key: value for key, value in values.items()}
    implied = _read_standard_vocabulary(_MetadataReader(metadata, vocabulary.source))
    overrides = {
        field.encode_name: getattr(rules, field.name)
        for field in msgspec.structs.fields(rules)
        if getattr(rules, field.name) != getattr(implied.rules, field.name)
    }
    # The implied flags and pre-tokenizer also depend on the architecture, which is unknown here, so always store them.
    if values["model"] == "llama":
        overrides["matching"] = rules.added_token_flags
    if values["model"] == "gpt2" and values["pre"] in ("default", CUSTOM_PRE_TOKENIZER):
        overrides["pre_tokenizer"] = rules.pre_tokenizer
    pairs = enumerate(zip(vocabulary.tokens, implied.tokens, strict=True))
    names = {token: name for token, (name, implied_name) in pairs if name != implied_name}
    extensions = {RULES_KEY: overrides, NAMES_KEY: names}
    return metadata | {key: msgspec.json.encode(value).decode() for key, value in extensions.items() if value}


def _build_model_keys(vocabulary: Vocabulary) -> dict[str, Any]:
    from puna.tokenizer.pipeline import derive_merges_from_scores, find_pre_tokenizer_name

    rules = vocabulary.rules
    normalizer_steps = {step["type"]: step for step in flatten_steps(rules.normalizer)}
    if rules.token_format == "wordpiece":
        bert = normalizer_steps.get("BertNormalizer", {})
        lowercase = bool(bert.get("lowercase")) or "Lowercase" in normalizer_steps
        strip_accents = bert.get("lowercase", False) if bert.get("strip_accents") is None else bert["strip_accents"]
        settings = {"normalizer.lowercase": lowercase, "normalizer.strip_accents": strip_accents}
        return {"model": "bert", "pre": "default", "token_type_count": 2, **settings}
    if rules.token_format == "bytes" and rules.model["type"] == "BPE":
        merges = vocabulary.merges or derive_merges_from_scores(vocabulary.tokens, vocabulary.types, vocabulary.scores)
        return {"model": "gpt2", "pre": find_pre_tokenizer_name(rules) or CUSTOM_PRE_TOKENIZER, "merges": list(merges)}
    values: dict[str, Any] = {"model": "llama", "pre": "default", "add_space_prefix": adds_leading_space(rules)}
    values["scores"] = list(map(float, vocabulary.scores or _derive_scores_from_merges(vocabulary)))
    if rules.model["type"] == "BPE":
        return values | ({"merges": list(vocabulary.merges)} if vocabulary.merges else {})
    charsmap = normalizer_steps.get("Precompiled", {}).get("precompiled_charsmap")
    if charsmap:
        values["precompiled_charsmap"] = b64decode(charsmap)
    remove_extra_whitespaces = any(
        step["type"] == "WhitespaceSplit" or step.get("pattern") == {"Regex": " {2,}"}
        for step in flatten_steps(rules.normalizer) + flatten_steps(rules.pre_tokenizer)
    )
    return values | {"model": "t5", "remove_extra_whitespaces": remove_extra_whitespaces, "token_type_count": 1}


def _derive_scores_from_merges(vocabulary: Vocabulary) -> list[float]:
    """Return scores with which llama.cpp reproduces the merges: the earlier a token's first merge, the higher."""
    ranks: dict[str, int] = {}
    for rank, merge in enumerate(vocabulary.merges):
        ranks.setdefault(merge.replace(" ", ""), rank)
    return [-ranks.get(name, len(vocabulary.merges)) for name in vocabulary.tokens]
