"""Real FSDP2 on CPU ranks, under Trainer (`--loop trainer`) or in an Accelerate loop with a bf16 policy of its own."""

import os
import sys

import accelerate
import torch
from accelerate import state
from torch.distributed.fsdp import MixedPrecisionPolicy

import toy

options = toy.arguments("--loop", "--state", "--resume")
ranks, kind = int(os.environ["WORLD_SIZE"]), options.state or "SHARDED_STATE_DICT"
torch.distributed.init_process_group("gloo")
own_init = state.AcceleratorState.__init__


def init_with_fsdp(self, *args, fsdp_plugin=None, **kwargs):
    """Accelerate keeps FSDP for accelerators."""
    own_init(self, *args, **kwargs)
    if fsdp_plugin is not None:
        state.PartialState._shared_state["distributed_type"] = state.DistributedType.FSDP
        vars(self).update(distributed_type=state.DistributedType.FSDP, fsdp_plugin=fsdp_plugin)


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
            toy.LOG.write(options.output_dir, state.global_step)

    args = transformers.TrainingArguments(
        options.output_dir,
        max_steps=options.stop,
        learning_rate=toy.RATE,
        per_device_train_batch_size=toy.BATCH // 2,
        save_steps=toy.SAVE_EVERY,
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
        fsdp=True,
        fsdp_config={"version": 2, "state_dict_type": kind, "auto_wrap_policy": "NO_WRAP"},
    )
    transformers.Trainer(model=model, args=args, train_dataset=toy.samples(), callbacks=[Steps()]).train()
else:
    policy = MixedPrecisionPolicy(torch.bfloat16)
    plugin = accelerate.FullyShardedDataParallelPlugin(2, mixed_precision_policy=policy, state_dict_type=kind)
    accelerator = accelerate.Accelerator(cpu=True, fsdp_plugin=plugin)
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
        toy.LOG.write(options.output_dir, step)
        if step % toy.SAVE_EVERY == 0:
            accelerator.save_state(os.path.join(options.output_dir, f"step_{step}"))
        if step == options.stop:
            break
torch.distributed.barrier()
sys.stdout.flush()
os._exit(0)  # gloo sometimes aborts while the interpreter shuts down.
