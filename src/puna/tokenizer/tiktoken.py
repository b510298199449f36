"""Reads vocabularies of ranked byte strings: tiktoken files and Mistral's tekken.json."""

from base64 import b64decode
from collections.abc import Sequence

import msgspec

from puna.errors import ModelFileError, UnsupportedError
from puna.tokenizer import pre_tokenizers, presets
from puna.tokenizer.byte_mapping import bytes_to_token
from puna.tokenizer.vocabulary import Json, PostProcessor, TokenizerRules, TokenType, Vocabulary

# A tiktoken file has no pre-tokenizer and no control tokens, so its size identifies the model family.
_PRE_TOKENIZER_BY_VOCAB_SIZE = {
    50256: "gpt-2",
    100256: "glm4",
    128000: "llama-bpe",
    151643: "qwen2",
    199998: "gpt-4o",
    200000: "llama4",
}
_LLAMA3_CONTROL_TOKENS = (
    "begin_of_text end_of_text reserved_special_token_0 reserved_special_token_1 finetune_right_pad_id step_id "
    "start_header_id end_header_id eom_id eot_id python_tag image"
)
_LEGACY_TEKKEN_CONTROL_TOKENS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] "
    "[IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)
_MAX_CONTROL_TOKENS = 100_000


def read_tiktoken(text: str, source: str) -> Vocabulary:
    try:
        rows = map(str.split, text.strip().splitlines())
        ranked_tokens = sorted((int(rank), b64decode(encoded_token)) for encoded_token, rank in rows)
    except ValueError as error:
        raise ModelFileError(
            f"{source}: this tiktoken file has an invalid line ({error}). Download it again."
        ) from None
    if len(ranked_tokens) not in _PRE_TOKENIZER_BY_VOCAB_SIZE or ranked_tokens[-1][0] != len(ranked_tokens) - 1:
        raise UnsupportedError(
            f"{source}: a tiktoken file does not specify its pre-tokenizer, and no known vocabulary has "
            f"{len(ranked_tokens)} tokens. If the file is complete, save the tokenizer as tokenizer.json."
        )
    pre_tokenizer = pre_tokenizers.BY_NAME[_PRE_TOKENIZER_BY_VOCAB_SIZE[len(ranked_tokens)]]
    rules = presets.build_byte_level_bpe_rules(pre_tokenizer._replace(ignore_merges=True))
    control_tokens = []
    roles = {}
    if pre_tokenizer.name == "llama-bpe":
        names = _LLAMA3_CONTROL_TOKENS.split()
        names += [f"reserved_special_token_{number}" for number in range(2, 258 - len(names))]
        control_tokens = [f"<|{name}|>" for name in names]
        roles = {"bos": 128000, "eos": 128001, "eot": 128009}
        rules = msgspec.structs.replace(rules, post_processor=PostProcessor(before=(128000,)))
    return _build_ranked_vocabulary(source, [], [token for _, token in ranked_tokens], control_tokens, roles, rules)


def read_tekken(content: Json, source: str) -> Vocabulary:
    config = content["config"]
    control_count = min(config["default_num_special_tokens"], _MAX_CONTROL_TOKENS)
    names_by_rank = {item["rank"]: item["token_str"] for item in content.get("special_tokens") or ()}
    names_by_rank = names_by_rank or dict(enumerate(_LEGACY_TEKKEN_CONTROL_TOKENS.split()))
    control_tokens = [names_by_rank.get(token, f"<SPECIAL_{token}>") for token in range(control_count)]
    ranked_tokens = [
        b64decode(item["token_bytes"]) for item in content["vocab"][: config["default_vocab_size"] - control_count]
    ]
    role_tokens = {"unk": "<unk>", "bos": "<s>", "eos": "</s>", "pad": "<pad>"}
    roles = {role: control_tokens.index(name) for role, name in role_tokens.items() if name in control_tokens}
    rules = presets.build_byte_level_bpe_rules(pre_tokenizers.BY_NAME["tekken"]._replace(patterns=(config["pattern"],)))
    rules = msgspec.structs.replace(rules, post_processor=PostProcessor(before=(roles["bos"],)))
    return _build_ranked_vocabulary(source, control_tokens, ranked_tokens, [], roles, rules)


def _build_ranked_vocabulary(
    source: str,
    leading_controls: list[str],
    ranked_tokens: Sequence[bytes],
    trailing_controls: list[str],
    roles: dict[str, int],
    rules: TokenizerRules,
) -> Vocabulary:
    tokens = [*leading_controls, *map(bytes_to_token, ranked_tokens), *trailing_controls]
    types = (
        [TokenType.CONTROL] * len(leading_controls)
        + [TokenType.NORMAL] * len(ranked_tokens)
        + [TokenType.CONTROL] * len(trailing_controls)
    )
    return Vocabulary(
        source=source, tokens=tokens, types=types, scores=range(0, -len(tokens), -1), roles=roles, rules=rules
    )
