"""Every public name, parameter, field and flag of a release still exists."""

import json
import pickle
from pathlib import Path

import pytest

import ckpttools
from tests.release import RELEASES, entries
from tests.release.interface import describe_flags, describe_names


def assert_accepts_the_same_calls(recorded, now):
    def positional(parameters):
        return [parameter for parameter in parameters if parameter["kind"].startswith("POSITIONAL")]

    assert positional(now)[: len(positional(recorded))] == positional(recorded)
    assert [parameter for parameter in recorded if parameter not in now] == []
    added = [parameter for parameter in now if parameter not in recorded and not parameter["kind"].startswith("VAR")]
    assert [parameter for parameter in added if parameter["default"] is None] == []


@pytest.mark.parametrize(("name", "recorded"), entries("interface.json"))
def test_a_public_name_keeps_its_shape(name, recorded):
    now = describe_names()[name]

    assert_accepts_the_same_calls(recorded.get("parameters", []), now.get("parameters", []))
    for aspect in ("bases", "fields", "members", "keys"):
        assert set(recorded.get(aspect, ())) <= set(now.get(aspect, ())), aspect
    for aspect in ("type", "required_keys"):
        assert now.get(aspect) == recorded.get(aspect)


@pytest.mark.parametrize(("command", "recorded"), entries("flags.json"))
def test_a_command_keeps_its_flags(command, recorded):
    now = describe_flags(*command.split())

    assert {flag: now.get(flag) for flag in recorded} == recorded


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_errors_keep_their_attributes_and_cross_processes(release):
    names = json.loads((release / "interface.json").read_text())
    errors = [name.removeprefix("ckpttools.") for name, shape in names.items() if "CkptError" in shape.get("bases", ())]
    assert errors
    for name in errors:
        is_usage = name == "UsageError"
        arguments = ("It broke.", "Mend it.") if is_usage else ("broke", "It broke.", "Mend it.", Path("file"))

        error = pickle.loads(pickle.dumps(getattr(ckpttools, name)(*arguments)))

        assert (error.code, error.path) == (("usage", None) if is_usage else ("broke", Path("file")))
        assert (error.message, error.fix, str(error)) == ("It broke.", "Mend it.", "It broke. Mend it.")
