"""Pulls a model from an OCI registry or the Hugging Face Hub into the store."""

import re
from contextlib import suppress

from puna import settings, system
from puna.errors import ModelFileError, ModelNotFoundError, RegistryError, UnsupportedError
from puna.protocol import Json, Progress
from puna.registry.download import RateLimiter, RemoteBlob
from puna.registry.fetch import BlobRequest, fetch_blobs
from puna.registry.http import UnreachableError
from puna.registry.hub import HubRepository
from puna.registry.oci import OciRepository
from puna.store import (
    Layer,
    Manifest,
    MediaType,
    ModelName,
    ProgressCallback,
    ResolvedModel,
    Store,
    StoredModel,
    StoreWriter,
    open_store_writer,
)
from puna.store.details import build_config_from_weights
from puna.store.hub_files import get_hub_cache_directory
from puna.store.manifest import MAX_TEXT_LAYER_BYTES, ModelConfig, decode_json
from puna.store.store import assign_gguf_part_names, parse_stored_options
from puna.units import format_size

RemoteRepository = OciRepository | HubRepository
MAX_REQUIRED_VERSION = (0, 40)  # the newest Ollama release series whose model format puna implements
_MODELFILE_SETTING_FILES = ("template", "system", "params")


def find_source(name: ModelName, insecure: bool) -> RemoteRepository:
    """Return the repository that has `name`. For a bare `ORG/REPO`, try the default registry and then the Hub.

    Every command uses this order, which agrees with Ollama and with push. The Hub is tried only if the registry has
    no such model: a fallback during a registry outage could download another publisher's model of the same name.
    """
    candidates = [candidate for candidate in name.candidates if not name.is_on_hub or candidate.host == name.host]
    reasons = []
    for candidate in candidates:
        try:
            if candidate.is_on_hub:
                hub = HubRepository(candidate)
                hub.model_files  # noqa: B018  # raises if the repository has no matching model
                return hub
            repository = OciRepository(candidate, insecure)
            require_weights(candidate, repository.manifest[0])
            return repository
        except ModelNotFoundError as error:
            reasons.append(str(error))
        except RegistryError as error:
            if name.is_on_hub or name.hub_alias is None:
                raise
            hint = [] if reasons else [f"For the Hub's model of that name, write {name.hub_alias}."]
            raise RegistryError(" ".join([*reasons, str(error), *hint])) from error
    raise ModelNotFoundError(" ".join(reasons))


def find_source_of_missing_model(name: ModelName, insecure: bool) -> RemoteRepository:
    """Call `find_source` for an implicit pull. A connection error also says that the model is not local."""
    try:
        return find_source(name, insecure)
    except UnreachableError as error:
        raise RegistryError(f"model '{name}' is not on this machine (see `puna list`), and puna {error}") from error


def require_weights(name: ModelName, manifest: Manifest) -> None:
    if not manifest.filter_layers(MediaType.MODEL, MediaType.FILE):
        raise UnsupportedError(
            f"{name} has no GGUF layer: it is a cloud model, an MLX model or another artifact. Pull another tag."
        )


def require_supported_version(name: ModelName, requires: str) -> None:
    """Reject a model whose `requires` names a newer Ollama. As in Ollama, a malformed version is ignored."""
    version = re.match(r"v?(\d{1,9})(?:\.(\d{1,9}))?(?:[.+-]|$)", requires)
    if version and (int(version[1]), int(version[2] or 0)) > MAX_REQUIRED_VERSION:
        supported = ".".join(map(str, MAX_REQUIRED_VERSION))
        raise UnsupportedError(
            f"{name} requires Ollama {requires[:40]} or newer, and puna implements the model format of Ollama "
            f"{supported}. No weights were downloaded. Upgrade puna, or pull another tag."
        )


def pull_from_source(
    source: RemoteRepository, store: Store, report: ProgressCallback, limit_rate: int | None
) -> StoredModel:
    rate_limiter = RateLimiter(limit_rate)
    # An interrupted pull keeps its completed blobs, so that the next pull can resume.
    with open_store_writer(store, report, keep_blobs=True) as writer:
        if isinstance(source, HubRepository):
            return _pull_from_hub(source, writer, rate_limiter)
        return _pull_from_registry(source, writer, rate_limiter)


def _pull_from_registry(repository: OciRepository, writer: StoreWriter, rate_limiter: RateLimiter) -> StoredModel:
    name = repository.name
    manifest, data = repository.manifest

    def fetch_config() -> bytes:
        config_data = repository.fetch_small_blob(manifest.config.digest, MAX_TEXT_LAYER_BYTES)
        require_supported_version(name, decode_json(config_data, ModelConfig, f"{name}: the config layer").requires)
        return config_data

    blobs = [
        BlobRequest(
            layer,
            RemoteBlob(repository, repository.get_blob_url(layer.digest), layer.size),
            preload=fetch_config if layer == manifest.config else None,
        )
        for layer in manifest.blobs
    ]
    weights = manifest.filter_layers(MediaType.MODEL, MediaType.FILE, MediaType.ADAPTER)
    _warn_if_too_large(name, sum(layer.size for layer in weights), writer.report)
    fetch_blobs(writer, blobs, str(name), rate_limiter)
    writer.report(Progress("verifying sha256 digest"))
    if repository.list_data:
        writer.add_chunks([data])
    return writer.commit_manifest(name, data, repository.list_data)


