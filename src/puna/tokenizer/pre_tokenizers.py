"""The pre-tokenizer regexes of byte-level BPE models, by their `tokenizer.ggml.pre` names."""

from typing import NamedTuple

from puna.tokenizer.vocabulary import Json, build_pre_tokenizer_sequence

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_BLOOM = r" ?[^(\s|[.,!?…。，、।۔،])]+"
_DEEPSEEK_HAN = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_PUNCTUATION = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_ASIAN_SCRIPTS = (
    "[\u4e00-\u9fff\u3400-\u4dbf\uf900-\ufaff\u3040-\u30ff\uff65-\uff9f\u2f00-\u2fdf\u0e40-\u0eff\u1780-\u17ff"
    "\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff\uac00-\ud7af\u1100-\u11ff]+"
)
_YOUTU_SCRIPTS = (
    "[\uac00-\ud7a3\u3131-\u318e]+|[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f"
    "\ufe30-\ufe4f]+|[\u3105-\u312f]+|" + _HAN_AND_KANA
)
_DEEPSEEK_V3_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+"
_DEEPSEEK_V3 = _DEEPSEEK_V3_WORDS + r"[\r\n]*|" + _SPACES
_RIGHT_ALIGNED_DIGITS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_JAIS2_SPACES = "|".join(rf"\s{{{count}}}(?!\S)" for count in (512, 256, 128, 64, 32, 16, 8, 4, "1,2")) + r"|\s"


def _build_word_pattern(digits: str, letters: str = r"\p{L}") -> str:
    return "|".join(
        [_CONTRACTION, _WORD_PREFIX + f"[{letters}]+", digits, rf" ?[^\s{letters}\p{{N}}]+[\r\n]*", _SPACES]
    )


def _build_cased_words(suffix: str, upper: str = _UPPER, lower: str = _LOWER) -> str:
    return f"{_WORD_PREFIX}{upper}*{lower}+{suffix}|{_WORD_PREFIX}{upper}+{lower}*{suffix}"


def _build_cased_word_pattern(digits: str, suffix: str = "") -> str:
    return "|".join([_build_cased_words(suffix), digits, _SYMBOLS + r"[\r\n/]*", _SPACES])


_KIMI_WORDS = _build_cased_words(_CONTRACTION + "?", *(rf"[{case}&&[^\p{{Han}}]]" for case in (_UPPER, _LOWER)))
_EXAONE_WORDS = _WORD_PREFIX + r"\p{L}\p{M}*(?: ?\p{L}\p{M}*)*"  # a single space does not end a word


class PreTokenizer(NamedTuple):
    names: str  # space-separated aliases; puna writes the first
    patterns: tuple[str, ...]  # applied in order, each to the output of the previous one
    ignore_merges: bool = False  # a word that is itself a token skips the merges
    add_bos: bool = False
    normalizer: Json | None = None

    @property
    def name(self) -> str:
        return self.names.split()[0]

    @property
    def config(self) -> Json | None:
        return build_byte_level_config(*self.patterns)


def build_byte_level_config(*patterns: str) -> Json | None:
    return build_pre_tokenizer_sequence(
        *({"type": "Split", "pattern": {"Regex": p}, "behavior": "Isolated", "invert": False} for p in patterns),
        {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False},
    )


