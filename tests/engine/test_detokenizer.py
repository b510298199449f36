"""Incremental detokenization and stop strings."""

from hypothesis import given, settings
from hypothesis import strategies as st

from puna.engine.outputs.detokenizer import IncrementalDetokenizer

TEXTS = st.text("ab語👩\u200d", max_size=20)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(TEXTS, st.lists(st.text("ab語", min_size=1, max_size=3), max_size=3), st.integers(1, 5))
def test_text_ends_at_the_first_stop_string_for_any_chunk_size(text, stops, size):
    detokenizer = IncrementalDetokenizer(stops)
    data = text.encode()
    output = ""
    for start in range(0, len(data), size):
        if detokenizer.matched_stop is None:
            output += detokenizer.feed_bytes(data[start : start + size])
    output += detokenizer.finish(is_truncated=False)

    ends = [text[:end] for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))]
    longest = max((stop for stop in stops if ends and ends[0].endswith(stop)), key=len, default=None)
    assert (output, detokenizer.matched_stop) == (ends[0].removesuffix(longest) if ends else text, longest)


def test_a_partial_character_is_dropped_if_truncated_and_replaced_otherwise():
    for is_truncated, expected_suffix in ((True, ""), (False, "\ufffd")):
        detokenizer = IncrementalDetokenizer()
        assert detokenizer.feed_bytes("a語".encode()[:-1]) == "a"
        assert detokenizer.finish(is_truncated=is_truncated) == expected_suffix
