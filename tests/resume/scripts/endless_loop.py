"""An Accelerate loop with loader workers and no signal handler, which saves once."""

import itertools

import accelerate
import torch

accelerator = accelerate.Accelerator()
model = torch.nn.Linear(4, 1)
loader = torch.utils.data.DataLoader(torch.ones(100_000, 4), batch_size=2, num_workers=1)
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1e-6), loader)
for step, batch in zip(itertools.count(1), loader):
    accelerator.backward(model(batch).square().mean())
    optimizer.step()
    optimizer.zero_grad()
    if step == 5:
        accelerator.save_state("out/step_5")
    if step == 100:
        open("under-way", "w").close()
