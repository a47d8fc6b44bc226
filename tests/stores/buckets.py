"""A fresh bucket on a test server, as a test sees it: directly, past any proxy, and not through obstore."""

import base64
import functools
import hmac
import json
import urllib.request
import uuid
from pathlib import Path
from urllib.parse import quote, urlencode
from xml.etree import ElementTree

from tests.stores.proxy import Proxy
from tests.stores.servers import ACCESS_KEY, ACCOUNT, ACCOUNT_KEY, SECRET_KEY, confined_environment


class Bucket:
    scheme: str

    def __init__(self, endpoint):
        self.endpoint = endpoint
        self.name = f"b{uuid.uuid4().hex[:12]}"
        self.url = f"{self.scheme}://{self.name}"

    def close(self):
        pass

    def upload(self, local_path, key):
        """Copy a file or a folder to `key`, and return its URL."""
        local_path = Path(local_path)
        for file in sorted(local_path.rglob("*")) if local_path.is_dir() else [local_path]:
            if file.is_file():
                self.put(Path(key, file.relative_to(local_path)).as_posix(), file.read_bytes())
        return f"{self.url}/{key}"

    def download(self, key, local_path):
        """Copy an object, or all that lie under `key`, and return `local_path`."""
        found = [name for name in self.names() if Path(name).is_relative_to(key)]
        assert found, f"{self.url} has no {key}"
        for name in found:
            file = Path(local_path, Path(name).relative_to(key))
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(self.get(name))
        return Path(local_path)


@functools.cache
def _s3_client(endpoint):
    import boto3

    keys = {"aws_access_key_id": ACCESS_KEY, "aws_secret_access_key": SECRET_KEY}
    return boto3.Session(**keys, region_name="us-east-1").client("s3", endpoint_url=endpoint)


class S3Bucket(Bucket):
    scheme = "s3"

    def __init__(self, endpoint):
        super().__init__(endpoint)
        self.client = _s3_client(endpoint)
        self.client.create_bucket(Bucket=self.name)

    def environment(self, endpoint):
        """Return the variables with which ckpt finds this bucket at that endpoint."""
        keys = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY}
        return confined_environment(endpoint) | keys

    def names(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name)
        return sorted(entry["Key"] for page in pages for entry in page.get("Contents", ()))

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def delete(self, key):
        self.client.delete_object(Bucket=self.name, Key=key)

    def allow_anyone(self, *actions):
        resources = [f"arn:aws:s3:::{self.name}", f"arn:aws:s3:::{self.name}/*"]
        statement = {"Effect": "Allow", "Principal": "*", "Action": actions, "Resource": resources}
        policy = {"Version": "2012-10-17", "Statement": [statement]}
        self.client.put_bucket_policy(Bucket=self.name, Policy=json.dumps(policy))

    def unfinished_uploads(self):
        """Return the keys of the multipart uploads that were neither completed nor aborted."""
        # Without a prefix, MinIO lists those of every bucket. With one, it lists just that key's in this bucket.
        return sorted(
            upload["Key"] for key in {each["Key"] for each in self._uploads()} for upload in self._uploads(Prefix=key)
        )

    def _uploads(self, **options):
        return self.client.list_multipart_uploads(Bucket=self.name, **options).get("Uploads", ())


class _GoogleHeaders(Proxy):
    """Turns the headers in which Cloud Storage's XML API differs into S3's. A generation is an ETag as a number."""

    def __init__(self, upstream):
        super().__init__(upstream)
        self.rules.append(self._translate)

    @staticmethod
    def _translate(request):
        headers = request.headers
        del headers["Authorization"]
        for name, value in headers.items():
            if name.startswith("x-goog-meta-"):
                headers[name.replace("goog", "amz", 1)] = value
        if generation := headers["x-goog-if-generation-match"]:
            tag = int(generation).to_bytes(64, "big").lstrip(b"\0").decode()
            headers["If-Match" if tag else "If-None-Match"] = tag or "*"

    def answer_headers(self, request, headers):
        headers = [(name.lower().replace("x-amz-", "x-goog-"), value) for name, value in headers]
        tags = [value for name, value in headers if name == "etag"]
        return headers + [("x-goog-generation", str(int.from_bytes(tag.encode(), "big"))) for tag in tags]


class GoogleStandIn(S3Bucket):
    """MinIO behind Cloud Storage's headers. It runs obstore's GCS client, and shows nothing of Google's own server."""

    scheme = "gs"

    def __init__(self, endpoint):
        super().__init__(endpoint)
        self.allow_anyone("s3:*")
        self._front = _GoogleHeaders(endpoint).__enter__()
        self.endpoint = self._front.url

    def environment(self, endpoint):
        return confined_environment(endpoint)

    def close(self):
        self._front.__exit__()


def account_sas(permissions="rwdlac", expiry="2099-01-01T00:00:00Z"):
    """Return a shared access signature for the whole of Azurite's account."""
    fields = {"sp": permissions, "ss": "b", "srt": "sco", "se": expiry, "sv": "2019-12-12"}
    signed = "\n".join([ACCOUNT, permissions, "b", "sco", "", expiry, "", "", fields["sv"], ""])
    signature = hmac.digest(base64.b64decode(ACCOUNT_KEY), signed.encode(), "sha256")
    return urlencode(fields | {"sig": base64.b64encode(signature)})


class AzureBucket(Bucket):
    scheme = "az"

    def __init__(self, endpoint):
        super().__init__(endpoint)
        self.request("PUT", restype="container")

    def environment(self, endpoint):
        return confined_environment(endpoint) | {"AZURE_STORAGE_ACCOUNT": ACCOUNT, "AZURE_STORAGE_KEY": ACCOUNT_KEY}

    def request(self, method, key="", data=None, headers=(), **query):
        path = quote(f"{ACCOUNT}/{self.name}/{key}" if key else f"{ACCOUNT}/{self.name}")
        url = f"{self.endpoint}/{path}?{urlencode(query)}&{account_sas()}"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(url, data, dict(headers), method=method)) as answer:
            return answer.read()

    def names(self):
        names, marker = [], ""
        while True:
            page = ElementTree.fromstring(self.request("GET", restype="container", comp="list", marker=marker))
            names += [name.text for name in page.iterfind("Blobs/Blob/Name")]
            if not (marker := page.findtext("NextMarker")):
                return sorted(names)

    def get(self, key):
        return self.request("GET", key)

    def put(self, key, data):
        self.request("PUT", key, data, {"x-ms-blob-type": "BlockBlob", "Content-Type": "application/octet-stream"})

    def delete(self, key):
        self.request("DELETE", key)

    def unfinished_uploads(self):
        """Azure has no upload that could be aborted. It drops loose blocks by itself after a week."""
        return []
