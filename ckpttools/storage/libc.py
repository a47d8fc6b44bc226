"""Linux calls that Python lacks, or makes while holding the GIL."""

from __future__ import annotations

import ctypes
import errno
import os
from collections.abc import Callable
from functools import cache
from typing import Any

MADV_DONTNEED = 4
MADV_POPULATE_WRITE = 23


def fallocate(descriptor: int, nbytes: int) -> None:
    """Reserve a file's space, or raise OSError.

    `os.posix_fallocate` would not do: where the file system cannot reserve, glibc writes a byte into every block.
    """
    types = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)
    # musl has 64-bit offsets under the plain name only.
    _call(_function("fallocate64", *types) or _function("fallocate", *types), descriptor, 0, 0, nbytes)


def madvise(address: int, nbytes: int, advice: int) -> None:
    _call(_function("madvise", ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int), address, nbytes, advice)


@cache
def _function(name: str, *argument_types: Any) -> Callable[..., int] | None:
    function = getattr(ctypes.CDLL(None, use_errno=True), name, None)
    if function is not None:
        function.argtypes = argument_types
    return function


def _call(function: Callable[..., int] | None, *arguments: int) -> None:
    if function is None:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    while function(*arguments):
        if (number := ctypes.get_errno()) != errno.EINTR:
            raise OSError(number, os.strerror(number))
