"""A batch's output file. Records are appended as they complete, so that a killed run can resume."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec

from puna.errors import DiskError, RequestError
from puna.files import atomic_write
from puna.protocol import Json, encode_json
from puna.server.batch.input_file import ID_PREFIX, InputLine
from puna.store.locks import create_file_lock, try_acquire_lock

_RECORD_PREFIX = b'{"id":"' + ID_PREFIX.encode()


class _RecordStatus(msgspec.Struct):
    id: str
    line: int
    error: Json | None


class OutputFile:
    def __init__(self, path: Path, file: BinaryIO, lines: Sequence[InputLine]) -> None:
        self._path = path
        self._file = file
        self._lines = lines
        self._offsets: dict[str, int] = {}  # by record id. Error records of earlier runs are omitted, and so retried
        self._read_earlier_records()

    def list_pending_lines(self) -> list[InputLine]:
        return [line for line in self._lines if line.id not in self._offsets]

    def append_record(self, line: InputLine, fields: Json) -> None:
        offset = self._file.seek(0, os.SEEK_END)
        self._file.write(encode_json({"id": line.id, "line": line.number} | fields) + b"\n")
        self._file.flush()
        self._offsets[line.id] = offset

    def sort_records(self) -> None:
        """Atomically replace the file with one record for each line, in input order and with current line numbers."""
        mode = stat.S_IMODE(os.fstat(self._file.fileno()).st_mode)
        with atomic_write(self._path.resolve(), mode=mode) as sorted_file:
            for line in self._lines:
                self._file.seek(self._offsets[line.id])
                fields = msgspec.json.decode(self._file.readline(), type=dict[str, msgspec.Raw])
                sorted_file.write(encode_json(fields | {"line": line.number}) + b"\n")
            self._file.close()  # Windows cannot replace an open file

    def _read_earlier_records(self) -> None:
        """Index the successful records. The file is modified only if all of its content belongs to this batch."""
        line_ids = {line.id for line in self._lines}
        offset = self._file.seek(0)
        for number, data in enumerate(self._file, 1):
            if not data.endswith(b"\n") and _is_partial_record(data):
                self._file.truncate(offset)
                return
            record = self._decode_record(data, number) if data.strip() else None
            if record and record.error is None:
                if record.id not in line_ids:
                    raise RequestError(
                        f"{self._path}: line {number} is the result of another request, model or set of flags. "
                        "Repeat the earlier command to resume, or give a new output file."
                    )
                self._offsets[record.id] = offset
            offset += len(data)
            if not data.endswith(b"\n"):
                self._file.write(b"\n")
                return

    def _decode_record(self, data: bytes, number: int) -> _RecordStatus:
        try:
            record = msgspec.json.decode(data, type=_RecordStatus)
        except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
            record = None
        if record is None or not record.id.startswith(ID_PREFIX):
            raise RequestError(
                f"{self._path} exists, and its line {number} is not a record of `puna batch`. Give a new output file."
            )
        return record


def _is_partial_record(data: bytes) -> bool:
    """Return whether `data` is what an interrupted `append_record` leaves."""
    try:
        msgspec.json.decode(data, type=_RecordStatus)
    except msgspec.DecodeError, UnicodeDecodeError:
        return _RECORD_PREFIX.startswith(data[: len(_RECORD_PREFIX)])
    return False


@contextmanager
def open_output_file(path: Path, lines: Sequence[InputLine]) -> Iterator[OutputFile]:
    """Open or create `path`, under a lock that excludes other runs. An OSError in the block becomes a DiskError."""
    try:
        if path.exists() and not path.is_file():
            raise RequestError(f"{path} is not a regular file, which resumption needs. Give the path of a file.")
        path.open("ab").close()  # reports a missing directory, which the lock would create
        lock_path = Path(f"{path.resolve()}.lock")
        lock = create_file_lock(lock_path)
        if not try_acquire_lock(lock):
            raise RequestError(f"{path}: another `puna batch` is writing it. Wait for that, or give another file.")
        try:
            with path.open("a+b") as file:
                yield OutputFile(path, file, lines)
        finally:
            lock.release()
            lock_path.unlink(missing_ok=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise DiskError(
            f"{path}: cannot write it: {error.strerror}. Check the directory and its free space, then run this again."
        ) from error
