"""The records that describe a ragged batch to the kernels, and the row stride of activation buffers."""

from puna.jit import I64, Value, minimum
from puna.jit.records import IntField, PointerField, Record

QUERY_TILE_SIZE = 24  # query tokens per attention work item
KV_SEGMENT_SIZE = 256  # keys per partial softmax


def get_row_stride(width: int) -> int:
    """Return the floats per buffer row: `width` rounded up to whole panels, plus a cache line against set conflicts."""
    return -(-width // 32) * 32 + 16


class SequenceRecord(Record):
    """The tokens that one sequence computes in this step."""

    first_row = IntField()
    token_count = IntField()
    start_position = IntField()
    block_tables = PointerField(I64)  # the address of each KV cache group's block table
    long_rope = IntField()
    adapter_id = IntField()


class TokenRecord(Record):
    token = IntField()
    position = IntField()
    token_type = IntField()
    sequence = IntField()  # the address of its SequenceRecord
    source_row = IntField()  # its row index before `GatherOutputs` or `Pool`


class RowsHeader(Record):
    """The rows that ops process, and their division into matmul chunks."""

    count = IntField()
    chunk_count = IntField()
    chunk_size = IntField()  # rows in each chunk but the last
    records = PointerField()

    def get_row(self, index: Value) -> TokenRecord:
        return TokenRecord(self.records, index)

    def get_chunk_span(self, index: Value) -> tuple[Value, Value]:
        """Return the first row and the row count of chunk `index`."""
        first = index * self.chunk_size
        return first, minimum(self.chunk_size, self.count - first)


class QueryTile(Record):
    """The query tokens and the KV segments that one attention work item covers."""

    sequence = IntField()  # the address of its SequenceRecord
    first_token = IntField()  # among the sequence's tokens in this step
    token_count = IntField()
    first_segment = IntField()
    end_segment = IntField()
    split_index = IntField()  # the index of its partial result in split-KV attention; -1 if it covers all segments
