"""Renders the inputs of an embedding or reranking model with its chat template, as sentence-transformers does."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import takewhile

from puna.chat.chat import get_special_tokens
from puna.chat.conversation import Conversation, TemplateError
from puna.chat.special_token_escaping import SpecialTokenEscaper
from puna.errors import UnsupportedError
from puna.models.hparams import HParams
from puna.models.message_format import MessageFormat
from puna.protocol import Json, Message
from puna.tokenizer import EncoderInput, Tokenizer

_PAIR_ROLES = ("query", "document")
_FILLERS = ("0", "1 2 3 4")  # they end in different tokens


class InputTemplate:
    """Each `texts` argument is one text, or a query and a document."""

    def __init__(self, tokenizer: Tokenizer, source: str, message_format: MessageFormat) -> None:
        from puna.chat.jinja import JinjaTemplate

        self._tokenizer = tokenizer
        self._format = message_format
        self._template = JinjaTemplate(source, get_special_tokens(tokenizer))
        self._escaper = SpecialTokenEscaper([tokenizer.get_token_text(token) for token in tokenizer.control_ids])
        self._suffixes: dict[tuple[int, str], list[int]] = {}  # by text count and prompt

    def render_texts(self, texts: Sequence[str], prompt: str) -> str:
        return self._render_conversation(prompt, _build_conversation(texts))

    def encode_texts(self, texts: Sequence[str], prompt: str, max_length: int) -> EncoderInput:
        """Truncate the end to `max_length`, but keep the template's suffix. If that cannot fit, do not truncate."""
        suffix = self._get_suffix(len(texts), prompt)
        ids = self._encode_untruncated(texts, prompt)
        is_truncated = len(suffix) < max_length < len(ids)
        return EncoderInput(ids[: max_length - len(suffix)] + suffix if is_truncated else ids, None, len(ids))

    def _encode_untruncated(self, texts: Sequence[str], prompt: str) -> list[int]:
        render = partial(self._render_conversation, prompt)
        ids = self._tokenizer.encode_segments(self._escaper.render_segments(render, _build_conversation(texts)))
        if self._format.adds_special_tokens and ids[:1] != [self._tokenizer.bos_id]:
            return self._tokenizer.build_input(ids, None, None).ids
        return ids

    def _get_suffix(self, text_count: int, prompt: str) -> list[int]:
        """Return the tokens after the last text. The first call also checks that the template renders each text."""
        if (text_count, prompt) not in self._suffixes:
            self._require_texts_rendered(text_count, prompt)
            first, second = (self._encode_untruncated([filler] * text_count, prompt) for filler in _FILLERS)
            pairs = zip(reversed(first), reversed(second), strict=False)
            suffix = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)][::-1]
            self._suffixes[text_count, prompt] = suffix if self._format.restores_suffix else []
        return self._suffixes[text_count, prompt]

    def _require_texts_rendered(self, text_count: int, prompt: str) -> None:
        texts = [_FILLERS[0]] * text_count
        rendered = self.render_texts(texts, prompt)
        for index, message in enumerate(_build_conversation(texts).messages):
            if self.render_texts([*texts[:index], _FILLERS[1], *texts[index + 1 :]], prompt) == rendered:
                raise TemplateError(
                    f"template error: the model's chat template omits the message with the role {message.role!r}, so "
                    "the result would not depend on it. Use the chat_template.jinja that was published with the model."
                )

    def _render_conversation(self, prompt: str, conversation: Conversation) -> str:
        """`prompt` comes from the model's own files, so it stays out of `conversation`, whose text is escaped."""
        messages = [Message("system", prompt)] if prompt else []
        messages += conversation.messages
        variables = {"add_generation_prompt": False, "tools": None, "documents": None, **self._format.variables}
        variables["messages"] = [self._serialize_message(message) for message in messages]
        return self._template.render_variables(variables)

    def _serialize_message(self, message: Message) -> Json:
        content = [{"type": "text", "text": message.content}] if self._format.has_content_parts else message.content
        return {"role": message.role, "content": content}


def load_input_template(hparams: HParams, tokenizer: Tokenizer, sources: Mapping[str, str]) -> InputTemplate | None:
    """Return None if the model's inputs use no chat template. `sources` has the model's templates by name."""
    message_format = MessageFormat.from_hparams(hparams)
    if message_format is None:
        return None
    if message_format.template_name not in sources:
        raise UnsupportedError(
            f"{hparams.origin}: this model puts each text into its chat template, but it has no template named "
            f"{message_format.template_name!r:.80}. Fetch the model again, with its .jinja files."
        )
    return InputTemplate(tokenizer, sources[message_format.template_name], message_format)


def _build_conversation(texts: Sequence[str]) -> Conversation:
    roles = _PAIR_ROLES if len(texts) == len(_PAIR_ROLES) else ("user",)
    return Conversation(tuple(Message(role, text) for role, text in zip(roles, texts, strict=True)))
