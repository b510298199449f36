"""Fair queuing between clients. The server gives each API key its own `client_id`."""

import itertools
from collections import Counter
from collections.abc import Iterable
from typing import Protocol


class ClientRequest(Protocol):
    client_id: str


class FairQueuePolicy:
    """Serves the client with the fewest running requests, and round-robin among equals. Each client's order is FIFO."""

    def __init__(self) -> None:
        self._turn_numbers = itertools.count(1)
        self._last_turn_by_client: dict[str, int] = {}

    def select_request[R: ClientRequest](self, waiting: Iterable[R], running: Iterable[R] = ()) -> R:
        """Return the next request of `waiting`, which must be in arrival order and not empty."""
        running_counts = Counter(request.client_id for request in running)

        def get_priority(request: R) -> tuple[int, int]:
            return running_counts[request.client_id], self._last_turn_by_client.get(request.client_id, 0)

        return min(waiting, key=get_priority)

    def record_turn(self, request: ClientRequest) -> None:
        self._last_turn_by_client[request.client_id] = next(self._turn_numbers)
