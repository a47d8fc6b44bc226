import importlib

import torch

import toy

options = toy.arguments("--package", "--devices", "--keep", "--device", "--strategy")
pl = importlib.import_module(options.package or "lightning.pytorch")


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.larger = toy.Larger(options)

    def training_step(self, batch):
        return self.larger(**batch)["loss"]

    def on_train_batch_end(self, *_):
        toy.LOG.write(options.output_dir, self.global_step)

    def configure_optimizers(self):
        return torch.optim.AdamW(toy.groups(self.larger), toy.RATE)


saver = pl.callbacks.ModelCheckpoint(
    every_n_train_steps=toy.SAVE_EVERY, save_top_k=int(options.keep or -1), save_last=True
)
half = pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4096))
precision = {"fp16": "16-mixed", "bf16": "bf16-mixed"}[options.precision]
pl.Trainer(
    default_root_dir=options.output_dir,
    accelerator=options.device or "cpu",
    strategy=pl.strategies.FSDPStrategy(state_dict_type="sharded")
    if options.strategy == "sharded"
    else options.strategy or "auto",
    devices=int(options.devices or 1),
    max_steps=options.stop,
    callbacks=[saver],
    enable_progress_bar=False,
    enable_model_summary=False,
    # Lightning's own flag turns fp16 into bf16 on a CPU.
    **({"plugins": [half]} if precision == "16-mixed" and not options.device else {"precision": precision}),
).fit(Module(), torch.utils.data.DataLoader(toy.samples(), toy.BATCH))
