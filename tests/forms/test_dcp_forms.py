"""DCP in its safetensors forms and as Lightning saves it, and mending DCP from a model beside it."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

import ckpttools
from ckpttools import CkptError
from tests.forms.support import UNEVEN, assert_same_logits, cut, errors, truth_of, with_status
from tests.lora.runs import build
from tests.support import assert_same_tensors, flip_bit, load_weights, offset_of

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture
def saved(case):
    return case("dcp")


def shard(saved, rank, part):
    return saved / "step-3" / "sharded" / f"shard-{rank:05d}-model-{part:05d}-of-00002.safetensors"


@pytest.mark.parametrize(
    "inner",
    [
        "safetensors",
        "safetensors/__1_0.distcp",
        "torch/__1_0.distcp",
        "step-3",
        "step-3/sharded",
        "step-3/sharded/shard-00001-model-00001-of-00002.safetensors",
    ],
)
def test_a_folder_or_one_of_its_files_gives_the_whole_model(rank_files, tmp_path, inner):
    saved = rank_files / "dcp"

    ckpttools.convert(saved / inner, tmp_path / "out", config_from=saved / "actor" / "huggingface")

    assert_same_logits(tmp_path / "out", saved)
    assert not errors(saved / inner.partition("/")[0])


def test_a_renamed_piece_is_no_model(saved, tmp_path):
    piece = shutil.copy(shard(saved, 2, 1), tmp_path / "piece.safetensors")

    with pytest.raises(CkptError, match="one rank's part"):
        ckpttools.convert(piece, tmp_path / "out")
    assert ckpttools.load(piece)["lm_head.weight"].shape == (11, 16)


@pytest.mark.parametrize(
    "lost", [[(1, 1)], [(4, 2)], [(2, 1), (2, 2)], [(4, 1), (4, 2)], [(r, 2) for r in range(1, 5)]]
)
def test_a_lost_file_is_found_without_a_config(saved, tmp_path, lost):
    for numbers in lost:
        shard(saved, *numbers).unlink()

    with pytest.raises(CkptError, match="shard-0000"):
        ckpttools.convert(saved / "step-3", tmp_path / "out.pt")
    assert [code for code, _ in errors(saved / "step-3")] == ["missing_rank"]


def test_a_config_shows_a_lost_last_rank_where_nothing_else_does(saved, tmp_path):
    writer = dcp.HuggingFaceStorageWriter(str(tmp_path / "half"), save_distributed=True)
    half = {name: tensor[: len(tensor) // 2].clone() for name, tensor in truth_of(saved).items() if "norm" not in name}
    dcp.save(half, storage_writer=writer, no_dist=True)

    with pytest.raises(CkptError, match="does not fit"):
        ckpttools.convert(tmp_path / "half", tmp_path / "out", config_from=saved / "actor" / "huggingface")
    shutil.copy(saved / "actor" / "huggingface" / "config.json", tmp_path / "half")
    assert errors(tmp_path / "half") == {("missing_rank", "half")}


def test_safetensors_chunks_of_two_ranks_that_changed_places_are_found(saved):
    first, second = (saved / "safetensors" / f"__{rank}_0.distcp" for rank in (1, 2))
    data = first.read_bytes()
    shutil.copy(second, first)
    second.write_bytes(data)

    assert [code for code, _ in errors(saved / "safetensors", quick=True)] == ["corrupt"]


def test_repair_refills_a_shard_from_the_consolidated_model(saved, tmp_path):
    build(sizes=UNEVEN).save_pretrained(saved / "step-3")
    cut(shard(saved, 2, 2), 0.9)

    assert ckpttools.repair(saved / "step-3", tmp_path / "mended").complete
    assert_same_tensors(ckpttools.load(tmp_path / "mended" / "sharded"), truth_of(saved))


def damage(folder, fate, truth):
    victim = folder / "__1_0.distcp"
    if fate == "flipped":
        flip_bit(victim, offset_of(victim, truth["lm_head.weight"][11]))
    else:
        victim.unlink() if fate == "gone" else cut(victim, 0.9)


@pytest.mark.parametrize(("form", "fate"), [("torch", "flipped"), ("torch", "gone"), ("safetensors", "cut")])
def test_repair_refills_dcp_from_the_model_beside_it(saved, tmp_path, form, fate):
    build(sizes=UNEVEN).save_pretrained(folder := saved / form)
    damage(folder, fate, truth := truth_of(saved))

    result = ckpttools.repair(folder, tmp_path / "mended")

    assert result.complete == (fate != "gone")
    assert all(name.startswith("optimizer.") for name in with_status(result, "lost"))
    assert_same_tensors(ckpttools.load(tmp_path / "mended"), truth)
    if form == "torch":
        state = {name: torch.empty_like(tensor) for name, tensor in truth.items()}
        dcp.load({"model": state}, checkpoint_id=tmp_path / "mended", no_dist=True)
        assert_same_tensors(state, truth)


@pytest.mark.parametrize("has_other_model", [False, True])
def test_repair_says_what_dcp_has_lost_and_keeps_the_rest(saved, tmp_path, has_other_model):
    damage(folder := saved / "torch", "flipped", truth := truth_of(saved))
    if has_other_model:
        build(sizes=UNEVEN, seed=1).save_pretrained(folder)

    result = ckpttools.repair(folder, tmp_path / "mended")

    assert (result.complete, with_status(result, "lost")) == (False, {"lm_head.weight"})
    with pytest.warns(UserWarning, match="lacks lm_head"):
        assert_same_tensors(ckpttools.load(tmp_path / "mended"), {n: t for n, t in truth.items() if "head" not in n})


@pytest.mark.parametrize("seed", [0, 1])
def test_repair_refills_a_model_file_from_dcp_of_the_same_save_only(saved, tmp_path, seed):
    build(sizes=UNEVEN, seed=seed).save_pretrained(saved / "torch")
    cut(saved / "torch" / "model.safetensors", 0.9)

    result = ckpttools.repair(saved / "torch", tmp_path / "mended")

    assert result.complete == (seed == 0)
    if result.complete:
        assert_same_tensors(load_weights(tmp_path / "mended"), truth_of(saved))


@pytest.fixture
def lightning_run(tmp_path):
    """Lightning's FSDP strategy saves the module and the optimizers with DCP, and all else in meta.pt."""
    for name, step in (("model-epoch=0.ckpt", 2), ("last.ckpt", 4)):
        folder = tmp_path / "run" / "checkpoints" / name
        state = {f"model.{key}": tensor for key, tensor in build(seed=step).state_dict().items()}
        dcp.save({"model": state, "optimizer_0": {"state": {"w": torch.ones(2)}}}, checkpoint_id=folder, no_dist=True)
        torch.save({"global_step": step}, folder / "meta.pt")
    build().save_pretrained(tmp_path / "base")
    return tmp_path / "run"


def test_lightnings_shards_have_their_step_and_need_their_meta_file(lightning_run):
    saves = ckpttools.doctor(lightning_run).checkpoints
    assert [(save.step, save.framework, save.status) for save in saves] == [(n, "lightning", "good") for n in (2, 4)]

    (saves[1].path / "meta.pt").unlink()

    assert ckpttools.doctor(lightning_run).last_good.step == 2


def test_lightnings_prefix_does_not_reach_a_model_folder(lightning_run, tmp_path):
    last, base = lightning_run / "checkpoints" / "last.ckpt", tmp_path / "base"
    with pytest.raises(CkptError, match="--strip-prefix model"):
        ckpttools.convert(last, tmp_path / "out", config_from=base)

    ckpttools.convert(last, tmp_path / "out", config_from=base, strip_prefix="model.")

    assert_same_tensors(load_weights(tmp_path / "out"), build(seed=4).state_dict())
