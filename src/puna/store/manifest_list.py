"""Ollama's manifest lists: one name with a child manifest for each runner."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from puna.errors import ModelFileError
from puna.protocol import Json
from puna.store.layout import StoreLayout
from puna.store.manifest import (
    DIGEST_PATTERN,
    MANIFEST_TYPE,
    MAX_MANIFEST_BYTES,
    Layer,
    compute_digest,
    decode_json,
    parse_manifest,
)
from puna.system.file_io import open_shared

MANIFEST_LIST_TYPE = "application/vnd.ollama.manifest.list.v2+json"
GGUF_RUNNERS = ("llamacpp", "ggml")  # in order of preference


class _Header(Struct, rename="camel"):
    media_type: str = ""


class _ManifestList(Struct):
    manifests: Annotated[list[Json], Meta(max_length=64)]


class _Descriptor(Struct):
    digest: Annotated[str, Meta(pattern=DIGEST_PATTERN)] | None = None
    runner: str = ""


class ChildManifest(Struct, frozen=True):
    runner: str
    digest: str
    entry: Json  # the list's own item: a descriptor, or an inline manifest

    @property
    def inline_data(self) -> bytes | None:
        return msgspec.json.encode(self.entry) if self.entry.get("layers") else None

    def read_manifest(self, layout: StoreLayout) -> bytes | None:
        """Return the child's manifest, or None if it is not in the store. A pull fetches only one child."""
        return self.inline_data or read_manifest_blob(layout, self.digest)


def read_manifest_blob(layout: StoreLayout, digest: str) -> bytes | None:
    """Return the verified manifest that is stored as blob `digest`, or None if there is no such blob."""
    path = layout.find_blob(digest)
    if path is None:
        return None
    with open_shared(path) as file:
        data = file.read(MAX_MANIFEST_BYTES + 1)
    if compute_digest(data) != digest:
        raise ModelFileError(f"{path}: the manifest does not match its digest.")
    return data


def is_manifest_list(data: bytes) -> bool:
    try:
        return decode_json(data, _Header, "the manifest").media_type == MANIFEST_LIST_TYPE
    except ModelFileError:
        return False


def parse_manifest_list(data: bytes, origin: str) -> list[ChildManifest]:
    description = f"{origin}: the manifest list"
    children = []
    for entry in decode_json(data, _ManifestList, description).manifests:
        entry_data = msgspec.json.encode(entry)
        descriptor = decode_json(entry_data, _Descriptor, description)
        if entry.get("layers"):
            digest = compute_digest(entry_data)
        elif descriptor.digest:
            digest = descriptor.digest.replace("-", ":")
        else:
            raise ModelFileError(f"{description} has an entry with neither a digest nor layers.")
        children.append(ChildManifest(descriptor.runner.strip().lower(), digest, entry))
    return children


def sort_by_preference(children: list[ChildManifest]) -> list[ChildManifest]:
    """Return `children` with those of `GGUF_RUNNERS` first."""
    ranks = {runner: rank for rank, runner in enumerate(GGUF_RUNNERS)}
    return sorted(children, key=lambda child: ranks.get(child.runner, len(ranks)))


def select_local_manifest(layout: StoreLayout, list_data: bytes, origin: str) -> bytes:
    """Return the most preferred child manifest that is in the store."""
    for child in sort_by_preference(parse_manifest_list(list_data, origin)):
        if data := child.read_manifest(layout):
            return data
    raise ModelFileError(f"{origin}: no child of the manifest list is in the store.")


def encode_manifest_list(children: list[ChildManifest]) -> bytes:
    entries = [child.entry for child in children]
    return msgspec.json.encode({"schemaVersion": 2, "mediaType": MANIFEST_LIST_TYPE, "manifests": entries})


def list_child_blobs(child: ChildManifest, data: bytes, origin: str) -> list[Layer]:
    """Return the blobs of `child`, whose manifest is `data`. The last is that manifest, unless it is inline."""
    manifest_blobs = [] if child.inline_data else [Layer(MANIFEST_TYPE, child.digest, len(data))]
    return [*parse_manifest(data, origin).blobs, *manifest_blobs]


def build_anchor(layout: StoreLayout, list_data: bytes, origin: str) -> bytes:
    """Return the manifest that represents a list in `manifests/`.

    Ollama before 0.40 reads only that directory, and deletes every blob that it does not reference. So the anchor
    is a runnable child, with the list and the local child manifests as extra layers.
    """
    extra_layers = [Layer(MANIFEST_LIST_TYPE, compute_digest(list_data), len(list_data))]
    children = parse_manifest_list(list_data, origin)
    for child in children:
        if data := read_manifest_blob(layout, child.digest):
            extra_layers.append(Layer(MANIFEST_TYPE, child.digest, len(data)))
    # Old versions may be unable to load the `llamacpp` child that a migration made from the `ggml` one.
    ggml_data = next((child.read_manifest(layout) for child in children if child.runner == "ggml"), None)
    manifest = parse_manifest(ggml_data or select_local_manifest(layout, list_data, origin), origin)
    return msgspec.json.encode(msgspec.structs.replace(manifest, layers=(*(manifest.layers or ()), *extra_layers)))
