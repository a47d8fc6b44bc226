"""Run under torchrun on four ranks: saves small models as verl, DCP's safetensors writers and ZeRO on NVMe do.

verl's checkpoint manager saves each rank's `state_dict()` with `torch.save`, and so does `save_like_verl`.
"""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import peft
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from deepspeed.checkpoint import ds_to_universal
from deepspeed.runtime.swap_tensor import optimizer_utils, partitioned_optimizer_swapper
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import ckpttools
from tests.forms.support import TOKENS, UNEVEN, UNIVERSAL_TAG
from tests.lora.runs import build, make_tokenizer, shake
from tests.training import toy
from tests.training.data_parallel import live_weights

EXPERTS = {"moe_intermediate_size": 12, "num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 2}


def whole(value):
    return value.full_tensor() if isinstance(value, DTensor) else value


def save_truth(folder, model):
    with torch.no_grad():
        logits = model(TOKENS).logits if hasattr(model, "config") else None
    if dist.get_rank() == 0:
        folder.mkdir(parents=True, exist_ok=True)
        torch.save({"weights": model.state_dict(), "logits": logits}, folder / "truth.pt")


def save_like_verl(actor, state, config=None, optimizer=None):
    actor.mkdir(parents=True, exist_ok=True)
    name = f"world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt"
    torch.save(state, actor / f"model_{name}")
    if optimizer is not None:
        torch.save(optimizer.state_dict(), actor / f"optim_{name}")
        extra = {"lr_scheduler": {"last_epoch": 1}, "rng": {"cpu": torch.get_rng_state()}}
        torch.save(extra, actor / f"extra_state_{name}")
    if dist.get_rank() == 0 and config is not None:
        config.architectures = [type(config).__name__.replace("Config", "ForCausalLM")]
        config.save_pretrained(actor / "huggingface")
        make_tokenizer().save_pretrained(actor / "huggingface")
        (actor / "fsdp_config.json").write_text(json.dumps({"FSDP_version": 2, "world_size": dist.get_world_size()}))


def stepped(model):
    """Return an optimizer that has moments, and has left the weights as they were."""
    optimizer = torch.optim.Adam(model.parameters(), lr=0)
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    return optimizer


def fsdp2(folder, model, mesh, **options):
    save_truth(folder, model)
    fully_shard(model, mesh=mesh, **options)
    optimizer = stepped(model) if hasattr(model, "config") else None
    save_like_verl(folder / "actor", model.state_dict(), getattr(model, "config", None), optimizer)
    return optimizer


def fsdp1(folder, mesh):
    save_truth(folder, model := build(sizes=UNEVEN))
    wrapped = FullyShardedDataParallel(model, device_mesh=mesh, device_id=torch.device("cpu"))
    with FullyShardedDataParallel.state_dict_type(wrapped, StateDictType.SHARDED_STATE_DICT):
        save_like_verl(folder / "actor", wrapped.state_dict(), model.config)


def lora(folder, model, mesh, **targets):
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=6, task_type="CAUSAL_LM", **targets))
    shake(parameter for parameter in model.parameters() if parameter.requires_grad)
    save_truth(folder, model)
    fully_shard(model, mesh=mesh)
    save_like_verl(folder / "actor", state := model.state_dict(), model.config)
    save_like_verl(folder / "only", {key: value for key, value in state.items() if "lora_" in key}, model.config)
    for name in ("actor", "only") if dist.get_rank() == 0 else ():
        (folder / name / "lora_train_meta.json").write_text('{"r": 2, "lora_alpha": 6, "task_type": "CAUSAL_LM"}')


