"""Single requests to a bucket, with obstore's errors turned into a store's."""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from ckpttools.storage.address import Url
from ckpttools.storage.background import copy_bytes, interruptible
from ckpttools.storage.store import Status, VersionChangedError
from ckpttools.storage.stores.bucket.clients import connect, follow_region, refuse_forked_child
from ckpttools.storage.stores.bucket.failures import explained, is_failed_condition

if TYPE_CHECKING:
    from obstore import ObjectMeta
    from obstore.store import ObjectStore

Result = TypeVar("Result")

FOLDER = Status(is_folder=True, is_file=False, size=0, version=None, identity=None)

# The metadata that says which transaction uploaded an object. Azure allows no hyphen in its name.
_WRITER = "ckptwriter"
_REPEATS_OF_CUT_ANSWER = 4
_STEP_BYTES = 1 << 19


class Objects:
    """One job's way to its buckets. A failed condition raises `VersionChangedError`, and all else `OSError`."""

    def __init__(self, *, is_patient: bool = True) -> None:
        self._is_patient = is_patient
        self._clients: dict[tuple[str, ...], ObjectStore] = {}

    def list(self, folder: Url) -> dict[str, Status]:
        """Return what lies directly below a prefix. It is empty if there is no such prefix."""
        found = self._request(folder, lambda client: client.list_with_delimiter(folder.key or None))
        # Consoles and mounts mark a folder with an empty object of its name.
        files = (meta for meta in found["objects"] if meta["path"] != folder.key)
        entries = {(name := meta["path"].rpartition("/")[2]): _status(meta, folder / name) for meta in files}
        prefixes = (prefix.rpartition("/")[2] for prefix in found["common_prefixes"])
        return entries | {name: FOLDER for name in prefixes if name not in entries or not entries[name].size}

    def status(self, url: Url) -> Status:
        return _status(self._request(url, lambda client: client.head(url.key)), url)

    def read_into(self, url: Url, status: Status, offset: int, out: memoryview) -> int:
        """Fill `out`, which must lie within the object, from that version of it."""
        options: Any = {"range": (offset, offset + len(out))}
        if isinstance(status.version, str):
            options["if_match"] = f'"{status.version}"'

        def read(client: ObjectStore) -> int:
            answer, done = client.get(url.key, options=options), 0
            if _status(answer.meta, url).version != status.version:  # Not every server heeds the condition.
                raise VersionChangedError
            for chunk in answer.stream(_STEP_BYTES):
                copy_bytes(memoryview(chunk), out, done)
                done += len(chunk)
            return done

        return self._request(url, read)

    def read(self, url: Url) -> tuple[bytes, dict[str, Any]]:
        """Return a short object, and the condition under which `put` replaces just this version."""

        def read(client: ObjectStore) -> tuple[bytes, dict[str, Any]]:
            meta = (answer := client.get(url.key)).meta
            return bytes(answer.bytes()), {name: value for name in ("e_tag", "version") if (value := meta.get(name))}

        return self._request(url, read)

    def writer_of(self, url: Url) -> str | None:
        """Return the transaction that uploaded an object, or None if it is absent or another program's."""
        try:
            return self._request(
                url, lambda client: client.get(url.key, options={"head": True}).attributes.get(_WRITER)
            )
        except FileNotFoundError:
            return None

    def put(self, url: Url, data: bytes | memoryview, writer: str, mode: Any = "overwrite") -> None:
        options: Any = {"attributes": {_WRITER: writer}, "mode": mode, "use_multipart": False}
        if mode != "overwrite":
            # A server without conditions answers 501, on which a patient client would spend minutes.
            try:
                Objects()._request(url, lambda client: client.put(url.key, data, **options))
                return
            except OSError as error:
                if error.errno == errno.ENOTSUP:
                    raise
        self._request(url, lambda client: client.put(url.key, data, **options))

    def put_parts(self, url: Url, parts: Iterable[Any], part_bytes: int, writer: str, *, at_once: int) -> None:
        """Upload an object that appears when `parts` ends. If that raises, the upload is aborted."""
        options: Any = {"attributes": {_WRITER: writer}, "chunk_size": part_bytes, "max_concurrency": at_once}
        if url.parts[:2] not in self._clients:
            self.list(url)  # A first request has too little patience for a part.
        try:
            self._request_once(url, lambda client: client.put(url.key, parts, **options))
        except OSError as error:
            # If just the last answer was lost, the object is there.
            if error.errno not in (errno.ECONNRESET, errno.EIO) or self.writer_of(url) != writer:
                raise

    def delete(self, url: Url) -> None:
        with suppress(FileNotFoundError):
            self._request(url, lambda client: client.delete(url.key))

    def _request(self, url: Url, send: Callable[[ObjectStore], Result]) -> Result:
        """obstore resumes an object's data, but gives up on a listing or an error whose body is cut."""
        for _ in range(_REPEATS_OF_CUT_ANSWER):
            try:
                return self._request_once(url, send)
            except OSError as error:
                if error.errno != errno.ECONNRESET:
                    raise
        return self._request_once(url, send)

    def _request_once(self, url: Url, send: Callable[[ObjectStore], Result], *, may_follow: bool = True) -> Result:
        """Until a bucket has answered once, a failure is more likely a wrong setting than a passing fault."""
        refuse_forked_child(url)
        bucket = url.parts[:2]
        client = self._clients.get(bucket) or connect(url, is_patient=False)
        from obstore.exceptions import BaseError

        try:
            result = interruptible(lambda: send(client))
        except (BaseError, OSError, ValueError) as error:
            if is_failed_condition(error):
                raise VersionChangedError from None
            if may_follow and bucket not in self._clients and follow_region(error, url):
                return self._request_once(url, send, may_follow=False)
            raise explained(error, url) from None
        if bucket not in self._clients:
            self._clients[bucket] = connect(url, is_patient=self._is_patient)
        return result


def _status(meta: ObjectMeta, url: Url) -> Status:
    # Listings and headers differ in whether they quote an ETag.
    tag = (meta["e_tag"] or "").removeprefix("W/").strip('"')
    return Status(
        False, True, meta["size"], tag or (meta["size"], int(meta["last_modified"].timestamp())), url.canonical
    )
