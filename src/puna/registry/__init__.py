"""Model pull and push. Each call blocks, calls `report` on the caller's thread, and is aborted if `report` raises.

Network modules are imported lazily, so that they do not slow the start of a local model.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from puna.errors import ModelFileError, ModelNotFoundError, UnsupportedError
from puna.protocol import Progress
from puna.store import MediaType, ModelName, ProgressCallback, ResolvedModel, Store, StoredModel, ignore_progress
from puna.store.layout import translate_disk_errors
from puna.store.resolver import attach_base_model, find_local_model, is_hub_copy_local, is_path

if TYPE_CHECKING:
    from puna.registry.pull import RemoteRepository

__all__ = ["open_model_headers", "pull_model", "push_model", "resolve_or_pull"]


def resolve_or_pull(
    text: str,
    report: ProgressCallback = ignore_progress,
    *,
    store: Store | None = None,
    insecure: bool = False,
    allow_paths: bool = True,
    with_base: bool = True,
) -> ResolvedModel:
    """Resolve `text` as `resolve_local_model` does, and pull the model if it is not on this machine."""
    store = store or Store()

    def fetch_model(name: ModelName) -> ResolvedModel:
        from puna.registry.pull import find_source_of_missing_model, pull_from_source

        report(Progress("pulling manifest"))
        source = find_source_of_missing_model(name, insecure)
        _report_source(source, report)
        _check_support(source, report, store_gguf=False)
        return store.resolve_model(pull_from_source(source, store, report, None))

    resolved_model = find_local_model(text, store, allow_paths) or fetch_model(ModelName.parse(text))
    if not with_base:
        return resolved_model
    return attach_base_model(resolved_model, store, allow_paths and is_path(text), fetch_model)


def pull_model(
    text: str,
    report: ProgressCallback = ignore_progress,
    *,
    store: Store | None = None,
    insecure: bool = False,
    limit_rate: int | None = None,
) -> StoredModel:
    """Download or update a model, and repair its corrupt layers. `limit_rate` is in bytes per second."""
    from puna.registry.pull import find_source, pull_from_source

    name = ModelName.parse(text)
    store = store or Store()
    if name.hub_alias and is_hub_copy_local(name, store):
        name = name.hub_alias  # update from the source of the local copy
    report(Progress("pulling manifest"))

    def fetch_model(model_name: ModelName) -> StoredModel:
        source = find_source(model_name, insecure)
        _report_source(source, report)
        _check_support(source, report, store_gguf=True)
        return pull_from_source(source, store, report, limit_rate)

    def fetch_base_model(base_name: ModelName) -> ResolvedModel:
        return store.resolve_model(fetch_model(base_name))

    model = fetch_model(name)
    if model.manifest.filter_layers(MediaType.FILE):
        try:
            attach_base_model(store.resolve_model(model), store, allow_paths=False, fetch=fetch_base_model)
        except (ModelNotFoundError, ModelFileError) as error:
            report(Progress(f"warning: {error}"))  # the adapter is stored, and can be used with another base model
    report(Progress("success"))
    return model


def push_model(
    text: str,
    report: ProgressCallback = ignore_progress,
    *,
    store: Store | None = None,
    insecure: bool = False,
    limit_rate: int | None = None,
) -> None:
    """Upload a stored model to the registry in its name. `limit_rate` is in bytes per second."""
    from puna.registry.oci import OciRepository
    from puna.registry.push import push_to_repository

    name = ModelName.parse(text)
    store = store or Store()
    report(Progress("retrieving manifest"))
    model = store.get_model(text)
    if model.name.is_on_hub:
        raise UnsupportedError(
            f"{model.name}: pushing to the Hub is unsupported. Copy the model to a registry name with `puna cp`, "
            "or write a GGUF with `puna convert` and upload that."
        )
    push_to_repository(OciRepository(name, insecure), store, model, report, limit_rate)


@contextmanager
def open_model_headers(
    text: str, report: ProgressCallback = ignore_progress, *, store: Store | None = None, insecure: bool = False
) -> Iterator[ResolvedModel]:
    """Yield a local model, or a temporary sparse copy of a remote one: real headers, and tensors that read as zeros."""
    store = store or Store()
    with ExitStack() as stack:

        def fetch_headers(name: ModelName) -> ResolvedModel:
            import tempfile

            from puna.registry.pull import find_source_of_missing_model
            from puna.registry.sparse_model import write_sparse_model

            source = find_source_of_missing_model(name, insecure)
            _report_source(source, report, "reading headers of")
            with translate_disk_errors(Path(tempfile.gettempdir())):
                directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="puna-", ignore_cleanup_errors=True))
                return write_sparse_model(source, Path(directory))

        resolved_model = find_local_model(text, store, allow_paths=True) or fetch_headers(ModelName.parse(text))
        yield attach_base_model(resolved_model, store, is_path(text), fetch_headers)


def _report_source(source: RemoteRepository, report: ProgressCallback, action: str = "pulling") -> None:
    """Report the host and, for the Hub, the commit and the GGUF. A name with only one possible source needs none."""
    from puna.registry.hub import HubRepository

    if isinstance(source, HubRepository):
        file = source.model_files[0]
        selection = f", file {file.path}" if file.is_gguf else ""
        report(Progress(f"{action} {source.name} from {source.host}, commit {source.commit[:12]}{selection}"))
    elif source.name.hub_alias:
        report(Progress(f"{action} {source.name} from {source.host}"))


def _check_support(source: RemoteRepository, report: ProgressCallback, *, store_gguf: bool) -> None:
    """Raise UnsupportedError for a Hub model that puna cannot run.

    With `store_gguf`, a GGUF only causes a warning: Ollama shares the store, and may be able to run it.
    """
    from puna.registry.hub import HubRepository

    if not isinstance(source, HubRepository):
        return
    from puna.registry.preflight import require_supported_directory, require_supported_gguf

    if not source.model_files[0].is_gguf:
        return require_supported_directory(source)
    try:
        require_supported_gguf(source.read_gguf_header(source.model_files[0]))
    except UnsupportedError as error:
        if not store_gguf:
            raise UnsupportedError(f"{error} `puna pull {source.name}` downloads it regardless.") from error
        report(Progress(f"warning: puna cannot run this model. {error}"))
