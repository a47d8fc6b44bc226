"""Mending verl's files from the ranks that repeat them, and from a model that was saved beside them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from ckpttools.errors import MismatchError
from ckpttools.formats.detect import read_torch_file
from ckpttools.formats.distributed import (
    Box,
    box_of,
    is_dtensor,
    move_mesh,
    neighbours,
    piece_of,
    set_piece,
    world_mesh,
)
from ckpttools.formats.plan import plan_copy
from ckpttools.formats.salvage import TensorOutcome
from ckpttools.formats.survey import Survey, extent_of
from ckpttools.formats.torch_write import plan_torch_file
from ckpttools.formats.tree import Inert, mapping_of
from ckpttools.layouts.layout import Mending
from ckpttools.layouts.mending import add_mended, surveyed
from ckpttools.layouts.pieces import Form, Pieces
from ckpttools.layouts.second_copy import SecondCopy
from ckpttools.layouts.verl.files import CONFIG_FOLDER, Kind, RankFiles, require_own_name
from ckpttools.layouts.verl.read import Ranks
from ckpttools.storage.catalog import Folder
from ckpttools.tensors.dtypes import DType
from ckpttools.tensors.lazy import LazyTensor, Window
from ckpttools.tensors.strided import zeros

_OPTIMIZER_DEPTH = 3


def mend_ranks(files: RankFiles, home: Folder, mending: Mending) -> bool:
    """Plan every rank's files. Returns True if every weight is accounted for."""
    repair = _Repair(files, home, mending)
    is_whole = repair.mend_models()
    if files.was_saved("optim"):
        repair.mend_optimizers()
    if files.was_saved("extra_state"):
        repair.mend_extra_states()
    return is_whole


