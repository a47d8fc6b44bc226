"""A kill, a full disk or Ctrl-C leaves the whole result or none, and never costs the user a file."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import save_file

import ckpttools
from tests.support import CKPT, SAMPLES, assert_same_tensors, ckpt, ckpt_json, fingerprint, load_weights

SAMPLE = SAMPLES / "trainer-zero3"


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Half a gigabyte of zeros, as a hole: long enough to interrupt."""
    path = tmp_path_factory.mktemp("large") / "large.safetensors"
    header = b'{"w":{"dtype":"F32","shape":[134217728],"data_offsets":[0,536870912]}}'
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, 8 + len(header) + 2**29)
    return path


def caught_writing(source, folder, name="out"):
    """A real `ckpt`, paused once it has begun to write."""
    command = [*CKPT, "convert", source, folder / name, "--dtype", "fp16"]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | {"CKPT_THREADS": "2"})
    while not any(folder.glob(".out*/new/*")):
        assert process.poll() is None
        time.sleep(0.001)
    process.send_signal(signal.SIGSTOP)
    return process


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_nothing(large, tmp_path, number):
    process = caught_writing(large, tmp_path)
    process.send_signal(number)
    process.send_signal(signal.SIGCONT)

    errors = process.communicate()[1]

    assert process.returncode == 128 + number
    assert "Traceback" not in errors
    assert list(tmp_path.iterdir()) == []


def test_a_kill_leaves_no_output_and_the_next_run_clears_up(large, tmp_path):
    process = caught_writing(large, tmp_path)
    assert ckpt_json("convert", SAMPLE, tmp_path / "out")[1]["error"]["code"] == "output_busy"
    process.kill()
    process.communicate()
    assert not (tmp_path / "out").exists()

    ckpttools.convert(SAMPLE, tmp_path / "out")

    assert [path.name for path in tmp_path.iterdir()] == ["out"]


KILLED_AT_A_RENAME = """
import os, signal, sys, ckpttools
left = int(sys.argv[1])
def count(event, arguments):
    global left
    if event == "os.rename" and (left := left - 1) < 0:
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(count)
ckpttools.zero_to_fp32(sys.argv[2], sys.argv[3], dtype="bf16", max_shard_size="5kB", overwrite=True)
"""


def test_a_kill_at_any_point_of_the_commit_never_mixes_old_and_new(tmp_path):
    old = ckpttools.zero_to_fp32(SAMPLE, tmp_path / "old", max_shard_size="10kB").output
    new = ckpttools.zero_to_fp32(SAMPLE, tmp_path / "new", max_shard_size="5kB", dtype="bf16").output
    assert {path.name for path in old.glob("*-of-*")} & {path.name for path in new.glob("*-of-*")}
    wholes, outcomes = [fingerprint(old), fingerprint(new)], set()
    for renames in range(100):
        out = shutil.copytree(old, tmp_path / f"out-{renames}")
        if subprocess.run([sys.executable, "-c", KILLED_AT_A_RENAME, str(renames), SAMPLE, out]).returncode == 0:
            break
        if (out / "model.safetensors.index.json").exists():
            assert any(whole.items() <= fingerprint(out).items() for whole in wholes)

        with pytest.raises(ckpttools.OutputError, match="--overwrite"):
            ckpttools.zero_to_fp32(SAMPLE, out)

        outcomes.add([whole.items() <= fingerprint(out).items() for whole in wholes].index(True))
        assert not any(tmp_path.glob(".out*"))
    assert outcomes == {0, 1}


def test_a_failing_write_leaves_the_old_output(tmp_path):
    out = ckpttools.zero_to_fp32(SAMPLE, tmp_path / "out", dtype="bf16").output
    before = fingerprint(out)

    def cap_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))

    status, report = ckpt_json("zero-to-fp32", SAMPLE, out, "--overwrite", preexec_fn=cap_file_size)

    assert (status, report["error"]["code"]) == (1, "write_failed")
    assert fingerprint(out) == before
    assert list(tmp_path.iterdir()) == [out]


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    yield disk
    subprocess.run(["umount", disk], check=True)


def test_too_little_disk_is_found_before_writing(large, small_disk):
    status, report = ckpt_json("convert", large, small_disk / "out")

    assert (status, report["error"]["code"]) == (1, "no_space")
    assert "needs 536.9 MB" in report["error"]["message"]


def test_a_disk_that_fills_during_the_job(small_disk, small_blocks):
    def fill_the_disk(*_):
        subprocess.run(["dd", "if=/dev/zero", f"of={small_disk / 'other'}", "bs=4k"], capture_output=True)

    with pytest.raises(ckpttools.OutputError) as caught:
        ckpttools.zero_to_fp32(SAMPLE, small_disk / "out", progress=fill_the_disk)

    assert caught.value.code == "no_space"
    assert [path.name for path in small_disk.iterdir()] == ["other"]


def test_the_output_may_be_a_mount_point(small_disk):
    ckpttools.zero_to_fp32(SAMPLE, small_disk)

    assert "model.norm.weight" in load_weights(small_disk)
    assert not any(small_disk.glob(".*"))


