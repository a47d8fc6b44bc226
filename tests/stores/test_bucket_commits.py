"""Output to a bucket is whole or does not load, whatever fails, is killed or runs beside it."""

import json
import signal
import subprocess
import threading

import pytest
import torch

import ckpttools
from ckpttools.errors import CkptError, OutputError
from tests.stores.proxy import DENIED, EXPIRED, Answer, Stall, error, first
from tests.support import CKPT, SAMPLES, assert_same_tensors, fingerprint, flip_bit, torchrun

ZERO3 = SAMPLES / "trainer-zero3"
CLAIM = "out/.ckpt-staging-v1-claim"
INDEX = "out/model.safetensors.index.json"
SHARDS = {"max_shard_size": "2MB"}


def saved(path, seed):
    """Three tensors, each of which makes a shard that is uploaded in parts."""
    generator = torch.Generator().manual_seed(seed)
    torch.save({name: torch.randn(400_000, generator=generator) for name in "abc"}, path)
    return path


@pytest.fixture
def model(tmp_path):
    return saved(tmp_path / "model.pt", 0)


def contents(bucket):
    return {key: bucket.get(key) for key in bucket.names()}


def publishes(request):
    return request.method == ("POST" if "uploadId" in request.query else "PUT") and "ckpt-staging" not in request.path


def started_until(proxy, is_reached, *arguments, action=None):
    """Start ckpt, and return its process once it has sent such a request, which is held."""
    reached = threading.Event()

    def hold(request):
        if is_reached(request) and not reached.is_set():
            reached.set()
            return action or Stall()
        return None

    proxy.rules.append(hold)
    process = subprocess.Popen([*CKPT, *map(str, arguments)], stderr=subprocess.PIPE, text=True)
    assert reached.wait(60), process.communicate()
    return process


def test_side_files_and_shards_appear_before_the_index(s3, proxy):
    ckpttools.zero_to_fp32(ZERO3, f"{s3.url}/out", max_shard_size="4kB")

    order = [request.path.partition(f"{s3.name}/")[2] for request in proxy.requests if publishes(request)]
    assert sorted(order) == s3.names()
    assert order[-1] == INDEX
    assert order[-2].endswith(".safetensors")


@pytest.mark.parametrize("shard_size", ["2MB", None])
def test_a_damaged_source_leaves_no_object_and_no_upload(s3, model, shard_size):
    flip_bit(model, 4_700_000)

    with pytest.raises(CkptError, match="CRC"):
        ckpttools.convert(model, f"{s3.url}/out", max_shard_size=shard_size)

    assert (s3.names(), s3.unfinished_uploads()) == ([], [])


@pytest.mark.parametrize("refused", ["00001-of", "00003-of", "index.json"])
def test_a_refused_upload_takes_the_others_back(s3, proxy, model, refused):
    proxy.rules.append(lambda request: DENIED if refused in request.path and publishes(request) else None)

    with pytest.raises(OutputError) as failure:
        ckpttools.convert(model, f"{s3.url}/out", **SHARDS)

    assert failure.value.code == "access_denied"
    assert (s3.names(), s3.unfinished_uploads()) == ([], [])


@pytest.mark.parametrize(("old", "new"), [("2MB", "2MB"), ("2MB", None), (None, "2MB"), (None, None)])
def test_old_weights_are_replaced_only_on_request_and_by_a_job_that_succeeds(bucket, model, tmp_path, old, new):
    out = f"{bucket.url}/out"
    ckpttools.convert(saved(tmp_path / "old.pt", 1), out, max_shard_size=old)
    bucket.put("out/notes.txt", b"mine")
    before = contents(bucket)
    flip_bit(damaged := saved(tmp_path / "damaged.pt", 2), 4_700_000)

    with pytest.raises(OutputError, match="already holds"):
        ckpttools.convert(model, out, max_shard_size=new)
    with pytest.raises(CkptError, match="CRC"):
        ckpttools.convert(damaged, out, max_shard_size=new, overwrite=True)
    assert contents(bucket) == before
    result = ckpttools.convert(model, out, max_shard_size=new, overwrite=True)

    assert bucket.names() == sorted(f"out/{name}" for name in (*result.files, "notes.txt"))
    assert_same_tensors(ckpttools.load(out), torch.load(model))


def test_a_displaced_side_file_is_kept_and_a_source_is_never_replaced(s3):
    s3.put("out/config.json", b'{"mine": 1}')
    ckpttools.zero_to_fp32(ZERO3, f"{s3.url}/out")

    assert s3.get("out/config.json.bak") == b'{"mine": 1}'
    with pytest.raises(OutputError, match="which this job reads"):
        ckpttools.convert(f"s3a://{s3.name}/out", f"{s3.url}/out", dtype="bf16", overwrite=True)


