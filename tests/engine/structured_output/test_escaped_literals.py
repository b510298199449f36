import json
import re

import pytest


@pytest.mark.parametrize(
    ("pattern", "text"),
    [(r"^a\nb+$", "a\nbb"), (r'^a"(?:a|b)+$', 'a"b'), (r"^a+\\b*\n[^\n]$", 'a\\b\n"'), (r'^["\n]a\x0ab+$', '"a\nb')],
)
def test_a_pattern_continues_after_a_literal_that_json_escapes(sampler, pattern, text):
    schema = {"type": "object", "properties": {"pattern": {"type": "string", "pattern": pattern}}}
    constraint = sampler.build_constraint(("json_schema", json.dumps(schema)))
    candidates = [*(text[:length] for length in range(len(text) + 1)), re.sub(r'["\\\n]', "\x01", text)]
    expected = [candidate for candidate in candidates if re.fullmatch(pattern, candidate)]

    accepted = [value for value in candidates if sampler.accepts_text(constraint, json.dumps({"pattern": value}))]

    assert accepted == expected
    assert text in accepted
