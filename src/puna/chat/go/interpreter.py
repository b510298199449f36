"""Executes a parsed Go template under a `RenderBudget`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date, timedelta
from typing import Any

from puna.chat.go.functions import DATE_FUNCTIONS, FUNCTIONS, SHORT_CIRCUITS
from puna.chat.go.syntax import (
    Block,
    Constant,
    Function,
    Include,
    Jump,
    Lookup,
    Node,
    Operand,
    Pipeline,
    build_template_error,
)
from puna.chat.go.values import ExecutionError, Record, from_bytes, get_type_name, list_keys, to_bytes, to_text
from puna.chat.render_budget import RenderBudget


class Interpreter:
    def __init__(self, definitions: Mapping[str, Sequence[Node]], budget: RenderBudget, today: date) -> None:
        self._today = today
        self._definitions = definitions
        self._budget = budget
        self._output: list[str] = []
        self._output_size = 0
        self._scopes: list[dict[str, Any]] = []
        self._line = 1

    def run(self, nodes: Sequence[Node], data: Any) -> None:
        try:
            self._execute_template(nodes, data)
        except ExecutionError as error:
            raise build_template_error(self._line, str(error)) from error
        except RecursionError as error:
            raise build_template_error(self._line, "the template or its data is nested too deeply") from error

    def get_output(self) -> str:
        """Return the concatenated output of every `run` so far."""
        return to_bytes("".join(self._output)).decode(errors="replace")

    def _execute_template(self, nodes: Sequence[Node], data: Any) -> None:
        outer_scopes = self._scopes
        self._scopes = [{"$": data}]
        self._execute_nodes(nodes, data)
        self._scopes = outer_scopes

    def _execute_nodes(self, nodes: Sequence[Node], dot: Any) -> Jump | None:
        for node in nodes:
            if isinstance(node, str):
                self._write_text(node)
            elif isinstance(node, Pipeline):
                value = self._evaluate_pipeline(node, dot)
                if not node.variables:
                    self._write_text("<no value>" if value is None else to_text(value))
            elif isinstance(node, Block):
                self._scopes.append({})
                jump = self._execute_range(node, dot) if node.keyword == "range" else self._execute_branch(node, dot)
                self._scopes.pop()
                if jump:
                    return jump
            elif isinstance(node, Include):
                data = self._evaluate_pipeline(node.pipeline, dot)
                if node.name not in self._definitions:
                    raise ExecutionError(f'template "{node.name}" not defined')
                self._execute_template(self._definitions[node.name], data)
            else:
                return node
        return None

    def _write_text(self, text: str) -> None:
        self._output_size += len(text)
        self._budget.check_size(self._output_size)
        self._output.append(text)

    def _execute_branch(self, block: Block, dot: Any) -> Jump | None:
        value = self._evaluate_pipeline(block.pipeline, dot)
        if value:
            return self._execute_nodes(block.body, value if block.keyword == "with" else dot)
        return self._execute_nodes(block.else_body, dot)

    def _execute_range(self, block: Block, dot: Any) -> Jump | None:
        members = _iterate_range(self._evaluate_commands(block.pipeline, dot))
        is_empty = True
        for key, value in members:
            self._budget.count_step()
            self._scopes[-1].clear()
            self._assign_variables(block.pipeline, (key, value))
            is_empty = False
            jump = self._execute_nodes(block.body, value)
            if jump and jump.keyword == "break":
                break
        if is_empty:
            self._assign_variables(block.pipeline, (None, None))
        return self._execute_nodes(block.else_body, dot) if is_empty else None

    def _evaluate_pipeline(self, pipeline: Pipeline, dot: Any) -> Any:
        value = self._evaluate_commands(pipeline, dot)
        if pipeline.variables:
            self._assign_variables(pipeline, (value,))
        return value

    def _assign_variables(self, pipeline: Pipeline, values: Sequence[Any]) -> None:
        for name, value in zip(reversed(pipeline.variables), reversed(values), strict=False):
            scope = self._scopes[-1] if pipeline.is_declaration else self._find_scope(name)
            scope[name] = value

    def _find_scope(self, name: str) -> dict[str, Any]:
        for scope in self._scopes[::-1]:
            if name in scope:
                return scope
        raise ExecutionError(f'undefined variable "{name}"')

    def _evaluate_commands(self, pipeline: Pipeline, dot: Any) -> Any:
        self._line = pipeline.line
        piped: list[Operand] = []
        for first, *arguments in pipeline.commands:
            self._budget.count_step()
            if isinstance(first, Function):
                value = self._call_function(first.name, arguments + piped, dot)
            elif arguments:
                raise ExecutionError("only a function takes arguments")
            else:
                value = self._evaluate_operand(first, dot)
            piped = [Constant(value)]
        return value

    def _call_function(self, name: str, operands: Sequence[Operand], dot: Any) -> Any:
        if name in DATE_FUNCTIONS:
            return (self._today - timedelta(DATE_FUNCTIONS[name])).isoformat()
        if name in SHORT_CIRCUITS:
            if not operands:
                raise ExecutionError(f"wrong number of arguments for {name}")
            for operand in operands:
                value = self._evaluate_operand(operand, dot)
                if bool(value) == SHORT_CIRCUITS[name]:
                    break
            return value
        try:
            value = FUNCTIONS[name](*[self._evaluate_operand(operand, dot) for operand in operands])
        except TypeError as error:
            raise ExecutionError(f"wrong number of arguments for {name}") from error
        if isinstance(value, Iterator):
            # The round trip decodes a UTF-8 character whose bytes were in separate parts.
            return from_bytes(to_bytes(self._budget.join_text(value)))
        if isinstance(value, str):
            self._budget.reserve_size(len(value))
        return value

    def _evaluate_operand(self, operand: Operand, dot: Any) -> Any:
        if not isinstance(operand, Lookup):
            return operand.value if isinstance(operand, Constant) else self._call_function(operand.name, (), dot)
        subject = operand.subject
        if isinstance(subject, Pipeline):
            value = self._evaluate_pipeline(subject, dot)
        else:
            value = dot if subject == "." else self._find_scope(subject)[subject]
        for name in operand.fields:
            if isinstance(value, Record) and name in value.fields:
                value = value.fields[name]
            elif isinstance(value, dict):
                value = value.get(name)
            else:
                raise ExecutionError(f"can't evaluate field {name} in type {get_type_name(value)}")
        return value


def _iterate_range(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return ((key, value[key]) for key in list_keys(value))
    if isinstance(value, list) or value is None:
        return enumerate(value or ())
    if type(value) is int:
        return enumerate(range(value))
    raise ExecutionError(f"range can't iterate over {get_type_name(value)}")
