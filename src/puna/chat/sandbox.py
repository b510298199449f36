"""A sandboxed Jinja environment that produces the same output as transformers, under a `RenderBudget`."""

import functools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from puna.chat.conversation import TemplateError
from puna.chat.render_budget import RenderBudget

_budget: ContextVar[RenderBudget] = ContextVar("budget")

_MAX_INTEGER_BITS = 4096
_PADDING_OPERATIONS = frozenset({"center", "ljust", "rjust", "zfill", "batch", "slice"})
# No chat template needs these, and their cost cannot be bounded in advance.
_UNBOUNDED_OPERATIONS = frozenset(
    {"expandtabs", "translate", "to_bytes", "format_map", "wordwrap", "urlize", "pprint", "lipsum"}
)


class RaisedTemplateError(TemplateError):
    """The template called `raise_exception`."""


def compile_template(source: str) -> jinja2.Template:
    environment = _get_environment()
    tree = _BudgetInstrumenter().visit(environment.parse(source))
    return environment.from_string(tree.set_environment(environment))


def format_time(time: datetime, pattern: str) -> str:
    """Like `strftime`, with the unpadded numbers of glibc, such as `%-d`, on every system."""

    def expand_directive(match: re.Match[str]) -> str:
        return str(int(time.strftime(f"%{match[1]}"))) if match[1] else match[0]

    return time.strftime(re.sub("%%|%-([dHIjmMSy])", expand_directive, pattern))


def render_template(template: jinja2.Template, variables: dict[str, Any], now: datetime) -> str:
    def strftime_now(pattern: str) -> str:
        _reserve_format_size(pattern, ())
        return format_time(now, pattern)

    token = _budget.set(RenderBudget(variables))
    try:
        return template.render(variables, strftime_now=strftime_now)
    finally:
        _budget.reset(token)


def _charge_value(value: Any) -> Any:
    budget = _budget.get()
    budget.reserve_size(budget.measure_size(value))
    return value


def _count_steps(items: Iterable[Any]) -> Iterator[Any]:
    budget = _budget.get()
    for item in items:
        budget.count_step()
        yield item


def _concatenate(parts: Iterable[str]) -> str:
    return _budget.get().join_text(parts)


def _reserve_result_size(name: str, subject: Any, arguments: Sequence[Any]) -> None:
    """Charge an estimate of the result size before running an operation whose output can far exceed its inputs."""
    budget = _budget.get()
    numbers = [abs(value) for value in arguments if isinstance(value, int)]
    text_lengths = [len(value) for value in arguments if isinstance(value, str | bytes)]
    if name in _PADDING_OPERATIONS:
        budget.reserve_size(max(numbers, default=0))
    elif name == "round":
        budget.reserve_size(max(numbers, default=0) ** 2)
    elif name == "indent":
        budget.reserve_size(len(str(subject).splitlines()) * max(numbers + text_lengths, default=0))
    elif name == "replace" and len(arguments) > 1:
        text: Any = subject if isinstance(subject, str | bytes) else str(subject)
        old = arguments[0] if type(arguments[0]) is type(text) else text[:0]
        budget.reserve_size(text.count(old) * max(map(budget.measure_size, arguments)))
    elif name == "join":
        budget.reserve_size(len(subject) * max(map(budget.measure_size, arguments), default=0))
    elif name == "format":
        _reserve_format_size(str(subject), arguments)
    elif name in ("sum", "fromkeys"):
        budget.reserve_size(len(subject) * budget.measure_size(arguments))


def _reserve_format_size(pattern: str, arguments: Sequence[Any]) -> None:
    budget = _budget.get()
    fields = re.findall(r"%(?:\([^)]*\))?([-+#*. \d]*)|\{[^:{}]*([^}]*)", pattern)
    specifications = " ".join(map("".join, fields))
    if "*" in specifications or "{" in specifications:
        raise TemplateError("template error: a width in a format string must be written as a number.")
    widths = sum(int(width[:18]) for width in re.findall(r"[1-9]\d*", specifications))
    budget.reserve_size(widths + len(fields) * max(map(budget.measure_size, arguments), default=0))


