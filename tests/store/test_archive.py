"""`export` and `import`."""

import hashlib
import io
import json
import random
import subprocess
import tarfile

import pytest

from puna.errors import ModelFileError, PunaError, RequestError
from puna.store import ModelName
from puna.store.archive import export_model, import_model
from tests.support.processes import PUNA_COMMAND
from tests.support.stores import build_environment, list_verified_blobs, make_random_bytes, put_model, run_puna


@pytest.fixture
def model(store, tmp_path):
    (tmp_path / "adapter").write_bytes(b"adapter")
    return put_model(
        store, "team/m:v1", make_random_bytes(3000), system="Be brief.", adapters=(str(tmp_path / "adapter"),)
    )


@pytest.fixture
def archive(store, model):
    export_model(store, model, output := io.BytesIO())
    return output.getvalue()


def import_archive(store, data, name=None):
    return import_model(store, io.BytesIO(data), "m.tar", name and ModelName.parse(name))


def test_export_and_import_through_pipe(store, other_store, model):
    with subprocess.Popen(
        [*PUNA_COMMAND, "export", "team/m:v1", "-"], env=build_environment(store), stdout=subprocess.PIPE
    ) as source:
        result = run_puna(other_store, "import", "-", stdin=source.stdout)

    assert (source.returncode, result.returncode, result.stdout) == (0, 0, "imported 'team/m:v1'\n")
    assert other_store.get_model("team/m:v1").data == model.data and list_verified_blobs(
        other_store
    ) == list_verified_blobs(store)


def test_export_overwrites_only_with_force(store, archive, tmp_path):
    path = tmp_path / "my model.tar"
    path.write_text("mine")
    assert "--force" in run_puna(store, "export", "team/m:v1", path).stderr and path.read_text() == "mine"
    assert run_puna(store, "export", "team/m:v1", path, "--force").returncode == 0 and path.read_bytes() == archive


def test_corrupt_model_is_not_exported(store, model, tmp_path):
    layer = model.manifest.layers[0]
    store.get_blob_path(model, layer).write_bytes(bytes(layer.size))
    (output := tmp_path / "out").mkdir()

    result = run_puna(store, "export", "team/m:v1", output / "m.tar")
    assert result.returncode == 1 and layer.digest in result.stderr and not list(output.iterdir())


def test_archive_is_tar_in_oci_layout(archive, model):
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        files = {entry.name: tar.extractfile(entry).read() for entry in tar}
    (entry,) = json.loads(files.pop("index.json"))["manifests"]

    assert json.loads(files.pop("oci-layout")) == {"imageLayoutVersion": "1.0.0"}
    assert files[f"blobs/sha256/{entry['digest'][7:]}"] == model.data
    assert all(name == f"blobs/sha256/{hashlib.sha256(data).hexdigest()}" for name, data in files.items())


def test_truncated_archive_stores_nothing(other_store, archive):
    for length in (*range(1, len(archive), 331), len(archive) - 1):
        with pytest.raises(ModelFileError, match=r"^m\.tar: "):
            import_archive(other_store, archive[:length])
        assert not list_verified_blobs(other_store) and not other_store.list_models().models


def test_bit_flip_is_rejected_or_has_no_effect(store, other_store, archive, model):
    rng = random.Random(0)
    rejected_count = 0
    name_offset = archive.index(b"team/m:v1")
    for offset in (name_offset, *rng.sample([index for index, byte in enumerate(archive) if byte], 60)):
        data = bytearray(archive)
        data[offset] ^= 1 << rng.randrange(8)
        try:
            imported = import_archive(other_store, data)
        except PunaError:
            rejected_count += 1
        else:
            assert (imported.name, imported.data, list_verified_blobs(other_store)) == (
                model.name,
                model.data,
                list_verified_blobs(store),
            )
    assert rejected_count > 50


@pytest.mark.parametrize(
    ("name", "entry_type", "size"),
    [
        ("../../outside", tarfile.REGTYPE, 0),
        ("index.json", tarfile.SYMTYPE, 0),
        ("index.json", tarfile.XHDTYPE, 1 << 40),
        ("index.json", tarfile.REGTYPE, 1 << 40),
    ],
)
def test_unexpected_entry_is_rejected_at_header(other_store, archive, name, entry_type, size):
    entry = tarfile.TarInfo(name)
    entry.type = entry_type
    entry.size = size
    with pytest.raises(ModelFileError, match=r"not an archive as|the limit is"):
        import_archive(other_store, archive[:1024] + entry.tobuf(tarfile.GNU_FORMAT))
    assert not other_store.root.exists()


@pytest.mark.parametrize(
    ("data", "description"), [(b"", "empty"), (b"GGUF" + bytes(600), "GGUF"), (b"\x1f\x8b\x08", "compressed")]
)
def test_wrong_file_type_is_reported(other_store, data, description):
    with pytest.raises(ModelFileError, match=description):
        import_archive(other_store, data)


def test_import_replaces_only_by_explicit_name(other_store, archive, model):
    existing_model = put_model(other_store, "team/m:v1", b"mine")
    with pytest.raises(RequestError, match="already stored as team/m:v1"):
        import_archive(other_store, archive)
    assert (
        import_archive(other_store, archive, "new").data == model.data
        and other_store.get_model("team/m:v1").data == existing_model.data
    )
    assert (
        import_archive(other_store, archive, "team/m:v1").data
        == import_archive(other_store, archive).data
        == model.data
    )
