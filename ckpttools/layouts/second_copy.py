"""A model file beside a sharded checkpoint, from which pieces that the shards have lost can be had."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from ckpttools.errors import DamagedError, NotFoundError
from ckpttools.formats.distributed import Box
from ckpttools.formats.salvage import TensorOutcome
from ckpttools.layouts.hf.files import MODEL_FILES, is_index, weight_files
from ckpttools.layouts.layout import Mending
from ckpttools.layouts.mending import surveyed
from ckpttools.models.config import embedding_name, ties_embeddings
from ckpttools.models.families.family import Family
from ckpttools.models.families.translation import translate
from ckpttools.models.side_files import CONFIG
from ckpttools.storage.catalog import Folder
from ckpttools.storage.text import read_json_object
from ckpttools.tensors.dtypes import DType
from ckpttools.tensors.lazy import LazyTensor, Shape, TensorMap, cast
from ckpttools.tensors.stream import same_bits
from ckpttools.tensors.strided import Strided, contiguous_strides

_FULL_STATE_DICT = "pytorch_model_fsdp.bin"


class SecondCopy:
    """The sound tensors of the model files in some folders. It gives nothing until `vouch` has been called."""

    def __init__(self, folders: Iterable[Folder], mending: Mending) -> None:
        self._log = mending.log
        self._tensors: TensorMap = {}
        self._is_same_save = False
        self.source = "a model file"
        for folder in folders:
            if not self._tensors and (tensors := _sound_tensors(folder, mending)):
                self._tensors, self.source = tensors, f"the model in {folder.path}"

    def vouch(self, surviving: Iterable[tuple[str, Box, LazyTensor]]) -> None:
        """Accept the copy if it is of the same save, which is so if it agrees with every piece that survives."""
        for name, box, piece in surviving if self._tensors else ():
            if not piece.numel or (part := self._part(name, box)) is None:
                continue
            narrow = min(part.dtype, piece.dtype, key=lambda dtype: dtype.itemsize)
            self._is_same_save = same_bits(cast(piece, narrow), cast(part, narrow))
            if not self._is_same_save:
                self._log.warn(f"Nothing is taken from {self.source}, which disagrees with the shards on {name}.")
                return

    def refill(self, name: str, box: Box, dtype: DType, file: Path) -> tuple[LazyTensor, TensorOutcome] | None:
        """Return a lost piece of that file, with what to report of it."""
        if not self._is_same_save or (part := self._part(name, box)) is None:
            return None
        is_exact = part.dtype is dtype or part.dtype.itemsize > dtype.itemsize
        tensor = cast(part, dtype)
        return tensor, TensorOutcome(
            file, name, "exact" if is_exact else "reduced_precision", f"from {self.source}", tensor.nbytes
        )

    def shape_of(self, name: str) -> Shape:
        """Return a tensor's whole shape, for shards that do not record it."""
        return self._tensors[name].shape if name in self._tensors else ()

    def _part(self, name: str, box: Box) -> LazyTensor | None:
        if (whole := self._tensors.get(name)) is None or whole.shape != box.whole:
            return None
        ends = tuple(map(int.__add__, box.corner, box.sizes))
        if len(ends) != len(box.whole) or any(map(int.__gt__, ends, box.whole)):
            return None
        strides = contiguous_strides(whole.shape)
        return Strided(whole, sum(map(int.__mul__, box.corner, strides)), box.sizes, strides)


def _sound_tensors(folder: Folder, mending: Mending) -> TensorMap:
    """Return the tensors under the names that a training has for them."""
    for family in (_FULL_STATE_DICT, *MODEL_FILES):
        tensors: TensorMap = {}
        for name in (name for name in weight_files(folder.file_names, [family]) if not is_index(name)):
            if (survey := surveyed(folder.path / name, mending)) is not None:
                tensors |= {name: tensor for name, tensor in survey.tensors.items() if not survey.why_lost(tensor)}
        if tensors:
            return _with_memory_names(tensors, folder)
    return {}


def _with_memory_names(tensors: Mapping[str, LazyTensor], folder: Folder) -> TensorMap:
    with suppress(DamagedError, NotFoundError):
        config = read_json_object(folder.file(CONFIG))
        embedding = embedding_name(tensors) if ties_embeddings(config) else None
        head = {"lm_head.weight": tensors[embedding]} if embedding else {}
        return {**head, **translate(tensors, Family(config), "load").tensors, **tensors}
    return dict(tensors)
