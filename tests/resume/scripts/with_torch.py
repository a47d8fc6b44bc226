"""A loop in plain torch that overwrites one file, as nanoGPT does."""

import os

import torch

import toy

options = toy.arguments("--resume", "--style")
os.makedirs(options.output_dir, exist_ok=True)
path = os.path.join(options.output_dir, "ckpt.pt")
model, data, start = toy.Larger(options), toy.samples(), 0
if options.style == "own_half":
    model.bfloat16()
optimizer = torch.optim.AdamW(toy.groups(model), toy.RATE)
second = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
scaler = torch.amp.GradScaler("cpu", init_scale=4096, enabled=options.precision == "fp16")
dtype = torch.float16 if options.precision == "fp16" else torch.bfloat16
if options.resume and os.path.exists(path):
    saved = torch.load(path)
    model.load_state_dict(saved["model"])
    if options.style == "loses_moments":
        saved["optimizer"]["state"] = {}
    optimizer.load_state_dict(saved["optimizer"])
    start = saved["iter_num"]
for step in range(start + 1, options.stop + 1):
    first = (step - 1) * toy.BATCH % len(data)
    with torch.autocast("cpu", dtype):
        loss = model(**torch.utils.data.default_collate(data[first : first + toy.BATCH]))["loss"]
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    if options.style == "two_optimizers":
        second.step()
    scaler.update()
    optimizer.zero_grad()
    toy.LOG.write(options.output_dir, step)
    if step % toy.SAVE_EVERY == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "iter_num": step}
        if options.style == "rename":
            torch.save(state, f"{path}.tmp")
            os.replace(f"{path}.tmp", path)
        else:
            torch.save(state, path)
if options.style == "killed":
    os._exit(3)
