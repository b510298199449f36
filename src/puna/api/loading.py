"""`puna.load`: resolves a model and an optional adapter, and loads them."""

import hashlib
import os
import warnings
from pathlib import Path

from msgspec.structs import replace

from puna.api.arguments import convert_argument
from puna.api.model import Model
from puna.errors import RequestError
from puna.protocol import Options
from puna.store import ResolvedModel, Store, ignore_progress
from puna.store.resolver import resolve_path

Reference = str | os.PathLike[str]


def load(
    model: Reference, *, adapter: Reference | None = None, draft: Reference | None = None, num_thread: int | None = None
) -> Model:
    """Load `model`, a path or a model name. A name that is not available locally is pulled first.

    `adapter` is a LoRA adapter to apply: a directory, a weight file or hf.co/ORG/REPO. `draft` is a small
    model or a draft head for speculative decoding, which replaces the model's own.
    """
    from puna.registry import resolve_or_pull

    options = Options(num_thread=convert_argument("num_thread", num_thread, int | None))
    resolved_model = resolve_or_pull(_convert_reference("model", model))
    if draft is not None:
        resolved_model = replace(resolved_model, draft=resolve_or_pull(_convert_reference("draft", draft)).weights)
    base_warning = ""
    if adapter is not None:
        resolved_model, base_warning = _attach_adapter(resolved_model, _convert_reference("adapter", adapter))
    loaded_model = Model(resolved_model, options)
    if base_warning:
        loaded_model.notes += (base_warning,)
    for warning in loaded_model.notes:
        warnings.warn(warning, stacklevel=2)
    return loaded_model


def _convert_reference(name: str, reference: object) -> str:
    text = os.fspath(reference) if isinstance(reference, os.PathLike) else reference
    if not isinstance(text, str):
        raise RequestError(f"`{name}` has the type {type(reference).__name__}. Give a name or a path.")
    return text


def _attach_adapter(base_model: ResolvedModel, reference: str) -> tuple[ResolvedModel, str]:
    """Return `base_model` with the adapter, and a warning that is empty unless the adapter declares another base."""
    from puna.checkpoint import open_checkpoint
    from puna.checkpoint.lora.loader import read_adapter
    from puna.runtime.adapter_base import record_base_mismatch, resolve_adapter

    store = Store()
    path = Path(resolve_adapter(reference, store, ignore_progress, allow_paths=True))
    base = open_checkpoint(Path(base_model.weights), projector=base_model.projector_path)
    adapter = read_adapter(base, path)
    has_stored_warning = bool(adapter.base_warning)  # loading reports that one
    record_base_mismatch(adapter, path, base, base_model.name, store, allow_paths=True)
    digest = hashlib.sha256(f"{base_model.digest}{resolve_path(path, reference).digest}".encode()).hexdigest()
    adapted_model = replace(base_model, digest=digest, adapters=(*base_model.adapters, str(path)))
    return adapted_model, "" if has_stored_warning else adapter.base_warning
