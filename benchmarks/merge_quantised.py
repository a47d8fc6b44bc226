"""`ckpt merge-lora` into a block-FP8 base, beside PEFT's load, dequantise, merge and save. Needs up to 10 GB of disk.

The base is a Llama with random weights, in blocks of 128 by 128. Its adapter has rank 16 on all linear layers.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import Contender
from benchmarks.merge_lora import MODELS, ckpt

BLOCK = 128


def make(folder: Path) -> None:
    import peft
    import torch
    import transformers
    from safetensors.torch import save_file

    fields = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    sizes = dict(zip((*fields, "num_key_value_heads"), MODELS[folder.name.removeprefix("fp8-")], strict=True))
    config = transformers.LlamaConfig(**sizes, architectures=["LlamaForCausalLM"], dtype="bfloat16")
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    torch.manual_seed(0)
    noise, tensors = torch.randn(1_000_003), {}
    plain, codes = (noise * 0.02).bfloat16(), (noise * 80).to(torch.float8_e4m3fn)
    for name, meta in model.state_dict().items():
        values = codes if "_proj" in name else plain
        tensors[name] = values.repeat(-(-meta.numel() // len(values)))[: meta.numel()].view(meta.shape).clone()
        if values is codes:
            tensors[f"{name}_scale_inv"] = (torch.rand([size // BLOCK for size in meta.shape]) + 2) * 1e-4
    (folder / "base").mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "base/model.safetensors", {"format": "pt"})
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
    (folder / "base/config.json").write_text(json.dumps(config.to_diff_dict() | {"quantization_config": scheme}))
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    factors = {name: torch.randn(meta.shape) * 0.03 for name, meta in model.named_parameters() if "lora_" in name}
    model.save_pretrained(folder / "adapter", state_dict=factors, save_embedding_layers=False)


def merge_with_peft(folder: Path, output: Path) -> None:
    """The usual recipe, in bf16. Saving in the original format would quantise the merged weights again."""
    import peft
    import torch
    import transformers

    how = transformers.FineGrainedFP8Config(dequantize=True)
    model = transformers.LlamaForCausalLM.from_pretrained(
        folder / "base", dtype=torch.bfloat16, quantization_config=how
    )
    merged = peft.PeftModel.from_pretrained(model, folder / "adapter").merge_and_unload()
    merged.save_pretrained(output, save_original_format=False)


def check(ours: Path, theirs: Path) -> None:
    """PEFT rounds one term before it adds the other, so a sum near zero is off by the rounding of its terms."""
    import torch
    from safetensors import safe_open

    first, second = (safe_open(folder / "model.safetensors", "pt") for folder in (ours, theirs))
    names = first.keys()
    assert names == second.keys()
    for name in names:
        torch.testing.assert_close(first.get_tensor(name), second.get_tensor(name), rtol=2**-6, atol=2e-4)
    print(f"\nAll {len(names)} tensors agree with PEFT's to two steps of bf16.")


STEPS = {step.__name__: step for step in (make, merge_with_peft, check)}


def main() -> None:
    # The steps that import torch run in processes of their own.
    if sys.argv[1:] and sys.argv[1] in STEPS:
        STEPS[sys.argv[1]](*map(Path, sys.argv[2:]))
        return
    parser = harness.parser(__doc__)
    parser.add_argument("--model", choices=MODELS, default="1.1b")
    args = parser.parse_args()
    with harness.work_folder(args.work) as work:
        source, ours, theirs = work / f"fp8-{args.model}", work / "ours", work / "theirs"
        if not (source / "adapter/adapter_config.json").exists():
            harness.run_module("benchmarks.merge_quantised", "make", source)
        if args.prepare:
            return
        command = [sys.executable, "-m", "benchmarks.merge_quantised", "merge_with_peft", source, theirs]
        contenders = [ckpt("ckpt", source, ours), Contender("PEFT", command, source, theirs, {"HF_HUB_OFFLINE": "1"})]
        harness.print_table(f"FP8 base, {args.model}", harness.compare(contenders, args.rounds, warm=args.warm), "ckpt")
        harness.run_module("benchmarks.merge_quantised", "check", ours, theirs)
        for contender in contenders:
            harness.remove(contender.output)


if __name__ == "__main__":
    main()
