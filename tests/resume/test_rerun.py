"""One command that is safe to run again, and what `--auto` decides."""

import json
import os
import shlex
import shutil
import signal
import sys
from pathlib import Path

import pytest

import ckpttools
from ckpttools.resuming.changes import Changes
from ckpttools.resuming.journal import JOURNAL
from ckpttools.resuming.sameness import changed_words, in_any_job, left_to_the_script
from tests.resume.launching import launch
from tests.resume.quick_jobs import SCRIPT, TRAIN, job, template  # noqa: F401
from tests.support import fingerprint

# ruff: noqa: F811

# Ends ckpt as SIGKILL would, just before the Nth rename that it makes of a checkpoint.
DIES_IN_A_ROLLBACK = """
import os, sys
from ckpttools.cli import main
left = int(sys.argv.pop(1))
def audit(event, arguments):
    global left
    if event == "os.rename" and "step_" in str(arguments[0]) and (left := left - 1) == 0:
        os._exit(137)
sys.addaudithook(audit)
main()
"""


def auto(command=TRAIN, **options):
    return ckpttools.run(command, auto=True, grace_seconds=1, **options)


def refusal(call, *arguments, **options):
    with pytest.raises(ckpttools.CkptError) as caught:
        call(*arguments, **options)
    return caught.value.code


def test_rollback_outlives_a_killed_ckpt_and_a_finished_run_is_left_alone(job):
    job.suffers(unstable=[25], wait=[45])
    job.stop_at(45, "run", "--auto", "--", *TRAIN, "--master_port", "1")

    result = auto([*TRAIN, "--master_port", "2"])
    again = auto([*TRAIN, "--master_port", "3"])

    assert job.launches() == [("out", 1, 1), ("out-resume-1", 21, 0.5), ("out-resume-1", 41, 0.5)]
    assert [attempt.outcome for attempt in result.attempts] == ["nan_loss", "interrupted", "finished"]
    assert (again.outcome, again.exit_status, again.output, again.warnings) == ("finished", 0, result.output, ())


@pytest.mark.parametrize(("flags", "rename"), [(["--in-place"], 2), ([], 2)])
def test_kill_in_the_middle_of_a_rollback_loses_nothing_and_cuts_the_rate_once(job, flags, rename):
    job.suffers(unstable=[25])
    killed = job.submit(
        rename, "run", "--auto", *flags, "--", *TRAIN, program=[sys.executable, "-c", DIES_IN_A_ROLLBACK]
    )
    assert killed.wait() == 137
    saves = len(list(Path("out").rglob("optimizer.bin")))

    result = auto(in_place=bool(flags))

    assert job.launches()[1:] == [("out" if flags else "out-resume-1", 21, 0.5)]
    assert (result.output / "final").read_text() == "sound"
    assert len(list(Path("out").rglob("optimizer.bin"))) == saves + 4 * bool(flags)


def test_experiments_behind_one_wrapper_keep_to_their_own_folders_and_a_second_ckpt_is_refused(job, monkeypatch):
    job.suffers(wait=[35])
    monkeypatch.setenv("OUT", "a")
    first = job.submit("run", "--auto", "--", *SCRIPT)
    job.wait_at(35)
    assert refusal(auto, SCRIPT) == refusal(ckpttools.resume, "a", SCRIPT, in_place=True) == "run_in_use"

    monkeypatch.setenv("OUT", "b")
    assert ckpttools.resume(None, SCRIPT, auto=True).output.name == "b", "as the batch script of 0.1.0 does"
    assert refusal(ckpttools.resume, None, [*SCRIPT, "--output_dir", "c"], lr_scale=0.5) == "other_run"
    first.terminate()
    assert first.wait() == 143
    monkeypatch.setenv("OUT", "a")
    ckpttools.resume(None, SCRIPT, auto=True)

    assert job.launches() == [("a", 1, 1), ("b", 1, 1), ("a", 31, 1)]


def test_batch_script_takes_up_a_run_that_has_records_and_no_journal(job):
    job.suffers(unstable=[25], wait=[45])
    job.stop_at(45, "run", "--auto", "--", *TRAIN, number=signal.SIGTERM)
    Path("out", JOURNAL).unlink()

    ckpttools.resume(None, TRAIN, auto=True)

    assert job.launches()[-1] == ("out-resume-1", 41, 0.5)


