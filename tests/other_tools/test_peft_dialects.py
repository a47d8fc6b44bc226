"""Adapters in PEFT's files that today's PEFT would misread: Tinker's, Unsloth's and those of PEFT 0.2."""

import json

import pytest
import torch
from safetensors.torch import save_file

from ckpttools import CkptError, UnsupportedError, UsageError, merge_lora
from tests.lora.runs import build, edit_tensors, fine_tune, load, lora, read_json, save_base
from tests.other_tools.families import tiny

RANK, ALPHA, EXPERTS = 2, 5, 3


def save_adapter(folder, factors, **fields):
    folder.mkdir()
    tensors = {
        f"base_model.model.{module}.lora_{name}.weight": factor
        for module, pair in factors.items()
        for name, factor in zip("AB", pair, strict=True)
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(config | fields))
    return folder


def tinker_run(folder, model, targets):
    """Save random factors for `targets`, which are views [..., out, in] of the model's weights, and apply them."""
    base, factors = save_base(model, folder / "base"), {}
    with torch.no_grad():
        for module, view in targets(model).items():
            *experts, rows, columns = view.shape
            # All experts share the factor on the side of the hidden state.
            shared = [1] * len(experts)
            first, second = (experts, shared) if module.endswith("w2") else (shared, experts)
            a, b = factors[module] = torch.randn(*first, RANK, columns), torch.randn(*second, rows, RANK)
            view += ALPHA / RANK * b @ a
    return save_adapter(folder / "adapter", factors), base


def qwen3_moe(model):
    experts, prefix = model.model.layers[1].mlp.experts, "model.layers.1"
    gate, up = experts.gate_up_proj.data.chunk(2, 1)
    return {
        f"{prefix}.mlp.experts.w1": gate,
        f"{prefix}.mlp.experts.w3": up,
        f"{prefix}.mlp.experts.w2": experts.down_proj.data,
        f"{prefix}.self_attn.q_proj": model.model.layers[1].self_attn.q_proj.weight,
        "model.unembed_tokens": model.lm_head.weight,
    }


def gpt_oss(model):
    experts, prefix = model.model.layers[0].mlp.experts, "model.layers.0"
    return {
        f"{prefix}.mlp.experts.w1": experts.gate_up_proj.data[..., ::2].mT,
        f"{prefix}.mlp.experts.w3": experts.gate_up_proj.data[..., 1::2].mT,
        f"{prefix}.mlp.experts.w2": experts.down_proj.data.mT,
        f"{prefix}.attn.o_proj": model.model.layers[0].self_attn.o_proj.weight,
    }


def qwen3_5(model):
    blocks = model.model.layers[0].linear_attn.in_proj_qkv.weight.data.split([16, 16, 8])
    return {f"model.layers.0.linear_attn.in_proj_{name}": block for name, block in zip("qkv", blocks, strict=True)}


