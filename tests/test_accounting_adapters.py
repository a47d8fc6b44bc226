"""What a training changed outside PEFT's one file is merged, or the user is told that it is missing."""

import re
import shlex
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from peft import PeftModel, get_peft_model
from safetensors.torch import save_file

import ckpttools
from tests.accounting import unusual_saves, warned
from tests.lora.runs import build, edit_json, fine_tune, load, lora, read_json, shake
from tests.support import ckpt_json

TOKENS = torch.arange(3, 15)[None]
ROPE = {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0}


@pytest.fixture
def run(tmp_path):
    return fine_tune(tmp_path, lora())


def save(tensors, path):
    tensors = {name: tensor.detach() for name, tensor in tensors.items()}
    (save_file if path.suffix == ".safetensors" else torch.save)(tensors, path)


def train_norms(run, file, prefix="base_model.model."):
    """Move the norms, which PEFT does not save, and keep them in a second file."""
    norms = {prefix + name: weight for name, weight in run.live.get_base_model().named_parameters() if "norm" in name}
    shake(norms.values())
    save(norms, run.adapter / file)


def assert_logits(model, path):
    with torch.no_grad():
        torch.testing.assert_close(model(TOKENS).logits, torch.load(path), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("file", "prefix"),
    [
        ("non_lora_trainables.bin", "base_model.model."),
        ("trainable_params.bin", "base_model.model."),
        ("non_lora_state_dict.bin", ""),
    ],
)
def test_a_second_file_whose_names_fit_the_base_is_merged(run, file, prefix):
    train_norms(run, file, prefix)

    run.merge()

    run.check()
    assert not (run.output / file).exists()


@pytest.mark.parametrize("file", ["norms.safetensors", "extra.pt"])
def test_a_second_file_of_any_name_is_merged_or_warned_of(run, file):
    train_norms(run, file)

    if file not in warned(run.merge()):
        run.check()


@pytest.mark.parametrize(
    ("file", "tensors"),
    [
        ("value_head.safetensors", {"v_head.summary.weight": torch.ones(1, 16)}),
        ("projector.pt", {"0.weight": torch.ones(16, 16)}),
        ("non_lora_trainables.bin", {"base_model.model.model.mm_projector.weight": torch.ones(16, 8)}),
        ("trainable_params.bin", {"base_model.model.model.norm.weight": torch.ones(5)}),
    ],
)
def test_a_second_file_with_no_place_in_the_base_is_a_warning(run, file, tensors):
    save(tensors, run.adapter / file)

    assert file in warned(run.merge())
    run.check()


def test_weights_in_a_subfolder_are_a_warning_unless_they_stand_alone(run):
    for name in ("ref", "checkpoint-3"):
        run.live.save_pretrained(run.adapter / name)
    shutil.copytree(run.base, run.adapter / "merged")
    (run.adapter / "mm_projector").mkdir()
    save({"0.weight": torch.ones(16, 16)}, run.adapter / "mm_projector/model.safetensors")

    result = run.merge(verify=True)

    assert [
        warning for warning in result.warnings if "holds weights" in warning and "mm_projector" not in warning
    ] == []
    assert "mm_projector holds weights" in warned(result)
    assert result.details["verified"] is False


def test_a_step_that_lacks_the_second_file_of_its_run_is_a_warning(run):
    train_norms(run, "non_lora_trainables.bin")
    run.live.save_pretrained(run.adapter / "checkpoint-5")

    result = ckpttools.merge_lora(run.adapter / "checkpoint-5", run.base, run.output)

    assert "non_lora_trainables.bin" in warned(result)


def test_a_base_with_its_adapter_in_a_subfolder_is_not_converted_in_silence(run, tmp_path):
    shutil.copytree(run.adapter, run.base / "adapter")

    result = ckpttools.convert(run.base, tmp_path / "converted")
    advised = shlex.split(re.search(r"`ckpt (merge-lora [^`]*)`", warned(result))[1])
    status, report = ckpt_json(*advised, "--output", run.output)

    assert (status, report["warnings"]) == (0, [])
    run.check()


def test_trainers_own_state_beside_the_adapter_is_no_cause_for_a_warning(run):
    optimizer = torch.optim.AdamW(parameter for parameter in run.live.parameters() if parameter.requires_grad)
    run.live(TOKENS, labels=TOKENS).loss.backward()
    optimizer.param_groups[0]["lr"] = 0.0
    optimizer.step()
    torch.save(optimizer.state_dict(), run.adapter / "optimizer.pt")
    torch.save({"cpu": torch.get_rng_state()}, run.adapter / "rng_state.pth")
    torch.save(transformers.TrainingArguments(run.adapter, use_cpu=True), run.adapter / "training_args.bin")
    run.live.get_base_model().config.save_pretrained(run.adapter)
    edit_json(run.adapter / "config.json", use_cache=False, transformers_version="4.40.0", dtype="bfloat16")

    run.merge_and_check(verify=True)


