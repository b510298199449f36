"""The ops of models with several residual streams (hyper-connections) and hashed n-gram embeddings."""

from dataclasses import dataclass

from puna.graph.ops import Embed, Op
from puna.graph.state import KVCacheSpec


@dataclass(frozen=True)
class MixStreams(Op):
    """target = the mean of sigmoid(gate) * source over the streams, each of which is as wide as `target`."""

    source: str
    gate: str
    target: str

    @property
    def input_buffers(self) -> tuple[str, ...]:
        return (self.source, self.gate)

    @property
    def output_buffers(self) -> tuple[str, ...]:
        return (self.target,)


@dataclass(frozen=True)
class StreamSimilarity(Op):
    """With d = dot(query[s], key[s]) / sqrt(size) for each stream s: target[s] = sign(d) * sqrt(max(|d|, 1e-6))."""

    query: str
    key: str
    target: str

    @property
    def input_buffers(self) -> tuple[str, ...]:
        return (self.query, self.key)

    @property
    def output_buffers(self) -> tuple[str, ...]:
        return (self.target,)


@dataclass(frozen=True, kw_only=True)
class NgramEmbed(Embed):
    """Concatenate one row of `table` per head, which a hash of the latest n tokens selects, times `scale`.

    The heads are divided equally among n = 2 to len(multipliers). The hash is the XOR of multipliers[i] * (the token i
    positions back) over i < n, and a head's row is its offset plus the hash modulo its size. The tokens before the
    sequence's start, and before an earlier `boundary_token`, count as that token. The op caches the token ids.
    """

    cache_index: int
    multipliers: tuple[int, ...]
    head_offsets: tuple[int, ...]
    head_sizes: tuple[int, ...]
    boundary_token: int

    @property
    def state_spec(self) -> KVCacheSpec:
        return KVCacheSpec(self.cache_index, 1, 1, None, token_bytes=4)
