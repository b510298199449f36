"""Reads and writes GGUF files and split sets. NumPy is imported only when tensors are accessed."""

from puna.formats.gguf.header import GgufHeader, TensorInfo, read_header
from puna.formats.gguf.metadata import Metadata, MetadataValue, ValueType
from puna.formats.gguf.reader import GgufFile, read_gguf
from puna.formats.gguf.split import (
    SPLIT_KEYS,
    GgufSet,
    build_part_metadata,
    find_ggufs,
    format_part_path,
    read_gguf_set,
)
from puna.formats.gguf.writer import compute_gguf_size, encode_header, write_gguf

__all__ = [
    "SPLIT_KEYS",
    "GgufFile",
    "GgufHeader",
    "GgufSet",
    "Metadata",
    "MetadataValue",
    "TensorInfo",
    "ValueType",
    "build_part_metadata",
    "compute_gguf_size",
    "encode_header",
    "find_ggufs",
    "format_part_path",
    "read_gguf",
    "read_gguf_set",
    "read_header",
    "write_gguf",
]
