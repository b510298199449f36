import pytest

from puna.chat.jinja import JinjaTemplate
from puna.chat.reasoning_effort import EffortLevels, detect_effort_levels

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
STRICT = (
    "{% set effort = reasoning_effort | default('xhigh') %}"
    "{% if effort not in ('xhigh', 'medium', 'low') %}{{ raise_exception('bad') }}{% endif %}{{ effort }}"
)
PRINTING = "Reasoning: {{ reasoning_effort | default('medium') }}"
ONLY_MAX = "{% if reasoning_effort == 'max' %}Think hard.{% endif %}{% if enable_thinking %}<think>{% endif %}"
FALLBACK_DISABLES = "{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'no_think' }}"


@pytest.mark.parametrize(
    ("source", "default", "expected"),
    [
        (STRICT, "xhigh", "low low medium xhigh xhigh xhigh"),
        (PRINTING, "medium", "low low medium high high high"),
        (ONLY_MAX, "medium", "medium medium medium medium max max"),
        (FALLBACK_DISABLES, None, "low low high high high high"),
    ],
    ids=["strict", "printing", "only-max", "fallback-disables"],
)
def test_an_effort_maps_to_the_nearest_level_of_the_template(source, default, expected):
    levels = detect_effort_levels(JinjaTemplate(source))

    assert [levels.select_nearest(effort) for effort in EFFORTS] == expected.split()
    assert levels.default == default


def test_a_template_that_reads_no_effort_has_no_levels():
    assert detect_effort_levels(JinjaTemplate("{# 'high' #}<think>")) == EffortLevels()


def test_an_unknown_effort_selects_the_default_and_none_disables_thinking():
    levels = detect_effort_levels(JinjaTemplate(STRICT))

    assert [levels.select_nearest(effort) for effort in ("persistent", "none", "LOW")] == [True, False, "low"]
