"""A model with every awkward feature, and the DeepSpeed set-ups that the tests train it under."""

import deepspeed
import torch
from torch import nn

GLOBAL_BATCH = 12
SMALL_BUCKETS = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 6}}
BF16 = {"bf16": {"enabled": True}}


def zero(stage, **options):
    return {"zero_optimization": {"stage": stage, **SMALL_BUCKETS, **options}}


CASES = {
    "z0-fp32": zero(0),
    "z0-fp16": zero(0) | FP16,
    "z1-bf16": zero(1) | BF16,
    "z1-bf16-optimizer": zero(1) | BF16 | {"data_types": {"grad_accum_dtype": "fp32"}},
    "z2-fp32": zero(2),
    "z2-fp16": zero(2) | FP16,
    "z2-fp32-round-robin": zero(2, round_robin_gradients=True),
    "z2-bf16-aligned": zero(2, parameter_alignment=True) | BF16,
    "z2-bf16-offload": zero(2, offload_optimizer={"device": "cpu"}) | BF16,
    "z2-fp16-elastic": zero(2, elastic_checkpoint=True) | FP16,
    "z3-fp32": zero(3),
    "z3-bf16": zero(3) | BF16,
    "z3-fp32-sub-groups": zero(3, sub_group_size=60),
    "z3-fp16-offload": zero(3, offload_optimizer={"device": "cpu"}, offload_param={"device": "cpu"}) | FP16,
}


class Toy(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.embed = nn.Embedding(23, 11)
        self.frozen = nn.Linear(11, 11).requires_grad_(False)
        self.up = nn.Linear(11, 17)
        self.down = nn.Linear(17, 11)
        self.norm = nn.LayerNorm(11)
        self.head = nn.Linear(11, 23, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("ids", torch.tensor([2**53 + 1, -3]))
        self.register_buffer("mask", torch.tensor([True, False]))
        self.register_buffer("table", torch.arange(12.0).reshape(3, 4).t())

    def forward(self, tokens):
        hidden = self.frozen(self.embed(tokens))
        hidden = self.norm(hidden + self.down(torch.tanh(self.up(hidden)))) * self.gain
        return nn.functional.cross_entropy(self.head(hidden).float(), (tokens * 7 + 1) % 23)


def prepare_cpu_ranks():
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    # Plain gloo, rather than an extension that takes minutes to compile.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")


def base_config(data_ranks):
    return {
        "train_micro_batch_size_per_gpu": GLOBAL_BATCH // data_ranks,
        "zero_force_ds_cpu_optimizer": False,
        "gradient_clipping": 0.0,
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.02, "warmup_num_steps": 8}},
    }


def start(case, seed=0):
    torch.manual_seed(seed)
    model = Toy()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": [p for p in trained if p.dim() > 1]}, {"params": [p for p in trained if p.dim() < 2]}]
    if "elastic" in case:  # DeepSpeed loads such checkpoints only if the groups count steps, as its fused Adam's do.
        groups = [group | {"step": 0} for group in groups]
    config = base_config(torch.distributed.get_world_size()) | CASES[case]
    return deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups), config=config)[0]


def step(engine):
    """One step on a batch that depends on the step alone. Returns the mean loss of all ranks."""
    tokens = torch.randint(23, (GLOBAL_BATCH,), generator=torch.Generator().manual_seed(engine.global_steps))
    loss = engine(tokens.chunk(engine.world_size)[engine.global_rank])
    engine.backward(loss)
    engine.step()
    total = loss.detach().clone()
    torch.distributed.all_reduce(total)
    return total.item() / engine.world_size
