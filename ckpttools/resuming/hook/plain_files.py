"""A loop in plain torch: what it saves with `torch.save` and loads with `torch.load`."""

from __future__ import annotations

import os
import re
import shutil
import sys
from contextlib import suppress
from typing import Any

from .counted_steps import counted_step, note_step, updates_made
from .for_plain import PlainLoop
from .kept import KeptSaves, series_of
from .patching import Call, Function, Patches
from .paths import in_new_run, is_one_save, is_within, rank_in, run_around
from .session import Session, rank_and_world_size

STEP_KEYS = ("global_step", "global_steps", "step", "steps", "iter_num", "iteration", "iter")
"""Doctor's, so that both count the same steps."""
_SAVES_LINK = "saves"


def patch_plain(torch: Any, patches: Patches, session: Session) -> None:
    is_resumed = session.settings.framework == "plain"
    if session.resuming and not is_resumed:
        return
    loop = PlainLoop(torch, patches, session)
    patches.around(torch, "save", "obj", "f")(_Saves(loop, session).save)
    if is_resumed:
        _hand_back_the_checkpoint(torch, patches, session)
        return

    @patches.around(torch, "load", "f")
    def load(original: Function, f: Any, *args: Any, **kwargs: Any) -> Any:
        state = original(f, *args, **kwargs)
        path = None if loop.is_off else _path_of(f)
        if path is not None and _optimizer_in(state) is not None:
            epoch = state.get("epoch") if type(state.get("epoch")) is int else 0
            loop.note_own_resume(*_save_and_run(path), _step_in(state) or counted_step(path) or epoch)
        return state


