"""A runtime for open language models. `puna.load(name)` loads a model in the current process."""

from importlib import import_module

TYPE_CHECKING = False  # importing `typing` would add to the startup time of every command
if TYPE_CHECKING:
    from puna.api import Model, Reply, load
    from puna.errors import PunaError
    from puna.protocol import Delta, Done, Grammar, Image, Message, Options, Request, ToolCall, ToolChoice

__all__ = [
    "Delta",
    "Done",
    "Grammar",
    "Image",
    "Message",
    "Model",
    "Options",
    "PunaError",
    "Reply",
    "Request",
    "ToolCall",
    "ToolChoice",
    "load",
]
_LAZY_IMPORTS = {"PunaError": "errors", "Model": "api", "Reply": "api", "load": "api"}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'puna' has no attribute {name!r}")
    return getattr(import_module(f"puna.{_LAZY_IMPORTS.get(name, 'protocol')}"), name)
