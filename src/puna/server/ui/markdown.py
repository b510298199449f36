"""Parses CommonMark, with tables, strikethrough and bare links, to a tree from which the page builds DOM nodes.

A node is a string, or a dict with `tag`, `children` and any of `href`, `title`, `start`, `align`, `language` and
`kind`. No HTML is produced: raw HTML stays text, and an image becomes a link, so that the page fetches nothing.
"""

import re
import time
from collections.abc import Iterable
from functools import lru_cache

from markdown_it import MarkdownIt
from markdown_it.common.utils import unescapeAll
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from pygments import token as token_types
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

from puna.errors import RequestError
from puna.protocol import Json

Node = str | Json

_MAX_DEPTH = 100  # deeper emphasis is merged into its parent
_MAX_LINK_CHARACTERS = 1_000_000  # in total: each use of a link reference repeats its URL and title
_MAX_TOKEN_COUNT = 100_000  # a table's short rows are padded, so 1,600 characters can make 200,000 tokens
_PARSE_CPU_SECONDS = 2.0  # for one text
_LINK_SCHEME = re.compile(r"https?://|mailto:", re.IGNORECASE)
# A regex match holds the GIL, and some lexers are superlinear. Code beyond these limits is not highlighted.
_MAX_HIGHLIGHTED_LENGTH = 20_000
_MAX_HIGHLIGHTED_LINE_LENGTH = 500
_LONG_WHITESPACE_RUN = re.compile(r"\s{200}")
_HIGHLIGHT_CPU_SECONDS = 0.5  # for one text
_LANGUAGES = frozenset({
    "bash", "c", "cmake", "console", "cpp", "csharp", "css", "cuda", "dart", "diff", "docker", "elixir", "go",
    "haskell", "html", "ini", "java", "javascript", "json", "jsx", "julia", "kotlin", "lua", "make", "php",
    "powershell", "pycon", "python", "ruby", "rust", "scala", "splus", "sql", "swift", "toml", "tsx", "typescript",
    "xml", "yaml", "zig",
})  # fmt: skip
# The first matching type applies.
_KINDS_BY_TOKEN_TYPE = {
    token_types.Comment.Preproc: "keyword",
    token_types.Comment: "comment",
    token_types.Keyword: "keyword",
    token_types.Operator.Word: "keyword",
    token_types.String: "string",
    token_types.Number: "number",
    token_types.Name.Builtin: "name",
    token_types.Name.Class: "name",
    token_types.Name.Decorator: "name",
    token_types.Name.Function: "name",
    token_types.Name.Tag: "name",
    token_types.Generic.Inserted: "inserted",
    token_types.Generic.Deleted: "deleted",
}


class _Parser(MarkdownIt):
    def __init__(self) -> None:
        super().__init__("js-default", {"linkify": True})
        assert self.linkify is not None
        self.linkify.set({"fuzzy_link": False, "fuzzy_email": False})  # `setup.py` is not a domain
        self._deadline = time.thread_time() + _PARSE_CPU_SECONDS
        # With `alt`, the rule also runs for each further line of a table, quote, list or paragraph.
        parent_rules = ["paragraph", "reference", "blockquote", "list"]
        self.block.ruler.before("table", "limits", self._check_limits, {"alt": parent_rules})
        self.inline.ruler.before("text", "limits", self._check_limits)

    def _check_limits(self, state: StateBlock | StateInline, *_: object) -> bool:
        """A parser rule that never matches."""
        if len(state.tokens) > _MAX_TOKEN_COUNT:
            raise RequestError(f"`text` exceeds {_MAX_TOKEN_COUNT:,} Markdown tokens. Send less markup.")
        if time.thread_time() > self._deadline:
            raise RequestError(f"parsing `text` exceeds {_PARSE_CPU_SECONDS:g} seconds of CPU time. Send less markup.")
        return False

    def validateLink(self, url: str) -> bool:
        return _LINK_SCHEME.match(url) is not None


