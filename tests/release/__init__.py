"""Hold today's code to what each release offered. `pin.py` records a release in a folder named after its version."""

import json
from pathlib import Path

import pytest

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))


def entries(file):
    """Return the name and value of each entry of `file` in each release, as test parameters."""
    return [
        pytest.param(name, value, id=f"{release.name} {name}")
        for release in RELEASES
        for name, value in json.loads((release / file).read_text()).items()
    ]
