"""Output on gcsfuse and on Mountpoint for S3, both emulated by bucket_mount.c."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

import ckpttools
from ckpttools.storage.stores.mounts import claim
from tests.support import CKPT, ROOT, SAMPLES, fingerprint, flip_bit, offset_of
from tests.test_distributed import free_port

SAMPLE = SAMPLES / "trainer-zero3"
RULES = {"gcsfuse": "no-folder-rename streams", "mountpoint": "no-rename append-only fleeting-folders"}
SHARDS = ("--max-shard-size", "400kB")
INDEX = "model.safetensors.index.json"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the emulation is a preloaded library")
on_both = pytest.mark.parametrize("mount", RULES, indirect=True)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("mount") / "bucket_mount.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", path, Path(__file__).with_name("bucket_mount.c"), "-ldl"], check=True
    )
    return path


@pytest.fixture(scope="module")
def forker(library):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | {"LD_PRELOAD": str(library)}}
    with subprocess.Popen([sys.executable, "-m", "tests.forking_ckpt"], text=True, cwd=ROOT, **options) as process:
        yield process


class Mount:
    def __init__(self, kind, folder, library, forker):
        self.path = folder / "bucket"
        self.path.mkdir()
        self.out = self.path / "out"
        self.settings = {"MOUNT_AT": str(self.path), "MOUNT_RULES": RULES[kind], "LD_PRELOAD": str(library)}
        self.home, self._forker = folder, forker

    def ckpt(self, *arguments, **settings):
        """Returns the exit status and the report."""
        (self.home / "struck").unlink(missing_ok=True)
        settings = self.settings | {f"MOUNT_{name.upper()}": str(value) for name, value in settings.items()}
        line = [[*map(str, arguments), "--json"], settings, str(self.home)]
        print(json.dumps(line), file=self._forker.stdin, flush=True)
        status = int(self._forker.stdout.readline())
        assert "Traceback" not in (self.home / "stderr").read_text()
        assert status in (0, 1, -signal.SIGKILL)
        return status, json.loads((self.home / "stdout").read_text() or "null")

    def succeeds(self, *arguments):
        status, report = self.ckpt(*arguments)
        assert status == 0, report
        return report

    def faults(self, fault, *arguments, old=None, on="/bucket/", step=1):
        """Run the command once for each call that the fault can strike, on a fresh bucket. Yields the exit status."""
        for call in itertools.count(0, step):
            shutil.rmtree(self.path)
            shutil.copytree(old, self.out) if old else self.path.mkdir()
            status, _ = self.ckpt(*arguments, fault=fault, fault_at=call, fault_on=on)
            if not (self.home / "struck").exists():
                assert call > 0
                return
            yield status

    @property
    def staging(self):
        return list(self.path.rglob("*ckpt-staging*"))


@pytest.fixture
def mount(request, tmp_path, library, forker):
    return Mount(getattr(request, "param", "mountpoint"), tmp_path, library, forker)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A `source`, its output in `new`, and in `old` another model with the same names and sizes and a user's file."""
    folder = tmp_path_factory.mktemp("models")
    for name, value in (("old", 1.0), ("new", 2.0)):
        (folder / "source").mkdir(exist_ok=True)
        tensors = {key: torch.zeros(80_000).index_fill(0, torch.tensor(40_000), value) for key in "ab"}
        save_file(tensors, folder / "source/model.safetensors")
        (folder / "source/config.json").write_text(json.dumps({"name": name}))
        ckpttools.convert(folder / "source", folder / name, max_shard_size="400kB")
    (folder / "old/notes.txt").write_text("mine")
    return folder


def loads(path):
    """Whether a loader would get tensors from the file, or from the folder and its index."""
    try:
        if path.is_dir():
            return all(loads(path / name) for name in json.loads((path / INDEX).read_text())["weight_map"].values())
        return bool(load_file(path) if path.suffix == ".safetensors" else torch.load(path, weights_only=True))
    except (OSError, ValueError, EOFError, RuntimeError, SafetensorError):
        return False


def holds(folder, model):
    return fingerprint(model).items() <= fingerprint(folder).items()