def parse_markdown(text: str) -> list[Node]:
    builder = _TreeBuilder()
    builder.add_tokens(_Parser().parse(text))  # not shared between threads, since linkify keeps state
    return builder.root


class _TreeBuilder:
    def __init__(self) -> None:
        self.root: list[Node] = []
        self._open_lists = [self.root]  # the children of each open element
        self._link_character_count = 0
        self._highlight_deadline = time.thread_time() + _HIGHLIGHT_CPU_SECONDS

    def add_tokens(self, tokens: Iterable[Token]) -> None:
        for token in tokens:
            if token.hidden:  # a paragraph in a tight list
                continue
            if token.nesting > 0:
                self._open_element(token)
            elif token.nesting < 0:
                self._open_lists.pop()
            else:
                self._add_leaf(token)

    def _open_element(self, token: Token) -> None:
        children = self._open_lists[-1]
        if len(self._open_lists) <= _MAX_DEPTH:
            children = []
            self._open_lists[-1].append({"tag": token.tag, **self._read_attributes(token), "children": children})
        self._open_lists.append(children)

    def _read_attributes(self, token: Token) -> Json:
        attributes: Json = {name: token.attrs[name] for name in ("href", "title", "start") if name in token.attrs}
        if "src" in token.attrs:
            attributes["href"] = token.attrs["src"]
        if "style" in token.attrs:
            attributes["align"] = str(token.attrs["style"]).removeprefix("text-align:")
        self._link_character_count += len(attributes.get("href", "")) + len(attributes.get("title", ""))
        if self._link_character_count > _MAX_LINK_CHARACTERS:
            raise RequestError(f"the links in `text` exceed {_MAX_LINK_CHARACTERS:,} characters. Send fewer links.")
        return attributes

    def _add_leaf(self, token: Token) -> None:
        siblings = self._open_lists[-1]
        match token.type:
            case "inline":
                self.add_tokens(token.children or ())
            case "fence" | "code_block":
                siblings.append(self._build_code_block(token))
            case "code_inline":
                siblings.append({"tag": "code", "children": [token.content]})
            case "image":
                attributes = self._read_attributes(token)
                siblings.append({"tag": "a", **attributes, "children": [token.content or attributes["href"]]})
            case "hardbreak" | "hr":
                siblings.append({"tag": token.tag, "children": []})
            case "softbreak":
                siblings.append("\n")
            case _ if token.content:
                siblings.append(token.content)

    def _build_code_block(self, token: Token) -> Json:
        language = next(iter(unescapeAll(token.info).split()), "")
        code = token.content.removesuffix("\n")
        return {"tag": "pre", "language": language, "children": self._highlight_code(code, language) or [code]}

    def _highlight_code(self, code: str, language: str) -> list[Node] | None:
        """Return None if `language` is unknown, or `code` exceeds a limit."""
        if len(code) > _MAX_HIGHLIGHTED_LENGTH or time.thread_time() > self._highlight_deadline:
            return None
        if max(map(len, code.split("\n"))) > _MAX_HIGHLIGHTED_LINE_LENGTH or _LONG_WHITESPACE_RUN.search(code):
            return None
        lexer = _find_lexer(language[:40])
        if lexer is None:
            return None
        nodes: list[Node] = []
        offset = 0
        for token_type, text in lexer.get_tokens(f"{code}\n"):  # lexers expect a final newline
            text = text[: len(code) - offset]
            # A lexer may normalize its input, and the copy button must yield the original.
            if time.thread_time() > self._highlight_deadline or not code.startswith(text, offset):
                return None
            offset += len(text)
            kind = next((kind for parent, kind in _KINDS_BY_TOKEN_TYPE.items() if token_type in parent), None)
            if text:
                nodes.append({"tag": "span", "kind": kind, "children": [text]} if kind else text)
        return nodes if offset == len(code) else None


@lru_cache(maxsize=256)
def _find_lexer(language: str) -> Lexer | None:
    try:
        lexer = get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return None
    return None if _LANGUAGES.isdisjoint(lexer.aliases) else lexer
