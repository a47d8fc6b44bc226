"""Finding a bucket's settings and credentials, and explaining its failures, against real servers."""

import json
import os
import shlex
import ssl
import subprocess
import sys
import time
import traceback
from dataclasses import replace
from datetime import datetime, timedelta, timezone

import pytest

from ckpttools.errors import CkptError
from ckpttools.storage.address import path_of
from ckpttools.storage.store import ExplainedFailure
from ckpttools.storage.stores.bucket import clients
from ckpttools.storage.stores.bucket.failures import explained
from ckpttools.storage.stores.bucket.objects import Objects
from tests.stores.buckets import account_sas
from tests.stores.proxy import DENIED, EXPIRED, THROTTLED, Answer, Cut, Proxy, Stall, error, first
from tests.stores.servers import ACCESS_KEY, ACCOUNT, ACCOUNT_KEY, SECRET_KEY, free_port

SECRET = "hunter2hunter2"
NO_KEYS = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}
KEY_LINES = f"aws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}\n"


@pytest.fixture
def env(monkeypatch):
    """Sets variables. None unsets one."""

    def change(**variables):
        for name, value in variables.items():
            monkeypatch.delenv(name, raising=False) if value is None else monkeypatch.setenv(name, str(value))

    return change


@pytest.fixture
def aws_config(env, tmp_path):
    def write(text):
        (tmp_path / "config").write_text(text)
        env(AWS_CONFIG_FILE=tmp_path / "config")

    return write


@pytest.fixture
def without_boto3(s3, monkeypatch):
    for name in ("boto3", "botocore.session"):
        monkeypatch.setitem(sys.modules, name, None)


@pytest.fixture
def azure(new_bucket):
    return new_bucket("az")


@pytest.fixture
def google(new_bucket):
    return new_bucket("gs")


@pytest.fixture
def few_retries(monkeypatch):
    monkeypatch.setattr(clients, "IMPATIENT", replace(clients.IMPATIENT, retries=1))


def read(address):
    return Objects().read(path_of(address))[0]


def is_readable(bucket, url=None):
    bucket.put("a", b"data")
    return read(f"{url or bucket.url}/a") == b"data"


def failure_of(address, request=Objects.read):
    """Return the request's failure, having checked that nothing that can be shown of it holds a secret."""
    with pytest.raises(ExplainedFailure) as caught:
        request(Objects(), path_of(address))
    failure = caught.value
    shown = "".join(traceback.format_exception(failure)) + repr(failure) + repr(vars(failure))
    assert not [secret for secret in (SECRET, ACCESS_KEY, SECRET_KEY, ACCOUNT_KEY, "sig=") if secret in shown]
    return failure


def signed_with(request):
    """Return the access key and the region of a request to S3."""
    key, _, region = request.headers["Authorization"].partition("Credential=")[2].split("/")[:3]
    return key, region


def write(objects, url):
    objects.put(url, b"data", "writer")


def in_an_hour():
    return datetime.now(timezone.utc) + timedelta(hours=1)


def test_a_missing_key_is_absent_and_a_missing_bucket_is_not(bucket):
    with pytest.raises(FileNotFoundError):
        read(f"{bucket.url}/nothing")
    if bucket.scheme == "gs":
        return  # MinIO does not tell a stranger which buckets exist.
    for request in (Objects.read, Objects.list, write):
        failure = failure_of(f"{bucket.url}x/a", request)
        assert (failure.code, bucket.name in failure.strerror) == ("no_bucket", True)


def test_an_unfinished_upload_shows_only_in_its_own_bucket(s3, new_bucket):
    s3.client.create_multipart_upload(Bucket=s3.name, Key="out/a")
    assert (s3.unfinished_uploads(), new_bucket("s3").unfinished_uploads()) == (["out/a"], [])


def test_a_client_is_kept_until_the_environment_changes(s3, env):
    client = clients.connect(path_of(f"{s3.url}/a"))
    assert clients.connect(path_of(f"{s3.url}/b")) is client
    assert SECRET_KEY not in repr(client) + repr(client.config) + repr(client.credential_provider)
    env(AWS_REGION="eu-west-1")
    assert clients.connect(path_of(s3.url)) is not client


def test_a_first_request_survives_throttling(bucket, proxy):
    proxy.rules.append(first(2, THROTTLED))
    assert is_readable(bucket)
    assert [request.status for request in proxy.requests] == [503, 503, 200]


