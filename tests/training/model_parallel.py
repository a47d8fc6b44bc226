"""Run under torchrun on four ranks with a folder and case names: trains each, and saves what the live model held."""

import re
import sys
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.utils import groups, safe_get_full_fp32_param
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.training import toy


def tokens(shape, seed=0):
    return torch.randint(23, shape, generator=torch.Generator().manual_seed(seed))


def masters(module):
    state = module.state_dict(keep_vars=True)
    best = {name: safe_get_full_fp32_param(t) if t.requires_grad else t for name, t in state.items()}
    return {name: (t.float() if t.is_floating_point() else t).detach().clone() for name, t in best.items()}


def union(weights):
    by_rank = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, weights)
    return {name: tensor for own in reversed(by_rank) for name, tensor in own.items()}


class WithExperts(nn.Module):
    def __init__(self, expert_ranks):
        super().__init__()
        self.embed = nn.Embedding(23, 11)
        expert = nn.Sequential(nn.Linear(11, 7), nn.Linear(7, 11))
        expert[1].bias.requires_grad_(False)
        self.layers = nn.ModuleList(MoE(11, expert, count, ep_size=expert_ranks) for count in (4, 8))

    def forward(self, ids):
        hidden = self.embed(ids)
        for layer in self.layers:
            hidden = hidden + layer(hidden)[0]
        return hidden.float().square().mean()


def experts(folder, expert_ranks, **config):
    model = WithExperts(expert_ranks)
    own = {"params": [p for p in model.parameters() if p.requires_grad], "name": "all"}
    optimizer = torch.optim.AdamW(split_params_into_different_moe_groups_for_optimizer(own))
    config = toy.base_config(4) | toy.zero(2) | toy.BF16 | config
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    for step in range(3):
        engine.backward(engine(tokens((3, 16), 4 * step + dist.get_rank())))
        engine.step()
    engine.save_checkpoint(folder)
    rank = groups._get_expert_parallel_rank(f"ep_size_{expert_ranks}")

    def numbered_globally(match):
        return f"{match[1]}{rank * model.layers[int(match[2])].num_local_experts + int(match[3])}."

    pattern = re.compile(r"(layers\.(\d)\..*deepspeed_experts\.)(\d+)\.")
    return union({pattern.sub(numbered_globally, name): tensor for name, tensor in masters(model).items()})


def frozen_linear():
    return nn.Linear(11, 11).requires_grad_(False)


class Shifted(nn.Linear):
    def __init__(self):
        super().__init__(11, 11)
        self.register_buffer("shift", torch.arange(11.0))

    def forward(self, hidden):
        return super().forward(hidden) + self.shift.to(hidden.dtype)


def pipeline(folder):
    layers = [
        TiedLayerSpec("embed", nn.Embedding, 23, 11),
        LayerSpec(Shifted),
        frozen_linear(),
        torch.tanh,
        LayerSpec(nn.Linear, 11, 11),
        TiedLayerSpec("embed", nn.Embedding, 23, 11, forward_fn=lambda own, hidden: hidden @ own.weight.t()),
    ]
    model = PipelineModule(layers, 2, loss_fn=nn.CrossEntropyLoss(), partition_method="uniform")
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    config = toy.base_config(2) | toy.zero(1) | toy.FP16
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    if (folder / "latest").exists():
        engine.load_checkpoint(folder)
    else:
        for step in range(3):
            engine.train_batch(iter([(tokens((6,), step), tokens((6,), step + 9))]))
        engine.save_checkpoint(folder)
    return union(masters(model))


def auto_tp(folder):
    sizes = {"hidden_size": 16, "intermediate_size": 22, "num_hidden_layers": 1, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=23, attention_bias=True, **sizes))
    config = toy.base_config(2) | toy.zero(2) | {"tensor_parallel": {"autotp_size": 2}}
    config["optimizer"] = {"type": "AdamW", "params": {"torch_adam": True}}
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
    for step in range(3):
        engine.backward(engine(tokens((6, 5), step), labels=tokens((6, 5), step)).loss)
        engine.step()
    engine.save_checkpoint(folder)
    return engine._consolidated_16bit_state_dict()


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(23, 11)
        self.up = nn.Linear(11, 18)
        self.down = nn.Linear(18, 11)
        self.tiny = nn.Parameter(torch.ones(1))
        self.register_buffer("ids", torch.tensor([2**53 + 1]))
        self.register_buffer("table", torch.arange(12.0).reshape(3, 4).t())

    def forward(self, ids):
        return (self.down(self.up(self.embed(ids))) * self.tiny).square().mean()


def fsdp(folder, tensor_ranks):
    model = Plain()
    mesh = init_device_mesh("cpu", (4 // tensor_ranks, tensor_ranks), mesh_dim_names=("data", "tensor"))
    if tensor_ranks > 1:
        parallelize_module(model, mesh["tensor"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    fully_shard(model, mesh=mesh["data"])
    optimizer = torch.optim.AdamW(model.parameters())
    model(tokens((6,))).backward()
    optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    if tensor_ranks > 1:  # As torchtitan saves: the model at the top.
        dcp.save(weights | {"optimizer": moments}, checkpoint_id=folder)
    else:
        dcp.save({"app": {"model": weights, "optim": moments}, "step": 1}, checkpoint_id=folder)
    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))


CASES = {
    "moe": lambda folder: experts(folder, 4),
    "moe-replicated": lambda folder: experts(folder, 2),
    "pipeline": pipeline,
    "auto-tp": auto_tp,
    "fsdp": lambda folder: fsdp(folder, 1),
    "fsdp-2d": lambda folder: fsdp(folder, 2),
}

if __name__ == "__main__":
    toy.prepare_cpu_ranks()
    for case in sys.argv[2:]:
        # DeepSpeed keeps its process groups in module variables.
        groups.mpu = None
        torch.manual_seed(0)
        weights = CASES[case](Path(sys.argv[1], case))
        if dist.get_rank() == 0:
            torch.save(weights, Path(sys.argv[1], f"{case}.pt"))
    dist.barrier()