class _Repair:
    def __init__(self, files: RankFiles, home: Folder, mending: Mending) -> None:
        self._files, self._home, self._mending, self._plan = files, home, mending, mending.plan
        self._ranks = Ranks()
        self._pieces: dict[int, Pieces] = {}
        """What is sound of each rank's model file."""
        self._sound: list[int] = []
        self._boxes: dict[int, list[Box]] = {}
        """Of the ranks whose model file was rebuilt."""

    def mend_models(self) -> bool:
        broken = self._copy_sound("model")
        first = len(self._plan.tensors)
        for rank, survey in broken.items():
            self._rebuild_model(rank, survey)
        outcomes = self._plan.tensors[first:]
        told, paths = {outcome.name for outcome in outcomes}, self._files.paths("model")
        is_lost = any(path in self._plan.lost_files for path in paths)
        for name in (name for name in self._ranks.table.names if name not in told):
            form = next(iter(self._ranks.table.copies(name, [*self._pieces.values()])))
            if is_lost and form.box.sizes != form.box.whole:
                self._plan.tensors.append(TensorOutcome(paths[min(broken)], name, "lost", "this rank's part is gone"))
            else:
                nbytes = math.prod(form.box.whole) * form.dtype.itemsize
                self._plan.tensors.append(TensorOutcome(self._files.folder.path, name, "exact", "", nbytes))
        return not is_lost and all(outcome.status != "lost" for outcome in outcomes)

    def mend_optimizers(self) -> None:
        """A rank that has the same part of the model as another has the same optimizer state too."""
        broken, paths = self._copy_sound("optim"), self._files.paths("optim")
        for rank, survey in broken.items():
            twins = (other for other in range(len(paths)) if other not in broken and self._is_replica(other, rank))
            twin = next(twins, None)
            if twin is not None and self._move(tree := self._tree(paths[twin]), twin, rank):
                self._add(paths[rank], tree, f"Rebuilt {paths[rank]} from its replica, {paths[twin].name}.")
            elif survey is not None:
                add_mended(survey, self._mending)
            else:
                self._plan.lost_files.append(paths[rank])

    def mend_extra_states(self) -> None:
        """All ranks have one scheduler, and verl resumes without a random state."""
        broken, paths = self._copy_sound("extra_state"), self._files.paths("extra_state")
        donor = next((path for rank, path in enumerate(paths) if rank not in broken), None)
        for path in (paths[rank] for rank in broken):
            if donor is None:
                self._plan.lost_files.append(path)
                continue
            tree = {key: value for key, value in mapping_of(self._tree(donor)).items() if key != "rng"}
            self._add(path, tree, f"Rebuilt {path} with the scheduler of {donor.name}.")
            self._plan.tensors.append(TensorOutcome(path, "random_state.*", "lost", "the rank will start it afresh"))

    def _copy_sound(self, kind: Kind) -> dict[int, Survey | None]:
        """Plan the sound files as they are, and return what is left of each of the others."""
        broken = {}
        for rank, path in enumerate(self._files.paths(kind)):
            survey = self._survey(path)
            if survey is not None and kind == "model":
                self._pieces[rank] = self._ranks.digest(survey.file, survey.tree, survey.why_lost)
            if survey is None or not survey.is_sound:
                broken[rank] = survey
                continue
            self._plan.files[self._mending.root.name_of(path)] = plan_copy(survey.file)
            self._sound += [rank] if kind == "model" else []
        return broken

    def _survey(self, path: Path) -> Survey | None:
        survey = surveyed(path, self._mending) if path.name in self._files.folder else None
        try:
            require_own_name(path, survey.saved.saved_as if survey and survey.saved else None)
        except MismatchError as error:
            self._mending.log.warn(error.message)
            return None
        return survey

    def _rebuild_model(self, rank: int, survey: Survey | None) -> None:
        path = self._files.paths("model")[rank]
        # Stranded pieces have lost their mesh, so another rank's tree has to carry them.
        own = survey if survey is not None and not self._has_lost_mesh(survey) else None
        tree = own.tree if own else self._foreign_tree(rank)
        if tree is None:
            self._plan.lost_files.append(path)
            return
        entries, self._boxes[rank] = mapping_of(tree), []
        for name, value in list(entries.items()):
            if own is None and is_dtensor(value):
                box, dtype = box_of(value, name, path), self._dtype(name)
            elif (piece := piece_of(value, name, path)) is None or piece.tensor is None:
                continue
            else:
                box, dtype = piece.box, piece.tensor.dtype
                if own and not own.why_lost(piece.tensor):
                    self._boxes[rank].append(box)
                    if not own.is_whole(extent_of(piece.tensor)[0]):  # Its storage is cut further on.
                        _put(entries, name, Window(piece.tensor, 0, piece.tensor.shape))
                    continue
            self._boxes[rank].append(box)
            _put(entries, name, self._refill(name, Form(dtype, box), path))
        self._add(path, tree, f"Rebuilt {path}.")

    def _has_lost_mesh(self, survey: Survey) -> bool:
        path = survey.file.path
        pieces = (piece_of(value, name, path) for name, value in mapping_of(survey.tree).items())
        return any(piece.tensor in survey.stranded for piece in pieces if piece)

    def _refill(self, name: str, form: Form, path: Path) -> LazyTensor | None:
        if not math.prod(form.box.sizes):
            return Window(zeros(form.dtype, 0), 0, form.box.sizes)
        if holders := self._ranks.table.copies(name, [*self._pieces.values()]).get(form):
            tensor, source = holders[0].tensor(name), holders[0].file.path.name
            self._plan.tensors.append(TensorOutcome(path, name, "exact", f"from {source}", tensor.nbytes))
            return Window(tensor, 0, tensor.shape)
        if found := self._second_copy.refill(name, form.box, form.dtype, path):
            self._plan.tensors.append(found[1])
            return found[0]
        self._plan.tensors.append(TensorOutcome(path, name, "lost", "this rank's part has no second copy"))
        return None

    @cached_property
    def _second_copy(self) -> SecondCopy:
        folder = self._files.folder
        inner = [folder.child(CONFIG_FOLDER)] if folder.has_folder(CONFIG_FOLDER) else []
        copy = SecondCopy([*inner, self._home], self._mending)
        copy.vouch(self._surviving())
        return copy

    def _surviving(self) -> Iterator[tuple[str, Box, LazyTensor]]:
        for name in self._ranks.table.names:
            for form, holders in self._ranks.table.copies(name, [*self._pieces.values()]).items():
                yield name, form.box, holders[0].tensor(name)

    def _dtype(self, name: str) -> DType:
        return self._pieces[self._sound[0]].tensor(name).dtype

    def _foreign_tree(self, rank: int) -> Any:
        """Return another rank's state dict as this rank would have saved it, but for the pieces themselves."""
        if not self._sound:
            return None
        donor = self._sound[0]
        tree = self._tree(self._files.paths("model")[donor])
        values = [value for value in mapping_of(tree).values() if isinstance(value, Inert)]
        return tree if values and all(map(is_dtensor, values)) and self._move(tree, donor, rank) else None

    def _move(self, tree: Any, donor: int, rank: int) -> bool:
        """Give the DTensors of a tree the mesh of another rank. Returns False if that cannot be worked out."""
        size = self._files.world_size
        meshes = {world_mesh(dtensor, donor, size) for dtensor in _dtensors(tree, _OPTIMIZER_DEPTH)}
        for mesh in meshes:
            if mesh is None:
                return False
            groups = neighbours(mesh, rank)
            # A process group has a name, which only its members know. A group of one is never used.
            peers = [self._mesh_among(group) if group[1:] else mesh for group in groups]
            if None in peers or any(neighbours(peer, rank) != groups for peer in peers if peer):
                return False
            move_mesh(mesh, rank, [peer for peer in peers if peer])
        return True

    def _mesh_among(self, group: list[int]) -> Inert | None:
        for rank in (rank for rank in group if rank in self._sound):
            dtensor = next(_dtensors(self._tree(self._files.paths("model")[rank]), 1), None)
            return world_mesh(dtensor, rank, self._files.world_size) if dtensor else None
        return None

    def _is_replica(self, first: int, second: int) -> bool:
        boxes = [self._boxes.get(rank) or self._saved_boxes(rank) for rank in (first, second)]
        # Ranks that hold nothing but whole tensors may still divide the optimizer among them.
        return boxes[0] == boxes[1] and any(box.sizes != box.whole for box in boxes[0])

    def _saved_boxes(self, rank: int) -> list[Box]:
        if (pieces := self._pieces.get(rank)) is None:
            return []
        return [form.box for name in self._ranks.outline_of[pieces].names if (form := pieces.form(name))]

    def _tree(self, path: Path) -> Any:
        """Parse a file anew, since the caller changes its tree."""
        return read_torch_file(self._files.folder.file(path.name)).tree

    def _add(self, path: Path, tree: Any, action: str) -> None:
        self._plan.files[self._mending.root.name_of(path)] = plan_torch_file(tree, keep_views=True)
        self._plan.actions.append(action)


def _put(entries: dict[Any, Any], name: str, tensor: LazyTensor | None) -> None:
    if tensor is None:
        del entries[name]
    elif isinstance(entries[name], Inert):
        set_piece(entries[name], tensor)
    else:
        entries[name] = tensor


def _dtensors(value: Any, depth: int) -> Iterator[Inert]:
    if is_dtensor(value):
        yield value
    elif depth:
        for child in mapping_of(value).values():
            yield from _dtensors(child, depth - 1)
