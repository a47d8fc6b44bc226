"""torch.distributed.checkpoint, as FSDP saves it."""

from __future__ import annotations

import re
from contextlib import suppress

from ckpttools.errors import CkptError, DamagedError, StorageError, UnsupportedError
from ckpttools.formats.detect import read_torch_file
from ckpttools.formats.plan import plan_copy
from ckpttools.formats.tree import mapping_of
from ckpttools.layouts.dcp.index import METADATA
from ckpttools.layouts.dcp.mend import mend_dcp
from ckpttools.layouts.dcp.read import EVERYTHING, RANK_METADATA, check_other_state, read_dcp, read_index
from ckpttools.layouts.layout import Examination, Layout, Mending, ReadOptions, Weights
from ckpttools.log import Entry, Log
from ckpttools.models.file_roles import is_open_to_us, is_ordinary
from ckpttools.models.model import Model
from ckpttools.models.side_files import CONFIG
from ckpttools.storage.catalog import Folder, folder_of
from ckpttools.storage.source import SourceFile
from ckpttools.tensors.finite import diverged_names, non_finite_entry

_TRAINERS_NAME = re.compile(r"(pytorch_model_fsdp|optimizer)_\d+")
_PART_OF_A_SAVE = re.compile(r"(model|optim)(?!.*\.ckpt$)")
LIGHTNING_STATE = "meta.pt"


class _Dcp(Layout):
    name = "dcp"
    title = "FSDP"
    is_training_state = True
    takes_key = True
    has_whole_files = False

    def owns(self, name: str) -> bool:
        return name == METADATA or name.endswith(".distcp") or bool(RANK_METADATA.fullmatch(name))

    def find(self, folder: Folder) -> list[Weights]:
        if any(map(self.owns, folder.file_names)):
            return [self._weights(folder, folder.parent if _TRAINERS_NAME.fullmatch(folder.name) else folder, True)]
        # Trainer and Accelerate save the model and the optimizer in a folder each.
        named = (child for child in folder.subfolders if _PART_OF_A_SAVE.search(child.name) and is_ordinary(child))
        readable = (child for child in named if _TRAINERS_NAME.fullmatch(child.name) or is_open_to_us(child))
        return [
            self._weights(child, child if CONFIG in child else folder, "optim" not in child.name)
            for child in readable
            if any(map(self.owns, child.file_names))
        ]

    def at(self, file: SourceFile) -> Weights | None:
        """A `.distcp` file is one rank's part, which would read as the last chunk in it."""
        return self.find(folder_of(file))[0] if self.owns(file.path.name) else None

    def read(self, weights: Weights, options: ReadOptions, log: Log) -> Model:
        model = read_dcp(index := read_index(weights.folder), options.key, log)
        step = lightning_step(weights.folder)
        details = {**model.origin.details, **({} if step is None else {"step": step})}
        must_fit = options.key is None and (index.has_safetensors or LIGHTNING_STATE in weights.folder)
        return model.with_origin(home=weights.home, details=details, must_fit=must_fit or model.origin.must_fit)

    def check(self, weights: Weights, found: list[Entry], exam: Examination) -> tuple[list[Entry], Model | None]:
        try:
            index = read_index(weights.folder)
            tensors = read_dcp(index, EVERYTHING, Log()).tensors
            diverged = [] if exam.quick else diverged_names(tensors, exam.advance)
            diverged += check_other_state(index, quick=exam.quick)
        except CkptError as error:
            return [*found, Entry.of(error)], None
        return [*found, *([non_finite_entry(weights.path, diverged)] if diverged else [])], None

    def mend(self, weights: Weights, mending: Mending) -> bool:
        for entry in self.check(weights, [], Examination(weights.folder, False, None))[0]:
            if entry.code in ("read_failed", "source_changed"):
                raise StorageError(entry.code, entry.message, entry.fix, entry.path)
            if entry.level == "warning":
                mending.log.warn(f"{entry.message} It is copied unchecked.")
            elif entry.path is None or entry.path.name == METADATA:
                message = f"{entry.message} Nothing else says where the tensors of an FSDP checkpoint lie."
                fix = "Restore the file, or use an earlier checkpoint."
                raise DamagedError("unrecoverable", message, fix, entry.path)
            elif entry.code != "non_finite":
                mending.log.warn(entry.message)
                mend_dcp(weights, read_index(weights.folder), mending)
                return False
        catalog = weights.folder.catalog
        mending.plan.files |= {mending.root.name_of(path): plan_copy(catalog.file(path)) for path in weights.files}
        return False

    def _weights(self, folder: Folder, home: Folder, is_model: bool) -> Weights:
        files = tuple(folder.path / name for name in folder.file_names if self.owns(name))
        return Weights(self, folder.path, folder, files, home, is_model)


DCP = _Dcp()


def lightning_step(folder: Folder) -> int | None:
    """Return the step in the file where Lightning keeps all that is not sharded."""
    with suppress(DamagedError, UnsupportedError):  # Doctor reports that of the file itself.
        state = mapping_of(read_torch_file(folder.file(LIGHTNING_STATE)).tree) if LIGHTNING_STATE in folder else {}
        return state["global_step"] if type(state.get("global_step")) is int else None
    return None
