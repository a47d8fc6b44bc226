"""`ckpt zero-to-fp32` from bucket to bucket, beside downloading, running DeepSpeed's script and uploading.

The bucket is MinIO on loopback, behind a proxy that delays each request. The 1.1B model needs 45 GB of disk.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.harness import CKPT, Contender
from benchmarks.zero_to_fp32 import checkpoint, deepspeed_script
from tests.stores import servers
from tests.stores.buckets import S3Bucket

Requests = list[dict[str, Any]]


@contextmanager
def delaying(endpoint: str, seconds: float) -> Iterator[tuple[str, Callable[[], Requests]]]:
    """Yield a proxy's URL, and a function that returns the requests since it was last called."""
    command = [sys.executable, "-m", "tests.stores.proxy", endpoint, "--latency", str(seconds)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as proxy:

        def requests() -> Requests:
            print(file=proxy.stdin, flush=True)
            return json.loads(proxy.stdout.readline())

        yield proxy.stdout.readline().strip(), requests


def machine_seconds() -> float:
    """Return the processor time of all processes so far, the server and the proxy among them."""
    user, nice, system, _, _, interrupts, soft, *_ = map(int, Path("/proc/stat").read_text().split()[1:9])
    return (user + nice + system + interrupts + soft) / os.sysconf("SC_CLK_TCK")


def contenders(work: Path, bucket: S3Bucket) -> list[Contender]:
    source, peer = f"{bucket.url}/run", work / "peer"
    script = deepspeed_script(work, peer / "in", peer / "out").command
    steps = [sys.executable, "-m", "benchmarks.copy_bucket", bucket.name, "run", "theirs", peer, "--", *script]
    # No file may grow past a megabyte, which shows that no disk is used.
    ours = ["prlimit", "--fsize=1000000", *CKPT, "zero-to-fp32", source]
    return [
        Contender("ckpt", [*ours, f"{bucket.url}/ours"], None, None),
        Contender("ckpt --dtype bf16", [*ours, f"{bucket.url}/half", "--dtype", "bf16"], None, None),
        Contender("download, DeepSpeed, upload", steps, None, peer),
        Contender("ckpt doctor --quick", [*CKPT, "doctor", "--quick", source], None, None),
    ]


def measure(work: Path, bucket: S3Bucket, requests: Callable[[], Requests], rounds: int) -> None:
    traffic: dict[str, Requests] = {}
    busy: dict[str, float] = {}

    def after(contender: Contender) -> None:
        busy[contender.name] += machine_seconds()
        traffic[contender.name] = requests()

    def before(contender: Contender) -> None:
        prefixes = {"ckpt": "ours/", "ckpt --dtype bf16": "half/", "download, DeepSpeed, upload": "theirs/"}
        for key in bucket.names():
            if key.startswith(prefixes.get(contender.name, "/")):
                bucket.delete(key)
        busy[contender.name] = -machine_seconds()

    results = harness.compare(contenders(work, bucket), rounds, warm=False, before=before, after=after)
    harness.print_table("From bucket to bucket", results, "ckpt")
    run = [key for key in bucket.names() if key.startswith("run/")]
    masters = sum(file.stat().st_size for file in harness.files_under(work / "peer/out") if file.suffix != ".json")
    columns = f"requests | for each of {len(run)} files | fetched MB | fetched / master weights | machine's processor s"
    print(f"\nIn the last round:\n\n| | {columns} |\n{'|---' * 6}|")
    for name, seen in traffic.items():
        fetched = sum(request["downloaded"] for request in seen)
        counts = f"{len(seen):,} | {len(seen) / len(run):.1f} | {fetched / 1e6:,.0f} | {fetched / masters:.3f}"
        print(f"| {name} | {counts} | {busy[name]:.1f} |")
    harness.remove(work / "peer/in")
    for key in (key for key in bucket.names() if key.startswith("ours/")):
        (work / key).parent.mkdir(exist_ok=True)
        bucket.client.download_file(bucket.name, key, str(work / key))
    harness.run_module("benchmarks.same_weights", work / "ours", work / "peer/out")
    for name in ("ours", "peer"):
        harness.remove(work / name)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--model", default="1.1b")
    parser.add_argument("--stage", type=int, default=3)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--latency", type=float, default=0.05, help="seconds added to each request")
    args = parser.parse_args()
    with harness.work_folder(args.work) as work, servers.minio(work) as endpoint:
        for name in servers.inherited_settings():
            del os.environ[name]
        os.environ |= servers.confined_environment(endpoint)
        bucket, source = S3Bucket(endpoint), checkpoint(work, args.model, args.stage, args.ranks)
        for file in harness.files_under(source):
            bucket.client.upload_file(str(file), bucket.name, f"run/{file.relative_to(source)}")
        harness.remove(None if args.work else source)
        with delaying(endpoint, args.latency) as (url, requests):
            os.environ |= bucket.environment(url)
            measure(work, bucket, requests, args.rounds)


if __name__ == "__main__":
    main()
