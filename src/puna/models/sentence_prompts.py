"""The prompts that sentence-transformers prepends to inputs, and their GGUF keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from puna.errors import RequestError
from puna.models.hparams import ConfigReader

INCLUDE_PROMPT_KEY = "prompts.include_in_pooling"
_NAMES_KEY, _TEXTS_KEY, _DEFAULT_NAME_KEY = "prompts.names", "prompts.texts", "prompts.default_name"


@dataclass(frozen=True)
class SentencePrompts:
    texts_by_name: Mapping[str, str] = field(default_factory=dict)
    default_name: str = ""
    include_prompt: bool = True  # whether pooling covers the prompt's tokens

    @classmethod
    def from_config(cls, config: ConfigReader) -> SentencePrompts:
        """Read config_sentence_transformers.json."""
        prompts = config.get_section("prompts").values
        if not all(isinstance(text, str | None) for text in prompts.values()):
            raise config.make_invalid_value_error("prompts", "an object whose values are strings")
        # As in sentence-transformers, an embedding model always has these two names.
        texts = {} if config.get("model_type") == "CrossEncoder" else {"query": "", "document": ""}
        texts |= {name: text or "" for name, text in prompts.items()}
        return cls(texts, _read_default_name(config, "default_prompt_name", texts))

    @classmethod
    def from_hparams(cls, hparams: ConfigReader) -> SentencePrompts:
        """Read the keys of a GGUF."""
        names = hparams.get_string_list(_NAMES_KEY)
        texts = hparams.get_string_list(_TEXTS_KEY)
        if len(names) != len(texts):
            raise hparams.make_invalid_value_error(_TEXTS_KEY, f"a list of {len(names)} strings, one per prompt name")
        texts_by_name = dict(zip(names, texts, strict=True))
        default_name = _read_default_name(hparams, _DEFAULT_NAME_KEY, texts_by_name)
        return cls(texts_by_name, default_name, bool(hparams.get(INCLUDE_PROMPT_KEY, True)))

    def to_gguf_keys(self) -> dict[str, Any]:
        keys = {
            _NAMES_KEY: list(self.texts_by_name),
            _TEXTS_KEY: list(self.texts_by_name.values()),
            _DEFAULT_NAME_KEY: self.default_name,
        }
        return {key: value for key, value in keys.items() if value}

    def get_text(self, prompt_name: str | None) -> str:
        """Return the named prompt. None selects the model's default, and "" selects no prompt."""
        name = self.default_name if prompt_name is None else prompt_name
        if not name:
            return ""
        if name not in self.texts_by_name:
            names = ", ".join(map(repr, self.texts_by_name)) or "none"
            raise RequestError(
                f"`prompt_name` {name!r:.80} is not among this model's prompts ({names}). "
                "Use one of them, or omit `prompt_name` and start each input with the prompt's text."
            )
        return self.texts_by_name[name]


def _read_default_name(config: ConfigReader, key: str, texts_by_name: Mapping[str, str]) -> str:
    name = config.get_string(key, "")
    if name and name not in texts_by_name:
        raise config.make_invalid_value_error(key, f"one of the prompt names {list(texts_by_name)}")
    return name