def _pull_from_hub(hub: HubRepository, writer: StoreWriter, rate_limiter: RateLimiter) -> StoredModel:
    name = hub.name
    files = hub.model_files
    is_gguf = all(file.is_gguf for file in files)  # one file, or its parts in order
    _warn_if_too_large(name, sum(file.size for file in files), writer.report)
    media_type = MediaType.MODEL if is_gguf else MediaType.FILE
    layers = []
    lfs_requests = []
    layer_types = dict.fromkeys(files, media_type)
    layer_types |= dict.fromkeys(hub.projector_files, MediaType.PROJECTOR)
    layer_types |= dict.fromkeys(hub.draft_head_files, MediaType.DRAFT)
    for file, layer_type in layer_types.items():
        file_name = "" if is_gguf else file.local_name
        if file.is_lfs:
            layer = Layer(layer_type, f"sha256:{file.oid}", file.size, name=file_name)
            layers.append(layer)
            cached_path = get_hub_cache_directory(name) / "blobs" / file.oid
            lfs_requests.append(BlobRequest(layer, hub.get_remote_blob(file), cached_path))
        else:
            layers.append(writer.add_bytes(layer_type, hub.read_file(file.path), file_name))
    fetch_blobs(writer, lfs_requests, str(name), rate_limiter)
    writer.report(Progress("verifying sha256 digest"))
    resolved_model = _read_hub_modelfile_settings(hub)
    if hub.files.keys().isdisjoint(_MODELFILE_SETTING_FILES):
        # Ollama's pull of the same weights adds a Go template that Ollama needs, so keep its manifest.
        with suppress(ModelFileError):
            if old_model := _pin_model_with_weights(writer, name, layers):
                return writer.commit_manifest(name, old_model.data, old_model.list_data)
    directory = writer.create_temp_directory()
    named_layers = assign_gguf_part_names(layers[: len(files)]) if is_gguf else {layer.name: layer for layer in layers}
    writer.store.link_blobs(directory, {file_name: layer.digest for file_name, layer in named_layers.items()})
    return writer.save_layers(name, layers, resolved_model, build_config_from_weights(directory))


def _pin_model_with_weights(writer: StoreWriter, name: ModelName, layers: list[Layer]) -> StoredModel | None:
    """Return the stored model `name` with its blobs pinned, if it is complete and has the weights of `layers`."""
    model = writer.store.find_model(name)
    if model is None:
        return None
    digests = [layer.digest for layer in layers if layer.media_type == layers[0].media_type]
    if [layer.digest for layer in model.manifest.filter_layers(MediaType(layers[0].media_type))] != digests:
        return None
    # Ollama may have selected a projector or a draft head of another type, which is kept.
    if not all(model.manifest.filter_layers(MediaType(layer.media_type)) for layer in layers):
        return None
    writer.store.resolve_model(model)  # raises ModelFileError for a corrupt layer
    return model if all(writer.pin_blob(layer.digest) for layer in model.manifest.blobs) else None


def _read_hub_modelfile_settings(hub: HubRepository) -> ResolvedModel:
    """Read the optional files `template`, `system` and `params`, which are the Hub's equivalent of a Modelfile."""
    template, system_prompt, parameters = (
        hub.read_file(path) if path in hub.files else b"" for path in _MODELFILE_SETTING_FILES
    )
    return ResolvedModel(
        name=str(hub.name),
        weights="",
        template=template.decode("utf-8-sig", errors="replace"),
        system=system_prompt.decode("utf-8-sig", errors="replace"),
        parameters=parse_stored_options(decode_json(parameters or b"{}", Json, f"{hub.name}: params"), str(hub.name)),
    )


def _warn_if_too_large(name: ModelName, size: int, report: ProgressCallback) -> None:
    memory_limits = system.get_memory_limits()
    max_memory = settings.get_max_memory()
    if max_memory is not None:
        memory_limits.append(system.MemoryLimit(max_memory, "PUNA_MAX_MEMORY"))
    memory_limit = min(memory_limits, key=lambda memory_limit: memory_limit.free_bytes)
    if size > memory_limit.free_bytes:
        report(
            Progress(
                f"warning: the weights of {name} take {format_size(size)}, and {memory_limit.description} leaves "
                f"{format_size(memory_limit.free_bytes)}, so it may not fit in memory here. "
                f"`puna fit {name}` gives the details."
            )
        )
