"""Detects chat template problems: an end-of-turn token that is not a stop token, and a doubled BOS."""

from collections.abc import Iterator

from puna.chat import ChatFormatter, TemplateSources
from puna.checkpoint.checkpoint import EOS_IDS_KEY, get_declared_stop_ids
from puna.errors import PunaError
from puna.formats.gguf import Metadata, MetadataValue, ValueType, keys
from puna.protocol import Message
from puna.store import ResolvedModel
from puna.tokenizer import Tokenizer


def lint_chat_template(metadata: Metadata, origin: str, resolved_model: ResolvedModel | None = None) -> Iterator[str]:
    """Yield a warning for each problem. puna compensates for them, but other runtimes do not."""
    tokenizer = Tokenizer.from_gguf(metadata, origin)
    try:
        chat = ChatFormatter(tokenizer, TemplateSources.from_model(resolved_model, metadata), origin)
        if chat.template is None:
            return
        prompt = chat.render([Message("user", "Hello")])
    except PunaError as error:
        yield f"the chat template cannot be used: {error}"
        return
    stops = (resolved_model.parameters.stop if resolved_model else None) or ()
    turn_end_id = _find_undeclared_turn_end(chat, tokenizer, metadata)
    if turn_end_id is not None and tokenizer.get_token_text(turn_end_id) not in stops:
        yield (
            f"{_describe_eos_mismatch(tokenizer, turn_end_id)}. puna stops there anyway, but other runtimes may not. "
            "`puna repair` corrects this in a GGUF."
        )
    bos_id = tokenizer.bos_id
    if bos_id is not None:
        leading_ids = tokenizer.encode_segments(prompt.segments)[:2]
        bos_text = tokenizer.get_token_text(bos_id)
        if leading_ids == [bos_id, bos_id]:
            yield f"doubled BOS: the template writes {bos_text} twice. Remove one from the template."
        elif leading_ids[:1] == [bos_id] and tokenizer.add_bos:
            yield f"doubled BOS: the template writes {bos_text}, and the tokenizer adds it too. puna sends only one."


def find_stop_token_repairs(metadata: Metadata, origin: str) -> dict[str, tuple[MetadataValue, str]]:
    """Return the keys that make every runtime stop at the template's end-of-turn token, as (value, reason)."""
    try:
        tokenizer = Tokenizer.from_gguf(metadata, origin)
        chat = ChatFormatter(tokenizer, TemplateSources.from_model(None, metadata), origin)
        turn_end_id = _find_undeclared_turn_end(chat, tokenizer, metadata)
    except PunaError:  # Without a tokenizer and a valid template, the end-of-turn token is unknown.
        return {}
    if turn_end_id is None:
        return {}
    # If the template uses `eos_token`, changing the EOS id would change the prompt, so set the EOT id instead.
    role = "eot" if "eos_token" in metadata[keys.CHAT_TEMPLATE] else "eos"
    stop_ids = sorted({turn_end_id, *get_declared_stop_ids(tokenizer, metadata)})
    return {
        f"tokenizer.ggml.{role}_token_id": (
            MetadataValue.encode(turn_end_id),
            _describe_eos_mismatch(tokenizer, turn_end_id),
        ),
        EOS_IDS_KEY: (MetadataValue.encode(stop_ids, ValueType.INT32), "each is a stop token"),
    }


def _find_undeclared_turn_end(chat: ChatFormatter, tokenizer: Tokenizer, metadata: Metadata) -> int | None:
    return None if chat.turn_end_id in get_declared_stop_ids(tokenizer, metadata) else chat.turn_end_id


def _describe_eos_mismatch(tokenizer: Tokenizer, turn_end_id: int) -> str:
    eos = "none" if tokenizer.eos_id is None else tokenizer.get_token_text(tokenizer.eos_id)
    return f"the template ends a turn with {tokenizer.get_token_text(turn_end_id)}, but the stop token (EOS) is {eos}"
