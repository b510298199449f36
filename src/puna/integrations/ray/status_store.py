"""An actor on the head node to which replicas publish their loaded models and statistics.

The head cannot poll the replicas, because Ray queues every call to a replica that is at `max_ongoing_requests`.
"""

import time

from puna.runtime.interface import LoadedModel, RuntimeStats

PUBLISH_INTERVAL_SECONDS = 1.0
_EXPIRY_SECONDS = 10.0

ReplicaStatus = tuple[list[LoadedModel], RuntimeStats]


class ReplicaStatusStore:
    def __init__(self) -> None:
        self._entries: dict[str, tuple[float, ReplicaStatus]] = {}

    def publish_status(self, replica_id: str, status: ReplicaStatus) -> None:
        self._entries[replica_id] = time.monotonic(), status

    def list_statuses(self) -> list[ReplicaStatus]:
        """Return the latest status of each replica that published within `_EXPIRY_SECONDS`."""
        cutoff = time.monotonic() - _EXPIRY_SECONDS
        self._entries = {replica_id: entry for replica_id, entry in self._entries.items() if entry[0] > cutoff}
        return [status for _, status in self._entries.values()]
