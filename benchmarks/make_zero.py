"""Writes a large ZeRO checkpoint with `torch.save`, in the layout of current DeepSpeed, without training anything."""

from __future__ import annotations

import argparse
import math
from collections import OrderedDict
from pathlib import Path

import deepspeed
import torch
from deepspeed.runtime.fp16.loss_scaler import LossScaler
from deepspeed.runtime.zero.config import ZeroStageEnum

Shapes = dict[str, torch.Size]


def llama(layers: int, hidden: int, inner: int, vocabulary: int) -> Shapes:
    block = {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (hidden // 8, hidden),
        "self_attn.v_proj": (hidden // 8, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    shapes = {"model.embed_tokens": (vocabulary, hidden)}
    shapes |= {f"model.layers.{layer}.{name}": shape for layer in range(layers) for name, shape in block.items()}
    shapes |= {"model.norm": (hidden,), "lm_head": (vocabulary, hidden)}
    return {f"{name}.weight": torch.Size(shape) for name, shape in shapes.items()}


MODELS = {
    "1.1b": lambda: llama(22, 2048, 5632, 32000),
    "2b": lambda: llama(44, 2048, 5632, 32000),
    "110m": lambda: llama(10, 768, 2048, 32000),
    "one-2gb-tensor": lambda: {"weight": torch.Size((250_000, 2000))},
    "50000-tensors": lambda: {f"layers.{index}.weight": torch.Size((150, 147)) for index in range(50_000)},
    "5000-tensors": lambda: {f"layers.{index}.weight": torch.Size((150, 147)) for index in range(5_000)},
}


def weights(count: int, seed: int) -> torch.Tensor:
    """A random run of prime length, repeated: quick to make, and any misplaced piece still shows."""
    period = torch.randn(1_000_003, generator=torch.Generator().manual_seed(seed)) * 0.02
    return period.repeat(count // len(period) + 1)[:count].clone()


def save_rank(folder: Path, stage: int, rank: int, ranks: int, master: torch.Tensor, moments: bool) -> None:
    state = {"step": torch.tensor(100.0)}
    if moments:
        state |= {"exp_avg": master * 0.1, "exp_avg_sq": master * master}
    inner = {"state": {0: state}, "param_groups": [{"lr": 1e-4, "params": [0]}]}
    shard = {"zero_stage": ZeroStageEnum(stage), "loss_scaler": LossScaler(1.0), "dynamic_loss_scale": False}
    if stage == 3:
        shard |= {"partition_count": ranks, "optimizer_state_dict": inner, "fp32_flat_groups": [master]}
    else:
        shard |= {"partition_count": [ranks], "base_optimizer_state": inner, "group_paddings": [0]}
        shard |= {"single_partition_of_fp32_groups": [master]}
    tree = {"optimizer_state_dict": shard, "ds_config": {}, "ds_version": deepspeed.__version__}
    torch.save(tree, folder / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")


def model_states(module: dict[str, torch.Tensor], shapes: Shapes, stage: int, ranks: int) -> dict[str, object]:
    return {
        "module": OrderedDict(module),
        "buffer_names": [],
        "optimizer": None,
        "param_shapes": [OrderedDict(shapes)],
        "frozen_param_shapes": OrderedDict(),
        "shared_params": {},
        "frozen_param_fragments": OrderedDict(),
        "global_steps": 100,
        "dp_world_size": ranks,
        "mp_world_size": 1,
        "ds_config": {"bf16": {"enabled": True}, "zero_optimization": {"stage": stage}},
        "ds_version": deepspeed.__version__,
    }


def write_stage3(folder: Path, shapes: Shapes, ranks: int, moments: bool) -> None:
    length = sum(math.ceil(shape.numel() / ranks) for shape in shapes.values())
    states = model_states({name: torch.empty(0, dtype=torch.bfloat16) for name in shapes}, shapes, 3, ranks)
    for rank in range(ranks):
        save_rank(folder, 3, rank, ranks, weights(length, rank), moments)
        torch.save(states, folder / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")


def write_stage2(folder: Path, shapes: Shapes, ranks: int, moments: bool) -> None:
    total = sum(shape.numel() for shape in shapes.values())
    share = 2 * math.ceil(total / (2 * ranks))
    flat = torch.zeros(share * ranks, dtype=torch.bfloat16)
    for rank in range(ranks):
        master = weights(min(share, total - rank * share), rank)
        flat[rank * share : rank * share + len(master)] = master
        save_rank(folder, 2, rank, ranks, master, moments)
    views = flat[:total].split([shape.numel() for shape in shapes.values()])
    module = {name: view.view(shape) for (name, shape), view in zip(shapes.items(), views, strict=True)}
    torch.save(model_states(module, shapes, 2, ranks), folder / "mp_rank_00_model_states.pt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("stage", type=int, choices=(2, 3))
    parser.add_argument("ranks", type=int)
    parser.add_argument("--no-moments", action="store_true", help="a third of the size; no converter reads them")
    args = parser.parse_args()
    (args.folder / "global_step100").mkdir(parents=True, exist_ok=True)
    write = write_stage3 if args.stage == 3 else write_stage2
    write(args.folder / "global_step100", MODELS[args.model](), args.ranks, not args.no_moments)
    (args.folder / "latest").write_text("global_step100")


if __name__ == "__main__":
    main()
