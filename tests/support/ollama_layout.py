"""Writes stores in the layout of Ollama 0.40, independently of puna's code."""

import hashlib
import json
import os

MANIFEST_TYPE = "application/vnd.docker.distribution.manifest.v2+json"
LIST_TYPE = "application/vnd.ollama.manifest.list.v2+json"
V2_ENTRY = "manifests-v2/ollama.com/library/m/latest"
LEGACY_ENTRY = "manifests/registry.ollama.ai/library/m/latest"


def encode_json(document):
    return json.dumps(document).encode()


def get_blob_path(store, descriptor):
    return store.root / "blobs" / descriptor["digest"].replace(":", "-")


def write_file(store, relative_path, data):
    path = store.root / relative_path
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def write_blob(store, media_type, data):
    """Write a blob that is older than the grace period of `prune`, and return its descriptor."""
    descriptor = {"mediaType": media_type, "digest": f"sha256:{hashlib.sha256(data).hexdigest()}", "size": len(data)}
    write_file(store, get_blob_path(store, descriptor), data)
    os.utime(get_blob_path(store, descriptor), (0, 0))
    return descriptor


def build_manifest(store, *weights, kind="model", **config):
    return {
        "schemaVersion": 2,
        "mediaType": MANIFEST_TYPE,
        "config": write_blob(store, "application/vnd.docker.container.image.v1+json", encode_json(config)),
        "layers": [write_blob(store, f"application/vnd.ollama.image.{kind}", data) for data in weights],
    }


def build_list(store, *runners, absent=()):
    """Each child's weights are its runner's name. The manifests of the `absent` runners are not in the store."""
    children = [{"mediaType": MANIFEST_TYPE, "digest": "sha256:" + "0" * 64, "runner": runner} for runner in absent]
    for runner in runners:
        manifest = build_manifest(store, runner.encode(), kind="tensor" if runner == "mlx" else "model")
        digest = write_blob(store, MANIFEST_TYPE, encode_json(manifest))["digest"]
        children.append({"mediaType": MANIFEST_TYPE, "digest": digest, "runner": runner})
    return {"schemaVersion": 2, "mediaType": LIST_TYPE, "manifests": children}


def link_entry(store, document, relative_path=V2_ENTRY):
    descriptor = write_blob(store, document["mediaType"], encode_json(document))
    path = store.root / relative_path
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(get_blob_path(store, descriptor), path.parent))
    return descriptor


def write_pulled_model(store, manifest):
    descriptor = link_entry(store, manifest)
    write_file(store, LEGACY_ENTRY, encode_json(manifest | {"layers": [*manifest["layers"], descriptor]}))
    return descriptor


def backdate_blobs(store):
    for path in store.root.glob("blobs/*"):
        os.utime(path, (0, 0))
