"""Finding S3's endpoint, region and credentials as the AWS CLI does."""

from __future__ import annotations

import configparser
import errno
import os
import re
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any

from ckpttools.optional import require_package
from ckpttools.storage.address import Url
from ckpttools.storage.store import ExplainedFailure
from ckpttools.storage.stores.bucket.failures import no_credentials
from ckpttools.storage.stores.bucket.settings import (
    Settings,
    bad_setting,
    checked_endpoint,
    checked_word,
    is_on,
    variable,
)

_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}
_ROLE_VARIABLES = (
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)
_PLACE_OPTIONS = {"endpoint_url", "services", "ca_bundle", "use_fips_endpoint", "use_dualstack_endpoint"}
_CREDENTIAL_OPTIONS = re.compile(r"aws_access_key_id|credential_process|role_arn|sso_\w+|login_session")


@dataclass(frozen=True, repr=False)
class _Profile:
    region: str | None
    endpoint: str | None
    credentials: _Keys | _Renewed | None
    is_virtual_hosted: bool = False
    ca_bundle: str | None = None
    attempts: str | None = None


def settings(url: Url, region: str | None) -> Settings:
    """Return the bucket's settings. `region` is the one that S3 has named for it, if it has."""
    bucket = checked_word(url.bucket, "the bucket's name")
    region = region or variable("AWS_REGION", "AWS_DEFAULT_REGION")
    if region:
        checked_word(region, "the region")
    for name in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"):
        if given := variable(name):
            checked_endpoint(given, name)
    profile = _profile(url, region)
    region = checked_word(profile.region or "us-east-1", "the region")
    domain = "amazonaws.com.cn" if region.startswith("cn-") else "amazonaws.com"
    endpoint = checked_endpoint(profile.endpoint or f"https://s3.{region}.{domain}", "the AWS profile")
    is_virtual_hosted = profile.is_virtual_hosted or is_on("AWS_VIRTUAL_HOSTED_STYLE_REQUEST")
    if is_virtual_hosted and f"://{bucket}." not in endpoint:
        endpoint = endpoint.replace("://", f"://{bucket}.", 1)
    config = {
        "disable_bulk_delete": "true",  # Keys go one at a time anyway, and not every service has it.
        "region": region,
        "aws_endpoint_url_s3": endpoint,
        "virtual_hosted_style_request": str(is_virtual_hosted),
        "skip_signature": str(is_on("AWS_SKIP_SIGNATURE")),
    }
    if metadata := variable("AWS_EC2_METADATA_SERVICE_ENDPOINT"):
        config["metadata_endpoint"] = checked_endpoint(metadata, "AWS_EC2_METADATA_SERVICE_ENDPOINT")
    options = _trusting(variable("AWS_CA_BUNDLE") or profile.ca_bundle) if endpoint.startswith("https:") else {}
    attempts = _attempts(variable("AWS_MAX_ATTEMPTS") or profile.attempts)
    return Settings("S3Store", bucket, config, endpoint, profile.credentials, options, attempts)


def region_of(bucket: Settings) -> str | None:
    """Ask S3 where a bucket is. It tells anyone, in a header that obstore does not pass on."""
    import http.client
    import ssl
    import urllib.error
    import urllib.request

    path = "" if bucket.config["virtual_hosted_style_request"] == "True" else bucket.bucket
    request = urllib.request.Request(f"{bucket.endpoint}/{path}", method="HEAD")
    try:
        context = ssl.create_default_context()
        if isinstance(certificates := bucket.client_options.get("root_certificate"), bytes):
            context.load_verify_locations(cadata=certificates.decode("ascii", "ignore"))
        answer = urllib.request.urlopen(request, timeout=5, context=context)
    except urllib.error.HTTPError as refusal:
        answer = refusal
    except (OSError, http.client.HTTPException):
        return None
    with answer:
        region: str | None = answer.headers.get("x-amz-bucket-region")
    return region


def _profile(url: Url, region: str | None) -> _Profile:
    """Ask botocore if there is anything to ask. It takes a third of a second to load."""
    keys = _keys_in_variables()
    lacks_keys = keys is None and not is_on("AWS_SKIP_SIGNATURE")
    options = _default_profile()
    names_credentials = lacks_keys and any(map(_CREDENTIAL_OPTIONS.fullmatch, options))
    names_place = _PLACE_OPTIONS & set(options) or "addressing_style" in options.get("s3", "")
    if variable("AWS_PROFILE", "AWS_DEFAULT_PROFILE") or names_credentials or names_place:
        require_package("boto3", f"Using an AWS profile for {url}")
        return _from_botocore(url, region, keys)
    if variable("AWS_USE_FIPS_ENDPOINT", "AWS_USE_DUALSTACK_ENDPOINT", "AWS_CREDENTIAL_EXPIRATION") or lacks_keys:
        try:
            return _from_botocore(url, region, keys)
        except ImportError:
            # obstore finds roles by itself, but would ask the instance even when told not to.
            if lacks_keys and is_on("AWS_EC2_METADATA_DISABLED") and not variable(*_ROLE_VARIABLES):
                raise no_credentials(url) from None
    endpoint = None if is_on("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS") else _endpoint_in_variables()
    return _Profile(region or options.get("region"), endpoint, keys, attempts=options.get("max_attempts"))


