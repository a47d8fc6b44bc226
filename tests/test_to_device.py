"""Loading through a buffer for each thread. The cases for CUDA run where there is a GPU."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckpttools
from ckpttools.live.to_device import fill_through_buffers
from ckpttools.tensors.dtypes import BY_NAME
from ckpttools.tensors.lazy import InMemory

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def examples():
    torch.manual_seed(0)
    dtypes = [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64, torch.float8_e4m3fn]
    shapes = [(), (0, 3), (7,), (101, 103)]
    return {f"{dtype}{shape}": (torch.randn(shape) * 9).round().to(dtype) for dtype in dtypes for shape in shapes}


def raw(tensor):
    return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy()


def described(tensors):
    return {name: (t.dtype, t.shape, t.device, raw(t).tobytes()) for name, t in tensors.items()}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_inference", [False, True])
def test_blocks_of_every_dtype_reach_their_places(small_blocks, device, is_inference):
    wanted, lazies = {name: tensor.to(device) for name, tensor in examples().items()}, {}
    for name, tensor in wanted.items():
        dtype = BY_NAME[str(tensor.dtype).removeprefix("torch.")]
        lazies[name] = InMemory(raw(tensor).view(dtype.carrier).reshape(tensor.shape), dtype)

    with torch.inference_mode(is_inference):
        filled = {name: torch.zeros_like(tensor) for name, tensor in wanted.items()}
        fill_through_buffers({lazies[name]: target for name, target in filled.items()})

    assert described(filled) == described(wanted)
    assert {tensor.is_inference() for tensor in filled.values()} == {is_inference}


@pytest.mark.parametrize("device", DEVICES)
def test_load_gives_what_the_libraries_give(tmp_path, small_blocks, device):
    tensors = examples()
    save_file({name: t for name, t in tensors.items() if not t.is_complex()}, tmp_path / "a.safetensors")
    weight = torch.randn(90, 70)
    torch.save(tensors | {"weight": weight, "view": weight.T[3:]}, tmp_path / "a.pt")

    from_torch = ckpttools.load(tmp_path / "a.pt", device)
    from_safetensors = ckpttools.load(tmp_path / "a.safetensors", device)

    assert described(from_torch) == described(torch.load(tmp_path / "a.pt", device))
    assert described(from_safetensors) == described(load_file(tmp_path / "a.safetensors", device))
    assert from_torch["view"].untyped_storage().data_ptr() == from_torch["weight"].data_ptr()


@pytest.mark.parametrize("device", DEVICES)
def test_a_flipped_bit_is_found_on_the_way(tmp_path, small_blocks, device):
    torch.save({"w": torch.ones(50_000)}, tmp_path / "a.pt")
    content = bytearray((tmp_path / "a.pt").read_bytes())
    content[100_000] ^= 1
    (tmp_path / "a.pt").write_bytes(content)

    with pytest.raises(ckpttools.DamagedError, match="CRC"):
        ckpttools.load(tmp_path / "a.pt", device)


def test_a_gpu_that_is_not_there_is_named(tmp_path):
    torch.save({"w": torch.ones(3)}, tmp_path / "a.pt")
    with pytest.raises(ckpttools.CkptError, match="cannot be put on cuda:99"):
        ckpttools.load(tmp_path / "a.pt", "cuda:99")
