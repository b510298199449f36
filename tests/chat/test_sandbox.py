# ruff: noqa: E501 - a template reads best on one line
"""The Jinja sandbox: an untrusted template can only produce text, within time and memory limits."""

import tracemalloc

import pytest

from puna.chat import TemplateError, render_budget
from puna.chat.conversation import Conversation
from puna.chat.jinja import JinjaTemplate
from puna.protocol import Message
from tests.chat.samples import QUESTION, render_with_transformers


def render_jinja(source, messages=(QUESTION,)):
    return JinjaTemplate(source).render(Conversation(messages))


@pytest.mark.parametrize(
    "source",
    [
        "{{ {'b': '<é>', 'a': [1, none]} | tojson }} {{ messages | tojson(indent=2, sort_keys=true) }}",
        "{% for m in messages %}\n  {% generation %}{{ m.role | upper }}{% endgeneration %}\n  {% break %}{% endfor %}",
        "{{ '%-6s|%03d' % ('a', 7) }} {{ '{:>5}{x}'.format('a', x=1) }} {{ '%s' | format(2) }} {{ 2 ** 10 * 1.5 }}",
        "{{ 'a,b'.split(',') | map('upper') | join('+') }} {{ '-'.join(['x', 'y']) }} {{ [[1], [2]] | sum(start=[]) }}",
        "{{ 'a\nb' | indent(2) }} {{ 'aXb' | replace('X', 'yy') }} {{ 'a'.center(5) }} {{ 2.567 | round(1) }} {{ '=' * 3 }}",
        "{% set n = namespace(t='') %}{% for a, b in [(1, 2)] %}{% set n.t = n.t ~ a ~ b %}{% endfor %}{{ n.t[::-1] }}",
        "{% set block %}a{{ missing }}{{ none }}{% endset %}{{ block | length }} {{ strftime_now('%Y') }}",
        "{% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else x }}{{ loop.length }}{% endfor %}",
    ],
)
def test_budget_does_not_change_the_output(source):
    assert render_jinja(source) == render_with_transformers(source, [QUESTION])


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__name__ }}",
        "{{ raise_exception.__globals__.keys() }}",
        "{{ messages.append(1) }}",
        "{% include 'other.jinja' %}",
        "{{ 1 / 0 }}",
        "{{ 1 | no_such_filter }}",
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
        "{{ " + "(" * 3000 + "1" + ")" * 3000 + " }}",
    ],
    ids=lambda source: source[:40],
)
def test_forbidden_operation_is_a_template_error(source):
    with pytest.raises(TemplateError):
        render_jinja(source)


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% for a in range(99999) %}" + "x" * 2000 + "{% endfor %}",
        "{% set n = namespace(t='x') %}{% for a in range(64) %}{% set n.t = n.t ~ n.t %}{% endfor %}",
        "{% set n = namespace(t=[0]) %}{% for a in range(64) %}{% set n.t = [n.t, n.t] %}{% endfor %}{{ n.t }}",
        "{{ 'x' * 10 ** 9 }}",
        "{{ [0] * 10 ** 9 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'x'.center(10 ** 9) }}",
        "{{ 'x' | center(10 ** 9) }}",
        "{{ '%999999999s' % 'x' }}",
        "{{ '{:999999999}'.format('x') }}",
        "{{ ('x' * 30000) | replace('x', 'y' * 30000) }}",
        "{{ range(30000) | join('y' * 30000) }}",
        "{{ [[1]] | tojson(indent=10 ** 9) }}",
    ],
    ids=lambda source: source[:60],
)
def test_time_and_memory_are_bounded(source, monkeypatch):
    monkeypatch.setattr(render_budget, "TIMEOUT_SECONDS", 0.2)
    template = JinjaTemplate(source)
    tracemalloc.start()
    try:
        with pytest.raises(TemplateError, match=r"ran for more than|wrote more than|too large"):
            template.render(Conversation((QUESTION,)))
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


def test_budget_scales_with_input_size():
    messages = tuple(Message("user", "x" * 1000) for _ in range(5000))

    assert (
        len(render_jinja("{% for m in messages %}{{ m.role + m.content | trim }}{% endfor %}", messages)) == 5000 * 1004
    )


def test_syntax_error_reports_its_line():
    with pytest.raises(TemplateError, match="template error: line 3: "):
        render_jinja("a\nb\n{% if %}")
