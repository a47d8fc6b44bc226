"""verl's FSDP checkpoints: each rank saves its own state dict of distributed tensors with `torch.save`."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ckpttools.errors import CkptError, MismatchError
from ckpttools.fixes import Fix, commands_in, steps_of
from ckpttools.layouts.layout import Examination, Layout, Mending, ReadOptions, Weights, advise_repair
from ckpttools.layouts.verl.files import CONFIG_FOLDER, RANK_FILE, list_ranks
from ckpttools.layouts.verl.mend import mend_ranks
from ckpttools.layouts.verl.read import read_ranks
from ckpttools.log import Entry, Log
from ckpttools.models.config import architecture, can_generate
from ckpttools.models.gather import config_of
from ckpttools.models.model import Model, Origin
from ckpttools.storage.catalog import Folder, folder_of
from ckpttools.storage.source import SourceFile

_ACTOR, _CRITIC = "actor", "critic"
_STEP_FOLDER = re.compile(r"global_step_([0-9]{1,18})")


@dataclass(frozen=True)
class _RankWeights(Weights):
    remark: str = ""
    """What to tell of how they were chosen."""


class _Verl(Layout):
    name = "verl"
    title = "verl"
    is_training_state = True
    holds_base_of_adapter = True

    def owns(self, name: str) -> bool:
        return bool(RANK_FILE.fullmatch(name))

    def find(self, folder: Folder) -> list[Weights]:
        if any(map(self.owns, folder.file_names)):
            return [self._weights(folder)]
        roles = (folder.child(name) for name in (_ACTOR, _CRITIC) if folder.has_folder(name))
        found = [self._weights(child) for child in roles if any(map(self.owns, child.file_names))]
        remark = f"The actor is read. For the critic, pass {folder.path / _CRITIC}." if found[1:] else ""
        return [replace(weights, is_model=weights.path.name == _ACTOR, remark=remark) for weights in found]

    def at(self, file: SourceFile) -> Weights | None:
        if (match := RANK_FILE.fullmatch(file.path.name)) is None or match[1] != "model":
            return None
        remark = f"{file.path} is one rank's part, so all ranks beside it are read." if match[2] != "1" else ""
        return replace(self._weights(folder_of(file)), remark=remark)

    def read(self, weights: Weights, options: ReadOptions, log: Log) -> Model:
        if isinstance(weights, _RankWeights) and weights.remark:
            log.note(weights.remark)
        files = list_ranks(weights.folder)
        if leftovers := self.leftovers(weights):
            log.warn(f"Files of another save, such as {leftovers[0]}, are not read.")
        tensors = read_ranks(files, log, trust=options.trust_shards)
        details = {"step": _step(weights.folder), "world_size": files.world_size}
        origin = Origin(self.name, weights.path, weights.files, weights.home, details, self.title, must_fit=True)
        model = Model(tensors, origin)
        if "score.weight" in tensors and "lm_head.weight" not in tensors and can_generate(config := config_of(model)):
            message = f"{weights.path} is a value model, but its config names {architecture(config)}."
            log.warn(message, "Load it with AutoModelForTokenClassification.")
        return model

    def leftovers(self, weights: Weights) -> list[Path]:
        with suppress(MismatchError):  # Reading reports it.
            own = f"_world_size_{list_ranks(weights.folder).world_size}_"
            return [path for path in weights.files if own not in path.name]
        return []

    def check(self, weights: Weights, found: list[Entry], exam: Examination) -> tuple[list[Entry], Model | None]:
        if all(entry.level != "error" for entry in found):
            try:
                self.read(weights, ReadOptions(), log := Log())
                # A rank that reading can do without is still one that resuming needs.
                found = [*found, *(replace(e, level="error") for e in log.entries if e.code == "stale_shard")]
            except CkptError as error:
                found = [*found, Entry.of(error)]
        files = list_ranks(weights.folder)
        for kind in ("model", "optim", "extra_state"):
            if files.was_saved(kind) and (absent := files.absent(kind)):
                found = [*found, Entry.of(files.missing(absent))]
        repair = self.rescue(weights, weights.path, exam.folder)
        return [
            replace(entry, fix=(*steps_of(entry.fix), *steps_of(repair)))
            if entry.code == "missing_rank" and "repair" not in commands_in(entry.fix)
            else entry
            for entry in dict.fromkeys(found)
        ], None

    def mend(self, weights: Weights, mending: Mending) -> bool:
        if leftovers := self.leftovers(weights):
            mending.plan.actions.append(f"Left out the files of another save, such as {leftovers[0]}.")
        return mend_ranks(list_ranks(weights.folder), weights.home or weights.folder, mending)

    def rescue(self, weights: Weights, damaged: Path, target: Folder) -> Fix:
        sentence = f"Failing that, {{}} takes what it can from replicas and from a model in {CONFIG_FOLDER}/."
        return advise_repair(sentence, weights.folder if target.name == CONFIG_FOLDER else target)

    def _weights(self, folder: Folder) -> _RankWeights:
        files = tuple(folder.path / name for name in folder.file_names if self.owns(name))
        # Up to verl 0.4.0 the config lies beside the shards.
        is_apart = "config.json" not in folder and folder.has_folder(CONFIG_FOLDER)
        return _RankWeights(self, folder.path, folder, files, folder.child(CONFIG_FOLDER) if is_apart else folder)


VERL = _Verl()


def _step(folder: Folder) -> int | None:
    matches = (_STEP_FOLDER.fullmatch(name) for name in (folder.name, folder.parent.name))
    return next((int(match[1]) for match in matches if match), None)
