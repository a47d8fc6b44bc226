"""Writes `damaged`: the ZeRO-2 sample, with its model file cut short and a bit flipped in rank 1's master weights."""

import os
import shutil
from pathlib import Path

import torch

HERE = Path(__file__).resolve().parent

shutil.rmtree(HERE / "damaged", ignore_errors=True)
folder = shutil.copytree(HERE / "trainer-zero2", HERE / "damaged")
(folder / "model.safetensors").chmod(0o644)
shard = folder / "global_step20" / "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"
masters = torch.load(shard, weights_only=False)["optimizer_state_dict"]["single_partition_of_fp32_groups"]
data = bytearray(shard.read_bytes())
data[data.index(masters[-1].detach().numpy().tobytes())] ^= 1
shard.write_bytes(data)
os.truncate(folder / "model.safetensors", 9000)
