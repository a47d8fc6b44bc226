"""`ckpttools.compat` beside the functions that it replaces."""

import inspect

import pytest
import torch
from deepspeed.utils import zero_to_fp32 as theirs

from ckpttools import compat
from tests.support import SAMPLES, assert_same_tensors, load_weights
from tests.training.toy import Toy

SAMPLE = str(SAMPLES / "trainer-zero3")


@pytest.mark.parametrize("name", compat.__all__)
def test_signatures_start_with_deepspeeds(name):
    ours, wanted = (inspect.signature(getattr(module, name)).parameters for module in (compat, theirs))

    assert list(ours)[: len(wanted)] == list(wanted)
    for parameter in wanted.values():
        if parameter.default is not parameter.empty:
            assert str(ours[parameter.name].default) == str(parameter.default).removeprefix("torch.")


@pytest.mark.parametrize("lazy", [False, True])
def test_state_dict(lazy):
    state = compat.get_fp32_state_dict_from_zero_checkpoint(SAMPLE, lazy_mode=lazy)

    wanted = theirs.get_fp32_state_dict_from_zero_checkpoint(SAMPLE)
    assert_same_tensors({name: value.contiguous() for name, value in state.items()}, wanted)


@pytest.mark.parametrize("safe", [False, True])
def test_convert_writes_the_same_files_and_replaces_old_ones(tmp_path, safe):
    compat.convert_zero_checkpoint_to_fp32_state_dict(SAMPLE, tmp_path / "ours", "2KB", not safe)

    for module, name in ((compat, "ours"), (theirs, "theirs")):
        module.convert_zero_checkpoint_to_state_dict(SAMPLE, tmp_path / name, torch.bfloat16, safe_serialization=safe)

    assert [path.name for path in (tmp_path / "ours").iterdir()] == [p.name for p in (tmp_path / "theirs").iterdir()]
    assert_same_tensors(load_weights(tmp_path / "ours"), load_weights(tmp_path / "theirs"))


def test_calls_from_before_the_output_was_a_folder(tmp_path):
    compat.convert_zero_checkpoint_to_fp32_state_dict(SAMPLE, tmp_path / "a.bin", "global_step20")
    compat.convert_zero_checkpoint_to_fp32_state_dict(SAMPLE, output_file=tmp_path / "weights")

    for name in ("a.bin", "weights"):
        assert_same_tensors(torch.load(tmp_path / name), theirs.get_fp32_state_dict_from_zero_checkpoint(SAMPLE))


def test_loading_into_a_model(trained):
    model = compat.load_state_dict_from_zero_checkpoint(Toy(), trained / "z3-bf16/checkpoint")

    assert_same_tensors(model.state_dict(), torch.load(trained / "z3-bf16/truth.pt")["weights"])
