"""Run under transformers 4: `old_transformers.py FOLDER INPUTS RESULT` saves what the model and its tokenizer give."""

import sys

import torch
import transformers

folder, inputs, result = sys.argv[1:]
model_class = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
model, report = model_class.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
text, tensors = torch.load(inputs)
with torch.no_grad():
    logits = model.eval()(**tensors).logits
ids = transformers.AutoTokenizer.from_pretrained(folder).encode(text, add_special_tokens=False)
faults = [name for names in report.values() for name in names]
torch.save({"release": transformers.__version__, "faults": faults, "logits": logits, "ids": ids}, result)
