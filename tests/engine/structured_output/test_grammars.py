"""Regular expressions, choices, Lark and GBNF, and the phases around them."""

import itertools
import json
import random
import re

import numpy as np
import pytest

from puna.chat import OutputParser, Prompt
from puna.chat.formats import HARMONY, THINK, OutputFormat
from puna.engine.structured_output.factory import ConstraintFactory
from puna.engine.structured_output.grammars import apply_grammar_temperature
from puna.errors import InferenceError, RequestError
from puna.protocol import Grammar, Request
from puna.tokenizer.vocabulary import TokenType
from tests.support.constraint_sampler import ConstraintSampler, add_tokens

CHARACTER_CLASSES = ["[α-ω]", "[😀-🙏]", "[a-cé𠀋-𠀍]"]


@pytest.mark.parametrize("members", CHARACTER_CLASSES)
@pytest.mark.parametrize("kind", ["regex", "gbnf"])
def test_every_member_of_a_class_is_reachable_and_nothing_else(sampler, kind, members):
    def list_reachable_texts(path):
        bits = sampler.unpack_mask(constraint.compute_masks(path)[-1])
        text = b"".join(map(sampler.tokenizer.token_bytes, path))
        completed_texts = {text.decode()} if bits[sampler.end_token] else set()
        return completed_texts.union(
            *(list_reachable_texts([*path, int(token)]) for token in np.flatnonzero(bits) if token != sampler.end_token)
        )

    constraint = sampler.build_constraint((kind, members if kind == "regex" else f"root ::= {members}"))
    assert list_reachable_texts([]) == {chr(code) for code in range(0x21000) if re.fullmatch(members, chr(code))}


@pytest.mark.parametrize("pattern", [r"\d{3}-\d\d", r"^(yes|no)/\w+$", r"[a-z]+a", r"\D\W\S", "a\nb?", "x*"])
def test_replies_match_their_regex(sampler, pattern):
    outputs = [sampler.sample_output(sampler.build_constraint(("regex", pattern)), seed) for seed in range(6)]
    assert [output.text for output in outputs if output.stopped and not re.fullmatch(pattern, output.text)] == []
    assert any(output.stopped for output in outputs)


def test_every_choice_is_reachable_even_if_it_prefixes_another(sampler):
    texts = ["no", "no way", '"\\\x7f\n', "🙂", "", "<|im_end|>"]
    outputs = [
        sampler.sample_output(sampler.build_constraint(("choice", json.dumps(texts))), seed) for seed in range(150)
    ]
    assert {output.text for output in outputs} == set(texts)


def test_a_pattern_never_yields_a_control_token(sampler):
    bits = sampler.unpack_mask(sampler.build_constraint(("regex", ".+")).compute_masks()[0])
    assert not bits[list(sampler.tokenizer.control_ids)].any()


def test_lark_may_name_tokens_and_an_end_token_must_complete_it(sampler):
    assert sampler.accepts_text(
        sampler.build_constraint(("lark", 'start: "a" <|im_start|> "b" <|im_end|>')), "a<|im_start|>b"
    )
    with pytest.raises(InferenceError, match="no token"):
        sampler.accepts_text(sampler.build_constraint(("lark", 'start: /[ac]/ <|im_end|> "b"')), "a")


def test_a_grammar_that_reaches_a_dead_end_fails_and_never_stops(sampler):
    constraint = sampler.build_constraint(("lark", 'start: /[ac]/ stuck\nstuck: stuck "b"'))
    with pytest.raises(InferenceError):
        sampler.sample_output(constraint)
    assert not constraint.is_finished


def test_a_token_that_the_grammar_forbids_is_an_error(sampler):
    with pytest.raises(InferenceError, match="does not allow"):
        sampler.build_constraint(("regex", "a+")).accept_token(sampler.tokenizer.encode("b")[0])


def test_a_lark_temperature_overrides_the_request():
    def get_temperature(lark):
        return apply_grammar_temperature(Request(grammar=Grammar("lark", lark))).options.temperature

    assert get_temperature('start[capture="x", temperature=0.25]: /a/') == 0.25
    assert get_temperature('start: "[temperature=2]"') is None
    with pytest.raises(RequestError, match="several values"):
        get_temperature("start: a b\na[temperature=0]: /a/\nb[temperature=1]: /b/")


