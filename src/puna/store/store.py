"""Read access to Ollama's model store: name lookup, listing, and resolution of a manifest to files and settings."""

import hashlib
import os
import stat
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from puna import settings
from puna.errors import ModelFileError, ModelNotFoundError
from puna.message_parts import build_message, insert_images
from puna.protocol import Json, Options
from puna.store.blob_links import link_blob
from puna.store.layout import (
    StoreLayout,
    get_blob_name,
    parse_blob_digest,
    translate_disk_errors,
)
from puna.store.manifest import (
    MAX_MANIFEST_BYTES,
    MAX_TEXT_LAYER_BYTES,
    Layer,
    Manifest,
    MediaType,
    ModelConfig,
    compute_digest,
    decode_json,
    parse_manifest,
)
from puna.store.manifest_list import ChildManifest, is_manifest_list, parse_manifest_list, select_local_manifest
from puna.store.names import ModelName
from puna.store.notices import log_stored_source
from puna.store.resolved_model import ResolvedModel
from puna.system.file_io import open_shared

SERVICE_ROOT = Path("/usr/share/ollama/.ollama/models")
PROGRESS_INTERVAL_BYTES = 64 << 20


class StoredModel(Struct, frozen=True):
    name: ModelName
    manifest: Manifest
    data: bytes  # the manifest as stored; of a manifest list, the selected child
    path: Path
    modified: float
    list_data: bytes | None = None  # the manifest list, if the name refers to one

    @property
    def digest(self) -> str:
        """The manifest's SHA-256 as hex without a prefix, as in Ollama's API."""
        return hashlib.sha256(self.data).hexdigest()


class EntryLocation(NamedTuple):
    name: ModelName  # the one of `ModelName.candidates` that matched
    layout: StoreLayout
    path: Path


class Listing(Struct):
    models: list[StoredModel]  # newest first
    problems: list[str]  # an error message for each unreadable manifest


