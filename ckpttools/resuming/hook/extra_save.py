"""Saving a script's own loop after a notice, by repeating its last save under the present step's name."""

from __future__ import annotations

import functools
import os
import re
from contextlib import suppress
from typing import Any, Callable, Iterable

from .distributed import from_every_rank
from .session import Session

_NUMBERED = re.compile(r"(.*?)(\d+)(\D*)")
_WRITTEN_BY_A_FRAMEWORK = re.compile(
    r"((pytorch_)?model(_fsdp)?|optimizer|scheduler|sampler|scaler|random_states|custom_checkpoint|dl_state_dict)"
    r"(_\d+|_rank\d+)*\.(bin|safetensors|pt|pkl)|.*_states\.pt|latest|zero_to_\w+\.py|\..*"
)


def renumbered(name: str, saved_step: int, step: int) -> str | None:
    """`step_20` for step 20 gives `step_33` for step 33. None if the name does not end in its step."""
    match = _NUMBERED.fullmatch(name)
    if match is None or int(match[2]) != saved_step or "epoch" in match[1].lower():
        return None
    return f"{match[1]}{step:0{len(match[2]) if match[2].startswith('0') else 1}d}{match[3]}"


def step_in_name(folder: str) -> int | None:
    match = re.search(r"(?:step[-_=]?|checkpoint-)(\d+)$", os.path.basename(os.path.normpath(folder)))
    return int(match[1]) if match else None


@functools.lru_cache(maxsize=None)
def extra_save(session: Session) -> ExtraSave:
    """The process's one, which Accelerate and DeepSpeed share."""
    return ExtraSave(session)


class ExtraSave:
    """A save that the script could not resume from would be worse than none, so in any doubt there is none."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._plan: Callable[[int], Callable[[], Any] | None] | None = None
        self._folder = ""
        self._files: set[str] = set()
        self._hooks: list[Any] = []
        self._is_due = False

    def learn(self, folder: str, plan: Callable[[int], Callable[[], Any] | None], *, has_hooks: bool = False) -> None:
        """After a save of the script's. `plan` gives the call that saves a step in the same way, if there is one.

        With `has_hooks`, that call also writes the script's own files that are there by now.
        """
        self._plan, self._folder, self._files = plan, folder, _own_files(folder) if has_hooks else set()

    def end_step(self, models: Iterable[Any]) -> None:
        """The save waits for the next forward pass, by when the script has stepped its scheduler and its counters."""
        if self._session.wants_save(saves_itself=True):
            self._is_due = True
            for model in models:
                try:
                    self._hooks.append(model.register_forward_pre_hook(self.save_if_due, prepend=True))
                except TypeError:  # Before torch 2.0.
                    self._hooks.append(model.register_forward_pre_hook(self.save_if_due))

    def save_if_due(self, *_: Any) -> None:
        if not self._is_due:
            return
        self._is_due = False
        while self._hooks:
            self._hooks.pop().remove()
        session, step = self._session, self._session.progress.step
        adds_own_files = bool(_own_files(self._folder) - self._files)
        save = None if self._plan is None or adds_own_files else self._plan(step)
        # The ranks that took part in the script's save take part in this one.
        mine = "done" if session.saved_step == step else "can" if save else "cannot" if self._plan else "absent"
        ranks = set(from_every_rank(mine))
        if ranks - {"absent"} == {"can"}:
            if save:
                save()
        elif "done" not in ranks and not session.notices.script_was_told:
            session.warn(
                "A notice came, but ckpt cannot save for this loop: it repeats only a save that it has seen, that is "
                "named by its step, and that the script adds no files to. Let the script save on SIGTERM and SIGUSR1."
            )
        session.answer_notice()


def _own_files(folder: str) -> set[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        return {e.name for e in entries if not e.is_dir() and not _WRITTEN_BY_A_FRAMEWORK.fullmatch(e.name)}
    return set()
