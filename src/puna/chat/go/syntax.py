"""The lexer, parser and syntax tree of Go templates."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from puna.chat.conversation import TemplateError

MAX_NESTING_DEPTH = 100


@dataclass(frozen=True)
class Constant:
    value: Any


@dataclass(frozen=True)
class Function:
    name: str


@dataclass(frozen=True)
class Lookup:
    """`fields` of a variable, of dot (the name "."), or of a pipeline in parentheses."""

    subject: str | Pipeline
    fields: tuple[str, ...]


@dataclass(frozen=True)
class Pipeline:
    line: int
    commands: tuple[tuple[Operand, ...], ...]
    variables: tuple[str, ...] = ()
    is_declaration: bool = False


@dataclass(frozen=True)
class Block:
    keyword: str  # if, with or range
    pipeline: Pipeline
    body: tuple[Node, ...]
    else_body: tuple[Node, ...] = ()


@dataclass(frozen=True)
class Include:
    name: str
    pipeline: Pipeline


@dataclass(frozen=True)
class Jump:
    keyword: str  # break or continue


Operand = Constant | Function | Lookup
Node = str | Pipeline | Block | Include | Jump


@dataclass
class Tree:
    body: tuple[Node, ...] = ()
    definitions: dict[str, tuple[Node, ...]] = field(default_factory=dict)
    field_names: set[str] = field(default_factory=set)  # every field that the template reads, in lowercase


class _Token(NamedTuple):
    kind: str
    text: str
    line: int


_WHITESPACE = " \t\r\n"
_ACTION_START = re.compile(r"\{\{(-[ \t\r\n])?")
_COMMENT = re.compile(r"/\*.*?\*/", re.DOTALL)
_ACTION_END = re.compile(r"([ \t\r\n]-)?\}\}")
_ACTION_TOKEN = re.compile(
    r"""(?P<space>[ \t\r\n])
    |(?P<quoted>"(?:[^"\\\n]|\\.)*"|`[^`]*`|'(?:[^'\\\n]|\\.)+')
    |(?P<number>[-+]?\.?\d(?:[eEpP][-+]|[\w.])*)
    |(?P<variable>\$\w*(?:\.\w+)*)
    |(?P<fields>(?:\.\w+)+|\.)
    |(?P<word>\w+)
    |(?P<sign>:=|[=,|(]|\)(?:\.\w+)*)""",
    re.VERBOSE,
)
_ESCAPE = re.compile(rb"\\(x[0-9a-fA-F]{2}|[0-3][0-7]{2}|u[0-9a-fA-F]{4}|U00[01][0-9a-fA-F]{5}|.)")
_LETTER_ESCAPES = dict(zip(b"abfnrtv\\\"'", b"\a\b\f\n\r\t\v\\\"'", strict=True))
_CONSTANTS = {"true": True, "false": False, "nil": None}


def build_template_error(line: int, cause: str) -> TemplateError:
    return TemplateError(f"template error: line {line}: {cause}")


def parse_template(source: str, functions: Collection[str]) -> Tree:
    return _Parser(source, functions).parse_tree()


def _tokenize(source: str) -> Iterator[_Token]:
    position = 0
    line = 1
    trims_next_text = False
    while True:
        opening = _ACTION_START.search(source, position)
        text = source[position : opening.start() if opening else None]
        line += text.count("\n")
        if trims_next_text:
            text = text.lstrip(_WHITESPACE)
        if opening and opening[1]:
            text = text.rstrip(_WHITESPACE)
        if text:
            yield _Token("text", text, line)
        if opening is None:
            yield _Token("last", "the end of the template", line)
            return
        comment = _COMMENT.match(source, opening.end())
        position = (comment or opening).end()
        if not comment:
            yield _Token("open", "{{", line)
        line += source.count("\n", opening.start(), position)
        while not (closing := _ACTION_END.match(source, position)):
            match = None if comment else _ACTION_TOKEN.match(source, position)
            if match is None:
                excerpt = source[position : position + 12] or "the end"
                raise build_template_error(line, f"expected }}}} but found {excerpt!r}")
            if match.lastgroup != "space":
                yield _Token(str(match.lastgroup), match[0], line)
            position = match.end()
            line += match[0].count("\n")
        if not comment:
            yield _Token("close", "}}", line)
        position = closing.end()
        line += closing[0].count("\n")
        trims_next_text = bool(closing[1])


class _Parser:
    def __init__(self, source: str, functions: Collection[str]) -> None:
        self._tokens = list(_tokenize(source))[::-1]  # a stack: the next token is last
        self._functions = functions
        self._tree = Tree()
        self._variables = ["$"]
        self._loop_depth = self._depth = 0

    def parse_tree(self) -> Tree:
        self._tree.body, terminator = self._parse_nodes()
        if terminator.kind != "last":
            raise build_template_error(terminator.line, f"unexpected {{{{{terminator.text}}}}}")
        return self._tree

    def _parse_nodes(self) -> tuple[tuple[Node, ...], _Token]:
        """Parse up to `end`, `else` or the end of the source. Return the nodes and that terminator."""
        nodes: list[Node] = []
        while (token := self._tokens.pop()).kind != "last":
            if token.kind == "text":
                nodes.append(token.text)
                continue
            token = self._tokens.pop()
            if token.text in ("end", "else"):
                break
            node = self._parse_action(token)
            if node is not None:
                nodes.append(node)
        return tuple(nodes), token

    def _parse_action(self, token: _Token) -> Node | None:
        if token.text in ("if", "with", "range"):
            return self._parse_block(token)
        if token.text in ("break", "continue"):
            if not self._loop_depth:
                raise build_template_error(token.line, f"{{{{{token.text}}}}} outside {{{{range}}}}")
            self._expect("}}")
            return Jump(token.text)
        if token.text not in ("define", "template", "block"):
            self._tokens.append(token)
            return self._parse_pipeline("}}")
        name = self._tokens.pop()
        if name.kind != "quoted":
            raise build_template_error(name.line, f"{token.text} needs a name in quotes")
        argument = Pipeline(token.line, ((Constant(None),),)) if self._accept("}}") else self._parse_pipeline("}}")
        include = Include(str(_unquote(name)), argument)
        if token.text != "template":
            outer_state = (self._variables, self._loop_depth)
            self._variables = ["$"]
            self._loop_depth = 0
            self._increase_depth(token)
            self._tree.definitions[include.name], terminator = self._parse_nodes()
            self._expect_end(token, terminator)
            self._depth -= 1
            self._variables, self._loop_depth = outer_state
        return None if token.text == "define" else include

    def _parse_block(self, keyword: _Token) -> Block:
        self._increase_depth(keyword)
        variable_count = len(self._variables)
        is_loop = keyword.text == "range"
        pipeline = self._parse_pipeline("}}", max_variables=1 + is_loop)
        self._loop_depth += is_loop
        body, terminator = self._parse_nodes()
        self._loop_depth -= is_loop
        else_body: tuple[Node, ...] = ()
        if terminator.text == "else" and not is_loop and self._tokens[-1].text == keyword.text:
            else_body = (self._parse_block(self._tokens.pop()),)
        else:
            if terminator.text == "else":
                self._expect("}}")
                else_body, terminator = self._parse_nodes()
            self._expect_end(keyword, terminator)
        del self._variables[variable_count:]
        self._depth -= 1
        return Block(keyword.text, pipeline, body, else_body)

    def _expect_end(self, keyword: _Token, terminator: _Token) -> None:
        if terminator.text != "end":
            raise build_template_error(
                keyword.line, f"{{{{{keyword.text}}}}} has no {{{{end}}}} before {terminator.text}"
            )
        self._expect("}}")

    def _parse_pipeline(self, closer: str, max_variables: int = 1) -> Pipeline:
        line = self._tokens[-1].line
        variables = []
        is_declaration = False
        while self._tokens[-1].kind == "variable" and self._tokens[-2].text in (",", ":=", "="):
            variables.append(self._tokens.pop().text)
            operator = self._tokens.pop().text
            is_declaration = operator == ":="
            if len(variables) + (operator == ",") > max_variables:
                raise build_template_error(line, "too many variables are declared at once")
        commands = [self._parse_command()]
        while self._accept("|"):
            commands.append(self._parse_command())
            if not isinstance(commands[-1][0], Function):
                raise build_template_error(line, "only a function can follow |")
        if closer:
            self._expect(closer)
        if is_declaration:
            self._variables += variables
        for name in variables:
            self._require_variable(name, line)
        return Pipeline(line, tuple(commands), tuple(variables), is_declaration)

    def _parse_command(self) -> tuple[Operand, ...]:
        operands = [self._parse_operand(self._tokens.pop())]
        while self._tokens[-1].text not in ("}}", "|") and not self._tokens[-1].text.startswith(")"):
            operands.append(self._parse_operand(self._tokens.pop()))
        return tuple(operands)

    def _parse_operand(self, token: _Token) -> Operand:
        subject: str | Pipeline
        if token.kind == "quoted":
            return Constant(_unquote(token))
        if token.kind == "number":
            return Constant(_parse_number(token))
        if token.text in _CONSTANTS:
            return Constant(_CONSTANTS[token.text])
        if token.kind == "word":
            if token.text not in self._functions:
                raise build_template_error(token.line, f'function "{token.text}" not defined')
            return Function(token.text)
        if token.text == "(":
            self._increase_depth(token)
            subject = self._parse_pipeline("")
            token = self._tokens.pop()
            self._depth -= 1
            if not token.text.startswith(")"):
                raise build_template_error(token.line, "a parenthesis is not closed")
        elif token.kind == "variable":
            subject = token.text.partition(".")[0]
            self._require_variable(subject, token.line)
        elif token.kind == "fields":
            subject = "."
        else:
            raise build_template_error(token.line, f"expected a value but found {token.text}")
        fields = tuple(filter(None, token.text.split(".")[1:]))
        self._tree.field_names.update(map(str.lower, fields))
        return Lookup(subject, fields)

    def _require_variable(self, name: str, line: int) -> None:
        if name not in self._variables:
            raise build_template_error(line, f'undefined variable "{name}"')

    def _increase_depth(self, token: _Token) -> None:
        self._depth += 1
        if self._depth > MAX_NESTING_DEPTH:
            raise build_template_error(token.line, f"the template is nested more than {MAX_NESTING_DEPTH} deep")

    def _accept(self, text: str) -> bool:
        if self._tokens[-1].text != text:
            return False
        self._tokens.pop()
        return True

    def _expect(self, text: str) -> None:
        if not self._accept(text):
            raise build_template_error(self._tokens[-1].line, f"expected {text} but found {self._tokens[-1].text}")


def _unquote(token: _Token) -> str | int:
    def unescape(match: re.Match[bytes]) -> bytes:
        code = match[1]
        if len(code) == 1:
            return bytes([_LETTER_ESCAPES[code[0]]])
        if code[:1] in b"uU":
            return chr(int(code[1:], 16)).encode()
        return bytes([int(code[1:], 16) if code[:1] == b"x" else int(code, 8)])

    if token.text[0] == "`":
        return token.text[1:-1].replace("\r", "")
    try:
        text = _ESCAPE.sub(unescape, token.text[1:-1].encode()).decode(errors="surrogateescape")
        return text if token.text[0] == '"' else ord(text)
    except (KeyError, TypeError, ValueError) as error:
        raise build_template_error(token.line, f"malformed quoted text {token.text}") from error


def _parse_number(token: _Token) -> int | float:
    text = token.text
    try:
        if len(text) <= 64 and re.fullmatch(r"[-+]?(0[xXbBoO]\w+|[\d_]+)", text):
            return int(text, 8 if re.match(r"[-+]?0\d", text) else 0)
        return float(text)
    except ValueError as error:
        raise build_template_error(token.line, f"malformed number {text}") from error
