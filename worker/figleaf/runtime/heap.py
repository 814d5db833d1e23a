"""Controls which freed memory glibc's allocator keeps, and which it returns to the kernel."""

import ctypes

import numpy as np

MAX_RETAINED_BUFFER_BYTES = 2**24


def retain_freed_buffers() -> None:
    """Keep glibc from returning freed buffers to the kernel, up to twice the size above in all.

    Page faults would otherwise add a sixth to a 12 MP JPEG's time. Freeing one block raises the
    dynamic thresholds of mallopt(3), and does no harm under another allocator.
    """
    np.empty(MAX_RETAINED_BUFFER_BYTES, np.uint8)


def trim_heap() -> None:
    """Return every free page of the heap to the kernel, if the C library has malloc_trim(3).

    free(3) returns only the top of the heap, and loading a network leaves free blocks below its
    weights, about as large as its file.
    """
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(ctypes.c_size_t(0))
