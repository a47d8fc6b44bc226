"""Following the training of training.py from outside."""

import json
import time
from pathlib import Path

TRAINING = Path(__file__).with_name("training.py")


def rows(work):
    """Return what the training has logged of each update, over all launches."""
    text = (work / "steps").read_text() if (work / "steps").exists() else ""
    return [json.loads(line) for line in text[: text.rfind("\n") + 1].splitlines()]


def wait_until(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"Nothing happened for {seconds} s.")
        time.sleep(0.02)


def launches(work):
    """Return the first step, the last step and the rate of each launch."""
    found = {}
    for row in rows(work):
        found[row["pid"]] = (found.get(row["pid"], [row["step"]])[0], row["step"], row["rate"])
    return list(found.values())
