"""What one training process knows about the resume, and what it tells the supervisor."""

from __future__ import annotations

import json
import os
import re
import sys
import time
from contextlib import contextmanager, suppress
from typing import Any, Iterator, NoReturn

from .paths import in_new_run, is_within, remove_links
from .progress import Progress
from .settings import EVENTS_FOLDER, RANKS_FOLDER, Settings

_OUT_OF_MEMORY = re.compile(
    r"out of memory|OutOfMemory|\bMemoryError|(can't|cannot) allocate memory|ALLOC_FAILED|bad_alloc", re.IGNORECASE
)
_WAIT_TO_BE_STOPPED_SECONDS = 300


class Session:
    def __init__(self, folder: str, settings: Settings) -> None:
        self.folder = folder
        self.settings = settings
        self.resuming = settings.checkpoint is not None
        self.progress = Progress(self.emit, settings.step)
        self.loaded = False
        self.in_trainer = False
        self.can_checkpoint_activations = False
        self.other_load: str | None = None
        self._training_pid: int | None = None
        self._setting_up = 0
        self._is_a_rank = False
        self._saving = False
        self.hand_over_from: str | None = None
        self._hand_over_step = 0
        self._all_ranks_saved = True
        self._said: set[str] = set()

    def emit(self, event: str, **fields: Any) -> None:
        """A file per process, since appends from several nodes to one file can interleave."""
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
        if self.resuming or self.settings.auto:
            self.refuse("framework_version", message, "Use a version listed in docs/resume.md, or upgrade ckpttools.")
        self.warn(f"{message} The training runs unwatched.")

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
            self.refuse(
                "not_resumed",
                f"The script began to train without loading the state of step {self.settings.step}.{instead}",
                "Add the script's own flag for resuming to the command after `--`; "
                "it may name any checkpoint of the run.",
            )

    def before_update(self, micro_batch: int | None) -> None:
        if self._training_pid is None:
            self._begin(micro_batch)
        elif self.hand_over_from is not None and self.progress.step >= self._hand_over_step:
            self._hand_over()

    def _begin(self, micro_batch: int | None) -> None:
        self.require_loaded()
        if self.settings.gradient_checkpointing and not self.can_checkpoint_activations:
            message = "The model has no gradient checkpointing to turn on."
            self.refuse("no_gradient_checkpointing", message, "Leave out `--gradient-checkpointing`.")
        self._training_pid = os.getpid()
        rank, world_size = rank_and_world_size()
        with suppress(OSError), open(os.path.join(self.folder, RANKS_FOLDER, str(rank)), "w") as file:
            file.write(f"{os.uname().nodename} {os.getpid()}")
        if rank == 0:
            self.progress.enabled = True
            self.emit(
                "training",
                world_size=world_size,
                micro_batch=micro_batch,
                can_checkpoint_activations=self.can_checkpoint_activations,
            )

    def note_start(self, precision: str) -> None:
        """The framework is set up, in this precision, and holds the checkpoint's state if there is one."""
        if rank_and_world_size()[0] == 0:
            self.emit("ready", precision=precision)

    def note_own_resume(self, run: Any) -> None:
        """On a first launch, the script went on from a checkpoint in `run` by itself."""
        if not self.resuming and rank_and_world_size()[0] == 0:
            self.emit("own_resume", run=os.path.realpath(run))

    def wants_save(self) -> bool:
        """Call on every rank after `progress.end_step`. If true, save now, within `saving`; the rest is seen to."""
        return False

    def skips_update(self, step: int) -> bool:
        """Whether the update that ends `step`, which is `progress.step + 1` while it is under way, is left out."""
        return step in self.settings.skipped_steps

    @contextmanager
    def phase(self, kind: str) -> Iterator[None]:
        """A stretch without steps, such as an evaluation, which is held only against others of its kind."""
        yield

    def note_settings(self, settings: dict[str, Any]) -> None:
        """What decides the training, by name."""
        if rank_and_world_size()[0] == 0:
            self.emit("settings", settings={name: str(value) for name, value in settings.items()})

    def note_end(self) -> None:
        """The training ran to its own last step."""
        if rank_and_world_size()[0] == 0:
            self.emit("last_step")

    def leave_alone(self, reason: str) -> None:
        """Let the command run as it would alone. `reason` is a sentence."""
        self.emit("unwatched", reason=reason)

    def redirect(self, path: Any) -> Any:
        """The place in the new run for a path in an earlier one."""
        moved = in_new_run(os.fspath(path), self.settings)
        if moved is None:
            return path
        if moved != os.path.realpath(os.path.expanduser(path)):
            self.warn(
                "The script has the old run folder written into it. Checkpoints go to the new folder, "
                "but whatever the script itself writes or deletes still goes to the old one."
            )
        return moved

    @contextmanager
    def saving(self, checkpoint: str, run: str, *, on_all_ranks: bool = True) -> Iterator[None]:
        """Trainer and Accelerate save through DeepSpeed, and only the outermost save counts."""
        if self._saving:
            yield
            return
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
        try:
            yield
        finally:
            self._saving = False
        if self.precision_is_over and self.hand_over_from is None:
            self.hand_over_from, self._all_ranks_saved = checkpoint, on_all_ranks or rank_and_world_size()[1] == 1
            # Without a barrier, only a finished step shows that every rank is past its save.
            self._hand_over_step = self.progress.step + (not self._all_ranks_saved)

    def _unlink_staged(self, checkpoint: str) -> None:
        """The first rank to arrive does it and the rest wait. A barrier would hang a save made by one rank alone."""
        claim = os.path.join(self.folder, "unlinking")
        done = os.path.join(claim, "done")
        try:
            os.mkdir(claim)
        except FileExistsError:
            while not os.path.exists(done):
                time.sleep(0.05)
        else:
            remove_links(checkpoint)
            os.mkdir(done)

    @property
    def precision_is_over(self) -> bool:
        until = self.settings.precision_until_step
        return until is not None and self.progress.step >= until

    @property
    def holds_rotation(self) -> bool:
        """While the run may be dying, a save must not push the last good checkpoint out."""
        self.progress.flush()
        return self.settings.auto and self.progress.unsettled

    def _hand_over(self) -> NoReturn:
        """Wait to be stopped. This is in the step after the save, so the script has written its own files too."""
        if _distributed() and self._all_ranks_saved:
            _distributed().barrier()
        if self.progress.enabled:
            self.emit("hand_over", path=self.hand_over_from)
        time.sleep(_WAIT_TO_BE_STOPPED_SECONDS)
        os._exit(1)

    def ended(self, error: BaseException | None) -> None:
        trained = self._training_pid == os.getpid()
        if trained:
            with suppress(Exception):  # After a device error, reading a tensor fails too.
                self.progress.flush()
        if isinstance(error, Exception) and "the end" not in self._said:
            self._said.add("the end")
            text = f"{type(error).__name__}: {error}".strip()
            out_of_memory = bool(_OUT_OF_MEMORY.search(text))
            if trained or self._is_a_rank or out_of_memory:
                self.emit("crashed", error=text.splitlines()[0][:300], out_of_memory=out_of_memory, trained=trained)


def _distributed() -> Any:
    module: Any = sys.modules.get("torch.distributed")
    return module if hasattr(module, "is_initialized") and module.is_initialized() else None


def rank_and_world_size() -> tuple[int, int]:
    distributed = _distributed()
    return (distributed.get_rank(), distributed.get_world_size()) if distributed else (0, 1)


def _installed_version(package: str) -> str:
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(of unknown version)"
