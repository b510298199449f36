"""Finds the reasoning effort levels of a chat template by rendering it, and maps a requested effort to one."""

from dataclasses import dataclass, replace

from puna.chat.conversation import Conversation, Template, TemplateError
from puna.protocol import Message

_SCALE = ("minimal", "low", "medium", "high", "xhigh", "max", "ultra")
_COMMON_LEVELS = ("low", "medium", "high")  # assumed for a template that prints any string, as gpt-oss's does
_ARBITRARY_LEVEL = "puna_probe"


@dataclass(frozen=True)
class EffortLevels:
    names: tuple[str, ...] = ()  # in ascending order
    default: str | None = None  # the level that renders the same prompt as `think=True`

    def select_nearest(self, effort: str) -> bool | str:
        """Return the `think` value for `effort`. A tie goes to the higher level. True is the template's default."""
        effort = effort.lower()
        if effort in ("none", "off", "false"):
            return False
        if effort not in _SCALE or not self.names:
            return True
        return min(reversed(self.names), key=lambda name: abs(_SCALE.index(name) - _SCALE.index(effort)))


def detect_effort_levels(template: Template) -> EffortLevels:
    """Return the levels that `template` names in its source and renders without an error."""
    conversation = Conversation((Message("user", "Hi"),))

    def render_prompt(think: bool | str) -> str | None:
        try:
            return template.render(replace(conversation, think=think))
        except TemplateError:
            return None

    default_prompt = render_prompt(True)
    prompts = {name: prompt for name in _SCALE if (prompt := render_prompt(name)) is not None}
    if set(prompts.values()) <= {default_prompt}:
        return EffortLevels()
    names = {name for name in prompts if f"'{name}'" in template.source or f'"{name}"' in template.source}
    if _ARBITRARY_LEVEL in (render_prompt(_ARBITRARY_LEVEL) or ""):
        names.update(_COMMON_LEVELS)
    # A template that tests only for "max" has one more level: its fallback branch, unless that disables thinking.
    known_prompts = {None, render_prompt(False), *(prompts.get(name) for name in names)}
    if prompts.get("medium") not in known_prompts:
        names.add("medium")
    levels = tuple(name for name in prompts if name in names)
    return EffortLevels(levels, next((name for name in levels if prompts[name] == default_prompt), None))
