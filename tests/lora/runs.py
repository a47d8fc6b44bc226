"""Tiny fine-tuning runs, saved by transformers and PEFT. The live model's logits are the right answer."""

import json
from dataclasses import dataclass
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from ckpttools import merge_lora

VOCAB = 40
NEW_TOKENS = ["<|user|>", "<|eot|>", "<|pad|>"]
QV = ["q_proj", "v_proj"]
EMBEDDING_AND_HEAD = ["embed_tokens", "lm_head"]
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def make_tokenizer(size=VOCAB):
    words = ["<unk>", "<s>", "</s>", *(f"w{index}" for index in range(3, size))]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, unk_token="<unk>", bos_token="<s>", eos_token="</s>"
    )


def shake(parameters, scale=0.2):
    with torch.no_grad():
        for parameter in parameters:
            parameter += scale * torch.randn_like(parameter)


def build(class_name="LlamaForCausalLM", *, sizes=SIZES, seed=0, **settings):
    torch.manual_seed(seed)
    model_class = getattr(transformers, class_name)
    model = model_class(model_class.config_class(**sizes | settings))
    shake(model.parameters())
    return model.eval()


def save_base(model, folder, tokenizer=None, **options):
    model.save_pretrained(folder, **options)
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return folder


def load(folder, model_class=transformers.AutoModelForCausalLM):
    model, report = model_class.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()


def read_json(path):
    return json.loads(path.read_text())


def edit_json(path, **changes):
    path.write_text(json.dumps(read_json(path) | changes))


def edit_tensors(path, change):
    save_file({name: t.contiguous().clone() for name, t in change(load_file(path)).items()}, path, {"format": "pt"})


@dataclass
class Run:
    base: Path
    adapter: Path
    output: Path
    live: peft.PeftModel
    inputs: dict

    @property
    def weights(self):
        return self.adapter / "adapter_model.safetensors"

    def configure(self, **changes):
        edit_json(self.adapter / "adapter_config.json", **changes)

    def merge(self, **options):
        return merge_lora(self.adapter, self.base, self.output, **options)

    def check(self, atol=2e-4):
        """The merged model, once its logits have matched."""
        merged = load(self.output, type(self.live.get_base_model()))
        with torch.no_grad():
            want = self.live.get_base_model()(**self.inputs)[0]
            torch.testing.assert_close(merged(**self.inputs)[0], want, atol=atol, rtol=0)
        return merged

    def merge_and_check(self, **options):
        result = self.merge(**options)
        assert not result.warnings, result.warnings
        return self.check()


def fine_tune(folder, config, base=None, *, load_as=None, added=(), rows=None, inputs=None, save=None, **loading):
    """Save `base`, load it again as a training script would, move what PEFT would train, and save the adapter."""
    base = build() if base is None else base
    path = base if isinstance(base, Path) else save_base(base, folder / "base")
    model = (load_as or type(base)).from_pretrained(path, dtype=torch.float32, **loading)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(path)
    tokenizer.add_tokens(list(added), special_tokens=True)
    if rows or added:
        model.resize_token_embeddings(rows or len(tokenizer), mean_resizing=False)
    live = peft.get_peft_model(model, config)
    shake(parameter for parameter in live.parameters() if parameter.requires_grad)
    live.save_pretrained(folder / "adapter", **save or {})
    tokenizer.save_pretrained(folder / "adapter")
    if inputs is None:
        ids = torch.arange(len(tokenizer) - 1, 3, -1)[None]
        inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})
    return Run(path, folder / "adapter", folder / "merged", live.eval(), inputs)


def lora(target_modules=QV, **settings):
    return peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": target_modules} | settings)