def test_stamped_folder_is_found_again_by_the_same_slurm_job_alone(job, monkeypatch):
    job.suffers(requeue=[25])
    for folder, job_id, status in (("08-00-00", "7", 99), ("09-00-00", "8", 0), ("10-00-00", "7", 0)):
        monkeypatch.setenv("SLURM_JOB_ID", job_id)
        monkeypatch.setenv("OUT", f"outputs/2026-01-31/{folder}")
        assert auto(SCRIPT).exit_status == status

    assert job.launches() == [("08-00-00", 1, 1), ("09-00-00", 1, 1), ("08-00-00", 21, 1)]


def test_interrupted_resume_goes_on_and_other_arguments_start_from_the_old_run(job):
    ckpttools.run(TRAIN)
    old = fingerprint(Path("out"))
    job.suffers(wait=[45], crash=[15])
    job.stop_at(45, "resume", "out", "--step", 20, "--lr-scale", 0.5, number=signal.SIGTERM)

    assert ckpttools.resume("out", step=20, lr_scale=0.5, dry_run=True).attempts[0].step == 40
    ckpttools.resume("out", step=20, lr_scale=0.5)
    ckpttools.resume("out", step=10, auto=True)

    assert job.launches()[1:] == [
        ("out-resume-1", 21, 0.5),
        ("out-resume-1", 41, 0.5),
        ("out-resume-2", 11, 1),
        ("out-resume-2", 11, 1),
    ]
    assert fingerprint(Path("out")) == old


def test_asked_step_is_not_followed_by_a_later_step_of_the_old_run(job):
    ckpttools.run(TRAIN)
    job.suffers(wait=[25])
    job.stop_at(25, "resume", "out", "--step", 20, "--auto", number=signal.SIGTERM)
    shutil.rmtree("out-resume-1/step_20")  # As rotation would.

    ckpttools.resume("out", step=20, auto=True)

    assert job.launches()[-1] == ("out-resume-1", 21, 1)


def test_in_place_moves_later_saves_aside_keeps_the_log_and_a_refusal_puts_them_back(job):
    ckpttools.run(TRAIN)
    saves = {path.name: fingerprint(path) for path in Path("out").glob("step_*")}

    assert refusal(ckpttools.resume, "out", ["true"], step=40, in_place=True) == "hook_not_loaded"
    assert {path.name: fingerprint(path) for path in Path("out").glob("step_*")} == saves
    ckpttools.resume("out", step=40, in_place=True)

    (aside,) = {path.parent for path in Path("out/_ckpt").glob("*/step_*")}
    assert {path.name: fingerprint(path) for path in aside.glob("step_*")} == {
        n: saves[n] for n in ("step_50", "step_60")
    }
    assert [(folder / "train.log").read_text() for folder in (aside, Path("out"))] == ["from step 0", "from step 40"]


def test_nan_that_returns_is_skipped_with_the_rate_restored_and_each_event_is_sent(job):
    job.suffers(poison=[25])

    result = auto(on_event="sh -c 'cat >> events'")

    assert [launch[1:] for launch in job.launches()] == [(1, 1), (21, 0.5), (21, 1)]
    assert (result.exit_status, result.attempts[-1].skipped_steps) == (0, (25,))
    events = [json.loads(line) for line in Path("events").read_text().splitlines()]
    assert [(event["event"], event.get("step")) for event in events] == [
        ("rollback", 20),
        ("rollback", 20),
        ("ending", None),
    ]


LONG = [*TRAIN, "--steps", "350"]


def remedies(result):
    return [(attempt.changes.lr_scale, attempt.changes.precision) for attempt in result.attempts]


def test_softened_divergence_is_still_stopped_by_a_later_ckpt_and_a_useless_fp32_is_dropped(job):
    job.suffers(levels={"1": 3, "0.5": 1.8, "0.25": 1.6})

    assert auto(LONG, max_attempts=2).outcome == "diverged"
    result = auto(LONG, max_attempts=5)

    assert remedies(result) == [(1, None), (0.5, None), (0.5, "fp32"), (0.25, None), (0.125, None)]
    assert (result.attempts[-1].step, result.attempts[-1].detail) == (90, "finished at step 350")


def test_rise_too_small_for_a_stop_is_told_once_and_named_in_the_ending(job):
    job.suffers(levels={"1": 1.8})

    result = auto(LONG)

    assert (result.outcome, remedies(result)) == ("finished", [(1, None)])
    assert ["the loss rose from 1 to 1.8" in warning for warning in result.warnings] == [True]
    assert "the loss rose from 1 to 1.8" in result.attempts[-1].detail


