"""Each command gives the exit status, JSON and output files that it gave in a release."""

import sys

import pytest

from tests.release import entries
from tests.release.commands import broken_promises, record

# The files whose bytes were wrong, by command. 0.1.0 copied a tokenizer class that transformers 4 does not have.
CORRECTED = {"merge-lora": "/tokenizer_config.json was"}


@pytest.mark.parametrize(("command", "recorded"), entries("commands.json"))
def test_a_command_keeps_its_result(command, recorded, tmp_path):
    now = record(sys.executable, command, tmp_path)

    corrected = CORRECTED.get(command.split()[0])
    assert [change for change in broken_promises(recorded, now) if not (corrected and corrected in change)] == []
