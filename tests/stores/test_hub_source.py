"""Reading from the Hub: by range, at one commit, and never from half a download."""

import json
import shutil
import subprocess
from dataclasses import replace

import pytest

import ckpttools
from ckpttools import CkptError
from tests.stores.hub_server import SIGNATURE, WRITER, files_of, set_offline
from tests.support import SAMPLES

BASE = SAMPLES / "lora-added-tokens/base"


@pytest.fixture
def model(hub, tmp_path):
    """A model in shards, as `team/model` and in the returned folder."""
    folder = ckpttools.convert(BASE, tmp_path / "local", max_shard_size="6kB").output
    hub.put("team/model", files_of(folder) | {"onnx/model.onnx": b"other", "pytorch_model.bin": b"junk"}, private=True)
    return folder


def failure(function, *arguments, **options):
    with pytest.raises(CkptError) as caught:
        function(*arguments, **options)
    return caught.value


def test_inspect_and_a_quick_doctor_download_nothing_and_keep_the_token_from_the_cdn(hub, model):
    found = ckpttools.inspect("team/model")

    assert str(found.path) == "hf://team/model"
    assert replace(found, path=model, notes=[]) == ckpttools.inspect(model)
    quick = str(ckpttools.doctor("hf://team/model", quick=True))
    assert quick.replace("Url('hf://team/model", f"PosixPath('{model}") == str(ckpttools.doctor(model, quick=True))
    assert not hub.cache.exists()
    at_cdn = [request for request in hub.requests if request.is_cdn]
    assert at_cdn
    assert all("Range" in request.headers and "Authorization" not in request.headers for request in at_cdn)


def test_inspect_fetches_little_of_a_large_file(hub):
    header = json.dumps({"weight": {"dtype": "U8", "shape": [1 << 25], "data_offsets": [0, 1 << 25]}}).encode()
    hub.put("team/large", {"model.safetensors": len(header).to_bytes(8, "little") + header + bytes(1 << 25)})
    sent = []
    hub.after = lambda request, answer: sent.append(len(answer[2])) or answer

    assert ckpttools.inspect("team/large").tensor_bytes == 1 << 25
    assert sum(sent) < 1 << 22


def test_damage_is_named_by_its_address(hub, model):
    shard = max(model.glob("*.safetensors"))
    hub.put("team/model", files_of(model) | {shard.name: shard.read_bytes()[:-9]}, "cut/short")

    address = f"hf://team/model@cut%2Fshort/{shard.name}"
    assert address in str(ckpttools.doctor("team/model@cut/short", quick=True))
    assert failure(ckpttools.inspect, address).code == "truncated"
    for quick in (True, False):
        assert "--output repaired-model" in str(ckpttools.doctor("team/model@cut/short", quick=quick))


@pytest.mark.parametrize(
    "job", [ckpttools.inspect, lambda source: ckpttools.convert(source, "out", config_from=source)]
)
def test_a_push_during_the_job_changes_nothing(hub, model, job):
    def push(request):
        if "/tree/" in request.path or "/resolve/" in request.path:
            hub.put("team/model", dict.fromkeys(files_of(model), b"newer"))

    hub.before = push
    job("team/model")

    assert sum(request.path == "/api/models/team/model" for request in hub.requests) == 1


@pytest.mark.parametrize("fault", ["busy", "cut", "expired", "no ranges"])
def test_ranges_come_right_from_a_poor_server(hub, model, fault):
    seen = set()

    def spoil(request, answer):
        status, headers, body = answer
        if not request.is_cdn:
            return answer
        if fault == "no ranges":
            return 200, {}, hub.objects[request.path.rpartition("/")[2]]
        is_first, _ = not seen, seen.add(request.path)
        if is_first and fault == "cut":
            return status, headers | {"Content-Length": len(body)}, body[:5]
        if is_first and fault == "busy":
            return 429, {"Retry-After": "0"}, b""
        return (403, {}, b"") if fault == "expired" and "/resolve/" not in hub.requests[-2].path else answer

    hub.after = spoil
    one = min(model.glob("*.safetensors"))
    ckpttools.convert(f"hf://team/model/{one.name}", "one.safetensors")

    assert ckpttools.diff("one.safetensors", one).same


def test_a_refused_range_shows_no_secret(hub, model):
    hub.before = lambda request: (403, {}, b"") if request.is_cdn else None
    error = failure(ckpttools.inspect, "team/model")

    assert (error.code, error.path.parent.name) == ("hub_denied", "model")
    assert SIGNATURE not in str(error)
    assert WRITER not in str(failure(ckpttools.inspect, "team/model", token=WRITER + "\nrest"))


