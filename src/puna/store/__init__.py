"""Ollama's model store: names, manifests and blobs."""

from puna.store.garbage_collection import prune_store, remove_model
from puna.store.manifest import Layer, Manifest, MediaType, ModelConfig
from puna.store.names import ModelName
from puna.store.resolved_model import ResolvedModel
from puna.store.resolver import resolve_local_model
from puna.store.store import Store, StoredModel
from puna.store.writer import ProgressCallback, StoreWriter, copy_model, ignore_progress, open_store_writer

__all__ = [
    "Layer",
    "Manifest",
    "MediaType",
    "ModelConfig",
    "ModelName",
    "ProgressCallback",
    "ResolvedModel",
    "Store",
    "StoreWriter",
    "StoredModel",
    "copy_model",
    "ignore_progress",
    "open_store_writer",
    "prune_store",
    "remove_model",
    "resolve_local_model",
]
