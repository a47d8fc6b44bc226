"""From obstore's errors to a cause and a fix.

obstore gives a status and an error code only as text. That text also repeats keys, tokens and signatures, so none of it
is passed on but the few words that the patterns here pick out.
"""

from __future__ import annotations

import errno
import os
import re
from dataclasses import dataclass

from ckpttools.storage.address import BUCKET_SCHEMES, Url
from ckpttools.storage.store import ExplainedFailure


@dataclass(frozen=True)
class _Cloud:
    """The words and the fixes of one cloud."""

    bucket: str
    endpoint: str
    sign_in: str
    public: str
    grant: str
    list_buckets: str
    restore: str


_CLOUDS = {
    "s3": _Cloud(
        "bucket",
        "AWS_ENDPOINT_URL",
        "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or set AWS_PROFILE and run `aws sso login`.",
        "AWS_SKIP_SIGNATURE",
        "`aws sts get-caller-identity` shows who you are. Reading needs s3:ListBucket and s3:GetObject, "
        "and writing also s3:PutObject, s3:DeleteObject and s3:AbortMultipartUpload.",
        "aws s3 ls",
        "Restore it with `aws s3api restore-object`, and run the command again when that has finished.",
    ),
    "gs": _Cloud(
        "bucket",
        "STORAGE_EMULATOR_HOST",
        "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS to a key file.",
        "GOOGLE_SKIP_SIGNATURE",
        "Reading needs the role roles/storage.objectViewer, and writing roles/storage.objectUser.",
        "gcloud storage ls",
        "Restore the object, and run the command again.",
    ),
    "az": _Cloud(
        "container",
        "the storage account's name",
        "Run `az login`, or set AZURE_STORAGE_CONNECTION_STRING, AZURE_STORAGE_KEY or AZURE_STORAGE_SAS_TOKEN.",
        "AZURE_SKIP_SIGNATURE",
        "Reading needs the role Storage Blob Data Reader or a SAS with `rl`, and writing Storage Blob Data Contributor "
        "or `rlcwd`. Check that the key is this account's, and that a SAS has not expired.",
        "az storage container list",
        "Rehydrate it with `az storage blob set-tier --tier Hot`, and run the command again when that has finished.",
    ),
}

