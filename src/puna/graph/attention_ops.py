"""The ops of block-sparse attention and of multi-head latent attention (MLA). All are causal."""

from dataclasses import dataclass
from typing import ClassVar

from puna.graph.ops import LinearWeight, Norm, Op, Rope
from puna.graph.state import KVCacheSpec


@dataclass(frozen=True)
class SelectKeyBlocks(Op):
    """The indexer of `SparseAttention`: write the indices of each token's best blocks of `block_size` keys.

    A block's key is the mean of its tokens' `key`, after `key_norm` and the RoPE of its first token. Its score is the
    sum over the heads of relu(RoPE(query) @ key). Only blocks that end at or before the token are candidates. `target`
    gets as many indices as it is wide, in any order. It is unspecified for a token with no more candidates than that.
    """

    query: str
    key: str
    target: str
    cache_index: int
    num_heads: int
    head_size: int
    block_size: int
    key_norm: Norm
    rope: Rope

    @property
    def input_buffers(self) -> tuple[str, ...]:
        return (self.query, self.key)

    @property
    def output_buffers(self) -> tuple[str, ...]:
        return (self.target,)

    @property
    def state_spec(self) -> KVCacheSpec:
        # A block has its tokens' f16 keys, its own f16 key, and the f32 cosines and sines of its first token.
        block_bytes = 2 * self.head_size * (self.block_size + 1) + 16 * len(self.rope.frequencies)
        return KVCacheSpec(self.cache_index, 1, self.head_size, None, token_bytes=-(-block_bytes // self.block_size))


@dataclass(frozen=True)
class SparseAttention(Op):
    """Grouped-query attention with RoPE, over the blocks in `selection` and the token's own incomplete block.

    A token with no more complete blocks than the width of `selection` attends to every earlier token.
    """

    query: str
    key: str
    value: str
    selection: str
    target: str
    cache_index: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    block_size: int
    scale: float
    rope: Rope

    @property
    def input_buffers(self) -> tuple[str, ...]:
        return (self.query, self.key, self.value, self.selection)

    @property
    def output_buffers(self) -> tuple[str, ...]:
        return (self.target,)

    @property
    def state_spec(self) -> KVCacheSpec:
        token_bytes = 4 * self.num_kv_heads * self.head_size
        return KVCacheSpec(self.cache_index, self.num_kv_heads, self.head_size, None, token_bytes)


@dataclass(frozen=True)
class LatentAttention(Op):
    """Attention in which all heads share one cached vector per token: `latent`, followed by RoPE(`rope_key`).

    That vector is the key, and `latent` is the value. A head's query is its `query` and RoPE(its `rope_query`).
    """

    query: str
    rope_query: str
    latent: str
    rope_key: str
    target: str
    cache_index: int
    num_heads: int
    latent_size: int
    scale: float
    rope: Rope

    @property
    def input_buffers(self) -> tuple[str, ...]:
        return (self.query, self.rope_query, self.latent, self.rope_key)

    @property
    def output_buffers(self) -> tuple[str, ...]:
        return (self.target,)

    @property
    def state_spec(self) -> KVCacheSpec:
        key_size = self.latent_size + 2 * len(self.rope.frequencies)
        return KVCacheSpec(self.cache_index, 1, key_size, None, token_bytes=2 * key_size)


@dataclass(frozen=True)
class HeadwiseLinear(Op):
    """target[h] = matrix[h] @ source[h], for each head h. A head of `source` may have further columns, unread."""

    has_stacked_matrices: ClassVar[bool] = True

    source: str
    target: str
    matrix: LinearWeight

    @property
    def input_buffers(self) -> tuple[str, ...]:
        return (self.source,)

    @property
    def output_buffers(self) -> tuple[str, ...]:
        return (self.target,)

    @property
    def matrices(self) -> tuple[LinearWeight, ...]:
        return (self.matrix,)
