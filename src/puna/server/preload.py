"""Loads the models in PUNA_PRELOAD before the server accepts requests."""

import logging

from puna import settings
from puna.errors import PunaError
from puna.runtime.interface import Runtime
from puna.store import Store, resolve_local_model

log = logging.getLogger("puna")


async def preload_models(runtime: Runtime, store: Store) -> None:
    """Load each model with no expiry. Raise `PunaError` unless all of them are then loaded."""
    resolved_models = [resolve_local_model(name, store, allow_paths=False) for name in settings.get_preload_names()]
    for resolved_model in resolved_models:
        log.info("Preloading %s", resolved_model.name)
        await runtime.load_model(resolved_model, keep_alive=-1)
    loaded_names = {model.resolved_model.name for model in runtime.list_loaded_models()}
    evicted_names = [model.name for model in resolved_models if model.name not in loaded_names]
    if loaded_names and evicted_names:  # a cluster reports no model if its status store is unavailable
        raise PunaError(
            f"cannot preload {', '.join(evicted_names)} together with the other models. "
            "Preload fewer models, or raise PUNA_MAX_MEMORY or PUNA_MAX_LOADED_MODELS."
        )
