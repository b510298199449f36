"""A span of prompt text with its trust level. This module has no slow imports."""

from typing import NamedTuple


class PromptSegment(NamedTuple):
    """Only trusted text, such as a chat template's own, can be encoded as a control token."""

    text: str
    trusted: bool = False
