"""verl's per-rank FSDP files."""

import json
import shutil
import tracemalloc

import pytest
import torch
from safetensors.torch import save_file

import ckpttools
from ckpttools import CkptError
from tests.forms.support import UNEVEN, assert_same_logits, cut, errors, truth_of, with_status
from tests.lora.runs import build
from tests.support import assert_same_tensors, flip_bit, load_weights, offset_of


def rank(actor, number, kind="model"):
    return actor / f"{kind}_world_size_4_rank_{number}.pt"


def refusal(function, *arguments, **options):
    with pytest.raises(CkptError) as caught:
        function(*arguments, **options)
    return caught.value


@pytest.mark.parametrize("name", ["tied", "hsdp", "columns", "empty", "fsdp1", "sharded-tensor", "strided"])
def test_the_ranks_join_to_the_model_that_was_sharded(rank_files, name):
    assert_same_tensors(ckpttools.load(rank_files / name / "actor"), truth_of(rank_files / name))
    assert not errors(rank_files / name / "actor")


def test_the_folder_has_the_config_and_tokenizer_and_a_tied_head_once(rank_files, tmp_path):
    ckpttools.convert(rank_files / "tied" / "actor", tmp_path / "out")

    assert_same_logits(tmp_path / "out", rank_files / "tied")
    assert "lm_head.weight" not in load_weights(tmp_path / "out")
    assert {"tokenizer.json", "fsdp_config.json"} & {path.name for path in (tmp_path / "out").iterdir()} == {
        "tokenizer.json"
    }


@pytest.mark.parametrize(("name", "cause"), [("partial", "Partial"), ("hidden-split", "different values")])
def test_a_cut_that_the_files_do_not_describe_is_refused(rank_files, tmp_path, name, cause):
    assert cause in refusal(ckpttools.convert, rank_files / name / "actor", tmp_path / "out.pt").message


def test_one_ranks_file_stands_for_all(rank_files, tmp_path):
    ckpttools.convert(rank(rank_files / "hsdp" / "actor", 1), tmp_path / "out")

    assert_same_logits(tmp_path / "out", rank_files / "hsdp")


def test_no_folder_is_written_with_another_models_config(case, tmp_path):
    config = case("tied") / "actor" / "huggingface" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 3}))

    assert refusal(ckpttools.convert, config.parents[1], tmp_path / "out").code == "config_mismatch"
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["tied", "sharded-tensor"])
@pytest.mark.parametrize("fate", ["gone", "another rank's"])
def test_a_lost_rank_is_named(case, tmp_path, name, fate):
    victim = rank(actor := case(name) / "actor", 3)
    victim.unlink() if fate == "gone" else shutil.copy(rank(actor, 2), victim)

    assert refusal(ckpttools.convert, actor, tmp_path / "out").path == victim
    assert victim.name in {file for _, file in errors(actor)}


def test_a_lost_rank_that_another_repeats_costs_only_the_resume(case, tmp_path):
    rank(actor := case("hsdp") / "actor", 0).unlink()

    assert "rank_0" in " ".join(ckpttools.convert(actor, tmp_path / "out").warnings)
    assert_same_logits(tmp_path / "out", actor.parent)
    assert errors(actor) == {("missing_rank", rank(actor, 0).name)}


def test_doctor_finds_a_replica_that_was_overwritten_by_another_ranks_file(case):
    shutil.copy(rank(actor := case("hsdp") / "actor", 1), rank(actor, 0))

    assert errors(actor) == {("stale_shard", rank(actor, 0).name)}


def test_the_files_of_a_save_on_other_ranks_are_left_out(case, tmp_path):
    actor = case("tied") / "actor"
    torch.save(build(seed=1).state_dict(), actor / "model_world_size_1_rank_0.pt")

    ckpttools.convert(actor, tmp_path / "out")
    (actor / "fsdp_config.json").unlink()

    assert_same_logits(tmp_path / "out", actor.parent)
    assert refusal(ckpttools.inspect, actor).code == "stale_shard"


