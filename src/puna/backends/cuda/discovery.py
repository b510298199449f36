"""Finds usable GPUs. Importing this module needs neither Triton nor a driver."""

import ctypes
import functools
import logging
from collections.abc import Sequence

from puna.backends.cuda.device import Device
from puna.errors import PunaError, UnsupportedError

log = logging.getLogger("puna")

_DRIVER_LIBRARY = "libcuda.so.1"


@functools.cache
def get_usable_devices() -> Sequence[Device]:
    """Return the usable devices. If there is none, log the reason once."""
    try:
        return _find_devices()
    except PunaError as cause:
        log.warning("PUNA_BACKEND is cuda, but models run on the CPU. %s", cause)
        return ()


def _find_devices() -> Sequence[Device]:
    try:
        import triton
    except (ImportError, OSError) as error:
        raise UnsupportedError(
            f"Triton cannot be loaded: {error}. On Linux, install it with `pip install '.[cuda]'` in a clone of puna."
        ) from None
    if triton.knobs.runtime.interpret:
        from puna.backends.cuda.interpreted import InterpretedDevice

        return [InterpretedDevice()]
    from puna.backends.cuda.driver import Driver
    from puna.backends.cuda.gpu import find_usable_gpus

    try:
        driver = Driver(ctypes.CDLL(_DRIVER_LIBRARY))
    except (OSError, AttributeError) as error:
        raise UnsupportedError(
            f"NVIDIA's driver is missing or too old: {error}. Install it, or in a container pass `--gpus all`."
        ) from None
    return find_usable_gpus(driver)
