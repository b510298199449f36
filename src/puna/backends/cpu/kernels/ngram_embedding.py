"""The lookup of hashed n-gram embeddings. The paged cache holds the token ids of earlier steps."""

from puna.backends.cpu.kernels.batch_layout import RowsHeader, get_row_stride
from puna.backends.cpu.kernels.rowwise import EmbedArgs, dequantize_table_row
from puna.backends.cpu.kernels.token_cache import TokenCache, TokenCacheArgs
from puna.jit import F32, I32, I64, U64, Isa, Pointer, Value, Variable, if_then, iterate_vectors, loop
from puna.jit.pool import task_kernel
from puna.jit.records import IntField, PointerField
from puna.kv_cache.config import KV_BLOCK_SIZE


class NgramArgs(TokenCacheArgs):
    table = PointerField()  # EmbedArgs
    multipliers = PointerField(I64)
    head_offsets = PointerField(I64)
    head_sizes = PointerField(U64)
    boundary_token = IntField()


@task_kernel
def embed_ngrams(
    isa: Isa,
    arguments: Pointer,
    first: Value,
    end: Value,
    scratch: Pointer,
    *,
    ngram_size: int,
    head_count: int,
    head_size: int,
) -> None:
    """Apply `NgramEmbed`. One work item is one token."""
    args = NgramArgs(arguments)
    table = EmbedArgs(args.table)
    rows = RowsHeader(args.rows)
    heads_per_ngram = head_count // (ngram_size - 1)
    dequantized = scratch.cast(F32)
    for index in loop(first, end):
        cache = TokenCache(args, index)
        token = rows.get_row(index).token
        cache.get_block(cache.position // KV_BLOCK_SIZE, I32)[cache.position % KV_BLOCK_SIZE] = token.to(I32)
        ngram_hash = token * args.multipliers[0]
        earlier_token = Variable(token)
        for distance in range(1, ngram_size):
            position = cache.position - distance
            is_in_ngram = position >= 0
            if distance > 1:
                is_in_ngram &= earlier_token.value.not_equals(args.boundary_token)
            earlier_token.value = args.boundary_token
            # Another thread may not have cached this step's tokens yet.
            is_in_step = position >= cache.sequence.start_position
            with if_then(is_in_ngram & is_in_step):
                earlier_token.value = rows.get_row(index - distance).token
            with if_then(is_in_ngram & ~is_in_step):
                earlier_token.value = cache.get_block(position // KV_BLOCK_SIZE, I32)[position % KV_BLOCK_SIZE].to(I64)
            ngram_hash ^= earlier_token.value * args.multipliers[distance]
            for head in loop((distance - 1) * heads_per_ngram, distance * heads_per_ngram):
                bucket = (ngram_hash.to(U64) % args.head_sizes[head]).to(I64)
                dequantize_table_row(table, args.head_offsets[head] + bucket, dequantized)
                target = table.target + index * get_row_stride(head_count * head_size) + head * head_size
                for column, lanes in iterate_vectors(head_size, isa.lanes):
                    target[column] = dequantized.load(column, lanes) * table.scale
