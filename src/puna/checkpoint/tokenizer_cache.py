"""Saves each parsed and validated tokenizer, so that a later load neither parses it nor has to build its model.

A file is named by a hash of everything that the tokenizer depends on. A missing or corrupt file is rebuilt.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec
import tokenizers
import xxhash

from puna import settings
from puna.errors import PunaError
from puna.files import atomic_write, hash_sources
from puna.formats.gguf import Metadata, keys
from puna.tokenizer import Tokenizer
from puna.tokenizer.partial_bpe import BpeIndex
from puna.tokenizer.vocabulary import Vocabulary

MIN_CACHED_TOKENS = 10_000
MAX_FILE_COUNT = 16
_CHECKSUM_BYTES = 16


class _Entry(msgspec.Struct):
    vocabulary: Vocabulary
    bpe_index: BpeIndex | None


def load_tokenizer(metadata: Metadata, row_count: int | None, origin: str, parse: Callable[[], Tokenizer]) -> Tokenizer:
    """Return the cached result of `parse`, which depends only on `metadata` and the embedding's `row_count`."""
    token_count = metadata.get_length(f"{keys.TOKENIZER_GGML_PREFIX}tokens") or 0
    if token_count < MIN_CACHED_TOKENS or not settings.get_weight_cache_bytes():
        return parse()
    path = settings.get_tokenizer_cache_directory() / _compute_key(metadata, row_count)
    entry = _read_entry(path)
    if entry:
        return Tokenizer(replace(entry.vocabulary, source=origin), entry.bpe_index)
    tokenizer = parse()
    tokenizer.after_warm_up = partial(_write_entry, path, tokenizer.vocabulary)
    return tokenizer


def _compute_key(metadata: Metadata, row_count: int | None) -> str:
    code_digest = hash_sources(Path(__file__).parents[1] / "tokenizer")
    hasher = xxhash.xxh3_128(f"{code_digest} {tokenizers.__version__} {row_count}".encode())
    for key in metadata:
        if key.startswith("tokenizer.") or key == keys.ARCHITECTURE:
            value = metadata.get_encoded(key)
            hasher.update(f" {key!a} {value.type} {len(value.data)} ".encode())
            hasher.update(value.data)
    return hasher.hexdigest()


def _read_entry(path: Path) -> _Entry | None:
    with suppress(OSError, ValueError, msgspec.DecodeError):
        content = path.read_bytes()
        data = content[_CHECKSUM_BYTES:]
        if content[:_CHECKSUM_BYTES] == _compute_checksum(path, data):
            with suppress(OSError):
                path.touch()
            return msgspec.msgpack.decode(data, type=_Entry)
    return None


def _write_entry(path: Path, vocabulary: Vocabulary, bpe_index: BpeIndex | None) -> None:
    with suppress(OSError, PunaError, ValueError, OverflowError):  # the last two: a value that MessagePack lacks
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        data = msgspec.msgpack.encode(_Entry(replace(vocabulary, source=""), bpe_index))
        with atomic_write(path, sync=False) as file:
            file.writelines([_compute_checksum(path, data), data])
        paths = sorted(path.parent.glob("[0-9a-f]" * len(path.name)), key=lambda other: other.stat().st_mtime_ns)
        for least_recent in paths[:-MAX_FILE_COUNT]:
            least_recent.unlink()


def _compute_checksum(path: Path, data: bytes) -> bytes:
    return xxhash.xxh3_128_digest(path.name.encode() + data)
