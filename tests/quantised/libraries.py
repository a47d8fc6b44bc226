"""Single modules of GPTQModel and AutoAWQ. The whole packages need other releases of torch and transformers."""

import importlib
import sys
from functools import cache
from pathlib import Path
from types import ModuleType
from unittest import mock

INSTALLED = Path(sys.prefix, "downstream/quantisers")
# These only log and probe for devices.
_LEFT_OUT = ("gptqmodel.utils.logger", "gptqmodel.utils.torch")


@cache
def their(name):
    """Import a module without its packages' `__init__`, and leave no trace for transformers or PEFT to find."""
    top = name.partition(".")[0]
    assert (INSTALLED / top).is_dir(), f"run `tests/downstream/install {INSTALLED.parent}`"
    sys.modules.update({module: mock.MagicMock(HAS_NPU=False) for module in _LEFT_OUT if module.startswith(top)})
    for folder in (INSTALLED / top).glob("**/"):
        package = ModuleType(".".join(folder.relative_to(INSTALLED).parts))
        package.__path__ = [str(folder)]
        sys.modules[package.__name__] = package
    try:
        return importlib.import_module(name)
    finally:
        for loaded in [loaded for loaded in sys.modules if loaded.partition(".")[0] == top]:
            del sys.modules[loaded]
