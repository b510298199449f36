"""Converts GBNF rules to Lark that matches the same language.

GBNF is matched character by character. llguidance first splits text into lexemes, greedily and without backtracking,
so `/[a-z]+/ "a"` never matches. Single-character lexemes are exact, but their masks are slow. Each lexeme therefore
starts as large as possible, and is expanded into its parts only if it could consume a byte that follows a lexeme.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress

from puna.engine.structured_output import lark
from puna.engine.structured_output.budget import check_budget
from puna.engine.structured_output.gbnf import (
    Alternation,
    CharacterSet,
    Concatenation,
    Node,
    Repetition,
    RuleReference,
    TokenSet,
)
from puna.errors import RequestError

_MAX_STEPS = 500_000
_MIN_WIDE_CLASS_BYTES = 64

ByteSet = int  # a bit set of the possible first bytes of a character, on which llguidance's lexer decides


def convert_gbnf_to_lark(rules: Mapping[str, Node]) -> str:
    try:
        return _LarkWriter(rules).write_grammar()
    except RecursionError:
        raise RequestError("the GBNF grammar's rules are nested too deeply. Flatten them.") from None


class _TooLargeError(Exception):
    """The lexeme analysis exceeded `_MAX_STEPS`."""


def _compute_first_bytes(ranges: tuple[tuple[int, int], ...]) -> ByteSet:
    byte_set = 0
    for low, high in ranges:
        byte_set |= (2 << chr(high).encode()[0]) - (1 << chr(low).encode()[0])
    return byte_set


class _LarkWriter:
    def __init__(self, rules: Mapping[str, Node]) -> None:
        self._rules = rules
        self._root = RuleReference("root")
        self._regular: dict[Node, bool] = {}
        self._expanded: set[Node] = set()
        self._lines: list[str] = []
        self._names: dict[tuple[Node, bool], str] = {}
        self._steps = 0

    def write_grammar(self) -> str:
        if not self._is_regular(self._root):
            nodes = list(self._walk_nodes(into_lexemes=True))
            follow_sets = self._compute_follow_sets(nodes)
            self._expanded.update(nodes)  # always exact; the fallback if the analysis exceeds its step limit
            with suppress(_TooLargeError):
                self._expanded = self._find_minimal_expansion(follow_sets)
        return "\n".join([f"start: {self._format_node(self._root, False)}", *self._lines])

    def get_children(self, node: Node) -> tuple[Node, ...]:
        check_budget()  # every traversal calls this
        match node:
            case Concatenation(parts) | Alternation(parts):
                return parts
            case Repetition(part):
                return (part,)
            case RuleReference(name):
                return (self._rules[name],)
        return ()

    def _is_regular(self, node: Node) -> bool:
        if node not in self._regular:
            self._regular[node] = False  # the result for a recursive reference to `node`
            self._regular[node] = not isinstance(node, TokenSet) and all(map(self._is_regular, self.get_children(node)))
        return self._regular[node]

    def _is_lexeme(self, node: Node, expanded: set[Node]) -> bool:
        return isinstance(node, CharacterSet) or (node not in expanded and self._is_regular(node))

    def _walk_nodes(self, into_lexemes: bool, expanded: set[Node] | None = None) -> Iterator[Node]:
        seen: set[Node] = {self._root}
        pending: list[Node] = [self._root]
        while pending:
            node = pending.pop()
            yield node
            if into_lexemes or not self._is_lexeme(node, expanded or set()):
                unseen = [part for part in self.get_children(node) if part not in seen]
                pending += unseen
                seen.update(unseen)

    def _compute_follow_sets(self, nodes: list[Node]) -> dict[Node, ByteSet]:
        """Return each node's FOLLOW set, by fixed-point iteration together with FIRST sets and nullability."""
        first_sets: dict[Node, ByteSet] = defaultdict(int)
        follow_sets: dict[Node, ByteSet] = defaultdict(int)
        nullable: set[Node] = set()
        previous_checksum = None
        while True:
            checksum = (sum(first_sets.values()), sum(follow_sets.values()), len(nullable))
            if checksum == previous_checksum:
                return follow_sets
            previous_checksum = checksum
            for node in reversed(nodes):
                parts = self.get_children(node)
                first_sets[node] |= _compute_first_bytes(node.ranges) if isinstance(node, CharacterSet) else 0
                for part in parts:
                    first_sets[node] |= first_sets[part]
                    if isinstance(node, Concatenation) and part not in nullable:
                        break
                combine = all if isinstance(node, Concatenation) else any
                if combine(part in nullable for part in parts) or (
                    isinstance(node, Repetition) and node.min_count == 0
                ):
                    nullable.add(node)
            for node in nodes:
                after = follow_sets[node] | (first_sets[node] if _is_loop(node) else 0)
                for part in reversed(self.get_children(node)):
                    follow_sets[part] |= after
                    if isinstance(node, Concatenation):
                        after = first_sets[part] | (after if part in nullable else 0)

    def _find_minimal_expansion(self, follow_sets: Mapping[Node, ByteSet]) -> set[Node]:
        expanded: set[Node] = set()
        while True:
            lexemes = [node for node in self._walk_nodes(False, expanded) if self._is_lexeme(node, expanded)]
            greedy = self._find_greedy_lexemes(lexemes, follow_sets)
            if not greedy:
                return expanded
            expanded |= greedy

    def _find_greedy_lexemes(self, lexemes: list[Node], follow_sets: Mapping[Node, ByteSet]) -> set[Node]:
        """Return the lexemes that can continue past a complete match, on a byte in that match's FOLLOW set."""
        automaton = _PositionAutomaton(self)
        starts = frozenset(position for lexeme in lexemes for position in automaton.add_lexeme(lexeme))
        greedy: set[Node] = set()
        seen = set()
        pending = [starts]
        while pending:
            for consumed in automaton.group_positions(pending.pop()):
                successors = frozenset(position for source in consumed for position in automaton.successors[source])
                self.count_steps(len(consumed) + len(successors))
                ended = {automaton.lexemes[position] for position in consumed if position in automaton.accepting}
                for ended_lexeme in ended:
                    extending = {
                        automaton.lexemes[position]
                        for position in successors
                        if automaton.first_bytes[position] & follow_sets[ended_lexeme]
                    }
                    greedy |= {node for node in extending if node is ended_lexeme or not self._is_free_text(node)}
                if successors not in seen:
                    seen.add(successors)
                    pending.append(successors)
        return greedy

    def _is_free_text(self, node: Node) -> bool:
        """Detect loops like a string's body, which overlap every other lexeme but rarely occur in the same position."""

        def is_wide(part: Node) -> bool:
            if isinstance(part, CharacterSet):
                return _compute_first_bytes(part.ranges).bit_count() > _MIN_WIDE_CLASS_BYTES
            return any(map(is_wide, self.get_children(part)))

        return _is_loop(node) and is_wide(node)

    def count_steps(self, step_count: int) -> None:
        self._steps += step_count
        if self._steps > _MAX_STEPS:
            raise _TooLargeError

    def _format_node(self, node: Node, in_lexeme: bool) -> str:
        if isinstance(node, CharacterSet | TokenSet):
            return _format_ranges(node)
        if not in_lexeme and self._is_lexeme(node, self._expanded):
            return self._define_rule(node, True)
        if isinstance(node, RuleReference):
            return self._define_rule(self._rules[node.name], in_lexeme)
        if isinstance(node, Concatenation) and in_lexeme:
            text = _get_literal_text(node)
            if text is not None:
                return lark.format_literal(text)
        parts = [self._format_node(part, in_lexeme) for part in self.get_children(node)]
        if isinstance(node, Repetition):
            return f"({parts[0]}){{{node.min_count},{'' if node.max_count is None else node.max_count}}}"
        return f"({(' | ' if isinstance(node, Alternation) else ' ').join(parts)})" if parts else '""'

    def _define_rule(self, node: Node, in_lexeme: bool) -> str:
        if (node, in_lexeme) not in self._names:
            name = self._names[node, in_lexeme] = f"{'T' if in_lexeme else 'r'}{len(self._names)}"
            self._lines.append(f"{name}: {self._format_node(node, in_lexeme)}")
        return self._names[node, in_lexeme]


