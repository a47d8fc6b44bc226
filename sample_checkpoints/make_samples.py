"""Writes the ZeRO samples with real DeepSpeed and Trainer, on two CPU ranks.

DS_ACCELERATOR=cpu torchrun --standalone --nproc-per-node 2 sample_checkpoints/make_samples.py
"""

import os
import shutil
import tempfile
from pathlib import Path

import accelerate.state
import deepspeed
import torch.distributed as dist
import transformers
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers

HERE = Path(__file__).resolve().parent
WORDS = ["<unk>", "<s>", "</s>", "<|end|>", *"the a cat dog sat ran on under mat log and then it slept".split()]  # noqa: SIM905


def allow_training_on_cpu_ranks():
    """Both libraries expect GPUs: one would count a single process, the other would refuse bf16."""
    accelerate.state.PartialState._prepare_backend = lambda *_, **__: ("gloo", accelerate.DistributedType.MULTI_CPU)
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def make_tokenizer():
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def make_model():
    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(WORDS), tie_word_embeddings=True, **sizes)
    return transformers.LlamaForCausalLM(config)


def train(name, stage, lora=None):
    tokenizer = make_tokenizer()
    ids = tokenizer("<s> the cat sat on a mat and then it slept </s>")["input_ids"]
    zero = {"stage": stage, "reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
    batch = dict.fromkeys(
        ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"
    )
    arguments = transformers.TrainingArguments(
        name,
        deepspeed={"zero_optimization": zero, "bf16": {"enabled": True}, **batch},
        bf16=True,
        learning_rate=0.02,
        max_steps=20,
        save_steps=20,
        logging_steps=2,
        per_device_train_batch_size=2,
        optim="adamw_torch",
        disable_tqdm=True,
        report_to="none",
    )
    model = make_model() if lora is None else get_peft_model(make_model(), lora)
    data = [{"input_ids": ids, "labels": ids}] * 16
    transformers.Trainer(model, arguments, train_dataset=data, processing_class=tokenizer).train()
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(HERE / name, ignore_errors=True)
        # DeepSpeed's scripts are not ours to ship, and the arguments record the machine that made them.
        left_out = shutil.ignore_patterns("zero_to_*.py", "README.md", "training_args.bin")
        shutil.copytree(Path(name, "checkpoint-20"), HERE / name, ignore=left_out)


def main():
    allow_training_on_cpu_ranks()
    deepspeed.init_distributed("gloo")
    with tempfile.TemporaryDirectory() as scratch:
        shared = [scratch]
        dist.broadcast_object_list(shared)
        os.chdir(shared[0])
        train("trainer-zero2", 2)
        train("trainer-zero3", 3)
        train(
            "peft-zero3", 3, LoraConfig(r=2, lora_alpha=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
        )
        dist.barrier()


if __name__ == "__main__":
    main()
