"""Megatron-Core's checkpoints, held against the logits of Megatron-Core's own model."""

import argparse
import re
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml
from transformers import AutoModelForCausalLM

import ckpttools
from tests.lora.runs import fine_tune, load, lora, make_tokenizer, read_json
from tests.support import assert_same_tensors, flip_bit, load_weights, offset_of, rewrite
from tests.trainers.making import TOKENS, assert_computes, config_like, errors_of
from tests.trainers.megatron_run import CASES, PADDED, VOCAB

SAVE = "iter_0000010"


@pytest.fixture
def copy(megatron, tmp_path):
    return lambda case, form: shutil.copytree(megatron / case / form, tmp_path / form)


def logits_of(megatron, case):
    return torch.load(megatron / case / "logits.pt")


def edit_ranks(run, change):
    for path in run.glob("*/mp_rank_*/model_optim_rng.pt"):
        rewrite(path, change)


def arguments_of(save):
    return vars(torch.load(save / "common.pt", weights_only=False)["args"])


def set_arguments(run, **changes):
    rewrite(run / SAVE / "common.pt", lambda common: vars(common["args"]).update(changes))


@pytest.mark.parametrize("form", ["dist", "ranks"])
@pytest.mark.parametrize("case", CASES)
def test_the_model_computes_what_megatron_did(megatron, tmp_path, case, form):
    result = ckpttools.convert(megatron / case / form, tmp_path / "out")

    model = assert_computes(tmp_path / "out", logits_of(megatron, case))
    assert type(model).__name__.startswith(CASES[case][0])
    assert ["padding" in warning for warning in result.warnings] == [True]
    model.save_pretrained(tmp_path / "theirs")
    assert_same_tensors(load_weights(tmp_path / "out"), load_weights(tmp_path / "theirs"))
    assert ckpttools.doctor(megatron / case / form).last_good.step == 10


@pytest.mark.parametrize("case", CASES)
def test_a_config_that_transformers_saved_is_used_and_cuts_the_padding(megatron, tmp_path, case):
    ckpttools.convert(megatron / case / "dist", tmp_path / "padded")
    config = load(tmp_path / "padded").config
    config.vocab_size = VOCAB
    config.save_pretrained(tmp_path / "base")

    result = ckpttools.convert(megatron / case / "ranks", tmp_path / "out", config_from=tmp_path / "base")

    assert not result.warnings
    assert assert_computes(tmp_path / "out", logits_of(megatron, case)).config.vocab_size == VOCAB


def test_llama_3s_scaling_is_written(megatron, tmp_path):
    ckpttools.convert(megatron / "llama3/dist", tmp_path / "out")

    scaling = load(tmp_path / "out").config.rope_parameters
    assert (scaling["rope_type"], scaling["factor"], scaling["original_max_position_embeddings"]) == ("llama3", 8, 8192)


@pytest.mark.parametrize(("stated", "tokens", "rows"), [(VOCAB - 4, 0, VOCAB), (VOCAB, 55, 55), (80, 0, PADDED)])
def test_rows_that_may_be_trained_tokens_are_not_cut(megatron, tmp_path, stated, tokens, rows):
    ckpttools.convert(megatron / "qwen2/dist", tmp_path / "padded")
    base = config_like(tmp_path / "padded", tmp_path / "base", vocab_size=stated)
    if tokens:
        tokenizer = make_tokenizer()
        tokenizer.add_tokens([f"<{index}>" for index in range(tokens - len(tokenizer))])
        tokenizer.save_pretrained(base)

    (warning,) = ckpttools.convert(megatron / "qwen2/dist", tmp_path / "out", config_from=base).warnings

    assert "vocab_size" in warning
    assert load(tmp_path / "out").config.vocab_size == rows


