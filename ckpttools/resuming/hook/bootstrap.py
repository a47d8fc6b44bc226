"""Runs as `sitecustomize` at the start of every Python process of a launch."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys


def _run_hidden_sitecustomize(folder: str) -> None:
    """Python imports one module of this name, and the user's environment may have its own."""
    places = [os.path.abspath(entry) for entry in sys.path]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", places[places.index(folder) + 1 :])
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _start() -> None:
    folder = os.path.dirname(os.path.abspath(__file__))
    # Under a nested `ckpt`, the innermost launch comes first on the path and is the only one that applies.
    if sys.version_info[:2] >= (3, 8) and "ckpt_hook" not in sys.modules:
        importlib.import_module("ckpt_hook.install").install(folder)
    _run_hidden_sitecustomize(folder)


if __name__ == "sitecustomize":
    _start()
