"""Real object stores on loopback, and the environment in which a client reaches nothing else."""

import base64
import http.client
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

INSTALLED = Path(sys.prefix) / "servers"
ACCESS_KEY, SECRET_KEY = "dummy-access-key", "dummy-secret-key"
ACCOUNT, ACCOUNT_KEY = "dummyaccount", base64.b64encode(b"dummy-account-key").decode()

_CLOUD_PREFIXES = (
    "AWS_",
    "AZURE_",
    "AZURITE_",
    "GOOGLE_",
    "GCE_",
    "CLOUDSDK_",
    "STORAGE_EMULATOR",
    "IDENTITY_",
    "MSI_",
)


class NotInstalledError(Exception):
    def __init__(self, name):
        super().__init__(f"needs {name}: run `tests/stores/install {INSTALLED}`")


def inherited_settings():
    """Return the names of the variables that could lead a client to a real account or through a real proxy."""
    return [
        name
        for name in os.environ
        if name.startswith(_CLOUD_PREFIXES) or name.lower().endswith("_proxy") or name == "SERVICE_ACCOUNT"
    ]


def confined_environment(url):
    """Return variables that hide the user's files, and lead every cloud's endpoints and metadata lookups to `url`."""
    host = url.partition("://")[2]
    return {
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
        "CLOUDSDK_CONFIG": os.devnull,
        "AZURE_CONFIG_DIR": os.devnull,
        "AWS_ENDPOINT_URL": url,
        "STORAGE_EMULATOR_HOST": url,
        "AZURE_STORAGE_ENDPOINT": f"{url}/{ACCOUNT}",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": url,
        "AWS_METADATA_ENDPOINT": url,
        "GCE_METADATA_HOST": host,
        "GCE_METADATA_IP": host,
        "AZURE_MSI_ENDPOINT": f"{url}/metadata/identity/oauth2/token",
        "AZURE_AUTHORITY_HOST": url,
    }


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def minio(folder: Path):
    """Run MinIO on the data in `folder`, and yield its URL."""
    program = shutil.which("minio", path=f"{INSTALLED}/minio/bin{os.pathsep}{os.environ['PATH']}")
    if program is None:
        raise NotInstalledError("MinIO")
    port = free_port()
    environment = {"MINIO_ROOT_USER": ACCESS_KEY, "MINIO_ROOT_PASSWORD": SECRET_KEY, "MINIO_SITE_REGION": "us-east-1"}
    environment |= dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off")
    command = [program, "server", "--quiet", "--address", f"127.0.0.1:{port}", folder / "data"]
    with _running(command, environment, folder, port, "/minio/health/cluster", 200) as url:
        yield url


@contextmanager
def azurite(folder: Path):
    """Run Azurite's blob service, and yield its URL."""
    program = INSTALLED / "azurite/node_modules/.bin/azurite-blob"
    if not program.exists() or not shutil.which("node"):
        raise NotInstalledError("Azurite")
    port = free_port()
    command = [program, "--blobHost", "127.0.0.1", "--blobPort", str(port), "--inMemoryPersistence", "--silent"]
    command += ["--disableTelemetry", "--skipApiVersionCheck"]
    with _running(command, {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{ACCOUNT_KEY}"}, folder, port, "/", 400) as url:
        yield url


@contextmanager
def _running(command, environment, folder, port, probe, ready_status):
    environment = environment | {"HOME": str(folder), "PATH": os.environ["PATH"]}
    with open(folder / "log", "wb") as log:
        server = subprocess.Popen(
            command, env=environment, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
    try:
        deadline = time.monotonic() + 120
        while _status(port, probe) != ready_status:
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start:\n{(folder / 'log').read_text()}")
            time.sleep(0.05)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.kill()
        server.wait()
        shutil.rmtree(folder / "data", ignore_errors=True)


def _status(port, path):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=10)
    try:
        connection.request("GET", path)
        return connection.getresponse().status
    except OSError:
        return None
    finally:
        connection.close()
