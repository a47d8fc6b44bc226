"""Run `ckpt` with some of its tuning constants replaced: `with_constants MODULE.NAME=INTEGER ... -- ARGUMENTS`."""

from __future__ import annotations

import importlib
import os
import sys

from ckpttools.cli import main

if __name__ == "__main__":
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # As `main` does before numpy is imported.
    split = sys.argv.index("--")
    for setting in sys.argv[1:split]:
        dotted, value = setting.split("=")
        module_name, name = dotted.rsplit(".", 1)
        module = importlib.import_module(f"ckpttools.{module_name}")
        if not hasattr(module, name):
            sys.exit(f"ckpttools has no constant {dotted}.")
        setattr(module, name, int(value))
    del sys.argv[1 : split + 1]
    main()
