"""Chat templates (Jinja, Go and built-in renderers), and streaming parsers for thinking and tool calls.

Jinja is imported lazily, only for a model that has a Jinja template.
"""

from puna.chat.chat import ChatFormatter, Prompt
from puna.chat.conversation import TemplateError
from puna.chat.parser import OutputParser
from puna.chat.sources import TemplateSources, detect_capabilities, is_jinja, validate_template

__all__ = [
    "ChatFormatter",
    "OutputParser",
    "Prompt",
    "TemplateError",
    "TemplateSources",
    "detect_capabilities",
    "is_jinja",
    "validate_template",
]
