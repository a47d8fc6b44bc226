"""A universal checkpoint, as `ds_to_universal` writes it: a folder of whole tensors for each parameter."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from ckpttools.errors import CkptError, MismatchError, NotFoundError, UnsupportedError, damaged
from ckpttools.formats.detect import read_torch_file
from ckpttools.formats.tree import mapping_of
from ckpttools.layouts.zero.consolidate import Reading
from ckpttools.layouts.zero.files import TagFiles
from ckpttools.layouts.zero.flat_groups import rounds_to
from ckpttools.layouts.zero.ranks import STALE_FIX
from ckpttools.layouts.zero.stage3 import frozen_parameters
from ckpttools.layouts.zero.state_dict import StateDict, assemble
from ckpttools.layouts.zero.states import ModelStates, Shapes, shapes_of
from ckpttools.log import Entry
from ckpttools.models.model import Role
from ckpttools.storage.catalog import Folder
from ckpttools.tensors.lazy import LazyTensor, Shape, TensorMap, Window
from ckpttools.tensors.many_files import read_each
from ckpttools.tensors.stream import to_array
from ckpttools.wording import listed

PARAMETERS = "zero"
MASTER = "fp32.pt"
_MOMENTS = ("exp_avg.pt", "exp_avg_sq.pt")
_COMMON_STATE = "optimizer_state.pt"
_SAMPLE_ELEMENTS = 1 << 10
_CONVERT_AGAIN = "Run `ds_to_universal` again, or use the checkpoint that it was made from."


def is_universal(files: TagFiles) -> bool:
    return not any(ranks.optimizer for ranks in files.mp_ranks.values()) and files.folder.has_folder(PARAMETERS)


def trained_shapes(models: Sequence[ModelStates]) -> Shapes:
    """Return the shapes of the trained parameters. Under tensor parallelism they are those of one slice."""
    shapes: Shapes = {}
    for model in models:
        if not isinstance(listing := model.entries.get("param_shapes"), list):
            raise damaged(model.path, "does not list the trained parameters")
        shapes |= {name: shape for group in listing for name, shape in shapes_of(group, model.path).items()}
    return shapes


def master_path(tag: Folder, name: str) -> Path:
    return tag.path_named(f"{PARAMETERS}/{name}/{MASTER}", tag.path)


def _is_sliced(models: Sequence[ModelStates]) -> bool:
    """Return True for tensor parallelism, under which two ranks list the same parameters."""
    return len(models) > 1 and trained_shapes(models[:1]).keys() == trained_shapes(models[1:2]).keys()


def read_universal(files: TagFiles, models: Sequence[ModelStates], reading: Reading) -> StateDict:
    model, tag, shapes = models[0], files.folder, trained_shapes(models)
    is_stage3, sliced = model.path.name.startswith("zero_pp_rank"), _is_sliced(models)
    configured = model.config("zero_optimization", "stage")
    reading.stage = 3 if is_stage3 else configured if type(configured) is int else 0
    reading.data_ranks = model.count("dp_world_size") or 1
    if sliced and len(mapping_of(model.entries.get("universal_checkpoint_info"))) < 2:
        raise _refusal(tag, "was joined from tensor-parallel slices without a record of how they were cut")
    names = [name for name, shape in shapes.items() if math.prod(shape)]
    tag.catalog.list_ahead(master_path(tag, name).parent for name in names)
    if absent := [path for name in names if not tag.holds(path := master_path(tag, name))]:
        message = f"{tag.path} lacks the weights of {listed(path.parent.name for path in absent)}, such as {absent[0]}."
        raise NotFoundError("missing_file", message, _CONVERT_AGAIN, absent[0])
    tensors = read_each(names, lambda name: _master(tag, name, None if sliced else shapes[name]))
    masters = dict(zip(names, tensors, strict=True))
    if model.entries["module"] is None:  # A pipeline keeps its modules in layer files, which are not copied.
        untrained = [name for m in models for name in (*m.frozen_shapes, *sorted(m.buffer_names or ()))]
        reading.log.note("The keys are those of the pipeline's layers.")
        return StateDict(masters, dict.fromkeys(masters, Role.TRAINED), list(dict.fromkeys(untrained)))
    if sliced and model.frozen_shapes and not reading.exclude_frozen:
        raise _refusal(tag, f"holds only slices of the frozen {listed(model.frozen_shapes, 3)}")
    if is_stage3:
        frozen: TensorMap = {}
        if not reading.exclude_frozen:
            ranks = files.of_mp_rank(0)
            frozen = frozen_parameters(model, ranks, reading.data_ranks, reading.log, trust=reading.trust_shards)
        return assemble(model, masters, frozen, reading.log)
    if not reading.trust_shards and not sliced:
        _require_agreement(masters, model, tag)
    return assemble(model, masters, None, reading.log)


def absent_state(files: TagFiles, models: Sequence[ModelStates]) -> Iterator[Entry]:
    """Yield an error if files are missing that only resuming needs."""
    tag, names = files.folder, (name for name, shape in trained_shapes(models).items() if math.prod(shape))
    wanted = [master_path(tag, name).with_name(moment) for name in names for moment in _MOMENTS]
    if absent := [path for path in (tag.path / PARAMETERS / _COMMON_STATE, *wanted) if not tag.holds(path)]:
        message = f"{tag.path} lacks {listed(map(tag.name_of, absent), 3)}, which resuming needs."
        yield Entry("error", "missing_file", message, _CONVERT_AGAIN, absent[0])


def _master(tag: Folder, name: str, shape: Shape | None) -> LazyTensor:
    """Stage 3 saves a flat tensor, and the other stages a dict. `shape` is None if only that of a slice is known."""
    path = master_path(tag, name)
    tree = read_torch_file(tag.catalog.file(path)).tree
    tensor = mapping_of(tree).get("param", tree)
    if not isinstance(tensor, LazyTensor):
        raise damaged(path, "holds no parameter")
    # The rows that only pad a vocabulary are gone.
    if shape is None or tensor.shape == shape or (mapping_of(tree).get("vocab_tensor") and len(tensor.shape) == 2):
        return tensor
    if tensor.shape == (math.prod(shape),):
        return Window(tensor, 0, shape)
    message = f"{path} holds a tensor of shape {list(tensor.shape)}, where the model has {list(shape)}."
    raise MismatchError("stale_shard", message, _CONVERT_AGAIN, path)


def _require_agreement(masters: TensorMap, model: ModelStates, tag: Folder) -> None:
    def compare(name: str) -> None:
        master, copy = masters[name], model.module.get(name)
        count = min(master.numel, _SAMPLE_ELEMENTS)
        if copy is not None and copy.shape == master.shape and not rounds_to(master, copy, 0, count):
            for tensor in (master, copy):  # Damage is the better explanation, if a CRC shows any.
                to_array(tensor)
            message = f"{master_path(tag, name)} and {model.path.name} are from different saves."
            raise MismatchError("stale_shard", message, STALE_FIX, master_path(tag, name))

    read_each(list(masters), compare)


def _refusal(tag: Folder, problem: str) -> CkptError:
    return UnsupportedError("unsupported", f"{tag.path} {problem}.", "Use the checkpoint it was made from.", tag.path)
