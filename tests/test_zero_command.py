"""`ckpt zero-to-fp32` as people type it, and its output in transformers and PEFT."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as deepspeed_state_dict
from peft import PeftModel, get_peft_model_state_dict
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import ckpttools
from tests.support import SAMPLES, assert_same_tensors, ckpt, ckpt_json, fingerprint, load_weights, rewrite


def loaded(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


@pytest.mark.parametrize("name", ["trainer-zero2", "trainer-zero3"])
@pytest.mark.parametrize(
    ("flags", "dtype"),
    [
        ([], torch.float32),
        (["--dtype", "float16", "--max_shard_size", "3kb", "--safe_serialization"], torch.float16),
        (["--dtype=bf16", "--file-format", "torch", "--max-shard-size", "2 KiB"], torch.bfloat16),
    ],
)
def test_from_pretrained_loads_the_result(tmp_path, name, flags, dtype):
    assert ckpt("zero-to-fp32", SAMPLES / name, tmp_path / "a model", *flags).returncode == 0

    wanted = {key: tensor.to(dtype) for key, tensor in deepspeed_state_dict(SAMPLES / name).items()}
    assert_same_tensors(loaded(tmp_path / "a model").state_dict(), wanted)
    assert AutoTokenizer.from_pretrained(tmp_path / "a model").eos_token == "</s>"
    assert any((tmp_path / "a model").glob("*.index.json")) == bool(flags)


def test_converting_imports_no_framework(tmp_path):
    script = (
        "import sys, ckpttools; ckpttools.zero_to_fp32(*sys.argv[1:], dtype='bf16');"
        "print(sorted({'torch', 'deepspeed', 'transformers', 'huggingface_hub', 'ml_dtypes'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, SAMPLES / "trainer-zero3", tmp_path]) == b"[]\n"


def test_help_imports_no_numpy():
    script = "import sys, ckpttools.cli; print(sorted({'numpy', 'rich', 'tqdm'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script]) == b"[]\n"


@pytest.mark.parametrize(
    "latest",
    [
        None,
        b"",
        b"global_step20\n",
        b"global_step20\r\n",
        b"\xef\xbb\xbfglobal_step20",
        "global_step20\r\n".encode("utf-16"),
    ],
)
def test_latest_as_editors_and_shells_leave_it(sample, latest):
    folder = sample("trainer-zero3")
    (folder / "latest").unlink()
    if latest is not None:
        (folder / "latest").write_bytes(latest)

    assert ckpttools.zero_to_fp32(folder).source == folder / "global_step20"


@pytest.mark.parametrize(
    ("given", "cwd"),
    [
        ("trainer-zero3/", ""),
        ("trainer-zero3/global_step20/", ""),
        (".", "trainer-zero3"),
        (".", "trainer-zero3/global_step20"),
    ],
)
def test_the_default_output_lies_beside_the_checkpoint(sample, tmp_path, given, cwd):
    sample("trainer-zero3")

    run = ckpt("zero-to-fp32", given, "-q", "--dtype", "bf16", cwd=tmp_path / cwd)

    assert (tmp_path / cwd / run.stdout.strip()).resolve() == tmp_path / "bf16-trainer-zero3"
    assert (tmp_path / "bf16-trainer-zero3/config.json").exists()
    assert run.stderr == ""


def test_an_ambiguous_choice_lists_the_tags(sample, tmp_path):
    folder = sample("trainer-zero3")
    shutil.copytree(folder / "global_step20", folder / "global_step9")
    (folder / "latest").unlink()

    status, report = ckpt_json("zero-to-fp32", folder)
    assert status == 1
    assert "global_step20, global_step9" in report["error"]["fix"]

    status, report = ckpt_json("zero-to-fp32", folder, "-t", "global_step9")
    assert (status, report["tag"]) == (0, "global_step9")


@pytest.mark.parametrize(("latest", "code"), [("global_step99", "tag_not_found"), ("../elsewhere", "unsafe_name")])
def test_a_wrong_latest_is_not_papered_over(sample, latest, code):
    folder = sample("trainer-zero3")
    (folder / "latest").write_text(latest)

    with pytest.raises(ckpttools.CkptError) as caught:
        ckpttools.zero_to_fp32(folder)
    assert (caught.value.code, caught.value.path) == (code, folder / "latest")


def test_a_run_folder_gives_its_newest_checkpoint_and_says_so(tmp_path):
    for step in (9, 10):
        shutil.copytree(SAMPLES / "trainer-zero2", tmp_path / f"checkpoint-{step}")

    run = ckpt("zero-to-fp32", tmp_path)

    assert f"Using {tmp_path / 'checkpoint-10'}, the newest" in run.stderr
    assert (tmp_path / "fp32-checkpoint-10/model.safetensors").exists()


def test_the_old_single_file_form_inside_the_checkpoint(sample):
    folder = sample("trainer-zero3")

    assert ckpt("zero-to-fp32", ".", "pytorch_model.bin", cwd=folder).returncode == 0

    assert_same_tensors(torch.load(folder / "pytorch_model.bin", weights_only=True), deepspeed_state_dict(folder))


def test_writing_into_the_checkpoint_changes_none_of_its_files(sample):
    folder = sample("trainer-zero3")
    before = fingerprint(folder)

    ckpttools.zero_to_fp32(folder, folder, dtype="fp16")

    assert before.items() < fingerprint(folder).items()


def test_a_dry_run_prints_the_true_plan_and_writes_nothing(tmp_path):
    arguments = ("zero-to-fp32", SAMPLES / "trainer-zero3", tmp_path / "out", "--max-shard-size", "5kB")

    _, plan = ckpt_json(*arguments, "--dry-run")
    assert list(tmp_path.iterdir()) == []

    ckpt(*arguments)
    assert plan["files"] == {path.name: path.stat().st_size for path in (tmp_path / "out").iterdir()}


def test_progress_counts_up_to_the_size_of_the_weights(tmp_path, small_blocks):
    calls = []
    result = ckpttools.zero_to_fp32(SAMPLES / "trainer-zero3", tmp_path, progress=lambda *call: calls.append(call))

    assert len(calls) > 2
    assert calls == sorted(calls)
    assert calls[-1] == (result.files["model.safetensors"],) * 2


@pytest.mark.parametrize("flags", [["--dtype", "int8"], ["--max-shard-size", "big"], ["--no-such-flag"]])
def test_wrong_usage_exits_2_with_json(flags):
    status, report = ckpt_json("zero-to-fp32", SAMPLES / "trainer-zero3", "--dry-run", *flags)

    assert (status, report["error"]["code"]) == (2, "usage")


@pytest.fixture
def wrapped(sample):
    """As Lightning or Accelerate would leave it: the model inside a wrapper, and no config."""
    folder = sample("trainer-zero2")
    for path in [*folder.glob("*.json"), folder / "model.safetensors"]:
        path.unlink()

    def wrap(tree):
        tree["module"], *tree["param_shapes"] = (
            {f"model.{name}": value for name, value in entries.items()}
            for entries in (tree["module"], *tree["param_shapes"])
        )

    rewrite(next(folder.glob("*/*model_states.pt")), wrap)
    return folder


def test_a_wrappers_prefix_is_suggested_and_stripped(wrapped, tmp_path):
    assert "`--strip-prefix model.`" in ckpttools.zero_to_fp32(wrapped, dry_run=True).warnings[0]

    result = ckpttools.zero_to_fp32(
        wrapped, strip_prefix="model", config_from=SAMPLES / "trainer-zero2", eos_token="<|end|>"
    )

    model = loaded(result.output)
    assert_same_tensors(model.state_dict(), deepspeed_state_dict(SAMPLES / "trainer-zero2"))
    assert AutoTokenizer.from_pretrained(result.output).eos_token_id == model.config.eos_token_id == 3
    assert model.generation_config.eos_token_id == [3, 2]


def test_a_prefix_that_some_keys_lack_is_refused(tmp_path):
    with pytest.raises(ckpttools.MismatchError, match="lm_head"):
        ckpttools.zero_to_fp32(SAMPLES / "trainer-zero3", tmp_path, strip_prefix="model.")


def test_an_unknown_stop_token_gets_a_suggestion(tmp_path):
    with pytest.raises(ckpttools.NotFoundError, match=r"Did you mean '<\|end\|>'"):
        ckpttools.zero_to_fp32(SAMPLES / "trainer-zero3", tmp_path, eos_token="<|End|>")


def test_a_borrowed_config_with_a_bom_takes_the_trained_vocabulary(wrapped, tmp_path):
    config = json.loads((SAMPLES / "trainer-zero2/config.json").read_text()) | {"vocab_size": 7}
    (tmp_path / "base").mkdir()
    (tmp_path / "base/config.json").write_text(json.dumps(config, indent=1), encoding="utf-8-sig", newline="\r\n")

    result = ckpttools.zero_to_fp32(wrapped, strip_prefix="model.", config_from=tmp_path / "base")

    assert loaded(result.output).config.vocab_size == 18
    assert "vocab_size" in result.warnings[0]


@pytest.mark.parametrize("has_config", [True, False])
def test_a_peft_run_becomes_an_adapter_that_peft_loads(sample, tmp_path, has_config):
    folder = sample("peft-zero3")
    assert "--as-adapter" in " ".join(ckpttools.zero_to_fp32(folder, dry_run=True).warnings)
    if not has_config:
        (folder / "adapter_config.json").unlink()
        with pytest.raises(ckpttools.NotFoundError, match="--lora-alpha"):
            ckpttools.zero_to_fp32(folder, as_adapter=True)

    result = ckpttools.zero_to_fp32(folder, as_adapter=True, lora_alpha=None if has_config else 8)

    base = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(SAMPLES / "trainer-zero3"), dtype=torch.float32)
    model = PeftModel.from_pretrained(base, result.output)
    wanted = {name.replace(".default", ""): tensor for name, tensor in deepspeed_state_dict(folder).items()}
    assert_same_tensors(get_peft_model_state_dict(model, save_embedding_layers=False), wanted)
    assert_same_tensors(load_weights(result.output), wanted)
    assert model.base_model.model.model.layers[0].self_attn.q_proj.scaling == {"default": 4}
