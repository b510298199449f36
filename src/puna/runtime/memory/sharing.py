"""Types with which a loading worker and the supervisor negotiate eviction and weight sharing."""

from msgspec import Struct


class OtherWorkersMemory(Struct, frozen=True):
    """The resident memory of the server's other workers, which eviction could reclaim."""

    idle_bytes: int = 0
    busy_bytes: int = 0


class EvictionRequiredError(Exception):
    """The model would fit, or get a better memory plan, if another worker were stopped."""


class DedicatedWeightsRequiredError(Exception):
    """The model's adapter replaces base weights, so the model needs a worker that it does not share."""
