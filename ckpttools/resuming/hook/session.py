"""What one training process knows about the resume, and what it tells the supervisor."""

from __future__ import annotations

import json
import os
import re
import sys
import time
from contextlib import contextmanager, suppress
from typing import Any, ContextManager, Iterator, NoReturn

from .claim import Claim, is_retried_for_memory
from .distributed import distributed, rank_and_world_size
from .gate import wait_at_gate
from .notices import Notices
from .orders import Orders
from .paths import in_new_run, is_named_as_output, is_within, remove_links
from .progress import Progress
from .pulse import Pulse
from .resume_flag import ResumeFlag, program
from .rotation import Rotation
from .settings import CHECKPOINT_VARIABLE, EVENTS_FOLDER, RANKS_FOLDER, Settings
from .training_settings import as_text, sets_the_length

__all__ = ["Session", "rank_and_world_size"]

SECOND_TRAINING = "The command holds more than one training."

_OUT_OF_MEMORY = re.compile(
    r"out of memory|OutOfMemory|\bMemoryError|(can't|cannot) allocate memory|ALLOC_FAILED|bad_alloc", re.IGNORECASE
)
_WAIT_TO_BE_STOPPED_SECONDS = 300
_ANSWER_SECONDS = 10


class Session:
    def __init__(self, folder: str, settings: Settings) -> None:
        self.folder = folder
        self.settings = settings
        self.resuming = settings.checkpoint is not None
        self.pulse = Pulse(folder)
        self.progress = Progress(self.emit, settings.step, settings.skipped_steps, self.pulse.end_step)
        self.notices = Notices(folder, self.emit)
        self.rotation = Rotation(folder, settings, self.emit)
        self.claim = Claim(folder)
        self.arguments: dict[str, Any] = {}
        """What the script has parsed of the settings that decide a training."""
        self.saved_step: int | None = None
        self.has_finished = False
        self.is_alone = False
        self._has_claimed = False
        self._owes_answer = False
        self._fresh_save: tuple[str, int] | None = None
        self._orders = Orders(folder)
        self._script_precision = os.environ.get("ACCELERATE_MIXED_PRECISION")
        self.loaded = False
        self.in_trainer = False
        self.can_checkpoint_activations = False
        self.other_load: str | None = None
        self.resume_flag = ResumeFlag(settings, self.emit)
        self.script_accumulation: int | None = None
        self._training_pid: int | None = None
        self._setting_up = 0
        self._is_a_rank = False
        self._saving = False
        self.hand_over_from: str | None = None
        self._hand_over_step = 0
        self._all_ranks_saved = True
        self._said: set[str] = set()
        self._noted_settings: dict[str, Any] = {}
        self._idle_pid: int | None = os.getpid()
        """This process, until it trains."""

    def emit(self, event: str, **fields: Any) -> None:
        """A file per process, since appends from several nodes to one file can interleave."""
        if self.is_alone and event != "warning":
            return
        path = os.path.join(self.folder, EVENTS_FOLDER, f"{os.uname().nodename}-{os.getpid()}.jsonl")
        # A full disk or a lost mount must not end a training that could go on.
        with suppress(OSError), open(path, "a", encoding="utf-8") as file:
            file.write(json.dumps({"event": event, **fields}) + "\n")

    def warn(self, message: str, *, every_rank: bool = False) -> None:
        if message not in self._said and (every_rank or rank_and_world_size()[0] == 0):
            self._said.add(message)
            self.emit("warning", message=message)

    def refuse(self, code: str, message: str, fix: str, **facts: Any) -> NoReturn:
        """End the process where no `except` of the script can carry on with a wrong run."""
        self.emit("refused", code=code, message=message, fix=fix, **facts)
        with suppress(OSError, ValueError):
            sys.stdout.flush()
            print(f"ckpt: {message}", file=sys.stderr, flush=True)
        os._exit(1)

    def misfit(self, package: str, problem: str) -> None:
        version = getattr(sys.modules.get(package), "__version__", None) or _installed_version(package)
        message = f"{package} {version} does not fit ckpt's hook: {problem}."
        if self.resuming:
            self.refuse(
                "framework_version", message, "Use a version listed in docs/trainings.md, or upgrade ckpttools."
            )
        self.leave_alone(message)

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        """Frameworks take dummy optimizer steps while they build or load their state."""
        self._setting_up += 1
        self._is_a_rank = True
        try:
            yield
        finally:
            self._setting_up -= 1

    def require_framework(self, framework: str) -> None:
        if self.settings.framework != framework:
            self.refuse(
                "wrong_framework",
                f"The checkpoint was saved by {self.settings.framework}, but this command trains with {framework}.",
                "Give the command that made the run, after `--`.",
            )

    def require_rank_count(self) -> None:
        found, wanted = rank_and_world_size()[1], self.settings.world_size
        if wanted not in (None, found):
            message = f"The launch has {found} rank{'s' * (found != 1)}, and the checkpoint is for {wanted}."
            self.refuse("rank_count", message, f"Launch {wanted}.", world_size=found)

    def require_loaded(self) -> None:
        if self.resuming and not self.loaded and not self._setting_up:
            instead = f" It loaded {self.other_load} instead." if self.other_load else ""
            self.refuse_fresh_start(f"began to train without loading the state of step {self.settings.step}.{instead}")

    def refuse_fresh_start(self, deed: str) -> NoReturn:
        self.refuse(
            "not_resumed",
            f"The script {deed}",
            f"The command after `--` needs {self.resume_flag.unset or 'its flag for resuming'}, and that must name a "
            "checkpoint of this run, not of another. If a first start cannot have that flag, add it in a wrapper when "
            f"${CHECKPOINT_VARIABLE} is not empty. For a new experiment, name a new output folder.",
            program=program(),
        )

    def refuse_shared_checkpoint(self) -> NoReturn:
        self.refuse(
            "other_checkpoint",
            "A second training in the command was about to go on from the first one's checkpoint.",
            f"Run each training under a ckpt of its own, or give ${CHECKPOINT_VARIABLE} to the first alone.",
        )

    def before_update(self, micro_batch: int | None) -> None:
        if self.is_alone:
            return
        if self._training_pid is None:
            self._begin(micro_batch)
        elif self._owes_answer:
            self.answer_notice()
        elif self.hand_over_from is not None and self.progress.step >= self._hand_over_step:
            self._hand_over()
        if self._fresh_save is not None and self.progress.step > self._fresh_save[1]:
            self.claim.note_save(*self._fresh_save)
            self._fresh_save = None
        self.pulse.beat()

    def claim_training(self) -> bool:
        """Whether a training that is being set up is the command's first. If not, the command is left alone."""
        if not self._has_claimed and not self.is_alone:
            self._has_claimed = True
            self.pulse.note_set_up()
            if not self.claim.take():
                self.leave_alone(SECOND_TRAINING)
        return not self.is_alone

    @property
    def is_saving(self) -> bool:
        return self._saving

    @property
    def has_begun(self) -> bool:
        return self._training_pid is not None

    def set_up_own_loop(self) -> None:
        """A script's own loop is getting an optimizer."""
        if self.has_begun and not self.has_finished and is_retried_for_memory():
            self.start_over()
        elif self.has_begun:
            self.leave_alone(SECOND_TRAINING)
        self.claim_training()

    def end_own_loop(self) -> None:
        """The script says that it is done, as it also may in a `finally`, or after a notice."""
        is_whole = sys.exc_info()[0] is None and not self.notices.script_was_told and not self.notices.is_ending
        if self.has_begun and not self.in_trainer:
            if is_whole and self.pulse.has_left_the_loop:
                self.note_end()
            self.pulse.stop()

    def start_over(self) -> None:
        """The training failed and is set up anew in this process, as with a smaller batch."""
        self.loaded = False
        self.resume_flag.give()
        self.progress.flush()
        self.progress.step = self.settings.step
        if self._training_pid is not None:
            self.pulse.stop()
            self._training_pid = None

    def _begin(self, micro_batch: int | None) -> None:
        if not self.claim_training():
            return
        self.require_loaded()
        if rank_and_world_size()[0] == 0:
            self._require_same_training_if_finished()
        if self.settings.gradient_checkpointing and not self.can_checkpoint_activations:
            message = "The model has no gradient checkpointing to turn on."
            self.refuse("no_gradient_checkpointing", message, "Leave out `--gradient-checkpointing`.")
        self._training_pid, self._idle_pid = os.getpid(), None
        rank, world_size = rank_and_world_size()
        with suppress(OSError), open(os.path.join(self.folder, RANKS_FOLDER, str(rank)), "w") as file:
            file.write(f"{os.uname().nodename} {os.getpid()}")
        self._orders.new()  # These were for the ranks before a restart.
        self.pulse.start(self._on_tick, in_own_loop=not self.in_trainer)
        self.emit("rank_began", rank=rank)
        if rank == 0:
            if not self.in_trainer:
                self.note_settings({})
            self.progress.enabled = True
            self.emit(
                "training",
                program=program(),
                step=self.progress.step,
                world_size=world_size,
                micro_batch=micro_batch,
                can_checkpoint_activations=self.can_checkpoint_activations,
            )

    def _on_tick(self) -> None:
        """In the pulse's thread."""
        for word, value in self._orders.new():
            if word == "signal":
                self.notices.pass_on(int(value))
            elif word == "stacks":
                self.pulse.dump_stacks()
            elif word == "stop":
                self.notices.end_without_a_step()
        if self.notices.is_listening and not self.pulse.has_left_the_loop:
            self.notices.agreement.negotiate(_ANSWER_SECONDS + 3 * self.pulse.tick_seconds)

    def note_start(self, precision: str) -> None:
        """The framework is set up, in this precision, and holds the checkpoint's state if there is one."""
        if rank_and_world_size()[0] == 0:
            self.emit("ready", precision=precision)

    def note_run(self, run: Any) -> None:
        """Name the run folder as early as it is known. A first launch waits here until it may use that folder."""
        wait_at_gate(self.folder, run)

    def note_own_resume(self, run: Any, checkpoint: Any = None) -> None:
        """On a first launch, the script went on from a checkpoint in `run` by itself. That may be another's run."""
        if run is None or self.resuming:
            return
        run = os.path.realpath(run)
        is_output = self.in_trainer or is_named_as_output(run)
        wait_at_gate(self.folder, run, is_output=is_output)
        if rank_and_world_size()[0] == 0:
            self.emit("own_resume", run=run, is_output=is_output, path=checkpoint and os.path.realpath(checkpoint))

    def wants_save(self, *, saves_itself: bool = False) -> bool:
        """Call on every rank after each step. If true, save now; the process then ends at the next update, if it is to.

        A caller that `saves_itself` at a later point calls `answer_notice` after that.
        """
        if self.is_alone or self._training_pid is None:
            return False
        self.notices.listen()
        is_due = self.notices.agreement.is_due()
        self._owes_answer = self._owes_answer or (is_due and not saves_itself)
        return is_due

    def answer_notice(self) -> None:
        self._owes_answer = False
        self.progress.flush()
        self.notices.after_save()

    def skips_update(self, step: int) -> bool:
        """Whether the update that ends `step`, which is `progress.step + 1` while it is under way, is left out."""
        return step in self.settings.skipped_steps and not self._setting_up

    def phase(self, kind: str) -> ContextManager[None]:
        """A stretch without steps, such as an evaluation, which is held only against others of its kind."""
        return self.pulse.phase(kind)

    def note_settings(self, settings: dict[str, Any]) -> None:
        """What decides the training, by name. The script's parsed arguments are added."""
        self._noted_settings.update(settings)
        if rank_and_world_size()[0] == 0:
            self.emit("settings", settings=as_text({**self.arguments, **settings}))

    def _changed_settings(self) -> list[str]:
        before, now = self.settings.earlier_settings or {}, as_text({**self.arguments, **self._noted_settings})
        return [name for name in sorted(before) if now.get(name, before[name]) != before[name]]

    def _require_same_training_if_idle(self) -> None:
        """With no step trained, the script would pass the old weights off as the result of the new settings."""
        if self.loaded and self._idle_pid == os.getpid() and rank_and_world_size()[0] == 0:
            self._refuse_other_training(f"this command has no step left to train after its step {self.settings.step}")

    def _require_same_training_if_finished(self) -> None:
        """The few steps after a finished training's last save make no new experiment either."""
        if self.settings.had_finished and not any(map(sets_the_length, self._changed_settings())):
            self._refuse_other_training("that training has finished")

    def _refuse_other_training(self, why: str) -> None:
        if changed := self._changed_settings():
            self.refuse(
                "other_training",
                f"{self.settings.run} holds a training with other settings ({', '.join(changed)}), and {why}.",
                "For a new experiment, name a new output folder. "
                "To go on from this one's weights, use `ckpt resume` with a command that has more steps after `--`.",
            )

    def note_end(self, planned_steps: int = 0) -> None:
        """The training ran to its own last step, which an early stop puts before the planned one."""
        if self.is_alone or self.has_finished:
            return
        self._require_same_training_if_idle()
        self.has_finished = True
        self.progress.flush()
        self.claim.finish()
        self.emit("last_step", planned_steps=planned_steps)
        self.stop_watching()
        self.rotation.finish()

    def stop_watching(self) -> None:
        """No more steps are to come, so nothing is a hang and a signal acts as it would alone."""
        if self._training_pid == os.getpid():
            self.pulse.stop()
            self.emit("rank_left")
        self.notices.stop_listening()

    def leave_unwatched(self, reason: str) -> None:
        """As `leave_alone`, but a resume keeps its folder and its changes, which do not need the steps counted."""
        if not self.resuming:
            self.leave_alone(reason)
            return
        self.emit("unwatched", reason=reason)
        self.progress.enabled, self._idle_pid = False, None
        self.stop_watching()

    def drop_remedies(self) -> None:
        """What is set up from here on is not the resumed training."""
        if self.settings.precision:
            os.environ.pop("ACCELERATE_MIXED_PRECISION", None)
            if self._script_precision is not None:
                os.environ["ACCELERATE_MIXED_PRECISION"] = self._script_precision
        self.settings, self.resuming, self.loaded = Settings(self.settings.auto), False, False

    def leave_alone(self, reason: str) -> None:
        """Let the command run as it would alone. `reason` is a sentence."""
        self.progress.flush()
        self.emit("unwatched", reason=reason)
        self.is_alone, self.progress.enabled = True, False
        self.drop_remedies()
        self.rotation.give_up()
        self.stop_watching()

    def redirect(self, path: Any) -> Any:
        """The place in the new run for a path in an earlier one."""
        moved = None if self.settings.in_place else in_new_run(os.fspath(path), self.settings)
        if moved is None:
            return path
        if moved != os.path.realpath(os.path.expanduser(path)):
            self.warn(
                "The script has the old run folder written into it. Checkpoints go to the new folder, "
                "but whatever the script itself writes or deletes still goes to the old one. `--in-place` avoids that."
            )
        return moved

    @contextmanager
    def saving(self, checkpoint: str, run: str, *, on_all_ranks: bool = True) -> Iterator[None]:
        """Trainer and Accelerate save through DeepSpeed, and only the outermost save counts."""
        if self._saving:
            yield
            return
        self.note_run(run)
        checkpoint = os.path.realpath(checkpoint)
        if self.settings.checkpoint is not None and is_within(checkpoint, self.settings.checkpoint):
            self._unlink_staged(self.settings.checkpoint)
        if self.settings.run is not None and not is_within(checkpoint, os.path.realpath(self.settings.run)):
            self.warn(
                f"The script saves into {os.path.realpath(run)}, outside the new run folder. "
                "`--auto` and a later `ckpt resume` will not find those checkpoints."
            )
        self.progress.flush()
        if self.progress.enabled:
            self.emit("saving", path=checkpoint, run=os.path.realpath(run), step=self.progress.step)
        self._saving = True
        self.notices.saves += 1
        try:
            with self.phase("save"):
                yield
        finally:
            self._saving = False
        self.saved_step = self.progress.step
        self.rotation.note_saved(checkpoint, self.saved_step)
        if self.progress.enabled:
            self._fresh_save = (checkpoint, self.saved_step) if self.resuming else None
            self.emit("saved")
        if self.precision_is_over and self.hand_over_from is None:
            self.hand_over_from, self._all_ranks_saved = checkpoint, on_all_ranks or rank_and_world_size()[1] == 1
            # Without a barrier, only a finished step shows that every rank is past its save.
            self._hand_over_step = self.progress.step + (not self._all_ranks_saved)

    def _unlink_staged(self, checkpoint: str) -> None:
        """The first rank to arrive does it and the rest wait. A barrier would hang a save made by one rank alone."""
        claim = os.path.join(self.folder, "unlinking")
        done, failed = os.path.join(claim, "done"), os.path.join(claim, "failed")
        try:
            os.mkdir(claim)
        except FileExistsError:
            while not os.path.exists(done):
                if os.path.exists(failed):
                    raise OSError(f"Another rank could not remove the links in {checkpoint}.") from None
                time.sleep(0.05)
        else:
            try:
                remove_links(checkpoint)
            except BaseException:
                os.mkdir(failed)
                raise
            os.mkdir(done)

    @property
    def precision_is_over(self) -> bool:
        until = self.settings.precision_until_step
        return until is not None and self.progress.step >= until

    def _hand_over(self) -> NoReturn:
        """Wait to be stopped. This is in the step after the save, so the script has written its own files too."""
        if distributed() and self._all_ranks_saved:
            distributed().barrier()
        if self.progress.enabled:
            self.emit("hand_over", path=self.hand_over_from)
        time.sleep(_WAIT_TO_BE_STOPPED_SECONDS)
        os._exit(1)

    def ended(self, error: BaseException | None) -> None:
        trained = self._training_pid == os.getpid()
        if error is None and not self.in_trainer:
            self._require_same_training_if_idle()
            if self.loaded and self.settings.framework == "plain" and self._idle_pid == os.getpid():
                self.note_start("unknown")  # A plain loop says so at its first step, and none was left.
        if trained:
            with suppress(Exception):  # After a device error, reading a tensor fails too.
                self.progress.flush()
            # A script that was told of a notice may have left its loop early.
            is_whole = error is None and not self.notices.script_was_told and not self.notices.is_ending
            if is_whole and self.pulse.script_ran_to_its_end:
                self.note_end()
            self.pulse.stop()
            self.emit("rank_left")
        if isinstance(error, Exception) and "the end" not in self._said:
            self._said.add("the end")
            text = f"{type(error).__name__}: {error}".strip()
            out_of_memory = bool(_OUT_OF_MEMORY.search(text))
            if trained or self._is_a_rank or out_of_memory:
                self.emit("crashed", error=text.splitlines()[0][:300], out_of_memory=out_of_memory, trained=trained)


def _installed_version(package: str) -> str:
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(of unknown version)"
