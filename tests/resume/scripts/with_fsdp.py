"""Real FSDP, under Trainer (`--loop trainer`) or in an Accelerate loop with a bf16 policy of its own."""

import os
import sys

import accelerate
import torch
from accelerate import state
from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy

import toy

options = toy.arguments("--loop", "--state", "--resume", "--version", "--device", "--mixed")
ranks, kind = int(os.environ["WORLD_SIZE"]), options.state or "SHARDED_STATE_DICT"
version, is_on_cpu = int(options.version or 2), options.device != "cuda"
# NCCL lets no two ranks share a GPU.
torch.distributed.init_process_group("gloo" if is_on_cpu or ranks > torch.cuda.device_count() else "nccl")
own_init = state.AcceleratorState.__init__


def init_with_fsdp(self, *args, fsdp_plugin=None, **kwargs):
    """Accelerate keeps FSDP for accelerators."""
    own_init(self, *args, **kwargs)
    if fsdp_plugin is not None:
        # FSDP1 takes "cpu:0" for another device.
        state.PartialState._shared_state["device"] = self.device = torch.device("cpu")
        state.PartialState._shared_state["distributed_type"] = state.DistributedType.FSDP
        vars(self).update(distributed_type=state.DistributedType.FSDP, fsdp_plugin=fsdp_plugin)


if is_on_cpu:
    state.AcceleratorState.__init__ = init_with_fsdp
toy.total = lambda tensors: sum(whole(tensor.detach()).double().abs().sum().item() for tensor in tensors)
model = toy.Larger(options)


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


if options.loop == "trainer":
    import transformers

    class Steps(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            toy.LOG.row.clear()

        def on_step_end(self, args, state, control, **_):
            toy.LOG.write(options.output_dir, state.global_step, partitioned=version == 1)

    args = transformers.TrainingArguments(
        options.output_dir,
        max_steps=options.stop,
        learning_rate=toy.RATE,
        per_device_train_batch_size=toy.BATCH // 2,
        save_steps=toy.SAVE_EVERY,
        optim="adamw_torch",  # The fused one fails under FSDP1's loss scaler.
        report_to=[],
        disable_tqdm=True,
        use_cpu=is_on_cpu,
        fsdp=True,
        fsdp_config={
            "version": version,
            "sync_module_states": not is_on_cpu,
            "state_dict_type": kind,
            "auto_wrap_policy": "NO_WRAP",
        },
        **({options.mixed: True} if options.mixed else {}),
    )
    transformers.Trainer(model=model, args=args, train_dataset=toy.samples(), callbacks=[Steps()]).train()
else:
    policy = (MixedPrecision if version == 1 else MixedPrecisionPolicy)(torch.bfloat16)
    plugin = accelerate.FullyShardedDataParallelPlugin(
        version, mixed_precision_policy=policy, state_dict_type=kind, use_orig_params=version == 1 or None
    )
    accelerator = accelerate.Accelerator(cpu=is_on_cpu, fsdp_plugin=plugin)
    optimizer = torch.optim.AdamW(model.parameters(), toy.RATE)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda count: 1 - count / (toy.STEPS * ranks))
    loader = torch.utils.data.DataLoader(toy.samples(), toy.BATCH // ranks)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    step = int(options.resume.rpartition("_")[2]) if options.resume else 0
    if step:
        accelerator.load_state(options.resume)
        toy.LOG.row.clear()
    for batch in accelerator.skip_first_batches(loader, step):
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        step += 1
        toy.LOG.write(options.output_dir, step, partitioned=version == 1)
        if step % toy.SAVE_EVERY == 0:
            accelerator.save_state(os.path.join(options.output_dir, f"step_{step}"))
        if step == options.stop:
            break
torch.distributed.barrier()
sys.stdout.flush()
os._exit(0)  # gloo sometimes aborts while the interpreter shuts down.
