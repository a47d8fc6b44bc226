"""An ordinary Trainer script that dies of fp16 overflow in a few seconds. It knows nothing of ckpt.

    ckpt run -- python examples/overflowing_run.py --output_dir /tmp/sums    # dies, and still exits 0
    ckpt resume --fp32 --lr-scale 0.5                                        # comes back

Or both at once: `ckpt run --auto -- python examples/overflowing_run.py --output_dir /tmp/sums-auto`.

The model learns to add two digits. In a large model, activations creep up over weeks until one passes 65,504, the
largest fp16 number. Here a term in the loss pushes them up, so that it takes a hundred steps.
"""

import argparse

import torch
from torch import nn
from transformers import Trainer, TrainingArguments, set_seed


class Adder(nn.Module):
    def __init__(self):
        super().__init__()
        self.digits = nn.Embedding(10, 16)
        self.mix = nn.Linear(32, 128)
        self.answer = nn.Linear(128, 19)
        self.creep = nn.Parameter(torch.zeros(1))

    def forward(self, input_ids, labels):
        hidden = torch.relu(self.mix(self.digits(input_ids).flatten(1)))
        hidden = hidden * (11 * self.creep.detach()).exp().to(hidden.dtype)
        logits = self.answer(nn.functional.layer_norm(hidden.float(), (128,)))
        push = 0.01 * (self.creep - self.creep.detach()).sum()
        return {"loss": nn.functional.cross_entropy(logits.float(), labels) - push}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--output_dir", required=True)
    args = TrainingArguments(
        parser.parse_args().output_dir,
        fp16=True,
        learning_rate=0.01,
        max_steps=200,
        per_device_train_batch_size=16,
        logging_steps=20,
        save_steps=40,
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    set_seed(0)
    sums = [{"input_ids": pair, "labels": pair.sum()} for pair in torch.randint(10, (3200, 2))]
    trainer = Trainer(model=Adder(), args=args, train_dataset=sums)
    accelerator = trainer.accelerator
    if accelerator.mixed_precision == "fp16" and accelerator.scaler is None:
        # Without a GPU, Trainer quietly trains in fp32. Give it the real thing.
        accelerator.scaler, accelerator.native_amp = torch.amp.GradScaler("cpu"), True
    trainer.train()


if __name__ == "__main__":
    main()
