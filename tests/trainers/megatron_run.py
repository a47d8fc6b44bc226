"""Run under torchrun on 4 ranks: Megatron-Core builds each case, saves it in both formats, and computes its logits."""

import argparse
import dataclasses
import functools
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

VOCAB, PADDED, LENGTH = 50, 64, 16
TOKENS = torch.arange(3, 3 + 3 * LENGTH, 3)[None]
SIZES = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "ffn_hidden_size": 48}
LLAMA = SIZES | {"normalization": "RMSNorm", "add_bias_linear": False, "swiglu": True, "num_query_groups": 2}
LLAMA |= {"position_embedding_type": "rope", "rotary_base": 500, "untie_embeddings_and_output_weights": True}
EXPERTS = LLAMA | {"num_experts": 4, "moe_ffn_hidden_size": 12, "moe_router_topk": 2}
LATENT = {"multi_latent_attention": True, "qk_layernorm": True, "kv_lora_rank": 16, "num_query_groups": 4}
LATENT |= {"qk_head_dim": 6, "qk_pos_emb_head_dim": 4, "v_head_dim": 10, "layernorm_epsilon": 1e-6}
DEEPSEEK = EXPERTS | LATENT | {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
DEEPSEEK |= {"moe_shared_expert_intermediate_size": 24, "moe_router_topk_scaling_factor": 2.5}


def split(tp=1, pp=1, ep=1, etp=None, vp=None):
    return {
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "expert_model_parallel_size": ep,
        "expert_tensor_parallel_size": etp or tp,
        "virtual_pipeline_model_parallel_size": vp,
    }


# name: the class that it must become, its arguments, and how it is split.
CASES = {
    "gpt": ("GPT2", SIZES | {"position_embedding_type": "learned_absolute"}, split(tp=2, pp=2)),
    "partly-rotary": (
        "GPTNeoX",
        SIZES | {"position_embedding_type": "rope", "rotary_percent": 0.5, "rotary_interleaved": True},
        split(tp=4),
    ),
    "llama3": (
        "Llama",
        LLAMA | {"num_layers": 4, "use_rope_scaling": True, "rotary_base": 5e5},
        split(tp=2, pp=2, vp=2),
    ),
    "uneven": ("Llama", LLAMA | {"num_layers": 3, "num_layers_in_first_pipeline_stage": 1}, split(tp=2, pp=2)),
    "qwen2": ("Qwen2", LLAMA | {"add_qkv_bias": True, "rotary_interleaved": True}, split(tp=2)),
    "qwen3": ("Qwen3", LLAMA | {"qk_layernorm": True, "kv_channels": 16, "rotary_interleaved": True}, split(tp=2)),
    "mistral": ("Mistral", LLAMA | {"window_size": (3, 0)}, split(pp=2)),
    "mixtral": ("Mixtral", EXPERTS, split(tp=2, ep=2)),
    "qwen3-moe": (
        "Qwen3Moe",
        EXPERTS | {"qk_layernorm": True, "moe_layer_freq": [0, 1], "moe_router_pre_softmax": True},
        split(tp=2, ep=4, etp=1),
    ),
    "qwen2-moe": (
        "Qwen2Moe",
        EXPERTS | {"add_qkv_bias": True, "moe_shared_expert_intermediate_size": 20, "moe_shared_expert_gate": True},
        split(pp=2, ep=2),
    ),
    "deepseek": (
        "DeepseekV3",
        DEEPSEEK
        | {"q_lora_rank": 12, "moe_layer_freq": [0, 1], "num_experts": 8, "moe_router_topk": 4}
        | {"moe_router_num_groups": 4, "moe_router_group_topk": 2}
        | {"rope_type": "yarn", "rotary_scaling_factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0},
        split(tp=2, ep=2),
    ),
    "moonlight": ("DeepseekV3", DEEPSEEK | {"q_lora_rank": None, "rope_type": "rope"}, split(pp=2, ep=2)),
}


def without_cuda():
    """Send Megatron's calls to CUDA to the CPU, and define what it expects of Transformer Engine."""
    for name in ("synchronize", "empty_cache"):
        mock.patch.object(torch.cuda, name).start()
    mock.patch.object(torch.cuda, "current_device", return_value="cpu").start()
    mock.patch.object(torch.Tensor, "cuda", lambda tensor, *_, **__: tensor).start()
    ones = torch.ones
    mock.patch.object(torch, "ones", lambda *sizes, device=None, **options: ones(*sizes, **options)).start()
    mock.patch("megatron.core.transformer.multi_latent_attention.TELinear", LatentCore, create=True).start()
    mock.patch("megatron.core.transformer.moe.moe_utils.te_general_gemm", None, create=True).start()
    mock.patch("megatron.core.tensor_parallel.random.CudaRNGStatesTracker.fork", mock.MagicMock()).start()


def reuse_groups():
    """Make one process group for each set of ranks.

    Megatron makes dozens for every case and frees none. Each polls in a thread, and together they stall a busy machine.
    """
    group_of = functools.cache(dist.new_group)
    mock.patch("megatron.core.parallel_state.create_group", lambda ranks, **_: group_of(tuple(ranks))).start()


class LatentCore(torch.nn.Module):
    """Stands in for Transformer Engine's attention, since the local one takes no values of another width."""

    def __init__(self, softmax_scale, **_):
        super().__init__()
        self.scale = softmax_scale

    def forward(self, query, key, value, *_, **__):
        heads = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        result = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True, scale=self.scale)
        return result.permute(2, 0, 1, 3).flatten(2)


def build(settings, degrees):
    """Return this rank's chunks of the model, and the arguments that Megatron-LM would save with them."""
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.transformer import MLATransformerConfig, TransformerConfig

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(**degrees, create_gloo_process_groups=False)
    kind = MLATransformerConfig if settings.get("multi_latent_attention") else TransformerConfig
    fields = {field.name for field in dataclasses.fields(kind)}
    gated = {"gated_linear_unit": True, "activation_func": torch.nn.functional.silu} if settings.get("swiglu") else {}
    config = kind(
        **{name: value for name, value in settings.items() if name in fields} | degrees | gated,
        num_moe_experts=settings.get("num_experts"),
        use_cpu_initialization=True,
        pipeline_dtype=torch.float32,
    )
    chunks = []
    for stage in range(count) if (count := degrees["virtual_pipeline_model_parallel_size"]) else [None]:
        block = get_gpt_decoder_block_spec(config, False, normalization=config.normalization, vp_stage=stage)
        for layer in block.layer_specs if config.multi_latent_attention else ():
            layer.submodules.self_attention.submodules.core_attention = LatentCore
        chunk = GPTModel(
            config,
            block,
            PADDED,
            LENGTH,
            pre_process=parallel_state.is_pipeline_first_stage(False, stage),
            post_process=parallel_state.is_pipeline_last_stage(False, stage),
            share_embeddings_and_output_weights=not settings.get("untie_embeddings_and_output_weights"),
            position_embedding_type=settings["position_embedding_type"],
            rotary_percent=settings.get("rotary_percent", 1.0),
            rotary_base=settings.get("rotary_base", 10_000),
            rope_scaling=settings.get("use_rope_scaling", False),
            vp_stage=stage,
        )
        chunks.append(chunk.eval())
    plain = {k: v for k, v in vars(config).items() if isinstance(v, int | float | str | list | tuple | None)}
    lengths = {"seq_length": LENGTH, "max_position_embeddings": LENGTH}
    padding = {"vocab_size": VOCAB, "make_vocab_size_divisible_by": PADDED // degrees["tensor_model_parallel_size"]}
    return chunks, argparse.Namespace(**plain | settings | lengths | padding)


def sharded(chunks):
    keys = ["model"] if len(chunks) == 1 else [f"model{index}" for index in range(len(chunks))]
    return dict(zip(keys, (chunk.sharded_state_dict() for chunk in chunks), strict=True))


def save_ranks(chunks, common, folder):
    """Write `--ckpt-format torch`: the first rank of each data-parallel group saves, as in Megatron-LM."""
    from megatron.core import parallel_state as state

    name = f"mp_rank_{state.get_tensor_model_parallel_rank():02d}"
    name += f"_{state.get_pipeline_model_parallel_rank():03d}" * (state.get_pipeline_model_parallel_world_size() > 1)
    name += f"_{state.get_expert_model_parallel_rank():03d}" * (state.get_expert_model_parallel_world_size() > 1)
    if state.get_expert_data_parallel_rank() == 0:
        (folder / name).mkdir(parents=True)
        models = dict(zip(sharded(chunks), (chunk.state_dict_for_save_checkpoint() for chunk in chunks), strict=True))
        torch.save(common | models, folder / name / "model_optim_rng.pt")


def run(settings, degrees, folder):
    from megatron.core import dist_checkpointing

    whole_settings = {k: v for k, v in settings.items() if "pipeline_stage" not in k}
    (whole,), _ = build(whole_settings, split())
    torch.manual_seed(0)
    with torch.no_grad():
        for tensor in (*whole.parameters(), *(b for n, b in whole.named_buffers() if n.endswith("expert_bias"))):
            tensor.add_(torch.randn_like(tensor) * 0.2)
        mask = None if "window_size" in settings else torch.ones(1, 1, LENGTH, LENGTH).triu(1).bool()
        logits = whole(TOKENS, torch.arange(LENGTH)[None], mask)
    for path in (start := folder / "start", save := folder / "dist/iter_0000010"):
        path.mkdir(parents=True, exist_ok=True)
    dist.barrier()
    dist_checkpointing.save(sharded([whole]), start)

    chunks, args = build(settings, degrees)
    loaded = dist_checkpointing.load(sharded(chunks), str(start))
    for key, chunk in zip(sharded(chunks), chunks, strict=True):
        chunk.load_state_dict(loaded[key])
    common = {"args": args, "checkpoint_version": 3.0, "iteration": 10}
    dist_checkpointing.save(common | sharded(chunks), save)
    save_ranks(chunks, common, folder / "ranks/iter_0000010")
    if dist.get_rank() == 0:
        torch.save(logits, folder / "logits.pt")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    without_cuda()
    reuse_groups()
    for name in sys.argv[2:] or CASES:
        run(*CASES[name][1:], Path(sys.argv[1]) / name)
    dist.barrier()
