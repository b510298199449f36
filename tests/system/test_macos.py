"""The macOS code paths, against a stand-in for libSystem."""

import ctypes
import errno
import mmap
import os
import ssl
import struct
import sys
from types import SimpleNamespace

import psutil
import pytest
import truststore

from puna.system import cpu, darwin, file_io, memory, network, procfs, topology

GB = 10**9
M4_PRO = {
    "hw.physicalcpu": 12,
    "hw.nperflevels": 2,
    "hw.perflevel0.name": "Performance",
    "hw.perflevel0.physicalcpu": 8,
    "hw.perflevel1.name": "Efficiency",
    "hw.perflevel1.physicalcpu": 4,
}


class StandInLibSystem:
    def __init__(self):
        self.sysctls = {}
        self.memory_by_pid = {}

    def sysctlbyname(self, name, buffer, size, new_value, new_size):
        value = self.sysctls.get(name.decode())
        if value is None:
            return -1
        data = value.encode() + b"\0" if isinstance(value, str) else struct.pack("I", value)
        buffer[: len(data)] = data
        size[0] = len(data)
        return 0

    def proc_pid_rusage(self, pid, flavor, usage):
        if pid not in self.memory_by_pid:
            return -1
        # In <sys/resource.h>, `ri_resident_size` and `ri_phys_footprint` follow a UUID and six counters.
        data = struct.pack("64x2Q16x", *self.memory_by_pid[pid])
        assert (flavor, ctypes.sizeof(usage.contents)) == (0, len(data))
        ctypes.memmove(usage, data, len(data))
        return 0


@pytest.fixture
def mac(monkeypatch, tmp_path):
    library = StandInLibSystem()
    monkeypatch.setattr(darwin, "_load_libsystem", lambda: library)
    monkeypatch.setattr(procfs, "ROOT", tmp_path)
    for module in (cpu, file_io, memory, network, topology):
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform="darwin"))
    return library


@pytest.mark.parametrize(
    ("sysctls", "expected"),
    [
        (M4_PRO, 8),
        (M4_PRO | {"hw.perflevel0.name": "Super", "hw.perflevel1.name": "Performance"}, 12),
        ({"hw.physicalcpu": 6}, 6),
    ],
)
def test_efficiency_cores_get_no_thread(mac, monkeypatch, sysctls, expected):
    monkeypatch.setattr(topology, "count_usable_cores", lambda: 12)
    mac.sysctls = sysctls

    assert topology.count_compute_threads() == expected


def test_i8mm_is_detected(mac):
    assert cpu.detect_arm_features() == {"neon", "dotprod"}
    mac.sysctls["hw.optional.arm.FEAT_I8MM"] = 1
    assert cpu.detect_arm_features() == {"neon", "dotprod", "i8mm"}


def test_compressed_and_mapped_pages_count_as_resident(mac):
    mac.memory_by_pid = {10: (GB, 5 * GB), 11: (3 * GB, GB)}

    assert [memory.get_resident_bytes(pid) for pid in (10, 11, 12)] == [5 * GB, 3 * GB, 0]


def test_page_cache_is_available_except_what_puna_maps(mac, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2 * GB))
    mac.sysctls = {
        "vm.page_free_count": GB // mmap.PAGESIZE,
        "vm.page_pageable_external_count": 9 * GB // mmap.PAGESIZE,
    }
    mac.memory_by_pid[os.getpid()] = (4 * GB, GB)

    (limit,) = memory.get_memory_limits()

    assert limit.free_bytes == pytest.approx(7 * GB, rel=0.001)


def test_sync_flushes_the_drive_cache_where_the_file_system_can(mac, monkeypatch):
    calls = []

    def control_file(descriptor, command):
        calls.append(command)
        if descriptor:  # each descriptor fails with the error number that it equals
            raise OSError(descriptor, "")

    monkeypatch.setitem(sys.modules, "fcntl", SimpleNamespace(fcntl=control_file, F_FULLFSYNC="full"))
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append("fsync"))

    file_io.sync_file(0)
    file_io.sync_file(errno.ENOTSUP)
    with pytest.raises(OSError):
        file_io.sync_file(errno.EIO)

    assert calls == ["full", "full", "fsync", "full"]


def test_keychain_is_trusted_unless_a_certificate_file_is_set(mac, monkeypatch, tmp_path):
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.delenv("SSL_CERT_DIR", raising=False)
    context = network.create_ssl_context()
    assert isinstance(context, truststore.SSLContext)
    assert context.check_hostname and context.verify_mode == ssl.CERT_REQUIRED

    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    assert type(network.create_ssl_context()) is ssl.SSLContext
