"""A fresh bucket on a test server, as a test sees it: directly, past any proxy, and not through obstore."""

import functools
import uuid
from pathlib import Path

from tests.stores.servers import ACCESS_KEY, SECRET_KEY, confined_environment


class Bucket:
    scheme: str

    def __init__(self, endpoint):
        self.endpoint = endpoint
        self.name = f"b{uuid.uuid4().hex[:12]}"
        self.url = f"{self.scheme}://{self.name}"

    def upload(self, local_path, key):
        """Copy a file or a folder to `key`, and return its URL."""
        local_path = Path(local_path)
        for file in sorted(local_path.rglob("*")) if local_path.is_dir() else [local_path]:
            if file.is_file():
                self.put(Path(key, file.relative_to(local_path)).as_posix(), file.read_bytes())
        return f"{self.url}/{key}"

    def download(self, key, local_path):
        """Copy an object, or all that lie under `key`, and return `local_path`."""
        found = [name for name in self.keys() if Path(name).is_relative_to(key)]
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

    def keys(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name)
        return sorted(entry["Key"] for page in pages for entry in page.get("Contents", ()))

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def delete(self, key):
        self.client.delete_object(Bucket=self.name, Key=key)

    def unfinished_uploads(self):
        """Return the keys of the multipart uploads that were neither completed nor aborted."""
        return sorted(
            upload["Key"] for upload in self.client.list_multipart_uploads(Bucket=self.name).get("Uploads", ())
        )
