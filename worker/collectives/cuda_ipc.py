"""GPU memory that other processes can open, straight from the driver. The current context must be the device's.

Torch's own sharing keeps files in /dev/shm, which a killed process leaves behind. This memory goes with its process.
"""

import ctypes

from shardline.worker.cuda_driver import call_driver

_LAZY_ENABLE_PEER_ACCESS = 1


class _Handle(ctypes.Structure):
    _fields_ = (("opaque", ctypes.c_ubyte * 64),)


class SharedBuffer:
    """Never freed, since peers may still store into it. `torch.as_tensor` views it as bytes."""

    def __init__(self, size: int) -> None:
        address, handle = ctypes.c_uint64(), _Handle()
        call_driver("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size))
        call_driver("cuIpcGetMemHandle", ctypes.byref(handle), address)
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
    call_driver("cuIpcOpenMemHandle_v2", ctypes.byref(address), opaque, ctypes.c_uint(_LAZY_ENABLE_PEER_ACCESS))
    return address.value
