"""Mending a universal checkpoint. Below stage 3 its model file and its master weights can stand in for each other."""

from __future__ import annotations

import math
from pathlib import Path

from ckpttools.errors import DamagedError
from ckpttools.formats.salvage import TensorOutcome
from ckpttools.formats.torch_write import plan_torch_file
from ckpttools.formats.tree import mapping_of
from ckpttools.layouts.layout import Mending
from ckpttools.layouts.mending import add_mended, surveyed
from ckpttools.layouts.zero.files import TagFiles
from ckpttools.layouts.zero.states import model_states_in
from ckpttools.layouts.zero.universal import master_path, trained_shapes
from ckpttools.tensors.dtypes import FLOAT32
from ckpttools.tensors.lazy import LazyTensor, cast


def mend_universal(files: TagFiles, mending: Mending) -> bool:
    """Plan the model files and the master weights. Returns True if every weight is accounted for."""
    plan, first = mending.plan, len(mending.plan.tensors)
    surveys = {path: surveyed(path, mending) for path in files.shards}
    firsts = [surveys.get(ranks.model.get(0, Path())) for ranks in files.mp_ranks.values()]
    if not firsts or None in firsts:
        message = f"{files.path} has lost a model file, which alone lists the parameters."
        raise DamagedError("unrecoverable", message, "Copy it from the checkpoint that this was made from.", files.path)
    known = [survey for survey in firsts if survey]
    models = [model_states_in(survey.tree, survey.file.path, has_crcs=True) for survey in known]
    module = models[0].module if len(models) == 1 else {}
    refills = {}
    for name, shape in trained_shapes(models).items():
        copy = module[name] if name in module and module[name].shape == shape else None
        is_lost = copy is not None and bool(known[0].why_lost(known[0].tensors[f"module.{name}"]))
        master = _mend_master(files, name, None if is_lost else copy, mending) if math.prod(shape) else None
        if is_lost and copy is not None and master is not None and master.shape == shape:
            refills[f"module.{name}"] = cast(master, copy.dtype)
    for path, survey in surveys.items():
        if survey is None:
            plan.lost_files.append(path)
        else:
            add_mended(survey, mending, refills if survey is known[0] else {}, "the master weights")
    return all(surveys.values()) and all(outcome.status != "lost" for outcome in plan.tensors[first:])


def _mend_master(files: TagFiles, name: str, copy: LazyTensor | None, mending: Mending) -> LazyTensor | None:
    """Plan one parameter's file, and return its tensor if that is sound. `copy` is the model file's."""
    path, plan = master_path(files.folder, name), mending.plan
    survey = surveyed(path, mending) if files.folder.holds(path) else None
    if survey is not None and survey.tensors and not survey.lost_names():
        add_mended(survey, mending)
        plan.tensors[-1] = TensorOutcome(path, name, "exact", "", plan.tensors[-1].nbytes)
        return next(iter(survey.tensors.values()))
    if copy is None:
        plan.tensors.append(TensorOutcome(path, name, "lost", "its file is damaged, and has no second copy"))
        return None
    tensor, rest = cast(copy, FLOAT32), mapping_of(survey.tree) if survey else {}
    plan.files[mending.root.name_of(path)] = plan_torch_file(rest | {"param": tensor})
    is_exact = copy.dtype is FLOAT32
    plan.tensors.append(
        TensorOutcome(path, name, "exact" if is_exact else "reduced_precision", "from the module", tensor.nbytes)
    )
    plan.actions.append(f"Rebuilt {path} from the module in the model file.")
    return None
