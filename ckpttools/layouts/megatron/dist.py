"""Megatron-Core's `torch_dist`. Its chunks already undo all parallelism; the optimizer lies among the weights."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ckpttools.errors import CkptError, NotFoundError, UnsupportedError
from ckpttools.formats.detect import read_torch_file
from ckpttools.formats.torch_read import read_zip
from ckpttools.formats.tree import attributes_of, mapping_of
from ckpttools.layouts.dcp import DCP
from ckpttools.layouts.dcp.index import Index
from ckpttools.layouts.dcp.read import read_index
from ckpttools.layouts.hf import MODEL
from ckpttools.layouts.layout import Examination, Layout, Mending, ReadOptions, Weights
from ckpttools.log import Entry, Log
from ckpttools.models.model import Model, Origin
from ckpttools.models.trainers.bridge_settings import RUN_CONFIG, bridge_arguments
from ckpttools.models.trainers.megatron_arguments import megatron_form, with_vocab_size
from ckpttools.storage.catalog import Folder, folder_of
from ckpttools.storage.source import SourceFile
from ckpttools.storage.text import read_json_object
from ckpttools.tensors.lazy import LazyTensor, TensorMap, cast
from ckpttools.tensors.stream import peek
from ckpttools.wording import counted, listed

_BACKEND, _COMMON = "metadata.json", "common.pt"
_COMMON_ENTRY, _VERSION_ENTRY = "common_state/shard_0_1", "checkpoint_version"
_STATE = re.compile(r"(chained_\d+\.)*optimizer\.|rng_state|rerun_state")
_MASTER = re.compile(r"(?:chained_\d+\.)*optimizer\.state\.(?:fp32_)?param\.(.+)")
_SAMPLE_ELEMENTS = 1024
# verl keeps the weights in this folder, beside `huggingface`.
_ACTOR, _INNER_FOLDER = "actor", "dist_ckpt"
# Those of verl and of Megatron-Bridge.
_SIDE_FOLDERS = ("huggingface", "tokenizer")


class _MegatronDist(Layout):
    name = "megatron"
    title = "Megatron"
    is_training_state = True
    takes_key = True
    has_whole_files = False

    def find(self, folder: Folder) -> list[Weights]:
        if folder.has_folder(_ACTOR) and folder.child(_ACTOR).has_folder(_INNER_FOLDER):
            return self.find(folder.child(_ACTOR))
        inner = folder.child(_INNER_FOLDER) if folder.has_folder(_INNER_FOLDER) else folder
        is_marked = _COMMON in inner or _BACKEND in inner or re.fullmatch(r"iter_\d+", inner.name)
        if not (is_marked and any(map(DCP.owns, inner.file_names))):
            return []
        if _COMMON not in inner and _BACKEND in inner and b"sharded_backend" not in inner.file(_BACKEND).head(4096):
            return []
        around = inner.parent if inner.name == _INNER_FOLDER else inner
        home = next((around.child(name) for name in _SIDE_FOLDERS if around.has_folder(name)), inner)
        return [replace(DCP.find(inner)[0], layout=self, home=home)]

    def at(self, file: SourceFile) -> Weights | None:
        return next(iter(self.find(folder_of(file))), None) if DCP.owns(file.path.name) else None

    def read(self, weights: Weights, options: ReadOptions, log: Log) -> Model:
        if options.key is not None:
            return DCP.read(weights, options, log)
        folder = weights.folder
        index = read_index(folder)
        common = _common_state(folder, index)
        tensors = index.tensors(name for name in index.paths if not _STATE.match(name))
        if not tensors and weights.home and (exported := MODEL.find(weights.home)):  # verl's default.
            log.note(f"{folder.path} holds no weights, so those in {weights.home.path} are read.")
            return exported[0].read(options, log)
        if not tensors:
            message = f"{folder.path} holds only the state of the optimizer and the training, and no weights."
            raise NotFoundError("no_weights", message, "Use a checkpoint that was saved with its model.", folder.path)
        masters = _masters(index, tensors, log, trust=options.trust_shards)
        if state := [name for name in index.paths if _STATE.match(name)]:
            log.note(f"Left out the optimizer's state, {counted(len(state) - len(masters), 'tensor')}.")
        args = attributes_of(common.get("args"))
        bridged = bridge_arguments(folder.file(RUN_CONFIG)) if not args and RUN_CONFIG in folder else {}
        ranks = {match[1] for path in index.files if (match := re.match(r"__(\d+)_", path.name))}
        details = {"step": step if type(step := common.get("iteration")) is int else None, "world_size": len(ranks)}
        files = (index.path, *sorted(index.files), *(folder.path / n for n in (_COMMON, _BACKEND) if n in folder))
        origin = Origin(self.name, folder.path, files, weights.home, details, self.title)
        native = megatron_form(args or bridged, None, is_core=True, order=options.qkv_order)
        return Model(tensors | masters, origin, native=with_vocab_size(native, bridged.get("vocab_size")))

    def check(self, weights: Weights, found: list[Entry], exam: Examination) -> tuple[list[Entry], Model | None]:
        found = DCP.check(weights, found, exam)[0]
        if _BACKEND not in weights.folder and not _is_plain_dcp(weights.folder):
            message = (
                f"{weights.path} lacks {_BACKEND}, which is written last and without which Megatron does not load it."
            )
            found.append(
                Entry("error", "missing_file", message, "Copy it from another checkpoint.", weights.path / _BACKEND)
            )
        return super().check(weights, found, exam)

    def mend(self, weights: Weights, mending: Mending) -> bool:
        return DCP.mend(weights, mending)


MEGATRON_DIST = _MegatronDist()


def _is_plain_dcp(folder: Folder) -> bool:
    """Return True for the formats `torch_dcp` and `fsdp_dtensor`, which have no files but DCP's."""
    with suppress(CkptError):  # DCP's check reports it.
        return _VERSION_ENTRY in read_index(folder).other_names
    return False


