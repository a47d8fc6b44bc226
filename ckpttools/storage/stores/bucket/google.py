"""Finding Cloud Storage's endpoint and credentials as Google's libraries do."""

from __future__ import annotations

import json
import os
from pathlib import Path

from ckpttools.storage.address import Url
from ckpttools.storage.stores.bucket.settings import (
    Settings,
    bad_setting,
    checked_endpoint,
    checked_word,
    is_on,
    variable,
)

_OBSTORES_OWN = ("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_PATH", "GOOGLE_SERVICE_ACCOUNT_KEY")
_LOG_IN = "Set GOOGLE_APPLICATION_CREDENTIALS to a key file, or run `gcloud auth application-default login`."


def settings(url: Url) -> Settings:
    bucket = checked_word(url.bucket, "the bucket's name")
    endpoint = None
    if emulator := variable("STORAGE_EMULATOR_HOST"):
        endpoint = checked_endpoint(emulator if "://" in emulator else f"http://{emulator}", "STORAGE_EMULATOR_HOST")
    elif given := variable("GOOGLE_BASE_URL"):
        endpoint = checked_endpoint(given, "GOOGLE_BASE_URL")
    config = {"base_url": endpoint} if endpoint else {}
    if emulator or is_on("GOOGLE_SKIP_SIGNATURE"):
        # With a token, obstore looks for no other credentials.
        config |= {"skip_signature": "true", "bearer_token": ""}
    elif token := variable("GOOGLE_BEARER_TOKEN", "CLOUDSDK_AUTH_ACCESS_TOKEN"):
        config["bearer_token"] = token
    elif not variable(*_OBSTORES_OWN) and (file := _default_credentials()):
        config["application_credentials"] = file
    return Settings("GCSStore", bucket, config, endpoint)


def _default_credentials() -> str | None:
    """Return the file of the application default credentials, if there is one."""
    named = variable("GOOGLE_APPLICATION_CREDENTIALS")
    folder = variable("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud")
    path = named or os.path.join(folder, "application_default_credentials.json")
    # The variable's value is not repeated: people put the key itself there.
    name = "the file that GOOGLE_APPLICATION_CREDENTIALS names" if named else path
    if not named and not os.path.exists(path):
        return None
    try:
        kind = json.loads(Path(path).read_bytes())["type"]
    except OSError as error:
        raise bad_setting(f"{name} cannot be opened ({error.strerror})", _LOG_IN) from None
    except (ValueError, KeyError, TypeError):
        raise bad_setting(f"{name} holds no Google credentials", _LOG_IN) from None
    if kind not in ("service_account", "authorized_user"):
        fix = (
            "Run `export GOOGLE_BEARER_TOKEN=$(gcloud auth application-default print-access-token)`; it lasts an hour."
        )
        raise bad_setting(f"{name} is of the type {kind!r}, which obstore cannot use", fix)
    return path
