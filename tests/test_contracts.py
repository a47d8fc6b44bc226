"""What every store, layout and framework must do. A new row of a table needs a sample here."""

import errno
import os
import re
import shutil

import accelerate
import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import ckpttools
from ckpttools.errors import CkptError, OutputError
from ckpttools.formats.plan import plan_bytes
from ckpttools.layouts import LAYOUTS, ReadOptions, find_weights
from ckpttools.log import Log
from ckpttools.models.parts import flattened
from ckpttools.output.commit import Commit, claimed
from ckpttools.runs.frameworks import FRAMEWORKS
from ckpttools.runs.open import choose_weights
from ckpttools.storage.address import path_of
from ckpttools.storage.records import ReadLedger
from ckpttools.storage.stores import STORES, disk_catalog, open_place
from ckpttools.storage.stores.request import HubOptions, Request
from ckpttools.tensors.stream import peek
from tests.accounting import train_with_trainer
from tests.lora.runs import build
from tests.other_tools.pipelines import stable_diffusion, weights_of
from tests.support import ROOT, assert_same_tensors, opened, rewrite
from tests.trainers.making import save_as_meta

FILES = {"a.json": b"{}", "step10.txt": b"ten", "step9.txt": b"", "inner/deep.txt": bytes(range(256))}


def fill(folder):
    for name, data in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def in_local_store(root, request):
    fill(root / "files")
    return str(root / "files"), lambda name, data: (root / "files" / name).write_bytes(data), root / "outputs" / "new"


def in_hub_cache(root, request):
    fill(snapshot := root / "models--someone--files" / "snapshots" / ("a" * 40))
    (root / "models--someone--files" / "refs").mkdir()
    (root / "models--someone--files" / "refs" / "main").write_text("a" * 40)
    return "someone/files", lambda name, data: (snapshot / name).write_bytes(data), root / "outputs" / "new"


def in_bucket(root, request):
    fill(root / "files")
    s3 = request.getfixturevalue("s3")
    output = path_of(f"{s3.url}/outputs/new")
    return s3.upload(root / "files", "files"), lambda name, data: s3.put(f"files/{name}", data), output


@pytest.fixture(params=STORES)
def filled(request, tmp_path):
    """The address of a folder that holds FILES, a way to replace one of them, and a free place for an output."""
    return {"local": in_local_store, "hub": in_hub_cache, "bucket": in_bucket}[request.param](tmp_path, request)


@pytest.fixture
def stored(filled, tmp_path):
    everything = Request(lambda names, _: names, HubOptions(cache_dir=tmp_path))
    return open_place(filled[0], everything, disk_catalog(Log()))


