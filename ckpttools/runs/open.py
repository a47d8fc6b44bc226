"""From a file, a checkpoint or a run to one model. Every command chooses its weights here."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ckpttools.errors import CkptError, NotFoundError, UsageError, extend_fix
from ckpttools.fixes import Fix, RunCommand, UseOption
from ckpttools.layouts import MEGATRON_LAYOUTS, Layout, ReadOptions, Weights, find_weights, weights_in_file
from ckpttools.log import Log
from ckpttools.models.file_roles import LOSS_RECORD, TENSOR_SUFFIXES, FileRole, file_role
from ckpttools.models.loss_record import is_training_state, read_losses
from ckpttools.models.model import Model
from ckpttools.models.side_files import CONFIG
from ckpttools.runs.find import Save, as_save, find_saves, numbered_folders
from ckpttools.runs.framework import model_subfolders, step_in, tags_among
from ckpttools.runs.frameworks import FRAMEWORKS
from ckpttools.runs.latest import LATEST, TRACKER, choose_tag, tracked_step
from ckpttools.storage.catalog import Folder, Place, folder_of
from ckpttools.wording import listed

_LOSSES_OF_ONE_FILE = ("corrupt", "crc_mismatch", "empty", "missing_rank", "stale_shard", "truncated")


def open_model(place: Place, options: ReadOptions, log: Log, tag: str | None = None) -> Model:
    """Choose the weights that `place` stands for, and read them."""
    return read_model(choose_weights(place, log, tag), options, log)


def choose_weights(place: Place, log: Log, tag: str | None = None, layout: Layout | None = None) -> Weights:
    """Return a file's weights, a folder's best, or those of a run's newest save. `layout` admits no other.

    Master weights win over a rounded copy beside them; naming that copy's file reads it instead.
    """
    if not isinstance(place, Folder):
        if layout is None:
            _refuse_option("tag", tag, place)
            return weights_in_file(place)
        if not (layout.owns(place.path.name) or place.path.name == LATEST):
            raise _no_weights(place, layout)
    folder, found = locate(folder_of(place), log, tag, layout)
    rivals = [weights for weights in found if weights.layout is found[0].layout]
    if not found or rivals[0].layout.has_tags:
        chosen = choose_tag(folder, rivals, tag, log)
    elif rivals[1:]:
        fix = f"Name one: {listed(weights.path for weights in rivals)}."
        raise NotFoundError("ambiguous", f"{folder.path} holds {len(rivals)} models.", fix, folder.path)
    else:
        _refuse_option("tag", tag, folder)
        chosen = rivals[0]
    for other in (weights for weights in found if weights.layout is not chosen.layout):
        if chosen.layout.is_training_state:
            shown = other.files[0].name if other.path == folder.path else other.path.name
            log.note(f"Reading the {chosen.layout.title} shards in {chosen.path}, and not {shown} beside them.")
        elif not other.layout.is_adapter:
            log.note(f"Reading {chosen.files[0].name}, and not {other.files[0].name} beside it.")
        else:
            message = f"{folder.path} also holds an adapter, which transformers would apply and which is not read."
            log.warn(message, "`ckpt merge-lora` merges it.", code="adapter_beside")
    return chosen


def choose_shards(place: Place, log: Log, tag: str | None, layout: Layout) -> Weights:
    """Return weights that a training can resume from, which a run's final model is not."""
    if isinstance(place, Folder) and tag is None and numbered_folders(place):
        exported = {path for save in find_saves(place) for path in save.framework.final_model(place)}
        place = place.catalog.folder(_newest_save(place, tag, layout, log).path) if exported else place
    return choose_weights(place, log, tag, layout)


