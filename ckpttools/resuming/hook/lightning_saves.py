"""Lightning's checkpoints: where they go, what their callback remembers, and their rotation."""

from __future__ import annotations

import os
import re
from typing import Any

from .kept import KeptSaves
from .patching import Function, Patches, need
from .paths import in_new_run, is_within, run_around
from .session import Session


def patch_saves(module: Any, saver_class: Any, patches: Patches, session: Session) -> None:
    kept = KeptSaves(session)

    @patches.around(module.Trainer, "save_checkpoint", "filepath")
    def save_checkpoint(original: Function, trainer: Any, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        if "://" in str(filepath):
            session.warn(f"Lightning saves into {os.path.dirname(filepath)}, where `--auto` cannot go back to it.")
            return original(trainer, filepath, *args, **kwargs)
        path = os.path.abspath(session.redirect(filepath))
        folders = folders_of(trainer)
        # The script's own export, or the Tuner's scratch file, does not tell where the run is.
        if not session.in_trainer or (folders and not any(is_within(path, folder) for folder in folders)):
            return original(trainer, session.redirect(filepath), *args, **kwargs)
        with session.saving(path, _run_of(path)):
            # Other ranks may already be writing into a folder.
            is_kept = session.settings.auto and trainer.is_global_zero and os.path.isfile(path)
            place = kept.keep(path) if is_kept and not _is_a_copy(path, trainer) else None
            try:
                result = original(trainer, session.redirect(filepath), *args, **kwargs)
            except BaseException:
                if place is not None:
                    kept.put_back(place, path)
                raise
        kept.note_written(path)
        return result

    if not session.resuming:
        connector = need(module, "_CheckpointConnector")

        @patches.around(connector, "resume_start")
        def resume_start(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
            folders = folders_of(self.trainer) if session.in_trainer else []
            # The run is where it will save, not what it loads: that may be Slurm's hpc_ckpt, or an earlier version_N.
            run = _run_of(os.path.join(folders[0], "last.ckpt")) if folders else None
            session.note_run(run)
            original(self, *args, **kwargs)
            if run and self.trainer.ckpt_path and is_within(os.path.realpath(self.trainer.ckpt_path), run):
                session.note_own_resume(run, self.trainer.ckpt_path)

    @patches.around(saver_class, "_remove_checkpoint", "filepath")
    def remove_checkpoint(original: Function, saver: Any, trainer: Any, filepath: str) -> None:
        if session.settings.auto and trainer.is_global_zero:
            kept.keep(os.path.abspath(filepath))
        original(saver, trainer, filepath)

    if session.settings.framework == "lightning":
        _save_into_the_new_run(saver_class, patches, session)


def _save_into_the_new_run(saver_class: Any, patches: Patches, session: Session) -> None:
    checkpoint = str(session.settings.checkpoint)

    @patches.around(saver_class, "setup", "stage")
    def setup(original: Function, saver: Any, *args: Any, **kwargs: Any) -> None:
        # Left alone, Lightning would take the logger's next version_N, or a folder that Hydra has just made.
        if session.in_trainer and not session.loaded:
            moved = saver.dirpath and "://" not in str(saver.dirpath) and in_new_run(saver.dirpath, session.settings)
            saver.dirpath = moved or os.path.dirname(checkpoint)
        original(saver, *args, **kwargs)

    @patches.around(saver_class, "load_state_dict", "state_dict")
    def load_state_dict(original: Function, saver: Any, state_dict: dict[str, Any]) -> None:
        """In another folder Lightning would forget its best scores, and write last-v1.ckpt beside a stale last.ckpt."""
        if session.loaded or not session.in_trainer:
            original(saver, state_dict)
            return
        last = os.path.basename(state_dict.get("last_model_path") or saver.CHECKPOINT_NAME_LAST + saver.FILE_EXTENSION)
        best = {_found(path, saver): score for path, score in state_dict.get("best_k_models", {}).items()}
        best.pop("", None)
        moved = {name: _found(state_dict.get(name), saver) for name in ("best_model_path", "kth_best_model_path")}
        last_path = os.path.join(saver.dirpath, last) if saver.save_last else ""
        own = {"dirpath": saver.dirpath, "best_k_models": best, "last_model_path": last_path}
        original(saver, {**state_dict, **moved, **own})

    @patches.around(saver_class, "_should_remove_checkpoint", "previous")
    def should_remove(original: Function, saver: Any, trainer: Any, previous: str, current: str) -> bool:
        is_in_old_run = not is_within(os.path.abspath(previous), os.path.abspath(saver.dirpath))
        return not is_in_old_run and bool(original(saver, trainer, previous, current))


def save_now(trainer: Any) -> None:
    """One name for all such saves, since no rotation knows of them."""
    trainer.save_checkpoint(os.path.join(folders_of(trainer)[0], "on-request.ckpt"))


def name_the_run(trainer: Any, session: Session) -> None:
    for folder in folders_of(trainer)[:1]:
        session.note_run(_run_of(os.path.join(folder, "last.ckpt")))


def folders_of(trainer: Any) -> list[str]:
    named = (getattr(saver, "dirpath", None) for saver in trainer.checkpoint_callbacks)
    return [os.path.abspath(folder) for folder in named if folder and "://" not in str(folder)]


def _found(path: str | None, saver: Any) -> str:
    """Where a remembered checkpoint is now: in the new run, still in the old one, or nowhere."""
    places = (os.path.join(saver.dirpath, os.path.basename(path)), path) if path else ()
    return next((place for place in places if os.path.exists(place)), "")


def _is_a_copy(path: str, trainer: Any) -> bool:
    """Whether this is a last.ckpt beside numbered saves of the same steps."""
    savers = (
        one for one in trainer.checkpoint_callbacks if os.path.abspath(getattr(one, "last_model_path", "")) == path
    )
    return any(saver.monitor is None and saver.save_top_k != 0 for saver in savers)


def _run_of(checkpoint: str) -> str:
    outer, name = os.path.split(os.path.realpath(os.path.dirname(checkpoint)))
    is_logged = name == "checkpoints" and re.match(r"version_\d", os.path.basename(outer))
    return outer if is_logged else run_around(checkpoint)