def test_advice_for_a_loss_that_rises_by_design_finishes_the_training_as_written(job, monkeypatch):
    job.suffers(levels={"1": 3, "0.5": 3})
    setting, _, *arguments = shlex.split(auto(LONG, max_attempts=3).advice.split("`")[-2])
    monkeypatch.setenv(*setting.split("="))

    status, result = launch(*arguments, "--json")

    assert (status, result["outcome"], job.launches()[-1][2]) == (0, "finished", 1)
    assert result["attempts"][-1]["changes"]["precision"] is None


def test_default_budget_counts_launches_without_progress_and_is_kept(job):
    job.suffers(crash=[5, 15, 25, 35, 45, 51, 52, 53, 54, 55, 56])

    result = auto()

    assert (result.exit_status, len(result.attempts)) == (3, 11)
    assert "5 attempts without progress" in result.advice
    assert (auto().exit_status, auto(max_attempts=11).exit_status, len(job.launches())) == (3, 3, 11)
    assert auto(max_attempts=12).outcome == "finished"


def test_finished_training_is_not_relaunched_for_what_fails_after_it(job):
    Path("job.sh").write_text(f"{' '.join(TRAIN)}\nexit 7\n")

    result = auto(["sh", "job.sh"])

    assert (result.exit_status, len(result.attempts)) == (7, 1)
    Path("job.sh").write_text(" ".join(TRAIN))
    assert "job.sh" in auto(["sh", "job.sh"]).warnings[0]
    assert job.launches() == [("out", 1, 1)]


def test_command_that_is_no_training_keeps_its_status(job):
    result = auto(["sh", "-c", "exit 7"])

    assert (result.exit_status, len(result.attempts)) == (7, 1)


def test_journal_of_another_key_is_not_obeyed_and_its_rollback_is_not_undone(job, monkeypatch, tmp_path):
    job.suffers(unstable=[25], requeue=[15])
    assert auto().exit_status == 99
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "a new pod"))
    auto()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another pod"))

    assert refusal(auto) == "untrusted_record"
    assert [launch[1] for launch in job.launches()] == [1, 11, 21]


def test_rollback_that_cannot_be_written_is_made_by_the_next_run(job):
    job.suffers(crash=[25])
    auto(max_attempts=1)
    journal = Path("out", JOURNAL).read_bytes()

    limited = ["sh", "-c", 'trap "" XFSZ; ulimit -f 0; exec "$@"', "sh", sys.executable, "-m", "ckpttools"]
    full = job.submit("run", "--auto", "--json", "--", *TRAIN, program=limited)

    assert json.loads(full.communicate()[0])["error"]["code"] == "write_failed"
    assert (Path("out", JOURNAL).read_bytes(), [n for n in os.listdir("out/_ckpt") if "tmp" in n]) == (journal, [])
    assert auto().attempts[-1].step == 20


def test_saves_of_an_earlier_training_are_not_gone_back_to_even_after_a_requeue(job):
    shutil.copytree(os.environ["SAVE_TEMPLATE"], "out/step_55")
    job.suffers(requeue=[5], crash=[25])
    command = [*TRAIN, "--from_scratch"]

    assert auto(command).exit_status == 99
    assert auto(command).outcome == "finished"

    assert job.launches() == [("out", 1, 1), ("out", 1, 1), ("out-resume-1", 21, 1)]
    assert Path("out/step_55").is_dir()


def test_other_settings_with_no_step_left_are_refused_each_time_and_more_steps_are_trained(job):
    auto([*TRAIN, "--seed", "1"])

    assert [refusal(auto, [*TRAIN, "--seed", "2"]) for _ in range(2)] == ["other_training"] * 2
    assert auto([*TRAIN, "--seed", "1", "--steps", "70"]).outcome == "finished"
    assert job.launches() == [("out", 1, 1), ("out", 61, 1)]


def test_other_settings_are_refused_also_where_steps_follow_a_finished_runs_last_save(job):
    auto([*TRAIN, "--seed", "1", "--steps", "65"])

    assert [refusal(auto, [*TRAIN, "--seed", "2", "--steps", "65"]) for _ in range(2)] == ["other_training"] * 2
    assert auto([*TRAIN, "--seed", "2", "--steps", "80"]).outcome == "finished"
    assert job.launches() == [("out", 1, 1), ("out", 61, 1)]