def _wrap_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    # Some filters receive Jinja's context or environment as their first argument.
    subject_index = int(hasattr(function, "jinja_pass_arg"))

    @functools.wraps(function)
    def call_with_budget(*positional: Any, **keywords: Any) -> Any:
        arguments = list(positional)
        if name in ("join", "sum"):
            arguments[subject_index] = _charge_value(list(_count_steps(arguments[subject_index])))
        _reserve_result_size(name, arguments[subject_index], [*arguments[subject_index + 1 :], *keywords.values()])
        return _charge_value(function(*arguments, **keywords))

    return call_with_budget


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    if isinstance(indent, int):
        _budget.get().reserve_size(indent * 1000)  # the encoder multiplies `indent` by the nesting depth
    value = _charge_value(list(_count_steps(value))) if isinstance(value, Iterator) else value
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    if indent is None and separators is None:
        return encoder.encode(value)
    return _concatenate(encoder.iterencode(value))


def _raise_exception(message: Any) -> NoReturn:
    raise RaisedTemplateError(f"template error: {message}")


class _OpaqueNamespace(Namespace):
    """A namespace whose repr omits its members. It is the only mutable value, so its size cannot be cached."""

    def __repr__(self) -> str:
        return "<Namespace>"


class _GenerationTag(Extension):
    """`{% generation %}`, which marks assistant tokens for training. It renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _BudgetInstrumenter(NodeTransformer):
    """Wraps loops, concatenations, literals and slices in budget filters. Jinja's sandbox does not intercept them."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _apply_filter("_count_steps", node.iter)
        elif isinstance(node, nodes.Concat):
            return _apply_filter("_concatenate", nodes.List(node.nodes, lineno=node.lineno))
        is_literal = isinstance(node, nodes.List | nodes.Dict) or (isinstance(node, nodes.Tuple) and node.ctx == "load")
        is_slice = isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        return _apply_filter("_charge_value", node) if is_literal or is_slice else node


def _apply_filter(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})
    concat = staticmethod(_concatenate)

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Fast path: most lookups are of plain data, which needs none of the sandbox's checks.
        if type(obj) is dict and attribute in obj and not hasattr(dict, attribute):
            return obj[attribute]
        if type(obj) is _OpaqueNamespace and attribute[0] != "_":
            value = getattr(obj, attribute, None)
            if value is not None:
                return value
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return attr not in _UNBOUNDED_OPERATIONS and super().is_safe_attribute(obj, attr, value)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        formatter = super().wrap_str_format(value)
        if formatter is None:
            return None

        def call_with_budget(*arguments: Any, **keywords: Any) -> str:
            _reserve_format_size(value.__self__, [*arguments, *keywords.values()])
            return formatter(*arguments, **keywords)

        return call_with_budget

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        name = getattr(function, "__name__", "")
        subject = getattr(function, "__self__", None)
        positional = [*arguments, *(value for key, value in keywords.items() if not key.startswith("_"))]
        if name in ("join", "fromkeys") and arguments:
            arguments = (list(_count_steps(arguments[0])), *arguments[1:])
            # The iterable determines the result size, so it takes the role of the subject.
            positional = [subject, *arguments[1:]]
            subject = arguments[0]
        _reserve_result_size(name, subject, positional)
        return _charge_value(super().call(context, function, *arguments, **keywords))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_INTEGER_BITS:
                raise TemplateError("template error: the template computes a number that is too large.")
        elif operator == "*" and (isinstance(left, int) or isinstance(right, int)):
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            budget.reserve_size(0 if isinstance(repeated, float) else max(count, 0) * budget.measure_size(repeated))
        elif operator == "%" and isinstance(left, str | bytes):
            _reserve_format_size(str(left), right if isinstance(right, tuple) else [right])
        return _charge_value(super().call_binop(context, operator, left, right))


@functools.cache
def _get_environment() -> _Environment:
    environment = _Environment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[_GenerationTag, loopcontrols],
        optimized=False,
        # A `finalize` that takes the context disables constant folding, which would bypass the budget.
        finalize=jinja2.pass_context(lambda _, value: _charge_value(value)),
    )
    filters = environment.filters | {"tojson": _to_json}
    environment.filters = {name: _wrap_filter(name, filters[name]) for name in filters.keys() - _UNBOUNDED_OPERATIONS}
    environment.filters |= {
        "_charge_value": _charge_value,
        "_count_steps": _count_steps,
        "_concatenate": lambda parts: _concatenate(map(str, parts)),
    }
    del environment.globals["lipsum"]
    environment.globals |= {"raise_exception": _raise_exception, "namespace": _OpaqueNamespace}
    return environment
