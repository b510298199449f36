"""The values by which clients identify a server and its store."""

import hashlib
from pathlib import Path

# Clients gate features on the version, so it is that of the Ollama whose API puna matches.
OLLAMA_VERSION = "0.40.0"


def compute_store_id(root: Path) -> str:
    """Return a hash of the store's real path, so that a client can compare stores without learning the path."""
    return hashlib.sha256(bytes(root.resolve())).hexdigest()[:16]
