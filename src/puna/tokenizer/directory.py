"""Reads the tokenizer of a Hugging Face model directory: a vocabulary file, with transformers' config applied."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from puna.errors import ModelFileError
from puna.formats.json_file import read_json, read_small_file
from puna.tokenizer import pre_tokenizers, presets
from puna.tokenizer.pipeline import require_supported_rules
from puna.tokenizer.sentencepiece import read_sentencepiece
from puna.tokenizer.tiktoken import read_tekken, read_tiktoken
from puna.tokenizer.tokenizer_json import read_tokenizer_json
from puna.tokenizer.vocabulary import (
    AddedTokenFlags,
    Json,
    PostProcessor,
    TokenizerRules,
    TokenType,
    Vocabulary,
    build_normalizer_sequence,
    flatten_steps,
    order_tokens_by_id,
)

# In order of precedence.
VOCABULARY_FILES = (
    "tokenizer.json",
    "tekken*.json",
    "tokenizer.model",
    "tokenizer.model.v*",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tiktoken.model",
    "*.tiktoken",
    "vocab.json",
    "vocab.txt",
)
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_BERT_SPECIAL_TOKENS = {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"}
_GPT2_SPECIAL_TOKENS = dict.fromkeys(("bos", "eos", "unk"), "<|endoftext|>")
_ROBERTA_SPECIAL_TOKENS = {"bos": "<s>", "eos": "</s>", "sep": "</s>", "unk": "<unk>", "pad": "<pad>", "mask": "<mask>"}
_BERT_NORMALIZER_FIELDS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_TIKTOKEN_LINE = re.compile(rb"(\xef\xbb\xbf)?[A-Za-z0-9+/=]+ \d+\r?\n")
# Fine-tunes often add chat control tokens without the `special` flag.
_CONTROL_TOKEN_PATTERN = re.compile(r"<[|｜].+[|｜]>")


def find_vocabulary_file(directory: Path) -> Path | None:
    return next((path for pattern in VOCABULARY_FILES for path in sorted(directory.glob(pattern))), None)


def read_vocabulary(directory: Path) -> Vocabulary:
    path = find_vocabulary_file(directory)
    if path is None:
        raise ModelFileError(
            f"{directory}: the directory has no tokenizer. Copy tokenizer.json and tokenizer_config.json into it from "
            "the base model, or save the tokenizer with the weights."
        )
    config = _read_optional_json(directory / "tokenizer_config.json")
    if "added_tokens_decoder" not in config:
        config |= _read_optional_json(directory / "special_tokens_map.json")
    try:
        content = read_json(path) if path.suffix == ".json" else {}
        model_config = _read_optional_json(directory / "config.json")
        vocabulary = _read_vocabulary_file(path, content, config, model_config)
        added_tokens = _read_added_tokens(directory, content, config)
        vocabulary = _apply_added_tokens(vocabulary, added_tokens, config, model_config)
        sentence_config = _read_optional_json(directory / "sentence_bert_config.json")
        rules = _apply_tokenizer_class(vocabulary.rules, config, model_config, sentence_config)
        if path.name != "tokenizer.json":
            rules = msgspec.structs.replace(rules, post_processor=_build_post_processor(vocabulary, config))
        rules = msgspec.convert(msgspec.to_builtins(rules), TokenizerRules)  # checks the types of the fields
        vocabulary = replace(vocabulary, rules=rules).validate()
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise ModelFileError(
            f"{path}: this file or tokenizer_config.json is malformed ({type(error).__name__}: {error}). "
            "Download both again, or save the tokenizer again."
        ) from error
    require_supported_rules(vocabulary)
    return vocabulary


def _read_optional_json(path: Path) -> Json:
    return read_json(path) if path.exists() else {}


def _read_lines(path: Path) -> list[str]:
    # Not splitlines(): some tokens are Unicode line separators.
    return re.split(r"\r?\n", read_small_file(path).decode("utf-8-sig").rstrip("\r\n"))


def _read_vocabulary_file(path: Path, content: Json, config: Json, model_config: Json) -> Vocabulary:
    source = str(path)
    if path.name == "tokenizer.json":
        return read_tokenizer_json(content, source)
    if path.name == "vocab.json":
        tokens, types = order_tokens_by_id(content, source)
        merges = [line for line in _read_lines(path.with_name("merges.txt")) if not line.startswith("#version")]
        is_qwen = "qwen" in f"{config.get('tokenizer_class')} {model_config.get('model_type')}".lower()
        rules = presets.build_byte_level_bpe_rules(pre_tokenizers.BY_NAME["qwen2" if is_qwen else "gpt-2"])
        return Vocabulary(source=source, tokens=tokens, types=types, merges=merges, rules=rules)
    if path.name == "vocab.txt":
        tokens = _read_lines(path)
        rules = presets.build_wordpiece_rules(_get_token_content(config.get("unk_token")), lowercase=True)
        return Vocabulary(source=source, tokens=tokens, types=[TokenType.NORMAL] * len(tokens), rules=rules)
    if path.suffix == ".json":
        return read_tekken(content, source)
    data = read_small_file(path)
    if _TIKTOKEN_LINE.match(data):
        return read_tiktoken(data.decode("utf-8-sig"), source)
    vocabulary = read_sentencepiece(data, source)
    return _to_fairseq_order(vocabulary) if path.name == "sentencepiece.bpe.model" else vocabulary


def _to_fairseq_order(vocabulary: Vocabulary) -> Vocabulary:
    """Renumber for XLM-RoBERTa, which replaces SentencePiece's three special tokens with four and appends <mask>."""
    control = TokenType.CONTROL
    model = vocabulary.rules.model | {"unk_id": 3}
    return replace(
        vocabulary,
        tokens=["<s>", "<pad>", "</s>", "<unk>", *vocabulary.tokens[3:], "<mask>"],
        types=[control, control, control, TokenType.UNKNOWN, *vocabulary.types[3:], control],
        scores=[0.0] * 4 + [*vocabulary.scores[3:], 0.0],
        roles={"bos": 0, "pad": 1, "eos": 2, "sep": 2, "unk": 3},
        rules=msgspec.structs.replace(vocabulary.rules, model=model, post_processor=PostProcessor((0,), (2,), (2, 2))),
    )


