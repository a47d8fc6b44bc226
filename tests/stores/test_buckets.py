"""Every command with its input and its output in a bucket."""

import json
import random
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import ckpttools
from ckpttools import compat
from ckpttools.errors import CkptError, UsageError
from ckpttools.storage.address import path_of
from ckpttools.storage.background import for_each
from ckpttools.storage.read_ahead import join_ranges
from ckpttools.storage.stores.bucket.upload import part_bytes_of
from tests.stores.proxy import EXPIRED, THROTTLED, Answer, Cut, first
from tests.support import SAMPLES, assert_same_tensors, ckpt_json, fingerprint, flip_bit

ZERO2, ZERO3 = SAMPLES / "trainer-zero2", SAMPLES / "trainer-zero3"
JOBS = {
    "zero-to-fp32": (ZERO3, lambda source, out: ckpttools.zero_to_fp32(source, out, max_shard_size="4kB")),
    "convert": (ZERO2, lambda source, out: ckpttools.convert(source, out, dtype="bf16", file_format="torch")),
    "merge-lora": (SAMPLES / "peft-zero3", lambda source, out: ckpttools.merge_lora(source, ZERO3, out)),
    "average": (ZERO2, lambda source, out: ckpttools.average([source, ZERO3], out)),
    "resize": (ZERO2, lambda source, out: ckpttools.resize_embeddings(source, out, pad_to_multiple_of=1000)),
    "repair": (SAMPLES / "damaged", ckpttools.repair),
    "reshard": (ZERO3, lambda source, out: ckpttools.reshard(source, out, world_size=3)),
}


