import re

import pytest
from tokenizers import pre_tokenizers

from puna.chat import ChatFormatter, TemplateSources
from puna.tokenizer import Tokenizer

TAG = re.compile(r"<[|｜][^<>\s]+>|<[^<>\s]+\|>|\[/?[A-Z_]+\]|<(?:start|end)_of_turn>")


def build_byte_tokenizer(control_tokens, add_bos=False, bos="<s>", eos="</s>"):
    """Return a tokenizer with one token per byte, plus `control_tokens`."""
    control_tokens = list(dict.fromkeys([bos, eos, *control_tokens]))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    return Tokenizer.from_gguf(
        {
            "tokenizer.ggml.model": "gpt2",
            "tokenizer.ggml.pre": "gpt-2",
            "tokenizer.ggml.tokens": [*control_tokens, *alphabet, "ĠĠ"],
            "tokenizer.ggml.token_type": [3] * len(control_tokens) + [1] * 257,
            "tokenizer.ggml.merges": ["Ġ Ġ"],
            "tokenizer.ggml.bos_token_id": 0,
            "tokenizer.ggml.eos_token_id": 1,
            "tokenizer.ggml.add_bos_token": add_bos,
        }
    )


@pytest.fixture(scope="session")
def make_chat():
    """Return a factory of `ChatFormatter`s whose control tokens are the tags in their template."""

    def make(control_tokens=(), add_bos=False, bos="<s>", eos="</s>", **sources):
        tags = TAG.findall("".join(sources.values()))
        return ChatFormatter(
            build_byte_tokenizer([*tags, *control_tokens], add_bos, bos, eos), TemplateSources(**sources)
        )

    return make


@pytest.fixture(scope="session")
def real_templates(peers_directory):
    return {
        path.stem: path.read_text() for path in sorted((peers_directory / "llama.cpp/models/templates").glob("*.jinja"))
    }