@pytest.fixture
def run(rank_files, tmp_path):
    """A PPO run whose first actor has been rotated away. The newest actor is the case `hsdp`."""
    run = tmp_path / "run"
    for step, name in ((2, None), (4, "dcp"), (10, "hsdp")):
        (folder := run / f"global_step_{step}").mkdir(parents=True)
        torch.save({"position": step}, folder / "data.pt")
        if name:
            shutil.copytree(rank_files / name / "actor", folder / "actor")
            shutil.copytree(rank_files / "tied" / "actor", folder / "critic")
    (run / "latest_checkpointed_iteration.txt").write_text("10")
    return run


@pytest.mark.parametrize("inner", [".", "global_step_10", "global_step_10/actor"])
def test_any_folder_of_a_run_gives_the_newest_actor(run, rank_files, tmp_path, inner):
    result = ckpttools.convert(run / inner, tmp_path / "out")

    assert result.details["step"] == 10
    assert ckpttools.diff(run / inner, tmp_path / "out").same
    assert_same_logits(tmp_path / "out", rank_files / "hsdp")


def test_a_critic_is_never_read_in_place_of_a_lost_actor(run):
    shutil.rmtree(run / "global_step_10" / "actor")

    assert refusal(ckpttools.inspect, run / "global_step_10").code == "no_weights"
    assert ckpttools.doctor(run).last_good.step == 4


def test_the_step_that_the_run_names_wins_over_a_save_that_did_not_finish(run):
    (run / "latest_checkpointed_iteration.txt").write_text("4")
    rank(run / "global_step_10" / "actor", 1).unlink()

    found = ckpttools.inspect(run)

    assert found.details["step"] == 4
    assert "global_step_10" in " ".join(found.warnings)


def test_doctor_finds_the_last_good_step_and_average_takes_the_good_ones(run, rank_files, tmp_path):
    assert ckpttools.doctor(run).healthy
    ckpttools.average(run, tmp_path / "mean", last=2)
    assert_same_logits(tmp_path / "mean", rank_files / "hsdp")

    rank(run / "global_step_10" / "critic", 2, "optim").unlink()

    assert [(save.step, save.status) for save in ckpttools.doctor(run).checkpoints] == [(4, "good"), (10, "bad")]


@pytest.mark.parametrize("name", ["lora", "lora-experts"])
def test_a_lora_is_merged_into_the_base_that_it_was_saved_with(rank_files, tmp_path, name):
    actor = rank_files / name / "actor"

    ckpttools.convert(actor, tmp_path / "converted")
    ckpttools.merge_lora(actor, output=tmp_path / "merged")

    assert_same_logits(tmp_path / "converted", rank_files / name, 1e-4)
    assert_same_tensors(load_weights(tmp_path / "merged"), load_weights(tmp_path / "converted"))


def test_an_alpha_that_nothing_records_is_asked_for(case, tmp_path):
    actor = case("lora") / "actor"
    assert refusal(ckpttools.convert, actor, tmp_path / "out", lora_alpha=5).code == "usage"
    (actor / "lora_train_meta.json").unlink()
    assert "--lora-alpha" in refusal(ckpttools.convert, actor, tmp_path / "out").fix

    ckpttools.convert(actor, tmp_path / "out", lora_alpha=6)

    assert_same_logits(tmp_path / "out", actor.parent, 1e-4)