@on_both
@pytest.mark.parametrize(
    ("job", "name"),
    [
        (("zero-to-fp32", SAMPLE, "OUT", "--max-shard-size", "8kB"), "a/b/out"),
        (("zero-to-fp32", SAMPLE, "OUT", "--file-format", "torch"), "out"),
        (("zero-to-fp32", SAMPLE, "OUT"), "model.safetensors"),
        (("zero-to-fp32", SAMPLE, "OUT"), "deep/model.bin"),
        (("zero-to-fp32", SAMPLE, "OUT"), "."),
        (("merge-lora", "--base", SAMPLE, "--adapter", SAMPLES / "peft-zero3", "--output", "OUT"), "out"),
        (("reshard", SAMPLE, "OUT", "--world-size", "3"), "out"),
    ],
    ids=["shards", "torch", "file", "torch-file", "root", "merge", "reshard"],
)
def test_the_output_is_the_same_as_on_a_disk(mount, tmp_path, job, name):
    for place in (tmp_path / "disk", mount.path):
        mount.succeeds(*(place / name if word == "OUT" else word for word in job))

    assert fingerprint(mount.path) == fingerprint(tmp_path / "disk")
    assert not mount.staging


@on_both
def test_repair_reads_its_copy_back_from_the_mount(mount, sample, tmp_path):
    folder = sample("trainer-zero3")
    path = next(folder.glob("*/*rank_1_*optim_states.pt"))
    os.truncate(path, path.stat().st_size - 30)

    for place in (tmp_path / "disk", mount.path):
        mount.succeeds("repair", folder, "--output", place / "out")

    assert fingerprint(mount.path) == fingerprint(tmp_path / "disk")
    mount.succeeds("diff", mount.out, SAMPLE)


@on_both
def test_large_files_stream_from_many_threads_and_replace_others(mount, tmp_path):
    mount.settings["CKPT_THREADS"] = "16"
    save_file({f"w{index}": torch.rand((1 << 21) + 100) for index in range(6)}, tmp_path / "in.safetensors")

    for options in (("--dtype", "bf16"), ("--overwrite",)):
        for place in (tmp_path / "disk", mount.path):
            mount.succeeds("convert", tmp_path / "in.safetensors", place / "out", "--max-shard-size", "5MB", *options)
            mount.succeeds("convert", SAMPLE, place / "one.bin", *options)
        assert fingerprint(mount.path) == fingerprint(tmp_path / "disk")


@on_both
@pytest.mark.parametrize(("on", "step"), [("/bucket/out/", 1), ("staging", 11)])
def test_after_a_kill_nothing_loads_and_a_rerun_clears_up(mount, models, on, step):
    job = ("convert", models / "source", mount.out, *SHARDS)
    for _ in mount.faults("kill", *job, on=on, step=step):
        was_whole = holds(mount.out, models / "new")
        assert loads(mount.out) == was_whole

        status, report = mount.ckpt(*job)

        assert status == int(was_whole), report
        assert fingerprint(mount.out) == fingerprint(models / "new")
        assert not mount.staging


@pytest.mark.parametrize("name", ["one.safetensors", "one.bin"])
def test_one_file_that_a_kill_cut_short_does_not_load(mount, models, tmp_path, name):
    whole = ckpttools.convert(models / "source", tmp_path / name).output.read_bytes()
    path = mount.path / name
    for _ in mount.faults("kill", "convert", models / "source", path, on=f"/bucket/{name}"):
        if not (path.exists() and path.read_bytes() == whole):
            assert not loads(path)
            mount.succeeds("convert", models / "source", path)
            assert (path.read_bytes(), mount.staging) == (whole, [])


@on_both
def test_a_kill_while_overwriting_mixes_nothing_and_loses_nothing(mount, models):
    job = ("convert", models / "source", mount.out, *SHARDS)
    for _ in mount.faults("kill", *job, "--overwrite", old=models / "old", on="/bucket/out/"):
        assert loads(mount.out) == (holds(mount.out, models / "old") or holds(mount.out, models / "new"))

        assert "--overwrite" in mount.ckpt(*job)[1]["error"]["fix"]

        assert holds(mount.out, models / "new")
        assert (mount.out / "config.json.bak").read_bytes() == (models / "old/config.json").read_bytes()
        assert ((mount.out / "notes.txt").read_text(), mount.staging) == ("mine", [])


