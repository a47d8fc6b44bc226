"""obstore's client for a bucket, set up from the environment as each cloud's own tools are."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache
from typing import TYPE_CHECKING, cast

from ckpttools.errors import CkptError
from ckpttools.storage.address import BUCKET_SCHEMES, Url
from ckpttools.storage.stores.bucket import aws, azure, google
from ckpttools.storage.stores.bucket.failures import explained, region_named_in, rejected_settings
from ckpttools.storage.stores.bucket.settings import Settings

if TYPE_CHECKING:
    from obstore.store import AzureStore, GCSStore, S3Store

    Client = S3Store | GCSStore | AzureStore

_Environment = frozenset[tuple[str, str]]
_CLOUD_VARIABLES = ("AWS_", "AZURE_", "AZURITE_", "GOOGLE_", "GCE_", "CLOUDSDK_", "STORAGE_EMULATOR_", "IDENTITY_")
_OTHER_VARIABLES = re.compile(r"HOME|PATH|SSL_CERT_\w+|\w+_(PROXY|proxy)")


@dataclass(frozen=True)
class Patience:
    retries: int
    longest_pause_seconds: float
    retry_seconds: float
    """No retry starts later than this. A retry is not signed again, and S3 takes a signature for 15 minutes."""
    connect_seconds: float
    answer_seconds: float
    """For an answer to start, which includes sending a part, and for each further piece of it."""


PATIENT = Patience(retries=30, longest_pause_seconds=15, retry_seconds=600, connect_seconds=10, answer_seconds=240)
IMPATIENT = Patience(retries=6, longest_pause_seconds=0.5, retry_seconds=3, connect_seconds=4, answer_seconds=10)

_lock = threading.Lock()
_first_process: int | None = None
_regions: dict[tuple[Url, _Environment], str] = {}


def connect(url: Url, *, is_patient: bool = True) -> Client:
    """Return the client of the URL's bucket, whose paths are whole keys. It makes no request to the bucket.

    A patient client rides out minutes of faults. The other gives up on a dead endpoint in seconds.
    Raises `ExplainedFailure` for settings that cannot work.
    """
    refuse_forked_child(url)
    root, environment = _root(url), _environment()
    with _lock:
        return _client(root, environment, _regions.get((root, environment)), PATIENT if is_patient else IMPATIENT)


def follow_region(error: Exception, url: Url) -> bool:
    """If S3 failed because the bucket is in another region, have `connect` use that one, and return True.

    Call it before `explained`, which blanks the error, and repeat the request only once.
    """
    root, environment = _root(url), _environment()
    if BUCKET_SCHEMES[url.scheme] != "s3":
        return False
    region = region_named_in(error)
    if region is None and "redirect without LOCATION" in str(error):
        with _lock:
            settings = _settings(root, environment, None)
        region = aws.region_of(settings)
    if region is not None:
        _regions[root, environment] = region
        explained(error, url)  # A later failure's traceback may show this one.
    return region is not None


def refuse_forked_child(url: Url) -> None:
    """Raise if this process was forked from one that had a client. It has none of obstore's threads."""
    global _first_process
    _first_process = _first_process or os.getpid()
    if _first_process != os.getpid():
        message = f"{url} cannot be reached from a process that was forked after a bucket was used: obstore would hang."
        raise CkptError("forked", message, 'Start workers with `multiprocessing.get_context("spawn")`.', url)


def _root(url: Url) -> Url:
    return Url(*url.parts[:2])


def _environment() -> _Environment:
    names = [name for name in list(os.environ) if name.startswith(_CLOUD_VARIABLES) or _OTHER_VARIABLES.fullmatch(name)]
    return frozenset((name, value) for name in names if (value := os.environ.get(name)))


@lru_cache(maxsize=32)
def _settings(root: Url, environment: _Environment, region: str | None) -> Settings:
    cloud = BUCKET_SCHEMES[root.scheme]
    if cloud == "s3":
        return aws.settings(root, region)
    return google.settings(root) if cloud == "gs" else azure.settings(root)


@lru_cache(maxsize=64)
def _client(root: Url, environment: _Environment, region: str | None, patience: Patience) -> Client:
    try:
        import obstore.exceptions
        import obstore.store
    except ImportError as error:
        message = f"{root} needs obstore, from the extra `cloud`, and it cannot be imported: {error}."
        raise CkptError("missing_package", message, "Install it with `pip install 'obstore>=0.11.1'`.", root) from error
    with _blank_variables_unset():
        settings = _settings(root, environment, region)
        options = {
            "allow_http": (settings.endpoint or "").startswith("http:"),
            "connect_timeout": timedelta(seconds=patience.connect_seconds),
            "read_timeout": timedelta(seconds=patience.answer_seconds),
            "timeout": timedelta(days=1),  # Of a whole request, however well it is going.
            **settings.client_options,
        }
        retries = patience.retries if settings.attempts is None else settings.attempts - 1
        pauses = {
            "init_backoff": timedelta(seconds=0.05),
            "max_backoff": timedelta(seconds=patience.longest_pause_seconds),
            "base": 4,  # A pause is drawn from up to this many times the last. With 2 they would not grow.
        }
        retry = {"max_retries": retries, "retry_timeout": timedelta(seconds=patience.retry_seconds), "backoff": pauses}
        try:
            client = getattr(obstore.store, settings.store_class)(
                settings.bucket,
                config=settings.config,
                client_options=options,
                retry_config=retry,
                credential_provider=settings.credentials,
            )
        except (obstore.exceptions.BaseError, ValueError) as error:
            raise rejected_settings(error, root) from None
    return cast("Client", client)


@contextmanager
def _blank_variables_unset() -> Iterator[None]:
    """Hide variables that are set to nothing, as container files leave them. obstore and boto3 take them as values."""
    blank = [name for name, value in os.environ.items() if name.startswith(_CLOUD_VARIABLES) and not value]
    for name in blank:
        del os.environ[name]
    try:
        yield
    finally:
        os.environ.update(dict.fromkeys(blank, ""))
