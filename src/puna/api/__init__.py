"""The public Python API: an in-process model that runs on the same engine as the server."""

from puna.api.loading import load
from puna.api.model import Model
from puna.api.reply import Reply

__all__ = ["Model", "Reply", "load"]
