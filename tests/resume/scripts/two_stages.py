"""The same Trainer run in one process, once for each folder named."""

import sys

import torch
import transformers


class Line(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


for folder in sys.argv[1:]:
    torch.manual_seed(0)
    args = transformers.TrainingArguments(
        folder, max_steps=30, save_steps=5, save_total_limit=2, learning_rate=0.01, report_to=[], disable_tqdm=True
    )
    transformers.Trainer(model=Line(4, 1), args=args, train_dataset=[{"x": torch.ones(4)}] * 400).train()
