"""Writes checkpoints with the rank and tensor counts of large trainings and tiny tensors, from one process."""

from __future__ import annotations

import gc
import io
import os
import pickle
import sys
from pathlib import Path

import torch
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

from benchmarks.make_zero import llama, model_states, save_rank

LLAMA_70B = llama(80, 8192, 28672, 128256)
GPUS_PER_NODE = 8


def saved(tree: object) -> bytes:
    torch.save(tree, buffer := io.BytesIO())
    return buffer.getvalue()


def write_fsdp(folder: Path, ranks: int) -> None:
    """The weights and Adam's two moments, cut by rows. Every rank's file is a link to the first one's."""
    parts = {("model", name): (2, 8)[: len(shape)] for name, shape in LLAMA_70B.items()}
    for (_, name), shape in list(parts.items()):
        parts |= {("optim", "state", name, moment): shape for moment in ("exp_avg", "exp_avg_sq")}
    chunks = [saved(torch.randn(shape)) for shape in parts.values()]
    (folder / "__0_0.distcp").write_bytes(b"".join(chunks))
    tensors, places = {}, {}
    for path, (rows, *rest) in parts.items():
        tensors[".".join(path)] = TensorStorageMetadata(TensorProperties(), torch.Size((rows * ranks, *rest)), [])
    for rank in range(ranks):
        file, offset = f"__{rank}_0.distcp", 0
        if rank:
            os.link(folder / "__0_0.distcp", folder / file)
        for (path, shape), chunk in zip(parts.items(), chunks, strict=True):
            # Each rank sends its own copy of every name, and so the pickle repeats them.
            name, corner = ".".join(path), (rank * shape[0], 0)[: len(shape)]
            tensors[name].chunks.append(ChunkStorageMetadata(torch.Size(corner), torch.Size(shape)))
            places[MetadataIndex(name, corner, rank)] = _StorageInfo(file, offset, len(chunk))
            offset += len(chunk)
    with open(folder / ".metadata", "wb") as index:
        pickle.dump(Metadata(tensors, {".".join(path): path for path in parts}, places, version="1.0.0"), index)


def write_zero3(folder: Path, ranks: int, names: list[str], *, link_model_files: bool = False, frozen: int = 0) -> None:
    """One element of each tensor on each rank. The files name each rank's GPU, as a training's do.

    The first `frozen` tensors are not trained, as under LoRA, and so lie in the model files.
    """
    (tag := folder / "global_step100").mkdir()
    (folder / "latest").write_text(tag.name)
    module = {name: torch.empty(0, dtype=torch.bfloat16) for name in names}
    shapes = [(name, torch.Size((ranks // 2, 2))) for name in names]
    states = model_states(module, dict(shapes[frozen:]), 3, ranks) | {"frozen_param_shapes": dict(shapes[:frozen])}
    values = torch.randn(ranks, len(names))
    device = ["cpu"]
    torch.serialization.register_package(0, lambda _: device[0], lambda *_: None)
    for rank in range(ranks):
        device[0] = f"cuda:{rank % GPUS_PER_NODE}"
        save_rank(tag, 3, rank, ranks, values[rank, frozen:].clone(), moments=True)
        states["frozen_param_fragments"] = {names[n]: values[rank, n : n + 1].clone() for n in range(frozen)}
        path = tag / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt"
        if not link_model_files:
            torch.save(states, path)
        elif rank:
            os.link(tag / "zero_pp_rank_0_mp_rank_00_model_states.pt", path)
        else:
            path.write_bytes(saved(states))


def main(kind: str, ranks: str, folder: str) -> None:
    gc.disable()
    torch.manual_seed(0)
    Path(folder).mkdir()
    if kind == "fsdp":
        write_fsdp(Path(folder), int(ranks))
    elif kind == "zero3":
        write_zero3(Path(folder), int(ranks), list(LLAMA_70B))
    elif kind == "zero3-frozen":
        write_zero3(Path(folder), int(ranks), list(LLAMA_70B), frozen=len(LLAMA_70B) - 1)
    else:
        names = [f"model.layers.{n // 750}.mlp.experts.{n % 750}.weight" for n in range(45_000)]
        write_zero3(Path(folder), int(ranks), names, link_model_files=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
