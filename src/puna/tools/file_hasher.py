"""Computes the SHA-256 of files in background threads, once per file."""

from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

from puna.store.store import compute_file_digest
from puna.system import count_usable_cores


class FileHasher:
    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(min(count_usable_cores(), 4))
        self._futures: dict[Path, Future[str]] = {}
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        self._pool.shutdown(cancel_futures=True)

    def submit(self, path: Path) -> Future[str]:
        real_path = path.resolve()
        if real_path not in self._futures:
            self._futures[real_path] = self._pool.submit(compute_file_digest, real_path, self._raise_if_closed)
        return self._futures[real_path]

    def get_sha256(self, path: Path) -> str:
        """Wait for the digest of `path`, and return it in hex, without the `sha256:` prefix."""
        return self.submit(path).result().removeprefix("sha256:")

    def _raise_if_closed(self, _: int) -> None:
        if self._is_closed:
            raise CancelledError
