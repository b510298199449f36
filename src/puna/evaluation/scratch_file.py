"""Anonymous temporary files for intermediate results that are too large for memory."""

import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO

from puna import settings
from puna.store.writer import require_disk_space


def open_scratch_file(size: int, description: str) -> IO[bytes]:
    """Return a file with space for `size` bytes, which is deleted when it is closed or the process ends."""
    # The system's temporary directory is the second choice, because it is often in memory.
    directory = settings.get_cache_directory()
    remedy = "set PUNA_CACHE to a directory on another disk"
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
        require_disk_space(directory, size, description, remedy)
        return tempfile.TemporaryFile(dir=directory)
    require_disk_space(Path(tempfile.gettempdir()), size, description, remedy)
    return tempfile.TemporaryFile()
