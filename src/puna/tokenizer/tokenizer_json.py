"""Reads tokenizer.json, the file format of the `tokenizers` library."""

from typing import Literal

from puna.errors import UnsupportedError
from puna.tokenizer.byte_mapping import BYTE_FALLBACK_TOKENS
from puna.tokenizer.vocabulary import (
    Json,
    PostProcessor,
    TokenizerRules,
    TokenType,
    Vocabulary,
    flatten_steps,
    order_tokens_by_id,
)


def read_tokenizer_json(content: Json, source: str) -> Vocabulary:
    """Parse `content` without its added tokens, which the caller merges with those of the other config files."""
    model = dict(content["model"])
    vocab = model.pop("vocab")
    merges = model.pop("merges", None)
    inferred_type = "Unigram" if isinstance(vocab, list) else "WordPiece" if merges is None else "BPE"
    model_type = model.setdefault("type", inferred_type)  # early files omit it
    if model_type == "Unigram":
        tokens = [token for token, _ in vocab]
        scores = [float(score) for _, score in vocab]
        types = [TokenType.NORMAL] * len(tokens)
    else:
        tokens, types = order_tokens_by_id(vocab, source)
        scores = []
    if merges and not isinstance(merges[0], str):
        pairs = merges
        merges = list(map(" ".join, pairs))
        if "".join(merges).count(" ") != len(merges):
            model["merges"] = pairs  # the "left right" format cannot represent a token that contains a space
    if model_type == "BPE":
        model["dropout"] = None
    rules = TokenizerRules(
        token_format=_detect_token_format(content, model, source),
        model=model,
        normalizer=content.get("normalizer"),
        pre_tokenizer=content.get("pre_tokenizer"),
        post_processor=_parse_post_processor(content.get("post_processor")),
    )
    if rules.token_format == "marked":
        types = [
            TokenType.BYTE if token in BYTE_FALLBACK_TOKENS else token_type
            for token, token_type in zip(tokens, types, strict=True)
        ]
    unk_id = model.get("unk_id") if model_type == "Unigram" else vocab.get(model.get("unk_token"))
    roles = {} if unk_id is None else {"unk": unk_id}
    return Vocabulary(
        source=source, tokens=tokens, types=types, scores=scores, merges=merges or (), roles=roles, rules=rules
    )


def _detect_token_format(content: Json, model: Json, source: str) -> Literal["bytes", "marked", "wordpiece"]:
    prefix = model.get("continuing_subword_prefix")
    suffix = model.get("end_of_word_suffix")
    if model["type"] == "WordPiece" and prefix == "##":
        return "wordpiece"
    if model["type"] not in ("BPE", "Unigram") or prefix or suffix:
        affix = f" with the subword affix {prefix or suffix!r}" if prefix or suffix else ""
        raise UnsupportedError(
            f"{source}: a {model['type']} tokenizer{affix} is unsupported, since its tokens have no exact bytes. "
            "puna supports byte-level BPE, SentencePiece BPE and Unigram, and WordPiece."
        )
    stages = flatten_steps(content.get("normalizer")) + flatten_steps(content.get("pre_tokenizer"))
    return "bytes" if any(step["type"] == "ByteLevel" for step in stages) else "marked"


def _parse_post_processor(post_processor: Json | None) -> PostProcessor:
    for step in flatten_steps(post_processor):
        if step["type"] in ("BertProcessing", "RobertaProcessing"):
            cls_ids = (step["cls"][1],)
            sep_ids = (step["sep"][1],)
            return PostProcessor(cls_ids, sep_ids, sep_ids * (2 if step["type"] == "RobertaProcessing" else 1))
        if step["type"] == "TemplateProcessing":
            single, pair = (_split_template(step[key], step["special_tokens"]) for key in ("single", "pair"))
            return PostProcessor(single[0], single[-1], pair[1] if len(pair) == 3 else ())
    return PostProcessor()


def _split_template(template: list[Json], special_tokens: Json) -> list[tuple[int, ...]]:
    """Return the special token ids of `template` before, between and after its Sequence items."""
    runs: list[tuple[int, ...]] = [()]
    for item in template:
        if "Sequence" in item:
            runs.append(())
        else:
            runs[-1] += tuple(special_tokens[item["SpecialToken"]["id"]]["ids"])
    return runs
