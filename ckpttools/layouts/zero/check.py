"""What is wrong with a tag folder as a whole, and how else its weights can be had."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ckpttools.errors import CkptError, StorageError
from ckpttools.fixes import Fix, RunCommand, commands_in, steps_of
from ckpttools.layouts.layout import Examination, ReadOptions, Weights, advise_repair
from ckpttools.layouts.zero.files import is_optimizer_name, list_tag, ranks_in_name
from ckpttools.layouts.zero.nvme import SWAP_FOLDER, moment_findings
from ckpttools.layouts.zero.read import model_files, read_zero
from ckpttools.layouts.zero.states import ModelStates, read_model_states, release
from ckpttools.layouts.zero.universal import absent_state, is_universal
from ckpttools.log import Entry, Log
from ckpttools.models.model import Model
from ckpttools.storage.catalog import Folder
from ckpttools.tensors.finite import diverged_names, non_finite_entry

_FIRST_MODEL_FILE = "mp_rank_00_model_states.pt"


def check_tag(weights: Weights, found: list[Entry], exam: Examination) -> tuple[list[Entry], Model | None]:
    def with_rescue(entry: Entry) -> Entry:
        is_hopeless = entry.level != "error" or entry.code == "non_finite" or "repair" in commands_in(entry.fix)
        advice = () if is_hopeless or entry.path is None else rescue_advice(weights, entry.path, exam.folder)
        return replace(entry, fix=(*steps_of(entry.fix), *steps_of(advice)))

    errors = [entry for entry in found if entry.level == "error"]
    if any(entry.code != "non_finite" for entry in errors):
        return list(map(with_rescue, found)), None
    try:
        model = read_zero(weights, ReadOptions(quick=exam.quick), Log())
    except CkptError as error:
        entry = Entry.of(error)
        if entry.code == "unchecked":
            entry = replace(entry, message=f"The shards were checked one by one, but not together. {error.message}")
        return [*found, with_rescue(entry)], None
    if is_universal(files := list_tag(weights)):
        return [*found, *absent_state(files, model_files(files, trust_shards=True))], model
    if weights.folder.has_folder(SWAP_FOLDER):
        diverged = [] if exam.quick else diverged_names(model.tensors)
        found = [*found, *moment_findings(weights.folder)]
        found += [non_finite_entry(weights.path / SWAP_FOLDER, diverged)] if diverged else []
    if model.origin.details["stage"] == 3:
        found = [*found, *_missing_model_files(weights)]
        # Releases before 0.9 left arbitrary bytes in their padding.
        is_old = release(model.origin.details["deepspeed_version"]) < (0, 9)
        if errors and is_old and not diverged_names(model.tensors):
            found = [e for e in found if not (e in errors and e.path and is_optimizer_name(e.path.name))]
    return found, model


def leftover_shards(weights: Weights) -> list[Path]:
    """Return the files of ranks that the save did not have, or of the precision that it did not train in."""
    firsts = [path for path in weights.files if path.name in (_FIRST_MODEL_FILE, f"zero_pp_rank_0_{_FIRST_MODEL_FILE}")]
    model = _readable_model(weights.folder, firsts[0].name) if len(firsts) == 1 else None
    if model is None or not (size := model.count("dp_world_size")):
        return []
    names = {path.name for path in weights.files}

    def is_leftover(name: str) -> bool:
        ranks, is_bf16 = ranks_in_name(name), name.startswith("bf16_")
        twin = name.removeprefix("bf16_") if is_bf16 else f"bf16_{name}"
        return ranks is not None and (ranks[0] >= size or (twin in names and is_bf16 != model.is_bf16))

    return [path for path in weights.files if is_leftover(path.name)]


def rescue_advice(weights: Weights, damaged: Path, target: Folder) -> Fix:
    """Point to the model file, which below stage 3 holds a rounded copy of what each optimizer file holds."""
    model = _readable_model(weights.folder, _FIRST_MODEL_FILE) if is_optimizer_name(damaged.name) else None
    if model is None or model.count("mp_world_size") not in (None, 1) or model.entries.get("num_experts"):
        return ()
    has_others = any(is_optimizer_name(path.name) and path.name != damaged.name for path in weights.files)
    if release(model.entries.get("ds_version")) >= (0, 7) and has_others:
        sentence = "Failing that, {} takes that rank's weights from their half-precision copy."
        return advise_repair(sentence, target)
    return RunCommand("Failing that, {} gives that file's copy.", "convert", (model.path, "half", "--key", "module"))


def _readable_model(folder: Folder, name: str) -> ModelStates | None:
    try:
        return read_model_states(folder.file(name)) if name in folder else None
    except CkptError as error:
        if isinstance(error, StorageError):
            raise
        return None


def _missing_model_files(weights: Weights) -> Iterator[Entry]:
    fix = RunCommand("Copy it from that rank's node. The weights are whole: {}.", "zero-to-fp32", (weights.path,))
    for files in list_tag(weights).mp_ranks.values():
        for rank in sorted(files.optimizer.keys() - files.model.keys())[:3]:
            path = files.model_path(rank, stage3=True)
            yield Entry("error", "missing_rank", f"{path} is missing, and resuming needs it.", fix, path)