@on_both
def test_a_failed_upload_leaves_nothing(mount, models):
    for status in mount.faults("fail", "convert", models / "source", mount.out, *SHARDS, on="model"):
        assert (status, list(mount.path.iterdir())) == (1, [])


@on_both
def test_an_outage_while_overwriting_leaves_the_old_model_or_the_means_to_finish(mount, models):
    job = ("convert", models / "source", mount.out, *SHARDS)
    outcomes = set()
    for _ in mount.faults("outage", *job, "--overwrite", old=models / "old", on="model", step=4):
        mount.ckpt(*job)
        outcomes.add([holds(mount.out, models / name) for name in ("old", "new")].index(True))
        assert not mount.staging
    assert outcomes == {0, 1}


@pytest.mark.parametrize("name", ["out", "one.bin"])
def test_damage_that_is_found_last_never_loads(mount, tmp_path, name):
    """A CRC is compared once all is read, when most of the output already lies under its final names."""
    tensors = {key: torch.rand(1_100_000) for key in "ab"}
    torch.save(tensors, source := tmp_path / "in.pt")
    flip_bit(source, offset_of(source, tensors["b"]) + 200_000)

    for _ in mount.faults("kill", "convert", source, mount.path / name, *SHARDS, on=f"/bucket/{name}"):
        assert not loads(mount.path / name)
    assert list(mount.path.iterdir()) == []


@on_both
@pytest.mark.parametrize("overwrites", [False, True])
def test_a_model_put_there_after_a_kill_stays(mount, models, overwrites):
    """Its files have the killed job's names and sizes, and the same first and last bytes."""
    job = ("convert", models / "source", mount.out, *SHARDS)
    if overwrites:
        shutil.copytree(models / "old", mount.out)
    mount.ckpt(*job, "--overwrite", fault="kill", fault_at=0, fault_on=f"/out/{INDEX}")
    for shard in (models / "old").glob("*.safetensors"):
        shutil.copyfile(shard, mount.out / shard.name)
    before = fingerprint(mount.out)

    status, report = mount.ckpt(*job)

    assert (status, fingerprint(mount.out)) == (1, before)
    assert "An earlier job was killed" in report["error"]["message"]
    assert bool(list(mount.path.glob(".out*/new/config.json.bak"))) == overwrites


@on_both
def test_a_model_that_the_mount_has_cached_as_absent_stays(mount, models):
    shutil.copytree(models / "old", mount.out)

    for path in (mount.out, mount.out / "model-00001-of-00002.safetensors"):
        _, report = mount.ckpt("convert", models / "source", path, *SHARDS, unseen=path)
        assert report["error"]["code"] == "output_exists"

    assert (fingerprint(mount.out), mount.staging) == (fingerprint(models / "old"), [])


@pytest.fixture
def paused(mount, models):
    """A job that stands still after its first shard."""
    fault = {"MOUNT_FAULT": "stop", "MOUNT_FAULT_AT": "0", "MOUNT_FAULT_ON": "model-00002", "CKPT_THREADS": "1"}
    command = [*CKPT, "convert", models / "source", mount.out, *SHARDS, "--json"]
    environment = os.environ | mount.settings | fault
    with subprocess.Popen(command, env=environment, cwd=mount.home, stdout=subprocess.PIPE) as process:
        assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
        yield process
        process.kill()


def as_from_another_machine(mount, age_seconds=0):
    (sign,) = mount.path.glob(".out*/holds-*")
    return sign.rename(sign.with_name(f"holds-abcdef-1-{time.time_ns() - age_seconds * 10**9}"))


@on_both
def test_a_second_writer_is_refused(mount, models, paused):
    assert mount.ckpt("convert", SAMPLE, mount.out)[1]["error"]["code"] == "output_busy"

    paused.send_signal(signal.SIGCONT)

    assert paused.wait() == 0
    assert fingerprint(mount.out) == fingerprint(models / "new")


