"""Run many `ckpt` commands for the price of one start-up: each is a fork of a process that has imported the package.

Each line of stdin is a JSON list of arguments, environment variables and a working folder. The command's output goes
to the files `stdout` and `stderr` there, and its exit status is printed.
"""

import contextlib
import gc
import json
import os
import runpy
import sys
import traceback

import ckpttools


def ckpt(arguments):
    sys.argv = ["ckpt", *arguments]
    try:
        runpy.run_module("ckpttools", run_name="__main__")
    except SystemExit as stop:
        return stop.code or 0
    return 0


def as_child(arguments, environment, folder):
    status = 70
    try:
        os.chdir(folder)
        os.environ.update(environment)
        for descriptor, name in ((1, "stdout"), (2, "stderr")):
            os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), descriptor)
        status = ckpt(arguments)
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


if __name__ == "__main__":
    for name in ckpttools.__all__:
        getattr(ckpttools, name)
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        ckpt(["--help"])
    gc.freeze()
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            as_child(*json.loads(line))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
