"""The command of `--on-event`."""

import json
import math
import shlex
from pathlib import Path

import pytest

from ckpttools.errors import UsageError
from ckpttools.resuming.events import Notifier


def test_the_command_gets_one_json_object_and_no_shell(tmp_path, capfd):
    target = tmp_path / "$HOME; x"

    Notifier(f"tee {shlex.quote(str(target))}", pytest.fail).send("rollback", run=Path("out"), losses=[math.nan])

    event = json.loads(target.read_text())
    assert (event["version"], event["event"], event["run"], event["losses"]) == (1, "rollback", "out", [None])
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize(
    ("command", "problem"),
    [("false", "status 1"), ("./no-such-pager", "could not be started"), ("sh -c 'sleep 600; :'", "was stopped")],
)
def test_a_broken_command_is_only_a_warning(command, problem):
    warnings = []

    Notifier(command, warnings.append, patience_seconds=0.3 if "sleep" in command else 60).send("hang", x="x" * 10**6)

    assert [problem in warning for warning in warnings] == [True]


@pytest.mark.parametrize("command", ["", "notify 'unclosed"])
def test_a_command_that_cannot_be_split_is_refused_at_once(command):
    with pytest.raises(UsageError, match="--on-event"):
        Notifier(command, pytest.fail)
