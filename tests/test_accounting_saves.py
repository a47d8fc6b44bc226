"""Every command finds the same saves, and says when one is unreadable, goes away, or holds what it cannot move."""

import json
import os
import shutil
import subprocess

import pytest
import torch

import ckpttools
from tests.accounting import findings, remarks, train_with_trainer, unusual_saves, warned
from tests.support import CKPT, SAMPLES, assert_same_tensors, load_weights, rewrite


@pytest.fixture(scope="module")
def masters():
    """The weights that DeepSpeed reads from the sample trainer-zero2."""
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    return get_fp32_state_dict_from_zero_checkpoint(SAMPLES / "trainer-zero2")


def as_trainer_saves(sample, folder):
    shutil.copytree(SAMPLES / sample, folder)


def as_accelerate_saves(sample, folder):
    shutil.copytree(SAMPLES / sample / "global_step20", folder / "pytorch_model")
    (folder / "latest").write_text("pytorch_model")
    for rank in range(2):
        shutil.copy(SAMPLES / sample / f"rng_state_{rank}.pth", folder / f"random_states_{rank}.pkl")


@pytest.mark.parametrize(
    ("pattern", "save"),
    [
        ("checkpoint-{}", as_trainer_saves),
        ("checkpoints/checkpoint_{}", as_accelerate_saves),
        ("step_{}", as_accelerate_saves),
        ("epoch_{}", as_accelerate_saves),
    ],
)
def test_every_command_takes_the_newest_save_of_a_run(tmp_path, masters, pattern, save):
    run = tmp_path / "run"
    save("trainer-zero3", run / pattern.format(9))
    save("trainer-zero2", newest := run / pattern.format(20))

    assert ckpttools.doctor(run).last_good.path == newest
    assert ckpttools.inspect(run).details["stage"] == 2
    assert ckpttools.diff(run, SAMPLES / "trainer-zero2").same
    assert_same_tensors(ckpttools.load(run), masters)
    for job in (ckpttools.zero_to_fp32, ckpttools.convert):
        assert_same_tensors(load_weights(job(run, tmp_path / f"{job.__name__}.pt").output), masters)
    assert ckpttools.diff(ckpttools.reshard(run, tmp_path / "three", world_size=3).output, newest).same


@pytest.mark.parametrize(
    ("pattern", "weights"), [("step_{}", "model.pt"), ("checkpoint-{}", "weights.pth"), ("epoch_{}", "model.bin")]
)
def test_the_numbered_folders_of_a_plain_loop_are_saves(tmp_path, pattern, weights):
    layer = torch.nn.Linear(4, 4)
    optimizer = torch.optim.Adam(layer.parameters())
    for step in (1, 2, 3):
        layer(torch.ones(4)).sum().backward()
        optimizer.step()
        (folder := tmp_path / pattern.format(step)).mkdir()
        torch.save(layer.state_dict(), folder / weights)
        torch.save(optimizer.state_dict(), folder / "optimizer.pt")

    report = ckpttools.doctor(tmp_path)
    assert (report.healthy, report.last_good.step, findings(report)) == (True, 3, [])

    os.truncate(folder / weights, 700)
    report = ckpttools.doctor(tmp_path)
    assert (report.healthy, report.last_good.step) == (False, 2)


def without_privileges(*arguments, cwd):
    """Run `ckpt` so that permissions bind it, as they do not bind root."""
    drop = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    done = subprocess.run(
        [*drop, *CKPT, arguments[0], "--json", *arguments[1:]], cwd=cwd, capture_output=True, text=True
    )
    return done.returncode, json.loads(done.stdout)


@pytest.mark.parametrize("closed", ["checkpoint-20", "checkpoint-20/global_step20"])
@pytest.mark.parametrize(
    "command",
    ["doctor run", "convert run out", "zero-to-fp32 run out", "resume run --dry-run -- python a.py --output_dir run"],
)
def test_an_unreadable_checkpoint_is_named(tmp_path, command, closed):
    as_trainer_saves("trainer-zero3", tmp_path / "run/checkpoint-10")
    as_trainer_saves("trainer-zero2", tmp_path / "run/checkpoint-20")
    (tmp_path / "run" / closed).chmod(0)
    try:
        status, report = without_privileges(*command.split(), cwd=tmp_path)
    finally:
        (tmp_path / "run" / closed).chmod(0o700)

    said = json.dumps(report["warnings"] if status == 0 else report)
    assert closed in said
    assert "Permission denied" in said
    assert status == 1 or command.startswith("resume")
    assert not (tmp_path / "out").exists()


JOBS = {
    "zero-to-fp32": ckpttools.zero_to_fp32,
    "convert": ckpttools.convert,
    "reshard": lambda *paths, **options: ckpttools.reshard(*paths, world_size=3, **options),
}


