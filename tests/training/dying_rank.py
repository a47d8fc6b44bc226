"""`ckpt`, except that rank 1 is killed as it opens its first output file."""

import os
import signal
import sys

from ckpttools.cli import main


def die_on_first_write(event, arguments):
    if event == "open" and os.environ["RANK"] == "1" and str(arguments[0]).endswith(".safetensors"):
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    sys.addaudithook(die_on_first_write)
    main()
