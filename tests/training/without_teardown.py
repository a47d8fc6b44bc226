"""Run a module as a rank, then leave at once: on a busy machine gloo can abort a finished rank as it exits."""

import atexit
import os
import runpy
import sys

if __name__ == "__main__":
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    atexit._run_exitfuncs()  # Ends the processes that Megatron starts, which would keep our pipes open.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
