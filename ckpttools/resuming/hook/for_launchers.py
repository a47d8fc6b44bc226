"""The processes around a rank, which a scheduler signals too, and which would end the rank before it has saved."""

from __future__ import annotations

import math
import os
import signal
import subprocess
import threading
from contextlib import suppress
from typing import Any

from .patching import Call, Function, Patches
from .session import Session
from .settings import GRACE_VARIABLE, ORDERS_FILE


def patch_torchrun(module: Any, patches: Patches, session: Session) -> None:
    """Nothing here is needed to watch a training, so a torch that differs is no misfit."""
    context_class = getattr(module, "PContext", None)
    if not all(hasattr(context_class, name) for name in ("start", "close")):
        return

    def pass_on(number: int, _: Any) -> None:
        with suppress(OSError), open(os.path.join(session.folder, ORDERS_FILE), "a") as file:
            file.write(f"signal {number}\n")

    @patches.around(context_class, "start")
    def start(original: Function, context: Any) -> Any:
        with suppress(ValueError):  # Not the main thread.
            if signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL:
                signal.signal(signal.SIGUSR1, pass_on)
        return original(context)

    @patches.around(context_class, "close")
    def close(original: Function, *args: Any, **kwargs: Any) -> Any:
        """torchrun gives the ranks 30 s after a signal, whatever `--grace` is."""
        call = Call(original, *args, **kwargs)
        if call.arguments.get("death_sig") and "timeout" in call.arguments:
            grace = math.ceil(float(os.environ.get(GRACE_VARIABLE, "0")))
            call.arguments["timeout"] = max(call.arguments["timeout"], grace)
        return call()


def patch_loader_workers(module: Any, patches: Patches, session: Session) -> None:
    """A DataLoader raises when a worker dies of a signal. A worker still ends with its rank, or at its rank's word."""
    if not hasattr(module, "_set_worker_signal_handlers") or not hasattr(signal, "sigwaitinfo"):
        return

    @patches.around(module, "_set_worker_signal_handlers")
    def set_handlers(original: Function) -> None:
        original()
        if signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL:
            signal.signal(signal.SIGUSR1, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_obey_only, args=(os.getppid(),), daemon=True).start()
        _unblock_for_children()


def _obey_only(parent: int) -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent and os.getppid() == parent:
        pass
    os._exit(0)


def _unblock_for_children() -> None:
    """A program that the dataset starts, such as ffmpeg, would inherit the blocked signal."""
    patches = Patches()

    @patches.around(subprocess.Popen, "__init__")
    def init(original: Function, *args: Any, **kwargs: Any) -> None:
        before = signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        try:
            original(*args, **kwargs)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    patches.apply()