def locate(folder: Folder, log: Log, tag: str | None, layout: Layout | None) -> tuple[Folder, list[Weights]]:
    """Return the folder itself or the newest save of the run that it is, with the models in it, the best first.

    The list is empty only where a `latest` file has lost its tags.
    """
    found = [weights for weights in find_weights(folder) if weights.is_model]
    save = as_save(folder) if tags_among(found) and len(tags_among(found)) < len(found) else None
    if save and (stale := [weights.path for weights in found if weights.path in save.leftovers]):
        log.warn(f"{listed(stale)} is left from an earlier training in the same folder, and is not read.")
        found = [weights for weights in found if weights.path not in stale]
    if (admitted := [weights for weights in found if layout in (None, weights.layout)]) or LATEST in folder.file_names:
        if admitted and tag is None:
            _name_newest_save(folder, admitted[0], log)
        return folder, admitted
    if layout is None and (around := _save_around(folder)):
        log.note(f"{folder.path} holds one rank's part, so all of {around.path} is read.")
        return around.folder, [around]
    newest = _newest_save(folder, tag, layout, log)
    return locate(folder.catalog.folder(newest.path), log, tag, layout)


def read_model(weights: Weights, options: ReadOptions, log: Log) -> Model:
    """Read the weights, and take note of what their folder records as lost."""
    if not weights.layout.takes_key:
        _refuse_option("key", options.key, weights.folder)
    model, home = weights.read(options, log), weights.home or weights.folder
    if model.native is None:
        _refuse_option("qkv_order", options.qkv_order, weights.folder)
        _refuse_option("rotary_order", options.rotary_order, weights.folder)
    elif options.rotary_order:
        model = replace(model, native=replace(model.native, rotary=options.rotary_order))
    # Where the home lies within the shards' folder, a repair was of that folder or of the save around it.
    folders = [weights.folder, weights.folder.parent] if home.path.parent == weights.path else [home]
    if (folder := next((f for f in folders if f.catalog.exists(f.path / LOSS_RECORD)), None)) is None:
        return model
    losses = read_losses(folder)
    lost = [name for name in losses.lost if name not in model.tensors and not is_training_state(name)]
    if lost and not (options.adapter_only and not model.is_adapter):
        message = f"{folder.path} lacks {listed(lost)}, as its {LOSS_RECORD} records."
        log.warn(message, "A loader will fill in random values for those.", code="missing")
    if rounded := [name for name in losses.reduced_precision if name in model.tensors]:
        log.warn(f"In {folder.path}, a repair took part of {listed(rounded, 3)} from a half-precision copy.")
    return replace(model, missing=(*model.missing, *lost))


def has_other_tags(weights: Weights) -> bool:
    home = weights.home
    return home is not None and home.path != weights.path and len(tags_among(find_weights(home))) > 1


@contextmanager
def offering_rescue(weights: Weights) -> Iterator[None]:
    """Add to an error about one of the files the layout's advice on doing without it."""
    try:
        yield
    except CkptError as error:
        if error.code in _LOSSES_OF_ONE_FILE and error.path and error.path.parent == weights.path:
            # With other tags beside it, repair would choose the last good one.
            target = weights.folder if has_other_tags(weights) else weights.home or weights.folder
            extend_fix(error, weights.layout.rescue(weights, error.path, target))
        raise


def _save_around(folder: Folder) -> Weights | None:
    """Return the weights of which the folder holds one rank's file."""
    owned = (name for name in folder.file_names if any(layout.owns(name) for layout in MEGATRON_LAYOUTS))
    found = (weights_in_file(folder.file(name)) for name in owned)
    return next((replace(w, path=w.folder.path) for w in found if w.layout in MEGATRON_LAYOUTS), None)


def _name_newest_save(run: Folder, final: Weights, log: Log) -> None:
    """Say that a run's own model is read. If the training was continued and then died, that is not its newest."""
    if not (saves := numbered_folders(run)):
        return
    newest = saves[max(saves)]
    recorded = (framework.recorded_step(run) for framework in FRAMEWORKS)
    step = step_in(final.path.name) if final.path != run.path else next(filter(None, recorded), None)
    if step is not None and step < (step_in(newest.name) or 0):
        message = f"The model in {run.path} is read, and is of step {step:,}, but the training went on to {newest}."
        log.warn(message, "Pass that folder for the newer weights.", code="older_model")
    elif final.path not in saves.values():
        log.note(f"Using the model in {run.path} itself, and not its newest checkpoint, {newest.name}.")


