"""Tiny language models of the families whose weights other tools arrange differently."""

from tests.lora.runs import SIZES, build

HEADS = {"num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "full_attention_interval": 2,
}
FAMILIES = {
    "llama": ("LlamaForCausalLM", {"tie_word_embeddings": False}),
    "tied": ("LlamaForCausalLM", {"tie_word_embeddings": True}),
    "gpt2": ("GPT2LMHeadModel", {"n_ctx": 64, "n_positions": 64}),
    "mixtral": ("MixtralForCausalLM", HEADS | {"num_local_experts": 3}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", HEADS | EXPERTS | {"num_experts": 3}),
    # Its down projection is square, as in the published models.
    "gpt_oss": (
        "GptOssForCausalLM",
        HEADS | {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 16},
    ),
    "qwen3_5": ("Qwen3_5ForCausalLM", HEADS | HYBRID),
}


def tiny(family):
    class_name, settings = FAMILIES[family]
    return build(class_name, sizes=SIZES, **settings)