def _endpoint_in_variables() -> str | None:
    return variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")


def _keys_in_variables() -> _Keys | None:
    key, secret = variable("AWS_ACCESS_KEY_ID"), variable("AWS_SECRET_ACCESS_KEY")
    if key and secret:
        return _Keys(key, secret, variable("AWS_SESSION_TOKEN", "AWS_SECURITY_TOKEN"))
    if key or secret:
        raise bad_setting("only one of AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY is set", "Set both, or neither.")
    return None


def _default_profile() -> dict[str, str]:
    options: dict[str, str] = {}
    for name, usual in _FILES.items():
        path = os.path.expanduser(variable(name) or usual)
        parser = configparser.RawConfigParser()
        try:
            parser.read(path)
        except (configparser.Error, UnicodeError):  # Its message quotes the line.
            raise bad_setting(f"{path} cannot be parsed", "Correct it; `aws configure list` checks it.") from None
        for section in ("default", "profile default"):
            options |= dict(parser[section]) if section in parser else {}
    return options


def _from_botocore(url: Url, region: str | None, keys: _Keys | None) -> _Profile:
    import botocore.config
    import botocore.exceptions
    import botocore.session

    session = botocore.session.Session()
    try:
        if region:
            session.set_config_variable("region", region)
        options = session.get_scoped_config()
        unsigned = botocore.config.Config(signature_version=botocore.UNSIGNED)
        client = session.create_client("s3", config=unsigned, endpoint_url=_obstores_own_endpoint())
    except botocore.exceptions.ProfileNotFound as error:
        fix = "Set AWS_PROFILE to one that `aws configure list-profiles` shows."
        raise bad_setting(f"there is no AWS profile {error.kwargs['profile']!r}", fix) from None
    except (botocore.exceptions.BotoCoreError, ValueError) as error:
        cause = f"boto3 rejects the AWS settings ({type(error).__name__})"
        raise bad_setting(cause, "Check the profile's region and endpoint_url, and the AWS_ variables.") from None
    credentials = keys if keys or is_on("AWS_SKIP_SIGNATURE") else _credentials_of(session, url)
    region = client.meta.region_name
    return _Profile(
        None if region == "aws-global" else region,
        client.meta.endpoint_url,
        credentials,
        (client.meta.config.s3 or {}).get("addressing_style") == "virtual",
        options.get("ca_bundle"),
        options.get("max_attempts"),
    )


def _obstores_own_endpoint() -> str | None:
    """Return AWS_ENDPOINT, which botocore does not know, unless a standard variable wins over it."""
    return None if variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL") else variable("AWS_ENDPOINT")


def _credentials_of(session: Any, url: Url) -> _Keys | _Renewed:
    try:
        found = session.get_credentials()
        frozen = found and found.get_frozen_credentials()
    except Exception as error:  # A credential_process can fail in any way, and its output may hold secrets.
        cause = f"boto3 could not get the AWS credentials ({type(error).__name__})"
        fix = "Sign in again, as with `aws sso login`. `aws sts get-caller-identity` shows the whole error."
        raise ExplainedFailure(errno.EACCES, cause, fix, "no_credentials") from None
    if not frozen:
        raise no_credentials(url)
    return _Renewed(found) if hasattr(found, "refresh_needed") else _Keys(*frozen[:3])


@dataclass(frozen=True, repr=False)
class _Keys:
    key: str
    secret: str
    token: str | None

    def __post_init__(self) -> None:
        # obstore panics on a value that cannot be a header.
        if not re.fullmatch(r"[ -~]*", self.key + (self.token or "")):
            raise bad_setting("the AWS access key or token has a line break or a stray character", "Copy it again.")

    def __call__(self) -> dict[str, object]:
        return {"access_key_id": self.key, "secret_access_key": self.secret, "token": self.token, "expires_at": None}


@dataclass(frozen=True, repr=False)
class _Renewed:
    """Credentials that expire. obstore's own wrapper keeps them for half an hour, however little time they have."""

    source: Any
    refresh_threshold = timedelta(0)

    def __call__(self) -> dict[str, object]:
        keys = _Keys(*self.source.get_frozen_credentials()[:3])  # botocore renews them when that is due.
        return keys() | {"expires_at": datetime.now(timezone.utc) + timedelta(seconds=1)}


def _trusting(bundle: str | None) -> dict[str, object]:
    if bundle is None:
        return {}
    fix = "Set AWS_CA_BUNDLE, or the profile's ca_bundle, to a PEM file."
    try:
        certificates = Path(os.path.expanduser(bundle)).read_bytes()
    except OSError as error:
        raise bad_setting(f"the CA bundle {bundle} cannot be opened ({error.strerror})", fix) from None
    if b"BEGIN CERTIFICATE" not in certificates:
        raise bad_setting(f"the CA bundle {bundle} holds no certificate", fix)
    return {"root_certificate": certificates}


def _attempts(given: str | None) -> int | None:
    if given is not None and not (given.isdecimal() and int(given) > 0):
        raise bad_setting(f"AWS_MAX_ATTEMPTS, or the profile's max_attempts, is {given!r}", "Set it to 1 or more.")
    return None if given is None else int(given)