def _newest_save(run: Folder, tag: str | None, layout: Layout | None, log: Log) -> Save:
    def has_model(save: Save) -> bool:
        models = (w for w in save.weights if w.is_model and layout in (None, w.layout))
        return any(tag is None or weights.path.name == tag.strip().rstrip("/") for weights in models)

    saves = [save for save in find_saves(run) if save.path != run.path and (save.folder or save.failure)]
    holders, numbered = list(filter(has_model, saves)), [save for save in saves if save.series]
    step = tracked_step(run) if tag is None else None
    if tracked := next((save for save in numbered if save.step == step and save in holders), None):
        log.note(f"Using {tracked.path}, which {TRACKER} names.")
        if numbered[-1].step > tracked.step:
            message = f"{numbered[-1].path} is newer, but its save may not have finished."
            log.warn(message, "Pass that folder to read it.", code="older_model")
        return tracked
    if tag is None and len({save.series for save in numbered}) == 1 and (holders or numbered[-1].failure):
        chosen, why = numbered[-1], "the newest checkpoint"
        if chosen.failure is not None:
            raise chosen.failure
        if earlier := [save for save in numbered if save in holders]:
            if chosen not in holders:
                what = f"{layout.title} shards" if layout else "weights"
                message = f"{chosen.path}, the newest checkpoint, has no {what}: its save did not finish."
                raise NotFoundError("not_found", message, f"Pass an earlier one: {earlier[-1].path}.", chosen.path)
            log.note(f"Using {chosen.path}, {why} in {run.path}.")
            return chosen
    if failure := next((save.failure for save in saves if save.failure), None):
        raise failure
    if len(holders) == 1:
        log.note(f"Using {holders[0].path}, the only checkpoint{' with that tag' if tag else ''} in {run.path}.")
        return holders[0]
    if not (choices := holders or [save for save in saves if tag and tags_among(save.weights)]):
        raise _no_weights(run, layout)
    message = f"{run.path} holds {len(holders)} checkpoints{f' with the tag {tag!r}' if tag else ''}."
    fix = f"Pass one of: {listed((save.path for save in reversed(choices)), 20)}."
    raise NotFoundError("ambiguous_tag", message, fix, run.path)


def _no_weights(place: Place, layout: Layout | None) -> NotFoundError:
    path = place.path
    if layout is not None:
        message = f"{path} is not a DeepSpeed checkpoint: no *_model_states.pt or *_optim_states.pt files were found."
        fix = RunCommand("Pass the folder that holds `latest`. For other kinds, use {}.", "convert", (path, "out"))
        return NotFoundError("not_zero", message, fix, path)
    names = folder_of(place).names
    files = [name for name in names if name.endswith(TENSOR_SUFFIXES) and file_role(name) is FileRole.WEIGHTS]
    models = {*files, *model_subfolders(folder_of(place))}
    inside = [name for name in names if name in models or name.startswith("checkpoint")]
    message = f"{path} is not a model folder, a DeepSpeed checkpoint or an FSDP checkpoint."
    advice: Fix = f"Name one of its entries: {listed(inside, 10)}." if inside else "Check the path."
    if len(files) == 1 and CONFIG in names:
        advice = RunCommand("{} makes a model folder.", "convert", (path / files[0], "out", "--config-from", path))
    return NotFoundError("no_weights", message, advice, path)


def _refuse_option(option: str, value: str | None, place: Place) -> None:
    if value is not None:
        raise UsageError(
            f"A {option.replace('_', ' ')} does not apply to {place.path}.", UseOption("Leave out {}.", option)
        )