def test_a_launch_with_no_step_left_says_so(job):
    auto()

    assert "no step left to train after step 60" in auto([*TRAIN, "--from_scratch"]).attempts[-1].detail


def test_finished_training_without_a_save_is_not_trained_again_until_its_command_changes(job):
    results = [auto([*TRAIN, "--steps", steps]) for steps in ("5", "5", "6")]

    assert [result.attempts[-1].last_step for result in results] == [5, 5, 6]
    assert len(job.launches()) == 2


def test_finished_training_that_cannot_go_on_says_why(job):
    auto()
    for file in Path("out").glob("step_*/optimizer.bin"):
        file.unlink()

    assert refusal(auto, [*TRAIN, "--steps", "70"]) == "no_good_checkpoint"


@pytest.mark.parametrize("by_hand", [False, True])
def test_new_training_in_a_deleted_folder_never_becomes_the_old_ones_resume(job, by_hand):
    job.suffers(crash=[25])
    auto(max_attempts=1 if by_hand else 2)
    if by_hand:
        ckpttools.resume("out", auto=True)
    shutil.rmtree("out")
    job.suffers(crash=[15])

    first = auto(max_attempts=1)
    result = ckpttools.resume("out", auto=True) if by_hand else auto()

    assert ["went on in out-resume-1" in warning for warning in first.warnings] == [True]
    assert result.exit_status == 0
    assert job.launches()[2:] == [("out", 1, 1), ("out-resume-2" if by_hand else "out", 11, 1)]


def test_resume_is_not_called_finished_once_its_run_was_trained_anew_without_ckpt(job):
    shutil.copytree(os.environ["SAVE_TEMPLATE"], "out/step_50")
    ckpttools.resume("out", TRAIN, auto=True)
    ckpttools.resume("out", TRAIN, auto=True)
    shutil.copytree(os.environ["SAVE_TEMPLATE"], "out/step_50", copy_function=shutil.copy, dirs_exist_ok=True)

    ckpttools.resume("out", TRAIN, auto=True)

    assert job.launches() == [("out-resume-1", 51, 1), ("out-resume-2", 51, 1)]


def test_saves_after_the_one_that_the_script_chose_itself_are_not_gone_on_from(job):
    for step in (10, 50):
        shutil.copytree(os.environ["SAVE_TEMPLATE"], f"out/step_{step}")
    job.suffers(crash=[15, 25])

    auto([*TRAIN, "--from_step", "10"])

    assert [launch[1] for launch in job.launches()] == [11, 11, 21]


def test_save_that_appeared_between_two_runs_of_the_line_is_named(job):
    job.suffers(requeue=[25])
    auto()
    shutil.copytree("out/step_20", "out/step_50")

    assert ["did not see" in warning for warning in auto().warnings] == [True]


def test_batch_script_does_not_take_over_a_run_that_is_only_loaded_from(job):
    auto()
    shutil.copytree("out/step_60", "base/step_60")

    result = ckpttools.resume(None, [*SCRIPT, "--output_dir", "tuned", "--init", "base"], auto=True)

    assert (result.output.name, os.listdir("base")) == ("tuned", ["step_60"])


def test_fine_tuning_leaves_the_run_that_it_loads_from_alone(job):
    auto()
    before = fingerprint(Path("out"))

    result = auto([*SCRIPT, "--output_dir", "tuned", "--init", "out"])

    assert (result.output.name, job.launches()[1:]) == ("tuned", [("tuned", 1, 1)])
    assert fingerprint(Path("out")) == before


def test_only_the_words_that_differ_are_named():
    before = ["python", "t.py", "--lr", "1"]

    assert changed_words(before, [*before, "--seed", "2"]) == "--seed"
    assert changed_words(before, ["python", "u.py", "--lr", "1"]) == "the other words"


def test_ckpts_own_remedy_is_not_taken_for_a_changed_setting():
    settings = {"mixed_precision": "no", "batch_size": "8"}

    assert left_to_the_script(settings, Changes(precision="fp32")) == {"batch_size": "8"}


def test_only_the_rendezvous_may_differ_between_requeues():
    line = "env MASTER_ADDR={0} torchrun --rdzv_endpoint {0}:1 --master-port={1} --node_rank {1} t.py --lr {2}"

    assert in_any_job(line.format("a", 1, 3).split()) == in_any_job(line.format("b", 2, 3).split())
    assert in_any_job(line.format("a", 1, 3).split()) != in_any_job(line.format("a", 1, 4).split())