def _get_token_content(token: Any) -> str | None:
    return token.get("content") if isinstance(token, dict) else token


def _read_added_tokens(directory: Path, content: Json, config: Json) -> dict[int, Json]:
    added = {token: {"content": name} for name, token in _read_optional_json(directory / "added_tokens.json").items()}
    added |= {item["id"]: item for item in content.get("added_tokens") or ()}
    return added | {int(token): item for token, item in (config.get("added_tokens_decoder") or {}).items()}


def _apply_added_tokens(vocabulary: Vocabulary, added: dict[int, Json], config: Json, model_config: Json) -> Vocabulary:
    """Return `vocabulary` with the `added` tokens, and with the special token roles that the configs assign."""
    base_size = len(vocabulary.tokens)
    new_tokens, new_types = order_tokens_by_id(
        {item["content"]: token for token, item in added.items()}, vocabulary.source, base_size
    )
    tokens = [*vocabulary.tokens, *new_tokens]
    types = [*vocabulary.types, *new_types]
    added_token_flags = {}
    for token, item in added.items():
        tokens[token] = item["content"]
        is_control = item.get("special") or _CONTROL_TOKEN_PATTERN.fullmatch(tokens[token])
        types[token] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED
        flags = AddedTokenFlags(**{flag: bool(item.get(flag)) for flag in AddedTokenFlags.__struct_fields__})
        if flags != AddedTokenFlags():
            added_token_flags[token] = flags

    ids = dict(zip(tokens, range(len(tokens)), strict=True))
    is_bert = vocabulary.rules.token_format == "wordpiece"
    defaults = _BERT_SPECIAL_TOKENS if is_bert else {}
    if vocabulary.source.endswith("vocab.json"):
        defaults = _ROBERTA_SPECIAL_TOKENS if ids.get("<s>") == 0 and "<mask>" in ids else _GPT2_SPECIAL_TOKENS
    role_tokens = {role: _get_token_content(config.get(f"{role}_token", defaults.get(role))) for role in _ROLES}
    configured_ids = {
        role: model_config.get(f"{role}_token_id") for role in ("bos", "eos") if f"{role}_token" not in config
    }
    roles = {
        role: token for role, token in configured_ids.items() if isinstance(token, int) and 0 <= token < len(tokens)
    }
    roles = {role: token for role, token in roles.items() if not is_bert and types[token] == TokenType.CONTROL}
    roles |= vocabulary.roles | {role: ids[name] for role, name in role_tokens.items() if name in ids}
    if is_bert and "cls" in roles and "sep" in roles:
        roles |= {"bos": roles["cls"], "eos": roles["sep"]}

    extra = config.get("additional_special_tokens") or config.get("extra_special_tokens") or ()
    for name in [*role_tokens.values(), *map(_get_token_content, extra.values() if isinstance(extra, dict) else extra)]:
        if name in ids:
            types[ids[name]] = TokenType.CONTROL
    scores = [*vocabulary.scores, *[min(vocabulary.scores)] * len(new_tokens)] if vocabulary.scores else ()
    rules = msgspec.structs.replace(vocabulary.rules, added_token_flags=added_token_flags)
    return replace(vocabulary, tokens=tokens, types=types, scores=scores, roles=roles, rules=rules)


