"""A loop in plain torch: its steps and losses.

Such a loop is watched only once it has saved or loaded a file with its optimizer's state. Until then its steps may be
a warm-up or a search that comes before the real training, and there is nothing to roll back to.
"""

from __future__ import annotations

import collections
import os
import sys
import time
import weakref
from typing import Any

from .patching import Function, Patches
from .paths import is_named_as_output
from .progress import scale_of_scaler
from .session import Session, rank_and_world_size
from .settings import RANKS_FOLDER

_FRAMEWORKS = ("transformers", "accelerate", "deepspeed", "lightning", "pytorch_lightning", "lightning_fabric")
_REMEMBERED_STEPS = 2000
_MOST_LOSSES_PER_STEP = 1024


class PlainLoop:
    def __init__(self, torch: Any, patches: Patches, session: Session) -> None:
        self._session = session
        self.is_off = False
        self.is_watched = False
        self._own_resume: tuple[str, str] | None = None
        self._own_resume_step = 0
        self._step = session.settings.step
        self._optimizer: Any = None
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._depth = 0
        self._is_scaled = False
        self._has_stepped = False
        self._losses: collections.deque[Any] = collections.deque(maxlen=_MOST_LOSSES_PER_STEP)
        self._unreported: collections.deque[tuple[int, Any, Any]] = collections.deque(maxlen=_REMEMBERED_STEPS)
        self._looked_at = 0.0
        self._patch(torch, patches)

    def _patch(self, torch: Any, patches: Patches) -> None:
        hooks: Any = sys.modules.get("torch.optim.optimizer")
        if not hasattr(hooks, "register_optimizer_step_pre_hook"):  # Before torch 2.0.
            self.is_off = True
            return

        hooks.register_optimizer_step_pre_hook(self._before_step)
        hooks.register_optimizer_step_post_hook(self._after_step)

        @patches.around(torch.Tensor, "backward")
        def backward(original: Function, loss: Any, *args: Any, **kwargs: Any) -> Any:
            if not self.is_off and not self._is_scaled:
                self._note_loss(loss)
            return original(loss, *args, **kwargs)

        scaler_class = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler

        @patches.around(scaler_class, "scale")
        def scale(original: Function, scaler: Any, outputs: Any) -> Any:
            if not self.is_off and scaler.is_enabled():
                self._is_scaled = True
                self._note_loss(outputs)
            return original(scaler, outputs)

        # A step that overflows never reaches the optimizer.
        @patches.around(scaler_class, "step")
        def step(original: Function, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if not self.is_off and self._is_scaled:
                self._start_step(optimizer)
            return original(scaler, optimizer, *args, **kwargs)

        @patches.around(scaler_class, "update")
        def update(original: Function, scaler: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(scaler, *args, **kwargs)
            if not self.is_off and self._is_scaled:
                self._end_step(scale_of_scaler(scaler))
            return result

    def note_own_resume(self, checkpoint: str, run: str, step: int) -> None:
        if not self._has_stepped:
            self._own_resume, self._own_resume_step = (run, checkpoint), step
            if is_named_as_output(os.path.realpath(run)):  # There may be no step left to name it at.
                self._session.note_run(run)

    def confirm(self) -> bool:
        """Call when the script saves its optimizer. Returns whether that is the save of a loop that is watched."""
        if not self.is_off and not self.is_watched and self._has_stepped:
            self._begin()
        return self.is_watched and not self.is_off

    def _note_loss(self, loss: Any) -> None:
        if hasattr(loss, "numel") and loss.numel() == 1:
            self._losses.append(loss.detach().reshape(()).clone())

    def _before_step(self, optimizer: Any, *_: Any) -> None:
        if self.is_off:
            return
        self._depth += 1  # An optimizer may call its parent's step, or another optimizer's.
        if self._depth == 1 and not self._is_scaled:
            self._start_step(optimizer)
        if self.is_watched and not self.is_off and self._session.skips_update(self._step + 1):
            optimizer.zero_grad(set_to_none=True)  # An optimizer passes over what has no gradient.

    def _after_step(self, *_: Any) -> None:
        if self.is_off:
            return
        self._depth -= 1
        if self._depth == 0 and not self._is_scaled:
            self._end_step(None)

    def _start_step(self, optimizer: Any) -> None:
        if self._optimizer is None or optimizer is not self._optimizer():
            self._meet(optimizer)
        if self.is_off:
            return
        if self.is_watched:
            self._session.before_update(None)
        elif self._session.loaded or self._own_resume or self._rank_0_has_begun():
            self._begin()

    def _meet(self, optimizer: Any) -> None:
        if self._session.is_alone or _is_called_by_a_framework():
            self._switch_off()
        elif self.is_watched or optimizer in self._optimizers:
            self._switch_off()
            self._session.leave_unwatched("The loop steps several optimizers, so ckpt cannot tell its steps.")
        else:
            # What an earlier optimizer did was not this training.
            self._optimizers.add(optimizer)
            self._optimizer = weakref.ref(optimizer)
            self._step = self._own_resume_step if self._own_resume else self._session.settings.step
            self._unreported.clear()

    def _switch_off(self) -> None:
        self.is_off = True
        self._losses.clear()
        self._unreported.clear()

    def _rank_0_has_begun(self) -> bool:
        """Most loops save on rank 0 alone."""
        if rank_and_world_size()[0] == 0 or time.monotonic() - self._looked_at < 0.2:
            return False
        self._looked_at = time.monotonic()
        return os.path.exists(os.path.join(self._session.folder, RANKS_FOLDER, "0"))

    def _begin(self) -> None:
        session = self._session
        # A framework may report the steps though it does not call the optimizer.
        if session.has_begun or not session.claim_training():
            self._switch_off()
            return
        self.is_watched = True
        session.progress.step = self._unreported[0][0] - 1 if self._unreported else self._step
        if self._own_resume:
            session.note_own_resume(*self._own_resume)
        session.note_start(session.settings.precision or ("fp16" if self._is_scaled else "unknown"))
        session.before_update(None)
        self._report()
        session.pulse.forget_steps()

    def _end_step(self, scale: Any) -> None:
        self._has_stepped = True
        self._step += 1
        losses = [loss.to(self._losses[0]) for loss in self._losses]
        self._losses.clear()
        self._unreported.append((self._step, sum(losses[1:], losses[0]) if losses else None, scale))
        if self.is_watched:
            self._report()

    def _report(self) -> None:
        while self._unreported:
            step, loss, scale = self._unreported.popleft()
            self._session.progress.note_loss(loss)
            self._session.progress.end_step(step, scale)


def _is_called_by_a_framework() -> bool:
    frame: Any = sys._getframe()
    while frame is not None:
        if str(frame.f_globals.get("__name__")).partition(".")[0] in _FRAMEWORKS:
            return True
        frame = frame.f_back
    return False
