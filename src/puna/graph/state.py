"""State specs: what an op keeps for each sequence between steps."""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class KVCacheSpec:
    """The keys and values that one attention op reads. Ops with equal `cache_index` share them."""

    supports_rollback: ClassVar[bool] = True  # rejected draft tokens can be truncated

    cache_index: int
    num_kv_heads: int
    head_size: int
    sliding_window: int | None  # the op reads only this many of the latest tokens; None reads all
    token_bytes: int | None = None  # of a layout that the op defines itself, and which is never quantized


@dataclass(frozen=True)
class RecurrentStateSpec:
    """A fixed-size float32 state that every token overwrites: recent convolution inputs, then the state matrices."""

    supports_rollback: ClassVar[bool] = False

    state_index: int
    conv_state_size: int  # in floats
    matrix_state_size: int  # in floats


type StateSpec = KVCacheSpec | RecurrentStateSpec
