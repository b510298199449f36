"""Mirrors a remote model as sparse files: real headers and file sizes, with holes in place of the tensor data."""

from pathlib import Path

from puna.errors import UnsupportedError
from puna.formats.gguf import read_header
from puna.registry.download import RemoteBlob
from puna.registry.hub import MAX_RESPONSE_BYTES, HubRepository
from puna.registry.pull import RemoteRepository
from puna.registry.range_reader import RangeReader
from puna.store import MediaType, ResolvedModel
from puna.store.manifest import MAX_TEXT_LAYER_BYTES, decode_json
from puna.store.store import assign_gguf_part_names, parse_stored_options
from puna.system.file_io import extend_sparse_file


def write_sparse_model(source: RemoteRepository, directory: Path) -> ResolvedModel:
    origin = str(source.name)
    if isinstance(source, HubRepository):
        for file in source.model_files:
            write_file_header(source.get_remote_blob(file), directory / file.local_name, origin)
        projector_paths = [directory / "projectors" / file.local_name for file in source.projector_files]
        for file, path in zip(source.projector_files, projector_paths, strict=True):
            write_file_header(source.get_remote_blob(file), path, origin)
        return ResolvedModel(name=origin, weights=str(directory), projectors=tuple(map(str, projector_paths)))

    manifest, _ = source.manifest

    def write_layers(media_type: MediaType, subdirectory: str) -> list[str]:
        layers = manifest.filter_layers(media_type)
        named_layers = (
            {layer.name: layer for layer in layers} if media_type is MediaType.FILE else assign_gguf_part_names(layers)
        )
        paths = []
        for file_name, layer in named_layers.items():
            paths.append(directory / subdirectory / file_name)
            write_file_header(RemoteBlob(source, source.get_blob_url(layer.digest), layer.size), paths[-1], origin)
        return [str(path) for path in paths]

    parameters: dict[str, object] = {}
    for layer in manifest.filter_layers(MediaType.PARAMETERS):
        data = source.fetch_document(source.get_blob_url(layer.digest), MAX_TEXT_LAYER_BYTES)
        parameters |= decode_json(data, dict[str, object], f"{origin}: the params layer")
    write_layers(MediaType.FILE, "files")
    gguf_paths = write_layers(MediaType.MODEL, "model")
    return ResolvedModel(
        name=origin,
        weights=gguf_paths[0] if gguf_paths else str(directory / "files"),
        adapters=tuple(write_layers(MediaType.ADAPTER, "adapters")),
        projectors=tuple(write_layers(MediaType.PROJECTOR, "projectors")),
        parameters=parse_stored_options(parameters, origin),
    )


def write_file_header(remote: RemoteBlob, path: Path, origin: str) -> None:
    """Write `path` with the size of `remote`, and with its GGUF or safetensors header. Other files are copied whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        extend_sparse_file(file, remote.size)
        stream = RangeReader(remote, file)
        suffix = path.suffix.lower()
        if suffix == ".gguf":
            read_header(stream, origin)
        elif suffix == ".safetensors":
            header_size = int.from_bytes(stream.read(8), "little")
            stream.read(min(header_size, MAX_RESPONSE_BYTES))
        elif remote.size <= MAX_RESPONSE_BYTES:
            stream.read(remote.size)
        else:
            raise UnsupportedError(f"{origin}: {path.name} has no separately readable header. Pull the model first.")
