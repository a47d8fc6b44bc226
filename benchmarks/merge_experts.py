"""`ckpt merge-lora` into fused experts, beside PEFT's load, merge and save. Needs up to 11 GB of disk.

The base has two layers of Qwen3-30B-A3B with random bf16 weights, stored as published: a tensor for each projection of
each of 128 experts. Its adapter has rank 16 on attention and on the two fused parameters that transformers makes.
"""

from __future__ import annotations

import sys
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import Contender
from benchmarks.merge_lora import ckpt

SIZES = {
    "vocab_size": 32_000,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
}


def make(folder: Path) -> None:
    import peft
    import torch
    import transformers

    with torch.device("meta"):
        model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**SIZES)).bfloat16()
    torch.manual_seed(0)
    noise = (torch.randn(1_000_003) * 0.02).bfloat16()
    for parameter in model.to_empty(device="cpu").parameters():
        for part in parameter.data.view(-1).split(len(noise)):
            part.copy_(noise[: len(part)])
    model.save_pretrained(folder / "base", max_shard_size="50GB")
    modules, fused = ["q_proj", "k_proj", "v_proj", "o_proj"], ["experts.gate_up_proj", "experts.down_proj"]
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=modules, target_parameters=fused))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.05)
    model.save_pretrained(folder / "adapter", save_embedding_layers=False)


def merge_with_peft(folder: Path, output: Path) -> None:
    """The usual recipe, in bf16."""
    import peft
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "base", dtype=torch.bfloat16)
    peft.PeftModel.from_pretrained(model, folder / "adapter").merge_and_unload().save_pretrained(output)


STEPS = {step.__name__: step for step in (make, merge_with_peft)}


def main() -> None:
    # The steps that import torch run in processes of their own.
    if sys.argv[1:] and sys.argv[1] in STEPS:
        STEPS[sys.argv[1]](*map(Path, sys.argv[2:]))
        return
    args = harness.parser(__doc__).parse_args()
    with harness.work_folder(args.work) as work:
        source, ours, theirs, copy = (work / name for name in ("experts", "ours", "theirs", "copy"))
        if not (source / "adapter/adapter_config.json").exists():
            harness.run_module("benchmarks.merge_experts", "make", source)
        if args.prepare:
            return
        command = [sys.executable, "-m", "benchmarks.merge_experts", "merge_with_peft", source, theirs]
        contenders = [
            ckpt("ckpt", source, ours),
            Contender("cp of the base", ["cp", "-r", "--reflink=never", source / "base", copy], source / "base", copy),
            Contender("PEFT", command, source, theirs, {"HF_HUB_OFFLINE": "1"}),
        ]
        harness.print_table("Fused experts", harness.compare(contenders, args.rounds, warm=args.warm), "ckpt")
        harness.run_module("benchmarks.merge_quantised", "check", ours, theirs)
        for contender in contenders:
            harness.remove(contender.output)


if __name__ == "__main__":
    main()