class _PositionAutomaton:
    """A Glushkov automaton, with one position for each character set. Counted repetitions are treated as unbounded."""

    def __init__(self, writer: _LarkWriter) -> None:
        self._writer = writer
        self.first_bytes: list[ByteSet] = []
        self.lexemes: list[Node] = []
        self.successors: list[set[int]] = []
        self.accepting: set[int] = set()

    def add_lexeme(self, lexeme: Node) -> set[int]:
        first, last, _ = self._build_fragment(lexeme, lexeme)
        self.accepting |= last
        return first

    def group_positions(self, positions: frozenset[int]) -> Iterator[list[int]]:
        """Yield, for each class of input bytes, the subset of `positions` that can consume it."""
        byte_classes = [(1 << 256) - 1]
        for position_bytes in {self.first_bytes[position] for position in positions}:
            byte_classes = [
                byte_class
                for parent_class in byte_classes
                for byte_class in (parent_class & position_bytes, parent_class & ~position_bytes)
                if byte_class
            ]
        self._writer.count_steps(len(byte_classes) * len(positions) // 8)
        return (
            [position for position in positions if self.first_bytes[position] & byte_class]
            for byte_class in byte_classes
        )

    def _build_fragment(self, node: Node, lexeme: Node) -> tuple[set[int], set[int], bool]:
        """Return the first and last positions of `node`, and whether it is nullable."""
        self._writer.count_steps(1)
        if isinstance(node, CharacterSet):
            self.first_bytes.append(_compute_first_bytes(node.ranges))
            self.lexemes.append(lexeme)
            self.successors.append(set())
            return {len(self.successors) - 1}, {len(self.successors) - 1}, False
        first: set[int] = set()
        last: set[int] = set()
        nullable = not isinstance(node, Alternation)
        for part in self._writer.get_children(node):
            starts, ends, is_part_nullable = self._build_fragment(part, lexeme)
            if isinstance(node, Alternation):
                first = first | starts
                last = last | ends
                nullable = nullable or is_part_nullable
            else:
                self._link_positions(last, starts)
                first = first | starts if nullable else first
                last = last | ends if is_part_nullable else ends
                nullable = nullable and is_part_nullable
        if _is_loop(node):
            self._link_positions(last, first)
        return first, last, nullable or (isinstance(node, Repetition) and node.min_count == 0)

    def _link_positions(self, ends: set[int], starts: set[int]) -> None:
        self._writer.count_steps(len(ends) * len(starts))
        for position in ends:
            self.successors[position] |= starts


def _is_loop(node: Node) -> bool:
    return isinstance(node, Repetition) and node.max_count != 1


def _get_literal_text(node: Concatenation) -> str | None:
    codes = [part.ranges[0][0] for part in node.parts if isinstance(part, CharacterSet) and _is_single_character(part)]
    return "".join(map(chr, codes)) if len(codes) == len(node.parts) else None


def _is_single_character(node: CharacterSet) -> bool:
    return node.ranges[0][0] == node.ranges[-1][1]


def _format_ranges(node: CharacterSet | TokenSet) -> str:
    if isinstance(node, TokenSet):
        return f"<[{','.join(f'{low}-{high}' for low, high in node.ranges)}]>"
    return "/[" + "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in node.ranges) + "]/"
