"""Prevents special token injection: only the template's own text may encode as a control token."""

import itertools
import json
import re
from collections.abc import Callable, Collection
from functools import cached_property

from puna.chat.conversation import Conversation
from puna.tokenizer import PromptSegment

# Rare Han characters: they survive trimming, case changes and `repr`.
_PLACEHOLDER_CODE_POINTS = range(0x20000, 0x2A6E0)


class SpecialTokenEscaper:
    """Renders a chat a second time, with placeholders for the characters that could start a control token.

    That rendering contains only the template's control tokens, however the template transforms the user's text.
    """

    def __init__(self, control_names: Collection[str]) -> None:
        self._names = [name for name in control_names if name.strip()]
        self._first_characters = sorted({name[0] for name in self._names})
        # Replacing every letter or space would alter the template's logic, so those are replaced only in a full token.
        self._first_symbols = [
            character for character in self._first_characters if not character.isalnum() and not character.isspace()
        ]

    def render_segments(self, render: Callable[[Conversation], str], conversation: Conversation) -> list[PromptSegment]:
        """Render `conversation` to segments, split so that no user-supplied text can encode as a control token."""
        text = render(conversation)
        user_strings: list[str] = []
        conversation.map_text(lambda part: user_strings.append(part) or part)  # type: ignore[func-returns-value]
        user_text = "".join(user_strings)
        if not any(first_character in user_text for first_character in self._first_characters):
            return [PromptSegment(text, True)]
        used_characters = set(user_text + text)
        unused_characters = (
            character
            for character in map(chr, itertools.chain(_PLACEHOLDER_CODE_POINTS, range(0xF0000, 0x110000)))
            if character not in used_characters
        )
        placeholders = dict(zip(self._first_characters, unused_characters, strict=False))
        symbol_table = {ord(symbol): placeholders.get(symbol, "\ufffd") for symbol in self._first_symbols}

        def escape_tokens(part: str) -> str:
            return self._token_start_pattern.sub(lambda match: placeholders.get(match[0], "\ufffd"), part)

        fully_escaped = render(conversation.map_text(lambda part: escape_tokens(part).translate(symbol_table)))
        template_tokens = self._token_pattern.findall(fully_escaped)
        if self._token_pattern.findall(text) == template_tokens:
            return [PromptSegment(text, True)]
        # Prefer minimal escaping, which leaves tags such as `</think>` visible to the template. It is insufficient if
        # the template concatenates user strings into a control token.
        minimally_escaped = render(conversation.map_text(escape_tokens))
        is_sufficient = self._token_pattern.findall(minimally_escaped) == template_tokens
        return _split_at_placeholders(minimally_escaped if is_sufficient else fully_escaped, placeholders)

    @cached_property
    def _token_pattern(self) -> re.Pattern[str]:
        return re.compile(_build_trie_pattern(self._names))

    @cached_property
    def _token_start_pattern(self) -> re.Pattern[str]:
        return re.compile(f"(?={self._token_pattern.pattern}).", re.DOTALL)


def _build_trie_pattern(names: Collection[str], depth: int = 0) -> str:
    """Return a regex for `names`, factored as a trie so that search time does not grow with their number."""
    if len(names) == 1 or depth == 32:
        return f"(?:{'|'.join(map(re.escape, sorted(names, key=len, reverse=True)))})"
    groups = itertools.groupby(sorted(names, reverse=True), key=lambda name: name[:1])
    branches = (
        re.escape(first) + _build_trie_pattern({name[1:] for name in group}, depth + 1) for first, group in groups
    )
    return f"(?:{'|'.join(branches)})"


def _split_at_placeholders(text: str, placeholders: dict[str, str]) -> list[PromptSegment]:
    originals = {placeholder: original for original, placeholder in placeholders.items()}
    originals |= {json.dumps(placeholder)[1:-1]: original for placeholder, original in originals.items()}
    parts = re.split(f"({'|'.join(map(re.escape, originals))})", text)
    return [
        PromptSegment(originals[part], False) if index % 2 else PromptSegment(part, True)
        for index, part in enumerate(parts)
    ]
