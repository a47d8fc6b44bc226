"""Plain words for what huggingface_hub raises. Its errors, and its HTTP client's, differ from release to release."""

from __future__ import annotations

import errno
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from ckpttools.errors import CkptError, NotFoundError, StorageError
from ckpttools.fixes import UseOption
from ckpttools.storage.store import ExplainedFailure

Result = TypeVar("Result")

LOG_IN = "run `hf auth login` or set HF_TOKEN"

_PAUSES_SECONDS = (0.1, 0.5, 2.0)
_LONGEST_PAUSE_SECONDS = 60
# A URL's query holds its signature, and a client that rejects a header quotes it.
_SECRETS = re.compile(r"(?<=://)[^/\s]*@|\?[^\s'\"]+|(?<=Bearer )[^'\"]+|hf_\w{20,}")


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def is_kind(error: BaseException, *names: str) -> bool:
    return any(kind.__name__ in names for link in _chain(error) for kind in type(link).__mro__)


def _response_of(error: BaseException) -> Any:
    responses = (getattr(link, "response", None) for link in _chain(error))
    return next((response for response in responses if response is not None), None)


def status_of(error: BaseException) -> int | None:
    return getattr(_response_of(error), "status_code", None)


def is_absent(error: BaseException) -> bool:
    """Return True if the Hub knows no such repository or revision. It says so of others' private ones too."""
    return is_kind(error, "RepositoryNotFoundError", "RevisionNotFoundError") and not is_kind(error, "GatedRepoError")


def cause_of(error: BaseException) -> str:
    """Return one line without a full stop, and without secrets."""
    if is_kind(error, "OfflineModeIsEnabled"):
        return "HF_HUB_OFFLINE is set"
    if status := status_of(error):
        said = _response_of(error).headers.get("X-Error-Message")
        text = f"the Hub answered {status}" + (f" ({said.rstrip('.')})" if said else "")
    else:
        text = " ".join(str(error.__cause__ or error).split())[:300] or type(error).__name__
    return _SECRETS.sub("", text).rstrip(".")


def patiently(call: Callable[[], Result], *, reconnect: bool = False) -> Result:
    """Repeat a request while the Hub is busy. With `reconnect`, also after a lost connection."""
    for pause in _PAUSES_SECONDS:
        try:
            return call()
        except (CkptError, ExplainedFailure):
            raise
        except Exception as error:
            status = status_of(error)
            if not ((status == 429 or status >= 500) if status else reconnect):
                raise
            asked = _response_of(error).headers.get("Retry-After", "") if status else ""
            time.sleep(min(int(asked), _LONGEST_PAUSE_SECONDS) if asked.isdecimal() else pause)
    return call()


def source_error(repo: str, revision: str | None, error: BaseException) -> CkptError:
    """Return the error for a repository that can be opened neither on the Hub nor in the cache."""
    if is_kind(error, "GatedRepoError"):
        return NotFoundError("hub_gated", f"The Hub repository {repo} is gated.", _accept_terms(repo))
    if is_kind(error, "RevisionNotFoundError"):
        message = f"The Hub repository {repo} has no revision {revision!r}."
        return NotFoundError("not_found", message, UseOption("Check {}.", "revision", otherwise="Check the id."))
    if is_absent(error) or status_of(error) in (401, 403, 404):
        message = f"{repo} is neither a local path nor a Hub repository that you can read."
        return NotFoundError("not_found", message, f"Check the spelling. For a private repository, {LOG_IN}.")
    return StorageError(
        "hub_unreachable",
        f"{repo} is not a local path, is not in the Hub cache, and could not be downloaded: {cause_of(error)}.",
        "Check the path, the network and HF_HUB_OFFLINE, or download the model elsewhere and pass its folder.",
    )


def download_error(repo: str, file: Path, cache: Path, error: BaseException) -> CkptError:
    if is_kind(error, "GatedRepoError"):
        return source_error(repo, None, error)
    if isinstance(error, OSError) and (error.filename or error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)):
        where = Path(error.filename or cache)
        fix = "Make room there, or set HF_HUB_CACHE to a folder that you can write to."
        return StorageError("hub_cache", f"The Hub cache cannot take {repo}: {where}: {error.strerror}.", fix, where)
    failure = explained(repo, error)
    return StorageError(failure.code, f"{file} could not be downloaded: {failure.strerror}.", failure.fix, file)


def explained(repo: str, error: BaseException, *, is_writing: bool = False) -> ExplainedFailure:
    if is_kind(error, "GatedRepoError"):
        return ExplainedFailure(errno.EPROTO, "the repository is gated", _accept_terms(repo), "hub_gated")
    status, cause = status_of(error), cause_of(error)
    if status in (401, 403):
        return denied(repo, cause, "write to" if is_writing else "read")
    if is_writing and status and status < 500 and status != 429:
        return ExplainedFailure(errno.EINVAL, cause, "Correct that, or choose another output.", "write_failed")
    fix = "Check the network and HF_HUB_OFFLINE, and run the command again."
    return ExplainedFailure(errno.EIO, cause, fix, "hub_unreachable")


def denied(repo: str, cause: str, action: str = "write to") -> ExplainedFailure:
    fix = f"With a token that may {action} {repo}, from https://huggingface.co/settings/tokens, {LOG_IN}."
    # Not EACCES, for which a job would pass the folder over.
    return ExplainedFailure(errno.EPROTO, cause, fix, "hub_denied")


@contextmanager
def explaining(repo: str, *, is_writing: bool = False) -> Iterator[None]:
    """Turn whatever the library raises into what a store may raise."""
    try:
        yield
    except (CkptError, ExplainedFailure, MemoryError):
        raise
    except Exception as error:
        # The library's own text may hold a signed URL, so no traceback gets it.
        raise explained(repo, error, is_writing=is_writing) from None


def _accept_terms(repo: str) -> str:
    return f"Accept its terms at https://huggingface.co/{repo}, then {LOG_IN}."
