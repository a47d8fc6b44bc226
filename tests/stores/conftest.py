"""Buckets on real servers. tests/conftest.py imports these fixtures, so every test can use them."""

from contextlib import ExitStack

import pytest

from tests.stores import servers
from tests.stores.buckets import AzureBucket, GoogleStandIn, S3Bucket
from tests.stores.hub_server import hub  # noqa: F401
from tests.stores.proxy import Proxy

CLOUDS = {"s3": (servers.minio, S3Bucket), "gs": (servers.minio, GoogleStandIn), "az": (servers.azurite, AzureBucket)}


@pytest.fixture(scope="session")
def server_url(tmp_path_factory):
    """Starts a server when it is first asked for, and gives its URL."""
    urls = {}

    def url_of(server):
        if server not in urls:
            try:
                urls[server] = running.enter_context(server(tmp_path_factory.mktemp(server.__name__)))
            except servers.NotInstalledError as error:
                pytest.skip(str(error))
        return urls[server]

    with ExitStack() as running:
        yield url_of


@pytest.fixture
def new_bucket(request, server_url, monkeypatch):
    """Makes an empty bucket in a cloud, and sets the environment so that ckpt reaches it and nothing else."""

    def make(cloud):
        server, kind = CLOUDS[cloud]
        endpoint = server_url(server)
        for name in servers.inherited_settings():
            monkeypatch.delenv(name)
        _set(monkeypatch, servers.confined_environment(endpoint))
        made = kind(endpoint)
        request.addfinalizer(made.close)
        _set(monkeypatch, made.environment(made.endpoint))
        return made

    return make


@pytest.fixture
def s3(new_bucket):
    return new_bucket("s3")


@pytest.fixture(params=CLOUDS)
def bucket(request, new_bucket):
    return new_bucket(request.param)


@pytest.fixture
def proxy(request, monkeypatch):
    """Stands between ckpt and the test's `bucket`, or else `s3`."""
    behind = request.getfixturevalue("bucket" if "bucket" in request.fixturenames else "s3")
    with Proxy(behind.endpoint) as between:
        _set(monkeypatch, behind.environment(between.url))
        yield between


def _set(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
