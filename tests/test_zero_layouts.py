"""Every layout gives exactly what the live engine held."""

import math
from collections import OrderedDict

import pytest
import torch

import ckpttools
from tests.support import assert_same_tensors, load_weights, rewrite
from tests.training.toy import CASES

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def truth(trained, case, dtype=torch.float32):
    weights = torch.load(trained / case / "truth.pt")["weights"]
    return {name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in weights.items()}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("dtype", "file_format"), [("fp32", "safetensors"), ("bf16", "torch"), ("fp16", "safetensors")]
)
def test_output_equals_the_live_engine(trained, tmp_path, small_blocks, case, dtype, file_format):
    result = ckpttools.zero_to_fp32(trained / case / "checkpoint", tmp_path, dtype=dtype, file_format=file_format)

    assert_same_tensors(load_weights(tmp_path), truth(trained, case, DTYPES[dtype]))
    assert result.warnings == []
    assert result.details["step"] == 3
    assert result.details["stage"] == int(case[1])


@pytest.mark.parametrize("case", ["z1-bf16", "z2-fp16", "z3-bf16"])
def test_key_order_and_ties_survive(trained, tmp_path, case):
    ckpttools.zero_to_fp32(trained / case / "checkpoint", tmp_path / "model.bin")

    weights = torch.load(tmp_path / "model.bin", weights_only=True, mmap=True)
    assert list(weights) == list(truth(trained, case))
    assert weights["head.weight"].data_ptr() == weights["embed.weight"].data_ptr()


@pytest.mark.parametrize("case", ["z0-fp16", "z1-bf16", "z2-fp16", "z3-bf16"])
def test_frozen_parameters_can_be_left_out(trained, tmp_path, case):
    ckpttools.zero_to_fp32(trained / case / "checkpoint", tmp_path, exclude_frozen_parameters=True)

    wanted = {name: tensor for name, tensor in truth(trained, case).items() if not name.startswith("frozen.")}
    assert_same_tensors(load_weights(tmp_path), wanted)


def as_old_release(folder, *, shapes):
    """Take out what releases before 0.4 did not write. `shapes` gives the `param_shapes` of the optimizer files."""
    for path in folder.glob("*/*model_states.pt"):
        tree = torch.load(path, weights_only=False)
        listing = tree["param_shapes"]
        kept = ("module", "optimizer", "global_steps", "dp_world_size", "mp_world_size")
        torch.save({key: tree[key] for key in kept}, path, _use_new_zipfile_serialization=False)
    for path in list(folder.glob("*/*optim_states.pt")):
        state = torch.load(path, weights_only=False)["optimizer_state_dict"]
        for key in ("group_paddings", "param_slice_mappings", "param_alignment_paddings", "ds_version"):
            state.pop(key, None)
        path.unlink()
        tree = {"optimizer_state_dict": state | {"partition_count": 3}, "param_shapes": shapes(listing)}
        torch.save(tree, str(path).replace("_optim_states", "optim_states"), _use_new_zipfile_serialization=False)


def one_sorted_dict(listing):
    return OrderedDict(sorted(item for group in listing for item in group.items()))


@pytest.mark.parametrize("shapes", [lambda _: None, one_sorted_dict, list], ids=["absent", "misordered", "by-group"])
def test_old_stage2_files_whose_shapes_cannot_be_trusted(trained, checkpoint, tmp_path, shapes):
    folder = checkpoint("z2-fp32-round-robin")
    as_old_release(folder, shapes=shapes)

    result = ckpttools.zero_to_fp32(folder, tmp_path / "out")

    assert_same_tensors(load_weights(tmp_path / "out"), truth(trained, "z2-fp32-round-robin"))
    assert "no checksums" in result.warnings[0]


