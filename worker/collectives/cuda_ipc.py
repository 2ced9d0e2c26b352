"""GPU memory that other processes can open, straight from the driver. The current context must be the device's.

Torch's own sharing keeps files in /dev/shm, which a killed process leaves behind. This memory goes with its process.
"""

import ctypes
from functools import cache

_LAZY_ENABLE_PEER_ACCESS = 1


class _Handle(ctypes.Structure):
    _fields_ = (("opaque", ctypes.c_ubyte * 64),)


class SharedBuffer:
    """Never freed, since peers may still store into it. `torch.as_tensor` views it as bytes."""

    def __init__(self, size: int) -> None:
        address, handle = ctypes.c_uint64(), _Handle()
        _call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size))
        _call("cuIpcGetMemHandle", ctypes.byref(handle), address)
        self.address, self.handle = address.value, bytes(handle).hex()
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (self.address, False),
            "version": 2,
        }


def open_buffer(handle: str) -> int:
    """The address here of another process's SharedBuffer."""
    address, opaque = ctypes.c_uint64(), _Handle.from_buffer_copy(bytes.fromhex(handle))
    _call("cuIpcOpenMemHandle_v2", ctypes.byref(address), opaque, ctypes.c_uint(_LAZY_ENABLE_PEER_ACCESS))
    return address.value


def _call(function: str, *args: object) -> None:
    if status := getattr(_driver(), function)(*args):
        name = ctypes.c_char_p()
        _driver().cuGetErrorName(status, ctypes.byref(name))
        raise OSError(f"{function} gave {name.value.decode() if name.value else status}")


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