@on_both
def test_a_writer_whose_claim_has_lapsed_leaves_its_successor_alone(mount, models, paused):
    as_from_another_machine(mount, age_seconds=3600)
    mount.succeeds("convert", models / "source", mount.out, *SHARDS)

    paused.send_signal(signal.SIGCONT)

    assert paused.wait() == 1
    assert fingerprint(mount.out) == fingerprint(models / "new")


def test_another_machine_is_watched_for_a_sign_of_life(mount, models, paused, monkeypatch):
    monkeypatch.setattr(claim, "RENEWAL_SECONDS", 0.1)
    paused.kill()
    as_from_another_machine(mount)
    is_dead = threading.Event()

    def live():
        while not is_dead.wait(0.05):
            as_from_another_machine(mount)

    (machine := threading.Thread(target=live)).start()
    try:
        with pytest.raises(ckpttools.OutputError, match="Another ckpt"):
            ckpttools.convert(models / "source", mount.out)
    finally:
        is_dead.set()
        machine.join()
    monkeypatch.setattr(claim, "SILENCE_SECONDS", 0.2)

    ckpttools.convert(models / "source", mount.out, max_shard_size="400kB")

    assert (fingerprint(mount.out), mount.staging) == (fingerprint(models / "new"), [])


def test_a_writer_renews_its_sign_of_life(mount, models, monkeypatch):
    monkeypatch.setattr(claim, "RENEWAL_SECONDS", 0.01)
    mount.ckpt("convert", models / "source", mount.out, fault="kill", fault_at=0, fault_on="model")
    signs = set()

    def watch(*_):
        while len(signs) < 5:
            signs.update(mount.path.glob(".out*/holds-*"))

    ckpttools.convert(models / "source", mount.out, progress=watch)

    assert (len(signs) >= 5, mount.staging) == (True, [])


def test_a_mount_that_cannot_delete_is_refused_before_any_output(mount):
    left = set()
    for _ in range(2):
        error = mount.ckpt("convert", SAMPLE, mount.out, rules=f"{RULES['mountpoint']} no-delete")[1]["error"]
        assert "--allow-delete" in error["fix"]
        left.add(tuple(fingerprint(mount.path)))
    assert len(left) == 1
    assert not mount.out.exists()

    mount.succeeds("convert", SAMPLE, mount.out)

    assert not mount.staging


def test_a_file_of_too_many_parts(mount, models):
    error = mount.ckpt("convert", models / "source", mount.out, most_bytes=500_000)[1]["error"]

    assert "model.safetensors is larger than the mount" in error["message"]
    assert "--write-part-size" in error["fix"]
    assert "--max-shard-size" in error["fix"]
    assert list(mount.path.iterdir()) == []


@pytest.mark.parametrize("mount", ["gcsfuse"], indirect=True)
def test_a_staging_folder_of_the_disk_kind_is_settled(mount, models):
    """Release 0.1.0 makes those on a mount too."""
    shutil.copytree(models / "old", mount.out)
    kill = "sys.addaudithook(lambda event, paths: event == 'os.rename' and '/incoming' in str(paths) and os._exit(9))"
    script = f"import os, sys, ckpttools; {kill}; ckpttools.convert(*sys.argv[1:], overwrite=True)"
    assert subprocess.run([sys.executable, "-c", script, models / "source", mount.out]).returncode == 9
    assert not loads(mount.out)

    assert mount.ckpt("convert", models / "source", mount.out)[0] == 1

    assert (fingerprint(mount.out), mount.staging) == (fingerprint(models / "old"), [])


def test_ranks_write_under_the_final_names(mount, models):
    command = [*CKPT, "convert", models / "source", mount.out, *SHARDS, "--distributed"]
    group = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}

    ranks = [subprocess.Popen(command, env=os.environ | mount.settings | group | {"RANK": rank}) for rank in "01"]

    assert [rank.wait() for rank in ranks] == [0, 0]
    assert (fingerprint(mount.out), mount.staging) == (fingerprint(models / "new"), [])