class Store:
    """A writable store at `root`, followed in lookup order by the `read_only` stores. Construction writes nothing."""

    def __init__(self, root: Path | None = None, *, read_only: tuple[Path, ...] = ()) -> None:
        root = root or settings.get_models_directory()
        if root is None:
            root = Path.home() / ".ollama" / "models"
            read_only = (SERVICE_ROOT,)
        self.layout = StoreLayout(root)
        self.root = self.layout.root
        readable_roots = (
            other_root
            for other_root in read_only
            if other_root != self.root and os.access(other_root / "blobs", os.R_OK)
        )
        self._layouts = [self.layout, *map(StoreLayout, readable_roots)]

    def find_model(self, name: ModelName | str) -> StoredModel | None:
        """Return the model `name`, matched case-insensitively, or None. A bare `ORG/REPO` also matches the Hub's."""
        location = self.locate_entry(ModelName.parse(name) if isinstance(name, str) else name)
        return read_model(location.layout, location.path) if location else None

    def locate_entry(self, name: ModelName) -> EntryLocation | None:
        """Return the manifest entry that `name` resolves to, without reading it."""
        with translate_disk_errors(self.root):
            for candidate in name.candidates:
                for layout in self._layouts:
                    if paths := layout.find_entries(candidate):
                        return EntryLocation(candidate, layout, paths[0])
        return None

    def get_model(self, name: ModelName | str) -> StoredModel:
        if model := self.find_model(name):
            if isinstance(name, str):
                log_stored_source(name, model.name)
            return model
        raise ModelNotFoundError(f"model '{name}' not found")

    def list_models(self) -> Listing:
        models: dict[str, StoredModel] = {}
        problems = []
        with translate_disk_errors(self.root):
            for layout in self._layouts:
                shadowing_names = {name.lower() for name in models}
                paths, directory_problems = layout.walk_manifests()
                problems += directory_problems
                for path in paths:
                    name = layout.parse_entry_name(path)
                    if name and path in layout.find_entries(name)[1:]:
                        continue  # shadowed by another entry of the same name
                    try:
                        model = read_model(layout, path)
                    except ModelFileError as error:
                        problems.append(str(error))
                    else:
                        if model.name.full_name.lower() not in shadowing_names:
                            models[model.name.full_name] = model
        return Listing(sorted(models.values(), key=lambda model: -model.modified), problems)

    def find_blob(self, digest: str) -> Path | None:
        return next(filter(None, (layout.find_blob(digest) for layout in self._layouts)), None)

    def read_children(self, model: StoredModel) -> Sequence[tuple[ChildManifest, bytes | None]]:
        """Return each child of the model's manifest list, with its manifest if that is in the store."""
        children = parse_manifest_list(model.list_data, str(model.name)) if model.list_data else []
        layout = next(layout for layout in self._layouts if layout.parse_entry_name(model.path))
        with translate_disk_errors(layout.root):
            return [(child, child.read_manifest(layout)) for child in children]

    def get_checksum_path(self, digest: str) -> Path:
        """Return the path of the tensor checksums of blob `digest`. It is deleted with the blob, or on replacement."""
        return self.layout.checksums / get_blob_name(digest)

    def get_blob_path(self, model: StoredModel, layer: Layer) -> Path:
        """Return the blob of `layer`. Raise ModelFileError if it is missing or has the wrong size."""
        path = self.find_blob(layer.digest)
        if path is None:
            raise build_layer_error(model, layer, "is missing from the store")
        size = path.stat().st_size
        if size != layer.size:
            raise build_layer_error(model, layer, f"has {size} bytes, expected {layer.size}")
        return path

    def read_layer(self, model: StoredModel, layer: Layer) -> bytes:
        """Return the contents of a text or JSON `layer`, verified against its digest."""
        if layer.size > MAX_TEXT_LAYER_BYTES:
            raise build_layer_error(model, layer, f"is over the limit of {MAX_TEXT_LAYER_BYTES >> 20} MiB")
        with translate_disk_errors(self.root):
            data = self.get_blob_path(model, layer).read_bytes()
        if compute_digest(data) != layer.digest:
            raise build_layer_error(model, layer, "is corrupt")
        return data

    def find_corrupt_layers(self, model: StoredModel, *, verify_digests: bool = False) -> tuple[str, ...]:
        """Return a message for each blob that is missing, has the wrong size or, with `verify_digests`, is corrupt."""
        problems = []
        for layer in model.manifest.blobs:
            try:
                path = self.get_blob_path(model, layer)
                if verify_digests and compute_file_digest(path) != layer.digest:
                    raise build_layer_error(model, layer, "is corrupt")
            except ModelFileError as error:
                problems.append(str(error))
        return tuple(problems)

    def read_config(self, model: StoredModel) -> ModelConfig:
        data = self.read_layer(model, model.manifest.config)
        return decode_json(data, ModelConfig, f"{model.name}: the config layer")

    def resolve_model(self, model: StoredModel) -> ResolvedModel:
        """Return the file paths and settings of `model`. Of several template or system layers, the last applies."""
        config = self.read_config(model)

        def get_paths(media_type: MediaType) -> tuple[str, ...]:
            return tuple(str(self.get_blob_path(model, layer)) for layer in model.manifest.filter_layers(media_type))

        def read_texts(*media_types: MediaType) -> tuple[str, ...]:
            layers = model.manifest.filter_layers(*media_types)
            return tuple(self.read_layer(model, layer).decode(errors="replace") for layer in layers)

        def read_last_text(*media_types: MediaType, default: str = "") -> str:
            texts = read_texts(*media_types)
            return texts[-1] if texts else default

        parameters: Json = {}
        for text in read_texts(MediaType.PARAMETERS):
            parameters |= decode_json(text.encode(), Json, f"{model.name}: the params layer")
        messages = read_last_text(MediaType.MESSAGES, default="[]").encode()
        return ResolvedModel(
            name=str(model.name),
            digest=model.digest,
            weights=str(self._resolve_weights(model, config)),
            adapters=get_paths(MediaType.ADAPTER),
            projectors=get_paths(MediaType.PROJECTOR),
            draft=self._resolve_draft(model),
            template=read_last_text(MediaType.TEMPLATE, MediaType.LEGACY_TEMPLATE),
            system=read_last_text(MediaType.SYSTEM),
            parameters=parse_stored_options(parameters, str(model.name)),
            generation_defaults=parse_stored_options(config.generation_defaults or {}, str(model.name)),
            messages=tuple(
                build_message(message.role, insert_images(message.content, message.images), thinking=message.thinking)
                for message in decode_json(messages, list[_StoredMessage], f"{model.name}: the messages layer")
            ),
            licenses=read_texts(MediaType.LICENSE),
            renderer=config.renderer,
            parser=config.parser,
            requires=config.requires,
        )

    def _resolve_weights(self, model: StoredModel, config: ModelConfig) -> Path:
        """Return a GGUF blob, or links that name the blobs: the first part of a split GGUF, or a directory."""
        gguf_layers = model.manifest.filter_layers(MediaType.MODEL)
        layers = gguf_layers or model.manifest.filter_layers(MediaType.FILE)
        paths = [self.get_blob_path(model, layer) for layer in layers]
        if not paths:
            reason = f"runs on {config.remote_host}" if config.remote_host else "has no GGUF layer"
            raise ModelFileError(f"{model.name} {reason}, so puna has no weights to run. Pull another tag of it.")
        if len(gguf_layers) == 1:
            return paths[0]
        directory = self.create_link_directory(model.manifest)
        return directory / next(iter(assign_gguf_part_names(gguf_layers))) if gguf_layers else directory

    def _resolve_draft(self, model: StoredModel) -> str:
        """Return the draft layer's path, unchecked: the loader skips an unusable draft model with a warning."""
        layers = model.manifest.filter_layers(MediaType.DRAFT)
        if not layers:
            return ""
        return str(self.find_blob(layers[0].digest) or self.layout.blobs / get_blob_name(layers[0].digest))

    def create_link_directory(self, manifest: Manifest) -> Path:
        """Return a directory in which links give the blobs of a model directory or a split GGUF their names."""
        directory = self.layout.link_directories / get_link_directory_name(manifest)
        self.link_blobs(directory, _assign_link_names(manifest))
        return directory

    def link_blobs(self, directory: Path, digests: dict[str, str]) -> None:
        """Create a link in `directory` for each file name in `digests`, to the blob of its digest."""
        with translate_disk_errors(self.root):
            for name, digest in digests.items():
                if blob := self.find_blob(digest):
                    link_blob(directory / name, blob)


