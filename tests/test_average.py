"""`ckpt average`, held against the mean that torch computes."""

import math

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import save_file

import ckpttools
from tests.lora.runs import build, edit_tensors, load, save_base, shake
from tests.other_tools.pipelines import stable_diffusion
from tests.support import SAMPLES, assert_same_tensors, ckpt_json, load_weights
from tests.test_fill_from_base import STORES_ITS_TIES


def mean(states, weights, dtype):
    pairs = list(zip(states, weights, strict=True))
    return {k: sum(w / sum(weights) * s[k].double() for s, w in pairs).float().to(dtype) for k in states[0]}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("weights", [(), (1, 3, 4), (-1, 2, 1)])
def test_the_weighted_mean_keeps_the_dtype(tmp_path, weights, dtype):
    folders = [save_base(build(seed=seed).to(dtype), tmp_path / str(seed)) for seed in range(3)]

    result = ckpttools.average(folders, tmp_path / "out", weight=weights)

    assert not result.warnings
    assert_same_tensors(
        load_weights(tmp_path / "out"), mean([*map(load_weights, folders)], weights or (1, 1, 1), dtype)
    )


def test_zero_checkpoints_give_their_master_weights(tmp_path):
    sources = [SAMPLES / "trainer-zero2", SAMPLES / "trainer-zero3"]
    masters = [load_weights(ckpttools.zero_to_fp32(source, tmp_path / source.name).output) for source in sources]

    status, report = ckpt_json("average", *sources, "--weight", 1, "--weight", 3, "--output", tmp_path / "out")

    assert (status, report["weights"]) == (0, [0.25, 0.75])
    assert_same_tensors(load_weights(tmp_path / "out"), mean(masters, (1, 3), torch.float32))


def test_names_in_memory_and_on_disk_are_averaged_together(tmp_path):
    settings = {"num_local_experts": 3, "num_key_value_heads": 2, "tie_word_embeddings": True}
    models = [build("MixtralForCausalLM", seed=seed, **settings) for seed in range(3)]
    torch.save(models[0].state_dict(), tmp_path / "state.pt")
    dcp.save({"model": models[1].state_dict()}, checkpoint_id=tmp_path / "fsdp", no_dist=True)
    save_base(models[2], tmp_path / "folder")

    ckpttools.average([tmp_path / name for name in ("state.pt", "fsdp", "folder")], tmp_path / "out")

    wanted = mean([model.state_dict() for model in models], (1, 1, 1), torch.float32)
    assert_same_tensors(load(tmp_path / "out").state_dict(), wanted)
    assert load_weights(tmp_path / "out").keys() == load_weights(tmp_path / "folder").keys()


def test_the_last_good_checkpoints_of_a_run(tmp_path):
    run, data = tmp_path / "run", [{"input_ids": list(range(3, 20)), "labels": list(range(3, 20))}] * 8
    settings = transformers.TrainingArguments(run, max_steps=11, save_steps=1, use_cpu=True, report_to=[])
    transformers.Trainer(build(), settings, train_dataset=data).train()
    edit_tensors(
        run / "checkpoint-11/model.safetensors", lambda t: t | {"model.norm.weight": torch.full((16,), math.nan)}
    )

    result = ckpttools.average(run, tmp_path / "out", last=3)

    states = [load_weights(run / f"checkpoint-{step}") for step in (8, 9, 10)]
    assert_same_tensors(load_weights(tmp_path / "out"), mean(states, (1, 1, 1), torch.float32))
    assert "checkpoint-11" in " ".join(result.notes + result.warnings)
    with pytest.raises(ckpttools.CkptError, match="10 good"):
        ckpttools.average(run, tmp_path / "more", last=11)


@pytest.mark.parametrize(
    ("other", "options", "code"),
    [
        ({"vocab_size": 41}, {}, "different_models"),
        ({"num_hidden_layers": 3}, {}, "different_models"),
        ({}, {"weight": [1]}, "usage"),
        ({}, {"weight": [1, -1]}, "usage"),
        ({}, {"weight": [0.1 + 0.2, -0.3]}, "usage"),
        ({}, {"weight": [1e308, 1e308]}, "usage"),
        ({}, {"last": 2}, "usage"),
    ],
)
def test_what_has_no_mean_is_refused(tmp_path, other, options, code):
    folders = [save_base(build(), tmp_path / "a"), save_base(build(**other), tmp_path / "b")]

    with pytest.raises(ckpttools.CkptError) as caught:
        ckpttools.average(folders, tmp_path / "out", **options)

    assert caught.value.code == code
    assert not (tmp_path / "out").exists()


