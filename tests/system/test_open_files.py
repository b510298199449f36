"""File operations that need different calls on Windows give the same results on every system."""

import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import puna
from puna.files import atomic_write, create_scratch_file
from puna.formats.file_version import get_file_state
from puna.formats.model_directory import is_contained_path
from puna.formats.open_file import OpenFile
from puna.system import file_io, lock_file, paths
from tests.support.server import wait_until

DATA = bytes(range(256)) * 64 + b"\r\n\x1a\n"  # text mode would change line ends, and stop at 0x1a


@pytest.fixture
def path(tmp_path):
    (tmp_path / "dätä 語").write_bytes(DATA)
    return tmp_path / "dätä 語"


def test_concurrent_positional_reads_return_their_own_ranges(path):
    file = OpenFile(path)
    offsets = range(0, len(DATA) + 200, 37)
    with ThreadPoolExecutor(4) as pool:
        chunks = list(pool.map(lambda offset: file_io.read_at(file.descriptor, 100, offset), offsets))
    assert chunks == [DATA[offset : offset + 100] for offset in offsets]
    with file.open_stream() as stream:
        assert stream.read() == DATA


def test_sparse_file_is_written_and_read_beyond_4_gb(tmp_path):
    with (tmp_path / "sparse").open("w+b") as file:
        file_io.extend_sparse_file(file, 5 << 30)
        assert file_io.write_at(file.fileno(), memoryview(b"a\nb"), (1 << 32) + 1) == 3
        assert file_io.read_at(file.fileno(), 5, 1 << 32) == b"\0a\nb\0"
        assert file_io.read_at(file.fileno(), 5, 0) == bytes(5)
        assert os.fstat(file.fileno()).st_size == 5 << 30
    (tmp_path / "sparse").unlink()


@pytest.mark.parametrize("is_removed_first", [False, True])
def test_open_file_keeps_its_contents_when_its_path_is_reused(path, is_removed_first):
    file = OpenFile(path)
    if is_removed_first:
        paths.remove_file(path)
        assert not path.exists()
    with atomic_write(path) as new_file:
        new_file.write(b"new")

    assert (path.read_bytes(), file.read(0, len(DATA))) == (b"new", DATA)
    del file
    assert list(path.parent.iterdir()) == [path]


def test_file_state_changes_with_an_edit_that_restores_the_mtime(path):
    file = OpenFile(path)
    original = file_io.stat_file(path)
    assert get_file_state(original) == get_file_state(os.fstat(file.descriptor))

    def edit_file():
        path.write_bytes(DATA[::-1])
        os.utime(path, ns=(original.st_atime_ns, original.st_mtime_ns))
        return get_file_state(file_io.stat_file(path)) != get_file_state(original)

    wait_until(edit_file, timeout=10)  # the clock may not have ticked yet


def test_access_time_is_set_through_a_read_only_descriptor(path):
    modification_time = path.stat().st_mtime_ns
    access_time = (int(time.time()) + 1000) * 10**9
    with file_io.open_shared(path) as file:
        file_io.set_access_time(file.fileno(), access_time)
    assert (path.stat().st_atime_ns, path.stat().st_mtime_ns) == (access_time, modification_time)


def test_lock_excludes_other_locks_but_not_reads(path):
    with file_io.open_shared(path) as other_file:
        with path.open("r+b") as file:
            assert lock_file(file.fileno())
            assert not lock_file(other_file.fileno(), is_shared=True, blocking=False)
            assert other_file.read() == DATA
        wait_until(lambda: lock_file(other_file.fileno(), is_shared=True, blocking=False))


def test_scratch_file_outlives_its_block_for_a_library_and_is_then_deleted(tmp_path):
    with create_scratch_file(tmp_path) as (file, scratch_path):
        file.write(DATA)
        file.seek(0)
        library_file = scratch_path.open("rb")
    with library_file:
        assert library_file.read() == DATA
    with create_scratch_file(tmp_path):
        pass
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("text", ["/a", "\\a", "C:a", "C:\\a", "//host/share/a", "a/../../b", "a\\..\\..\\b", "a\0"])
def test_path_in_a_model_file_cannot_leave_its_directory(text):
    assert not is_contained_path(text)
    assert is_contained_path("shards/model..1.safetensors")


def test_only_the_system_package_tests_for_the_operating_system():
    package_directory = Path(puna.__file__).parent
    pattern = re.compile(rb"sys\.platform|os\.name\b|hasattr\((os|mmap)\b|os\.p(read|write)|start_new_session|/dev/fd")
    sources = [path for path in package_directory.rglob("*.py") if path.parent != package_directory / "system"]
    assert [path.name for path in sources if pattern.search(path.read_bytes())] == []
