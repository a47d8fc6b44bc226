"""Finding an Azure account, its endpoint and its credentials as the Azure CLI does."""

from __future__ import annotations

import json
import os
import shutil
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

_CONNECTION = "AZURE_STORAGE_CONNECTION_STRING"


def settings(url: Url) -> Settings:
    container, _, host = url.bucket.partition("@")
    checked_word(container, "the container's name")
    addressed, _, domain = host.partition(".")
    fields = _connection_string()
    if fields.get("usedevelopmentstorage", "").lower() == "true" or is_on("AZURE_STORAGE_USE_EMULATOR"):
        return Settings("AzureStore", container, {"use_emulator": "true"})
    if addressed and _account_in(fields) not in (None, addressed):
        fields = {}  # It is for another account.
    usual = _account_in(fields) or variable("AZURE_STORAGE_ACCOUNT", "AZURE_STORAGE_ACCOUNT_NAME")
    account = addressed or usual
    if not account:
        fix = "Set AZURE_STORAGE_ACCOUNT, or write abfss://CONTAINER@ACCOUNT.dfs.core.windows.net/PATH."
        raise bad_setting("no storage account is named", fix)
    checked_word(account, "the storage account's name")
    # An endpoint leads to one account, whatever the address says.
    given = variable("AZURE_STORAGE_SERVICE_ENDPOINT", "AZURE_STORAGE_ENDPOINT") if usual in (None, account) else None
    if endpoint := fields.get("blobendpoint"):
        endpoint = checked_endpoint(endpoint, _CONNECTION)
    elif given:
        endpoint = checked_endpoint(given, "AZURE_STORAGE_SERVICE_ENDPOINT or AZURE_STORAGE_ENDPOINT")
    else:
        suffix = domain.partition(".")[2] or fields.get("endpointsuffix", "core.windows.net")
        protocol = fields.get("defaultendpointsprotocol", "https")
        endpoint = checked_endpoint(f"{protocol}://{account}.blob.{suffix}", f"the address or {_CONNECTION}")
    config = {"account_name": account, "endpoint": endpoint, **_credentials(fields, usual in (None, account))}
    return Settings("AzureStore", container, config, endpoint)


def _connection_string() -> dict[str, str]:
    pairs = [part.strip().partition("=") for part in (variable(_CONNECTION) or "").split(";") if part.strip()]
    if not all(equals for _, equals, _ in pairs):
        fix = "Copy it again, in quotes; `az storage account show-connection-string` prints it."
        raise bad_setting(f"{_CONNECTION} is not a list of NAME=VALUE", fix)
    return {name.lower(): value for name, _, value in pairs}


def _account_in(fields: dict[str, str]) -> str | None:
    """Return the account of a connection string. One with a SAS names it only in its endpoint."""
    if "accountname" in fields or "blobendpoint" not in fields:
        return fields.get("accountname")
    host, _, path = checked_endpoint(fields["blobendpoint"], _CONNECTION).partition("://")[2].partition("/")
    return path or host.partition(".")[0].partition(":")[0]


def _credentials(fields: dict[str, str], is_usual_account: bool) -> dict[str, str]:
    if is_on("AZURE_SKIP_SIGNATURE") or variable("AZURE_CREDENTIAL_TYPE"):
        return {}
    key, sas = fields.get("accountkey"), fields.get("sharedaccesssignature")
    if not (key or sas) and is_usual_account:
        key = variable("AZURE_STORAGE_KEY", "AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_ACCESS_KEY")
        sas = variable("AZURE_STORAGE_SAS_TOKEN", "AZURE_STORAGE_SAS_KEY")
    if key:
        return {"credential_type": "access_key", "account_key": key}
    if sas:
        return {"credential_type": "sas_token", "sas_key": sas}
    # obstore prefers a token, a service principal and a workload identity to the CLI, and that to a managed identity.
    return {"use_azure_cli": "true"} if shutil.which("az") and _is_logged_in() else {}


def _is_logged_in() -> bool:
    """Return True after `az login`. A machine that merely has the CLI is to use its managed identity."""
    folder = Path(variable("AZURE_CONFIG_DIR") or os.path.expanduser("~/.azure"))
    try:
        return bool(json.loads((folder / "azureProfile.json").read_bytes())["subscriptions"])
    except (OSError, ValueError, KeyError, TypeError):
        return False
