"""A tokenizer as plain data. Every source format is parsed into a Vocabulary, and GGUF metadata is written from it.

Vocabulary and its parts are serialized by field name, in `tokenizer.puna.rules` and in `/api/language`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal

import msgspec
from msgspec import Struct

from puna.errors import ModelFileError

Json = dict[str, Any]
SPACE_MARK = "▁"
MAX_UNUSED_IDS = 1_000_000


class TokenType(IntEnum):
    """The values of `tokenizer.ggml.token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class AddedTokenFlags(Struct, frozen=True, omit_defaults=True):
    """How an added token is matched in text: the flags of `tokenizers.AddedToken`."""

    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False


class PostProcessor(Struct, frozen=True, omit_defaults=True):
    """The special token ids that a model expects before and after an input, and between the texts of a pair."""

    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    between: tuple[int, ...] = ()


class TokenizerRules(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A tokenizer's configuration. `model`, `normalizer` and `pre_tokenizer` have the format of tokenizer.json."""

    # "bytes": byte-level BPE. "marked": SentencePiece, with "▁" for a space. "wordpiece": "##" continues a word.
    token_format: Literal["bytes", "marked", "wordpiece"] = msgspec.field(name="spelling")
    model: Json
    normalizer: Json | None = None
    pre_tokenizer: Json | None = None
    added_token_flags: dict[int, AddedTokenFlags] = msgspec.field(default_factory=dict, name="matching")
    post_processor: PostProcessor = msgspec.field(default=PostProcessor(), name="frame")


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    source: str  # the file, for error messages
    tokens: Sequence[str]
    types: Sequence[int]
    rules: TokenizerRules
    scores: Sequence[float] = ()
    merges: Sequence[str] = ()  # "left right"; if a BPE model has none, they are derived from `scores`
    roles: dict[str, int] = field(default_factory=dict)  # special token ids by role: "bos", "eos", "unk", "sep", ...

    def validate(self) -> Vocabulary:
        """Return self, or raise ModelFileError for a defect that would cause an obscure error later."""
        cause = None
        try:
            "".join(self.tokens).encode()
            adds_leading_space(self.rules)
        except UnicodeEncodeError:
            cause = "a token is not valid UTF-8"
        except LookupError, TypeError, ValueError:
            cause = "a normalizer or pre-tokenizer step is malformed"
        post_processor = self.rules.post_processor
        for token_id in post_processor.before + post_processor.after + post_processor.between:
            if not 0 <= token_id < len(self.tokens):
                cause = f"post-processor special token id {token_id} is out of range for vocab_size={len(self.tokens)}"
        model_type = self.rules.model.get("type")
        if model_type not in ("BPE", "Unigram", "WordPiece"):
            cause = f"the tokenizer model type {model_type!r:.100} is unknown"
        if cause:
            raise ModelFileError(f"{self.source}: {cause}. Download the file again.")
        return self


def order_tokens_by_id(ids: Mapping[str, int], source: str, first_id: int = 0) -> tuple[list[str], list[TokenType]]:
    """Return the tokens and their types for the ids from `first_id`. An id that `ids` lacks gets a padding token."""
    end = max(ids.values(), default=-1) + 1
    if end - first_id - len(ids) > MAX_UNUSED_IDS or min(ids.values(), default=0) < 0:
        raise ModelFileError(
            f"{source}: its token ids are out of range for {first_id + len(ids)} tokens. Download the file again."
        )
    tokens_by_id = dict(zip(ids.values(), ids, strict=True))
    id_range = range(first_id, end)
    tokens = [tokens_by_id.get(token_id) or make_padding_token(token_id) for token_id in id_range]
    normal = TokenType.NORMAL
    unused = TokenType.UNUSED
    types = [normal if token_id in tokens_by_id else unused for token_id in id_range]
    return tokens, types


def flatten_steps(stage: Json | None) -> list[Json]:
    """Return the steps of a normalizer, pre-tokenizer, post-processor or decoder, with each Sequence flattened."""
    if stage is None:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    (inner,) = (value for value in stage.values() if isinstance(value, list))
    return [step for item in inner for step in flatten_steps(item)]


def build_normalizer_sequence(*items: Json) -> Json | None:
    return {"type": "Sequence", "normalizers": list(items)} if items else None


def build_pre_tokenizer_sequence(*items: Json) -> Json | None:
    return {"type": "Sequence", "pretokenizers": list(items)} if items else None


def adds_leading_space(rules: TokenizerRules) -> bool:
    return rules.token_format == "wordpiece" or any(
        step["type"] == "Prepend"
        or (step["type"] == "Metaspace" and step.get("prepend_scheme", "always") != "never")
        or (step["type"] == "ByteLevel" and step.get("add_prefix_space", False))
        for step in flatten_steps(rules.normalizer) + flatten_steps(rules.pre_tokenizer)
    )


def make_padding_token(token_id: int) -> str:
    """Return the token text for an unused id. llama.cpp requires every token to be unique."""
    return f"[PAD{token_id}]"
