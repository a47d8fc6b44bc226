"""Run under torchrun: real FSDP or real DeepSpeed saves a Llama-shaped model of the given size."""

from __future__ import annotations

import sys
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from benchmarks.make_zero import MODELS, weights


def save_fsdp(folder: Path, model: str) -> None:
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    state = {}
    for name, (rows, *rest) in MODELS[model]().items():
        shape = torch.Size((rows // mesh.size(), *rest))
        state[name] = DTensor.from_local(weights(shape.numel(), dist.get_rank()).view(shape), mesh, [Shard(0)])
    dcp.save({"model": state}, checkpoint_id=folder)


def save_zero2(folder: Path, model: str) -> None:
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")
    module = torch.nn.Module()
    module.weights = torch.nn.ParameterList(weights(s.numel(), 0).view(s) for s in MODELS[model]().values())
    module.forward = lambda: sum(parameter.square().sum() for parameter in module.weights)
    zero = {"stage": 2, "reduce_bucket_size": 10**7}
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "zero_optimization": zero}
    engine = deepspeed.initialize(model=module, optimizer=torch.optim.AdamW(module.parameters()), config=config)[0]
    engine.backward(engine())
    engine.step()
    engine.save_checkpoint(folder)


if __name__ == "__main__":
    {"fsdp": save_fsdp, "zero2": save_zero2}[sys.argv[1]](Path(sys.argv[2]), sys.argv[3])
