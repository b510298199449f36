"""Pre-tokenizers by name, with llama.cpp's Python bindings as the oracle."""

import json

import pytest
import tokenizers

from puna.formats.gguf import write_gguf
from puna.tokenizer import Tokenizer
from puna.tokenizer.byte_mapping import BYTE_FALLBACK_TOKENS
from puna.tokenizer.pre_tokenizers import BY_NAME
from puna.tokenizer.vocabulary import SPACE_MARK

BYTE_LEVEL_NAMES = [
    *("afmoe", "bailingmoe", "chameleon", "domyn-edge", "exaone-moe", "flint", "granite-embed-multi-97m", "inkling2"),
    *("jais-2", "jina-v1-en", "k2-horizon", "kimi-k2", "laguna", "modern-bert", "nemotron-3.5-embed", "pixtral"),
    *("spark2_5", "superbpe", "tekken-num3", "ufakzeka", "youtu", "zonos3"),
]
MARKED_NAMES = ["granite-embed-multi-311m", "sarvam-moe", "domyn-small", "mmbert"]
TEXTS = [
    "He's sure they'RE here, it's a Test of the words (x|y) a_b $3.14159 1234567 and 12345 x9!!",
    "one.\n\n/two ...\r\n  \t three       spaces \n four;\n/ end  ",
    "漢字，かな。한글 word漢字 ไทย नमस्ते Привет… مرحبا، #tag +-*/ `q`^~ IMGIMGABZ",
]


def train_vocabulary(is_byte_level):
    """Return tokens and merges. The merges cross word boundaries, so any difference in splitting changes the ids."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet() if is_byte_level else [SPACE_MARK]
    if is_byte_level:
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    texts = TEXTS if is_byte_level else [line.replace(" ", SPACE_MARK) for text in TEXTS for line in text.split("\n")]
    windows = [text[start : start + 4] for text in texts for start in range(len(text))]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=2000, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(windows, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    return tokens + list(BYTE_FALLBACK_TOKENS) * (not is_byte_level), [" ".join(pair) for pair in model["merges"]]


@pytest.fixture(scope="module")
def vocabularies():
    return {is_byte_level: train_vocabulary(is_byte_level) for is_byte_level in (True, False)}


@pytest.mark.parametrize("name", BYTE_LEVEL_NAMES + MARKED_NAMES)
def test_ids_match_llama_cpp(name, vocabularies, tmp_path):
    from llama_cpp import llama_model_default_params
    from llama_cpp._internals import LlamaModel

    tokens, merges = vocabularies[name in BY_NAME]
    values = {"model": "gpt2", "pre": name, "tokens": tokens, "merges": merges}
    metadata = {"general.architecture": "llama"} | {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    with (tmp_path / "vocabulary.gguf").open("wb") as file:
        write_gguf(file, metadata, {})
    parameters = llama_model_default_params()
    parameters.vocab_only = True
    reference = LlamaModel(path_model=str(tmp_path / "vocabulary.gguf"), params=parameters, verbose=False)
    tokenizer = Tokenizer.from_gguf(metadata)

    # Unlike the models' own tokenizers, llama.cpp splits SentencePiece's text at newlines, and Kimi's at vowel marks.
    excluded_text = {"kimi-k2": "नमस्ते", **dict.fromkeys(MARKED_NAMES, "\n")}.get(name, " ")
    for text in (text.replace(excluded_text, " ") for text in TEXTS):
        assert tokenizer.encode(text) == reference.tokenize(text.encode(), add_bos=False, special=False), text
