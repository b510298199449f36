"""How sentence-transformers passes a model's inputs to its chat template, and the GGUF key that records it."""

from typing import Any

import msgspec

from puna.models.hparams import ConfigReader

MESSAGE_FORMAT_KEY = "prompts.message_format"  # a `MessageFormat` as JSON


class MessageFormat(msgspec.Struct, frozen=True, omit_defaults=True):
    """A pair becomes the messages `query` and `document`, a text becomes `user`, and a prompt becomes `system`."""

    template_name: str = "default"
    has_content_parts: bool = False  # a message's content is a list of parts, not a string
    variables: dict[str, Any] = {}  # for the template, such as `add_generation_prompt`
    adds_special_tokens: bool = False  # the tokenizer's post-processor applies, unless the text starts with BOS
    restores_suffix: bool = True  # a truncated input still ends with the template's last tokens

    @classmethod
    def from_config(cls, config: ConfigReader, has_processor: bool) -> MessageFormat | None:
        """Read sentence_bert_config.json. `has_processor` says whether the model has a multimodal processor."""
        modalities = config.get_section("modality_config")
        if "message" not in modalities:
            return None
        arguments = config.get_section("processing_kwargs").get_section("chat_template")
        variables = dict(arguments.values)
        variables.pop("chat_template", None)
        variables.pop("restore_suffix", None)
        return cls(
            template_name=arguments.get_string("chat_template", "default"),
            has_content_parts=modalities.get_section("message").get("format") == "structured",
            variables=variables,
            adds_special_tokens=has_processor,
            restores_suffix=bool(arguments.get("restore_suffix", True)),
        )

    @classmethod
    def from_hparams(cls, hparams: ConfigReader) -> MessageFormat | None:
        if MESSAGE_FORMAT_KEY not in hparams:
            return None
        try:
            return msgspec.json.decode(hparams.get_string(MESSAGE_FORMAT_KEY), type=cls)
        except msgspec.DecodeError, UnicodeError, RecursionError:
            raise hparams.make_invalid_value_error(MESSAGE_FORMAT_KEY, "a message format in JSON") from None

    def to_gguf_keys(self) -> dict[str, Any]:
        return {MESSAGE_FORMAT_KEY: msgspec.json.encode(self).decode()}
