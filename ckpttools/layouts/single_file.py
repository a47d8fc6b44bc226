"""One torch or safetensors file as a model."""

from __future__ import annotations

import re

from ckpttools.errors import NotFoundError, UsageError
from ckpttools.fixes import UseOption
from ckpttools.formats.detect import detect_format, read_torch_file
from ckpttools.formats.flatten import flatten
from ckpttools.formats.safetensors import read_safetensors
from ckpttools.formats.survey import survey_file
from ckpttools.formats.tree import listed_buffers, mapping_of
from ckpttools.layouts.layout import Layout, Mending, ReadOptions, Spare, Weights
from ckpttools.layouts.mending import add_mended, add_refilled
from ckpttools.log import Log
from ckpttools.models.model import Model, Origin, Role
from ckpttools.storage.catalog import Folder, folder_of
from ckpttools.storage.source import SourceFile
from ckpttools.wording import listed


class _SingleFile(Layout):
    name = "file"
    title = "single file"
    takes_key = True

    def find(self, folder: Folder) -> list[Weights]:
        return []

    def at(self, file: SourceFile) -> Weights:
        return single_file_weights(file)

    def read(self, weights: Weights, options: ReadOptions, log: Log) -> Model:
        model = read_single_file(weights.folder.catalog.file(weights.path), log, options.key)
        if not _is_part_of_a_model(weights):
            return model
        log.warn(f"{weights.path} holds one rank's part of the model.", f"For all of it, pass {weights.folder.path}.")
        return model.with_origin(must_fit=True, is_one_part=True)

    def mend(self, weights: Weights, mending: Mending) -> bool:
        survey = survey_file(weights.folder.catalog.file(weights.path))
        if _is_deepspeed_file(mapping_of(survey.tree)):  # Its empty tensors are as they should be.
            add_mended(survey, mending)
        else:
            add_refilled(survey, mending, Spare())
        return False


FILE = _SingleFile()


def single_file_weights(file: SourceFile) -> Weights:
    return Weights(FILE, file.path, folder_of(file), (file.path,), None)


def read_single_file(file: SourceFile, log: Log, key: str | None = None) -> Model:
    """Read a file's tensors under dotted names. `key` picks one entry of a torch file, such as `state_dict`."""
    path, kind = file.path, detect_format(file)
    if kind == "safetensors":
        if key is not None:
            fix = UseOption("Leave out {}.", "key")
            raise NotFoundError("not_found", f"{path} is flat, so it has no entry {key!r}.", fix, path)
        stored = read_safetensors(file)
        origin = Origin(kind, path, (path,), details={"metadata": stored.metadata})
        return Model(stored.tensors, origin, metadata=stored.metadata)
    tree = read_torch_file(file).tree
    top = mapping_of(tree)
    if key is not None and key not in top:
        fix = UseOption(f"Choose {{}} from: {listed(top, 20)}.", "key")
        raise NotFoundError("not_found", f"{path} has no entry {key!r}.", fix, path)
    flattened = flatten(tree if key is None else top[key], path)
    for omission in flattened.omissions():
        log.warn(omission)
    nested = [name for name in ("state_dict", "model_state_dict", "model", "module") if mapping_of(top.get(name))]
    if _is_deepspeed_file(top):
        log.note("This is one file of a DeepSpeed checkpoint. Pass its folder for the master weights.")
    elif nested and key is None:
        log.note("", UseOption("For the model's weights alone, under their own names, pass {}.", "key", nested[0]))
    step = next((top[name] for name in ("global_steps", "global_step", "step") if type(top.get(name)) is int), None)
    origin = Origin(kind, path, (path,), details={} if step is None else {"step": step})
    prefix = {None: "module.", "module": ""}.get(key)
    roles = {} if prefix is None else {prefix + name: Role.BUFFER for name in listed_buffers(tree)}
    return Model(flattened.require_readable(path), origin, roles)


def read_one_slice(weights: Weights, options: ReadOptions, log: Log) -> Model | None:
    """Return an entry of one rank's file if the user asked for just that. Otherwise the file stands for them all."""
    is_named_alone = weights.path != weights.folder.path
    if options.key is None:
        if is_named_alone and weights.files[1:]:
            log.note(f"{weights.path} holds one rank's part, so all {len(weights.files)} files of the save are read.")
        return None
    if not is_named_alone:
        raise UsageError(f"A key does not apply to {weights.path}.", UseOption("Leave out {}.", "key"))
    model = read_single_file(weights.folder.catalog.file(weights.path), log, options.key)
    if weights.files[1:]:
        log.warn(f"{weights.path} holds one rank's part of the model.", f"For all of it, pass {weights.folder.path}.")
    return model.with_origin(must_fit=True, is_one_part=bool(weights.files[1:]))


def _is_part_of_a_model(weights: Weights) -> bool:
    """Return True for DeepSpeed's file of a layer, of an expert, or of one among several model-parallel ranks."""
    name = weights.path.name
    if not (match := re.fullmatch(r"(layer_\d+|expert_\d+|mp_rank_\d+).*[_-]model_states\.pt", name)):
        return False
    return match[1] != "mp_rank_00" or "mp_rank_01_model_states.pt" in weights.folder


def _is_deepspeed_file(top: dict[object, object]) -> bool:
    return "dp_world_size" in top or "ds_config" in top
