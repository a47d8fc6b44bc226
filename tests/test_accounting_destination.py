"""A job never costs the user a file that somebody else put in its destination, before, during or after it."""

import contextlib
import errno
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

import ckpttools
from tests.support import SAMPLES, ckpt_json, fingerprint

ZERO = SAMPLES / "trainer-zero3"
BASE = SAMPLES / "lora-added-tokens/base"
JOBS = {
    "convert": lambda out, **options: ckpttools.convert(ZERO, out, **options),
    "zero-to-fp32": lambda out, **options: ckpttools.zero_to_fp32(ZERO, out, **options),
    "merge-lora": lambda out, **options: ckpttools.merge_lora(BASE.parent / "checkpoint-100", BASE, out, **options),
    "resize-embeddings": lambda out, **options: ckpttools.resize_embeddings(BASE, out, vocab_size=32, **options),
    "repair": lambda out, **options: ckpttools.repair(SAMPLES / "damaged", out, **options),
    "reshard": lambda out, **options: ckpttools.reshard(SAMPLES / "trainer-zero2", out, world_size=3, **options),
}


def save_another_model(folder, name):
    folder.mkdir(exist_ok=True)
    if name.endswith(".bin"):
        torch.save({"theirs": torch.arange(5)}, folder / name)
    else:
        shutil.copy(SAMPLES / "trainer-zero2/model.safetensors", folder / name)


def at_the_last_byte(action):
    """Return a progress function that acts each time a pass over the data ends."""
    return lambda done, total: action() if done == total else None


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("existed", [False, True])
@pytest.mark.parametrize("job", JOBS)
def test_weights_that_appear_during_the_job_stop_it(tmp_path, job, existed, name):
    out, theirs = tmp_path / "out", tmp_path / "theirs"
    save_another_model(theirs, name)
    (theirs / "config.json").write_text('{"model_type": "theirs"}')
    if existed:
        out.mkdir()

    with pytest.raises(ckpttools.OutputError):
        JOBS[job](out, progress=at_the_last_byte(lambda: shutil.copytree(theirs, out, dirs_exist_ok=True)))

    assert fingerprint(out) == fingerprint(theirs)
    assert sorted(tmp_path.iterdir()) == [out, theirs]


@pytest.mark.parametrize("name", ["out.safetensors", "out.pt"])
def test_a_file_that_appears_during_the_job_stops_it(tmp_path, name):
    out = tmp_path / name

    with pytest.raises(ckpttools.OutputError):
        JOBS["convert"](out, progress=at_the_last_byte(lambda: out.write_bytes(b"theirs")))

    assert out.read_bytes() == b"theirs"


def test_a_config_that_appears_during_the_job_is_not_lost(tmp_path):
    out, config = tmp_path / "out", '{"model_type": "theirs"}'
    out.mkdir()

    with contextlib.suppress(ckpttools.OutputError):
        JOBS["convert"](out, progress=at_the_last_byte(lambda: (out / "config.json").write_text(config)))

    assert config in [path.read_text() for path in out.glob("config.json*")]


@pytest.mark.parametrize("job", JOBS)
def test_a_destination_is_claimed_by_the_time_that_any_progress_shows(tmp_path, job):
    rivals = []

    def start_a_rival(*_):
        if not rivals:
            rivals.append(None)
            rivals[0] = ckpt_json("convert", BASE, tmp_path / "out")

    JOBS[job](tmp_path / "out", progress=start_a_rival)

    ((status, report),) = rivals
    assert (status, report.get("error", {}).get("code")) == (1, "output_busy")


