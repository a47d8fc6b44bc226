"""A "framework" with no torch, which calls the hook's session as the real ones do: bare_session.py RUN [WORD...]"""

import ctypes
import gc
import os
import signal
import subprocess
import sys
import time

from ckpt_hook.session import Session

session = next(item for item in gc.get_objects() if isinstance(item, Session))
run, words = os.path.abspath(sys.argv[1]), sys.argv[2:]
told = []


def handler(number, _):
    with open("handled", "a") as file:
        file.write(f"{number}\n")
    if "exit-in-handler" in words:
        sys.exit(42)
    told.append(number)


def save(step):
    with session.saving(f"{run}/step_{step}", run):
        os.makedirs(f"{run}/step_{step}", exist_ok=True)


def stuck_in_c():
    ctypes.PyDLL(None).sleep(600)


if "handler" in words:
    signal.signal(signal.SIGUSR1, handler)
    signal.signal(signal.SIGTERM, handler)
session.note_start("fp32")
session.loaded = True
with open("began-at", "a") as file:
    file.write(f"{session.settings.step}\n")
for step in range(session.settings.step + 1, 10_000 if "endless" in words else 21):
    session.before_update(1)
    time.sleep(0.01)
    session.progress.end_step(step, None)
    if session.wants_save() or step == 5:
        save(step)
    if step == 10:
        open("under-way", "w").close()
        if "crash-once" in words and session.settings.step < 5:
            raise RuntimeError("a passing fault")
        if "hang" in words:
            stuck_in_c()
        if "evaluate" in words:
            with session.phase("evaluation"):
                time.sleep(4)
        if "child" in words:
            subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 4: pass"], check=True)
    if told and "requeue" in words:
        sys.exit(99)
if "linger" in words:
    time.sleep(4)