def test_a_patient_client_survives_more_faults_and_a_stalled_body(s3, proxy, monkeypatch):
    monkeypatch.setattr(clients, "PATIENT", replace(clients.PATIENT, longest_pause_seconds=0.06, answer_seconds=1))
    s3.put("a", data := os.urandom(100_000))
    proxy.rules += [first(8, THROTTLED), first(1, Cut(None)), first(2, Cut()), first(1, Cut(stall=3600))]
    assert clients.connect(path_of(s3.url)).get("a").bytes() == data
    assert len(proxy.requests) >= 13


@pytest.mark.parametrize(
    ("action", "code"),
    [
        (THROTTLED, "throttled"),
        (Answer(429), "throttled"),
        (Answer(502, b"<html>"), "service_failed"),
        (EXPIRED, "credentials_expired"),
        (DENIED, "access_denied"),
        (error(403, "InvalidObjectState"), "archived"),
        (error(403, "RequestTimeTooSkewed"), "clock_skew"),
        (error(507, "XMinioStorageFull"), "no_space"),
        (error(404, "NoSuchBucket"), "no_bucket"),
        (error(404, "NoSuchUpload"), "upload_aborted"),
        (error(400, "Unheard"), "request_refused"),
        (Answer(301), "wrong_region"),
        (Cut(None), "unreachable"),
    ],
)
def test_a_lasting_fault_is_named(s3, proxy, env, action, code):
    s3.put("a", b"data")
    env(AWS_MAX_ATTEMPTS=1)
    proxy.rules.append(lambda request: action)
    assert failure_of(f"{s3.url}/a").code == code
    assert [request.method for request in proxy.requests].count("GET") == 1


def test_a_listing_or_an_error_that_is_cut_is_asked_for_again(bucket, proxy):
    bucket.put("a", b"data")
    proxy.rules[:] = [first(2, Cut())]
    assert list(Objects().list(path_of(bucket.url))) == ["a"]
    proxy.rules[:] = [first(2, Cut())]
    with pytest.raises(FileNotFoundError):
        read(f"{bucket.url}/b")
    proxy.rules[:] = [lambda request: Cut()]
    assert failure_of(bucket.url, Objects.list).code == "unreachable"


@pytest.mark.parametrize("cut", [Cut(), Cut(None)])
def test_an_upload_whose_last_answer_is_lost_has_succeeded(bucket, proxy, cut):
    def is_last(request):
        return request.query.get("comp") == "blocklist" or (request.method == "POST" and "uploadId" in request.query)

    proxy.rules.append(first(1, cut, is_last))
    Objects().put_parts(path_of(f"{bucket.url}/a"), iter([b"data"]), 5 << 20, "writer", at_once=2)
    assert bucket.get("a") == b"data"
    assert any(map(is_last, proxy.requests))


def test_words_in_a_key_do_not_change_the_explanation(s3, proxy, few_retries):
    key = "certificate/latest/api/token"
    with pytest.raises(FileNotFoundError):
        read(f"{s3.url}/{key}")
    proxy.rules.append(lambda request: Cut(None))
    assert failure_of(f"{s3.url}/{key}").strerror.endswith("the connection keeps breaking")


def test_a_dead_endpoint_is_named(bucket, env, few_retries):
    env(**bucket.environment(f"http://127.0.0.1:{(port := free_port())}"))
    failure = failure_of(f"{bucket.url}/a")
    assert (failure.code, failure.strerror) == (
        "unreachable",
        f"127.0.0.1:{port} cannot be reached: it refuses connections",
    )


def test_a_silent_endpoint_is_given_up(s3, proxy, monkeypatch):
    monkeypatch.setattr(clients, "IMPATIENT", replace(clients.IMPATIENT, answer_seconds=0.1, retries=1))
    proxy.rules.append(lambda request: Stall())
    assert failure_of(f"{s3.url}/a").strerror.endswith("it does not answer")


def test_a_chained_error_does_not_show_what_the_server_repeats(s3, proxy):
    proxy.rules.append(lambda request: error(400, "ExpiredToken", f"<Token-0>{SECRET}</Token-0>"))
    url = path_of(f"{s3.url}/a")
    with pytest.raises(Exception, match=SECRET) as caught:
        clients.connect(url).get(url.key)
    failure = explained(caught.value, url)
    failure.__cause__ = caught.value
    assert SECRET not in "".join(traceback.format_exception(failure)) + repr(caught.value)


