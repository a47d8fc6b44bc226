"""Run under torchrun: Megatron-Core, or FSDP2 in verl's way, saves a Llama of 1.1B parameters with random weights."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks.make_zero import weights
from tests.lora.runs import make_tokenizer
from tests.trainers import megatron_run

CONFIG = transformers.LlamaConfig(
    architectures=["LlamaForCausalLM"],
    vocab_size=32_000,
    hidden_size=2048,
    intermediate_size=5632,
    num_hidden_layers=22,
    num_attention_heads=32,
    num_key_value_heads=4,
    rms_norm_eps=1e-5,
)


def fill(tensors: Iterable[torch.Tensor]) -> None:
    for number, tensor in enumerate(tensors):
        tensor.copy_(weights(tensor.numel(), 1000 * dist.get_rank() + number).view(tensor.shape))


def save_megatron(folder: Path) -> None:
    """In bf16, with the ranks as tensor-parallel ones."""
    from megatron.core import dist_checkpointing

    megatron_run.without_cuda()
    settings = megatron_run.LLAMA | {
        "num_layers": CONFIG.num_hidden_layers,
        "hidden_size": CONFIG.hidden_size,
        "ffn_hidden_size": CONFIG.intermediate_size,
        "num_attention_heads": CONFIG.num_attention_heads,
        "num_query_groups": CONFIG.num_key_value_heads,
        "rotary_base": 10_000,
        "params_dtype": torch.bfloat16,
        "perform_initialization": False,
    }
    with mock.patch.multiple(megatron_run, VOCAB=CONFIG.vocab_size, PADDED=CONFIG.vocab_size):
        (model,), args = megatron_run.build(settings, megatron_run.split(tp=dist.get_world_size()))
    fill(parameter.data for parameter in model.bfloat16().parameters())
    (save := folder / "iter_0000010").mkdir(parents=True, exist_ok=True)
    dist.barrier()
    dist_checkpointing.save({"args": args, "checkpoint_version": 3.0, **megatron_run.sharded([model])}, save)
    if dist.get_rank() == 0:
        CONFIG.save_pretrained(folder / "config")


def save_verl(folder: Path) -> None:
    """In fp32, as verl's actor keeps its weights."""
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(CONFIG)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("fsdp",))
    state = fully_shard(model, mesh=mesh).to_empty(device="cpu").state_dict()
    fill(tensor.to_local() for tensor in state.values())
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(state, folder / f"model_world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt")
    if dist.get_rank() == 0:
        CONFIG.save_pretrained(folder / "huggingface")
        make_tokenizer().save_pretrained(folder / "huggingface")
        (folder / "fsdp_config.json").write_text(json.dumps({"FSDP_version": 2, "world_size": dist.get_world_size()}))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    {"megatron": save_megatron, "verl": save_verl}[sys.argv[1]](Path(sys.argv[2]))
    dist.barrier()
    dist.destroy_process_group()
