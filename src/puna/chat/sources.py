"""Selects a model's chat template and output format, without loading its tokenizer or weights."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from puna.chat import format_detection, formats
from puna.chat.conversation import Template, TemplateError
from puna.chat.derived_header import is_derived
from puna.chat.formats import OutputFormat
from puna.chat.renderers import RENDERERS
from puna.errors import UnsupportedError

if TYPE_CHECKING:
    from puna.store.resolved_model import ResolvedModel

_PASSTHROUGH = re.compile(r"\{\{-?\s*\.Prompt\s*-?\}\}")  # Ollama's default for a model with no template
_JINJA_SYNTAX = re.compile(r"\{%[-+]?\s*(?:for|if|set|macro)\b|\{\{-?\s*(?:messages|bos_token)\b")
_GO_SYNTAX = re.compile(r"\{\{-?\s*(?:[.$]|/\*|(?:range|if|with)\s+[.$]|end\s*-?\}\})")
_PARSERS = {
    "harmony": formats.HARMONY,
    "passthrough": OutputFormat(),
    "qwen3": OutputFormat(tool_calls=formats.HERMES),
    "qwen3-thinking": OutputFormat(thinking=formats.THINK, tool_calls=formats.HERMES),
    "qwen3-vl-instruct": OutputFormat(tool_calls=formats.HERMES),
    "qwen3-vl-thinking": OutputFormat(thinking=formats.THINK, tool_calls=formats.HERMES),
    "qwen3-coder": OutputFormat(tool_calls=formats.QWEN_XML),
    "qwen3.5": OutputFormat(thinking=formats.THINK, tool_calls=formats.QWEN_XML),
    "gemma4": OutputFormat(thinking=formats.GEMMA4_THINK, tool_calls=formats.GEMMA4),
    "gemma4-no-thinking": OutputFormat(tool_calls=formats.GEMMA4),
    "functiongemma": OutputFormat(tool_calls=formats.FUNCTION_GEMMA),
    "deepseek3": OutputFormat(thinking=formats.THINK, tool_calls=formats.DEEPSEEK_V31),
}


@dataclass(frozen=True, kw_only=True)
class TemplateSources:
    """`go`, `renderer` and `parser` are the Modelfile's TEMPLATE, RENDERER and PARSER.

    `jinja` is from the weights, or is a TEMPLATE that is written in Jinja.
    """

    go: str | None = None
    jinja: str | None = None
    jinja_for_tools: str | None = None
    renderer: str | None = None
    parser: str | None = None

    @classmethod
    def from_model(cls, resolved_model: ResolvedModel | None, metadata: Mapping[str, Any]) -> TemplateSources:
        def get_jinja_source(suffix: str) -> str | None:
            source = metadata.get(f"tokenizer.chat_template{suffix}")
            return source if isinstance(source, str) and source.strip() else None

        sources = cls(jinja=get_jinja_source(""), jinja_for_tools=get_jinja_source(".tool_use"))
        if resolved_model is None:
            return sources
        if is_jinja(resolved_model.template):
            return cls(jinja=resolved_model.template, parser=resolved_model.parser or None)
        renderer = resolved_model.renderer
        if renderer == "gemma4":  # only the small models have per-layer embeddings
            renderer += "-small" if metadata.get("gemma4.embedding_length_per_layer_input") else "-large"
        return replace(
            sources, go=resolved_model.template or None, renderer=renderer or None, parser=resolved_model.parser or None
        )

    @property
    def uses_go(self) -> bool:
        return bool(self.go) and not self.renderer and not (self.jinja and is_derived(self.go))


def is_jinja(source: str) -> bool:
    """Return whether the TEMPLATE `source` is written in Jinja rather than Go."""
    return _JINJA_SYNTAX.search(source) is not None and _GO_SYNTAX.search(source) is None


def validate_template(source: str) -> None:
    """Raise `TemplateError`, with the line number, if the TEMPLATE `source`, in Jinja or Go, is malformed."""
    select_template(TemplateSources(jinja=source) if is_jinja(source) else TemplateSources(go=source))


def select_template(sources: TemplateSources, special_tokens: Mapping[str, str] | None = None) -> Template | None:
    """Return the template with the highest precedence, or None for a model that only completes raw text."""
    if sources.go and sources.uses_go:
        from puna.chat.go.template import GoTemplate

        if is_jinja(sources.go):
            raise TemplateError(
                "template error: `template` is written in Jinja, but a request's template must be a Go template. "
                "To use Jinja, create a model with it as the TEMPLATE."
            )
        return None if _PASSTHROUGH.fullmatch(sources.go) else GoTemplate(sources.go)
    if sources.jinja:
        from puna.chat.jinja import JinjaTemplate

        return JinjaTemplate(sources.jinja, special_tokens, sources.jinja_for_tools or "")
    if sources.renderer and sources.renderer not in RENDERERS:
        raise UnsupportedError(
            f"The model specifies RENDERER {sources.renderer}, which puna does not implement, and its weights have no "
            "chat template. Import it from Hugging Face, or create it again with a TEMPLATE."
        )
    return RENDERERS[sources.renderer] if sources.renderer else None


def select_output_format(sources: TemplateSources, template: Template | None) -> OutputFormat:
    if sources.parser in _PARSERS:
        return _PARSERS[sources.parser]
    if template is None:
        return OutputFormat()
    output_format = format_detection.detect_output_format(template, is_exact=not sources.uses_go)
    if output_format.tool_calls is None and sources.uses_go and template.uses_variable("tools"):
        return replace(output_format, tool_calls=formats.LLAMA3, has_unknown_calls=False)  # as Ollama assumes
    return output_format


def list_capabilities(template: Template | None, output_format: OutputFormat) -> tuple[str, ...]:
    if template is None:
        return ()
    support = {
        "tools": output_format.tool_calls is not None,
        "insert": template.uses_variable("suffix"),
        "thinking": output_format.thinking is not None,
    }
    return tuple(name for name, is_supported in support.items() if is_supported)


@functools.lru_cache(maxsize=256)
def detect_capabilities(sources: TemplateSources) -> tuple[str, ...]:
    """Return which of `tools`, `insert` and `thinking` a model supports: none if its template is unusable."""
    try:
        template = select_template(sources, {"bos_token": "", "eos_token": ""})
    except TemplateError, UnsupportedError:
        return ()
    return list_capabilities(template, select_output_format(sources, template))