def test_a_forked_child_gets_an_error_and_does_not_hang(s3):
    s3.put("a", b"data")
    script = f"""
import os
from ckpttools.storage.address import path_of
from ckpttools.storage.stores.bucket.objects import Objects
objects, url = Objects(), path_of("{s3.url}/a")
objects.read(url)
if os.fork() == 0:
    __import__("signal").alarm(30)
    objects.read(url)
os.wait()
"""
    assert "was forked after" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr


def test_without_obstore_the_install_line_is_given(s3, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(CkptError, match=r"extra `cloud`.*`pip install 'obstore>="):
        read(f"{s3.url}/a")


# S3


@pytest.mark.parametrize("name", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"])
def test_a_wrong_key_is_denied(s3, env, name):
    env(**{name: SECRET})
    failure = failure_of(f"{s3.url}/a")
    assert (failure.code, "not accepted" in failure.strerror) == ("access_denied", True)


def test_a_public_bucket_is_read_without_keys_and_its_policy_denies_writing(s3, env):
    s3.allow_anyone("s3:GetObject")
    env(**NO_KEYS, AWS_SKIP_SIGNATURE="true")
    assert is_readable(s3)
    assert "s3:PutObject" in failure_of(f"{s3.url}/b", write).fix


def test_blank_variables_count_as_unset(s3, env):
    blank = ("AWS_PROFILE", "AWS_REGION", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3", "AWS_REQUEST_PAYER")
    env(**dict.fromkeys(blank, ""), AWS_ACCESS_KEY_ID=f"{ACCESS_KEY}\n")
    assert is_readable(s3)
    assert os.environ["AWS_PROFILE"] == ""


def test_the_endpoint_for_s3_wins_over_the_general_one(s3, proxy, env):
    env(AWS_ENDPOINT_URL_S3=s3.endpoint + "/")
    assert is_readable(s3)
    assert not proxy.requests


@pytest.mark.parametrize(
    "variables",
    [
        {"AWS_ENDPOINT_URL": f"http://user:{SECRET}@127.0.0.1:1"},
        {"AWS_ENDPOINT_URL": f"http://127.0.0.1:1/?key={SECRET}"},
        {"AWS_ENDPOINT_URL": "127.0.0.1:1"},
        {"AWS_ENDPOINT_URL": "http://127.0.0.1:99999"},
        {"AWS_REGION": "us east"},
        {"AWS_SECRET_ACCESS_KEY": None},
        {"AWS_SESSION_TOKEN": f"{SECRET}\nmore"},
        {"AWS_MAX_ATTEMPTS": "many"},
        {"AWS_PROFILE": "nobody"},
        {"AWS_UNSIGNED_PAYLOAD": "perhaps"},
        {"AWS_ENDPOINT_URL": "https://127.0.0.1:1", "AWS_CA_BUNDLE": os.devnull},
    ],
)
def test_a_setting_that_cannot_work_is_refused_before_any_request(s3, proxy, env, variables):
    env(**variables)
    assert failure_of(f"{s3.url}/a").code == "bad_setting"
    assert not proxy.requests


@pytest.mark.parametrize("name", ["AWS_REGION", "AWS_DEFAULT_REGION"])
def test_a_bucket_in_another_region_is_followed(s3, proxy, env, name):
    env(**{name: "eu-west-1"})
    assert is_readable(s3)
    assert [signed_with(request)[1] for request in proxy.requests] == ["eu-west-1", "us-east-1"]


def test_a_redirect_to_another_region_is_followed(s3, proxy, env):
    env(AWS_REGION="eu-west-1")
    moved = Answer(301, headers={"x-amz-bucket-region": "us-east-1"})
    proxy.rules.append(lambda request: None if "/us-east-1/" in request.headers.get("Authorization", "") else moved)
    assert is_readable(s3)


def test_a_region_that_cannot_be_followed_is_named(s3, proxy):
    proxy.rules.append(lambda request: error(400, "AuthorizationHeaderMalformed", "<Region>eu-north-1</Region>"))
    assert "export AWS_REGION=eu-north-1" in failure_of(f"{s3.url}/a").fix


def test_a_profile_gives_keys_region_and_endpoint(s3, proxy, env, aws_config):
    aws_config(f"[profile team]\n{KEY_LINES}region = eu-west-1\nendpoint_url = {proxy.url}\n")
    env(**NO_KEYS, AWS_PROFILE="team", AWS_ENDPOINT_URL=None)
    assert clients.connect(path_of(s3.url)).config["endpoint_url_s3"] == proxy.url  # Before anything is sent.
    assert is_readable(s3)
    assert signed_with(proxy.requests[0]) == (ACCESS_KEY, "eu-west-1")


def test_variables_win_over_the_default_profile(s3, proxy, aws_config):
    aws_config(f"[default]\naws_access_key_id = other\naws_secret_access_key = other\nendpoint_url = {s3.endpoint}\n")
    assert is_readable(s3)
    assert signed_with(proxy.requests[0])[0] == ACCESS_KEY


def test_a_profile_can_put_the_bucket_in_the_host_name(s3, proxy, env, aws_config):
    aws_config("[default]\ns3 =\n  addressing_style = virtual\n")
    env(AWS_ENDPOINT_URL="http://localhost:1", HTTP_PROXY=proxy.url)
    proxy.rules.append(lambda request: DENIED)
    failure_of(f"{s3.url}/a")
    assert (proxy.requests[0].headers["Host"], proxy.requests[0].path) == (f"{s3.name}.localhost:1", "/a")


def test_expiring_credentials_are_renewed_during_a_job(s3, proxy, env, aws_config, tmp_path):
    def issue(key):
        soon = (datetime.now(timezone.utc) + timedelta(minutes=5)).isoformat()
        fields = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": SECRET_KEY, "Expiration": soon}
        (tmp_path / "issued").write_text(json.dumps(fields))

    aws_config(f"[default]\ncredential_process = cat {shlex.quote(str(tmp_path / 'issued'))}\n")
    env(**NO_KEYS)
    issue(ACCESS_KEY)
    assert is_readable(s3)
    issue("renewed")
    time.sleep(1.05)  # obstore keeps credentials for a second.
    failure_of(f"{s3.url}/a")
    assert [signed_with(request)[0] for request in proxy.requests] == [ACCESS_KEY, "renewed"]
    (tmp_path / "issued").write_text(SECRET)
    time.sleep(1.05)
    assert failure_of(f"{s3.url}/a").code == "credentials_expired"


def test_a_failing_credential_process_is_named_without_its_output(s3, env, aws_config):
    aws_config(f"[default]\ncredential_process = sh -c 'echo {SECRET} >&2; exit 1'\n")
    env(**NO_KEYS)
    assert failure_of(f"{s3.url}/a").code == "no_credentials"


def test_a_damaged_config_file_is_named_without_its_lines(s3, aws_config, tmp_path):
    aws_config(f"aws_secret_access_key = {SECRET}\n")
    assert str(tmp_path / "config") in failure_of(f"{s3.url}/a").strerror


def test_without_boto3_keys_work_and_a_profile_says_what_it_needs(s3, env, aws_config, without_boto3):
    aws_config(f"[default]\n{KEY_LINES}")
    assert is_readable(s3)
    for variables in ({"AWS_PROFILE": "team"}, {"AWS_PROFILE": None, **NO_KEYS}):
        env(**variables)
        with pytest.raises(CkptError, match=r"AWS profile.*`pip install boto3`"):
            read(f"{s3.url}/a")


@pytest.fixture(params=["with boto3", "without boto3"])
def either_way(request):
    if request.param == "without boto3":
        request.getfixturevalue("without_boto3")


def test_without_credentials_the_instance_is_not_asked_if_that_is_forbidden(s3, proxy, env, either_way):
    env(**NO_KEYS)
    assert failure_of(f"{s3.url}/a").code == "no_credentials"
    assert not proxy.requests


def test_an_instance_without_a_role_means_no_credentials(s3, proxy, env, either_way):
    env(**NO_KEYS, AWS_EC2_METADATA_DISABLED=None)
    proxy.rules.append(lambda request: Answer(404))
    assert failure_of(f"{s3.url}/a").code == "no_credentials"


def test_the_role_of_an_instance_is_used(s3, proxy, env, either_way):
    role = {"Code": "Success", "AccessKeyId": "role", "SecretAccessKey": SECRET, "Token": SECRET}
    role["Expiration"] = in_an_hour().strftime("%Y-%m-%dT%H:%M:%SZ")
    answers = {"token": b"token", "security-credentials": b"name", "name": json.dumps(role).encode()}
    proxy.rules.append(lambda r: (body := answers.get(r.path.rstrip("/").rpartition("/")[2])) and Answer(200, body))
    env(**NO_KEYS, AWS_EC2_METADATA_DISABLED=None)
    failure_of(f"{s3.url}/a")
    assert signed_with(proxy.requests[-1])[0] == "role"


def test_a_private_authority_is_trusted_only_when_named(s3, env, tmp_path, few_retries):
    def certify(name, *more):
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", f"{name}.key"]
        command = ["openssl", "req", "-x509", *key, "-subj", f"/CN={name}", "-out", f"{name}.pem", *more]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)

    certify("authority")
    extensions = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    certify("server", "-CA", "authority.pem", "-CAkey", "authority.key", *extensions)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "server.pem", tmp_path / "server.key")
    with Proxy(s3.endpoint, tls=tls) as secure:
        env(AWS_ENDPOINT_URL=secure.url)
        assert "certificate is not trusted" in failure_of(f"{s3.url}/a").strerror
        env(AWS_CA_BUNDLE=tmp_path / "authority.pem")
        assert is_readable(s3)
        env(AWS_CA_BUNDLE=None, SSL_CERT_FILE=tmp_path / "authority.pem")
        assert is_readable(s3)


# Cloud Storage


@pytest.fixture
def google_proxy(google, env, tmp_path):
    """Stands for Google's own endpoint, for which ckpt looks for credentials, and for its token services."""
    with Proxy(google.endpoint) as proxy:
        env(**google.environment(proxy.url))
        env(STORAGE_EMULATOR_HOST=None, GOOGLE_BASE_URL=proxy.url, HOME=tmp_path, CLOUDSDK_CONFIG=None)
        yield proxy


def test_an_emulator_needs_no_scheme_and_gets_no_credentials(google, google_proxy, env):
    env(STORAGE_EMULATOR_HOST=google_proxy.url.removeprefix("http://"), GOOGLE_APPLICATION_CREDENTIALS="/nowhere")
    assert is_readable(google)
    assert [request.path for request in google_proxy.requests] == [f"/{google.name}/a"]
    assert "Authorization" not in google_proxy.requests[0].headers


@pytest.mark.parametrize("variable", ["GOOGLE_APPLICATION_CREDENTIALS", "CLOUDSDK_CONFIG", "HOME"])
def test_a_service_account_signs_its_requests(google, google_proxy, env, tmp_path, variable):
    command = ["openssl", "genpkey", "-algorithm", "RSA", "-pkeyopt", "rsa_keygen_bits:2048"]
    key = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    home = tmp_path / "elsewhere"
    file = home / ".config/gcloud/application_default_credentials.json"
    file.parent.mkdir(parents=True)
    account = {"type": "service_account", "private_key": key, "private_key_id": "1", "client_email": "a@b.invalid"}
    file.write_text(json.dumps(account))
    env(**{variable: {"HOME": home, "CLOUDSDK_CONFIG": file.parent}.get(variable, file)})
    assert is_readable(google)
    assert google_proxy.requests[0].headers["Authorization"].startswith("Bearer ey")


@pytest.mark.parametrize(
    "text",
    [
        None,
        SECRET,
        json.dumps({"type": "external_account"}),
        json.dumps({"type": "service_account", "private_key": SECRET, "private_key_id": "1", "client_email": "a"}),
    ],
)
def test_unusable_google_credentials_are_refused(google, google_proxy, env, tmp_path, text):
    if text is not None:
        (tmp_path / SECRET).write_text(text)
    env(GOOGLE_APPLICATION_CREDENTIALS=tmp_path / SECRET)
    assert failure_of(f"{google.url}/a").code == "bad_setting"


def test_a_google_machine_gives_its_token_or_there_are_no_credentials(google, google_proxy):
    answer = Answer(404)
    google_proxy.rules.append(lambda request: answer if "computeMetadata" in request.path else None)
    assert "gcloud auth" in failure_of(f"{google.url}/a").fix
    answer = Answer(200, json.dumps({"access_token": "machine", "expires_in": 3600}).encode())
    assert is_readable(google)
    assert google_proxy.requests[-1].headers["Authorization"] == "Bearer machine"


# Azure


@pytest.fixture
def azure_proxy(azure, env):
    """With no key set. Azurite takes tokens only over TLS, so tests look at what is sent."""
    with Proxy(azure.endpoint) as proxy:
        env(**azure.environment(proxy.url))
        env(AZURE_STORAGE_KEY=None)
        yield proxy


@pytest.mark.parametrize(
    "fields", [f"AccountName={ACCOUNT};AccountKey={ACCOUNT_KEY};", f"SharedAccessSignature={account_sas()}"]
)
def test_a_connection_string_wins_over_other_variables(azure, azure_proxy, env, fields):
    string = f"DefaultEndpointsProtocol=http;BlobEndpoint={azure.endpoint}/{ACCOUNT};{fields}"
    env(AZURE_STORAGE_CONNECTION_STRING=string, AZURE_STORAGE_ACCOUNT="other", AZURE_STORAGE_ACCOUNT_KEY="b3RoZXI=")
    assert is_readable(azure)
    assert not azure_proxy.requests


def test_an_address_can_name_the_account(azure, env):
    env(AZURE_STORAGE_ACCOUNT=None)
    assert is_readable(azure, f"abfss://{azure.name}@{ACCOUNT}.dfs.core.windows.net")
    assert "AZURE_STORAGE_ACCOUNT" in failure_of(f"{azure.url}/a").fix


def test_an_address_in_another_account_gets_neither_this_ones_endpoint_nor_its_key(azure):
    config = clients.connect(path_of("abfss://data@other.dfs.core.invalid/a")).config  # Nothing is sent.
    assert config["endpoint"] == "https://other.blob.core.invalid"
    assert ACCOUNT_KEY not in config.values()


def test_a_sas_gives_what_it_names_and_is_never_shown(azure, azure_proxy, env, few_retries):
    env(AZURE_STORAGE_SAS_TOKEN="?" + account_sas("rl"))
    assert is_readable(azure)
    assert failure_of(f"{azure.url}/b", write).code == "access_denied"
    azure_proxy.rules.append(lambda request: Cut(None))
    assert failure_of(f"{azure.url}/a").code == "unreachable"


@pytest.mark.parametrize(
    ("variables", "code"),
    [
        ({"AZURE_STORAGE_KEY": "b3RoZXI="}, "access_denied"),
        ({"AZURE_STORAGE_KEY": f"{SECRET}!"}, "bad_setting"),
        ({"AZURE_STORAGE_CONNECTION_STRING": SECRET}, "bad_setting"),
        ({"AZURE_STORAGE_SAS_TOKEN": account_sas(expiry="2020-01-01T00:00:00Z")}, "access_denied"),
        ({}, "no_credentials"),
    ],
)
def test_bad_azure_credentials_are_named(azure, azure_proxy, env, variables, code):
    env(**variables)
    assert failure_of(f"{azure.url}/a").code == code


def test_a_service_principal_gets_a_token(azure, azure_proxy, env):
    token = Answer(200, json.dumps({"access_token": "principal", "expires_in": 3600}).encode())
    azure_proxy.rules.append(lambda request: token if SECRET.encode() in request.body else Answer(401))
    env(AZURE_TENANT_ID="tenant", AZURE_CLIENT_ID="client", AZURE_CLIENT_SECRET=SECRET)
    assert failure_of(f"{azure.url}/a").code == "access_denied"
    assert azure_proxy.requests[-1].headers["Authorization"] == "Bearer principal"
    env(AZURE_CLIENT_SECRET="wrong")
    assert failure_of(f"{azure.url}/a").code == "no_credentials"


@pytest.mark.parametrize("status", [0, 1])
def test_the_login_of_the_azure_cli_is_used(azure, azure_proxy, env, tmp_path, status):
    expiry = in_an_hour().astimezone().strftime("%Y-%m-%d %H:%M:%S.%f")
    token = json.dumps({"accessToken": SECRET, "expiresOn": expiry, "tokenType": "Bearer"})
    (tmp_path / "az").write_text(f"#!/bin/sh\necho '{token}'\nexit {status}\n")
    (tmp_path / "az").chmod(0o755)
    (tmp_path / "azureProfile.json").write_text('\ufeff{"subscriptions": [{"id": "1"}]}')
    env(PATH=f"{tmp_path}:{os.environ['PATH']}", AZURE_CONFIG_DIR=tmp_path)
    failure = failure_of(f"{azure.url}/a")
    sent = [request.headers["Authorization"] for request in azure_proxy.requests]
    assert (failure.code, sent) == ("no_credentials", []) if status else sent == [f"Bearer {SECRET}"]


def test_an_archived_blob_says_how_to_get_it_back(azure):
    azure.put("a", b"data")
    azure.request("PUT", "a", headers={"x-ms-access-tier": "Archive"}, comp="tier")
    assert "set-tier" in failure_of(f"{azure.url}/a").fix
