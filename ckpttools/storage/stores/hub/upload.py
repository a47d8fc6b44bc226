"""Sending an output's files to the Hub one at a time. They belong to no commit yet, so nothing can load them."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

from ckpttools.fixes import UseOption
from ckpttools.storage.sink import Sink
from ckpttools.storage.store import ExplainedFailure
from ckpttools.storage.stores.hub.failures import explaining, patiently
from ckpttools.storage.stores.hub.snapshot import client, timeout_seconds
from ckpttools.storage.stores.request import HubOptions
from ckpttools.wording import format_size, listed

Addition = Any
"""A `CommitOperationAdd`. Once sent it holds only a large file's digest, or a small file's bytes."""

_CARD = "README.md"
_MORE_ROOM = ("Set TMPDIR to a larger disk.", UseOption("A smaller {} needs less.", "max_shard_size"))


@dataclass(frozen=True)
class Ticket:
    """Where the files go. It holds no token: each rank uses its own."""

    repo: str
    branch: str
    prefix: str
    largest_bytes: int


class HubShare:
    files_at_once = 1

    def __init__(self, ticket: Ticket, options: HubOptions) -> None:
        require_room(ticket.largest_bytes)
        self._ticket = ticket
        self._options = options
        self._additions: list[Addition] = []

    def create(self, name: str, nbytes: int) -> Sink:
        return _SpooledFile(lambda file: self._send(self._ticket.prefix + name, file))

    def release(self) -> list[Addition]:
        return list(self._additions)

    def close(self) -> None:
        self._additions.clear()

    def _send(self, name: str, file: IO[bytes]) -> None:
        ticket = self._ticket
        with explaining(ticket.repo, is_writing=True):
            addition = addition_of(name, file)

            def send() -> None:
                file.seek(0)
                offer([addition], ticket.repo, ticket.branch, self._options)

            patiently(send, reconnect=True)
            # The library lets go of a file that it has uploaded. A small one travels in the commit itself.
            if addition.path_or_fileobj is file:
                file.seek(0)
                addition.path_or_fileobj = file.read()
            if name == _CARD:
                file.seek(0)
                self._require_valid_card(file.read())
        self._additions.append(addition)

    def _require_valid_card(self, card: bytes) -> None:
        """Ask now, before the weights are sent, about a card for which the Hub would refuse the commit."""
        from huggingface_hub import utils

        library: Any = utils
        fix = ("Correct it in the source.", UseOption("Or pass {}.", "exclude_files", _CARD))
        try:
            text = card.decode()
        except UnicodeError:
            raise ExplainedFailure(errno.EINVAL, f"{_CARD} is not UTF-8 text", fix, "bad_card") from None
        answer = library.get_session().post(
            f"{client(self._options).endpoint}/api/validate-yaml",
            json={"content": text, "repoType": "model"},
            headers=library.build_hf_headers(token=self._options.token),
            timeout=timeout_seconds(),
        )
        if answer.status_code == 400:
            said = " ".join(str(error.get("message")) for error in answer.json().get("errors", [])).rstrip(".")
            raise ExplainedFailure(errno.EINVAL, f"the Hub rejects the metadata in {_CARD}: {said}", fix, "bad_card")


def addition_of(name: str, content: Any) -> Addition:
    from huggingface_hub import CommitOperationAdd

    return CommitOperationAdd(name, content)


def offer(additions: Sequence[Addition], repo: str, branch: str, options: HubOptions) -> None:
    """Upload the large ones among these files. Raises if the commit would leave any out, as it does silently."""
    client(options).preupload_lfs_files(repo, additions, revision=branch)
    if ignored := [each.path_in_repo for each in additions if getattr(each, "_should_ignore", False)]:
        cause = f"the repository's .gitignore excludes {listed(ignored, 3)}"
        raise ExplainedFailure(errno.EINVAL, cause, "Edit that file, or choose another output.", "write_failed")


def require_room(nbytes: int) -> None:
    with _spooling():
        usage = shutil.disk_usage(folder := tempfile.gettempdir())
    if usage.total and usage.free < nbytes:
        cause = (
            f"a file of {format_size(nbytes)} has to pass through {folder}, which has {format_size(usage.free)} free"
        )
        raise ExplainedFailure(errno.ENOSPC, cause, _MORE_ROOM, "no_space")


class _SpooledFile:
    """A file on its way to the Hub, which needs its digest first. It has no name, so not even a kill leaves it."""

    in_order = False

    def __init__(self, send: Callable[[IO[bytes]], None]) -> None:
        with _spooling():
            self._file = tempfile.TemporaryFile(prefix="ckpt-")  # noqa: SIM115
        self._send = send
        self._is_unsent = False

    def write_pages(self, offset: int, data: memoryview) -> None:
        with _spooling():
            while len(data):
                count = os.pwrite(self._file.fileno(), data, offset)
                offset, data = offset + count, data[count:]

    def finish(self) -> None:
        self._is_unsent = True

    def close(self) -> None:
        """Send the file if it is finished. `finish` runs in a worker, where Ctrl-C could not stop an upload."""
        is_unsent, self._is_unsent = self._is_unsent, False
        try:
            if is_unsent:
                self._send(self._file)
        finally:
            self._file.close()


@contextmanager
def _spooling() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        code = "no_space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "write_failed"
        cause = f"{error.strerror} in the temporary folder, through which each file passes"
        raise ExplainedFailure(error.errno or errno.EIO, cause, _MORE_ROOM, code) from error