def test_the_longest_chain_of_rules_that_is_allowed_compiles(sampler):
    rules = "".join(f'r{n}: "a" r{n + 1}\n' for n in range(3990))
    assert sampler.accepts_text(
        sampler.build_constraint(("lark", f'start: r0\n{rules}r3990: "b"')), "aaa", must_end=False
    )


def test_a_model_with_no_end_token_still_finishes(sampler):
    constraint = ConstraintFactory(sampler.tokenizer, []).build_constraint(
        Request(grammar=Grammar("regex", "")), Prompt([])
    )
    assert constraint.is_finished


@pytest.mark.parametrize(
    ("kind", "text", "cause"),
    [
        ("regex", "a(?!b)", "look-around"),
        ("regex", "(a", "unclosed group"),
        ("regex", "(" * 4000 + ")" * 4000, "nest"),
        ("regex", r"[^\s\S]", "no first token"),
        ("lark", "start: start", "no first token"),
        ("gbnf", 'root ::= "a" root', "no first token"),
        ("choice", "[]", "empty"),
        ("choice", "[1]", "Expected `str`"),
        ("lark", "start: missing", "missing"),
        ("lark", "start: " + "(" * 50_000 + '"a"' + ")" * 50_000, "groups"),
        ("lark", "start: r0\n" + "".join(f'r{n}: "a" r{n + 1}\n' for n in range(30_000)) + 'r30000: "b"', "rules"),
        ("gbnf", 'root ::= "a"\n  other', "line 2.*'other' is not defined"),
        ("gbnf", 'start ::= "a"', "`root`"),
        ("gbnf", 'root ::= ("a"', "not closed"),
        ("gbnf", 'root ::= "a\\q"', "line 1"),
        ("gbnf", 'root ::= "a"{3,2}', "counts"),
        ("gbnf", "root ::= <no such>", "no such token"),
        ("gbnf", "root ::= " + "(" * 5000, "nested"),
        ("gbnf", 'root ::= "a"' + "?" * 5000, "nested"),
    ],
    ids=lambda value: value[:20],
)
def test_an_invalid_grammar_is_rejected_with_its_cause(sampler, kind, text, cause):
    with pytest.raises(RequestError, match=cause):
        sampler.build_constraint((kind, text))


@pytest.mark.parametrize(
    ("source", "valid_text", "invalid_text"),
    [
        ('root ::= [a-z]+ "a"', "bba", "bb"),
        ('root ::= "(" root ")" | [a-z]+ "a" root?', "(bba)", "(bb)"),
        ('root ::= "ab" root | "a" "bc" | "x" root', "ababc", "abc "),
        ('\ufeffroot ::= "\\u00e9" . [^\\x00-a\\]] # why\r\n  | a-B\r\na-B ::= "z"{2,}\r\n', "é\nb", "z"),
        ('root ::= <|im_start|> !<|im_start|>{2} <[1]> "."', "<|im_start|>two words<|im_start|>.", "<|im_start|>."),
        ("root ::= | [-+] [a-]", "+-", "+"),
    ],
)
def test_gbnf_semantics_match_llama_cpp(sampler, source, valid_text, invalid_text):
    assert sampler.accepts_text(sampler.build_constraint(("gbnf", source)), valid_text)
    assert not sampler.accepts_text(sampler.build_constraint(("gbnf", source)), invalid_text)


def test_random_recursive_gbnf_matches_exactly_its_language(sampler):
    max_length = 5

    def concatenate(left, right):
        return {a + b for a in left for b in right if len(a + b) <= max_length}

    def generate_item(rng):
        """Return an item's GBNF, and a function from each rule's language to the item's language."""
        text = rng.choice(["a", "b", "ab", "ba", "aab"])
        name = rng.choice(["root", "x", "y"])
        source, get_base_texts = rng.choice(
            [(f'"{text}"', lambda _: {text}), ("[ab]", lambda _: {"a", "b"}), (name, lambda languages: languages[name])]
        )
        suffix, counts = rng.choice([("", [1]), ("", [1]), ("?", [0, 1]), ("+", range(1, 6)), ("{2}", [2])])

        def expand_texts(languages):
            powers = itertools.accumulate([get_base_texts(languages)] * 5, concatenate, initial={""})
            return set().union(*(power for count, power in enumerate(powers) if count in counts))

        return source + suffix, expand_texts

    for seed in range(40):
        rng = random.Random(seed)
        rules = {
            name: [[generate_item(rng) for _ in range(rng.randint(1, 3))] for _ in "12"] for name in ("root", "x", "y")
        }
        source = "\n".join(
            f'{name} ::= "b" | ' + " | ".join(" ".join(text for text, _ in series) for series in options)
            for name, options in rules.items()
        )
        languages = {name: {"b"} for name in rules}
        previous_languages = None
        while languages != previous_languages:
            previous_languages = dict(languages)
            for name, options in rules.items():
                for series in options:
                    *_, texts = itertools.accumulate((expand(languages) for _, expand in series), concatenate)
                    languages[name] = languages[name] | texts
        constraint = sampler.build_constraint(("gbnf", source))
        all_texts = ["".join(text) for size in range(max_length + 1) for text in itertools.product("ab", repeat=size)]
        assert {text for text in all_texts if sampler.accepts_text(constraint, text)} == languages["root"], source


