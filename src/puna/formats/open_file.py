"""A model file that stays open, so that replacing or deleting its path does not affect reads."""

import os
import stat
import weakref
from pathlib import Path
from typing import BinaryIO

from puna.errors import ModelFileError
from puna.formats.file_version import report_opened_file
from puna.system import file_io


class OpenFile:
    """`read` and `read_into` are thread-safe. The descriptor is closed when the object is garbage-collected."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.descriptor = file_io.open_descriptor(path)
        except FileNotFoundError:
            raise ModelFileError(f"{path}: no such file. Check the path.") from None
        except OSError as error:
            raise self._make_read_error(error) from error
        weakref.finalize(self, os.close, self.descriptor)
        status = os.fstat(self.descriptor)
        if not stat.S_ISREG(status.st_mode):
            description = "a directory" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
            raise ModelFileError(
                f"{path}: this is {description}, and a file is needed. Give the path of the file itself."
            )
        self.size = status.st_size
        report_opened_file(path, status)

    def open_stream(self) -> BinaryIO:
        """Return a stream at offset 0. Any other read may move its position. Closing it keeps the descriptor open."""
        os.lseek(self.descriptor, 0, os.SEEK_SET)
        return open(self.descriptor, "rb", closefd=False)

    def read_into(self, offset: int, out: memoryview) -> None:
        while len(out):
            try:
                count = file_io.read_into(self.descriptor, out, offset)
            except OSError as error:
                raise self._make_read_error(error) from error
            if not count:
                raise ModelFileError(f"{self.path}: the file became shorter while it was being read. Try again.")
            offset += count
            out = out[count:]

    def read(self, offset: int, size: int) -> bytearray:
        """Read `size` bytes at `offset`, or fewer at the end of the file."""
        out = bytearray(max(0, min(size, self.size - offset)))
        self.read_into(offset, memoryview(out))
        return out

    def _make_read_error(self, error: OSError) -> ModelFileError:
        return ModelFileError(
            f"{self.path}: cannot read it: {error.strerror}. Check the path, its permissions and disk."
        )
