"""Writes lora-added-tokens/: a tiny Llama, and a LoRA run on it under ZeRO-3 that added five chat tokens.

DS_ACCELERATOR=cpu torchrun --standalone --nproc-per-node 2 sample_checkpoints/make_lora_sample.py
"""

import shutil

import deepspeed
import torch
import torch.distributed as dist
from make_samples import HERE, allow_training_on_cpu_ranks, make_model, make_tokenizer
from peft import LoraConfig, get_peft_model

SAMPLE = HERE / "lora-added-tokens"
NEW_TOKENS = ["<|system|>", "<|user|>", "<|assistant|>", "<|eot|>", "<|pad|>"]
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|> {{ m.content }} <|eot|> {% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
CHAT = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "sat on a mat"}]
STEPS = 100


def main():
    allow_training_on_cpu_ranks()
    deepspeed.init_distributed("gloo")
    model, tokenizer = make_model().bfloat16(), make_tokenizer()
    if dist.get_rank() == 0:
        shutil.rmtree(SAMPLE, ignore_errors=True)
        model.save_pretrained(SAMPLE / "base")
        tokenizer.save_pretrained(SAMPLE / "base")
    dist.barrier()

    tokenizer.add_tokens(NEW_TOKENS, special_tokens=True)
    tokenizer.eos_token, tokenizer.pad_token, tokenizer.chat_template = "<|eot|>", "<|pad|>", TEMPLATE
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.name_or_path = "base"
    lora = LoraConfig(
        r=2,
        lora_alpha=8,
        target_modules=["q_proj", "v_proj"],
        modules_to_save=["embed_tokens", "lm_head"],
        task_type="CAUSAL_LM",
    )
    model = get_peft_model(model, lora)
    zero = {"stage": 3, "reduce_bucket_size": 10_000, "stage3_param_persistence_threshold": 0}
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.02),
        config={"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "zero_optimization": zero},
    )
    ids = torch.tensor([tokenizer(tokenizer.apply_chat_template(CHAT, tokenize=False))["input_ids"]])
    for _ in range(STEPS):
        engine.backward(engine(input_ids=ids, labels=ids).loss)
        engine.step()

    checkpoint = SAMPLE / f"checkpoint-{STEPS}"
    engine.save_checkpoint(str(checkpoint), exclude_frozen_parameters=True)
    if dist.get_rank() == 0:
        # The usual mistake: saved without gathering the weights, the adapter file holds placeholders.
        model.save_pretrained(checkpoint, save_embedding_layers=False)
        tokenizer.save_pretrained(checkpoint)
        # DeepSpeed's scripts and PEFT's model card are not ours to ship.
        for path in [*checkpoint.glob("zero_to_*.py"), checkpoint / "README.md"]:
            path.unlink()
    dist.barrier()


if __name__ == "__main__":
    main()