def test_overwrite_clears_weights_of_both_formats_and_keeps_the_rest(tmp_path):
    ckpttools.zero_to_fp32(SAMPLE, tmp_path, file_format="torch", max_shard_size="5kB")
    save_file({"stale": torch.ones(1)}, tmp_path / "model.safetensors")
    (tmp_path / "training_args.bin").write_text("mine")
    (tmp_path / "config.json").write_text('{"edited": true}')
    assert ckpt("zero-to-fp32", SAMPLE, tmp_path).returncode == 1

    result = ckpttools.zero_to_fp32(SAMPLE, tmp_path, max_shard_size="5kB", overwrite=True)

    assert "stale" not in load_weights(tmp_path)
    assert not any(tmp_path.glob("pytorch_model*"))
    assert (tmp_path / "training_args.bin").read_text() == "mine"
    assert (tmp_path / "config.json.bak").read_text() == '{"edited": true}'
    assert "config.json.bak" in result.warnings[0]


def test_a_config_kept_in_the_output_is_used_and_left_alone(sample, tmp_path):
    folder = sample("trainer-zero3")
    (tmp_path / "out").mkdir()
    config = (folder / "config.json").rename(tmp_path / "out/config.json").read_bytes()

    ckpttools.zero_to_fp32(folder, tmp_path / "out")

    assert (tmp_path / "out/config.json").read_bytes() == config
    assert "lm_head.weight" not in load_weights(tmp_path / "out")


@pytest.mark.parametrize("through_a_link", [False, True])
def test_overwrite_never_replaces_what_the_job_reads(tmp_path, through_a_link):
    model = ckpttools.zero_to_fp32(SAMPLE, tmp_path / "model").output
    before = fingerprint(model)
    (tmp_path / "link").symlink_to(model)
    target = tmp_path / "link" if through_a_link else model

    for output in (target, target / "model.safetensors"):
        with pytest.raises(ckpttools.OutputError, match="which this job reads"):
            ckpttools.convert(model, output, dtype="bf16", overwrite=True)
    assert fingerprint(model) == before


def test_a_link_to_a_file_is_replaced_not_written_through(tmp_path):
    (tmp_path / "blob").write_text("shared")
    (tmp_path / "model.bin").symlink_to(tmp_path / "blob")

    ckpttools.zero_to_fp32(SAMPLE, tmp_path / "model.bin", overwrite=True)

    assert (tmp_path / "blob").read_text() == "shared"


def test_output_follows_the_umask(tmp_path):
    ckpt("zero-to-fp32", SAMPLE, tmp_path / "out", umask=0o027)

    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o750
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "out").iterdir()} == {0o640}


def test_more_files_than_may_be_open(tmp_path):
    tensors = {f"w{index}": torch.full((3,), float(index)) for index in range(200)}
    save_file(tensors, tmp_path / "in.safetensors")

    def cap_open_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    ckpt("convert", tmp_path / "in.safetensors", tmp_path / "many", "--max-shard-size", "1", preexec_fn=cap_open_files)
    ckpt("convert", tmp_path / "many", tmp_path / "one.bin", preexec_fn=cap_open_files)

    assert_same_tensors(load_weights(tmp_path / "one.bin"), tensors)


def test_a_source_that_changes_during_the_job_is_noticed(tmp_path, small_blocks):
    source = tmp_path / "in.safetensors"
    save_file({"w": torch.ones(10_000)}, source)

    with pytest.raises(ckpttools.StorageError, match="changed while"):
        ckpttools.convert(source, tmp_path / "out", progress=lambda *_: os.utime(source, (1, 1)))
    assert not (tmp_path / "out").exists()


def test_long_names_that_start_alike_do_not_share_staging(large, tmp_path):
    process = caught_writing(large, tmp_path, "out" * 30 + "1")

    assert ckpt("convert", SAMPLE, tmp_path / ("out" * 30 + "2")).returncode == 0
    process.kill()
    process.communicate()


def test_files_of_another_tokenizer_are_moved_aside(tmp_path):
    (tmp_path / "chat_template.jinja").write_text("old")

    for _ in range(2):
        ckpttools.zero_to_fp32(SAMPLE, tmp_path, overwrite=True)

    assert [path.name for path in tmp_path.glob("chat_template*")] == ["chat_template.jinja.bak"]


def test_a_kept_config_that_would_drop_the_head_is_reported(tmp_path):
    save_file({"embed_tokens.weight": torch.ones(4, 2), "lm_head.weight": torch.zeros(4, 2)}, tmp_path / "in.st")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/config.json").write_text('{"tie_word_embeddings": true, "vocab_size": 3}')

    (warning,) = ckpttools.convert(tmp_path / "in.st", tmp_path / "out").warnings

    assert "vocab_size should be 4, tie_word_embeddings should be false" in warning


def test_one_file_that_other_weights_would_hide(sample):
    folder = sample("trainer-zero2")

    assert "loads model.safetensors" in ckpttools.zero_to_fp32(folder, folder / "pytorch_model.bin").warnings[0]


@pytest.mark.parametrize("output", ["", "x.bin/", "model.gguf"])
def test_outputs_that_are_surely_mistakes(tmp_path, output):
    assert ckpt("zero-to-fp32", SAMPLE, output, cwd=tmp_path).returncode == 2