_REQUEST = re.compile(r"Error performing (GET|HEAD|PUT|POST|DELETE) (\S+) in ")
_STATUS = re.compile(r"non-2xx status code: (\d{3})")
_CODE = re.compile(r"<Code>([A-Za-z.]{1,60})</Code>|\(code: ([A-Za-z]{1,60})\)")
_REGION = re.compile(r"(?:<Region>|expecting (?:'|&#39;|&apos;))([a-z0-9][a-z0-9-]{1,30})[<'&]")
_TOKEN_SERVICE = re.compile(
    r"(/latest/(api/token|meta-data/.*)|/computeMetadata/v1/.*|/oauth2/(v2\.0/)?token)$"
    r"|//(169\.254\.|sts\.[\w.-]*amazonaws\.com|oauth2\.googleapis\.com|accounts\.google\.com)"
)
_TOKEN_STEP = re.compile(r"token request|federated token|'az account get-access-token'|azure cli", re.I)
_TRANSPORT_FAULTS = {
    r"(?i)certificate|UnknownIssuer": "its TLS certificate is not trusted",
    r"InvalidContentType|InvalidMessage": "it does not speak TLS",
    r"dns error|failed to lookup": "its name does not resolve",
    r"ConnectionRefused": "it refuses connections",
    r"TimedOut|timed out": "it does not answer",
    r"HTTP error|HttpError|reqwest::Error": "the connection keeps breaking",
}
_CUT_BODY = re.compile(r"kind: (Body|Decode),")
_EXPIRED = {"ExpiredToken", "TokenRefreshRequired", "ExpiredTokenException"}
_REJECTED = {
    *("InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "InvalidTokenId", "InvalidSecurity"),
    *("AuthenticationFailed", "InvalidAuthenticationInfo", "AuthenticationRequired"),
}
_WRONG_REGION = {"PermanentRedirect", "IllegalLocationConstraintException", "InvalidRegion"}
_NO_CONDITION = re.compile(r"BlobArchived|BlobBeingRehydrated|BlobImmutable|Container|Lease|PublicAccess")
_FULL = {"XMinioStorageFull", "XMinioAdminBucketQuotaExceeded", "QuotaExceeded", "InsufficientStorage"}


@dataclass(frozen=True, repr=False)
class _Facts:
    text: str
    """All that obstore said. It is searched, and never shown."""
    address: str
    """Of the request, without its query."""
    is_listing: bool
    status: int | None
    code: str | None

    @property
    def answer(self) -> str:
        return " ".join(str(word) for word in (self.status, self.code) if word)

    @property
    def host(self) -> str:
        found = re.match(r"https?://(?:[^/]*@)?([\w.:\[\]-]+)", self.address)
        return found[1] if found else "the endpoint"


def explained(error: Exception, url: Url) -> OSError:
    """Return `FileNotFoundError` for a missing key, and otherwise an `ExplainedFailure`.

    It also blanks the text of `error`, so that a traceback can show it. The answer to a HEAD request has no body, so
    there a missing bucket looks like a missing key.
    """
    if isinstance(error, OSError) and error.errno is not None:  # obstore's own have no errno.
        return error
    facts = _facts_of(error)
    failure = _failure(error, facts, url)
    error.args = (f"{facts.answer or 'no answer'} (the rest is withheld, since it may hold credentials)",)
    return failure


def is_failed_condition(error: Exception) -> bool:
    """Return True if a request's own condition failed. obstore takes any status 409 or 412 for that."""
    from obstore.exceptions import AlreadyExistsError, PreconditionError

    return isinstance(error, AlreadyExistsError | PreconditionError) and not _NO_CONDITION.match(
        _facts_of(error).code or ""
    )


def no_credentials(url: Url) -> ExplainedFailure:
    cloud = _cloud(url)
    fix = f"{cloud.sign_in} For a public {cloud.bucket}, set {cloud.public}=true."
    return ExplainedFailure(errno.EACCES, "no working credentials were found", fix, "no_credentials")


def rejected_settings(error: Exception, url: Url) -> ExplainedFailure:
    """Return the failure for a client that obstore would not build. Its reason may quote a key."""
    known = re.search(
        r"(?i)access ?key|SAS|service account|RSA key|pem|certificate|boolean|credential type", str(error)
    )
    cause = "obstore rejects the settings or credentials" + (f" ({known[0]})" if known else "")
    fix = f"Check that they were copied whole. {_cloud(url).sign_in}"
    return ExplainedFailure(errno.EINVAL, cause, fix, "bad_setting")


def region_named_in(error: Exception) -> str | None:
    """Return the region for which S3 wanted the request signed, if that is why it failed."""
    facts = _facts_of(error)
    found = _REGION.search(facts.text) if facts.code in ("AuthorizationHeaderMalformed", *_WRONG_REGION) else None
    return found[1] if found else None


def _cloud(url: Url) -> _Cloud:
    return _CLOUDS[BUCKET_SCHEMES[url.scheme]]


def _facts_of(error: Exception) -> _Facts:
    text = str(error)
    request, status, code = _REQUEST.search(text), _STATUS.search(text), _CODE.search(text)
    address, _, query = request[2].partition("?") if request else ("", "", "")
    is_listing = "list-type=2" in query or "Error performing list request" in text
    return _Facts(text, address, is_listing, int(status[1]) if status else None, code and (code[1] or code[2]))


def _failure(error: Exception, facts: _Facts, url: Url) -> OSError:
    cloud, status, code = _cloud(url), facts.status, facts.code
    if "External AWS credential provider" in facts.text and not facts.address:  # They worked when the job began.
        cause = "the credentials expire, and could not be renewed"
        return ExplainedFailure(errno.EACCES, cause, cloud.sign_in, "credentials_expired")
    if _is_about_credentials(facts, url):
        return no_credentials(url)
    if code in ("NoSuchBucket", "ContainerNotFound", "InvalidBucketName") or (status == 404 and facts.is_listing):
        fix = f"Check its name and {cloud.endpoint}; `{cloud.list_buckets}` shows those that exist."
        # With ENOENT, callers might take it for a missing file.
        return ExplainedFailure(errno.ENXIO, f"there is no {cloud.bucket} {url.bucket}", fix, "no_bucket")
    if code == "NoSuchUpload":
        fix = "Check that no lifecycle rule or clean-up job aborts uploads so soon, and run the command again."
        return ExplainedFailure(errno.EIO, "its upload was aborted by someone else", fix, "upload_aborted")
    if isinstance(error, FileNotFoundError) and code in (None, "NoSuchKey", "BlobNotFound"):
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(url))
    if code in ("InvalidObjectState", "BlobArchived", "BlobBeingRehydrated"):
        return ExplainedFailure(errno.ENODATA, "it is in an archive tier", cloud.restore, "archived")
    region = region_named_in(error)
    if region or code in _WRONG_REGION or "redirect without LOCATION" in facts.text:
        ask = f"`aws s3api head-bucket --bucket {url.bucket}`"
        fix = f"Run `export AWS_REGION={region}`." if region else f"Set AWS_REGION to the one that {ask} shows."
        cause = f"the bucket is in {region or 'another region'}"
        return ExplainedFailure(errno.EINVAL, cause, f"{fix} An endpoint that is set must match.", "wrong_region")
    if code in _FULL or status == 507:
        cause = f"the {cloud.bucket} is full or over its quota ({facts.answer})"
        return ExplainedFailure(errno.ENOSPC, cause, "Free some space, or choose another output.", "no_space")
    return _refusal(facts, cloud) or _fault(error, facts, cloud)


