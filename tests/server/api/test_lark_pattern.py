import itertools
import re

import llguidance
import pytest

from puna.server.api.openai.lark_pattern import convert_lark_to_pattern

GRAMMARS = [
    'start: "a" item+ "."?\nitem: "+" /(.*)/ LF -> line  // a comment\n%import common.LF',
    'start: ("a" | PLUS)* end\nend: "." "a"?\n    | "\\n"\nPLUS: "+"',
    '?start: "a" ["+" "."] /[.a]\\n/',
]


def is_accepted_by_llguidance(matcher, text):
    matcher = matcher.deep_copy()
    return matcher.try_consume_tokens(list(text.encode())) == len(text) and matcher.is_accepting()


@pytest.mark.parametrize("grammar", GRAMMARS)
def test_the_pattern_matches_the_texts_that_llguidance_accepts(grammar):
    matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0)
    texts = ["".join(text) for length in range(6) for text in itertools.product("a+.\n\r", repeat=length)]
    expected = [text for text in texts if is_accepted_by_llguidance(matcher, text)]

    pattern = convert_lark_to_pattern(grammar)

    assert [text for text in texts if re.fullmatch(pattern, text)] == expected != []


@pytest.mark.parametrize(
    "grammar",
    [
        'start: "(" start? ")"',
        'start: "a"+\n%ignore " "',
        'start: "a"i',
        'start: "a" (',
        "start: r0\n" + "".join(f"r{index}: r{index + 1} r{index + 1}\n" for index in range(40)) + 'r40: "a"',
    ],
    ids=["recursive", "ignore", "flag", "unbalanced", "exponential"],
)
def test_a_grammar_with_no_equivalent_pattern_is_not_converted(grammar):
    assert convert_lark_to_pattern(grammar) is None
