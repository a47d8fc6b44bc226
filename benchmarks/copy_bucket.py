"""Downloads a prefix to FOLDER/in, runs a command, and uploads FOLDER/out, with the AWS CLI's transfer manager."""

from __future__ import annotations

import argparse
import subprocess
from pathlib import Path

import boto3
from boto3.s3.transfer import TransferConfig, create_transfer_manager


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("bucket", "source", "target"):
        parser.add_argument(name)
    parser.add_argument("folder", type=Path)
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()
    client = boto3.client("s3")
    with create_transfer_manager(client, TransferConfig()) as manager:
        transfers = []
        for page in client.get_paginator("list_objects_v2").paginate(Bucket=args.bucket, Prefix=f"{args.source}/"):
            for entry in page["Contents"]:
                file = args.folder / "in" / Path(entry["Key"]).relative_to(args.source)
                file.parent.mkdir(parents=True, exist_ok=True)
                transfers.append(manager.download(args.bucket, entry["Key"], str(file)))
        for transfer in transfers:
            transfer.result()
        subprocess.run(args.command, check=True)
        files = (args.folder / "out").iterdir()
        for transfer in [manager.upload(str(file), args.bucket, f"{args.target}/{file.name}") for file in files]:
            transfer.result()


if __name__ == "__main__":
    main()