class _Saves:
    def __init__(self, loop: PlainLoop, session: Session) -> None:
        self._loop = loop
        self._session = session
        self._kept = KeptSaves(session)
        self._newest: tuple[str, str] | None = None
        """The last save's path as the script named it, and as it was written."""
        self._follows_renames = False
        self._redirected: dict[str, str] = {}
        self._folder: str | None = None
        """Where the saves are, if they are one file each."""
        if session.settings.checkpoint:
            self._note_folder_of(session.settings.checkpoint)

    def save(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        session = self._session
        if self._loop.is_off and not session.resuming:
            return original(*args, **kwargs)
        call = Call(original, *args, **kwargs)
        asked, is_by_name = _path_of(call.arguments["f"]), isinstance(call.arguments["f"], (str, os.PathLike))
        if asked is None:
            return call()
        path, has_optimizer = asked, _optimizer_in(call.arguments["obj"]) is not None
        if session.resuming and is_by_name and in_new_run(asked, session.settings) is not None:
            if has_optimizer or os.path.exists(asked):
                session.require_loaded()
            path = call.arguments["f"] = os.path.abspath(session.redirect(asked))
            if os.path.realpath(path) != os.path.realpath(asked):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                self._follow_copies(asked, path)
        is_watched = has_optimizer and self._loop.confirm()
        if has_optimizer and (is_watched or session.resuming):
            self._newest = (asked, path)
            self._note_folder_of(path)
            self._follow_renames()
        if not is_watched:
            is_kept = is_by_name and self._is_beside_the_saves(path)
            return self._keep_and_save(path, call, by_name=True) if is_kept else call()
        checkpoint, run = _save_and_run(path)
        with session.saving(checkpoint, run, on_all_ranks=False):
            if checkpoint != path:
                return call()
            if not is_by_name:
                session.warn(f"The script opens {path} itself, so ckpt cannot keep a save that this overwrites.")
            result = self._keep_and_save(path, call, by_name=_has_other_ranks()) if is_by_name else call()
            if not _step_in(call.arguments["obj"]):
                note_step(path, session.progress.step)
            return result

    def _note_folder_of(self, save: str) -> None:
        """Also for the other ranks, since most loops save on rank 0 alone."""
        folder = os.path.dirname(save) if _save_and_run(save)[0] == save else None
        if folder and folder != self._folder and not self._session.resuming:
            with suppress(OSError):
                os.symlink(folder, os.path.join(self._session.folder, _SAVES_LINK))
        self._folder = folder

    def _is_beside_the_saves(self, path: str) -> bool:
        """Such a file, like averaged weights or a rank's random state, may have to go back with its save."""
        folder, name = os.path.split(path)
        rank = rank_and_world_size()[0]
        # A file that all ranks write is rank 0's to keep.
        if not self._loop.is_watched or self._loop.is_off or (rank and rank not in map(int, re.findall(r"\d+", name))):
            return False
        with suppress(OSError):
            return folder == (self._folder or os.readlink(os.path.join(self._session.folder, _SAVES_LINK)))
        return False

    def _keep_and_save(self, path: str, save: Call, *, by_name: bool = False) -> Any:
        place = self._kept.keep(path, by_name=by_name)
        try:
            result = save()
        except BaseException as error:
            if place is None:
                raise
            self._kept.put_back(place, path)
            if not isinstance(error, (OSError, RuntimeError)):
                raise
            result = save()  # Over the old file, as the script would alone: a quota may leave no room for both.
        else:
            if place is not None:
                with suppress(OSError):
                    shutil.copymode(place, path)
        self._kept.note_written(path)
        return result

    def _follow_copies(self, asked: str, written: str) -> None:
        """A script makes `model_best.pt` by copying its save, which is not where it believes."""

        def copy(original: Function, src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
            source, target = _path_of(src) or "", _path_of(dst) or ""
            if source in self._redirected:
                # Any other copy may be renamed next, or lie in a folder that the script made itself.
                is_alike = all(part(source) == part(target) for part in (os.path.dirname, _suffix_of))
                src, dst = self._redirected[source], self._session.redirect(dst) if is_alike else dst
            return original(src, dst, *args, **kwargs)

        if not self._redirected:
            patches = Patches()
            for name in ("copyfile", "copy", "copy2"):
                patches.around(shutil, name)(copy)
            patches.apply()
        self._redirected[asked] = written

    def _follow_renames(self) -> None:
        """A careful script saves under a temporary name, and renames that over the last save."""

        def rename(original: Function, src: Any, dst: Any, **kwargs: Any) -> Any:
            if kwargs or self._newest is None or _path_of(src) != self._newest[0] or _path_of(dst) is None:
                return original(src, dst, **kwargs)
            written, target = self._newest[1], os.path.abspath(self._session.redirect(dst))
            self._newest = None
            if os.path.realpath(target) != os.path.realpath(dst):
                self._follow_copies(os.path.abspath(dst), target)
            if self._loop.is_off or _save_and_run(target)[0] != target:
                return original(written, target)
            with self._session.saving(*_save_and_run(target), on_all_ranks=False):
                self._kept.keep(target, by_link=True, by_name=_has_other_ranks())
                original(written, target)
            return self._kept.note_written(target)

        if not self._follows_renames:
            self._follows_renames, patches = True, Patches()
            patches.around(os, "rename")(rename)
            patches.around(os, "replace")(rename)
            patches.apply()


def _hand_back_the_checkpoint(torch: Any, patches: Patches, session: Session) -> None:
    checkpoint = str(session.settings.checkpoint)
    was_read = has_optimizer = has_weights = False

    def conclude() -> None:
        if not has_optimizer or session.loaded:
            return
        session.other_load = "the optimizer's state without any weights"
        if has_weights or "safetensors" in sys.modules:  # What that library loads is not seen here.
            session.require_rank_count()
            session.loaded = True

    @patches.around(torch, "load", "f")
    def load(original: Function, f: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal was_read
        asked = _path_of(f)
        moved = asked and _place_now(asked, session)
        if not asked or not moved:
            return original(f, *args, **kwargs)
        chosen = None if session.loaded else _in_checkpoint(moved, session)
        if chosen is None:
            return original(moved if moved != asked and os.path.exists(moved) else f, *args, **kwargs)
        state = original(chosen, *args, **kwargs)
        if chosen != moved:
            tells_step = isinstance(state, dict) and any(key in state for key in STEP_KEYS)
            if not tells_step and re.findall(r"\d+", chosen) != re.findall(r"\d+", moved):
                # The script can have its step only from the name that it asked for.
                session.refuse(
                    "other_checkpoint",
                    f"The script asked for {asked}, not for {os.path.basename(checkpoint)}.",
                    "Name a checkpoint of the run in the script's own flag for resuming, in the command after `--`.",
                )
            session.warn(f"The script asked for {asked} and was given {chosen}.", every_rank=True)
        was_read, session.other_load = True, "the checkpoint without its optimizer's state"
        return state

    @patches.around(torch, "load")
    def load_anything(original: Function, *args: Any, **kwargs: Any) -> Any:
        nonlocal has_weights
        state = original(*args, **kwargs)
        has_weights = has_weights or _has_weights(state, torch)
        conclude()
        return state

    @patches.around(torch.nn.Module, "load_state_dict")
    def load_weights(original: Function, *args: Any, **kwargs: Any) -> Any:
        nonlocal has_weights
        result, has_weights = original(*args, **kwargs), True
        conclude()
        return result

    @patches.around(torch.optim.Optimizer, "load_state_dict")
    def load_state_dict(original: Function, *args: Any, **kwargs: Any) -> Any:
        nonlocal has_optimizer
        result, has_optimizer = original(*args, **kwargs), was_read
        conclude()
        return result


def _has_weights(state: Any, torch: Any, depth: int = 6) -> bool:
    if isinstance(state, torch.Tensor):
        return bool(state.is_floating_point() and state.dim())
    if isinstance(state, dict):
        state = [] if "param_groups" in state else list(state.values())
    if isinstance(state, (list, tuple)):
        return depth > 0 and any(_has_weights(item, torch, depth - 1) for item in state)
    return isinstance(state, torch.nn.Module)


def _place_now(path: str, session: Session) -> str | None:
    """Where a file belongs in the new run. Only its folder is resolved, as the file may be a link to the old run."""
    folder = in_new_run(os.path.dirname(path), session.settings)
    return folder and os.path.join(folder, os.path.basename(path))


def _in_checkpoint(path: str, session: Session) -> str | None:
    """The file of the chosen checkpoint that stands for `path`, if that is any checkpoint's."""
    checkpoint = str(session.settings.checkpoint)
    if is_within(path, checkpoint) or os.path.realpath(path) == checkpoint:
        return path
    save, inside = os.path.split(path) if os.path.isdir(checkpoint) else (path, "")
    name, chosen = os.path.basename(save), os.path.basename(checkpoint)
    is_alike = name in session.settings.checkpoint_names or series_of(name) == series_of(chosen)
    if not is_alike or os.path.dirname(save) != os.path.dirname(checkpoint):
        return None
    twins = session.settings.twins
    if name in twins and os.path.exists(path) and series_of(name) == series_of(chosen):
        return path
    if _has_other_ranks() and rank_in(name) == rank_and_world_size()[0] and rank_in(chosen) is not None:
        own = next((twin for twin in twins if rank_in(twin) == rank_in(name)), None)
        if own is None:  # Another rank's state will not do.
            return None
        checkpoint = os.path.join(os.path.dirname(checkpoint), own)
    return os.path.join(checkpoint, inside) if inside else checkpoint


def _has_other_ranks() -> bool:
    """Then names that differ in their digits may be those of different ranks."""
    return rank_and_world_size()[1] > 1


def _suffix_of(path: str) -> str:
    return os.path.splitext(path)[1]


def _path_of(file: Any) -> str | None:
    name = file if isinstance(file, (str, os.PathLike)) else getattr(file, "name", None)
    return os.path.abspath(os.fsdecode(name)) if isinstance(name, (str, os.PathLike)) else None


def _save_and_run(path: str) -> tuple[str, str]:
    """The save that a file is or belongs to, and the run that holds that."""
    folder = os.path.dirname(path)
    save = folder if is_one_save(os.path.realpath(folder)) else path
    return save, run_around(save)


def _optimizer_in(state: Any) -> Any:
    values = [state, *state.values()] if isinstance(state, dict) else []
    items = (item for value in values for item in (value[:8] if isinstance(value, list) else [value]))
    return next((item for item in items if isinstance(item, dict) and "state" in item and "param_groups" in item), None)


def _step_in(state: Any) -> int:
    recorded = [state[key] for key in STEP_KEYS if type(state.get(key)) is int]
    return int(recorded[0]) if recorded else updates_made(_optimizer_in(state)["state"])
