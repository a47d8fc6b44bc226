"""Stage 3 with the optimizer on NVMe: a sub-group's master weights are a raw file of each rank."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from ckpttools.errors import MismatchError, NotFoundError, UnsupportedError, damaged
from ckpttools.formats.tree import SavedTensor, mapping_of
from ckpttools.layouts.zero.states import ModelStates
from ckpttools.log import Entry
from ckpttools.storage.catalog import Folder
from ckpttools.storage.records import Record
from ckpttools.tensors.dtypes import BY_NAME, FLOAT32, DType
from ckpttools.tensors.lazy import LazyTensor, Stored

SWAP_FOLDER = "offloaded_tensors"
_SUFFIX = ".tensor.swp"
_SUB_GROUP_ID = re.compile(r"[0-9]+_[0-9]+")
_ALIGNMENT_BYTES = 1024
_GATHER = "Copy it from that rank's node, or use an earlier checkpoint."


def is_on_nvme(model: ModelStates, tag: Folder) -> bool:
    device = mapping_of(model.config("zero_optimization", "offload_optimizer")).get("device")
    return device == "nvme" or tag.has_folder(SWAP_FOLDER)


def swapped_vector(
    stand_in: LazyTensor, count: int, rank: int, world_size: int, model: ModelStates, tag: Folder
) -> LazyTensor:
    """Return the `count` master weights for which a rank's optimizer file has only an empty tensor."""
    name = mapping_of(stand_in.attributes).get("ds_id") if isinstance(stand_in, SavedTensor) else None
    if not isinstance(name, str) or not _SUB_GROUP_ID.fullmatch(name) or model.count("mp_world_size") not in (None, 1):
        raise UnsupportedError(
            "unsupported",
            f"{tag.path} has its master weights on NVMe, and does not say which file of {SWAP_FOLDER}/ holds which.",
            "Resume the run and save with `save_16bit_model`, or with `offload_optimizer.device` set to cpu.",
            tag.path,
        )
    path = tag.path / SWAP_FOLDER / f"rank{rank:02d}" / f"{name}{_SUFFIX}"
    if world_size == 1 and tag.holds(flat := tag.path / SWAP_FOLDER / path.name):  # Early releases had no rank folders.
        path = flat
    if not tag.holds(path):
        raise NotFoundError("missing_rank", f"{path} is missing, and holds master weights.", _GATHER, path)
    file, dtype = tag.catalog.file(path), _master_dtype(model)
    nbytes = count * dtype.itemsize
    file.require_range(0, nbytes, "its master weights")
    threads = model.config("aio", "intra_op_parallelism") or model.config("aio", "thread_count")
    if file.size - nbytes >= _ALIGNMENT_BYTES * (threads if type(threads) is int else 1):
        message = f"{path} has {file.size:,} bytes, where the parameters of {model.path.name} need {nbytes:,}."
        raise MismatchError("stale_shard", message, "Copy the right file into place.", path)
    return Stored(Record(file, path.name, 0, nbytes), dtype, (count,))


def swap_files(tag: Folder) -> list[Path]:
    folders = tag.child(SWAP_FOLDER).walk(lambda _: True) if tag.has_folder(SWAP_FOLDER) else ()
    return [folder.path / name for folder in folders for name in folder.file_names if name.endswith(_SUFFIX)]


def moment_findings(tag: Folder) -> Iterator[Entry]:
    """Yield what is wrong with the optimizer's state. All ranks have the same files, each as long as its masters."""
    paths = swap_files(tag)
    names = sorted({path.name for path in paths if not _SUB_GROUP_ID.fullmatch(path.name.removesuffix(_SUFFIX))})
    present = set(paths)
    for path in (folder / name for folder in dict.fromkeys(path.parent for path in paths) for name in names):
        masters = path.with_name(path.name.rpartition("-")[2])
        if path not in present:
            yield Entry("error", "missing_rank", f"{path} is missing, and resuming needs it.", _GATHER, path)
        elif masters in present and tag.catalog.file(path).size < tag.catalog.file(masters).size:
            yield Entry.of(damaged(path, f"is truncated: it is shorter than {masters.name}", "truncated"))


def _master_dtype(model: ModelStates) -> DType:
    is_half = any(model.config(kind, f"{kind}_master_weights_and_grads") is True for kind in ("bf16", "fp16"))
    return BY_NAME[model.half_precision] if is_half and model.half_precision else FLOAT32
