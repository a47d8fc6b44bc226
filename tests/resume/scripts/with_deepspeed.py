import deepspeed
import torch

import toy

options = toy.arguments("--zero", "--micro_batch", "--own_batch", "--never_load")
config = toy.deepspeed_config(options)
if options.micro_batch:
    config["train_micro_batch_size_per_gpu"] = int(options.micro_batch)
    del config["train_batch_size"]
adam = {"lr": toy.RATE, "weight_decay": 0, "torch_adam": "native" not in options.zero}
schedule = {"warmup_min_lr": 0, "warmup_max_lr": toy.RATE, "warmup_num_steps": toy.WARMUP, "total_num_steps": toy.STEPS}
config.update(optimizer={"type": "AdamW", "params": adam}, scheduler={"type": "WarmupDecayLR", "params": schedule})

model = toy.Larger(options)
engine = deepspeed.initialize(model=model, model_parameters=toy.groups(model), config=config)[0]
if not options.never_load:
    engine.load_checkpoint(options.output_dir)
toy.LOG.row.clear()
data = toy.samples()
while engine.global_steps < options.stop:
    step, start = engine.global_steps, engine.global_samples % len(data)
    mine = data[start : start + engine.train_batch_size()][engine.global_rank :: engine.world_size]
    size = int(options.own_batch or engine.train_micro_batch_size_per_gpu())
    for first in range(0, len(mine), size):
        batch = torch.utils.data.default_collate(mine[first : first + size])
        engine.backward(engine(**{name: value.to(engine.device) for name, value in batch.items()})["loss"])
        engine.step()
    scale = getattr(engine.optimizer, "cur_scale", None)
    toy.LOG.write(options.output_dir, step + 1, partitioned=options.zero[0] != "0", scale=scale)
    if engine.global_steps % toy.SAVE_EVERY == 0:
        engine.save_checkpoint(options.output_dir)