def test_the_grammars_of_llama_cpp_run(sampler, peers_directory):
    paths = sorted(peers_directory.glob("llama.cpp/grammars/*.gbnf"))
    outputs = {
        path.stem: sampler.sample_output(sampler.build_constraint(("gbnf", path.read_text())), 1, limit=60)
        for path in paths
    }
    assert sampler.accepts_text(
        sampler.build_constraint(("gbnf", (paths[0].parent / "json.gbnf").read_text())), '{"a": [1.5, "é"]}'
    )
    assert re.match(r"1\. \S+ \S+\n", outputs["chess"].text)


@pytest.mark.parametrize("kind", [None, TokenType.CONTROL, TokenType.USER_DEFINED])
@pytest.mark.parametrize("starts_thinking", [False, True])
def test_only_the_answer_after_thinking_is_constrained(sampler, kind, starts_thinking):
    sampler = ConstraintSampler(add_tokens(sampler.tokenizer, ["<think>", "</think>"], kind)) if kind else sampler
    reply_format = OutputFormat(thinking=THINK, starts_in_thinking=starts_thinking)
    constraint = sampler.build_constraint(("regex", r"\d+"), reply_format)
    opening = "" if starts_thinking else "<think>"
    assert sampler.accepts_text(constraint, f"{opening}any <text> at all</think>\n\n42")
    assert sampler.accepts_text(constraint, "42") != starts_thinking
    for text in ("unfinished", "x</think>", "x</think>y", "x</think>.", "x</think>\n\n\n\n\n\n4"):
        assert not sampler.accepts_text(constraint, opening + text)
    for seed in range(10):
        output = sampler.sample_output(
            sampler.build_constraint(("regex", r"\d+"), reply_format), seed, closers=["</think>", "<think>"]
        )
        assert re.fullmatch(r"\d+", OutputParser(reply_format).finish(output.data.decode(errors="replace")).content)


def test_a_token_spanning_the_closing_tag_and_an_invalid_answer_is_masked(sampler):
    constraint = sampler.build_constraint(("regex", r"\d+"), OutputFormat(thinking=THINK, starts_in_thinking=True))
    bits = sampler.unpack_mask(constraint.compute_masks(sampler.tokenizer.encode("x</think"))[-1])
    assert [bits[sampler.tokenizer.find_token_id(name)] for name in (">", ">.", "ing")] == [True, False, True]


def test_gpt_oss_answers_in_its_final_channel(sampler):
    names = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>"]
    sampler = ConstraintSampler(add_tokens(sampler.tokenizer, names, TokenType.CONTROL))
    for seed in range(10):
        output = sampler.sample_output(sampler.build_constraint(("regex", r"\d+"), HARMONY), seed, closers=["<|end|>"])
        assert re.fullmatch(r"\d+", OutputParser(HARMONY).finish(output.data.decode(errors="replace")).content)


def test_masks_along_a_draft_equal_those_reached_token_by_token(sampler):
    reply_format = OutputFormat(thinking=THINK)
    schema = ("json_schema", '{"type": "array", "items": {"type": "string"}}')
    draft = sampler.tokenizer.encode('<think>hm</think>\n["a b", "c"]')
    lookahead = sampler.build_constraint(schema, reply_format)
    stepped = sampler.build_constraint(schema, reply_format)
    assert lookahead.count_allowed_tokens([*draft, *draft]) == len(draft)
    for token, mask in zip(draft, lookahead.compute_masks(draft), strict=False):
        assert np.array_equal(mask, stepped.compute_masks()[0])
        stepped.accept_token(token)
    assert stepped.is_finished
    assert lookahead.count_allowed_tokens(draft) == len(draft)
