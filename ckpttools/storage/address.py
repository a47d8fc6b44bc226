"""From what a user typed to a path, which may be a URL."""

from __future__ import annotations

import os
import re
from pathlib import Path, PosixPath

from ckpttools.errors import UsageError

StrPath = str | os.PathLike[str]

BUCKET_SCHEMES = {
    **dict.fromkeys(("s3", "s3a"), "s3"),
    **dict.fromkeys(("gs", "gcs"), "gs"),
    **dict.fromkeys(("az", "azure", "abfs", "abfss"), "az"),
}
"""The cloud behind each spelling."""
HUB_SCHEME = "hf"

_URL = re.compile(r"\s*(?P<scheme>[a-zA-Z][a-zA-Z0-9+]+):(?P<slashes>//?)(?P<rest>.*)", re.DOTALL)
_SIGNED = re.compile(r"\?(.*&)?(sig|signature|x-amz-[\w-]+|x-goog-[\w-]+)=", re.IGNORECASE)


class Url(PosixPath):
    """A place in a bucket or on the Hub. It is joined and split like any path, and prints with both its slashes.

    The parts are `scheme:`, the bucket or owner, and the key's segments. It must never reach the `os` module.
    """

    __slots__ = ()

    def __str__(self) -> str:
        return re.sub(r"^(\w+):/?", r"\1://", super().__str__())

    @property
    def parent(self) -> Url:
        """A bucket's root is its own parent, as `/` is."""
        return Url(*self.parts[: max(2, len(self.parts) - 1)])

    @property
    def parents(self) -> tuple[Url, ...]:
        return tuple(Url(*self.parts[:count]) for count in range(len(self.parts) - 1, 1, -1))

    def relative_to(self, other: StrPath) -> Path:  # type: ignore[override]
        return Path(*self.parts).relative_to(Path(other))

    def is_relative_to(self, other: StrPath) -> bool:  # type: ignore[override]
        return isinstance(other, Url) and self.parts[: len(other.parts)] == other.parts

    @property
    def scheme(self) -> str:
        return self.parts[0].removesuffix(":")

    @property
    def canonical(self) -> Url:
        """Equal for all spellings of a scheme."""
        return Url(f"{BUCKET_SCHEMES.get(self.scheme, self.scheme)}:", *self.parts[1:])

    @property
    def bucket(self) -> str:
        return "".join(self.parts[1:2])

    @property
    def key(self) -> str:
        return "/".join(self.parts[2:])


def path_of(typed: StrPath) -> Path:
    """Return a `Url`, or a local path with `~` expanded. Call it once: a second call would expand `./~`."""
    match = _URL.fullmatch(os.fspath(typed))
    is_known = match is not None and match["scheme"].lower() in (*BUCKET_SCHEMES, HUB_SCHEME)
    # `Path("s3://a/b")` has lost a slash, and must not become a local folder.
    if match is None or not (is_known or match["slashes"] == "//"):
        return Path(os.path.expanduser(typed))
    scheme, rest = match["scheme"].lower(), match["rest"]
    # These errors do not repeat the address, which may hold a secret.
    if not is_known:
        fix = (
            "Write a bucket as s3://BUCKET/KEY, gs://BUCKET/KEY or az://CONTAINER/KEY, and the Hub as hf://OWNER/NAME."
        )
        raise UsageError(f"ckpt does not take {scheme}:// addresses.", f"{fix} Mount or download anything else.")
    if scheme in BUCKET_SCHEMES and (":" in rest.partition("/")[0] or _SIGNED.search(rest)):
        message = f"That {scheme}:// address holds credentials or a port."
        raise UsageError(message, "Give only the bucket and the key, and the rest in environment variables.")
    url = Url(f"{scheme}:", rest.rstrip("\r\n").lstrip("/"))
    if not url.bucket or rest.startswith("/") or ".." in url.parts:
        raise UsageError(f"{scheme}://{rest} is not an address.", f"Write it as {scheme}://NAME/PATH, without `..`.")
    return url
