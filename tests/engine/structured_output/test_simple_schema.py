"""Only schemas with a bounded compile cost skip the trial process, and the grammar cache still counts their memory."""

import json
from unittest.mock import Mock

import pytest

from puna.engine.structured_output import trial
from puna.engine.structured_output.budget import get_budget, limit_compilation, memory_account
from puna.engine.structured_output.compile_cache import CompileCache
from puna.engine.structured_output.lark import format_json_rule
from puna.engine.structured_output.schema import MAX_DEPTH
from puna.engine.structured_output.simple_schema import MAX_SIMPLE_CHARACTERS, is_simple_schema


@pytest.fixture
def trial_spy(monkeypatch):
    spy = Mock(wraps=trial._run_with_heap_limit)
    monkeypatch.setattr(trial, "_run_with_heap_limit", spy)
    return spy


def test_simple_schema_is_enforced_without_a_trial(sampler, trial_spy):
    properties = {
        "unit": {"enum": ["c", "f"], "description": "The unit."},
        "tags": {"anyOf": [{"type": "array", "items": {"type": "string"}}, {"type": "null"}], "default": None},
    }
    grammar = "json_schema", json.dumps({"type": "object", "properties": properties, "required": ["unit"]})

    assert sampler.accepts_text(sampler.build_constraint(grammar), '{"unit": "c", "tags": ["a"]}')
    assert not sampler.accepts_text(sampler.build_constraint(grammar), '{"unit": "k"}')
    trial_spy.assert_not_called()


@pytest.mark.parametrize(
    "subschema",
    [
        {"type": "integer", "multipleOf": 7},
        {"type": "string", "pattern": "^a+$"},
        {"type": "string", "format": "date"},
        {"type": "array", "maxItems": 3},
        {"type": "object", "required": ["a"], "additionalProperties": {"type": "string"}},
        {"type": "string", "anyOf": [{"const": "a"}, {"const": "b"}]},
        {"allOf": [{"type": "string"}, {"const": "a"}]},
        {"enum": [1.5]},
        {"const": "a" * MAX_SIMPLE_CHARACTERS},
        {"$ref": "#"},
    ],
    ids=lambda subschema: str(subschema)[:40],
)
def test_other_schemas_run_both_trials(sampler, trial_spy, subschema):
    sampler.build_constraint(("json_schema", json.dumps({"properties": {"nested": {"items": subschema}}})))

    assert {call.args[0] for call in trial_spy.call_args_list} >= {"compile_schema", "compile_lark"}


@pytest.mark.parametrize(
    ("grow_schema", "max_step_count"),
    [
        (lambda schema, index: {"properties": schema.get("properties", {}) | {f"{index:x}": {}}}, 1000),
        (lambda schema, index: {"required": [*schema.get("required", ()), f"{index:x}"]}, 1000),
        (lambda schema, index: {"enum": [*schema.get("enum", ()), f"{index:x}"]}, 1000),
        (lambda schema, index: {"anyOf": [*schema.get("anyOf", ()), {"required": [f"{index:x}"]}]}, 1000),
        (lambda schema, _: {"properties": {"a": schema}, "required": ["b"], "type": ["object", "null"]}, MAX_DEPTH),
        (lambda schema, _: {"items": {"anyOf": [schema, {"type": "null"}]}}, MAX_DEPTH // 2),
    ],
    ids=["properties", "required", "enum", "anyOf", "nested-objects", "nested-arrays"],
)
def test_largest_simple_schemas_fit_the_lowest_heap_limit(grow_schema, max_step_count):
    schema = {}
    for index in range(max_step_count):
        if not is_simple_schema(larger_schema := grow_schema(schema, index)):
            break
        schema = larger_schema

    with limit_compilation() as budget:
        trial.run_trial("compile_schema", json.dumps(schema))
        assert trial.run_trial("validate_lark", f"start: {format_json_rule(schema)}") == ""
        trial.run_trial("compile_lark", f"start: {format_json_rule(schema)}")

    assert index >= MAX_DEPTH // 2 - 1
    assert budget.heap_limit_index == 0


def test_cache_reads_the_free_memory_only_after_it_has_grown():
    def compile_megabyte():
        get_budget().untried_seconds += 0.01
        return object()

    cache = CompileCache()
    account = Mock(**{"get_free_bytes.return_value": 0})
    with memory_account.set(account):
        values = [cache.get_or_compile(key, compile_megabyte) for key in range(20)]

    assert 2 <= account.get_free_bytes.call_count <= 5
    assert cache.get_or_compile(19, compile_megabyte) is values[19]
    assert cache.get_or_compile(12, compile_megabyte) is not values[12]