def test_counters_and_settings_that_differ_are_named(tmp_path):
    folders = [save_base(build(rms_norm_eps=10.0**-count), tmp_path / str(count)) for count in (4, 5)]
    for folder in folders:
        edit_tensors(
            folder / "model.safetensors", lambda t, folder=folder: t | {"seen": torch.tensor(int(folder.name))}
        )

    warnings = " ".join(ckpttools.average(folders, tmp_path / "out").warnings)

    assert "rms_norm_eps" in warnings
    assert "seen" in warnings
    assert load_weights(tmp_path / "out")["seen"] == 5


@pytest.mark.parametrize(
    "key",
    [
        "lora_unet_proj.lora_down.weight",
        "unet.attn.processor.to_q_lora.down.weight",
        "text_encoder.q_proj.lora_linear_layer.up.weight",
        "q_proj.lora_a",
        "q_proj.lora_A",
        "q_proj.lora_right_weight",
        "embed_tokens.lora_embedding_A.default",
        "lora_unet_proj.hada_w1_a",
    ],
)
def test_the_factors_of_any_tools_adapter_are_refused(tmp_path, key):
    files = [tmp_path / f"{name}.safetensors" for name in "ab"]
    for file in files:
        save_file({key: torch.randn(2, 4)}, file)

    with pytest.raises(ckpttools.UnsupportedError, match="merge-lora"):
        ckpttools.average(files, tmp_path / "out.safetensors")


def test_classes_in_another_order_are_named(tmp_path):
    models = [build("LlamaForSequenceClassification", id2label=dict(enumerate(order))) for order in ("ab", "ba")]
    folders = [save_base(model, tmp_path / str(number)) for number, model in enumerate(models)]

    (warning,) = ckpttools.average(folders, tmp_path / "out").warnings

    assert "id2label" in warning


def test_a_scheduler_that_predicts_something_else_is_named(tmp_path):
    for kind in ("v_prediction", "epsilon"):
        pipeline = stable_diffusion()
        pipeline.scheduler.register_to_config(prediction_type=kind)
        pipeline.save_pretrained(tmp_path / kind)

    (warning,) = ckpttools.average([tmp_path / "v_prediction", tmp_path / "epsilon"], tmp_path / "out").warnings

    assert 'prediction_type is "v_prediction", not "epsilon"' in warning


@pytest.mark.parametrize("family", STORES_ITS_TIES)
def test_a_state_dict_repeats_tied_weights_that_a_folder_leaves_out(tmp_path, family):
    model = STORES_ITS_TIES[family]()
    torch.save(model.state_dict(), tmp_path / "state.pt")
    shake(model.parameters())

    ckpttools.average([tmp_path / "state.pt", save_base(model, tmp_path / "folder")], tmp_path / "out")

    wanted = mean([torch.load(tmp_path / "state.pt"), model.state_dict()], (1, 1), torch.float32)
    assert_same_tensors(load(tmp_path / "out", type(model)).state_dict(), wanted)


@pytest.mark.parametrize("order", [1, -1])
def test_gpt2_as_it_is_published_is_averaged_with_its_fine_tune(tmp_path, order):
    models = [build("GPT2LMHeadModel", seed=seed) for seed in range(2)]
    base, tuned = save_base(models[0].transformer, tmp_path / "base"), save_base(models[1], tmp_path / "tuned")
    edit_tensors(base / "model.safetensors", lambda t: t | {"h.0.attn.bias": torch.ones(1, 1, 4, 4).tril()})

    ckpttools.average([base, tuned][::order], tmp_path / "out")

    wanted = mean([model.state_dict() for model in models], (1, 1), torch.float32)
    assert_same_tensors(load(tmp_path / "out").state_dict(), wanted)


def test_a_head_that_the_config_does_not_tie_is_never_dropped(tmp_path):
    tied, untied = build(tie_word_embeddings=True), build()
    untied.load_state_dict(tied.state_dict())

    with pytest.raises(ckpttools.MismatchError, match="lm_head"):
        ckpttools.average([save_base(tied, tmp_path / "a"), save_base(untied, tmp_path / "b")], tmp_path / "out")