def test_a_gated_repository_lists_its_files_and_refuses_them(hub, model):
    hub.repos["team/model"].gated = True

    assert failure(ckpttools.inspect, "team/model").code == "hub_gated"
    assert failure(ckpttools.convert, "team/model", "out").code == "hub_gated"


def test_a_whole_download_serves_online_and_offline(hub, model, monkeypatch, tmp_path):
    ckpttools.convert("team/model", "first", max_shard_size="6kB")
    hub.requests.clear()

    assert files_of(tmp_path / "first") == files_of(model)
    assert ckpttools.inspect("team/model").path.is_relative_to(hub.cache)
    assert all(request.path.startswith("/api/") for request in hub.requests)
    assert not list(hub.cache.rglob("pytorch_model.bin"))
    hub.before = lambda request: (503, {"Retry-After": "0"}, b"")
    assert "may not be the newest" in ckpttools.inspect("team/model").warnings[0]
    set_offline(monkeypatch)
    assert ckpttools.convert("team/model", "second").warnings == []


def test_half_a_download_never_passes(hub, model, monkeypatch, tmp_path):
    commit = hub.put("team/model", files_of(model) | {"chat_template.jinja": b"{{ messages }}"})
    hub.before = lambda request: (400, {}, b"") if request.path.endswith(".jinja") else None

    assert "hf://team/model/chat_template.jinja" in failure(ckpttools.convert, "team/model", "out").message
    set_offline(monkeypatch)
    assert failure(ckpttools.convert, "team/model", "out").code == "hub_unreachable"
    assert failure(ckpttools.convert, "team/model", "out", revision=commit).code == "hub_incomplete"
    assert not (tmp_path / "out").exists()


def test_a_cached_file_that_was_cut_is_refused_until_it_is_removed(hub, model, monkeypatch, tmp_path):
    ckpttools.convert("team/model", "first")
    next(hub.cache.rglob("tokenizer_config.json")).write_text("{}")

    set_offline(monkeypatch)
    assert "tokenizer_config.json" in failure(ckpttools.convert, "team/model", "second").message
    set_offline(monkeypatch, False)
    subprocess.run(failure(ckpttools.convert, "team/model", "second").fix.split("`")[1], shell=True, check=True)
    ckpttools.convert("team/model", "second")
    assert files_of(tmp_path / "second") == files_of(tmp_path / "first")


@pytest.mark.parametrize("trace", ["listing", "blob", "link"])
def test_another_programs_half_download_is_told_by_its_traces(hub, monkeypatch, trace):
    root, commit = hub.cache / "models--team--model", "a" * 40
    folder = shutil.copytree(BASE, root / "snapshots" / commit)
    for name in ("refs", "trees", "blobs"):
        (root / name).mkdir()
    (root / "refs/main").write_text(commit)
    set_offline(monkeypatch)
    assert "no list of the files" in ckpttools.inspect("team/model").notes[0]

    if trace == "listing":
        sizes = {name: {"size": len(data)} for name, data in (files_of(BASE) | {"chat_template.jinja": b"x"}).items()}
        (root / f"trees/{commit}.json").write_text(json.dumps({"format_version": 1, "files": sizes}))
    elif trace == "blob":
        (root / "blobs/abc.incomplete").touch()
    else:
        (folder / "chat_template.jinja").symlink_to("../../blobs/abc")
    assert failure(ckpttools.convert, "team/model", "out").code == "hub_incomplete"


def test_a_training_checkpoint_in_a_subfolder_is_read_by_range(hub, tmp_path):
    source = SAMPLES / "trainer-zero3"
    hub.put("team/run", {f"last-checkpoint/{name}": data for name, data in files_of(source).items()}, "v2")

    for name, job in [
        ("model", ckpttools.zero_to_fp32),
        ("repaired", ckpttools.repair),
        ("resharded", lambda source, output: ckpttools.reshard(source, output, world_size=3)),
    ]:
        job(source, tmp_path / "local" / name)
        job("hf://team/run@v2/last-checkpoint", tmp_path / "remote" / name)
    assert files_of(tmp_path / "remote") == files_of(tmp_path / "local")
    assert not hub.cache.exists()


@pytest.mark.parametrize(
    ("address", "words"),
    [
        ("hf://team/model/absent", "does not exist"),
        ("hf://team/model@absent", "no revision"),
        ("hf://datasets/team/model", "model repository"),
        ("hf://team/a b", "not a Hub address"),
        ("hf://team/absent", "private repository"),
    ],
)
def test_a_wrong_address_is_explained(hub, model, address, words):
    assert words in str(failure(ckpttools.inspect, address))
    assert words in str(failure(ckpttools.zero_to_fp32, address, "out"))