_NFC = {"type": "NFC"}
PRE_TOKENIZERS = (
    PreTokenizer(
        "gpt-2 phi-2 jais mpt trillion granite-docling gigachat mellum exaone4 a.x-4.0 roberta-bpe "
        "jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code",
        (_GPT2,),
    ),
    PreTokenizer("olmo modern-bert", (_GPT2,), normalizer=_NFC),
    PreTokenizer("smollm starcoder refact codeshell exaone minerva-7b mellum2", (_DIGIT, _GPT2)),
    PreTokenizer("command-r", (_DIGIT, _GPT2), normalizer=_NFC),
    PreTokenizer(
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano",
        (_build_word_pattern(_THREE_DIGITS),),
        ignore_merges=True,
        add_bos=True,
    ),
    PreTokenizer("dbrx smaug-bpe chatglm-bpe", (_build_word_pattern(_THREE_DIGITS),)),
    PreTokenizer("glm4 glm5", (_build_word_pattern(_THREE_DIGITS),), ignore_merges=True),
    PreTokenizer("qwen2 deepseek-r1-qwen f2llmv2", (_build_word_pattern(_DIGIT),), normalizer=_NFC),
    PreTokenizer(
        "stablelm2 megrez hunyuan solar-open grok-2 kormo domyn-edge bailingmoe bailingmoe2 llada-moe",
        (_build_word_pattern(_DIGIT),),
    ),
    PreTokenizer("qwen35", (_build_word_pattern(_DIGIT, r"\p{L}\p{M}"),)),
    PreTokenizer(
        "tekken pixtral nemotron-3.5-embed", (_build_cased_word_pattern(_DIGIT),), ignore_merges=True, add_bos=True
    ),
    PreTokenizer(
        "gpt-4o llama4 minimax-m2 kanana2 talkie inkling2 granite-embed-multi-97m",
        (_build_cased_word_pattern(_THREE_DIGITS, _CONTRACTION + "?"),),
        ignore_merges=True,
    ),
    PreTokenizer(
        "tiny_aya cohere2moe",
        (r"\d{1,3}(?=(?:\d{3})*\b)", _build_cased_word_pattern(_THREE_DIGITS, _CONTRACTION + "?")),
    ),
    PreTokenizer("minicpm5", (_THREE_DIGITS, _build_word_pattern(_DIGIT + "+")), ignore_merges=True),
    PreTokenizer("seed-coder", (_build_word_pattern(_DIGIT).replace(r"]+[\r\n]*|", r"\r\n]+|"),)),
    PreTokenizer("bloom poro-chat gpt3-finnish", (_BLOOM,)),
    PreTokenizer("viking", (_BLOOM, _DIGIT)),
    PreTokenizer("falcon", (r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9][0-9][0-9]")),
    PreTokenizer("deepseek-coder", (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_HAN, _DIGIT)),
    PreTokenizer(
        "deepseek-llm",
        (r"[\r\n]", r"\s?[\p{Lu}\p{Lt}\p{Ll}]+", _DEEPSEEK_PUNCTUATION, r"\s+$", _DEEPSEEK_HAN, _DIGIT),
    ),
    PreTokenizer("deepseek-v3 hunyuan-dense joyai-llm hy_v4", (_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK_V3)),
    PreTokenizer("default", (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]")),
    PreTokenizer("spark2_5", (_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK_V3_WORDS + r"|[\r\n]|\s+(?!\S)|\s+", _DIGIT)),
    PreTokenizer("afmoe", (_RIGHT_ALIGNED_DIGITS, _ASIAN_SCRIPTS, _DEEPSEEK_V3)),
    PreTokenizer(
        "flint",
        (_THREE_DIGITS, _HAN_AND_KANA, _build_cased_words(_CONTRACTION + "?") + r"| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES),
    ),
    PreTokenizer("laguna", (r"[^\n]+|\n+", _build_word_pattern(_DIGIT))),
    PreTokenizer("ufakzeka", (_build_word_pattern(_DIGIT).removeprefix(_CONTRACTION + "|"),)),
    PreTokenizer("jais-2", (_build_word_pattern(_THREE_DIGITS).replace(r"\s+(?!\S)|\s+", _JAIS2_SPACES),)),
    PreTokenizer(
        "k2-horizon", (_build_word_pattern(_THREE_DIGITS).replace(r"[\p{L}]+", "[\\p{L}\\p{M}\u200c\u200d]+"),)
    ),
    PreTokenizer("exaone-moe", ("|".join([_CONTRACTION, _EXAONE_WORDS, _DIGIT, _SYMBOLS + r"[\r\n/]?", _SPACES]),)),
    PreTokenizer("kimi-k2", ("|".join([r"\p{Han}+", _KIMI_WORDS, _THREE_DIGITS, _SYMBOLS + r"[\r\n]*", _SPACES]),)),
    PreTokenizer("youtu", (_YOUTU_SCRIPTS, _build_cased_word_pattern(_DIGIT, _CONTRACTION + "?")), ignore_merges=True),
    PreTokenizer("tekken-num3", (_build_cased_word_pattern(_RIGHT_ALIGNED_DIGITS),), ignore_merges=True, add_bos=True),
    PreTokenizer("superbpe", (_DIGIT + "+", r"\d{1,3}(?=(?:\d{3})*(?!\d))")),
    PreTokenizer("zonos3", (_THREE_DIGITS + r"| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)",)),
    PreTokenizer(
        "chameleon",
        ("<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]| {4}| {2}", _DIGIT, r"[\p{P}!-/:-@\[-`{-~]", _GPT2),
        add_bos=True,
    ),
)
BY_NAME = {name: pre_tokenizer for pre_tokenizer in PRE_TOKENIZERS for name in pre_tokenizer.names.split()}

# tokenizer.json can express one pre-tokenizer in many ways, so they are compared by their output on this text.
PROBE_TEXT = (
    "He's SURE they'RE camelCase HTTPServer, a_b (x|y) $3.14159 1234567 ½²٣ x9!!\n\n/ `q`^~ ...\r\n"
    "  \t two   spaces\u00a0é e\u0301 नमस्ते ไทย 漢字，かな。한글 Привет… مرحبا، 👩‍🔬 #tag +-*/\n/\n  12 end  "
)