class _StoredMessage(Struct):
    role: str
    content: str = ""
    thinking: str = ""
    images: tuple[bytes, ...] = ()


def assign_gguf_part_names(layers: Sequence[Layer]) -> dict[str, Layer]:
    """Return the layers of a split GGUF by the file names under which its parts find each other."""
    return {f"model-{number:05}-of-{len(layers):05}.gguf": layer for number, layer in enumerate(layers, 1)}


def _assign_link_names(manifest: Manifest) -> dict[str, str]:
    """Return the digests of the blobs that need a file name, by that name."""
    gguf_layers = manifest.filter_layers(MediaType.MODEL)
    if len(gguf_layers) > 1:
        return {name: layer.digest for name, layer in assign_gguf_part_names(gguf_layers).items()}
    return {layer.name: layer.digest for layer in manifest.filter_layers(MediaType.FILE)}


def get_link_directory_name(manifest: Manifest) -> str:
    files = sorted(_assign_link_names(manifest).items())
    return hashlib.sha256(msgspec.json.encode(files)).hexdigest()[:24]


def parse_stored_options(parameters: Json, origin: str) -> Options:
    """Convert stored `parameters` to Options. As in Ollama, unknown names are ignored."""
    if isinstance(parameters.get("stop"), str):
        parameters = parameters | {"stop": [parameters["stop"]]}
    try:
        return msgspec.convert(parameters, Options, strict=False)
    except msgspec.ValidationError as error:
        raise ModelFileError(f"{origin}: the params layer is not valid: {error}. Create the model again.") from error


def read_manifest_file(path: Path) -> bytes:
    """Return the bytes of a manifest entry. A symlink to a blob is verified against that blob's digest."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise ModelFileError(f"{path}: the manifest is not a regular file.")
    with open_shared(path) as file:
        data = file.read(MAX_MANIFEST_BYTES + 1)
    if path.is_symlink() and parse_blob_digest(path.resolve()) not in (None, compute_digest(data)):
        raise ModelFileError(f"{path}: the manifest does not match the digest of its blob.")
    return data


def read_model(layout: StoreLayout, path: Path) -> StoredModel:
    name = layout.parse_entry_name(path)
    if name is None:
        raise ModelFileError(f"{path} is not a valid model name. Move it out of the store.")
    next_step = f"Pull or create the model again, or remove it with `puna rm {name}`."
    try:
        data = read_manifest_file(path)
        origin = f"{name} ({path})"
        list_data = data if is_manifest_list(data) else None
        if list_data:
            data = select_local_manifest(layout, list_data, origin)
        return StoredModel(name, parse_manifest(data, origin), data, path, path.lstat().st_mtime, list_data)
    except OSError as error:
        raise ModelFileError(f"{name} ({path}): cannot read the manifest: {error.strerror}. {next_step}") from error
    except ModelFileError as error:
        raise ModelFileError(f"{error} {next_step}") from error


def compute_file_digest(path: Path, on_progress: Callable[[int], None] | None = None) -> str:
    hasher = hashlib.sha256()
    buffer = memoryview(bytearray(1 << 20))
    with translate_disk_errors(path), open_shared(path) as file:
        while count := file.readinto(buffer):
            hasher.update(buffer[:count])
            if on_progress and not file.tell() % PROGRESS_INTERVAL_BYTES:
                on_progress(file.tell())
    return f"sha256:{hasher.hexdigest()}"


def build_layer_error(model: StoredModel, layer: Layer, cause: str) -> ModelFileError:
    return ModelFileError(
        f"{model.name}: its {layer.label} layer, {layer.digest}, {cause}. "
        f"Run `puna pull {model.name}`, or create the model again."
    )