def is_data(request):
    return request.method == "GET" and request.range is not None


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A torch file of 20 MB of weights in many tensors, beside 20 MB that no conversion needs."""
    torch.manual_seed(0)
    weights = {f"layer{index}.weight": torch.randn(5_000_000 if index == 9 else 301) for index in range(200)}
    path = tmp_path_factory.mktemp("large") / "state.pt"
    torch.save({"optimizer": {"moments": torch.randn(5_000_000)}, "model": weights}, path)
    return path, weights


@pytest.mark.parametrize("name", JOBS)
def test_a_job_writes_the_bytes_that_it_writes_on_a_disk(s3, tmp_path, monkeypatch, name):
    source, job = JOBS[name]
    job(source, tmp_path / "local")
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)

    result = job(s3.upload(source, f"runs/{source.name}"), f"{s3.url}/out/")

    assert fingerprint(s3.download("out", tmp_path / "remote")) == fingerprint(tmp_path / "local")
    assert str(result.output) == f"{s3.url}/out"
    assert not list(here.iterdir())


@pytest.mark.parametrize("name", ["m.safetensors", "m.pt"])
def test_a_file_of_several_parts_is_the_same_in_each_cloud(bucket, large, tmp_path, name):
    source = bucket.upload(large[0], "a b/%41+é#?.pt")
    ckpttools.convert(large[0], tmp_path / name, key="model")

    ckpttools.convert(source, f"{bucket.url}/x y%/{name}", key="model")

    assert bucket.get(f"x y%/{name}") == (tmp_path / name).read_bytes()
    assert bucket.names() == ["a b/%41+é#?.pt", f"x y%/{name}"]


def test_the_commands_that_only_read_take_a_bucket(bucket):
    run = bucket.upload(ZERO2, "run/checkpoint-20").removesuffix("/checkpoint-20")

    assert ckpttools.inspect(run).tensors == ckpttools.inspect(ZERO2).tensors
    assert ckpttools.diff(run, ZERO2).same
    assert str(ckpttools.doctor(run).last_good.path) == f"{run}/checkpoint-20"
    assert_same_tensors(compat.get_fp32_state_dict_from_zero_checkpoint(f"{run}/checkpoint-20"), ckpttools.load(run))


def test_the_default_output_lies_beside_the_source_and_json_shows_whole_urls(s3):
    status, result = ckpt_json("zero-to-fp32", s3.upload(ZERO3, "run/checkpoint-20") + "/")

    assert (status, result["output"]) == (0, f"{s3.url}/run/fp32-checkpoint-20")
    assert "run/fp32-checkpoint-20/model.safetensors" in s3.names()
    assert "dummy" not in json.dumps(result)


def test_a_checkpoint_at_the_root_of_a_bucket_and_folder_markers(s3, tmp_path):
    s3.upload(ZERO3, "")
    for marker in ("global_step20/", "empty/"):
        s3.put(marker, b"")

    assert ckpttools.doctor(s3.url).healthy
    assert ckpttools.diff(ckpttools.zero_to_fp32(s3.url).output, ZERO3).same


def test_a_listing_of_several_pages_is_followed(s3, proxy):
    source = s3.upload(ZERO3, "c")
    for_each(range(1001), lambda index: s3.put(f"c/global_step20/a{index}.log", b""))

    assert ckpttools.diff(source, ZERO3).same
    assert any("continuation-token" in request.query for request in proxy.requests)


def test_only_the_needed_ranges_are_fetched_and_small_ones_are_joined(s3, proxy, large, tmp_path):
    ckpttools.convert(s3.upload(large[0], "state.pt"), tmp_path / "m.safetensors", key="model")

    assert proxy.downloaded < 1.05 * sum(tensor.nbytes for tensor in large[1].values())
    assert len(proxy.requests) < 20
    assert_same_tensors(ckpttools.load(tmp_path / "m.safetensors"), large[1])


@pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])
def test_quick_doctor_takes_a_few_requests_for_a_file_of_many_tensors(s3, proxy, tmp_path, is_zip):
    state = {f"w{index}": torch.ones(50_000) for index in range(50)}
    torch.save(state, tmp_path / "m.pt", _use_new_zipfile_serialization=is_zip)

    assert ckpttools.doctor(s3.upload(tmp_path / "m.pt", "m.pt"), quick=True).healthy
    assert len(proxy.requests) <= 8


def test_quick_doctor_takes_a_few_requests_for_each_file_of_a_run(s3, proxy):
    assert ckpttools.doctor(s3.upload(ZERO2, "c"), quick=True).healthy
    assert max(Counter(request.path for request in proxy.requests if is_data(request)).values()) == 1
    assert len(proxy.requests) <= 2 * len(s3.names())


def test_full_doctor_finds_a_flipped_bit(s3, large, tmp_path):
    (copy := tmp_path / "state.pt").write_bytes(large[0].read_bytes())
    flip_bit(copy, 30_000_000)

    assert [finding.code for finding in ckpttools.doctor(s3.upload(copy, "state.pt")).findings] == ["crc_mismatch"]


@pytest.mark.parametrize("fault", [THROTTLED, Answer(429), Cut(0.5), Cut(None)], ids=["503", "429", "cut", "hang-up"])
def test_passing_faults_change_no_byte(s3, proxy, large, tmp_path, fault):
    ckpttools.convert(large[0], tmp_path / "m.safetensors", key="model")
    proxy.rules += [first(3, fault, is_data), first(2, fault, lambda request: "partNumber" in request.query)]

    ckpttools.convert(s3.upload(large[0], "state.pt"), f"{s3.url}/m.safetensors", key="model")

    assert s3.get("m.safetensors") == (tmp_path / "m.safetensors").read_bytes()


def test_credentials_that_expire_halfway_are_named_and_nothing_is_written(s3, proxy, large, tmp_path):
    proxy.rules.append(lambda request: EXPIRED if proxy.downloaded > 1_000_000 else None)
    proxy.rules.append(lambda request: EXPIRED if is_data(request) and "bytes=3" in request.range else None)

    with pytest.raises(CkptError) as error:
        ckpttools.convert(s3.upload(large[0], "state.pt"), tmp_path / "m.safetensors", key="model")

    assert error.value.code == "credentials_expired"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("after_reads", [1, 2], ids=["before its data is read", "after it"])
def test_an_object_that_is_replaced_during_a_job_is_an_error(bucket, proxy, tmp_path, after_reads):
    for value in (1, 2):
        save_file({"w": torch.full((100_000,), float(value))}, tmp_path / f"{value}.safetensors")
    source = bucket.upload(tmp_path / "1.safetensors", "m.safetensors")

    def replace(request):
        if sum(is_data(earlier) for earlier in proxy.requests if earlier is not request) == after_reads:
            bucket.upload(tmp_path / "2.safetensors", "m.safetensors")

    proxy.rules.append(replace)
    with pytest.raises(CkptError, match="changed while it was being read"):
        ckpttools.convert(source, tmp_path / "out.pt")
    assert not (tmp_path / "out.pt").exists()


def test_a_mistyped_prefix_is_not_found_although_a_longer_one_exists(s3):
    s3.upload(ZERO3, "checkpoint-20")

    with pytest.raises(ckpttools.NotFoundError, match=f"{s3.url}/checkpoint-2 does not exist"):
        ckpttools.inspect(f"{s3.url}/checkpoint-2")


@pytest.mark.parametrize("typed", ["s3://b/k", "S3://b/k/", " s3://b//k\n", Path("s3://b/k")])
def test_an_address_as_people_type_it(typed):
    url = path_of(typed)

    assert (str(url), url.bucket, url.key, str(url.parent.parent)) == ("s3://b/k", "b", "k", "s3://b")


@pytest.mark.parametrize(
    "typed",
    [
        "s3://",
        "s3:///k",
        "s3://b/../k",
        "oss://b/k",
        "https://h/k?sig=SECRET",
        "s3://i:SECRET@b",
        "az://c/k?sig=SECRET",
    ],
)
def test_a_wrong_address_is_refused_without_repeating_a_secret(typed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    with pytest.raises(UsageError) as error:
        ckpttools.convert(ZERO3, typed)

    assert "SECRET" not in str(error.value)
    assert not list(tmp_path.iterdir())


def test_a_local_folder_with_a_schemes_name_still_opens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ckpttools.convert(ZERO3, "./s3:/bucket/model")

    assert ckpttools.diff("./s3:/bucket/model", tmp_path / "s3:/bucket/model").same


def test_joined_ranges_cover_what_was_asked_for_and_little_more():
    draw = random.Random(0)
    for _ in range(300):
        starts = [draw.randrange(1 << draw.randrange(10, 27)) for _ in range(draw.randrange(20))]
        wanted = [(start, start + draw.randrange(1 << draw.randrange(1, 25))) for start in starts]
        pieces = list(join_ranges(wanted))

        edges = [edge for piece in pieces for edge in piece]
        assert edges == sorted(edges)
        assert all(0 < end - start <= 4 << 20 for start, end in pieces)
        for start, end in wanted:
            assert sum(max(0, min(end, last) - max(start, at)) for at, last in pieces) == end - start
        assert sum(end - start for start, end in pieces) <= sum(end - start + (1 << 14) for start, end in wanted)


def test_parts_keep_to_the_limits_of_every_cloud():
    draw = random.Random(0)
    for nbytes in (draw.randrange(1 << 20, 1 << draw.randrange(21, 43)) for _ in range(2000)):
        part = part_bytes_of(nbytes)

        assert part == nbytes or 5 << 20 <= part <= 4000 << 20
        assert nbytes // part < 10_000
        assert nbytes % part < 10_000


def test_resume_fetches_again_what_was_damaged_here_and_leaves_other_addresses_alone(s3, tmp_path, monkeypatch):
    run = s3.upload(ZERO2, "run/checkpoint-20").removesuffix("/checkpoint-20")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    words = ["false", f"--data={run}/data.jsonl", "--resume_from_checkpoint", f"{run}/checkpoint-10"]
    ckpttools.resume(run, words, output="first")
    (shard,) = tmp_path.glob("run-downloaded-*/*/global_step20/*pp_rank_0_*optim_states.pt")
    flip_bit(shard, shard.stat().st_size // 2)

    (attempt, *_) = ckpttools.resume(run, words, output="second").attempts

    assert attempt.command == (*words[:3], str(tmp_path / "second/checkpoint-20"))
    assert attempt.checkpoint.parent.name.endswith("-1")
    assert shard.exists()
