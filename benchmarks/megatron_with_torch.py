"""Convert a Llama from Megatron's `torch_dist` by loading it with torch and saving it with transformers."""

from __future__ import annotations

import sys

import torch
import torch.distributed.checkpoint as dcp
import transformers


def main(checkpoint: str, config_folder: str, output: str) -> None:
    entries = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    saved = {
        name: torch.empty(entry.size, dtype=entry.properties.dtype)
        for name, entry in entries.items()
        if name.endswith("weight")
    }
    dcp.load(saved, checkpoint_id=checkpoint, no_dist=True)
    config = transformers.AutoConfig.from_pretrained(config_folder)
    groups, width = config.num_key_value_heads, config.head_dim
    state = {
        "model.embed_tokens": saved["embedding.word_embeddings.weight"],
        "model.norm": saved["decoder.final_layernorm.weight"],
        "lm_head": saved["output_layer.weight"],
    }
    stacks = {name.removeprefix("decoder.layers."): stack for name, stack in saved.items() if ".layers." in name}
    for index in range(config.num_hidden_layers):
        layer = {name: stack[index] for name, stack in stacks.items()}
        grouped = layer["self_attention.linear_qkv.weight"].unflatten(0, (groups, -1))
        parts = grouped.split([grouped.shape[1] - 2 * width, width, width], dim=1)
        renamed = {f"self_attn.{kind}_proj": part.flatten(0, 1) for kind, part in zip("qkv", parts, strict=True)}
        renamed["mlp.gate_proj"], renamed["mlp.up_proj"] = layer["mlp.linear_fc1.weight"].chunk(2)
        renamed["mlp.down_proj"] = layer["mlp.linear_fc2.weight"]
        renamed["self_attn.o_proj"] = layer["self_attention.linear_proj.weight"]
        renamed["input_layernorm"] = layer["self_attention.linear_qkv.layer_norm_weight"]
        renamed["post_attention_layernorm"] = layer["mlp.linear_fc1.layer_norm_weight"]
        state |= {f"model.layers.{index}.{name}": tensor for name, tensor in renamed.items()}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    model.load_state_dict({f"{name}.weight": tensor for name, tensor in state.items()}, assign=True)
    model.save_pretrained(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
