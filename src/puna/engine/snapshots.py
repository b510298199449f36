"""Chooses the prompt positions at which the prefix cache snapshots a sliding-window or recurrent model's state.

Such a model cannot truncate a sequence to an arbitrary length, so a later prompt resumes only from a snapshot.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate

from puna.kv_cache.config import SNAPSHOT_MARGIN
from puna.protocol import Message

MIN_SNAPSHOT_LENGTH = 64  # a shorter prefix is cheaper to recompute than to snapshot
_MIN_DISTANCE = 32  # tokens between any two snapshots of one prompt
# The other message boundaries are sampled, because each snapshot ends a prefill chunk and copies the state.
_MIN_INTERVAL = 128
_MAX_INTERVAL_COUNT = 8


def find_message_boundaries(
    messages: Sequence[Message], tokens: Sequence[int], token_to_bytes: Callable[[int], bytes]
) -> list[int]:
    """Return the token index just before the content of each user message and tool result, in ascending order.

    The content is searched for in the prompt, so this works with any template, including one that merges the system
    prompt into the first user message. A message that the template drops or escapes has no boundary.
    """
    pieces = list(map(token_to_bytes, tokens))
    text = b"".join(pieces)
    token_ends = list(accumulate(map(len, pieces)))
    boundaries = []
    search_end = len(text)
    for message in reversed(messages):
        content = message.content.strip().encode(errors="replace")
        offset = text.rfind(content, 0, search_end) if content else -1
        if offset < 0:
            continue
        search_end = offset
        if message.role in ("user", "tool"):
            # The token before the content is excluded too: it may merge with the start of different content.
            boundaries.append(max(bisect_right(token_ends, offset) - 1, 0))
    return boundaries[::-1]


def choose_snapshot_lengths(
    prompt_length: int, reused_length: int, matched_length: int, message_boundaries: Sequence[int]
) -> list[int]:
    """Return the ascending sequence lengths at which to snapshot a prefill that starts from `reused_length`.

    In order of priority, these are the end of the system prompt, `matched_length` (where the prompt diverges from a
    cached one), the end of the prompt, the start of the last message, and a sample of the other message boundaries.
    """
    # The next turn may tokenize the end of this prompt differently.
    last_length = prompt_length - SNAPSHOT_MARGIN
    interval = max(_MIN_INTERVAL, (prompt_length - reused_length) // _MAX_INTERVAL_COUNT)
    branch_lengths = [matched_length] if matched_length >= reused_length + _MIN_DISTANCE else []
    preferred_lengths = [*message_boundaries[:1], *branch_lengths, last_length, *message_boundaries[-1:]]
    candidates = [(length, _MIN_DISTANCE) for length in preferred_lengths]
    candidates += [(length, interval) for length in reversed(message_boundaries)]
    lengths: list[int] = []
    for candidate, min_distance in candidates:
        length = min(candidate, last_length)
        if reused_length < length < reused_length + _MIN_DISTANCE:
            length = reused_length  # this snapshot needs no prefill chunk of its own
        is_in_range = length >= max(reused_length, MIN_SNAPSHOT_LENGTH)
        if is_in_range and all(abs(length - other) >= min_distance for other in lengths):
            lengths.append(length)
    return sorted(lengths)
