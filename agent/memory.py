"""Keeps the resident size flat over weeks."""

import ctypes

_M_MMAP_THRESHOLD = -3
_LIBC = ctypes.CDLL(None)
_GLIBC = hasattr(_LIBC, "malloc_trim")  # musl has neither call, and needs none


def keep_large_buffers_apart() -> None:
    """Once glibc has freed a buffer of a whole ring, it would otherwise keep twice that in each thread's arena."""
    if _GLIBC:
        _LIBC.mallopt(_M_MMAP_THRESHOLD, 256 << 10)


def give_back_free_memory() -> None:
    """Batches of ever-changing size leave holes in each thread's arena, which glibc would keep for good."""
    if _GLIBC:
        _LIBC.malloc_trim(ctypes.c_size_t(0))