@pytest.mark.parametrize(
    "wrong",
    [
        {"rope_theta": 10_000},
        {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 4},
        {"num_hidden_layers": 2},
        {"intermediate_size": 40},
        {"rms_norm_eps": 1e-6},
        {"attention_bias": True},
        {"tie_word_embeddings": True},
        {"model_type": "gemma", "architectures": ["GemmaForCausalLM"]},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_config_of_another_model_is_refused(megatron, tmp_path, wrong):
    ckpttools.convert(megatron / "uneven/dist", tmp_path / "right")
    base = config_like(tmp_path / "right", tmp_path / "base", **wrong)

    with pytest.raises((ckpttools.MismatchError, ckpttools.UnsupportedError)):
        ckpttools.convert(megatron / "uneven/dist", tmp_path / "out", config_from=base)

    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "argument",
    [
        {"apply_residual_connection_post_layernorm": True},
        {"softmax_type": "off-by-one"},
        {"position_embedding_type": "none"},
        {"rotary_percent": 0.5},
        {"moe_router_pre_softmax": True},
        {"moe_router_topk_scaling_factor": 2.0},
        {"moe_router_score_function": "sigmoid"},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_an_argument_that_no_config_expresses_is_refused(copy, tmp_path, argument):
    set_arguments(run := copy("mixtral", "dist"), **argument)

    with pytest.raises(ckpttools.UnsupportedError, match="--names state-dict"):
        ckpttools.convert(run, tmp_path / "out")

    assert ckpttools.convert(run, tmp_path / "out", names="state-dict").tensor_count == 10


def test_early_releases_stretch_latent_attention_from_the_whole_length(megatron, copy, tmp_path):
    def as_in_release_0_13(common):
        args = vars(common["args"])
        args["max_position_embeddings"] = 512
        del args["rope_type"], args["original_max_position_embeddings"]

    def as_in_release_0_10(common):
        del common["args"].mscale, common["args"].mscale_all_dim

    rewrite((run := copy("deepseek", "dist")) / SAVE / "common.pt", as_in_release_0_13)
    ckpttools.convert(run, tmp_path / "0.13")
    set_arguments(run, mscale=0.5)
    with pytest.raises(ckpttools.UnsupportedError, match="mscale"):
        ckpttools.convert(run, tmp_path / "out")
    rewrite(run / SAVE / "common.pt", as_in_release_0_10)
    ckpttools.convert(run, tmp_path / "0.10")

    for release, scale in (("0.13", 1), ("0.10", 0.707)):
        rope = load(tmp_path / release).config.rope_parameters
        assert (rope["original_max_position_embeddings"], rope["mscale"], rope["mscale_all_dim"]) == (512, scale, scale)


def test_legacy_models_ignore_the_rotary_base(copy, tmp_path):
    def as_legacy(top):
        top["args"].use_legacy_models = True
        top["model"] = {name.replace("linear_proj", "dense"): tensor for name, tensor in top["model"].items()}

    edit_ranks(run := copy("uneven", "ranks"), as_legacy)

    result = ckpttools.convert(run, tmp_path / "out")
    ckpttools.convert(run, tmp_path / "fork", config_from=config_like(tmp_path / "out", tmp_path / "b", rope_theta=500))

    assert any("rotary_base=500" in warning for warning in result.warnings)
    assert [read_json(tmp_path / name / "config.json")["rope_theta"] for name in ("out", "fork")] == [10_000, 500]


def test_without_arguments_a_config_is_asked_for(megatron, tmp_path):
    ckpttools.convert(megatron / "qwen3/dist", tmp_path / "base")
    bare = megatron / "qwen3/start"

    with pytest.raises(ckpttools.NotFoundError, match="--config-from"):
        ckpttools.convert(bare, tmp_path / "out")
    ckpttools.convert(bare, tmp_path / "out", config_from=tmp_path / "base", rotary_order="pairs")

    assert_computes(tmp_path / "out", logits_of(megatron, "qwen3"))


def test_a_tensor_that_no_rule_uses_is_refused_until_it_is_excluded(megatron, copy, tmp_path):
    run = copy("mistral", "ranks")
    rewrite(run / SAVE / "mp_rank_00_001/model_optim_rng.pt", lambda t: t["model"].update({"mtp.norm": torch.ones(3)}))

    with pytest.raises(ckpttools.UnsupportedError, match=re.escape("--exclude 'mtp.*'")):
        ckpttools.convert(run, tmp_path / "out")
    ckpttools.convert(run, tmp_path / "out", exclude=["mtp.*"])

    assert_computes(tmp_path / "out", logits_of(megatron, "mistral"))


def as_transformer_engine(top):
    renamings = {
        r"input_layernorm\.": "self_attention.linear_qkv.layer_norm_",
        r"layers\.0\.pre_mlp_layernorm\.": "layers.0.mlp.linear_fc1.layer_norm_",
        r"q_layernorm\.": "linear_q_up_proj.layer_norm_",
        r"kv_layernorm\.": "linear_kv_up_proj.layer_norm_",
        r"local_experts\.(\d+)\.(.*\.weight)": r"\2\1",
    }
    for pattern, replacement in renamings.items():
        top["model"] = {re.sub(pattern, replacement, name): tensor for name, tensor in top["model"].items()}


def as_one_buffer_of_experts(top):
    model = top["model"]
    for number in (1, 2):
        names = [name for name in model if re.search(rf"local_experts\.\d+\.linear_fc{number}\.weight", name)]
        stack = torch.stack([model.pop(name).T for name in names])
        model[f"decoder.layers.1.mlp.experts.weight{number}"] = stack.reshape((32, -1) if number == 1 else (-1, 32))


def with_norms_minus_one(top):
    top["args"].layernorm_zero_centered_gamma = True
    top["model"] = {name: t - 1 if name.endswith("norm.weight") else t for name, t in top["model"].items()}


@pytest.mark.parametrize("change", [as_transformer_engine, as_one_buffer_of_experts, with_norms_minus_one])
def test_the_forms_that_need_a_gpu(megatron, copy, tmp_path, change):
    edit_ranks(run := copy("deepseek", "ranks"), change)

    ckpttools.convert(run, tmp_path / "out")

    assert_computes(tmp_path / "out", logits_of(megatron, "deepseek"))


@pytest.mark.parametrize("masters", ["named", "flattened", "stale"])
def test_masters_are_used_where_they_have_names(megatron, tmp_path, masters):
    whole = ckpttools.load(megatron / "uneven/dist")
    saved = {"named": lambda t: t, "flattened": lambda t: t.reshape(1, -1), "stale": lambda t: t + 1}[masters]
    state = {name: tensor.bfloat16() for name, tensor in whole.items()}
    state |= {f"optimizer.state.{kind}.{n}": saved(t) for n, t in whole.items() for kind in ("param", "exp_avg")}
    dcp.save(state, checkpoint_id=tmp_path / SAVE, no_dist=True)
    for name in ("common.pt", "metadata.json"):
        shutil.copy(megatron / "uneven/dist" / SAVE / name, tmp_path / SAVE)

    result = ckpttools.convert(tmp_path / SAVE, tmp_path / "out.safetensors")

    wanted = whole if masters == "named" else {name: state[name] for name in whole}
    assert_same_tensors(load_weights(tmp_path / "out.safetensors"), wanted)
    assert any("master" in line for line in result.notes + result.warnings)


@pytest.mark.parametrize(
    ("case", "form", "lost"),
    [
        ("gpt", "ranks", "mp_rank_01_001"),
        ("mixtral", "ranks", "mp_rank_01_001"),
        ("qwen3-moe", "ranks", "mp_rank_01_003"),
        ("qwen2", "ranks", "mp_rank_01"),
        ("gpt", "dist", "__3_0.distcp"),
        ("gpt", "dist", "common.pt"),
        ("gpt", "dist", ".metadata"),
    ],
)
def test_a_lost_file_is_found_and_the_last_good_step_named(copy, tmp_path, case, form, lost):
    run = copy(case, form)
    victim = shutil.copytree(run / SAVE, run / "iter_0000020") / lost
    shutil.rmtree(victim) if victim.is_dir() else victim.unlink()

    report = ckpttools.doctor(run)

    assert [(save.step, save.status) for save in report.checkpoints] == [(10, "good"), (20, "bad")]
    with pytest.raises(ckpttools.CkptError):
        ckpttools.convert(run / "iter_0000020", tmp_path / "out")


def test_a_rank_of_another_step_is_found(copy):
    run = copy("qwen2", "ranks")
    rewrite(run / SAVE / "mp_rank_01/model_optim_rng.pt", lambda top: top.update(iteration=5))

    assert [error.code for error in errors_of(ckpttools.doctor(run))] == ["stale_shard"]


def test_a_collapsed_loss_scale_is_found(copy):
    run = copy("qwen2", "ranks")
    scaler = {"scale": torch.tensor([1.0]), "growth_tracker": 0, "hysteresis_tracker": -9}
    edit_ranks(run, lambda top: top.update(optimizer={"grad_scaler": scaler}))

    assert [error.code for error in errors_of(ckpttools.doctor(run))] == ["loss_scale"]


def test_one_ranks_file_stands_for_the_whole_save(megatron, tmp_path):
    file = megatron / "gpt/ranks" / SAVE / "mp_rank_01_000/model_optim_rng.pt"

    ckpttools.convert(file, tmp_path / "out")
    (warning,) = ckpttools.convert(file, tmp_path / "part.safetensors", key="model").warnings[-1:]

    assert_computes(tmp_path / "out", logits_of(megatron, "gpt"))
    assert "one rank's part" in warning
    with pytest.raises(ckpttools.CkptError):
        ckpttools.convert(file, tmp_path / "folder", key="model", config_from=tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "is_mended"), [("final_layernorm.weight", True), ("layers.0.mlp.linear_fc2.weight", False)]
)
def test_repair_takes_what_another_rank_has(megatron, copy, tmp_path, name, is_mended):
    save = copy("qwen2", "ranks") / SAVE
    file = save / "mp_rank_00/model_optim_rng.pt"
    flip_bit(file, offset_of(file, torch.load(file, weights_only=False)["model"][f"decoder.{name}"]))
    assert file in [error.file for error in errors_of(ckpttools.doctor(save))]

    result = ckpttools.repair(save, tmp_path / "mended")

    assert result.complete is is_mended
    assert [tensor.name for tensor in result.tensors if tensor.status == "lost"] == [f"model.decoder.{name}"] * (
        not is_mended
    )
    if is_mended:
        ckpttools.convert(tmp_path / "mended", tmp_path / "out")
        assert_computes(tmp_path / "out", logits_of(megatron, "qwen2"))


def test_diff_and_average_bring_the_forms_together(megatron, tmp_path):
    dist, ranks = megatron / "mixtral/dist", megatron / "mixtral/ranks"
    ckpttools.convert(dist, tmp_path / "padded")
    base = config_like(tmp_path / "padded", tmp_path / "base", vocab_size=VOCAB)
    ckpttools.convert(dist, tmp_path / "model", config_from=base)

    ckpttools.average([tmp_path / "model", dist, ranks], tmp_path / "mean")

    assert ckpttools.diff(dist, ranks).same
    assert ckpttools.diff(ranks, tmp_path / "model").same
    assert not ckpttools.diff(megatron / "qwen2/dist", tmp_path / "model").same
    assert_same_tensors(load_weights(tmp_path / "mean"), load_weights(tmp_path / "model"))
    assert len(ckpttools.inspect(ranks).files) == 4


def test_an_adapter_merges_into_a_checkpoint(megatron, tmp_path):
    ckpttools.convert(megatron / "qwen3/ranks", tmp_path / "base")
    make_tokenizer().save_pretrained(tmp_path / "base")
    run = fine_tune(
        tmp_path, lora("all-linear"), tmp_path / "base", load_as=AutoModelForCausalLM, inputs={"input_ids": TOKENS}
    )

    ckpttools.merge_lora(run.adapter, base=megatron / "qwen3/ranks", output=tmp_path / "out")

    assert_computes(tmp_path / "out", run.live(TOKENS).logits)
    assert read_json(tmp_path / "out/config.json")["model_type"] == "qwen3"


def as_saved_by_the_bridge(megatron, case, run, **changes):
    """Put the model's settings in run_config.yaml, and the tokenizer in a folder, as Megatron-Bridge does."""
    save = shutil.copytree(megatron / case / "start", run / SAVE)
    model = dict(arguments_of(megatron / case / "dist" / SAVE), _target_="megatron.bridge.GPTModelProvider")
    model["activation_func"] = {"_target_": f"torch.nn.functional.{'silu' if model.pop('swiglu', 0) else 'gelu'}"}
    model["share_embeddings_and_output_weights"] = not model.pop("untie_embeddings_and_output_weights", False)
    model["rope_scaling"] = model.pop("use_rope_scaling", False)
    model.pop("num_experts", None)
    (save / "run_config.yaml").write_text(yaml.safe_dump({"model": model | changes}))
    return save


@pytest.mark.parametrize("case", ["gpt", "llama3", "qwen3", "mistral", "qwen3-moe", "deepseek"])
def test_the_bridges_run_config_stands_for_the_arguments(megatron, tmp_path, case):
    make_tokenizer().save_pretrained(as_saved_by_the_bridge(megatron, case, tmp_path / "run") / "tokenizer")

    assert not ckpttools.convert(tmp_path / "run", tmp_path / "out").warnings

    assert assert_computes(tmp_path / "out", logits_of(megatron, case)).config.vocab_size == VOCAB
    assert (tmp_path / "out/tokenizer.json").exists()
    assert ckpttools.doctor(tmp_path / "run").healthy


@pytest.mark.parametrize(
    "change", [{"_target_": "megatron.bridge.GemmaModelProvider"}, {"activation_func": {"_target_": "own.mish"}}]
)
def test_the_bridges_other_models_are_refused(megatron, tmp_path, change):
    save = as_saved_by_the_bridge(megatron, "llama3", tmp_path / "run", **change)

    with pytest.raises(ckpttools.UnsupportedError, match=r"Gemma|mish"):
        ckpttools.convert(save, tmp_path / "out")


def test_megatron_fsdps_plain_dcp(megatron, tmp_path):
    model = {}
    for name, tensor in ckpttools.load(megatron / "mixtral/ranks").items():
        grouped = "module." + re.sub(r"experts\.(\d+)\.(.*)", r"\2\1", name)
        halves = dict(zip((f"{grouped}_w", f"{grouped}_v"), tensor.chunk(2), strict=True))
        model |= halves if "linear_fc1" in name else {grouped: tensor}
    args = argparse.Namespace(**arguments_of(megatron / "mixtral/dist" / SAVE))
    state = {"args": args, "checkpoint_version": 3.0, "iteration": 10, "model": model}
    dcp.save(state | {"optimizer": {"state": {"exp_avg": torch.ones(3)}}}, checkpoint_id=tmp_path / SAVE, no_dist=True)

    ckpttools.convert(tmp_path / SAVE, tmp_path / "out")

    assert_computes(tmp_path / "out", logits_of(megatron, "mixtral"))
    assert ckpttools.doctor(tmp_path / SAVE).healthy


def test_a_config_of_the_quantised_release_describes_plain_weights(megatron, tmp_path):
    ckpttools.convert(megatron / "deepseek/dist", tmp_path / "plain")
    base = config_like(tmp_path / "plain", tmp_path / "base", quantization_config={"quant_method": "fp8"})

    ckpttools.convert(megatron / "deepseek/dist", tmp_path / "out", config_from=base)

    assert "quantization_config" not in read_json(tmp_path / "out/config.json")


def test_one_ranks_folder_stands_for_the_whole_save(megatron, tmp_path):
    ckpttools.convert(megatron / "gpt/ranks" / SAVE / "mp_rank_01_000", tmp_path / "out")

    assert_computes(tmp_path / "out", logits_of(megatron, "gpt"))


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
def test_doctor_takes_one_file_of_dcp_for_its_save(copy, name):
    save = copy("gpt", "dist") / SAVE
    assert ckpttools.doctor(save / name).healthy
    (save / "__3_0.distcp").unlink()

    assert not ckpttools.doctor(save / name).healthy


def test_repair_does_not_take_one_file_of_dcp_for_a_torch_file(megatron, tmp_path):
    with pytest.raises(ckpttools.UsageError, match="Repair the folder"):
        ckpttools.repair(megatron / "gpt/dist" / SAVE / "__0_0.distcp", tmp_path / "mended")


@pytest.mark.parametrize("is_exported", [False, True])
@pytest.mark.parametrize("named", [".", "global_step_10", "global_step_10/actor", "global_step_10/actor/dist_ckpt"])
def test_verls_folders_around_a_megatron_save(megatron, tmp_path, named, is_exported):
    ckpttools.convert(megatron / "uneven/dist", tmp_path / "base")
    actor = (run := tmp_path / "run") / "global_step_10/actor"
    shutil.copytree(megatron / "uneven/start", actor / "dist_ckpt")
    config_like(tmp_path / "base", actor / "huggingface", vocab_size=PADDED if is_exported else VOCAB)
    if is_exported:  # By default verl saves only the optimizer through Megatron.
        for path in (actor / "dist_ckpt").glob("*.distcp"):
            path.unlink()
        dcp.save({"optimizer.bucket_idx_0.param": torch.ones(9)}, checkpoint_id=actor / "dist_ckpt", no_dist=True)
        shutil.copy(tmp_path / "base/model.safetensors", actor / "huggingface")

    ckpttools.convert(run / named, tmp_path / "out")

    model = assert_computes(tmp_path / "out", logits_of(megatron, "uneven"))
    assert model.config.vocab_size == (PADDED if is_exported else VOCAB)
    assert ckpttools.doctor(run / named).healthy
    (actor / "dist_ckpt/__0_0.distcp").unlink()
    assert len(errors_of(ckpttools.doctor(run / named))) == 1
