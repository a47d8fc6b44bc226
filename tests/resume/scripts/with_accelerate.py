import glob
import os

import accelerate
import torch

import toy

options = toy.arguments("--zero", "--resume", "--automatic", "--save_first", "--main_saves")
naming = accelerate.utils.ProjectConfiguration(options.output_dir, automatic_checkpoint_naming=bool(options.automatic))
accelerator = accelerate.Accelerator(
    mixed_precision=options.precision.replace("fp32", "no"),
    project_config=naming,
    deepspeed_plugin=accelerate.DeepSpeedPlugin(hf_ds_config=toy.deepspeed_config(options)) if options.zero else None,
)
if not options.zero:
    toy.use_fp16_on_cpu(accelerator)
model = toy.Larger(options)
optimizer = torch.optim.AdamW(toy.groups(model), lr=toy.RATE, weight_decay=0)
ranks = accelerator.num_processes
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, toy.STEPS * ranks)
loader = torch.utils.data.DataLoader(toy.samples(), batch_size=toy.BATCH // ranks, generator=torch.Generator())
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)


def step_of(folder):
    number = int(folder.rpartition("_")[2])
    return (number + 1) * toy.SAVE_EVERY if options.automatic else number


def save():
    if options.main_saves and not accelerator.is_main_process:
        return
    accelerator.save_state(None if options.automatic else os.path.join(options.output_dir, f"step_{step}"))


saves = glob.glob(os.path.join(options.output_dir, "checkpoints/checkpoint_*" if options.automatic else "step_*"))
folder = max(saves, key=step_of, default=None) if options.resume == "newest" else options.resume
step = step_of(folder) if folder else 0
if folder:
    accelerator.load_state(None if options.automatic else folder)
if options.save_first:
    save()
toy.LOG.row.clear()
while step < options.stop:
    for batch in accelerator.skip_first_batches(loader, step % len(loader)):
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        step += 1
        toy.LOG.write(options.output_dir, step, partitioned=bool(options.zero))
        if step % toy.SAVE_EVERY == 0:
            save()
        if step == options.stop:
            break
