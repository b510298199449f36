"""A remote file as a seekable stream, read with HTTP range requests."""

import os
from typing import BinaryIO

from puna.registry import http
from puna.registry.download import READ_BYTES, RemoteBlob


class RangeReader:
    """If `mirror` is given, each range that is read is also written to it at the same offset."""

    def __init__(self, remote: RemoteBlob, mirror: BinaryIO | None = None) -> None:
        self._remote = remote
        self._mirror = mirror
        self._offset = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._offset = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._offset, os.SEEK_END: self._remote.size}[whence]
        return self._offset

    def read(self, size: int, /) -> bytes:
        requested = range(self._offset, min(self._offset + size, self._remote.size))
        data = http.call_with_retries(lambda: self._fetch_range(requested)) if requested else b""
        if self._mirror:
            self._mirror.seek(self._offset)
            self._mirror.write(data)
        self._offset += len(data)
        return data

    def _fetch_range(self, requested: range) -> bytes:
        response, served = self._remote.open_range(requested)
        with response, http.translate_network_errors(response.url):
            for offset in range(served.start, requested.start, READ_BYTES):
                response.read(min(READ_BYTES, requested.start - offset))
            data = response.read(len(requested))
            if len(data) < len(requested):
                raise ConnectionError("the response body is truncated")
        return data