def test_a_store_lists_in_natural_order_and_reads_any_range(stored):
    assert stored.names == ["a.json", "inner", "step9.txt", "step10.txt"]
    assert [folder.name for folder in stored.subfolders] == ["inner"]
    for name, data in FILES.items():
        file = stored.catalog.file(stored.path / name)
        assert (file.size, file.read(file.size // 2, file.size // 3)) == (
            len(data),
            data[len(data) // 2 :][: len(data) // 3],
        )


def test_a_store_tells_an_absent_file_from_a_folder_and_from_a_short_one(stored):
    assert stored.catalog.status(stored.path / "absent") is None
    with pytest.raises(OSError, match="absent") as failure:
        stored.catalog.store.list(stored.path / "absent")
    assert failure.value.errno == errno.ENOENT
    for read, code in [
        (lambda: stored.file("absent"), "not_found"),
        (lambda: stored.file("inner"), "not_a_file"),
        (lambda: stored.file("a.json").read(1, 2), "truncated"),
    ]:
        with pytest.raises(CkptError) as error:
            read()
        assert error.value.code == code


def test_a_store_notices_a_file_that_changes_under_a_reader(stored, filled):
    file = stored.file("step10.txt")
    filled[1]("step10.txt", b"eleven")

    with pytest.raises(CkptError, match="changed while"):
        file.read(0, 3)


def test_a_store_commits_whole_or_not_at_all_and_admits_one_writer(stored, filled):
    catalog, output = stored.catalog, filled[2]
    commit = Commit({name: plan_bytes(data) for name, data in FILES.items()})

    first, second = (claimed(output, catalog, dry_run=False) for _ in range(2))
    with first, pytest.raises(OutputError, match="Another ckpt"), second:
        pytest.fail("a second writer was admitted")
    assert not catalog.fresh().exists(output.parent)
    with claimed(output, catalog, dry_run=False) as destination:
        destination.commit(commit)

    written = catalog.fresh()
    assert written.folder(output.parent).names == ["new"]
    assert {name: written.file(output / name).head(1000) for name in FILES} == FILES


def as_dcp(path, request):
    state = build().state_dict()
    dcp.save({"model": state}, checkpoint_id=path, no_dist=True)
    return state


def as_zero(path, request):
    case = request.getfixturevalue("trained") / "z3-fp32"
    shutil.copytree(case / "checkpoint", path)
    return torch.load(case / "truth.pt")["weights"]


def as_verl(path, request):
    case = request.getfixturevalue("rank_files") / "fsdp1"
    shutil.copytree(case / "actor", path)
    return torch.load(case / "truth.pt")["weights"]


def as_safetensors_shards(path, request):
    case = request.getfixturevalue("rank_files") / "dcp"
    shutil.copytree(case / "step-3" / "sharded", path)
    return torch.load(case / "truth.pt")["weights"]


def as_megatron(path, request):
    shutil.copytree(request.getfixturevalue("megatron") / "mistral/dist/iter_0000010", path)
    stored = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    state = {name: torch.empty(entry.size) for name, entry in stored.items() if name.endswith("weight")}
    dcp.load(state, checkpoint_id=path, no_dist=True)
    return state


def as_megatron_ranks(path, request):
    shutil.copytree(request.getfixturevalue("megatron") / "mistral/ranks/iter_0000010", path)
    return {
        name.replace("layers.0.", f"layers.{stage}."): tensor
        for stage, file in enumerate(sorted(path.glob("*/*.pt")))
        for name, tensor in torch.load(file, weights_only=False)["model"].items()
        if name.endswith("weight")
    }


def as_meta(path, request):
    truth = torch.load(request.getfixturevalue("torchtitan") / "llama/truth.pt")["state"]
    save_as_meta(truth, {"dim": 32, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2}, path, 2)
    return truth


def as_model(path, request):
    build().save_pretrained(path, max_shard_size="5KB")
    return {name: tensor for shard in path.glob("*.safetensors") for name, tensor in load_file(shard).items()}


def as_adapter(path, request):
    peft.get_peft_model(build(), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)).save_pretrained(
        path
    )
    return load_file(path / "adapter_model.safetensors")


def as_pipeline(path, request):
    (pipeline := stable_diffusion()).save_pretrained(path)
    return weights_of(pipeline)


def as_file(path, request):
    torch.save(state := build().state_dict(), path)
    return state


@pytest.fixture(params=LAYOUTS, ids=lambda layout: layout.name)
def laid_out(request, tmp_path):
    """A layout, a path in it, and the tensors that the library which saved it holds."""
    save = {"dcp": as_dcp, "zero": as_zero, "model": as_model, "adapter": as_adapter, "file": as_file}
    save |= {"pipeline": as_pipeline, "verl": as_verl, "dcp-safetensors": as_safetensors_shards}
    save |= {"megatron": as_megatron, "megatron-ranks": as_megatron_ranks, "meta": as_meta}
    return request.param, tmp_path / "saved", save[request.param.name](tmp_path / "saved", request)


def largest_file(path):
    files = flattened(choose_weights(opened(path), Log()).read(ReadOptions(), Log())).origin.files
    return max(files, key=lambda file: (file.suffix != "", file.stat().st_size))


def test_a_layout_finds_its_own_files_and_no_other_layout_does(laid_out):
    layout, path, _ = laid_out

    weights = choose_weights(opened(path), Log())

    assert weights.layout is layout
    assert set(weights.read(ReadOptions(), Log()).origin.files) >= set(weights.files)
    if path.is_dir():
        assert {found.layout for found in find_weights(opened(path))} == {layout}


def test_a_layout_reads_what_was_saved(laid_out):
    _, path, truth = laid_out

    assert_same_tensors(ckpttools.load(path), truth)


def test_a_layout_reads_from_a_bucket_and_announces_what_it_will_read(laid_out, s3, monkeypatch):
    _, path, truth = laid_out
    url = s3.upload(path, "saved")
    assert_same_tensors(ckpttools.load(url), truth)
    assert ckpttools.doctor(url).healthy

    read, original = [], ReadLedger.read_into

    def noting(ledger, record, start, out):
        original(ledger, record, start, out)
        read.extend(record.spans(start, len(out)))

    monkeypatch.setattr(ReadLedger, "read_into", noting)
    for tensor in flattened(choose_weights(opened(path), Log()).read(ReadOptions(), Log())).tensors.values():
        run = tensor.numel // 3, tensor.numel // 2
        announced = bytes_of(tensor.spans(*run)) if run[1] else set()
        read.clear()
        peek(tensor, *run, ReadLedger())
        assert bytes_of(read) <= announced


def bytes_of(spans):
    return {(file.path, file.start + at) for file, start, count in spans for at in range(start, start + count)}


def test_a_layout_passes_a_sound_copy_and_repairs_it_to_the_same(laid_out, tmp_path):
    _, path, truth = laid_out

    assert ckpttools.doctor(path).healthy
    assert ckpttools.repair(path, tmp_path / "copy").complete
    assert_same_tensors(ckpttools.load(tmp_path / "copy"), truth)


@pytest.mark.parametrize("fate", ["cut", "emptied", "garbled"])
def test_a_layout_names_a_damaged_file_and_writes_nothing_from_it(laid_out, tmp_path, fate):
    _, path, _ = laid_out
    victim = largest_file(path)
    if fate == "garbled":
        # A file of chunks has no header of its own, and its first chunks may be no weights.
        data = victim.read_bytes()
        garbled = len(data) if victim.suffix == ".distcp" else 200
        victim.write_bytes(bytes(byte ^ 1 for byte in data[:garbled]) + data[garbled:])
    else:
        os.truncate(victim, victim.stat().st_size // 2 if fate == "cut" else 0)

    report = ckpttools.doctor(path)
    findings = [*report.findings, *(finding for save in report.checkpoints for finding in save.findings)]

    assert victim in [finding.file for finding in findings if finding.severity == "error"]
    with pytest.raises(CkptError, match=re.escape(victim.name)):
        ckpttools.convert(path, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_layout_reshards_or_says_that_it_cannot(laid_out):
    layout, path, _ = laid_out
    weights = choose_weights(opened(path), Log())

    if layout.ranks(weights) is None:
        with pytest.raises(ckpttools.UnsupportedError, match="cannot reshard"):
            layout.reshard(weights, 2, ReadOptions(), Log())
    else:
        assert layout.reshard(weights, 2, ReadOptions(), Log()).files


def stepped_model():
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    return model, optimizer


def by_accelerate(run, request):
    accelerator = accelerate.Accelerator(cpu=True)
    accelerator.prepare(*stepped_model())
    for step in (2, 4):
        accelerator.save_state(run / f"step_{step}")


def by_deepspeed(run, request):
    saved = request.getfixturevalue("trained") / "z3-fp32" / "checkpoint"
    for step in (2, 4):
        shutil.copytree(saved / (saved / "latest").read_text(), run / f"global_step{step}")
    (run / "latest").write_text("global_step4")


def by_dcp(run, request):
    for step in (2, 4):
        dcp.save({"model": stepped_model()[0].state_dict()}, checkpoint_id=run / f"step-{step}", no_dist=True)


def by_lightning(run, request):
    run.mkdir()
    for step in (2, 4):
        torch.save(
            {"state_dict": stepped_model()[0].state_dict(), "global_step": step}, run / f"epoch=0-step={step}.ckpt"
        )


def by_verl(run, request):
    for step in (2, 4):
        shutil.copytree(request.getfixturevalue("rank_files") / "hsdp" / "actor", run / f"global_step_{step}")


def by_megatron(run, request):
    for step in (2, 4):
        save = shutil.copytree(request.getfixturevalue("megatron") / "gpt/dist/iter_0000010", run / f"iter_{step:07d}")
        rewrite(save / "common.pt", lambda common, step=step: common.update(iteration=step))


def by_a_plain_loop(run, request):
    for step in (2, 4):
        (run / f"checkpoint-{step}").mkdir(parents=True)
        for name, part in zip(("model.pt", "optimizer.pt"), stepped_model(), strict=True):
            torch.save(part.state_dict(), run / f"checkpoint-{step}" / name)


@pytest.fixture(params=FRAMEWORKS, ids=lambda framework: framework.name)
def trained_run(request, tmp_path):
    """A framework, and a run of it with saves at steps 2 and 4."""
    train = {
        "trainer": lambda run, _: train_with_trainer(run),
        "accelerate": by_accelerate,
        "deepspeed": by_deepspeed,
        "dcp": by_dcp,
        "lightning": by_lightning,
        "verl": by_verl,
        "megatron": by_megatron,
        "plain": by_a_plain_loop,
    }
    train[request.param.name](tmp_path / "run", request)
    return request.param, tmp_path / "run"


def test_a_framework_recognises_its_saves_in_a_run_and_alone(trained_run):
    framework, run = trained_run

    saves = ckpttools.doctor(run).checkpoints

    assert [(save.step, save.framework, save.status) for save in saves] == [(n, framework.name, "good") for n in (2, 4)]
    if saves[0].path.is_dir():
        assert ckpttools.doctor(saves[0].path).checkpoints == saves[:1]


def test_a_framework_finds_the_last_good_step_when_a_save_died_at_its_start(trained_run):
    _, run = trained_run
    newest = ckpttools.doctor(run).last_good.path
    if newest.is_dir():
        shutil.rmtree(newest)
        newest.mkdir()
    else:
        newest.write_bytes(b"")

    report = ckpttools.doctor(run)

    assert [(save.step, save.status) for save in report.checkpoints] == [(2, "good"), (4, "bad")]


def test_a_framework_is_resumed_or_refused_by_name_and_doctor_advises_accordingly(trained_run):
    framework, run = trained_run
    os.truncate(largest_of(ckpttools.doctor(run).last_good.path), 100)
    advice = " ".join(finding.fix for finding in ckpttools.doctor(run).checkpoints[-1].findings)

    if framework.resume:
        assert ckpttools.resume(run, ["python", "train.py", str(run)], dry_run=True).attempts[0].step == 2
    else:
        assert "ckpt resume" not in advice
        with pytest.raises(ckpttools.UnsupportedError, match=re.escape(framework.title)):
            ckpttools.resume(run, ["python", "train.py", str(run)], dry_run=True)


def largest_of(save):
    return max([*save.glob("*.*"), save], key=lambda path: path.stat().st_size * path.is_file())


def test_only_the_front_ends_spell_a_flag():
    shared = ("adapters", "formats", "health", "layouts", "models", "output", "runs", "storage", "tensors")
    files = [path for folder in shared for path in (ROOT / "ckpttools" / folder).rglob("*.py")]

    assert len(files) > 50
    assert [path.name for path in files if "`--" in path.read_text()] == []
