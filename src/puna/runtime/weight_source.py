"""Identifies a checkpoint's weights for the weight cache, without reading them."""

from pathlib import Path

import xxhash

from puna import settings
from puna.backends.common.weight_cache import FileWeightCache
from puna.checkpoint import Checkpoint
from puna.files import hash_sources

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# The packages that convert, verify and repack tensors. `hash_sources` memoizes them for the kernel fingerprint.
_TENSOR_PACKAGES = ("formats", "models", "checkpoint", "quant", "jit", "graph", "backends/common", "backends/cpu")


def open_weight_cache(checkpoint: Checkpoint) -> FileWeightCache | None:
    """Return the cache entry for `checkpoint`, which has no merged adapter, or None if it must not be cached."""
    versions = checkpoint.file_versions
    if not settings.get_weight_cache_bytes() or not set(checkpoint.files) <= {version.path for version in versions}:
        return None
    if any(version.is_ambiguous for version in versions):
        return None
    code_digests = [hash_sources(_PACKAGE_DIRECTORY / name) for name in _TENSOR_PACKAGES]
    identity = [version.state for version in versions], code_digests, settings.is_verification_enabled()
    source_digest = xxhash.xxh3_128_hexdigest(ascii(identity).encode())
    return FileWeightCache(checkpoint.files, source_digest, lambda: all(version.is_current() for version in versions))
