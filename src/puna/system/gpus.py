"""Lists the machine's GPUs from what the operating system records, without loading any driver."""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from puna.system import native_code, procfs

_PCI_VENDORS = {"10de": "NVIDIA", "1002": "AMD", "8086": "Intel"}
_OUTPUT_KEY = re.compile(r"\\Registry\\Machine\\(?P<path>(?P<adapter>.*)\\\d+)", re.IGNORECASE)


class InstalledGpu(NamedTuple):
    vendor: str  # NVIDIA, AMD, Intel or Apple
    name: str


def list_installed_gpus() -> list[InstalledGpu]:
    if sys.platform == "darwin":
        return [InstalledGpu("Apple", "Apple GPU")] if native_code.get_architecture() == "aarch64" else []
    return list(_iterate_windows_gpus() if sys.platform == "win32" else _iterate_linux_gpus())


def supports_triton() -> bool:
    return sys.platform == "linux"


def find_cuda_toolkit_version(major_versions: Iterable[int]) -> int:
    """Return the first of `major_versions` whose cuBLAS is on the library search path, or else 0."""
    from ctypes.util import find_library

    if sys.platform == "win32":
        return next((version for version in major_versions if find_library(f"cublas64_{version}")), 0)
    library_name = find_library("cublas")
    return next((version for version in major_versions if library_name == f"libcublas.so.{version}"), 0)


def _iterate_linux_gpus() -> Iterator[InstalledGpu]:
    """A container's sysfs also lists the host's GPUs, so only those with a device file count."""
    device_directory = procfs.ROOT / "dev"
    nvidia_count = len(list(device_directory.glob("nvidia[0-9]*")))
    is_wsl_with_cuda = (procfs.ROOT / "usr/lib/wsl/lib/libcuda.so.1").exists()
    yield from [InstalledGpu("NVIDIA", "NVIDIA GPU")] * (nvidia_count or is_wsl_with_cuda)
    for node in sorted(device_directory.glob("dri/renderD*")):
        vendor_id = "".join(procfs.read_words(procfs.ROOT / "sys/class/drm" / node.name / "device/vendor"))
        vendor = _PCI_VENDORS.get(vendor_id.removeprefix("0x"))
        if vendor and not (vendor == "NVIDIA" and nvidia_count):
            yield InstalledGpu(vendor, f"{vendor} GPU")


def _iterate_windows_gpus() -> Iterator[InstalledGpu]:
    """The device map is rebuilt at each boot, so it omits removed adapters. It has a value for each display output."""
    if sys.platform == "win32":
        import winreg

        adapter_keys: dict[str, str] = {}  # by the adapter's GUID
        with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"HARDWARE\DEVICEMAP\VIDEO") as device_map:
            for index in range(winreg.QueryInfoKey(device_map)[1]):
                if match := _OUTPUT_KEY.fullmatch(str(winreg.EnumValue(device_map, index)[1])):
                    adapter_keys.setdefault(match["adapter"], match["path"])
        for path in adapter_keys.values():
            with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as adapter:
                device_id = str(winreg.QueryValueEx(adapter, "MatchingDeviceId")[0]).lower()
                if vendor := _PCI_VENDORS.get(device_id.partition("ven_")[2][:4]):
                    yield InstalledGpu(vendor, str(winreg.QueryValueEx(adapter, "DriverDesc")[0]))
    else:
        yield from ()
