"""Limits on a grammar's repetition counts, compile cost and cost per token."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from itertools import chain, count, repeat

import psutil
import pytest

from puna.engine.structured_output import budget, phases, trial, trial_process
from puna.engine.structured_output.compile_cache import CompileCache
from puna.engine.structured_output.match_length import summarize_lark
from puna.errors import InferenceError, RequestError
from puna.tokenizer.cancellation import PreprocessingCancelledError, cancellation_predicate
from tests.support.server import wait_until

EXPENSIVE_SCHEMA = '{"type": "integer", "multipleOf": 999999937}'


def build_chain(build_definition, length, leaf=None):
    """Return a schema of `length` definitions, each of which is built from a reference to the previous one."""
    definitions = {f"d{index + 1}": build_definition({"$ref": f"#/$defs/d{index}"}) for index in range(length)}
    return {"$ref": f"#/$defs/d{length}", "$defs": {"d0": leaf or {"type": "string"}} | definitions}


@pytest.mark.parametrize(
    "pattern",
    ["a{7}", "(ab{3}){4,}c", r"[a\]{]{5,9}\{x", "(?:a{2}b){3}?c", "a{4}b?c*d+", "(?x) (a {3}) {2} # ("],
)
def test_match_length_of_a_regex_equals_pythons_minimum_width(pattern):
    assert summarize_lark(f"start: /{pattern}/").match_length == re._parser.parse(pattern).getwidth()[0]


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("regex", "a{1000000000}"),
        ("regex", "[xy]((a{1000}){1000}){1000}"),
        ("regex", r"[xy](a{1000}|[^\s\S]){1000}"),
        ("regex", "x|a{100001,}"),
        ("lark", 'start: /[xy]/ A~1000\nA: "a"{1000}'),
        ("lark", 'start[capture="x"]: (/a{1000}/){1000}'),
        ("lark", 'start: A40\nA0: "a"\n' + "".join(f"A{index + 1}: A{index} A{index}\n" for index in range(40))),
        ("lark", 'start: %json {"type": "string", "pattern": "^a{1000000000}$"}'),
        ("gbnf", 'root ::= [xy] ("a"{100000}){100000}'),
        ("json_schema", '{"type": "string", "pattern": "^a*$", "minLength": 1000000000}'),
        (
            "json_schema",
            json.dumps(build_chain(lambda item: {"type": "array", "items": item, "minItems": 100}, 4, {"const": "a"})),
        ),
    ],
    ids=lambda value: value[:24],
)
def test_grammar_that_forces_too_much_text_is_rejected(sampler, kind, text):
    with pytest.raises(RequestError, match="longer than 100,000 characters"):
        sampler.build_constraint((kind, text))


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("regex", "a{3000}"),
        ("regex", "a{1,1000000000}"),
        ("lark", 'start: "a" "{1000000000}" // a{1000000000}'),
        ("lark", 'start: r40\nr0: "a"\n' + "".join(f'r{n + 1}: r{n} | r{n} "+" r{n}\n' for n in range(40))),
    ],
    ids=lambda value: value[:24],
)
def test_large_grammar_with_a_short_match_is_accepted(sampler, kind, text):
    assert sampler.accepts_text(sampler.build_constraint((kind, text)), "a", must_end=False)


def test_lark_intersection_forces_no_tokens(sampler):
    constraint = sampler.build_constraint(("lark", 'start: "say " A\nA: /a{0,9}b/ & ~/a{0,8}b/'))
    assert constraint.compute_forced_tokens() == []
    assert sampler.accepts_text(constraint, "say aaaaaaaaab")


@pytest.mark.parametrize(
    "build_definition",
    [
        lambda reference: {"allOf": [reference, reference]},
        lambda reference: {"anyOf": [reference, reference]},
        lambda reference: {"if": reference, "then": reference},
        lambda reference: {"allOf": [{"properties": {"a": reference}}, {"additionalProperties": reference}]},
    ],
)
def test_exponential_reference_graph_is_rejected(sampler, build_definition):
    with pytest.raises(RequestError, match="more than 250,000 subschema evaluations"):
        sampler.build_constraint(("json_schema", json.dumps(build_chain(build_definition, 40))))


def test_shared_definitions_under_different_keys_are_accepted(sampler):
    schema = build_chain(lambda reference: {"type": "object", "properties": {"a": reference, "b": reference}}, 40)
    assert sampler.accepts_text(sampler.build_constraint(("json_schema", json.dumps(schema))), '{"a": {}}')


def test_long_key_with_many_subschemas_is_rejected(sampler):
    schema = {"properties": {"k" * 400_000: {"anyOf": [{}] * 100_000}}}
    with pytest.raises(RequestError, match="Shorten its keys"):
        sampler.build_constraint(("json_schema", json.dumps(schema)))


def test_gbnf_with_too_many_elements_is_rejected(sampler):
    with pytest.raises(RequestError, match="more than 200,000 characters and symbols"):
        sampler.build_constraint(("gbnf", "root ::= x" + " x" * 200_000))


def test_gbnf_repetition_counts_may_be_padded_with_any_whitespace(sampler):
    assert sampler.accepts_text(sampler.build_constraint(("gbnf", 'root ::= "a"{ 2,\x1d3 }')), "aaa")


def test_compile_time_is_limited(sampler, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RequestError, match="more than 1 s of CPU time"):
        patch.setattr(budget, "MAX_COMPILE_SECONDS", 1)
        sampler.build_constraint(("json_schema", EXPENSIVE_SCHEMA))
    assert sampler.accepts_text(sampler.build_constraint(("regex", "after the timeout")), "after the timeout")


def test_compile_memory_is_limited(monkeypatch):
    monkeypatch.setattr(budget, "MAX_COMPILE_SECONDS", 120)
    with pytest.raises(RequestError, match="more than 256 MiB"):
        trial.run_trial("validate_lark", "start: " + '"a" ' * 5_000_000)


def list_trial_processes():
    children = psutil.Process().children()
    return [child for child in children if child.status() != "zombie" and trial_process.__name__ in child.cmdline()]


def test_cancellation_kills_the_trial_process(sampler, monkeypatch):
    monkeypatch.setattr(budget, "MAX_COMPILE_SECONDS", 120)
    sampler.build_constraint(("regex", "starts the process"))
    (process,) = wait_until(list_trial_processes)
    start_seconds = process.cpu_times().user
    token = cancellation_predicate.set(
        lambda: not process.is_running() or process.cpu_times().user > start_seconds + 0.3
    )
    try:
        with pytest.raises(PreprocessingCancelledError):
            sampler.build_constraint(("lark", f"start: %json {EXPENSIVE_SCHEMA}"))
    finally:
        cancellation_predicate.reset(token)
    assert not process.is_running()


def test_cancellation_at_any_check_is_not_reported_as_a_grammar_error(sampler):
    for check_count in count():
        schema = {"type": "object", "properties": {f"key{check_count}": {"type": "boolean"}}}
        schema |= {"required": list(schema["properties"]), "additionalProperties": False}
        context = Context()
        context.run(cancellation_predicate.set, chain([False] * check_count, repeat(True)).__next__)
        with suppress(PreprocessingCancelledError):
            context.run(sampler.build_constraint, ("json_schema", json.dumps(schema)))
            break
    assert check_count > 0


def test_compilation_blocks_only_requests_for_the_same_grammar():
    cache = CompileCache()
    started = threading.Event()
    release = threading.Event()

    def compile_slowly():
        started.set()
        assert release.wait(60)
        return "slow"

    with ThreadPoolExecutor(2) as executor:
        first = executor.submit(cache.get_or_compile, "slow", compile_slowly)
        assert started.wait(60)
        second = executor.submit(cache.get_or_compile, "slow", lambda: "compiled twice")
        assert cache.get_or_compile("fast", lambda: "fast") == "fast"
        release.set()
    assert [first.result(), second.result()] == ["slow", "slow"]


def test_cost_per_token_is_limited(sampler, monkeypatch):
    constraint = sampler.build_constraint(("gbnf", 'root ::= x "\\x01"\nx ::= x x | [ab]'))
    monkeypatch.setattr(phases, "MAX_MASK_SECONDS", 0.005)
    (token,) = sampler.tokenizer.encode("ab")
    with pytest.raises(InferenceError, match="of CPU time per token"):
        for _ in range(1000):
            constraint.compute_masks()
            constraint.accept_token(token)
