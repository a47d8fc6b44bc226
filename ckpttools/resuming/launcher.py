"""Making one launch, and keeping the journal, the record and the watch's record up with it while it runs."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckpttools.errors import CkptError
from ckpttools.resuming import inherited, sameness
from ckpttools.resuming.counted_steps import watched_steps
from ckpttools.resuming.hook import gate
from ckpttools.resuming.hook.settings import Settings
from ckpttools.resuming.hook_folder import HookFolder
from ckpttools.resuming.journal import Journal, Launched, cannot_write
from ckpttools.resuming.nodes.leader import Leader
from ckpttools.resuming.observed import Observed
from ckpttools.resuming.record import OWN_FOLDER, remember
from ckpttools.resuming.result import Attempt
from ckpttools.resuming.staging import steps_of_saves
from ckpttools.resuming.supervise import Ending, Launch, supervise
from ckpttools.resuming.supervision import Supervision
from ckpttools.resuming.watch import Watch
from ckpttools.resuming.watch_record import store_watch

UNSEEN_ENDING = Ending("interrupted", "stopped together with its ckpt", 1)
"""What the journal says of a launch until it has ended."""


class _GatedHook(HookFolder):
    """Attends to the gate whenever events are read, which is also while the ranks save after a signal."""

    def __init__(self, path: Path, settings: Settings, attend: Callable[[Path], None]) -> None:
        super().__init__(path, settings)
        self._attend = attend
        if settings.run is None and settings.auto:
            (path / gate.CLOSED).touch()

    def new_events(self) -> Iterator[dict[str, Any]]:
        self._attend(self.path)
        return super().new_events()


class Launcher:
    """One launch. For a start from scratch, `admit` gets the run folder and says whether the training may use it.

    `owns` says whether a folder that the script has only loaded from is its run folder.
    """

    def __init__(
        self,
        journal: Journal,
        how: Supervision,
        watch: Watch,
        warn: Callable[[str], None],
        leader: Leader | None,
        admit: Callable[[Path], bool] | None = None,
        owns: Callable[[Path], bool] = lambda _: False,
    ) -> None:
        self._journal, self._how, self._leader, self._admit = journal, how, leader, admit
        self._owns, self._began_at = owns, watch.began_at
        self._is_turned_away = self._has_named_settings = self._has_adopted = False
        self.seen = Observed(watch, warn, self._on_first_save, on_change=lambda: self._note(UNSEEN_ENDING))

    def launch(self, attempt: Attempt, settings: Settings) -> Ending:
        """Run the attempt to its end. It stays in the journal, unless this raises or it was turned away."""
        journal, seen = self._journal, self.seen
        hook = self._make_hook(settings)
        journal.hook = hook.path
        journal.launches.append(Launched(attempt))
        try:
            journal.store()
            launch = Launch(
                attempt.command,
                journal.record.cwd,
                hook,
                self._how.grace_seconds,
                self._how.stdout,
                is_called_off=lambda: self._is_turned_away,
            )
            ending = self._leader.launch(launch, seen) if self._leader else supervise(launch, seen)
        except CkptError:
            if seen.last_step is None:
                journal.launches.pop()
                self._store()
            raise
        finally:
            hook.remove()
            journal.hook = None
        if self._is_turned_away:
            journal.launches.pop()
            return ending
        loaded = seen.own_resume if settings.run is None and seen.run is None else None
        if loaded and (seen.own_resume_is_output or loaded == journal.record.run or self._owns(loaded)):
            self._on_first_save(loaded)
        self._note(ending)
        return ending

    def _make_hook(self, settings: Settings) -> HookFolder:
        # Until the run folder is known, the hook lies where other nodes see it, which /tmp is not.
        home = self._leader.folder if self._leader else self._journal.record.cwd
        folder = Path(settings.run, OWN_FOLDER, "hook") if settings.run else home
        try:
            if settings.run is None:
                is_usable = os.access(home, os.W_OK) and os.pathsep not in str(home)
                folder = Path(tempfile.mkdtemp(prefix=".ckpt-hook-", dir=home if is_usable else None))
            else:
                shutil.rmtree(folder, ignore_errors=True)
            return _GatedHook(folder, settings, self._attend_gate)
        except OSError as error:
            if folder != home:
                shutil.rmtree(folder, ignore_errors=True)
            raise cannot_write(folder, error) from error

    def _attend_gate(self, hook: Path) -> None:
        with suppress(OSError):
            # Unlike a failed lookup, NFS does not remember a listing.
            if self._admit is not None and gate.NAMED_RUN in os.listdir(hook):
                self._on_run_named(Path(os.fsdecode((hook / gate.NAMED_RUN).read_bytes())))
            for name in () if self._admit is None else os.listdir(hook):
                if name.startswith(gate.LOADED_RUN):
                    if self._owns(run := Path(os.fsdecode((hook / name).read_bytes()))):
                        self._on_run_named(run)
                        break
                    (hook / name).unlink()
            if self._admit is None and not self._is_turned_away:
                (hook / gate.CLOSED).unlink()

    def _on_run_named(self, run: Path) -> None:
        admit, self._admit = self._admit, None
        if admit is not None:
            self._is_turned_away = not admit(run)
            self._store()

    def _on_first_save(self, run: Path) -> None:
        journal = self._journal
        if journal.launches[-1].attempt.checkpoint is None:
            self._on_run_named(run)
            if not self._is_turned_away:
                journal.record = replace(journal.record, run=run, world_size=self.seen.world_size)
                remember(journal.record, self.seen.warn)
                self._store()

    def _note(self, ending: Ending) -> None:
        if self._is_turned_away:
            return
        journal, seen, death = self._journal, self.seen, self.seen.death
        if death and ending is UNSEEN_ENDING:
            ending = Ending(death.kind, death.message, 1)
        attempt = replace(
            journal.launches[-1].attempt,
            outcome=ending.outcome,
            detail=ending.detail,
            exit_status=ending.exit_status,
            last_step=seen.last_step,
        )
        journal.launches[-1] = Launched(
            attempt,
            seen.precision,
            seen.micro_batch,
            seen.can_checkpoint_activations,
            has_trained=seen.training_since is not None,
            death=death.kind if death else None,
            sudden_nan_step=death.sudden_nan_step if death else None,
        )
        journal.resume_flag = seen.resume_flag or journal.resume_flag
        self._name_changed_settings()
        if seen.own_resume and seen.own_resume == journal.record.run and not self._has_adopted:
            self._has_adopted = True
            with suppress(CkptError):
                self._adopt_what_was_loaded(seen.own_resume)
        if (run := journal.record.run) and (seen.save_steps or attempt.checkpoint or seen.own_resume):
            with suppress(CkptError):  # A failing mount is no reason to stop the training.
                self._mark_saves(run, attempt)
            if warning := store_watch(run, seen.watch, death, seen.save_steps):
                seen.warn(warning)
        self._store()

    def _adopt_what_was_loaded(self, run: Path) -> None:
        """The saves up to the one that the script loaded are this training's. Later ones are of a branch it left."""
        saves, loaded = steps_of_saves(run), self.seen.own_checkpoint
        later = (save for save, step in saves.items() if loaded is not None and step > saves.get(loaded, step))
        self._journal.inherited = inherited.marks_of(inherited.among(later, self._journal.inherited))

    def _mark_saves(self, run: Path, attempt: Attempt) -> None:
        journal, seen = self._journal, self.seen
        if not (seen.death or seen.hand_over):
            return
        saves = steps_of_saves(run)
        if seen.hand_over in saves:
            journal.asked_for = (seen.hand_over, saves[seen.hand_over])
        if seen.death is None:
            return
        onset, began_at = seen.death.onset, self._began_at
        # A loop's file may be a copy, which the hook did not see made.
        made = watched_steps(run, {path: step for path, step in saves.items() if path.is_file()}) | seen.save_steps
        journal.too_late |= {(path, step) for path, step in saves.items() if made.get(path, -1) >= onset}
        # No remedy reaches a checkpoint that is dead on its first step in fp32.
        was_dying = onset < began_at or (seen.precision == "fp32" and onset <= began_at + 1)
        if attempt.step is not None and was_dying:
            for folder in (run, *journal.record.earlier_runs):
                named = steps_of_saves(folder)
                late = {path for path, step in watched_steps(folder, named).items() if step >= min(onset, began_at)}
                journal.too_late |= {save for save in named.items() if save[0] in late or save[1] >= attempt.step}

    def _name_changed_settings(self) -> None:
        if now := sameness.left_to_the_script(self.seen.training_settings or {}, self._journal.record.changes):
            if not self._has_named_settings and (changed := sameness.changed_settings(self._journal.settings, now)):
                self._has_named_settings = True
                self.seen.warn(f"The training's settings are not those of its last launch: {changed}.")
            if self.seen.training_since is not None:  # Until then, the weights are those of the earlier settings.
                self._journal.settings = now

    def _store(self) -> None:
        """A training that runs is not stopped for its journal. The next launch needs it written."""
        try:
            self._journal.store()
        except CkptError as error:
            self.seen.warn(error.message)
