"""Describes a step's ragged batch to the kernels, as records of 64-bit words at fixed device addresses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from puna.backends.cuda.device import Device, Pointer, next_power_of_two
from puna.backends.cuda.kernels.primitives import ROW_WORDS, TABLES
from puna.backends.interface import ScheduledSequence
from puna.kv_cache.paged import SequenceState

QUERY_TILE_SIZE = 16  # tokens per attention program during prefill


class GraphBucket(NamedTuple):
    """Upper bounds on a batch. One CUDA graph serves every batch within them."""

    max_tokens: int
    max_outputs: int
    max_query_tiles: int  # also bounds the sequence count
    query_tile_size: int  # 1 for a decode-only batch
    has_lora: bool


@dataclass(frozen=True)
class RecordArray:
    count: Pointer
    words: Pointer
    capacity: int


class BatchDescriptor:
    """Four record arrays: outputs, tokens, query tiles and sequences. `kernels.primitives` names their words."""

    def __init__(self, device: Device, tokens: int, outputs: int, group_count: int, pooled: bool) -> None:
        self._device = device
        self._group_count = group_count
        self._pooled = pooled
        self.sequence_words: int = TABLES.value + group_count
        self._tables = device.allocate(0, "i64")
        self._table_capacity = 0
        kinds = [(outputs, ROW_WORDS.value), (tokens, ROW_WORDS.value), (tokens, 2), (tokens, self.sequence_words)]
        self._offsets = np.cumsum([8, *(count * width + count * width % 2 for count, width in kinds)]).tolist()
        self._host_words = np.zeros(self._offsets[-1], np.int64)
        self._device_words = device.allocate(self._offsets[-1], "i64")
        self.outputs, self.tokens, self.query_tiles, self.sequences = (
            RecordArray(self._device_words + 2 * index, self._device_words + self._offsets[index], count)
            for index, (count, _) in enumerate(kinds)
        )

    def upload(self, batch: Sequence[ScheduledSequence], sequences: Sequence[SequenceState]) -> GraphBucket:
        """Copy the description of `batch` to the device, and return the smallest bucket that holds it."""
        query_tile_size = QUERY_TILE_SIZE if any(len(scheduled.tokens) > 1 for scheduled in batch) else 1
        output_records: list[int] = []
        token_records: list[int] = []
        tile_records: list[int] = []
        sequence_records: list[int] = []
        row_count = 0
        row_words = ROW_WORDS.value
        for scheduled, sequence, tables in zip(batch, sequences, self._upload_block_tables(sequences), strict=True):
            sequence_address = (self.sequences.words + len(sequence_records)).address
            count = len(scheduled.tokens)
            start = sequence.length
            recurrent = [*sequence.table_pointers[self._group_count :].tolist(), 0, 0, 0][:3]
            sequence_records += row_count, count, start, sequence.long_rope, sequence.adapter_id, *recurrent, *tables
            token_type_boundary = count if scheduled.token_type_boundary is None else scheduled.token_type_boundary
            for offset, token in enumerate(scheduled.tokens):
                token_records += (
                    token,
                    start + offset,
                    offset >= token_type_boundary,
                    sequence_address,
                    row_count + offset,
                )
            if self._pooled:
                pooling_row = row_count + scheduled.pooling_start
                output_records += token_records[row_words * pooling_row : row_words * (pooling_row + 1)]
            else:
                output_records += token_records[len(token_records) - row_words * scheduled.output_count :]
            for offset in range(0, count, query_tile_size):
                tile_records += sequence_address, offset
            row_count += count
        counts = len(output_records) // row_words, row_count, len(tile_records) // 2, len(batch)
        assert counts[0] <= self.outputs.capacity and row_count <= self.tokens.capacity
        self._host_words[:8:2] = counts
        arrays = output_records, token_records, tile_records, sequence_records
        for offset, words in zip(self._offsets, arrays, strict=False):
            self._host_words[offset : offset + len(words)] = words
        self._device.write(self._device_words.address, self._host_words[: self._offsets[3] + len(sequence_records)])
        return GraphBucket(
            max_tokens=min(next_power_of_two(row_count), self.tokens.capacity),
            max_outputs=counts[0] and min(next_power_of_two(counts[0]), self.outputs.capacity),
            max_query_tiles=next_power_of_two(counts[2]),
            query_tile_size=query_tile_size,
            has_lora=any(sequence.adapter_id for sequence in sequences),
        )

    def _upload_block_tables(self, sequences: Sequence[SequenceState]) -> list[list[int]]:
        """Copy the block tables to the device. Return their addresses, indexed by sequence and KV cache group."""
        tables = [table.addresses[: table.end_block] for sequence in sequences for table in sequence.block_tables]
        starts = np.cumsum([0, *map(len, tables)])
        if starts[-1] > self._table_capacity:
            self._tables = self._device.allocate(2 * int(starts[-1]), "i64")
            self._table_capacity = 2 * starts[-1]
        if tables:
            self._device.write(self._tables.address, np.concatenate(tables))
        addresses: list[list[int]] = (self._tables.address + 8 * starts[:-1]).reshape(len(sequences), -1).tolist()
        return addresses
