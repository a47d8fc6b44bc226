"""Reading part of a file at one commit, past the cache."""

from __future__ import annotations

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from ckpttools.storage.store import ExplainedFailure
from ckpttools.storage.stores.hub.failures import explaining, patiently
from ckpttools.storage.stores.hub.snapshot import timeout_seconds

_CHUNK_BYTES = 1 << 18
# Some mirrors answer each range with the whole file, whose start then has to be read and dropped.
_MOST_SKIPPED_BYTES = 1 << 26


class RangeReader:
    is_remote = True

    def __init__(self, repo: str, commit: str, name: str, size: int, token: str | None) -> None:
        self._repo = repo
        self._commit = commit
        self._name = name
        self._size = size
        self._token = token
        self._signed_url: str | None = None
        """Where the Hub last sent us. Going straight there saves a request, until the signature expires."""

    def read_into(self, offset: int, out: memoryview) -> int:
        if not (out := out[: max(0, self._size - offset)]):
            return 0
        with explaining(self._repo):
            patiently(lambda: self._fill(offset, out), reconnect=True)
        return len(out)

    def _fill(self, offset: int, out: memoryview) -> None:
        from huggingface_hub import hf_hub_url, utils

        if signed_url := self._signed_url:
            try:
                self._get(signed_url, {}, offset, out)
                return
            except Exception:
                self._signed_url = None
        url = hf_hub_url(self._repo, self._name, revision=self._commit)
        # Both HTTP clients drop the token when a redirect leaves the host.
        reached = self._get(url, utils.build_hf_headers(token=self._token), offset, out)  # type: ignore[attr-defined]
        if urlsplit(reached).netloc != urlsplit(url).netloc:
            self._signed_url = reached

    def _get(self, url: str, headers: dict[str, str], offset: int, out: memoryview) -> str:
        """Fill `out`, and return the URL that answered."""
        span = f"{offset}-{offset + len(out) - 1}"
        with _streamed(url, headers | {"Range": f"bytes={span}", "Accept-Encoding": "identity"}) as (response, chunks):
            if response.status_code == 206:
                position, is_right = offset, response.headers.get("Content-Range") == f"bytes {span}/{self._size}"
            else:
                position, is_right = 0, response.headers.get("Content-Length", str(self._size)) == str(self._size)
                is_right |= "Content-Encoding" in response.headers
            if not is_right or offset - position > _MOST_SKIPPED_BYTES:
                fix = f"Check HF_ENDPOINT and any proxy, or first run `hf download {self._repo}`."
                raise ExplainedFailure(errno.EIO, "the server does not send the range asked for", fix, "read_failed")
            end = offset + len(out)
            for chunk in chunks:
                first, last = max(position, offset), min(position + len(chunk), end)
                if first < last:
                    out[first - offset : last - offset] = chunk[first - position : last - position]
                position += len(chunk)
                # A body that is read to its end leaves the connection fit for the next request.
                if position > end:
                    break
            if position < end:
                raise ConnectionError("the answer was cut short")
            return str(response.url)


@contextmanager
def _streamed(url: str, headers: dict[str, str]) -> Iterator[tuple[Any, Iterator[bytes]]]:
    """Yield a response and its body, through the library's client: httpx, or requests before release 1.0."""
    from huggingface_hub import utils

    library: Any = utils
    session, options = library.get_session(), {"headers": headers, "timeout": timeout_seconds()}
    is_httpx = callable(session.stream)
    with session.stream("GET", url, **options) if is_httpx else session.get(url, stream=True, **options) as response:
        if is_httpx and response.status_code >= 400:
            response.read()
        library.hf_raise_for_status(response)
        yield response, (response.iter_bytes if is_httpx else response.iter_content)(_CHUNK_BYTES)