def assert_same_weights(folder, model):
    torch.testing.assert_close(load(folder).state_dict(), model.state_dict(), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("targets", [qwen3_moe, gpt_oss, qwen3_5])
def test_tinkers_modules_reach_their_rows_of_the_base(tmp_path, targets):
    adapter, base = tinker_run(tmp_path, model := tiny(targets.__name__), targets)

    assert not merge_lora(adapter, base, tmp_path / "out").warnings
    assert_same_weights(tmp_path / "out", model)


def test_tinkers_experts_reach_a_base_that_was_saved_fused(tmp_path):
    adapter, _ = tinker_run(tmp_path, model := tiny("qwen3_moe"), qwen3_moe)

    merge_lora(adapter, save_base(tiny("qwen3_moe"), tmp_path / "fused", save_original_format=False), tmp_path / "out")

    assert_same_weights(tmp_path / "out", model)


def test_tinkers_head_on_a_tied_base_leaves_the_embedding_alone(tmp_path):
    base = save_base(model := tiny("tied"), tmp_path / "base")
    a, b = torch.randn(RANK, 16), torch.randn(40, RANK)

    merge_lora(save_adapter(tmp_path / "adapter", {"model.unembed_tokens": (a, b)}), base, tmp_path / "out")

    merged = load(tmp_path / "out")
    torch.testing.assert_close(merged.lm_head.weight, model.lm_head.weight + ALPHA / RANK * b @ a)
    assert torch.equal(merged.model.embed_tokens.weight, model.model.embed_tokens.weight)


def test_tinkers_adapter_for_fewer_experts_is_refused(tmp_path):
    pair = torch.randn(1, RANK, 16), torch.randn(2, 16, RANK)
    adapter = save_adapter(tmp_path / "adapter", {"model.layers.0.mlp.experts.w1": pair})

    with pytest.raises(CkptError, match=r"Tinker adapter.*more experts"):
        merge_lora(adapter, save_base(tiny("qwen3_moe"), tmp_path / "base"), tmp_path / "out")


def unsloth_run(folder, *, grouped, shape=(-1,)):
    """A PEFT run whose lora_B is then stored in Unsloth's order for the parameters in `grouped`."""
    config = lora([], r=RANK, target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"])
    run = fine_tune(folder, config, tiny("mixtral"))

    def stored(key, b):
        if "lora_B" not in key or ("gate_up_proj" if "base_layer" in key else "down_proj") not in grouped:
            return b
        return b.view(len(b), RANK, EXPERTS).mT.reshape(len(b), *shape)

    edit_tensors(run.weights, lambda tensors: {key: stored(key, tensor) for key, tensor in tensors.items()})
    run.configure(auto_mapping=read_json(run.adapter / "adapter_config.json")["auto_mapping"] | {"unsloth_fixed": True})
    return run


BOTH = ("gate_up_proj", "down_proj")


def detail(**orders):
    return {"unsloth_fused_expert_lora": {"parameters": {k: {"lora_B_layout": v} for k, v in orders.items()}}}


@pytest.mark.parametrize(
    ("grouped", "fields"),
    [
        (BOTH, {"lora_B_layout": "grouped_by_expert"}),
        ((), {"lora_B_layout": "rank_major"}),
        (["down_proj"], detail(gate_up_proj="rank_major", down_proj="grouped_by_expert")),
        ((), {"auto_mapping": {"unsloth_fixed": True} | detail(gate_up_proj="rank_major", down_proj="rank_major")}),
    ],
)
def test_unsloths_stated_order_of_columns_is_followed(tmp_path, grouped, fields):
    run = unsloth_run(tmp_path, grouped=grouped)
    run.configure(**fields)

    run.merge_and_check()


def test_unsloths_factor_with_an_axis_of_experts_is_grouped(tmp_path):
    unsloth_run(tmp_path, grouped=BOTH, shape=(EXPERTS, RANK)).merge_and_check()


def test_an_early_unsloth_adapter_is_taken_as_grouped_with_a_warning(tmp_path):
    run = unsloth_run(tmp_path, grouped=BOTH)

    with pytest.raises(UsageError, match="Unsloth"):
        run.merge(verify=True)
    (warning,) = run.merge().warnings

    assert "2026.9.5" in warning
    run.check()


def test_an_order_that_differs_between_layers_is_refused(tmp_path):
    run = unsloth_run(tmp_path, grouped=())
    run.configure(**detail(gate_up_proj="mixed", down_proj="mixed"))

    with pytest.raises(UnsupportedError, match="Unsloth"):
        run.merge()


@pytest.mark.parametrize("enabled", [[True, False, True], [False, True, True], [True, True, True]])
@pytest.mark.parametrize(
    ("class_name", "module"),
    [
        ("GPT2LMHeadModel", "transformer.h.1.attn.c_attn"),
        ("BloomForCausalLM", "transformer.h.0.self_attention.query_key_value"),
    ],
)
def test_merged_linear_of_peft_02_computes_what_its_forward_pass_did(tmp_path, class_name, module, enabled):
    base, count = save_base(model := build(class_name), tmp_path / "base"), sum(enabled)
    first = torch.nn.Linear(16, RANK * count, bias=False)
    second = torch.nn.Conv1d(RANK * count, 16 * count, 1, groups=2, bias=False)
    factors = {module: (first.weight.data, second.weight.data)}
    adapter = save_adapter(tmp_path / "adapter", factors, enable_lora=enabled, fan_in_fan_out=True, merge_weights=False)

    assert not merge_lora(adapter, base, tmp_path / "out").warnings

    inputs = torch.randn(1, 5, 16)
    want = model.get_submodule(module)(inputs)
    want[..., torch.tensor(enabled).repeat_interleave(16)] += ALPHA / RANK * second(first(inputs).mT).mT
    torch.testing.assert_close(load(tmp_path / "out").get_submodule(module)(inputs), want)
