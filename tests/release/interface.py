"""Describe the public interface of the installed ckpttools. As a script, print it as JSON."""

import dataclasses
import inspect
import json
import re
import subprocess
import sys
import typing

import ckpttools
import ckpttools.compat


def describe_parameters(function):
    def default(parameter):
        if parameter.default is parameter.empty:
            return None
        return "a function" if inspect.isfunction(parameter.default) else repr(parameter.default)

    return [
        {"name": parameter.name, "kind": parameter.kind.name, "default": default(parameter)}
        for parameter in inspect.signature(function).parameters.values()
    ]


def describe(value):
    if typing.is_typeddict(value):
        return {"keys": sorted(value.__annotations__), "required_keys": sorted(value.__required_keys__)}
    if inspect.isfunction(value):
        return {"parameters": describe_parameters(value)}
    if not inspect.isclass(value):
        return {"type": type(value).__name__}
    own_classes = [base for base in value.__mro__ if base.__module__.startswith("ckpttools")]
    members = {name for base in own_classes for name in vars(base) if not name.startswith("_")}
    fields = {field.name for field in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else set()
    public_bases = [base for base in value.__mro__ if base not in own_classes or base.__name__ in ckpttools.__all__]
    return {
        "parameters": describe_parameters(value.__init__)[1:],
        "bases": [base.__name__ for base in public_bases],
        "fields": sorted(fields),
        "members": sorted(members | fields),
    }


def describe_names():
    modules = (ckpttools, ckpttools.compat)
    return {f"{m.__name__}.{name}": describe(getattr(m, name)) for m in modules for name in m.__all__}


def help_of(*command):
    words = [sys.executable, "-m", "ckpttools", *command, "--help"]
    return subprocess.run(words, capture_output=True, text=True, check=True).stdout


def describe_flags(*command):
    """Map each spelling of each flag in the command's help to whether it takes a value."""
    flags = {}
    for entry in re.findall(r"^  (-\S+(?: \S+)*)", help_of(*command), re.MULTILINE):
        spellings, value = re.fullmatch(r"(-[\w-]+(?:(?:,| /) -[\w-]+)*)(.*)", entry).groups()
        flags |= dict.fromkeys(re.split(r", | / ", spellings), bool(value))
    return flags


def describe_commands():
    commands = re.findall(r"^  (\S+)", help_of().partition("Commands:")[2], re.MULTILINE)
    return {"": describe_flags()} | {command: describe_flags(command) for command in commands}


if __name__ == "__main__":
    print(json.dumps({"version": ckpttools.__version__, "names": describe_names(), "flags": describe_commands()}))