def test_a_weight_that_only_the_shards_hold_is_merged_or_warned_of(made_once, tmp_path):
    saved = unusual_saves(made_once) / "unfrozen"

    beside = ckpttools.merge_lora(saved / "checkpoint-3", output=tmp_path / "beside")
    shards = ckpttools.merge_lora(saved / "checkpoint-3", output=tmp_path / "shards", tag="global_step3")

    assert_logits(load(shards.output), saved / "logits.pt")
    if "model.norm.weight" not in warned(beside):
        assert_logits(load(beside.output), saved / "logits.pt")


def trained_with(tmp_path, **settings):
    """Fine-tune a base that was loaded with other settings, and save those beside the adapter."""
    run = fine_tune(tmp_path, lora(), **settings)
    run.live.get_base_model().config.save_pretrained(run.adapter)
    return run


SETTINGS = [
    ("rope_parameters", ROPE, "rope"),
    ("rms_norm_eps", 0.1, "rms_norm_eps"),
    ("hidden_act", "relu", "hidden_act"),
]


@pytest.mark.parametrize(("setting", "value", "word"), SETTINGS)
def test_a_config_that_changes_the_computation_is_used_or_warned_of(tmp_path, setting, value, word):
    run = trained_with(tmp_path, **{setting: value})

    result = run.merge()

    if read_json(run.output / "config.json")[setting] == value:
        run.check()
    else:
        assert word in warned(result)
        assert "config.json" in warned(result)


@pytest.mark.parametrize(("setting", "value"), [entry[:2] for entry in SETTINGS])
def test_config_from_the_adapter_gives_the_trained_model(tmp_path, setting, value):
    run = trained_with(tmp_path, **{setting: value})

    run.merge(config_from=run.adapter)

    run.check()


@pytest.mark.parametrize("value", [True, 0.5, {"mode": "fast"}])
def test_an_unknown_adapter_setting_is_a_warning(run, value):
    run.configure(use_next_years_method=value)

    assert "use_next_years_method" in warned(run.merge())


@pytest.mark.parametrize("value", [None, False])
def test_an_unknown_adapter_setting_that_is_off_is_harmless(run, value):
    run.configure(use_next_years_method=value)

    run.merge_and_check()


@pytest.mark.parametrize("doubt", ["value_head.safetensors", "use_next_years_method", "model.norm.weight"])
def test_verify_does_not_vouch_for_a_merge_that_lacks_something(run, made_once, doubt):
    assert run.merge(verify=True).details["verified"] is True
    if doubt == "value_head.safetensors":
        save({"v_head.summary.weight": torch.ones(1, 16)}, run.adapter / doubt)
    elif doubt == "use_next_years_method":
        run.configure(use_next_years_method=True)
    else:
        run.adapter = unusual_saves(made_once) / "unfrozen/checkpoint-3"

    result = run.merge(verify=True, overwrite=True)

    if doubt == "model.norm.weight" and doubt not in warned(result):
        assert_logits(load(run.output), run.adapter.parent / "logits.pt")
    else:
        assert doubt in warned(result)
        assert result.details["verified"] is False


def test_verify_does_not_reject_a_merge_for_using_a_second_file(run):
    train_norms(run, "non_lora_trainables.bin")

    run.merge(verify=True)

    run.check()


@pytest.mark.parametrize("command", ["zero-to-fp32", "merge-lora"])
def test_two_peft_models_in_one_zero_checkpoint_are_refused_by_name(made_once, tmp_path, command):
    checkpoint = unusual_saves(made_once) / "pair/checkpoint-3"
    jobs = {
        "zero-to-fp32": lambda: ckpttools.zero_to_fp32(checkpoint, tmp_path / "out", as_adapter=True),
        "merge-lora": lambda: ckpttools.merge_lora(checkpoint, output=tmp_path / "out"),
    }

    with pytest.raises(ckpttools.CkptError, match=r"(?s)policy.*reward|reward.*policy") as caught:
        jobs[command]()

    assert "--" in caught.value.fix
    assert not (tmp_path / "out").exists()


def test_one_of_two_peft_models_can_be_chosen(made_once, tmp_path):
    saves = unusual_saves(made_once)

    result = ckpttools.zero_to_fp32(
        saves / "pair/checkpoint-3", tmp_path / "out", as_adapter=True, exclude=["reward.*"]
    )

    assert_logits(PeftModel.from_pretrained(load(saves / "base"), result.output), saves / "pair/logits.pt")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("container", ["state.pt", "state.safetensors", "pytorch_model_fsdp_0"])
def test_two_peft_models_in_one_state_dict_are_refused_by_name(run, container):
    state = torch.nn.ModuleDict({"student": run.live, "teacher": get_peft_model(build(), lora())}).state_dict()
    run.weights.unlink()
    run.adapter /= container
    if run.adapter.suffix:
        save(state, run.adapter)
    else:
        dcp.save({"model": state}, checkpoint_id=run.adapter, no_dist=True)

    with pytest.raises(ckpttools.CkptError, match=r"(?s)student.*teacher|teacher.*student"):
        run.merge()

    assert not run.output.exists()


def test_nested_keys_that_flatten_to_one_name_are_refused(tmp_path):
    torch.save({"head": {"weight": torch.ones(2)}, "head.weight": torch.zeros(2)}, tmp_path / "in.pt")

    with pytest.raises(ckpttools.CkptError, match=r"head\.weight"):
        ckpttools.convert(tmp_path / "in.pt", tmp_path / "out.safetensors")
