"""Run on two ranks: saves whose meaning does not show in the usual places, each with what the live model held."""

import sys
from pathlib import Path

import deepspeed
import peft
import torch
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

from tests.lora.runs import build, load, lora, save_base
from tests.training import toy

TOKENS = torch.arange(3, 15)[None]


def train(engine, loss, folder):
    for _ in range(3):
        engine.backward(loss(engine))
        engine.step()
    engine.save_checkpoint(folder / "checkpoint-3")


def with_adam(model):
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.05)
    config = {"train_micro_batch_size_per_gpu": 1} | toy.zero(2)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def optimizers(folder):
    muon = {"type": "Muon", "params": {"lr": 0.02, "torch_adam": True}}
    # With two matrices a rank's Muon state is as long as its slice, so the length does not betray it.
    for name, stage, matrices in (("muon-z1", 1, 3), ("muon-z2", 2, 3), ("muon-even", 2, 2), ("sgd", 2, 3)):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(matrices)), nn.LayerNorm(8))
        config = {"train_micro_batch_size_per_gpu": 1, "zero_allow_untested_optimizer": True} | toy.zero(stage)
        config["zero_optimization"]["reduce_scatter"] = False  # DeepSpeed's Muon needs whole gradients.
        if name == "sgd":
            choice = {"optimizer": torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), "config": config}
        else:
            choice = {"model_parameters": model.parameters(), "config": config | {"optimizer": muon}}
        engine = deepspeed.initialize(model=model, **choice)[0]
        train(engine, lambda engine: engine(torch.randn(4, 8))[:, 0].mean(), folder / name)
        if engine.global_rank == 0:
            torch.save(model.state_dict(), folder / name / "truth.pt")


class PolicyAndCritic(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.policy, self.reward = (peft.get_peft_model(load(base), lora()) for _ in range(2))

    def forward(self, input_ids):
        return self.policy(input_ids, labels=input_ids).loss + self.reward(input_ids).logits.abs().mean()


def adapters(folder):
    base = folder / "base"
    if torch.distributed.get_rank() == 0:
        save_base(build(), base)
    torch.distributed.barrier()

    pair = PolicyAndCritic(base)
    train(with_adam(pair), lambda engine: engine(TOKENS), folder / "pair")
    unfrozen = peft.get_peft_model(load(base), lora())
    unfrozen.base_model.model.model.norm.requires_grad_(True)
    train(with_adam(unfrozen), lambda engine: engine(TOKENS, labels=TOKENS).loss, folder / "unfrozen")

    if torch.distributed.get_rank() == 0:
        pair.policy.peft_config["default"].save_pretrained(folder / "pair/checkpoint-3")
        unfrozen.save_pretrained(folder / "unfrozen/checkpoint-3")
        for name, model in (("pair", pair.policy), ("unfrozen", unfrozen)):
            torch.save(model.eval()(TOKENS).logits.detach(), folder / name / "logits.pt")


def dtensors(folder):
    """Each rank saves its own part, as FSDP2 code does when it passes a sharded state dict to `torch.save`."""
    mesh = init_device_mesh("cpu", (2,))
    for name, last in (("dtensor-sound", 1.0), ("dtensor-nan", torch.nan)):
        weight = torch.randn(6, 4)
        weight[-1, -1] = last
        (folder / name).mkdir(exist_ok=True)
        state = {"proj.weight": distribute_tensor(weight, mesh, [Shard(0)])}
        torch.save(state, folder / name / f"rank{mesh.get_rank()}.pt")


if __name__ == "__main__":
    torch.compiler.set_stance("force_eager")  # Compiling Muon takes a minute.
    toy.prepare_cpu_ranks()
    for save in (optimizers, adapters, dtensors):
        save(Path(sys.argv[1]))