def _is_about_credentials(facts: _Facts, url: Url) -> bool:
    """Return True if the request that failed was one for a token, and not one to the bucket."""
    before_answer = facts.text.partition("Error performing ")[0] if facts.address else facts.text
    is_to_bucket = re.search(rf"/{re.escape(url.bucket.partition('@')[0])}[/.]", facts.address + "/")
    return not is_to_bucket and bool(
        _TOKEN_SERVICE.search(facts.address)
        or _TOKEN_STEP.search(before_answer)
        or "Error performing token request" in facts.text
    )


def _refusal(facts: _Facts, cloud: _Cloud) -> ExplainedFailure | None:
    is_refused = facts.status in (400, 401, 403)
    if facts.code in _EXPIRED or (is_refused and re.search(r"(?i)(token|key) (has|is) expired|Expiry \[", facts.text)):
        return ExplainedFailure(errno.EACCES, "the credentials have expired", cloud.sign_in, "credentials_expired")
    if facts.code == "RequestTimeTooSkewed":
        cause = "this machine's clock is too far from the server's"
        return ExplainedFailure(errno.EACCES, cause, "Set the clock, and run the command again.", "clock_skew")
    if facts.code in _REJECTED or facts.status == 401:
        cause = f"access is denied, since the credentials are not accepted ({facts.answer})"
        return ExplainedFailure(errno.EACCES, cause, cloud.sign_in, "access_denied")
    if facts.status == 403 or facts.code == "AccessDenied":
        return ExplainedFailure(errno.EACCES, f"access is denied ({facts.answer})", cloud.grant, "access_denied")
    return None


def _fault(error: Exception, facts: _Facts, cloud: _Cloud) -> ExplainedFailure:
    if facts.status == 429 or facts.code in ("SlowDown", "SlowDownRead", "SlowDownWrite", "ServerBusy"):
        fix = "Run the command again later, or with fewer jobs at once."
        return ExplainedFailure(errno.EBUSY, f"the service keeps throttling ({facts.answer})", fix, "throttled")
    if facts.status == 501:
        cause = f"the service does not implement the request ({facts.answer})"
        return ExplainedFailure(
            errno.ENOTSUP, cause, "Use a local folder, and the service's own tool to copy it.", "request_refused"
        )
    if facts.status is not None and facts.status >= 500:
        fix = "Check the service's status, and run the command again."
        return ExplainedFailure(errno.EIO, f"the service keeps failing ({facts.answer})", fix, "service_failed")
    if facts.answer:
        fix = f"Check {cloud.endpoint}, and look that code up in the service's manual."
        return ExplainedFailure(errno.EIO, f"the service refuses the request ({facts.answer})", fix, "request_refused")
    # A key may hold any word, so only obstore's account of the cause is searched.
    source = re.sub(r"(?m)^\s*(uri|url|path): (Some\(\s*)?.*$", "", facts.text.partition("Debug source:")[2])
    if _CUT_BODY.search(source):
        fix = "Check the network and HTTPS_PROXY, and run the command again."
        return ExplainedFailure(errno.ECONNRESET, "the service's answers keep breaking off", fix, "unreachable")
    for pattern, fault in _TRANSPORT_FAULTS.items():
        if re.search(pattern, source):
            fix = f"Check {cloud.endpoint}, the network and HTTPS_PROXY."
            fix += " To trust a private authority, set SSL_CERT_FILE." if "certificate" in fault else ""
            return ExplainedFailure(errno.EHOSTUNREACH, f"{facts.host} cannot be reached: {fault}", fix, "unreachable")
    if type(error).__name__ == "InvalidPathError" or re.search(r"EmptySegment|BadSegment", source):
        cause = "a key has an empty part, a part that is `.` or `..`, or a control character"
        return ExplainedFailure(
            errno.EINVAL,
            cause,
            "Look for `//` in a recursive listing of that prefix, and rename or delete that object.",
            "bad_key",
        )
    cause = f"the answer is not one that an object store gives ({type(error).__name__})"
    return ExplainedFailure(errno.EIO, cause, f"Check {cloud.endpoint} and HTTPS_PROXY.", "request_refused")