def test_first_generation_stage1_interleaves_its_pieces(trained, checkpoint, tmp_path):
    folder = checkpoint("z2-fp16")
    as_old_release(folder, shapes=one_sorted_dict)
    paths = sorted(folder.glob("*/*optim_states.pt"))
    trees = [torch.load(path, weights_only=False) for path in paths]
    by_rank = [tree["optimizer_state_dict"].pop("single_partition_of_fp32_groups") for tree in trees]
    vectors = [torch.cat(group) for group in zip(*by_rank, strict=True)]
    for rank, (path, tree) in enumerate(zip(paths, trees, strict=True)):
        pieces = [[piece.clone() for piece in vector.split(7)[rank::3]] for vector in vectors]
        tree["optimizer_state_dict"]["local_sub_partitions_of_fp32_groups"] = pieces
        torch.save(tree, path)

    ckpttools.zero_to_fp32(folder, tmp_path / "out")

    assert_same_tensors(load_weights(tmp_path / "out"), truth(trained, "z2-fp16"))


def test_old_stage3_with_several_groups_is_refused_rather_than_guessed(checkpoint, tmp_path):
    folder = checkpoint("z3-bf16")
    as_old_release(folder, shapes=one_sorted_dict)

    with pytest.raises(ckpttools.UnsupportedError, match="which slice"):
        ckpttools.zero_to_fp32(folder, tmp_path / "out")


def test_stage3_frozen_weights_that_were_never_saved_are_named(trained, checkpoint, tmp_path):
    folder = checkpoint("z3-bf16")
    for path in folder.glob("*/*model_states.pt"):
        rewrite(path, lambda tree: [tree.pop("frozen_param_shapes"), tree.pop("frozen_param_fragments")])

    result = ckpttools.zero_to_fp32(folder, tmp_path / "out")

    assert "frozen.weight, frozen.bias" in result.warnings[0]
    wanted = {name: tensor for name, tensor in truth(trained, "z3-bf16").items() if not name.startswith("frozen.")}
    assert_same_tensors(load_weights(tmp_path / "out"), wanted)


def test_nan_in_stage3_padding_is_not_a_weight(trained, checkpoint, tmp_path):
    folder = checkpoint("z3-bf16")
    shapes = torch.load(next(folder.glob("*/*model_states.pt")), weights_only=False)["param_shapes"]
    assert next(iter(shapes[1].items())) == ("gain", ())

    def poison_the_padding_after_the_scalar(tree):
        tree["optimizer_state_dict"]["fp32_flat_groups"][1].data[0] = math.nan

    rewrite(next(folder.glob("*/*rank_2_*optim_states.pt")), poison_the_padding_after_the_scalar)
    ckpttools.zero_to_fp32(folder, tmp_path / "out")

    assert_same_tensors(load_weights(tmp_path / "out"), truth(trained, "z3-bf16"))


def test_fused_stage0_masters_are_found_through_the_modules_views(tmp_path):
    masters = [torch.randn(10), torch.randn(10)]
    first, second = (master.half() for master in masters)
    module = {"c": second[6:], "a": first[:6].view(2, 3), "b": first[6:], "d": second[:6]}
    (tmp_path / "tag").mkdir()
    torch.save(
        {"module": module, "optimizer": {"fp32_groups_flat": masters}}, tmp_path / "tag/mp_rank_00_model_states.pt"
    )

    ckpttools.zero_to_fp32(tmp_path / "tag", tmp_path / "out")

    wanted = {"a": masters[0][:6].view(2, 3), "b": masters[0][6:], "c": masters[1][6:], "d": masters[1][:6]}
    assert_same_tensors(load_weights(tmp_path / "out"), wanted)


def test_client_state_of_any_class_is_harmless(trained, checkpoint, tmp_path):
    class Explodes:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    folder = checkpoint("z2-fp16")
    rewrite(next(folder.glob("*/*model_states.pt")), lambda tree: tree.update(client=Explodes()))

    ckpttools.zero_to_fp32(folder, tmp_path / "out")

    assert not (tmp_path / "ran").exists()
    assert_same_tensors(load_weights(tmp_path / "out"), truth(trained, "z2-fp16"))
