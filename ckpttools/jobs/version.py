"""`ckpt --version`."""

from __future__ import annotations

from ckpttools._version import __version__
from ckpttools.tensors import kernel


def version_text() -> str:
    """Return the release on one line, and the kernel in use on the next."""
    return f"ckpttools {__version__}\nkernel: {kernel.describe()}"
