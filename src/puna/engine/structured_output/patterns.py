"""Approximates regular expressions that llguidance cannot compile: look-around, back-references, word boundaries."""

import re
from functools import lru_cache

_ELEMENT = re.compile(r"\[\^?+\]?+(?:\\.|[^\]])*+\]?|\\k<\w+>|\\.|\(\?<?[=!]|.", re.DOTALL)
_LOOK_AROUND = re.compile(r"\(\?<?[=!]")
_BACK_REFERENCE = re.compile(r"\\[1-9]|\\k<\w+>")
_WORD_BOUNDARIES = (r"\b", r"\B")


def relax_pattern(pattern: str) -> str:
    """Return a pattern without look-around that matches every string that `pattern` matches."""
    return "".join(
        "(?s:.*)" if _BACK_REFERENCE.fullmatch(element) else element
        for element in _split_pattern(pattern)
        if not _LOOK_AROUND.match(element) and element not in _WORD_BOUNDARIES
    )


@lru_cache(maxsize=1024)
def list_forbidden_prefixes(pattern: str) -> list[str]:
    """Return patterns for the prefixes that the negative look-aheads at the start of `pattern` rule out."""
    elements = _split_pattern(pattern)
    if elements[:1] != ["^"] or _has_top_level_alternation(elements):
        return []
    prefixes = []
    for element in elements[1:]:
        if not _LOOK_AROUND.match(element):
            break
        body = element[3:-1]
        # A match that depends on the following text can be undone by appending characters.
        depends_on_suffix = "$" in _split_pattern(body) or relax_pattern(body) != body
        if element.startswith("(?!") and not depends_on_suffix:
            prefixes.append(f"^(?:{body})")
    return prefixes


def _split_pattern(pattern: str) -> list[str]:
    """Split `pattern` into characters, escapes, character classes and whole look-around groups."""
    elements: list[str] = []
    depth = 0
    for element in _ELEMENT.findall(pattern):
        if depth:
            elements[-1] += element
            depth += element.startswith("(") - (element == ")")
        else:
            elements.append(element)
            depth = int(bool(_LOOK_AROUND.match(element)))
    return elements


def _has_top_level_alternation(elements: list[str]) -> bool:
    depth = 0
    for element in elements:
        depth += (element == "(") - (element == ")")
        if element == "|" and not depth:
            return True
    return False