@pytest.mark.parametrize("held", ["00003-of", "index.json"])
def test_a_killed_job_leaves_nothing_that_loads_and_the_next_clears_up(s3, proxy, model, held):
    out = f"{s3.url}/out"
    arguments = ("convert", model, out, "--max-shard-size", "2MB")
    with started_until(proxy, lambda request: held in request.path and publishes(request), *arguments) as process:
        with pytest.raises(OutputError, match="Another ckpt"):
            ckpttools.convert(model, out)
        process.kill()
    assert "out/model-00001-of-00003.safetensors" in s3.names()
    assert INDEX not in s3.names()

    result = ckpttools.convert(model, out)

    assert s3.names() == ["out/model.safetensors"]
    assert any("killed" in note for note in result.notes)


def test_what_somebody_put_in_a_killed_jobs_place_stays(s3, proxy, model):
    arguments = ("convert", model, f"{s3.url}/out", "--max-shard-size", "2MB")
    with started_until(proxy, lambda request: "index.json" in request.path and publishes(request), *arguments) as job:
        job.kill()
    s3.put(theirs := "out/model-00001-of-00003.safetensors", b"theirs")

    with pytest.raises(OutputError, match="already holds"):
        ckpttools.convert(model, f"{s3.url}/out")

    assert contents(s3) == {theirs: b"theirs"}


def test_an_output_that_was_complete_when_its_job_was_killed_stays(s3, proxy, model):
    with started_until(
        proxy,
        lambda request: request.method == "DELETE" or "delete" in request.query,
        "convert",
        model,
        f"{s3.url}/out",
    ) as job:
        job.kill()

    with pytest.raises(OutputError, match="already holds"):
        ckpttools.convert(model, f"{s3.url}/out")

    assert s3.names() == ["out/model.safetensors"]


def test_sigterm_during_a_stalled_read_ends_the_job_and_aborts_its_uploads(s3, proxy, tmp_path):
    torch.save({"a": torch.ones(5_000_000), "b": torch.ones(3_000_000)}, tmp_path / "m.pt")

    def is_late(request):
        return 25_000_000 < int((request.range or "=0-").partition("=")[2].partition("-")[0]) < 31_000_000

    with started_until(proxy, is_late, "convert", s3.upload(tmp_path / "m.pt", "m.pt"), f"{s3.url}/out") as job:
        while not s3.unfinished_uploads():
            assert job.poll() is None
        job.terminate()
        assert job.wait(60) == 128 + signal.SIGTERM

    assert (s3.names(), s3.unfinished_uploads()) == (["m.pt"], [])


def claim_of_another_machine(**terms):
    return json.dumps({"writer": "w", "machine": "m", "pid": 1, "lease_seconds": 1, "version": 1} | terms).encode()


def test_another_machines_claim_holds_while_it_is_renewed_and_then_expires(bucket, proxy, model):
    bucket.put(CLAIM, claim_of_another_machine())
    proxy.rules.append(lambda _: bucket.put(CLAIM, claim_of_another_machine(renewal=len(proxy.requests))))
    with pytest.raises(OutputError, match="Another ckpt"):
        ckpttools.convert(model, f"{bucket.url}/out")
    proxy.rules.clear()

    ckpttools.convert(model, f"{bucket.url}/out")

    assert bucket.names() == ["out/model.safetensors"]


def test_a_writer_that_has_lost_its_claim_publishes_nothing(s3, model):
    def take_over(*_):
        s3.put(CLAIM, claim_of_another_machine())

    with pytest.raises(OutputError, match="took it over"):
        ckpttools.convert(model, f"{s3.url}/out", progress=take_over)

    assert (s3.names(), s3.unfinished_uploads()) == ([CLAIM], [])


def test_of_writers_that_start_together_one_wins(bucket, tmp_path):
    sources, winners = [saved(tmp_path / f"{seed}.pt", seed) for seed in range(4)], []

    def write(source):
        try:
            ckpttools.convert(source, f"{bucket.url}/out", **SHARDS)
        except OutputError:
            return
        winners.append(source)

    threads = [threading.Thread(target=write, args=(source,)) for source in sources]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))

    assert len(winners) == 1
    assert_same_tensors(ckpttools.load(f"{bucket.url}/out"), torch.load(winners[0]))


