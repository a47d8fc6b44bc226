"""torch: the learning rate, autocast, loads that fail, and saves that would reach the old run."""

from __future__ import annotations

import functools
import inspect
import io
import os
from contextlib import contextmanager
from typing import Any, Iterator

from .buffered import PlainReader, access_failure
from .fresh_start import patch_writes
from .patching import Call, Function, Patches, need
from .paths import is_within
from .plain_files import patch_plain
from .precision import PrecisionCheck
from .session import Session


def patch_torch(torch: Any, patches: Patches, session: Session) -> None:
    # First and by itself, as it must outlast the wrappers that step aside for a second training.
    session.resume_flag.guard(torch, session)
    if session.resuming:
        _patch_for_resume(torch, patches, session)
    patch_plain(torch, patches, session)
    patch_writes(torch, patches, session)


def _patch_for_resume(torch: Any, patches: Patches, session: Session) -> None:
    check = PrecisionCheck(torch, session) if session.settings.precision else None
    _wrap_steps(need(need(torch, "optim"), "Optimizer"), patches, session, check)
    _retry_loads(torch, patches, session)
    _keep_saves_off_links(torch, patches, session)
    if session.settings.precision:
        _override_autocast(torch, patches, session.settings.precision)


@contextmanager
def _scaled_rate(optimizer: Any, session: Session) -> Iterator[None]:
    """The factor holds only during `step()`. No scheduler and no checkpoint sees it, so it cannot compound."""
    factor = session.settings.lr_scale
    rates = [(group, group.get("lr")) for group in optimizer.param_groups] if factor != 1 else []
    if any(rate is None for _, rate in rates):
        message = f"{type(optimizer).__name__} chooses its own learning rate, so there is none to scale."
        session.refuse("no_learning_rate", message, "Pass `--lr-scale 1`.")
    try:
        for group, rate in rates:
            group["lr"] = rate * factor
        yield
    finally:
        for group, rate in rates:
            group["lr"] = rate


def _wrap_steps(optimizer_class: Any, patches: Patches, session: Session, check: PrecisionCheck | None) -> None:
    stepping = has_stepped = False

    def scaled(step: Function) -> Function:
        @functools.wraps(step)
        def scaled_step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal stepping, has_stepped
            session.require_loaded()
            if stepping or not session.loaded:
                return step(optimizer, *args, **kwargs)
            if check:
                check.conclude(may_run_later=True)
            began_blank, has_stepped = not has_stepped and not optimizer.state, True
            stepping = True  # An optimizer may call its parent's step, or another optimizer's.
            try:
                with _scaled_rate(optimizer, session):
                    result = step(optimizer, *args, **kwargs)
            finally:
                stepping = False
            if check:
                check.conclude(may_run_later=False)
            if began_blank and optimizer.state and session.settings.step:
                session.warn(
                    f"{type(optimizer).__name__} had no state after step {session.settings.step} was loaded, so its "
                    "moments start from zero. Check how the script saves and loads its optimizer."
                )
            return result

        wrappers.add(scaled_step)
        return scaled_step

    wrappers: set[Function] = set()

    # torch's own step hooks would do, but they came only in 2.0.
    def wrap_step(original: Function, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        if type(optimizer).step not in wrappers:
            type(optimizer).step = scaled(type(optimizer).step)

    patches.around(optimizer_class, "__init__")(wrap_step)
    patches.around(optimizer_class, "__setstate__")(wrap_step)


def _override_autocast(torch: Any, patches: Patches, precision: str) -> None:
    """Reaches an autocast that is written into the script or the model."""

    @patches.around(need(torch, "autocast"), "__init__", "device_type", "enabled")
    def init(original: Function, self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if precision == "bf16":
            original(self, device_type, torch.bfloat16 if dtype in (None, torch.float16) else dtype, *args, **kwargs)
        else:
            kwargs.pop("enabled", None)
            original(self, device_type, dtype, False, *args[1:], **kwargs)


def _retry_loads(torch: Any, patches: Patches, session: Session) -> None:
    @patches.around(torch, "load", "f")
    def load(original: Function, f: Any, *args: Any, **kwargs: Any) -> Any:
        path, position = _file_behind(f)
        try:
            return original(f, *args, **kwargs)
        except Exception as error:
            cause = access_failure(error)
            if cause is None or path is None:
                raise
        session.warn(f"torch.load failed on {path} ({cause}), so it was read again with plain reads.", every_rank=True)
        if "mmap" in inspect.signature(original).parameters:
            kwargs["mmap"] = False
        with PlainReader(path, position) as reader:
            return original(reader, *args, **kwargs)


def _file_behind(source: Any) -> tuple[str | None, int]:
    if isinstance(source, (str, os.PathLike)):
        return os.fspath(source), 0
    if isinstance(source, (io.BufferedReader, io.FileIO)) and isinstance(source.name, str) and source.seekable():
        return source.name, source.tell()
    return None, 0


def _keep_saves_off_links(torch: Any, patches: Patches, session: Session) -> None:
    @patches.around(torch, "save", "f")
    def save(original: Function, *args: Any, **kwargs: Any) -> Any:
        call = Call(original, *args, **kwargs)
        target = call.arguments["f"]
        if isinstance(target, (str, os.PathLike)) and os.path.islink(target):
            folder = os.path.realpath(os.path.dirname(target))
            if is_within(folder, str(session.settings.checkpoint)):
                os.unlink(target)
        return call()
