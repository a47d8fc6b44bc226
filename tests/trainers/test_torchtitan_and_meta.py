"""torchtitan's checkpoints and Meta's files, held against the logits of torchtitan's models. Its Llama is Meta's."""

import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers

import ckpttools
from tests.trainers.making import assert_computes, errors_of, save_as_meta

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 50, "rope_theta": 500.0}
SCALING = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
QWEN = {"num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 48}
ROUTING = {"num_experts_per_tok": 2, "moe_intermediate_size": 12, "norm_topk_prob": True}
LATENT = {"q_lora_rank": 12, "kv_lora_rank": 16, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 10}
CONFIGS = {
    "llama": {"num_key_value_heads": 2, "intermediate_size": 96, "rms_norm_eps": 1e-5, "max_position_embeddings": 9000}
    | {"rope_scaling": SCALING | {"original_max_position_embeddings": 8192}},
    "qwen3": QWEN,
    "qwen3_moe": QWEN | ROUTING | {"num_experts": 4},
    "deepseek_v3": LATENT
    | ROUTING
    | {"intermediate_size": 48, "n_routed_experts": 4, "first_k_dense_replace": 1, "num_key_value_heads": 4}
    | {"n_group": 1, "topk_group": 1},
}
PARAMS = {"dim": 32, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "rope_theta": 500.0, "use_scaled_rope": True}


@pytest.fixture(scope="module")
def titan(torchtitan, tmp_path_factory):
    folder = shutil.copytree(torchtitan, tmp_path_factory.mktemp("titan"), dirs_exist_ok=True)
    for family, settings in CONFIGS.items():
        transformers.AutoConfig.for_model(family, **SIZES | settings).save_pretrained(folder / family / "base")
    return folder


@pytest.mark.parametrize("family", CONFIGS)
def test_the_model_computes_what_torchtitan_did(titan, tmp_path, family):
    result = ckpttools.convert(titan / family, tmp_path / "out", config_from=titan / family / "base")

    assert not result.warnings
    assert_computes(tmp_path / "out", torch.load(titan / family / "truth.pt")["logits"])
    assert ckpttools.diff(titan / family / "step-10", tmp_path / "out").same


def test_fused_projections_of_later_releases(titan, tmp_path):
    truth = torch.load(titan / "qwen3_moe/truth.pt")
    state = truth["state"]
    state["lm_head.weight"] = state.pop("output.weight")
    for layer in ("layers.0", "layers.1"):
        groups = [state.pop(f"{layer}.attention.w{part}.weight").reshape(2, -1, 32) for part in "qkv"]
        state[f"{layer}.attention.qkv_linear.wqkv.weight"] = torch.cat(groups, 1).reshape(-1, 32)
        gate, down, up = (state.pop(f"{layer}.moe.experts.w{number}") for number in "123")
        state[f"{layer}.feed_forward.routed_experts.w13.weight"] = torch.stack([gate, up], 1)
        state[f"{layer}.feed_forward.routed_experts.w2.weight"] = down
    dcp.save(state, checkpoint_id=tmp_path / "step-1", no_dist=True)

    ckpttools.convert(tmp_path / "step-1", tmp_path / "out", config_from=titan / "qwen3_moe/base")

    assert_computes(tmp_path / "out", truth["logits"])


def test_a_trained_router_bias_without_a_place_is_refused(titan, tmp_path):
    state = torch.load(titan / "qwen3_moe/truth.pt")["state"]
    state["layers.1.moe.expert_bias"][2] = 0.1
    dcp.save(state, checkpoint_id=tmp_path / "step-1", no_dist=True)

    with pytest.raises(ckpttools.UnsupportedError, match="expert_bias"):
        ckpttools.convert(tmp_path / "step-1", tmp_path / "out", config_from=titan / "qwen3_moe/base")


def test_an_order_that_the_files_leave_open_is_asked_for(titan, tmp_path):
    state = torch.load(titan / "llama/truth.pt")["state"]
    state |= {k[:-6] + "bias": torch.zeros(len(t)) for k, t in state.items() if k[-9:-7] in ("wq", "wk", "wv")}
    dcp.save(state, checkpoint_id=tmp_path / "step-1", no_dist=True)
    transformers.Qwen2Config(**SIZES | CONFIGS["llama"]).save_pretrained(base := tmp_path / "base")

    with pytest.raises(ckpttools.NotFoundError, match="--config-from"):
        ckpttools.convert(tmp_path / "step-1", tmp_path / "out")
    with pytest.raises(ckpttools.UnsupportedError, match="--rotary-order pairs"):
        ckpttools.convert(tmp_path / "step-1", tmp_path / "out", config_from=base)
    ckpttools.convert(tmp_path / "step-1", tmp_path / "out", config_from=base, rotary_order="pairs")

    assert_computes(tmp_path / "out", torch.load(titan / "llama/truth.pt")["logits"])


@pytest.mark.parametrize(("ranks", "embedding_axis"), [(1, 0), (2, 0), (2, 1)])
@pytest.mark.parametrize("named", [".", "consolidated.00.pth"])
def test_metas_files(titan, tmp_path, ranks, embedding_axis, named):
    truth = torch.load(titan / "llama/truth.pt")
    save_as_meta(truth["state"], PARAMS, tmp_path / "meta", ranks, embedding_axis)

    ckpttools.convert(tmp_path / "meta" / named, tmp_path / "out")

    assert_computes(tmp_path / "out", truth["logits"])


@pytest.mark.parametrize("lost", ["consolidated.00.pth", "consolidated.01.pth"])
def test_a_lost_file_of_metas_is_found(titan, tmp_path, lost):
    save_as_meta(torch.load(titan / "llama/truth.pt")["state"], PARAMS, tmp_path, 2)
    (tmp_path / lost).unlink()

    assert [error.file.name for error in errors_of(ckpttools.doctor(tmp_path))] == [lost]


def test_a_setting_of_metas_that_ckpt_does_not_know_is_refused(titan, tmp_path):
    save_as_meta(torch.load(titan / "llama/truth.pt")["state"], PARAMS, tmp_path / "meta", 1)
    (tmp_path / "meta/params.json").write_text(json.dumps(PARAMS | {"nope_layer_interval": 4}))

    with pytest.raises(ckpttools.UnsupportedError, match="nope_layer_interval=4"):
        ckpttools.convert(tmp_path / "meta", tmp_path / "out")
