"""Calls straight into NVIDIA's driver. The thread's current context must be the device's."""

import ctypes
from functools import cache


def call_driver(function: str, *args: object, keep_interpreter: bool = False) -> None:
    """`keep_interpreter` holds the GIL, for a call that takes less time than winning it back from other threads."""
    driver = _open_driver(keep_interpreter)
    if status := getattr(driver, function)(*args):
        name = ctypes.c_char_p()
        driver.cuGetErrorName(status, ctypes.byref(name))
        raise OSError(f"{function} gave {name.value.decode() if name.value else status}")


@cache
def _open_driver(keep_interpreter: bool) -> ctypes.CDLL:
    return (ctypes.PyDLL if keep_interpreter else ctypes.CDLL)("libcuda.so.1")
