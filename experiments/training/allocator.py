"""When glibc gives freed memory back to the system. With another C library these do nothing."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From malloc.h.


def reuse_freed_memory() -> None:
    """glibc returns each freed block of over 32 MiB at once, so a step on a CPU would fault its buffers in anew."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 64 * 2**20)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 128 * 2**20)


def release_freed_memory() -> None:
    """glibc would keep the hundreds of megabytes that loading and compiling have freed."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
