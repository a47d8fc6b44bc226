"""Expert parallelism: each expert has a file of its own, and its master weights lie with a subset of the ranks."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from ckpttools.errors import NotFoundError, UnsupportedError, damaged
from ckpttools.formats.tree import mapping_of
from ckpttools.layouts.single_file import read_single_file
from ckpttools.layouts.zero.consolidate import Reading, checked_masters, checked_ranks, consolidate, is_unsharded
from ckpttools.layouts.zero.files import TagFiles
from ckpttools.layouts.zero.flat_groups import group_from_shapes, paddings_of, pieces_of
from ckpttools.layouts.zero.state_dict import StateDict, assemble
from ckpttools.layouts.zero.states import ModelStates, Partitioning, Shapes, shapes_of
from ckpttools.tensors.many_files import read_each
from ckpttools.wording import listed

_EXPERT_KEY = re.compile(r"(?P<layer>.*deepspeed_experts\.)(?P<number>\d+)(?P<rest>\..+)")


def merge_experts(files: TagFiles, model: ModelStates, reading: Reading) -> StateDict:
    """Join the experts into one state dict. Its keys carry global expert numbers, as they do on one rank."""
    ranks = files.of_mp_rank(0)
    if model.entries.get("ds_autoep_layers") or len(files.mp_ranks) > 1 or model.entries["module"] is None:
        raise _refusal(files, "uses AutoEP, or experts together with tensor or pipeline parallelism")
    saved = read_each(
        _expert_files(files, model), lambda path: read_single_file(files.folder.file(path.name), reading.log)
    )
    experts = {name: tensor for expert in saved for name, tensor in expert.tensors.items()}
    model = replace(model, module=model.module | experts)
    if is_unsharded(ranks, model):
        if model.is_half_precision:
            raise _refusal(files, "is from stage 0 in half precision, which saves its master weights without names")
        return consolidate(ranks, model, reading)
    shards, layout = checked_ranks(ranks, model, reading)
    listing = model.entries.get("param_shapes")
    if shards[0].partitioning is not Partitioning.BY_GROUP or not isinstance(listing, list):
        raise _refusal(files, "does not list the parameters of each group")
    per_layer = Counter(
        layer for layer, _ in {m.group("layer", "number") for m in map(_EXPERT_KEY.fullmatch, experts) if m}
    )
    consecutive = mapping_of(model.entries.get("ds_config")).get("use_data_before_expert_parallelism")
    if len(listing) != len(shards[0].masters):
        raise damaged(model.path, f"lists other parameter groups than {shards[0].path.name}")
    groups = []
    for index, (shapes, sharers) in enumerate(zip(listing, shards[0].partition_counts, strict=False)):
        size = len(shards) // sharers
        for rank in range(size):
            holders = shards[rank * sharers : (rank + 1) * sharers] if consecutive else shards[rank::size]
            named = _with_global_numbers(shapes_of(shapes, model.path), rank, size, per_layer, files)
            groups.append(group_from_shapes(pieces_of(holders, index), named, paddings_of(layout, index), model.path))
    return assemble(model, checked_masters(groups, model, reading), None, reading.log)


def _expert_files(files: TagFiles, model: ModelStates) -> list[Path]:
    counts = model.entries.get("num_experts")
    # The first releases put an expert of every layer in one file.
    by_layer = dict(enumerate(counts)) if isinstance(counts, list) else {None: counts}
    if any(layer is None for layer, _ in files.experts) and isinstance(counts, list):
        by_layer = {None: max(counts)}
    if not all(type(count) is int and count < 1 << 20 for count in by_layer.values()):
        raise damaged(model.path, "does not say how many experts there are")
    paths = [
        files.path / f"{'' if layer is None else f'layer_{layer}_'}expert_{expert}_mp_rank_00_model_states.pt"
        for layer, count in by_layer.items()
        for expert in range(count or 0)
    ]
    present = set(files.experts.values())
    if missing := [path for path in paths if path not in present]:
        message = f"{files.path} lacks {len(missing)} of its {len(paths)} experts: {listed(p.name for p in missing)}."
        raise NotFoundError("missing_rank", message, "Gather every node's files in this folder.", missing[0])
    return paths


def _with_global_numbers(shapes: Shapes, rank: int, size: int, per_layer: Counter[str], files: TagFiles) -> Shapes:
    named = {}
    for name, shape in shapes.items():
        match = _EXPERT_KEY.fullmatch(name)
        if match is None and size > 1:
            raise _refusal(files, f"divides {name!r} among the ranks, and it is none of DeepSpeed's experts")
        if match is not None:
            name = f"{match['layer']}{rank * (per_layer[match['layer']] // size) + int(match['number'])}{match['rest']}"
        named[name] = shape
    return named


def _refusal(files: TagFiles, why: str) -> UnsupportedError:
    message = f"{files.path} is an expert-parallel (MoE) checkpoint that {why}; it cannot be merged exactly."
    return UnsupportedError("unsupported", message, "Convert it with the training framework's own tool.", files.path)