def adapter_folder(folder, case, alpha):
    folder.mkdir()
    factors = {key.replace(".default", ""): tensor for key, tensor in truth_of(case).items() if "lora_" in key}
    save_file(factors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": alpha, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def test_an_older_run_has_its_alpha_in_an_adapter_folder(case, tmp_path):
    actor = case("lora") / "actor"
    (actor / "lora_train_meta.json").unlink()
    adapter_folder(actor / "lora_adapter", actor.parent, 6)

    ckpttools.convert(actor, tmp_path / "out")

    assert_same_logits(tmp_path / "out", actor.parent, 1e-4)


def test_a_lora_that_was_saved_alone_needs_its_base(rank_files, tmp_path):
    build().save_pretrained(tmp_path / "base")
    assert "merge-lora" in refusal(ckpttools.convert, rank_files / "lora" / "only", tmp_path / "out").fix

    ckpttools.merge_lora(rank_files / "lora" / "only", tmp_path / "base", tmp_path / "out")

    assert_same_logits(tmp_path / "out", rank_files / "lora", 1e-4)


def test_the_output_of_verls_merger_does_not_pass_for_the_trained_model(rank_files, tmp_path):
    build().save_pretrained(base := tmp_path / "base")
    adapter_folder(base / "lora_adapter", rank_files / "lora", 0)

    assert refusal(ckpttools.convert, base, tmp_path / "out").code == "unmerged_adapter"
    assert "--lora-alpha" in refusal(ckpttools.merge_lora, base, output=tmp_path / "out").fix
    ckpttools.merge_lora(base, output=tmp_path / "out", lora_alpha=6)
    ckpttools.convert(base, tmp_path / "untrained", exclude_files=["lora_adapter"])

    assert_same_logits(tmp_path / "out", rank_files / "lora", 1e-4)
    assert ckpttools.diff(base, tmp_path / "untrained").same


def test_training_goes_on_from_a_rank_that_was_rebuilt_from_its_replica(rank_files):
    assert len(list(rank_files.glob("resumed-*"))) == 4
    assert not errors(rank_files / "repaired")
    assert json.loads((rank_files / "repaired" / "ckpt-repair.json").read_text())["restarted"] == ["random_state.*"]


@pytest.mark.filterwarnings("ignore:.*Other ranks repeat")
@pytest.mark.parametrize("fate", ["cut", "flipped", "emptied"])
def test_repair_takes_damaged_pieces_from_a_replica(case, tmp_path, fate):
    victim = rank(actor := case("hsdp") / "actor", 0)
    if fate == "flipped":
        flip_bit(victim, offset_of(victim, truth_of(actor.parent)["lm_head.weight"][0]))
    else:
        cut(victim, 0.8 if fate == "cut" else 0)

    assert ckpttools.repair(actor, tmp_path / "mended").complete
    rank(tmp_path / "mended", 2).unlink()
    assert_same_tensors(ckpttools.load(rank(tmp_path / "mended", 0).parent), truth_of(actor.parent))


@pytest.mark.filterwarnings("ignore:.*half-precision copy")
@pytest.mark.parametrize(("seed", "status"), [(0, "reduced_precision"), (1, "lost")])
def test_repair_takes_a_lost_rank_from_the_model_of_the_same_save_only(case, tmp_path, seed, status):
    rank(actor := case("tied") / "actor", 1).unlink()
    build(sizes=UNEVEN, seed=seed, tie_word_embeddings=True).bfloat16().save_pretrained(actor / "huggingface")
    truth = truth_of(actor.parent)

    result = ckpttools.repair(actor, tmp_path / "mended")

    assert with_status(result, status) == truth.keys()
    assert result.complete == (status != "lost")
    if result.complete:
        mended = ckpttools.load(tmp_path / "mended")
        assert_same_tensors(*({name: t.bfloat16() for name, t in side.items()} for side in (mended, truth)))


def test_a_rank_costs_little_memory_for_each_of_its_tensors(tmp_path):
    def held(ranks):
        (actor := tmp_path / str(ranks)).mkdir()
        for number in range(ranks):
            torch.save(state, actor / f"model_world_size_{ranks}_rank_{number}.pt")
        tracemalloc.start()
        ckpttools.inspect(actor)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    state = {f"{number}.weight": torch.ones(1) for number in range(100)}

    # Most of this is the blocks that the catalog caches, which have a limit of their own.
    assert (held(12) - held(4)) / (8 * len(state)) < 400
