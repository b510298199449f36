"""Reads a batch's input file, and gives each line an id that is stable across runs."""

import hashlib
import io
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import webencodings

from puna.errors import RequestError
from puna.server.schemas.parsing import parse_json

ID_PREFIX = "batch_req_"


@dataclass(frozen=True, slots=True)
class InputLine:
    id: str
    number: int  # from 1, counting blank lines
    data: bytes
    is_plain_text: bool

    def parse_value(self) -> object:
        if not self.is_plain_text:
            return parse_json(self.data, "the line")
        try:
            return self.data.decode()
        except UnicodeDecodeError as error:
            raise RequestError(f"the line is not UTF-8 at byte {error.start}. Save the file as UTF-8.") from None


def read_input_lines(path: Path, settings_key: str) -> list[InputLine]:
    """Return the lines of `path` that are not blank. A `.txt` file has a prompt on each line, and any other has JSON.

    A line's id depends on its text and on `settings_key`, but not on its number, so editing one line affects no other.
    """
    try:
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", "surrogateescape")
    except OSError as error:
        raise RequestError(f"{path}: cannot read it: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        raise RequestError(f"{path}: invalid {error.encoding} at byte {error.start}. Save it as UTF-8.") from None
    is_plain_text = path.suffix.lower() == ".txt"
    occurrence_counts: Counter[bytes] = Counter()
    lines = []
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if not line.strip():
            continue
        data = line.removesuffix("\n").encode(errors="surrogateescape")
        occurrence_counts[data] += 1
        digest = hashlib.sha256(f"{settings_key} {is_plain_text} {occurrence_counts[data]} ".encode() + data)
        lines.append(InputLine(ID_PREFIX + digest.hexdigest()[:32], number, data, is_plain_text))
    if not lines:
        raise RequestError(f"{path} has no requests. Write one on each line.")
    return lines
