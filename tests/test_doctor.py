"""Each kind of damage, inflicted on a real checkpoint, is found, and the command offered for it works."""

import json
import math
import os
import re
import shlex
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckpttools
from ckpttools.health.loss import find_divergence
from tests.support import SAMPLES, ckpt, ckpt_json, fingerprint, flip_bit, offset_of, rewrite
from tests.test_zero_damage import DAMAGE, shard


def findings(report):
    return [*report.findings, *(finding for checkpoint in report.checkpoints for finding in checkpoint.findings)]


def zero_out(path, start, nbytes):
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(bytes(nbytes))


def paste(finding):
    """Run the command in a finding's fix, and return the output that it names."""
    words = shlex.split(re.search(r"`ckpt ((?:repair|resize)[^`]*)`", finding.fix)[1])
    run = ckpt(*words)
    assert os.path.exists(words[-1]), run.stderr
    return words[-1]


@pytest.mark.parametrize("name", ["trainer-zero2", "trainer-zero3"])
@pytest.mark.parametrize("quick", [True, False])
def test_a_healthy_checkpoint_raises_no_alarm(name, quick):
    report = ckpttools.doctor(SAMPLES / name, quick=quick)

    assert findings(report) == []
    assert (report.last_good.step, report.last_good.world_size, report.last_good.resumable) == (20, 2, True)


def test_no_layout_raises_an_alarm(trained):
    assert [case.name for case in trained.iterdir() if findings(ckpttools.doctor(case / "checkpoint"))] == []


@pytest.mark.parametrize("kind", DAMAGE)
@pytest.mark.parametrize("name", ["trainer-zero2", "trainer-zero3"])
def test_damage_to_a_shard(sample, name, kind):
    folder, (inflict, code) = sample(name), DAMAGE[kind]
    path = shard(folder, 1)
    inflict(path)
    before = fingerprint(folder)

    report = ckpttools.doctor(folder)

    assert [(finding.code, finding.file) for finding in findings(report)] == [(code, path)]
    assert report.last_good is None
    assert fingerprint(folder) == before
    if name == "trainer-zero2":
        assert ckpttools.doctor(paste(findings(report)[0])).healthy


def test_nan_in_a_moment(sample):
    folder = sample("trainer-zero2")
    rewrite(
        shard(folder, 0),
        lambda t: t["optimizer_state_dict"]["base_optimizer_state"]["state"][0]["exp_avg"][:1].fill_(math.nan),
    )

    assert ckpttools.doctor(folder, quick=True).healthy
    (finding,) = findings(ckpttools.doctor(folder))
    assert finding.code == "non_finite"
    assert "exp_avg" in finding.message


def test_zero3_placeholders_saved_as_an_adapter(sample):
    folder = sample("peft-zero3")
    weights = folder / "adapter_model.safetensors"
    save_file({name: torch.empty(0) for name in load_file(weights)}, weights)

    (finding,) = findings(ckpttools.doctor(folder))
    assert finding.code == "placeholders"
    assert findings(ckpttools.doctor(paste(finding))) == []
    shutil.rmtree(folder / "global_step20")
    assert not ckpttools.doctor(weights).healthy


@pytest.fixture
def model(tmp_path):
    return ckpttools.zero_to_fp32(SAMPLES / "trainer-zero3", tmp_path / "a model", max_shard_size="9kB").output


def change_index(model, change):
    index = json.loads((model / "model.safetensors.index.json").read_text())
    change(index["weight_map"])
    (model / "model.safetensors.index.json").write_text(json.dumps(index))


def forget_second_shard(weight_map):
    for name in [name for name, file in weight_map.items() if "00002-of" in file]:
        del weight_map[name]


def add_token(model):
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": 18, "content": "<new>"})
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))


def append_bytes(model):
    with open(next(model.glob("*00001-of*")), "ab") as file:
        file.write(b"stray")


@pytest.mark.parametrize(
    ("inflict", "code"),
    [
        (lambda model: change_index(model, lambda names: names.popitem()), "bad_index"),
        (lambda model: (model / "model.safetensors.index.json").unlink(), "bad_index"),
        (lambda model: (model / "model.safetensors.index.json").write_text("{"), "bad_index"),
        (lambda model: next(model.glob("*00002-of*")).unlink(), "missing_shard"),
        (lambda model: os.truncate(next(model.glob("*00002-of*")), 5000), "truncated"),
        (lambda model: change_index(model, forget_second_shard), "bad_index"),
        (append_bytes, "trailing_bytes"),
        (add_token, "tokenizer_too_large"),
    ],
)
def test_damage_to_a_model_folder(model, inflict, code):
    assert findings(ckpttools.doctor(model)) == []
    inflict(model)

    (finding,) = findings(ckpttools.doctor(model, quick=True))

    assert (finding.code, finding.severity) == (code, "error")
    remaining = [left.code for left in findings(ckpttools.doctor(paste(finding)))]
    assert remaining == ["lost_in_repair"] * (code in ("missing_shard", "truncated"))


