"""The interface between the scheduler and constrained decoding."""

from collections.abc import Sequence
from typing import Protocol

from puna.protocol import ToolCall
from puna.sampling.params import TokenMask


class Constraint(Protocol):
    """The grammar state of one request. Only `accept_token` advances it. A grammar failure raises InferenceError."""

    warnings: tuple[str, ...]  # one for each non-strict tool whose schema is not fully enforced

    def compute_masks(self, draft: Sequence[int] = ()) -> list[TokenMask | None]:
        """Return the current mask and the mask after each token of `draft`, which must be allowed. None allows all."""

    def count_allowed_tokens(self, draft: Sequence[int]) -> int:
        """Return the length of the longest prefix of `draft` that the grammar allows next."""

    def compute_forced_tokens(self) -> list[int]:
        """Return the tokens that must come next, canonically tokenized, without an end token. Does not advance."""

    def verify_token(self, token: int) -> bool:
        """Return whether a sampled token keeps the output valid. If not, mask it: the position must be resampled."""

    def validate_call(self, call: ToolCall) -> None:
        """Raise InferenceError for invalid arguments. The output parser also accepts calls that trigger no grammar."""

    def accept_token(self, token: int) -> None:
        """Advance past an output token. End tokens need not be passed."""

    @property
    def is_finished(self) -> bool:
        """Whether the output is complete and no token may follow, so that it ends with `stop`."""

    @property
    def may_stop(self) -> bool:
        """Whether a stop string may end the output here. While this is false, stop strings are ordinary text."""
