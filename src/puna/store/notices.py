"""Notices about name resolution. With no logging configured, they go to standard error."""

import logging
from functools import lru_cache

from puna.store.names import ModelName

log = logging.getLogger("puna")


@lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    log.warning("%s", message)


def log_source(text: str, source: str) -> None:
    """Log that the bare `ORG/REPO` in `text` resolves to `source`."""
    warn_once(f"{text} is {source}")


def log_stored_source(text: str, stored_name: ModelName) -> None:
    """Log the source if `text` does not name the Hub but resolves to `stored_name`, a model from the Hub."""
    if stored_name.is_on_hub and not ModelName.parse(text).is_on_hub:
        log_source(text, f"{stored_name} in the store")
