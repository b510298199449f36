"""Writes the records that describe a step's ragged batch to the kernels."""

import struct
from collections.abc import Sequence

import numpy as np

from puna.backends.cpu.kernels.activation_format import MAX_CHUNK_TOKENS
from puna.backends.cpu.kernels.batch_layout import (
    KV_SEGMENT_SIZE,
    QUERY_TILE_SIZE,
    QueryTile,
    RowsHeader,
    SequenceRecord,
    TokenRecord,
)
from puna.backends.interface import ScheduledSequence
from puna.jit.memory import allocate_array
from puna.jit.records import Record
from puna.kv_cache.paged import SequenceState

MAX_KV_SPLITS = 512  # partial results of split-KV attention (flash-decoding) per step
_MAX_SPLIT_TOKENS = 7  # of one sequence, such as a token and its drafts


class RecordArray:
    """A fixed-address array of records that each step overwrites, preceded by a cache line with their count."""

    def __init__(self, record: type[Record], capacity: int) -> None:
        self._record_words = len(record.fields)
        self._words = allocate_array((8 + capacity * self._record_words,), np.int64)
        self.count_address: int = self._words.ctypes.data
        self.address = self.count_address + 64
        self._buffer = self._words.data

    def write(self, words: list[int]) -> None:
        # NumPy takes several times as long to convert a list.
        struct.pack_into(f"q56x{len(words)}q", self._buffer, 0, len(words) // self._record_words, *words)

    def get_record_address(self, index: int) -> int:
        return self.address + 8 * self._record_words * index


class RowTable:
    """TokenRecords and their RowsHeader."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._records = RecordArray(TokenRecord, capacity)
        self._header = RowsHeader.pack(records=self._records)
        self.address = self.count_address = self._header.address
        self._header_buffer = self._header.words.data
        self.chunk_count_address = self.address + 8

    def write(self, words: list[int]) -> int:
        """Store the records in `words`, divide them into equal matmul chunks, and return the row count."""
        self._records.write(words)
        row_count = len(words) // len(TokenRecord.fields)
        chunk_count = -(-row_count // MAX_CHUNK_TOKENS)
        struct.pack_into("3q", self._header_buffer, 0, row_count, chunk_count, -(-row_count // max(chunk_count, 1)))
        return row_count


class BatchDescriptor:
    def __init__(self, max_tokens: int, max_outputs: int, is_pooled: bool, split_kv_below: int) -> None:
        """Batches of fewer than `split_kv_below` sequences use split-KV attention, to occupy all threads."""
        self._is_pooled = is_pooled
        self._split_kv_below = split_kv_below
        self.tokens = RowTable(max_tokens)
        self.outputs = RowTable(max_outputs)
        self.sequences = RecordArray(SequenceRecord, max_tokens)
        self.query_tiles = RecordArray(QueryTile, max_tokens + MAX_KV_SPLITS)
        # One tile per split token. Its partial results start at `split_index`, and are `token_count` apart.
        self.merge_tiles = RecordArray(QueryTile, MAX_KV_SPLITS)

    def write(self, batch: Sequence[ScheduledSequence], sequences: Sequence[SequenceState]) -> tuple[int, int]:
        """Write the records for `batch`, and return its numbers of tokens and of output rows."""
        # Each list holds its records' fields flat, in the order in which `batch_layout` declares them.
        sequence_records: list[int] = []
        token_records: list[int] = []
        output_records: list[int] = []
        tile_records: list[int] = []
        merge_records: list[int] = []
        first_row = 0
        split_count = 0
        row_words = len(TokenRecord.fields)
        for index, (scheduled, sequence) in enumerate(zip(batch, sequences, strict=True)):
            sequence_address = self.sequences.get_record_address(index)
            token_count = len(scheduled.tokens)
            start = sequence.length
            sequence_records += (
                first_row,
                token_count,
                start,
                sequence.table_pointers_address,
                sequence.long_rope,
                sequence.adapter_id,
            )
            token_type_boundary = (
                token_count if scheduled.token_type_boundary is None else scheduled.token_type_boundary
            )
            for offset, token in enumerate(scheduled.tokens):
                token_type = offset >= token_type_boundary
                token_records += token, start + offset, token_type, sequence_address, first_row + offset
            if self._is_pooled:
                pooling_row = first_row + scheduled.pooling_start
                output_records += token_records[row_words * pooling_row : row_words * (pooling_row + 1)]
            else:
                output_records += token_records[len(token_records) - row_words * scheduled.output_count :]
            segment_count = -(-(start + token_count) // KV_SEGMENT_SIZE)
            if (
                token_count <= _MAX_SPLIT_TOKENS
                and len(batch) < self._split_kv_below
                and 1 < segment_count <= (MAX_KV_SPLITS - split_count) // token_count
            ):
                for offset in range(token_count):
                    merge_records += sequence_address, offset, token_count, 0, segment_count, split_count + offset
                for segment in range(segment_count):
                    tile_records += sequence_address, 0, token_count, segment, segment + 1, split_count
                    split_count += token_count
            else:
                for offset in range(0, token_count, QUERY_TILE_SIZE):
                    tile_size = min(QUERY_TILE_SIZE, token_count - offset)
                    tile_records += sequence_address, offset, tile_size, 0, segment_count, -1
            first_row += token_count
        assert first_row <= self.tokens.capacity and len(output_records) <= row_words * self.outputs.capacity
        self.sequences.write(sequence_records)
        self.query_tiles.write(tile_records)
        self.merge_tiles.write(merge_records)
        return self.tokens.write(token_records), self.outputs.write(output_records)
