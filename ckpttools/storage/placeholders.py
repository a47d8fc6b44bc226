"""What a failed save, clone or download leaves where a file should be."""

from __future__ import annotations

from ckpttools.errors import DamagedError, damaged
from ckpttools.storage.source import SourceFile
from ckpttools.wording import command

_ERROR_PAGE_STARTS = (b"<!doctype", b"<html", b"<?xml", b'{"error', b"entry not found", b"access to model")


def refuse_placeholder(file: SourceFile) -> None:
    """Raise if the file is empty, a Git LFS pointer or a server's error page."""
    path = file.path
    if not file.size:
        raise damaged(path, "is empty: its save or copy never started", "empty")
    start = file.head(256).removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if start.startswith(b"version https://git-lfs"):
        raise DamagedError(
            "lfs_pointer",
            f"{path} is a Git LFS pointer, not the file itself.",
            f"Fetch the content with {command('git', '-C', path.parent, 'lfs', 'pull')}.",
            path,
        )
    if start.startswith(_ERROR_PAGE_STARTS):
        raise DamagedError(
            "error_page",
            f"{path} is a web page or a server's error message, not the file that was asked for.",
            "Download it again from the file's direct URL, logged in if the repository is gated or private.",
            path,
        )
