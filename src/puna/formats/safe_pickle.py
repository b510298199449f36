"""Parses a pickle as plain data. Imports and calls are recorded as `Global` and `Call`, and never executed."""

import pickletools
from dataclasses import dataclass
from io import BytesIO
from typing import Any

MAX_OPCODES = 5_000_000

_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "NONE"),
    *("BINUNICODE", "SHORT_BINUNICODE", "BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES"),
}
_TUPLE_SIZES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


@dataclass(frozen=True)
class Global:
    name: str  # `module.name`


@dataclass(eq=False)
class Call:
    function: Any
    arguments: Any


@dataclass(eq=False)
class PersistentId:
    """A reference to an object stored outside the pickle, such as a tensor's storage."""

    id: Any


def load(stream: BytesIO) -> Any:
    """Parse one pickle and leave `stream` at its end. Raise `ValueError` on malformed data or unsupported opcodes."""
    interpreter = _Interpreter()
    try:
        for opcode_count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
            if opcode_count > MAX_OPCODES:
                raise ValueError(f"its pickle exceeds the limit of {MAX_OPCODES:,} opcodes")
            interpreter.execute(opcode.name, argument)
        return interpreter.stack.pop()
    except LookupError, TypeError, AttributeError, OverflowError:
        raise ValueError("its pickle is malformed") from None


class _Interpreter:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def execute(self, name: str, argument: Any) -> None:
        stack = self.stack
        match name:
            case _ if name in _LITERALS:
                stack.append(argument)
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "MARK":
                self._marks.append(len(stack))
            case "TUPLE":
                stack.append(self._pop_to_mark())
            case _ if name in _TUPLE_SIZES:
                stack.append(self._pop(_TUPLE_SIZES[name]))
            case "NEWTRUE" | "NEWFALSE":
                stack.append(name == "NEWTRUE")
            case "EMPTY_DICT" | "EMPTY_LIST":
                stack.append({} if name == "EMPTY_DICT" else [])
            case "APPEND" | "APPENDS":
                items = self._pop(1) if name == "APPEND" else self._pop_to_mark()
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._pop(2) if name == "SETITEM" else self._pop_to_mark()
                if not all(isinstance(key, str | int) for key in items[::2]):
                    raise ValueError("its pickle has a dict key that is not a string or an integer")
                stack[-1].update(zip(map(str, items[::2]), items[1::2], strict=True))
            case "GLOBAL":
                stack.append(Global(argument.replace(" ", ".")))
            case "STACK_GLOBAL":
                stack.append(Global(".".join(self._pop(2))))
            case "REDUCE" | "NEWOBJ":
                function, arguments = self._pop(2)
                is_dict = function == Global("collections.OrderedDict") and arguments == ()
                stack.append({} if is_dict else Call(function, arguments))
            case "BUILD":
                stack.pop()  # the object's attributes, which for a state dict are only version numbers
            case "BINPERSID":
                stack.append(PersistentId(stack.pop()))
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise ValueError(f"its pickle uses the unsupported opcode {name}")

    def _pop(self, count: int) -> tuple[Any, ...]:
        return tuple(reversed([self.stack.pop() for _ in range(count)]))

    def _pop_to_mark(self) -> tuple[Any, ...]:
        return self._pop(len(self.stack) - self._marks.pop())
