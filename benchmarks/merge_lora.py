"""`ckpt merge-lora` beside PEFT's load, resize, merge and save, and beside `cp`. Needs up to 14 GB of disk.

Every base is a bf16 Llama with random weights. Its adapter has rank 16 on all linear layers and five added tokens.
"""

from __future__ import annotations

import argparse
import itertools
import string
import sys
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import CKPT, Contender

ADDED_TOKENS = ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>", "<|eot|>"]
# Vocabulary, width, MLP width, layers, heads, key-value heads.
MODELS = {
    "110m": (32_000, 768, 2048, 10, 12, 4),
    "1.1b": (32_000, 2048, 5632, 22, 32, 4),
    "2b": (32_000, 2048, 5632, 44, 32, 4),
    "llama3-8b-4-layers": (128_256, 4096, 14_336, 4, 32, 8),
}


def make_tokenizer(size: int):
    """BPE with two to three merges for each token, as Llama 3's has."""
    import transformers
    from tokenizers import Tokenizer, models

    letters = "Ġ" + string.ascii_lowercase[:19]
    words = ("".join(word) for length in itertools.count(1) for word in itertools.product(letters, repeat=length))
    vocab = {word: index for index, word in enumerate(itertools.islice(words, size))}
    merges = [(word[:cut], word[cut:]) for word in vocab for cut in range(1, len(word))]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE(vocab, merges)))


def make(folder: Path) -> None:
    import peft
    import torch
    import transformers

    fields = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    config = transformers.LlamaConfig(**dict(zip((*fields, "num_key_value_heads"), MODELS[folder.name], strict=True)))
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).bfloat16()
    torch.manual_seed(0)
    noise = (torch.randn(1_000_003) * 0.02).bfloat16()
    for parameter in model.to_empty(device="cpu").parameters():
        for part in parameter.data.view(-1).split(len(noise)):
            part.copy_(noise[: len(part)])
    tokenizer = make_tokenizer(config.vocab_size)
    model.save_pretrained(folder / "base", max_shard_size="50GB")
    tokenizer.save_pretrained(folder / "base")
    tokenizer.add_tokens(ADDED_TOKENS, special_tokens=True)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    whole = ["embed_tokens", "lm_head"]
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", modules_to_save=whole))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.05)
    model.save_pretrained(folder / "adapter", save_embedding_layers=False)
    tokenizer.save_pretrained(folder / "adapter")


def merge_with_peft(folder: Path, output: Path) -> None:
    """The usual recipe, at its fastest: in bf16, and without fitting a distribution for rows that are then replaced."""
    import peft
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "adapter")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "base", dtype=torch.bfloat16)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    peft.PeftModel.from_pretrained(model, folder / "adapter").merge_and_unload().save_pretrained(output)
    tokenizer.save_pretrained(output)


def check(ours: Path, theirs: Path) -> None:
    """The two may round the last bit differently."""
    import torch
    from safetensors import safe_open

    first, second = (safe_open(folder / "model.safetensors", "pt") for folder in (ours, theirs))
    names = first.keys()
    assert names == second.keys()
    for name in names:
        torch.testing.assert_close(first.get_tensor(name), second.get_tensor(name), rtol=2**-7, atol=1e-4)
    print(f"\nAll {len(names)} tensors agree with PEFT's to one step of bf16.")


STEPS = {step.__name__: step for step in (make, merge_with_peft, check)}


def inputs(work: Path, model: str) -> Path:
    if not (work / model / "adapter" / "tokenizer.json").exists():
        harness.run_module("benchmarks.merge_lora", "make", work / model)
    return work / model


def ckpt(name: str, source: Path, output: Path) -> Contender:
    arguments = ["--base", source / "base", "--adapter", source / "adapter", "--output", output]
    return Contender(name, [*CKPT, "merge-lora", *arguments], source, output)


def with_peft(source: Path, output: Path) -> Contender:
    command = [sys.executable, "-m", "benchmarks.merge_lora", "merge_with_peft", source, output]
    return Contender("PEFT", command, source, output)


def beside_peers(work: Path, args: argparse.Namespace) -> None:
    source = inputs(work, "1.1b")
    ours, theirs, copy = (work / name for name in ("ours", "theirs", "copy"))
    contenders = [
        ckpt("ckpt", source, ours),
        Contender("cp of the base", ["cp", "-r", "--reflink=never", source / "base", copy], source / "base", copy),
        with_peft(source, theirs),
    ]
    if not args.prepare:
        harness.print_table("1.1B parameters", harness.compare(contenders, args.rounds, warm=args.warm), "ckpt")
        harness.run_module("benchmarks.merge_lora", "check", ours, theirs)
        for contender in contenders:
            harness.remove(contender.output)


def scaling(work: Path, args: argparse.Namespace) -> None:
    contenders = [ckpt(model, inputs(work, model), work / "ours") for model in ("110m", "1.1b", "llama3-8b-4-layers")]
    if not args.prepare:
        harness.print_table("Scaling", harness.compare(contenders, args.rounds, warm=args.warm), "1.1b")
        harness.remove(work / "ours")


def main() -> None:
    # The steps that import torch run in processes of their own.
    if sys.argv[1:] and sys.argv[1] in STEPS:
        STEPS[sys.argv[1]](*map(Path, sys.argv[2:]))
        return
    parts = {"peers": beside_peers, "scaling": scaling}
    parser = harness.parser(__doc__)
    parser.add_argument("--part", choices=parts, help="default: both")
    args = parser.parse_args()
    for part in [args.part] if args.part else parts:
        with harness.work_folder(args.work) as work:
            parts[part](work, args)


if __name__ == "__main__":
    main()
