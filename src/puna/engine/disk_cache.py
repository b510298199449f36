"""Saves the KV cache of long prompts to disk, so that their prefill is not repeated after an unload or a restart.

A file holds a token count, the token ids, a checksum and the ModelRunner's exported state. Its name starts with a hash
of everything else that the state depends on. An I/O error or a corrupt file only causes the prompt to be recomputed.
"""

import hashlib
import logging
import mmap
import os
import struct
from array import array
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_64, xxh3_128_hexdigest

from puna.engine.prefix_cache import PrefixCache, SequenceHandle, count_common_prefix, round_match_length
from puna.engine.vision.prompt_images import ImageToken
from puna.errors import DiskError
from puna.files import atomic_write

log = logging.getLogger("puna")

MIN_SAVED_TOKENS = 256  # a file is read or written only if that avoids the prefill of this many tokens
_MIN_REUSE_DIVISOR = 8  # and of 1/8 of the file's tokens, because the whole file is transferred
_UINT64 = struct.Struct("<Q")


class DiskKVCache:
    def __init__(self, cache: PrefixCache, directory: Path, max_bytes: int) -> None:
        self._cache = cache
        self._directory = directory
        self._max_bytes = max_bytes
        self._tokens_by_path: dict[Path, list[int]] = {}

    def restore_prompt(self, handle: SequenceHandle, model_fingerprint: str) -> None:
        """Extend `handle` to the longest prefix of its tokens that a file holds."""
        # Thresholds compare rounded lengths, or crossing one would reveal an exact match length.
        limit = len(handle.tokens) - 1
        if limit - handle.reported_length < MIN_SAVED_TOKENS:
            return
        key = self._compute_key(handle, model_fingerprint)
        tokens = list(map(int, handle.tokens))
        path, rounded_length = self._find_longest_match(key, tokens, limit)
        if path is None:
            return
        saved_tokens = self._tokens_by_path[path]
        if not _is_worth_transfer(rounded_length - handle.reported_length, len(saved_tokens)):
            return
        try:
            with path.open("rb") as file:
                data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            header = _encode_header(saved_tokens)
            state_offset = len(header) + _UINT64.size
            state = data[state_offset:]
            if data[len(header) : state_offset] == _compute_checksum(path.name, header, state):
                self._cache.restore_state(handle, state, count_common_prefix(saved_tokens, tokens, limit))
                restored_length = round_match_length(min(handle.length, rounded_length), limit, rounded_length)
                handle.reported_length = max(handle.reported_length, restored_length)
                os.utime(path)
            else:
                log.warning("%s: checksum mismatch; deleting this corrupt saved prompt", path)
                del data, state  # Windows cannot delete a mapped file
                path.unlink()
        except (OSError, ValueError) as error:
            log.warning("%s: cannot read this saved prompt: %s", path, error)

    def save_prompt(self, handle: SequenceHandle, model_fingerprint: str) -> None:
        """Save the prefilled prompt of `handle`, unless most of it is on disk already or it exceeds a size limit."""
        if handle.prompt_length < MIN_SAVED_TOKENS:
            return
        key = self._compute_key(handle, model_fingerprint)
        tokens = list(map(int, handle.tokens[: handle.prompt_length]))
        match_path, match_length = self._find_longest_match(key, tokens, len(tokens))
        if not _is_worth_transfer(len(tokens) - match_length, len(tokens)):
            return
        budget = self._cache.budget
        runner = self._cache.runner
        state_bytes = budget.get_sequence_bytes(len(tokens))
        if state_bytes + 4 * len(tokens) + 64 > self._max_bytes:
            return
        if not budget.can_allocate(runner.get_used_cache_bytes() + state_bytes):  # the export is a copy
            return
        header = _encode_header(tokens)
        state = runner.export_state(handle.sequence_id, len(tokens))
        path = self._directory / f"{key}-{xxh3_128_hexdigest(header)}"
        try:
            self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._directory.chmod(0o700)  # fails if another user owns the directory
            if match_path and match_length == len(self._tokens_by_path[match_path]):
                match_path.unlink(missing_ok=True)
            self._evict_lru_files(len(header) + _UINT64.size + len(state))
            with atomic_write(path, mode=0o600, sync=False) as file:
                file.writelines([header, _compute_checksum(path.name, header, state), state])
        except (OSError, DiskError) as error:
            log.warning("a prompt was not saved: %s", error)

    def _compute_key(self, handle: SequenceHandle, model_fingerprint: str) -> str:
        # A cryptographic hash, so that no `cache_salt` can be chosen to collide with another.
        images = [(index, token.key) for index, token in enumerate(handle.tokens) if isinstance(token, ImageToken)]
        fields = (model_fingerprint, self._cache.runner.state_key, handle.long_rope, handle.cache_salt, *images)
        return hashlib.sha256(ascii(fields).encode()).hexdigest()[:32]

    def _find_longest_match(self, key: str, tokens: list[int], limit: int) -> tuple[Path | None, int]:
        """Return the file with the longest rounded prefix match, and that length. Other processes write here too."""
        try:
            paths = list(self._directory.glob(f"{key}-*"))
        except OSError:
            paths = []
        others = {path: ids for path, ids in self._tokens_by_path.items() if not path.name.startswith(key)}
        self._tokens_by_path = others | {path: self._tokens_by_path.get(path) or _read_tokens(path) for path in paths}
        matches = []
        for path in paths:
            saved_tokens = self._tokens_by_path[path]
            match_length = count_common_prefix(saved_tokens, tokens, len(saved_tokens))
            matches.append((path, round_match_length(match_length, limit, len(saved_tokens))))
        return max(matches, key=lambda match: match[1], default=(None, 0))

    def _evict_lru_files(self, required_bytes: int) -> None:
        """Delete the least recently used files, of any model, until `required_bytes` more fit in the size limit."""
        files = []
        for path in self._directory.iterdir():
            with suppress(FileNotFoundError):
                files.append((path.stat().st_mtime_ns, path.stat().st_size, path))
        total_bytes = required_bytes
        for _, file_size, path in sorted(files, reverse=True):
            total_bytes += file_size
            if total_bytes > self._max_bytes:
                path.unlink(missing_ok=True)


def _is_worth_transfer(saved_token_count: int, length: int) -> bool:
    return saved_token_count >= max(MIN_SAVED_TOKENS, length // _MIN_REUSE_DIVISOR)


def _encode_header(tokens: list[int]) -> bytes:
    return _UINT64.pack(len(tokens)) + array("I", tokens).tobytes()


def _compute_checksum(name: str, header: bytes, state: bytes | memoryview) -> bytes:
    digest = xxh3_64(name.encode() + header)
    digest.update(state)
    return digest.digest()


def _read_tokens(path: Path) -> list[int]:
    try:
        with path.open("rb") as file:
            (count,) = _UINT64.unpack(file.read(_UINT64.size))
            return array("I", file.read(4 * count)).tolist() if 4 * count < path.stat().st_size else []
    except OSError, ValueError, struct.error:
        return []
