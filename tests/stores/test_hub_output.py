"""The Hub as an output: one commit or none, with the bytes that a disk would get."""

import os
import subprocess
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import ckpttools
from tests.stores.hub_server import READER, SIGNATURE, files_of, set_offline
from tests.stores.test_hub_source import BASE, failure
from tests.support import CKPT, SAMPLES, flip_bit, offset_of, torchrun

ZERO = SAMPLES / "trainer-zero3"
ADAPTER = SAMPLES / "lora-added-tokens/checkpoint-100"
JOBS = {
    "zero-to-fp32": lambda output: ckpttools.zero_to_fp32(ZERO, output, max_shard_size="6kB"),
    "convert": lambda output: ckpttools.convert(BASE, output, file_format="torch"),
    "merge-lora": lambda output: ckpttools.merge_lora(ADAPTER, BASE, output),
    "average": lambda output: ckpttools.average([ZERO, SAMPLES / "trainer-zero2"], output),
    "resize-embeddings": lambda output: ckpttools.resize_embeddings(BASE, output, tokenizer=ADAPTER),
    "repair": lambda output: ckpttools.repair(SAMPLES / "damaged", output),
    "reshard": lambda output: ckpttools.reshard(ZERO, output, world_size=3),
}


def uploads(hub):
    return [request for request in hub.requests if request.method == "PUT"]


@pytest.mark.parametrize("name", JOBS)
def test_each_command_makes_one_commit_to_a_new_private_repository(hub, tmp_path, name):
    JOBS[name](tmp_path / "local")

    assert str(JOBS[name]("hf://me/new").output) == "hf://me/new"
    assert hub.files("me/new") == files_of(tmp_path / "local")
    assert (hub.repos["me/new"].private, len(hub.repos["me/new"].commits)) == (True, 2)
    assert not any("Authorization" in request.headers for request in hub.requests if request.is_cdn)


def test_the_disk_holds_one_shard_at_a_time(hub, tmp_path, monkeypatch):
    (spool := tmp_path / "spool").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(spool))
    held = []

    def measure(request):
        sizes = []
        for descriptor in Path("/proc/self/fd").iterdir():
            with suppress(OSError):
                sizes += [descriptor.stat().st_size] if os.readlink(descriptor).startswith(str(spool)) else []
        held.append(sum(sizes))

    hub.before = measure
    result = JOBS["zero-to-fp32"]("hf://me/new")

    assert max(held) == max(result.files.values()) < sum(result.files.values()) / 2
    assert any("/parts/" in request.path for request in uploads(hub))


def test_old_weights_need_overwrite_and_go_in_the_same_commit(hub, tmp_path):
    old = files_of(ckpttools.convert(BASE, tmp_path / "old", max_shard_size="6kB").output) | {"notes.txt": b"mine"}
    hub.put("team/model", old, private=False)

    assert "--overwrite" in failure(ckpttools.convert, BASE, "hf://team/model").fix
    assert not uploads(hub)
    ckpttools.convert(BASE, "hf://team/model", overwrite=True)
    assert hub.files("team/model") == files_of(ckpttools.convert(BASE, "new").output) | {"notes.txt": b"mine"}
    assert (hub.repos["team/model"].private, len(hub.repos["team/model"].commits)) == (False, 3)


def test_the_source_is_not_its_own_output(hub):
    hub.put("team/model", files_of(BASE))

    assert failure(ckpttools.convert, "team/model", "hf://team/model@main", overwrite=True).code == "output_is_source"
    assert failure(ckpttools.repair, "hf://team/model", "hf://team/model/inner").code == "output_is_source"


def test_branches_subfolders_and_single_files(hub, tmp_path):
    hub.put("team/model", before := files_of(BASE))
    half = files_of(ckpttools.convert(BASE, "half", dtype="fp16").output)

    ckpttools.convert("team/model", "hf://team/model@fp%2F16", dtype="fp16", revision="main")
    assert (hub.files("team/model", "fp/16"), hub.files("team/model")) == (half, before)
    ckpttools.convert(BASE, "hf://team/model/half", dtype="fp16")
    ckpttools.convert(BASE, "hf://team/model/a/b.pt")
    one = ckpttools.convert(BASE, tmp_path / "b.pt").output.read_bytes()
    assert hub.files("team/model") == before | {f"half/{name}": data for name, data in half.items()} | {"a/b.pt": one}


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize(
    ("output", "options", "words"),
    [
        ("hf://me/new", {"token": READER}, "read-only"),
        ("hf://team/model", {"token": READER}, "write token"),
        ("hf://me/new", {"token": "hf_unknown"}, "does not accept"),
        ("hf://stranger/new", {}, "no member of stranger"),
        ("hf://me/new", {"revision": "dev"}, "hf://me/new@dev"),
        ("hf://new", {}, "no owner"),
        ("hf://team/model@v1", {}, "tag"),
        ("hf://team/model@a/b", {}, "@a%2Fb"),
        ("hf://team/model/sub@dev", {}, "straight after the name"),
        ("hf://team/model/notes.txt/sub", {}, "is a file"),
    ],
)
def test_what_cannot_work_is_refused_before_the_work(hub, output, options, words, dry_run):
    commit = hub.put("team/model", {"notes.txt": b"mine"})
    hub.repos["team/model"].tags["v1"] = commit

    assert words in str(failure(ckpttools.convert, BASE, output, dry_run=dry_run, **options))
    assert not uploads(hub)
    assert {name: repo.branches for name, repo in hub.repos.items()} == {"team/model": {"main": commit}}