@pytest.mark.parametrize("moment", ["first", "last"])
@pytest.mark.parametrize("job", JOBS)
def test_a_checkpoint_that_rotation_deletes_meanwhile_is_not_called_a_wrong_path(
    sample, tmp_path, masters, job, moment
):
    checkpoint, out = sample("trainer-zero2"), tmp_path / "out"
    with pytest.raises(ckpttools.NotFoundError) as mistyped:
        JOBS[job](tmp_path / "typo", out)

    def rotate(done, total):
        if moment == "first" or done == total:
            shutil.rmtree(checkpoint, ignore_errors=True)

    try:
        JOBS[job](checkpoint, out, progress=rotate)
    except ckpttools.CkptError as error:
        failure = error
    else:
        failure = None

    assert not checkpoint.exists()
    if failure:
        assert failure.fix != mistyped.value.fix
        assert str(checkpoint) in failure.message
        assert not out.exists()
    else:
        assert ckpttools.diff(out, SAMPLES / "trainer-zero2").same


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("case", ["muon-z1", "muon-z2", "muon-even"])
def test_muon_state_is_not_resharded_but_its_weights_convert(made_once, tmp_path, case, ranks):
    saved = unusual_saves(made_once) / case

    weights = ckpttools.zero_to_fp32(saved / "checkpoint-3", tmp_path / "model.pt").output
    with pytest.raises(ckpttools.UnsupportedError, match=r"(?i)muon"):
        ckpttools.reshard(saved / "checkpoint-3", tmp_path / "out", world_size=ranks)

    assert_same_tensors(load_weights(weights), torch.load(saved / "truth.pt"))
    assert not (tmp_path / "out").exists()


def optimizer_state(tree):
    return tree["optimizer_state_dict"]["base_optimizer_state"]["state"][0]


def test_the_momentum_of_sgd_is_resharded_although_muons_has_the_same_name(made_once, tmp_path):
    def momentum(folder):
        files = sorted(folder.rglob("*optim_states.pt"))
        return torch.cat([optimizer_state(torch.load(file, weights_only=False))["momentum_buffer"] for file in files])

    checkpoint = unusual_saves(made_once) / "sgd/checkpoint-3"

    resharded = ckpttools.reshard(checkpoint, tmp_path / "out", world_size=4).output

    assert momentum(checkpoint).count_nonzero() > 100
    assert torch.equal(momentum(resharded), momentum(checkpoint))


@pytest.mark.parametrize("shape", [(3,), (100_000,), (8, 8)])
def test_optimizer_state_of_an_unknown_layout_is_not_resharded(sample, tmp_path, shape):
    checkpoint = sample("trainer-zero2")
    for file in checkpoint.rglob("*optim_states.pt"):
        rewrite(file, lambda tree: optimizer_state(tree).update(preconditioner=torch.rand(shape)))

    with pytest.raises(ckpttools.UnsupportedError, match="preconditioner"):
        ckpttools.reshard(checkpoint, tmp_path / "out", world_size=3)


def test_the_tag_that_trainer_exports_under_zero3_is_no_checkpoint(tmp_path):
    run = tmp_path / "run"
    as_trainer_saves("trainer-zero3", run / "checkpoint-20")
    shutil.copytree(run / "checkpoint-20/global_step20", run / "global_step20")
    shutil.copy(run / "checkpoint-20/latest", run)
    torch.save({}, run / "training_args.bin")

    report = ckpttools.doctor(run)

    assert [save.path for save in report.checkpoints] == [run / "checkpoint-20"]
    assert findings(report) == []
    assert ckpttools.zero_to_fp32(run, tmp_path / "out").source == run / "global_step20"
    assert ckpttools.reshard(run, tmp_path / "wider", world_size=3).source == run / "checkpoint-20/global_step20"
    os.truncate(damaged := next((run / "global_step20").glob("*optim_states.pt")), 100)
    assert damaged in [finding.file for finding in ckpttools.doctor(run).findings]


def test_a_final_model_that_the_training_has_gone_past(made_once, tmp_path):
    run = shutil.copytree(made_once("trainer-run", train_with_trainer), tmp_path / "run")
    for name in ("model.safetensors", "config.json"):
        shutil.copy(run / "checkpoint-2" / name, run)

    assert "not its newest checkpoint, checkpoint-4" in remarks(ckpttools.convert(run, tmp_path / "undated"))
    shutil.copy(run / "checkpoint-2/trainer_state.json", run)
    assert f"went on to {run / 'checkpoint-4'}" in warned(ckpttools.convert(run, tmp_path / "dated"))
    shutil.copy(run / "checkpoint-4/trainer_state.json", run)
    assert ckpttools.convert(run, tmp_path / "current").warnings == []
