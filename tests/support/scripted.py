"""Llama checkpoints with constructed weights that generate a fixed token sequence for any prompt."""

import json

import numpy as np

from tests.support.tiny import make_llama_weights, write_tiny_directory

TOOLS_TEMPLATE = (
    "{% if tools %}<|im_start|>system\nTools:\n{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}<|im_end|>\n"
    "{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.reasoning_content %}<think>\n{{ message.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ message.content or '' }}{% for call in message.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")  # added tokens, as in Qwen's vocabulary


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def _build_byte_alphabet():
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    remapped = [byte for byte in range(256) if byte not in printable]
    return {byte: chr(byte) for byte in printable} | {byte: chr(256 + index) for index, byte in enumerate(remapped)}


def write_scripted_directory(directory, pieces, *, template=None, end_token=2):
    """Write a model that generates `pieces`, one token each, and then `end_token`.

    The layers contribute almost nothing, so the next token depends only on the last one. Pieces must be distinct, and
    longer than one byte so that no prompt encodes to them.
    """
    from safetensors.numpy import save_file

    write_tiny_directory(directory)
    tokenizer = json.loads((directory / "tokenizer.json").read_text())
    byte_alphabet = _build_byte_alphabet()
    vocabulary = tokenizer["model"]["vocab"]
    ids = []
    for piece in pieces:
        token_text = "".join(byte_alphabet[byte] for byte in (piece.encode() if isinstance(piece, str) else piece))
        assert token_text not in vocabulary, piece
        ids.append(vocabulary.setdefault(token_text, len(vocabulary)))
        if piece in _TAGS:
            tokenizer["added_tokens"].append(
                tokenizer["added_tokens"][0] | {"id": ids[-1], "content": piece, "special": False}
            )
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    if template:
        edit_json(directory / "tokenizer_config.json", chat_template=template)

    _, weights = make_llama_weights()
    for values in weights.values():
        values *= 1e-3 if values.ndim == 2 else 1  # not zero, which the corruption scan would report
    states = np.eye(weights["model.norm.weight"].size, dtype=np.float32)
    weights["model.embed_tokens.weight"] += states[0]
    weights["model.embed_tokens.weight"][ids] += states[1 : len(ids) + 1] - states[0]
    weights["lm_head.weight"][[*ids, end_token]] += 4 * states[: len(ids) + 1]
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    return directory
