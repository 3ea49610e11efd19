"""The threads of a step: as many as PyTorch uses, in place of its own."""

import ctypes
import functools
import os
import sys

import torch

from .. import _native

# With fewer weights than this, waking other threads takes longer than it saves.
SHARED_WEIGHTS = 1 << 18

ALONE = _native.Threads(1, 0)
_IMPORTED_IN = os.getpid()


def threads_for(weights: int) -> _native.Threads:
    count = 1 if weights < SHARED_WEIGHTS else torch.get_num_threads()
    # GNU's OpenMP hangs in a forked child, where its threads are gone.
    return ALONE if count == 1 else _start(count, os.getpid() == _IMPORTED_IN)


@functools.lru_cache(maxsize=1)
def _start(count: int, parks_openmp: bool) -> _native.Threads:
    return _native.Threads(count, _openmp_parallel() if parks_openmp else 0)


def _openmp_parallel() -> int:
    """The address of `GOMP_parallel` in the runtime that PyTorch is linked to, or 0."""
    if sys.platform != "linux" or not torch.backends.openmp.is_available():
        return 0
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return 0 if function is None else ctypes.cast(function, ctypes.c_void_p).value or 0