def verl_cases(root, line, square):
    fsdp2(root / "tied", build(sizes=UNEVEN, tie_word_embeddings=True), line)
    fsdp2(root / "hsdp", build(sizes=UNEVEN), square)
    fsdp2(root / "columns", build(), line, shard_placement_fn=lambda parameter: Shard(parameter.dim() - 1))
    small = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 5))
    fsdp2(root / "empty", small, line)
    fsdp1(root / "fsdp1", line)
    fsdp1(root / "sharded-tensor", None)
    lora(root / "lora", build(), line, target_modules="all-linear")
    fused = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    experts = build("Qwen3MoeForCausalLM", **EXPERTS)
    lora(root / "lora-experts", experts, line, target_modules=["q_proj"], target_parameters=fused)

    torch.manual_seed(0)
    save_truth(root / "strided", model := torch.nn.Sequential(torch.nn.Linear(4, 12), torch.nn.Linear(12, 4)))
    parallelize_module(model, square["fsdp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    save_like_verl(root / "strided" / "actor", fully_shard(model, mesh=square["ddp"]).state_dict())
    save_like_verl(root / "partial" / "actor", {"w": DTensor.from_local(torch.ones(4), line, [Partial()])})
    # Experts are divided among the rows of ranks, and the DTensors know only of the cut within a row.
    own = torch.full((4, 2), float(square.get_local_rank("ddp")))
    save_like_verl(root / "hidden-split" / "actor", {"w": distribute_tensor(own, square["fsdp"], [Shard(0)])})


def dcp_cases(root, line):
    optimizer = fsdp2(root / "dcp", model := build(sizes=UNEVEN), line)
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=root / "dcp" / "torch")
    writer = dcp.FileSystemWriter(root / "dcp" / "safetensors", serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save({"model": weights, "step": 3}, storage_writer=writer)
    parts = {name: 1 + ("layers" in name) for name in weights}
    folder = str(root / "dcp" / "step-3" / "sharded")
    dcp.save(weights, storage_writer=dcp.HuggingFaceStorageWriter(folder, parts, save_distributed=True))


class PlainFiles:
    """What DeepSpeed's swapper needs of libaio, which few machines have."""

    def __init__(self, **_):
        self.pending, self.pinned = 0, {}

    def async_pread(self, buffer, path, offset):
        data = bytearray(Path(path).read_bytes()[: buffer.nbytes])
        buffer.data.view(torch.uint8)[: len(data)] = torch.frombuffer(data, dtype=torch.uint8)
        self.pending += 1
        return 0

    def async_pwrite(self, buffer, path, offset):
        Path(path).write_bytes(buffer.detach().view(torch.uint8).numpy().tobytes())
        self.pending += 1
        return 0

    def wait(self):
        done, self.pending = self.pending, 0
        return done

    def is_pinned(self, tensor):
        return tensor.untyped_storage().data_ptr() in self.pinned

    def new_cpu_locked_tensor(self, count, example):
        tensor = torch.empty(count, dtype=example.dtype)
        return self.pinned.setdefault(tensor.data_ptr(), tensor)

    def free_cpu_locked_tensor(self, tensor):
        del self.pinned[tensor.data_ptr()]


class Toy(toy.Toy):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(1))  # `ds_to_universal` fails on a parameter without dimensions.


def deepspeed_cases(root):
    """On NVMe the first group is large enough to be swapped, and the second stays in the optimizer files."""
    toy.prepare_cpu_ranks()
    toy.Toy, optimizer_utils.MIN_AIO_BYTES = Toy, 256
    aio = SimpleNamespace(aio_handle=PlainFiles)
    partitioned_optimizer_swapper.AsyncIOBuilder = lambda: SimpleNamespace(load=lambda: aio)
    offload = {"device": "nvme", "nvme_path": str(root / "swap"), "buffer_count": 6}
    toy.CASES["nvme"] = toy.zero(3, offload_optimizer=offload) | toy.BF16 | {"aio": {"block_size": 256}}
    for case in ("nvme", "z2-fp16", "z3-bf16"):
        engine = toy.start(case)
        for _ in range(3):
            toy.step(engine)
        engine.save_checkpoint(root / case / "checkpoint")
        weights = live_weights(engine)
        if dist.get_rank() == 0:
            torch.save({"weights": weights}, root / case / "truth.pt")
        if dist.get_rank() == 0 and case != "nvme":
            to_universal(root / case / "checkpoint" / "global_step3", root / case / "universal" / UNIVERSAL_TAG)


def to_universal(tag, output):
    switches = {"keep_temp_folder": False, "strict": True, "inject_missing_state": False}
    workers = {"num_extract_workers": 1, "num_merge_workers": 1}
    ds_to_universal.main(SimpleNamespace(input_folder=str(tag), output_folder=str(output), **switches, **workers))


def load_repaired(actor, truth, square):
    """Load each rank's files as verl does, and make sure that training can go on from them."""
    model = fully_shard(build(sizes=UNEVEN, seed=1), mesh=square)
    optimizer, name = stepped(model), f"world_size_4_rank_{dist.get_rank()}.pt"
    model.load_state_dict(saved := torch.load(actor / f"model_{name}", weights_only=False))
    optimizer.load_state_dict(torch.load(actor / f"optim_{name}", weights_only=False))
    # Gathering the file's own DTensors uses the process groups that they name.
    assert all(torch.equal(whole(saved[key]), tensor) for key, tensor in truth.items())
    optimizer.step()
    assert all(torch.equal(whole(tensor), truth[key]) for key, tensor in model.state_dict().items())


def repaired_case(root, square):
    dist.barrier()
    if dist.get_rank() == 0:
        broken = shutil.copytree(root / "hsdp" / "actor", root / "broken")
        for path in broken.glob("*_rank_1.pt"):
            path.unlink()
        ckpttools.repair(broken, root / "repaired")
    dist.barrier()
    load_repaired(root / "repaired", torch.load(root / "hsdp" / "truth.pt")["weights"], square)
    (root / f"resumed-{dist.get_rank()}").touch()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    top = Path(sys.argv[1])
    one_axis = init_device_mesh("cpu", (4,), mesh_dim_names=("fsdp",))
    two_axes = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ddp", "fsdp"))
    verl_cases(top, one_axis, two_axes)
    dcp_cases(top, one_axis)
    repaired_case(top, two_axes)
    deepspeed_cases(top)
    dist.barrier()
    dist.destroy_process_group()