@pytest.mark.parametrize("name", ["model.safetensors", "model-00001-of-00003.safetensors"])
def test_weights_that_another_program_uploads_meanwhile_stay(s3, proxy, model, name):
    def interfere(request):
        if request.query.get("prefix") == "out/" and any(map(publishes, proxy.requests)):
            s3.put(f"out/{name}", b"theirs")

    proxy.rules.append(interfere)
    with pytest.raises(OutputError, match="Something else"):
        ckpttools.convert(model, f"{s3.url}/out", **SHARDS)

    assert contents(s3) == {f"out/{name}": b"theirs"}


@pytest.mark.parametrize("answer", [error(501, "NotImplemented"), Answer(500, is_passed_on=True)], ids=["501", "lost"])
def test_the_claim_survives_a_server_without_conditions_and_a_lost_answer(s3, proxy, model, answer):
    def is_conditional(request):
        return request.method == "PUT" and ("If-None-Match" in request.headers or "If-Match" in request.headers)

    proxy.rules.append(first(1 if answer.is_passed_on else 1000, answer, is_conditional))
    ckpttools.convert(model, f"{s3.url}/out")

    assert s3.names() == ["out/model.safetensors"]


def test_a_dry_run_writes_nothing(s3, proxy, model):
    assert ckpttools.convert(model, f"{s3.url}/out", dry_run=True).files
    assert {request.method for request in proxy.requests} <= {"GET", "HEAD"}


def test_ranks_share_a_job_and_replace_old_shards_through_the_bucket_alone(s3, tmp_path):
    ckpttools.zero_to_fp32(SAMPLES / "trainer-zero2", f"{s3.url}/out", max_shard_size="4kB")
    ckpttools.zero_to_fp32(ZERO3, tmp_path / "alone", max_shard_size="4kB")
    flags = ("--max-shard-size", "4kB", "--distributed", "--overwrite")

    torchrun(2, "ckpttools", "zero-to-fp32", s3.upload(ZERO3, "in"), f"{s3.url}/out", *flags)

    shared = s3.download("out", tmp_path / "shared")
    for backup in shared.glob("*.bak"):
        backup.unlink()
    assert fingerprint(shared) == fingerprint(tmp_path / "alone")


@pytest.mark.parametrize("shard_size", ["20MB", None])
def test_old_weights_stay_if_the_last_part_of_the_new_ones_is_refused(s3, proxy, tmp_path, shard_size):
    for value, name in enumerate(("old", "new")):
        (tmp_path / name).mkdir()
        torch.save({key: torch.full((4_300_000,), float(value)) for key in "ab"}, tmp_path / name / "pytorch_model.bin")
        (tmp_path / name / "config.json").write_text(json.dumps({"release": name}))
    ckpttools.convert(tmp_path / "old", f"{s3.url}/out", max_shard_size=shard_size)
    before, last = contents(s3), "2" if shard_size else "4"
    proxy.rules.append(lambda request: EXPIRED if request.query.get("partNumber") == last else None)

    with pytest.raises(OutputError, match="expired"):
        ckpttools.convert(tmp_path / "new", f"{s3.url}/out", max_shard_size=shard_size, overwrite=True)
    assert (contents(s3), s3.unfinished_uploads()) == (before, [])
    proxy.rules.clear()
    ckpttools.convert(tmp_path / "new", f"{s3.url}/out", max_shard_size=shard_size, overwrite=True)

    assert ckpttools.diff(f"{s3.url}/out", tmp_path / "new").same


def test_a_failure_after_old_weights_are_deleted_says_so(s3, proxy, model):
    ckpttools.convert(model, f"{s3.url}/out", **SHARDS)
    proxy.rules.append(lambda request: DENIED if publishes(request) else None)

    with pytest.raises(OutputError, match=r"old weights in .* were deleted"):
        ckpttools.convert(model, f"{s3.url}/out", overwrite=True)


def test_a_claim_that_cannot_be_deleted_is_named_and_never_costs_the_output(s3, proxy, model):
    proxy.rules.append(lambda request: DENIED if request.method == "DELETE" else None)
    assert "could not be deleted" in ckpttools.convert(model, f"{s3.url}/out", **SHARDS).warnings[0]
    proxy.rules.clear()
    s3.delete(INDEX)

    with pytest.raises(OutputError, match="already holds"):
        ckpttools.convert(model, f"{s3.url}/out")

    assert len(s3.names()) == 3


def test_a_file_that_appears_under_a_shards_name_is_not_replaced(s3, model):
    theirs = "out/model-00001-of-00003.safetensors"

    with pytest.raises(OutputError, match="Something else"):
        ckpttools.convert(model, f"{s3.url}/out", progress=lambda *_: s3.put(theirs, b"theirs"), **SHARDS)

    assert contents(s3) == {theirs: b"theirs"}
