"""Compares a command's output with the output that the manual shows, ignoring only what varies between runs."""

import json
import math
import re

WILDCARD = "…"
_TOLERANCE = 0.02  # for embeddings and scores, which differ by rounding between instruction sets
_VARYING_TEXT = re.compile(
    r"""
    \d{4}-\d\d-\d\d[T ][\d:.,]+(Z|[+-]\d\d:\d\d)?  # a timestamp
    | \d[\d.]*\ [KMG]?B\b                          # a size
    | \d+(\.\d+)+%? | \d+%                         # a measurement or a version
    | [0-9a-f]{12,}                                # an id or a digest
    | (\d+|(Less\ than|About)\ an?)\ (second|minute)s?\ (ago|from\ now)
    """,
    re.VERBOSE,
)
# Times, sizes, process ids and the engine's counters. Only their structure is compared.
_VARYING_KEY = re.compile(r"\w+_(duration|at)|created|size|weights|scratch|process|total|available|pid|engine")


def matches_output(expected, actual):
    """Compare as JSON values if `expected` is JSON, and otherwise as text."""
    expected_values = _parse_json_values(expected)
    if expected_values:
        return _matches_value(expected_values, _parse_json_values(actual))
    return _matches_text(expected, actual)


def _parse_json_values(text):
    """Return the consecutive objects and arrays of `text`, or None if it has anything else."""
    values = []
    text = text.strip()
    while text.startswith(("{", "[")):
        try:
            value, end = json.JSONDecoder().raw_decode(text)
        except ValueError:
            return None
        values.append(value)
        text = text[end:].strip()
    return None if text else values


def _normalize_text(text):
    """Mask the varying parts, and collapse whitespace, since column widths depend on them."""
    return " ".join(_VARYING_TEXT.sub("#", text).split())


def _matches_text(expected, actual):
    pattern = ".*".join(re.escape(_normalize_text(part)) for part in expected.split(WILDCARD))
    return re.fullmatch(pattern, _normalize_text(actual)) is not None


def _matches_value(expected, actual):
    """A wildcard key allows further keys, and a wildcard at the end of an array allows further items."""
    if expected == WILDCARD:
        return True
    if isinstance(expected, dict) and isinstance(actual, dict):
        keys = expected.keys() - {WILDCARD}
        has_keys = keys <= actual.keys() if WILDCARD in expected else keys == actual.keys()
        return has_keys and all(_matches_field(key, expected[key], actual[key]) for key in keys)
    if isinstance(expected, list) and isinstance(actual, list):
        if expected[-1:] == [WILDCARD]:
            expected = expected[:-1]
            actual = actual[: len(expected)]
        return len(expected) == len(actual) and all(map(_matches_value, expected, actual, strict=True))
    if type(expected) is not type(actual):
        return False
    if isinstance(expected, str):
        return _matches_text(expected, actual)
    if isinstance(expected, float):
        return math.isclose(expected, actual, abs_tol=_TOLERANCE)
    return expected == actual


def _matches_field(key, expected, actual):
    if _VARYING_KEY.fullmatch(key):
        return type(expected) is type(actual) and (not isinstance(expected, dict) or expected.keys() == actual.keys())
    return _matches_value(expected, actual)