def _common_state(folder: Folder, index: Index) -> dict[str, Any]:
    if _VERSION_ENTRY in index.other_names:
        names = [name for name in (_VERSION_ENTRY, "args", "iteration") if name in index.other_names]
        return {name: read_zip(entry).tree for name, entry in index.other_entries(names).items()}
    if _COMMON in folder:
        return mapping_of(read_torch_file(folder.file(_COMMON)).tree)
    if _COMMON_ENTRY in index.other_names:
        tree = read_zip(index.other_entries([_COMMON_ENTRY])[_COMMON_ENTRY]).tree
        return mapping_of(tree[0] if isinstance(tree, list) and tree else tree)
    if _BACKEND in folder and "common_backend" not in read_json_object(folder.file(_BACKEND)):
        return {}
    path = folder.path / _COMMON
    message = f"{path} is missing. It holds the training's arguments, of which some decide the order of the weights."
    raise NotFoundError("missing_file", message, "Copy it from another checkpoint of the same run.", path)


def _masters(index: Index, tensors: TensorMap, log: Log, *, trust: bool) -> TensorMap:
    """Return the fp32 masters, if the files have them under the weights' names and shapes."""
    saved = {match[1]: name for name in index.paths if (match := _MASTER.fullmatch(name)) and match[1] in tensors}
    halves = [name for name, tensor in tensors.items() if tensor.dtype.is_float and tensor.dtype.itemsize < 4]
    try:
        found = index.tensors(saved.values()) if halves else {}
    except UnsupportedError:
        found = {}
    masters = {name: found[key] for name, key in saved.items() if key in found}
    # Some releases flatten them, and `store_param_remainders` keeps only their low halves.
    is_usable = masters and all(m.shape == tensors[n].shape and m.dtype.name == "float32" for n, m in masters.items())
    if is_usable and (stale := [] if trust else [n for n, m in masters.items() if not _rounds_to(m, tensors[n])]):
        log.warn(f"The fp32 masters are not read, since they do not round to the weights in {listed(stale, 2)}.")
    elif is_usable:
        log.note(f"Reading the optimizer's fp32 masters of {len(masters):,} of the {len(tensors):,} weights.")
        return masters
    elif halves:
        log.note(f"No file names the master weights, so the {tensors[halves[0]].dtype.name} weights are read.")
    return {}


def _rounds_to(master: LazyTensor, copy: LazyTensor) -> bool:
    count = min(master.numel, _SAMPLE_ELEMENTS)
    return peek(cast(master, copy.dtype), 0, count).tobytes() == peek(copy, 0, count).tobytes()
