"""`Puna("model")` is a guidance model, in this process or on a server. It needs the `guidance` extra."""

from importlib.util import find_spec

if find_spec("guidance") is None:
    raise ModuleNotFoundError(
        'puna.guidance needs guidance. In a clone of puna, run: pip install ".[guidance]"', name="guidance"
    )

from puna.guidance.model import Puna

__all__ = ["Puna"]
