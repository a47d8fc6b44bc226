"""mlx-lm makes the adapters, and its own `fuse` gives the right weights."""

import json
import shutil

import mlx.core as mx
import mlx_lm.utils
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.tuner.utils import linear_to_lora_layers

from ckpttools import CkptError, UnsupportedError, UsageError, merge_lora
from tests.lora.runs import build, edit_json, edit_tensors, load, read_json, save_base
from tests.other_tools.families import tiny

mx.disable_compile()
# mlx-lm reads these under the names that the published configs have.
PUBLISHED = {"qwen3_moe": {"rope_theta": 10000.0, "num_experts": 3}, "qwen3_5": {"model_type": "qwen3_5"}}


def in_mlx(folder):
    family = read_json(folder / "config.json")["model_type"].removesuffix("_text")
    if family == "gpt_oss":  # mlx-lm finds its experts only under the names that it gives to quantised ones.
        folder = shutil.copytree(folder, folder.with_name(f"{folder.name}-for-mlx"))
        edit_tensors(
            folder / "model.safetensors",
            lambda all: {k + ".weight" * (t.ndim == 3): t.mT if t.ndim == 3 else t for k, t in all.items()},
        )
    return mlx_lm.utils.load_model(folder, model_config=PUBLISHED.get(family))[0]


def train(base, adapter, kind="lora", **settings):
    """Save an adapter as `mlx_lm.lora` does, and return the fused model's weights."""
    mx.random.seed(0)
    model = in_mlx(base)
    model.freeze()
    settings = {"rank": 3, "scale": 2.5, "dropout": 0.0} | settings
    if kind == "full":
        for layer in model.layers:
            layer.unfreeze()
    else:
        linear_to_lora_layers(model, 2, settings, use_dora=kind == "dora")
    trained = {k: v + 0.05 * mx.random.normal(v.shape) for k, v in tree_flatten(model.trainable_parameters())}
    model.update(tree_unflatten(list(trained.items())))
    adapter.mkdir()
    for name in ("adapters.safetensors", "0000100_adapters.safetensors"):
        mx.save_safetensors(str(adapter / name), trained)
    config = {"model": str(base), "fine_tune_type": kind, "num_layers": 2, "iters": 100, "lora_parameters": settings}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    if fused := [(name, module.fuse()) for name, module in model.named_modules() if hasattr(module, "fuse")]:
        model.update_modules(tree_unflatten(fused))
    return dict(tree_flatten(model.parameters()))


def assert_merges_to(want, adapter, output, **options):
    result = merge_lora(adapter, output=output, **options)
    got = dict(tree_flatten(in_mlx(output).parameters()))
    assert not result.warnings
    assert got.keys() == want.keys()
    for name in want:
        np.testing.assert_allclose(np.array(got[name]), np.array(want[name]), atol=1e-5, err_msg=name)


@pytest.mark.parametrize("kind", ["lora", "full"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "qwen3_moe", "gpt_oss", "qwen3_5"])
def test_an_adapter_merges_as_mlx_fuses_it(tmp_path, family, kind):
    model = tiny(family)
    base = save_base(model.transformer if family == "gpt2" else model, tmp_path / "base")
    want = train(base, tmp_path / "adapters", kind)

    assert_merges_to(want, tmp_path / "adapters", tmp_path / "out")
    load(tmp_path / "out")


@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_an_embedding_is_merged_and_stays_tied(tmp_path, kind):
    base = save_base(tiny("tied"), tmp_path / "base")
    want = train(base, tmp_path / "adapters", kind, keys=["model.embed_tokens", "self_attn.q_proj", "mlp.up_proj"])

    assert_merges_to(want, tmp_path / "adapters", tmp_path / "out")
    assert read_json(tmp_path / "out/config.json")["tie_word_embeddings"] is True


@pytest.mark.parametrize("keys", [["mlp.experts.up_proj"], ["mlp.experts.down_proj"]])
def test_one_projection_of_fused_experts_is_merged_alone(tmp_path, keys):
    want = train(save_base(tiny("gpt_oss"), tmp_path / "base"), tmp_path / "adapters", keys=keys)

    assert_merges_to(want, tmp_path / "adapters", tmp_path / "out")


def test_a_base_that_mlx_converted_keeps_its_stacks_of_experts(tmp_path):
    base = save_base(tiny("qwen3_moe"), tmp_path / "base")
    shutil.copytree(base, tmp_path / "mlx", ignore=shutil.ignore_patterns("*.safetensors"))
    mlx_lm.utils.save_model(tmp_path / "mlx", in_mlx(base))
    want = train(tmp_path / "mlx", tmp_path / "adapters")

    assert_merges_to(want, tmp_path / "adapters/0000100_adapters.safetensors", tmp_path / "out")


def test_a_base_that_mlx_quantised_is_refused_by_name(tmp_path):
    base = save_base(build(hidden_size=32, intermediate_size=32), tmp_path / "base")
    model, config = mlx_lm.utils.quantize_model(in_mlx(base), read_json(base / "config.json"), 32, 4)
    mlx_lm.utils.save_model(tmp_path / "4bit", model)
    mlx_lm.utils.save_config(config, tmp_path / "4bit/config.json")
    train(tmp_path / "4bit", tmp_path / "adapters")

    with pytest.raises(UnsupportedError, match="MLX"):
        merge_lora(tmp_path / "adapters", output=tmp_path / "out")


def test_an_early_config_with_an_alpha_needs_the_scale_to_be_settled(tmp_path):
    want = train(save_base(tiny("llama"), tmp_path / "base"), adapter := tmp_path / "adapters")
    early = {"model": str(tmp_path / "base"), "lora_parameters": {"rank": 3, "alpha": 6, "scale": 1.25}}
    (adapter / "adapter_config.json").write_text(json.dumps(early))

    with pytest.raises(UnsupportedError, match="early mlx-lm"):
        merge_lora(adapter, output=tmp_path / "out")
    assert_merges_to(want, adapter, tmp_path / "out", lora_alpha=1.25 * 6)


def test_a_norm_that_mlx_shifts_in_an_unknown_family_is_refused(tmp_path):
    train(save_base(tiny("llama"), tmp_path / "base"), adapter := tmp_path / "adapters", "full")
    edit_tensors(adapter / "adapters.safetensors", lambda all: {k: t + ("norm" in k) for k, t in all.items()})

    with pytest.raises(CkptError, match="further from the base's"):
        merge_lora(adapter, output=tmp_path / "out")


def test_peft_is_not_asked_to_vouch_for_an_mlx_adapter(tmp_path):
    train(save_base(tiny("llama"), tmp_path / "base"), adapter := tmp_path / "adapters")

    with pytest.raises(UsageError, match="from MLX"):
        merge_lora(adapter, output=tmp_path / "out", verify=True)
    edit_json(adapter / "adapter_config.json", lora_parameters=None)
    with pytest.raises(CkptError, match=r"no lora_parameters\.scale"):
        merge_lora(adapter, output=tmp_path / "out")