def test_no_token_no_network_and_a_file_named_as_a_repository(hub, monkeypatch):
    assert "hf://OWNER/NAME/model" in failure(ckpttools.convert, BASE, "hf://me/new.safetensors").fix
    set_offline(monkeypatch)
    assert "HF_HUB_OFFLINE is set" in failure(ckpttools.convert, BASE, "hf://me/new").message
    monkeypatch.delenv("HF_TOKEN")
    assert "no Hub token" in failure(ckpttools.convert, BASE, "hf://me/new").message


def test_a_dry_run_creates_nothing(hub):
    assert "model.safetensors" in ckpttools.convert(BASE, "hf://me/new", dry_run=True).files
    assert not hub.repos


def test_files_that_the_hub_would_drop_or_reject_stop_the_job_early(hub, sample):
    hub.put("team/model", {".gitignore": b"*.safetensors"})
    (source := sample("lora-added-tokens") / "base").joinpath("README.md").write_text("---\nbase_model: /a/b\n---\n")

    assert "excludes model.safetensors" in failure(ckpttools.convert, BASE, "hf://team/model").message
    assert "--exclude-files README.md" in failure(ckpttools.convert, source, "hf://me/new").fix
    assert not uploads(hub)


def test_damage_found_late_leaves_no_files(hub, tmp_path):
    tensors = {name: torch.full((1000,), float(ord(name))) for name in "abc"}
    torch.save(tensors, source := tmp_path / "model.pt")
    flip_bit(source, offset_of(source, tensors["c"]))

    assert failure(ckpttools.convert, source, "hf://me/new", max_shard_size="6kB").code == "crc_mismatch"
    assert uploads(hub)
    assert hub.files("me/new") == {}
    ckpttools.reshard(ZERO, "hf://me/new", world_size=3)


def test_a_refused_upload_leaves_no_files_and_shows_no_secret(hub):
    hub.before = lambda request: (400, {}, b"") if request.method == "PUT" else None
    error = failure(ckpttools.convert, BASE, "hf://me/new")

    assert (error.code, hub.files("me/new")) == ("write_failed", {})
    assert SIGNATURE not in str(error)


@pytest.mark.parametrize("moment", ["/repos/create", "/commit/main"])
def test_a_second_writer_is_an_error(hub, moment):
    def rival(request):
        if request.path.endswith(moment):
            hub.put("me/new", {"model.safetensors": b"theirs"})

    hub.before = rival

    assert failure(ckpttools.convert, BASE, "hf://me/new").code == "output_exists"
    assert hub.files("me/new") == {"model.safetensors": b"theirs"}


def test_a_commit_whose_answer_is_lost_is_made_once_and_counts(hub):
    hub.after = lambda request, answer: (504, {}, b"") if "/commit/" in request.path else answer
    result = ckpttools.convert(BASE, "hf://me/new")

    assert (hub.files("me/new").keys(), len(hub.repos["me/new"].commits)) == (result.files.keys(), 2)


def test_a_kill_leaves_the_old_model_and_no_temporary_file(hub, tmp_path):
    hub.put("team/model", old := files_of(BASE))
    (spool := tmp_path / "spool").mkdir()
    command = [*CKPT, "zero-to-fp32", ZERO, "hf://team/model", "--overwrite", "--max-shard-size", "6kB"]
    started = threading.Event()

    def kill(request):
        if request.method == "PUT" and len(uploads(hub)) > 3 and started.wait():
            process.kill()

    hub.before = kill
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(spool)}) as process:
        started.set()

    assert process.returncode == -9
    assert (hub.files("team/model"), list(spool.iterdir())) == (old, [])


def test_ranks_share_the_upload_and_make_one_commit(hub, tmp_path):
    JOBS["zero-to-fp32"](tmp_path / "local")
    torchrun(2, "ckpttools", "zero-to-fp32", ZERO, "hf://me/new", "--max-shard-size", "6kB", "--distributed")

    assert (hub.files("me/new"), len(hub.repos["me/new"].commits)) == (files_of(tmp_path / "local"), 2)
