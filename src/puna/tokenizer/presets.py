"""Default TokenizerRules for each tokenizer type, for formats that store only a few flags."""

from base64 import b64encode

from puna.tokenizer.pre_tokenizers import PreTokenizer
from puna.tokenizer.vocabulary import (
    SPACE_MARK,
    Json,
    TokenizerRules,
    build_normalizer_sequence,
    build_pre_tokenizer_sequence,
)

REPLACE_SPACES: Json = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}
PREPEND_SPACE: Json = {"type": "Prepend", "prepend": SPACE_MARK}


def build_metaspace(prepend_scheme: str, *, split: bool) -> Json:
    return {"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": prepend_scheme, "split": split}


def build_byte_level_bpe_rules(pre_tokenizer: PreTokenizer) -> TokenizerRules:
    model: Json = {"type": "BPE", "ignore_merges": pre_tokenizer.ignore_merges}
    return TokenizerRules(
        token_format="bytes", model=model, normalizer=pre_tokenizer.normalizer, pre_tokenizer=pre_tokenizer.config
    )


def build_sentencepiece_bpe_rules(
    unk_token: str | None, *, add_space_prefix: bool, remove_extra_whitespaces: bool = False, charsmap: bytes = b""
) -> TokenizerRules:
    model = {"type": "BPE", "unk_token": unk_token, "fuse_unk": True, "byte_fallback": True}
    normalizer = _build_sentencepiece_normalizer(add_space_prefix, remove_extra_whitespaces, charsmap)
    return TokenizerRules(token_format="marked", model=model, normalizer=normalizer)


def build_unigram_rules(
    unk_id: int | None, *, add_space_prefix: bool, remove_extra_whitespaces: bool, charsmap: bytes, byte_fallback: bool
) -> TokenizerRules:
    model = {"type": "Unigram", "unk_id": unk_id, "byte_fallback": byte_fallback}
    normalizer = _build_sentencepiece_normalizer(add_space_prefix, remove_extra_whitespaces, charsmap)
    return TokenizerRules(token_format="marked", model=model, normalizer=normalizer)


def build_wordpiece_rules(
    unk_token: str | None, *, lowercase: bool, strip_accents: bool | None = None
) -> TokenizerRules:
    return TokenizerRules(
        token_format="wordpiece",
        model={
            "type": "WordPiece",
            "unk_token": unk_token or "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
        normalizer={
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": strip_accents,
            "lowercase": lowercase,
        },
        pre_tokenizer=build_pre_tokenizer_sequence({"type": "BertPreTokenizer"}),
    )


def _build_sentencepiece_normalizer(
    add_space_prefix: bool, remove_extra_whitespaces: bool, charsmap: bytes
) -> Json | None:
    steps: list[Json] = []
    if charsmap:
        steps.append({"type": "Precompiled", "precompiled_charsmap": b64encode(charsmap).decode()})
    if remove_extra_whitespaces:
        steps.append({"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "})
        steps.append({"type": "Replace", "pattern": {"Regex": r"\A | \z"}, "content": ""})
    if add_space_prefix:
        steps.append(PREPEND_SPACE)
    return build_normalizer_sequence(*steps, REPLACE_SPACES)
