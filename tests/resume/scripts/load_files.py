"""Loads the files in flaky/ in each way that a training does, and prints how each way fared."""

import inspect
import json

import safetensors
import safetensors.torch
import torch


def sliced(path):
    with safetensors.safe_open(path, framework="pt") as file:
        return {name: file.get_slice(name)[:] for name in file.keys()}  # noqa: SIM118


def from_file_object(path):
    with open(path, "rb") as file:
        return torch.load(file)


ways = {
    "torch": lambda: torch.load("flaky/zip.pt", map_location="cpu"),
    "legacy": lambda: torch.load("flaky/legacy.pt"),
    "file object": lambda: from_file_object("flaky/zip.pt"),
    "load_file": lambda: safetensors.torch.load_file("flaky/model.safetensors"),
    "slices": lambda: sliced("flaky/model.safetensors"),
    "missing": lambda: torch.load("flaky/missing.pt"),
}
if "mmap" in inspect.signature(torch.load).parameters:
    ways["mmap"] = lambda: torch.load("flaky/zip.pt", mmap=True)

expected, outcomes = torch.load("sound.pt"), {}
for way, load in ways.items():
    try:
        loaded = load()
        same = all(
            torch.equal(loaded[name], value) and loaded[name].dtype == value.dtype for name, value in expected.items()
        )
        outcomes[way] = "same" if same else "different"
    except Exception as error:
        outcomes[way] = f"{type(error).__name__}: {error}"
with open("outcomes.json", "w") as file:
    json.dump(outcomes, file)