@pytest.mark.parametrize(("start", "severity"), [(8192, "error"), (9001, "error"), (11001, "warning")])
def test_a_zeroed_range_without_a_checksum(tmp_path, start, severity):
    save_file({name: torch.randn(50, 50) for name in "abcd"}, path := tmp_path / "x.safetensors")
    zero_out(path, start, 16384)

    report = ckpttools.doctor(path)

    assert {(finding.code, finding.severity) for finding in report.findings} == {("zeroed", severity)}
    if severity == "error":
        assert list(load_file(paste(report.findings[0]))) == ["d"]


def test_zeros_that_belong_raise_no_alarm(tmp_path):
    padded = torch.cat([torch.zeros(1, 3000), torch.randn(5, 3000), torch.zeros(4, 3000)])
    tensors = {"embed.weight": padded, "lora_B": torch.zeros(90, 90), "eye": torch.eye(3000)[:4], "z": torch.randn(9)}
    save_file(tensors | {"mask": torch.ones(4, 3000).tril().log()}, tmp_path / "x.safetensors")

    assert findings(ckpttools.doctor(tmp_path / "x.safetensors")) == []


@pytest.fixture
def trainer_run(tmp_path):
    """A run with the given losses, ten log entries apart, saved by torch and safetensors in Trainer's layout."""

    def make(losses, scales=None):
        log = [{"step": 10 * n, "loss": 0.0 if math.isnan(x) else x, "grad_norm": x} for n, x in enumerate(losses, 1)]
        for number in range(1, len(losses) // 10 + 1):
            (folder := tmp_path / "run" / f"checkpoint-{100 * number}").mkdir(parents=True)
            shutil.copy(SAMPLES / "trainer-zero2/model.safetensors", folder)
            for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth"):
                torch.save({"state": torch.arange(50.0)}, folder / name)
            (folder / "trainer_state.json").write_text(json.dumps({"log_history": log[: 10 * number]}))
            if scales:
                scale, quiet = scales[number - 1]
                state = torch.amp.GradScaler("cpu", init_scale=scale).state_dict() | {"_growth_tracker": quiet}
                torch.save(state, folder / "scaler.pt")
        return tmp_path / "run"

    return make


FALLING = [3 / (1 + n / 4) + 0.02 * (n % 3) for n in range(30)]


@pytest.mark.parametrize(
    ("losses", "scales", "verdicts"),
    [
        (FALLING, None, ["", "", ""]),
        ([*FALLING[:22], 6, 5, *FALLING[24:]], None, ["", "", ""]),
        (FALLING[:22] + [4.0] * 8, None, ["", "", "loss diverged"]),
        (FALLING[:15] + [math.nan] * 15, None, ["", "loss is NaN", "loss is NaN"]),
        (FALLING, [(2.0**20, 2), (8192, 90), (4096, 3)], ["", "", ""]),
        (FALLING, [(65536, 100), (1024, 0), (1e-20, 0)], ["", "loss scale collapsed", "loss scale collapsed"]),
    ],
)
def test_the_last_good_step(trainer_run, losses, scales, verdicts):
    status, report = ckpt_json("doctor", trainer_run(losses, scales))

    assert [checkpoint["reason"] for checkpoint in report["checkpoints"]] == verdicts
    assert report["last_good"]["step"] == 100 * verdicts.count("")
    assert status == any(verdicts)


@pytest.mark.parametrize(("before", "is_nan"), [(0.4, True), (0.0001, False)])
def test_a_loss_of_zero_where_trainer_logs_no_gradient_norm(sample, before, is_nan):
    log = [{"step": step, "loss": loss} for step, loss in enumerate([before, 0.0, 0.0])]

    saved = sample("trainer-zero2")
    (saved / "trainer_state.json").write_text(json.dumps({"global_step": 20, "log_history": log}))

    assert [loss is None for _, loss in ckpttools.doctor(saved, quick=True).losses] == [False, is_nan, is_nan]


def test_a_loss_that_wanders_near_zero_has_not_diverged():
    assert find_divergence([2.0 / 2**n for n in range(15)] + [1e-5] * 60 + [1e-3] * 6) is None


def test_an_old_damaged_checkpoint_does_not_condemn_later_ones(trainer_run):
    run = trainer_run(FALLING)
    flip_bit(path := run / "checkpoint-100/optimizer.pt", offset_of(path, torch.arange(50.0)))
    (run / "checkpoint-300/scheduler.pt").unlink()

    printed = ckpt("doctor", run)

    assert re.search(r"100 .* bad +damaged data\s+200 .* good\s+300 .* bad +missing file", printed.stdout)
    assert re.search(r"\+-+X-+o-+X\n +step 10 +300\n", printed.stdout)
    assert f"ckpt resume {run} --step 200" in printed.stdout
    assert ckpt("doctor", run, "-q").stdout == f"{run / 'checkpoint-200'}\n"


@pytest.fixture
def bare_run(trained, checkpoint):
    run = checkpoint("z2-fp16")
    shutil.copytree(trained / "z2-fp16/earlier/global_step2", run / "global_step2")
    return run


def test_deepspeeds_loss_scale_at_its_floor(bare_run):
    for path in bare_run.glob("global_step3/*optim_states.pt"):
        rewrite(
            path, lambda t: vars(t["optimizer_state_dict"]["loss_scaler"]).update(cur_scale=1, last_overflow_iter=2)
        )

    report = ckpttools.doctor(bare_run)

    assert [finding.code for finding in findings(report)] == ["wrong_latest", "loss_scale"]
    assert report.last_good.step == 2


def test_latest_names_a_tag_that_is_gone(bare_run):
    shutil.rmtree(bare_run / "global_step3")

    report = ckpttools.doctor(bare_run)

    assert [(checkpoint.step, checkpoint.status) for checkpoint in report.checkpoints] == [(2, "good"), (3, "bad")]
    with open(os.path.join(paste(report.findings[0]), "latest")) as latest:
        assert latest.read() == "global_step2"


def test_a_lightning_run_with_its_infinite_best_score(tmp_path):
    for step, value in ((5, 1.0), (10, math.nan)):
        tree = {"global_step": step, "state_dict": {"w": torch.full((3,), value)}, "best": torch.tensor(math.inf)}
        torch.save(tree, tmp_path / f"epoch=0-step={step}.ckpt")

    assert [(c.step, c.status) for c in ckpttools.doctor(tmp_path).checkpoints] == [(5, "good"), (10, "bad")]


def test_a_file_whose_data_never_arrived(tmp_path):
    save_file({name: torch.zeros(50, 50) for name in "ab"}, tmp_path / "x.safetensors")

    assert [(f.code, f.severity) for f in ckpttools.doctor(tmp_path / "x.safetensors").findings] == [
        ("zeroed", "error")
    ]


def test_a_hole_in_a_torch_file_saved_without_crcs(tmp_path):
    torch.serialization.set_crc32_options(False)
    torch.save({"mask_decoder.weight": torch.randn(300, 300)}, path := tmp_path / "x.pt")
    torch.serialization.set_crc32_options(True)
    zero_out(path, 65536, 65536)

    (finding,) = ckpttools.doctor(path).findings
    assert (finding.severity, "65,536 to 131,072" in finding.message) == ("error", True)


def test_the_shards_are_the_checksum_of_the_safetensors_beside_them(sample):
    folder = sample("trainer-zero2")
    flip_bit(folder / "model.safetensors", 8000)

    (finding,) = findings(ckpttools.doctor(folder))

    assert finding.code == "stale_weights"
    assert ckpttools.diff(
        os.path.join(paste(finding), "model.safetensors"), SAMPLES / folder.name / "model.safetensors"
    ).same


def test_a_lossy_repair_does_not_become_the_last_good_step(trainer_run):
    run = trainer_run(FALLING)
    os.truncate(run / "checkpoint-300/model.safetensors", 9000)

    copy = paste(findings(ckpttools.doctor(run))[0])

    assert ckpttools.doctor(run).last_good.step == 200
    assert ckpttools.doctor(copy).last_good is None


def test_the_samples_are_diagnosed_as_the_readme_says():
    assert ckpttools.doctor(SAMPLES / "lora-added-tokens/checkpoint-100").healthy
    assert [f.code for f in findings(ckpttools.doctor(SAMPLES / "damaged"))] == ["crc_mismatch", "truncated"]