DIES_BEFORE_A_RENAME = """
import itertools, signal, sys, ckpttools
renames = itertools.count()
sys.addaudithook(lambda event, _: event == "os.rename" and next(renames) == int(sys.argv[1]) and signal.raise_signal(9))
ckpttools.zero_to_fp32(sys.argv[2], sys.argv[3], overwrite=True)
"""


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_settling_a_killed_commit_leaves_a_newer_model_in_place(tmp_path, name):
    for kills in range(50):
        out = shutil.copytree(BASE, tmp_path / str(kills) / "out")
        done = subprocess.run([sys.executable, "-c", DIES_BEFORE_A_RENAME, str(kills), ZERO, out])
        if done.returncode != -signal.SIGKILL:
            break
        (out / "model.safetensors").unlink(missing_ok=True)
        save_another_model(out, name)
        (out / "config.json").write_text('{"model_type": "theirs"}')
        theirs = {file: digest for file, digest in fingerprint(out).items() if file in (name, "config.json")}

        with pytest.raises(ckpttools.OutputError):
            ckpttools.zero_to_fp32(ZERO, out)

        assert theirs.items() <= fingerprint(out).items(), kills
    assert (done.returncode, kills > 3) == (0, True)


@pytest.mark.parametrize("job", JOBS)
def test_files_get_the_group_that_their_folder_hands_down(tmp_path, job):
    others = [group for group in os.getgroups() if group != os.getegid()]
    if not others and os.geteuid():
        pytest.skip("needs a second group, or root")
    team, out = others[0] if others else os.getegid() + 1, tmp_path / "out"
    out.mkdir()
    os.chown(out, -1, team)
    out.chmod(0o2770)

    JOBS[job](out)

    assert {path.stat().st_gid for path in [out, *out.rglob("*")]} == {team}
    assert (out / "model.safetensors").exists()


@pytest.fixture
def with_assets(tmp_path):
    """A model that has a subfolder, and an output that holds an older model."""
    source = shutil.copytree(BASE, tmp_path / "source")
    (source / "assets").mkdir()
    (source / "assets/card.png").write_bytes(b"picture")
    save_another_model(tmp_path / "out", "model.safetensors")
    return source, tmp_path / "out"


def assert_refused_and_untouched(source, out, culprit, **options):
    old = (out / "model.safetensors").read_bytes()

    with pytest.raises(ckpttools.OutputError, match="Move it away") as caught:
        ckpttools.convert(source, out, overwrite=True, **options)

    assert caught.value.path == culprit
    assert sorted(os.listdir(out)) == sorted([culprit.relative_to(out).parts[0], "model.safetensors"])
    assert (out / "model.safetensors").read_bytes() == old
    assert sorted(os.listdir(out.parent)) == ["out", "source"]


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize(
    ("name", "kind"),
    [("assets", "file"), ("assets", "link"), ("assets/card.png", "folder"), ("assets/card.png", "link")],
)
def test_a_name_that_is_taken_by_another_kind_of_thing_is_refused(with_assets, name, kind, dry_run):
    source, out = with_assets
    (out / name).parent.mkdir(exist_ok=True)
    {"file": Path.touch, "folder": Path.mkdir, "link": lambda path: path.symlink_to("nowhere")}[kind](out / name)

    assert_refused_and_untouched(source, out, out / name, dry_run=dry_run)


def test_a_file_that_takes_a_subfolders_name_during_the_job_stops_it(with_assets):
    source, out = with_assets

    assert_refused_and_untouched(source, out, out / "assets", progress=at_the_last_byte((out / "assets").touch))


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/shm")
def test_a_subfolder_on_another_disk_stops_the_commit_before_it_moves_a_file(with_assets):
    source, out = with_assets
    with tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere:
        (out / "assets").symlink_to(elsewhere)

        assert_refused_and_untouched(source, out, out / "assets")


@pytest.mark.parametrize(("module", "call"), [(os, "replace"), (shutil, "rmtree")])
def test_one_fault_past_the_point_of_no_return_is_no_failure(with_assets, monkeypatch, module, call):
    source, out = with_assets
    real = getattr(module, call)

    def fail_once(path, *_, **__):
        monkeypatch.setattr(module, call, real)
        raise OSError(errno.EIO, os.strerror(errno.EIO), path)

    result = ckpttools.convert(
        source, out, overwrite=True, progress=at_the_last_byte(lambda: monkeypatch.setattr(module, call, fail_once))
    )

    assert getattr(module, call) is real
    assert ckpttools.diff(source, out).same
    assert ("could not be removed" in " ".join(result.warnings)) == (call == "rmtree")