def _apply_tokenizer_class(
    rules: TokenizerRules, config: Json, model_config: Json, sentence_config: Json
) -> TokenizerRules:
    """Apply the `config` values with which a transformers tokenizer class overrides the vocabulary file's `rules`."""
    class_name = str(config.get("tokenizer_class")).removesuffix("Fast")
    normalizer_steps = flatten_steps(rules.normalizer)
    pre_tokenizer = rules.pre_tokenizer
    if class_name == "LlamaTokenizer" and rules.token_format == "marked" and model_config.get("model_type") != "phi3":
        scheme = "never" if config.get("add_prefix_space") is False else "always" if config.get("legacy") else "first"
        normalizer_steps = [
            step for step in normalizer_steps if step not in (presets.PREPEND_SPACE, presets.REPLACE_SPACES)
        ]
        pre_tokenizer = presets.build_metaspace(scheme, split=False)
    if class_name not in ("PreTrainedTokenizer", "TokenizersBackend"):
        overrides = {field: config[key] for key, field in _BERT_NORMALIZER_FIELDS.items() if key in config}
        normalizer_steps = [step | overrides if step["type"] == "BertNormalizer" else step for step in normalizer_steps]
    if sentence_config.get("do_lower_case"):
        normalizer_steps.insert(0, {"type": "Lowercase"})
    normalizer = (
        rules.normalizer
        if normalizer_steps == flatten_steps(rules.normalizer)
        else build_normalizer_sequence(*normalizer_steps)
    )
    return msgspec.structs.replace(rules, normalizer=normalizer, pre_tokenizer=pre_tokenizer)


def _build_post_processor(vocabulary: Vocabulary, config: Json) -> PostProcessor:
    roles = vocabulary.roles
    post_processor = vocabulary.rules.post_processor
    is_bert = vocabulary.rules.token_format == "wordpiece"
    if vocabulary.rules.token_format == "bytes" and roles.keys() >= {"bos", "sep", "mask"}:  # RoBERTa
        return PostProcessor((roles["bos"],), (roles["sep"],), (roles["sep"],) * 2)
    before = (roles["bos"],) if config.get("add_bos_token", is_bert or post_processor.before) and "bos" in roles else ()
    after = (roles["eos"],) if config.get("add_eos_token", is_bert or post_processor.after) and "eos" in roles else ()
    return PostProcessor(before, after, post_processor.between or (after if is_bert else after + before))
