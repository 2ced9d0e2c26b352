"""glibc's allocator, for the coordinator, which copies each image several times."""

import ctypes
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MMAP_BYTES = 32 * 2**20  # The most that glibc raises it to by itself. It then trims at twice that.


def reuse_large_buffers() -> None:
    """Keep freed megabytes in the heap. Faulting in new pages for a copy of an image takes longer than the copy."""
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _MMAP_BYTES)
