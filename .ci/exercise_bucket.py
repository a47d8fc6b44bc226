"""Have an installed ckpt write to a bucket of each cloud and read it back, and compare that with a disk.

Run it in the tests' environment, with the path of the `ckpt` to exercise.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from tests.stores import servers  # noqa: E402
from tests.stores.conftest import CLOUDS  # noqa: E402

SAMPLE = ROOT / "sample_checkpoints/trainer-zero3"


def convert(source, output):
    subprocess.run([sys.argv[1], "zero-to-fp32", source, output, "--max-shard-size", "4KB", "--quiet"], check=True)


with tempfile.TemporaryDirectory() as scratch:
    convert(SAMPLE, expected := Path(scratch, "disk"))
    for cloud, (server, kind) in CLOUDS.items():
        (folder := Path(scratch, cloud)).mkdir()
        with server(folder) as endpoint:
            for name in servers.inherited_settings():
                del os.environ[name]
            os.environ |= servers.confined_environment(endpoint)
            with closing(kind(endpoint)) as bucket:
                os.environ |= bucket.environment(bucket.endpoint)
                convert(bucket.upload(SAMPLE, "in"), f"{bucket.url}/out")
                subprocess.run(["diff", "--recursive", expected, bucket.download("out", folder / "out")], check=True)
