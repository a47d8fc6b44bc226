"""Every way in which torch, old or new, pickles a tensor: it is read as torch reads it, or it is named."""

import copyreg
import pickle
import zipfile

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed._shard.sharded_tensor import Shard as LocalShard
from torch.distributed._shard.sharded_tensor import init_from_local_shards
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.two_tensor import TwoTensor

import ckpttools
from ckpttools.formats.survey import survey_file
from tests.support import assert_same_tensors, flip_bit, load_weights, offset_of, opened

pytestmark = pytest.mark.filterwarnings("ignore")

VALUES = torch.arange(12.0).reshape(3, 4) + 0.5
UTILS = torch._utils


class Pickled:
    """Is saved as the given result of `__reduce__`, which is how other releases and devices are imitated."""

    def __init__(self, *recipe):
        self.recipe = recipe

    def __reduce__(self):
        return self.recipe


class NewObject(torch.nn.Parameter):
    """Is saved as `Parameter.__new__` and a state of five parts."""

    __class__ = torch.nn.Parameter

    def __reduce_ex__(self, protocol):
        return copyreg.__newobj__, (torch.nn.Parameter,), (self.data, None, None, False, False)


def on_tpu(tensor):
    return Pickled(UTILS._rebuild_device_tensor_from_cpu_tensor, (tensor, tensor.dtype, "xla:0", False))


def through_numpy(array, dtype):
    return Pickled(UTILS._rebuild_device_tensor_from_numpy, (array, dtype, "xla:0", False))


DENSE = {
    "parameter of 0.4": lambda: Pickled(torch.nn.Parameter, (VALUES, False)),
    "parameter of 0.3": lambda: Pickled(torch.nn.Parameter, (VALUES,), (False, False, None)),
    "parameter of 0.1": lambda: NewObject(VALUES),
    "tensor with a state": lambda: Pickled(torch.FloatTensor, (), (VALUES.storage(), 1, (2, 3), (4, 1))),
    "first rebuild function": lambda: Pickled(UTILS._rebuild_tensor, (VALUES.storage(), 0, (4, 3), (1, 4))),
    "tpu": lambda: on_tpu(VALUES.bfloat16()),
    "tpu parameter": lambda: Pickled(UTILS._rebuild_parameter, (on_tpu(VALUES), True, {})),
    "tpu with attributes": lambda: Pickled(
        torch._tensor._rebuild_from_type_v2,
        (on_tpu(VALUES).recipe[0], torch.Tensor, on_tpu(VALUES).recipe[1], {"a": 1}),
    ),
    "tpu through numpy": lambda: through_numpy(VALUES.t().numpy(), torch.float32),
    "tpu bfloat16 through numpy": lambda: through_numpy(VALUES.numpy(), torch.bfloat16),
    "tpu scalar through numpy": lambda: through_numpy(np.array(7), torch.int64),
    "first subclass function": lambda: Pickled(
        torch._tensor._rebuild_from_type, (VALUES.__reduce_ex__(2)[0], torch.Tensor, VALUES.__reduce_ex__(2)[1], {})
    ),
}


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("kind", DENSE)
def test_a_dense_tensor_is_read_as_torch_reads_it(tmp_path, kind, is_zip):
    path = tmp_path / "in.pt"
    # torch's reader of legacy files does not apply `map_location` to a TPU's tensors.
    torch.save(tree := {"weight": DENSE[kind](), "bias": torch.ones(2)}, path)
    want = torch.load(path, map_location="cpu", weights_only=False)
    torch.save(tree, path, _use_new_zipfile_serialization=is_zip)

    loaded = ckpttools.load(path, map_location="cpu")
    converted = ckpttools.convert(path, tmp_path / "out.safetensors")

    assert_same_tensors(loaded, want)
    assert (type(loaded["weight"]), loaded["weight"].requires_grad) == (
        type(want["weight"]),
        want["weight"].requires_grad,
    )
    assert_same_tensors(load_weights(converted.output), want)
    assert converted.warnings == []
    assert survey_file(opened(path)).is_sound
    assert survey_file(opened(path)).unchecked == []


@pytest.mark.parametrize("kind", DENSE)
def test_a_dense_tensor_survives_repair(tmp_path, kind):
    path = tmp_path / "in.pt"
    torch.save({"weight": DENSE[kind]()}, path)
    want = torch.load(path, map_location="cpu", weights_only=False)
    path.write_bytes(path.read_bytes()[:-30])

    mended = ckpttools.repair(path, tmp_path / "out.pt").output

    assert_same_tensors(torch.load(mended, map_location="cpu", weights_only=False), want)


def test_a_tensor_from_a_tpu_needs_a_map_location_as_in_torch(tmp_path):
    torch.save(on_tpu(VALUES), tmp_path / "in.pt")

    with pytest.raises(ckpttools.CkptError, match=r"xla:0.*map_location"):
        ckpttools.load(tmp_path / "in.pt")


def marked(tensor):
    tensor.note = "kept"
    return tensor


@pytest.fixture(scope="module")
def mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield DeviceMesh("cpu", [0])
    dist.destroy_process_group()


def sharded(values, mesh):
    return init_from_local_shards([LocalShard.from_tensor_and_offsets(values, [0, 0], 0)], values.shape)


# Each makes a tensor from values, and has the word by which ckpt names its kind.
WRAPPERS = {
    "coo": (lambda values, _: values.to_sparse(), "sparse"),
    "csr": (lambda values, _: values.to_sparse_csr(), "sparse"),
    "sparse with attributes": (lambda values, _: marked(values.to_sparse()), "sparse"),
    "sparse parameter": (lambda values, _: marked(torch.nn.Parameter(values.to_sparse())), "sparse"),
    "nested": (lambda values, _: torch.nested.nested_tensor([values[:1], values[1:]]), "nested"),
    "jagged": (lambda values, _: torch.nested.nested_tensor([values[:1], values[1:]], layout=torch.jagged), "nested"),
    "negated": (lambda values, _: values._neg_view(), "negated"),
    "dtensor": (lambda values, mesh: DTensor.from_local(values, mesh, [Shard(0)]), "DTensor"),
    "sharded": (sharded, "ShardedTensor"),
    "unknown subclass": (lambda values, _: TwoTensor(values, torch.ones_like(values)), "TwoTensor"),
}


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_wrapper_is_refused_by_name_and_searched_for_nan(tmp_path, mesh, kind):
    make, word = WRAPPERS[kind]
    diverged = VALUES.clone()
    diverged[2, 1] = torch.nan
    torch.save({"odd": make(VALUES, mesh)}, tmp_path / "sound.pt")
    torch.save({"odd": make(diverged, mesh)}, tmp_path / "diverged.pt")

    with pytest.raises(ckpttools.UnsupportedError, match=f"'odd' as a .*{word} tensor"):
        ckpttools.convert(tmp_path / "sound.pt", tmp_path / "out")
    assert ckpttools.doctor(tmp_path / "sound.pt").healthy
    assert bool(survey_file(opened(tmp_path / "sound.pt")).unchecked) == (kind == "unknown subclass")
    [finding] = [found for found in ckpttools.doctor(tmp_path / "diverged.pt").findings if found.code == "non_finite"]
    assert "odd" in finding.message


@pytest.mark.parametrize("kind", [kind for kind in WRAPPERS if kind not in ("dtensor", "sharded")])
def test_a_wrapper_loads_as_in_torch(tmp_path, kind):
    want = WRAPPERS[kind][0](VALUES, None)
    torch.save(want, tmp_path / "in.pt")

    got = ckpttools.load(tmp_path / "in.pt", allow=[TwoTensor])

    assert (type(got), got.layout, getattr(got, "note", None)) == (type(want), want.layout, getattr(want, "note", None))
    rows = (tensor.unbind() if tensor.is_nested else tensor.to_dense() for tensor in (got, want))
    assert all(torch.equal(*pair) for pair in zip(*rows, strict=True))


@pytest.mark.parametrize("kind", ["coo", "dtensor", "unknown subclass"])
def test_a_wrapper_with_a_damaged_part_is_lost_as_a_whole(tmp_path, mesh, kind):
    path = tmp_path / "in.pt"
    torch.save({"odd": WRAPPERS[kind][0](VALUES, mesh), "bias": torch.ones(2)}, path)
    flip_bit(path, offset_of(path, VALUES))

    result = ckpttools.repair(path, tmp_path / "out.pt")

    assert {tensor.name.split(".")[0] for tensor in result.tensors if tensor.status == "lost"} == {"odd"}
    assert [tensor.name for tensor in result.tensors if tensor.status != "lost"] == ["bias"]
    assert_same_tensors(torch.load(result.output), {"bias": torch.ones(2)})


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: torch.empty(2, device="meta"), "meta tensors"),
        (lambda: torch.quantize_per_tensor(VALUES, 0.1, 0, torch.qint8), "quantised tensors"),
        (lambda: torch.zeros(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2), "float4_e2m1fn_x2 tensors"),
        (lambda: Pickled(print, (VALUES.storage(), 0)), "builtins.print tensors"),
        (VALUES.numpy, "numpy arrays"),
    ],
)
def test_values_that_cannot_be_checked_are_named(tmp_path, make, words):
    torch.save({"odd": make(), "counts": np.arange(6).reshape(2, 3)}, tmp_path / "in.pt")

    [sentence] = survey_file(opened(tmp_path / "in.pt")).unchecked

    assert words in sentence
    assert sentence.endswith(": odd.")


def test_a_record_that_no_tensor_uses_is_named(tmp_path):
    torch.save(VALUES, tmp_path / "in.pt")
    with zipfile.ZipFile(tmp_path / "in.pt", "a") as archive:
        archive.writestr("in/extra/notes", "text")

    assert "extra/notes" in survey_file(opened(tmp_path / "in.pt")).unchecked[0]


def test_tensors_outside_the_state_dict_are_named_and_checked(tmp_path):
    diverged = torch.full((2,), torch.nan)
    model = torch.nn.Linear(2, 2)
    model.cache, model.alias, model.weight.scale = diverged.clone(), [model.bias], diverged.clone()
    torch.save({"model": model, "by_tensor": {diverged.clone(): 1}, "set": {diverged.clone()}}, tmp_path / "in.pt")
    hidden = ["model.cache", "model.weight.scale", "by_tensor.key", "set.member"]

    result = ckpttools.convert(tmp_path / "in.pt", tmp_path / "out.pt", key="model")
    survey = survey_file(opened(tmp_path / "in.pt"))

    assert_same_tensors(load_weights(result.output), model.state_dict())
    assert "Left out, as no state dict would list these tensors: cache, weight.scale." in result.warnings
    assert sorted(survey.tensors) == sorted(["model.weight", "model.bias", *hidden])
    assert {survey.tensors[name].storage.record for name in hidden} == survey.non_finite


def nested(depth):
    value = VALUES
    for _ in range(depth):
        value = [value]
    return value


PAST_A_LIMIT = {
    "nesting": lambda: nested(150),
    "dimensions": lambda: torch.ones([1] * 40),
    "expansion": lambda: torch.ones(1).expand(1 << 20, 1 << 20),
    "key": lambda: {tuple(range(20_000)): VALUES},
    "integer": lambda: {1 << 20_000: VALUES},
}


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("kind", PAST_A_LIMIT)
def test_a_limit_is_never_called_damage(tmp_path, kind, is_zip):
    path = tmp_path / "in.pt"
    torch.save(PAST_A_LIMIT[kind](), path, _use_new_zipfile_serialization=is_zip)

    for job in (ckpttools.load, ckpttools.inspect):
        with pytest.raises(ckpttools.UnsupportedError) as caught:
            job(path)
        assert (caught.value.code, caught.value.path) == ("limit", path)
    assert {finding.code for finding in ckpttools.doctor(path).findings} <= {"limit", "unchecked"}


def test_too_many_dimensions_in_safetensors_are_a_limit(tmp_path):
    save_file({"a": torch.ones([1] * 40)}, tmp_path / "in.safetensors")

    with pytest.raises(ckpttools.UnsupportedError, match="32 dimensions"):
        ckpttools.inspect(tmp_path / "in.safetensors")


@pytest.mark.parametrize("tree", [nested(150), {"a.b": VALUES + 1, "a": {"b": VALUES}}])
def test_tensors_that_cannot_be_named_are_checked_all_the_same(tmp_path, tree):
    torch.save(tree, path := tmp_path / "in.pt")
    assert len(survey_file(opened(path)).unchecked) == 1

    flip_bit(path, offset_of(path, VALUES))

    assert len(survey_file(opened(path)).lost_names()) == 1


def test_sizes_and_old_classes_that_are_odd_but_sound(tmp_path):
    torch.save([torch.Size([-1, 3]), torch.Size([1] * 40)], tmp_path / "sizes.pt")
    with zipfile.ZipFile(tmp_path / "python2.pt", "w") as archive:
        archive.writestr("archive/data.pkl", old := b"\x80\x02(cargparse\nNamespace\no}U\x02lrK\x03sb.")

    assert ckpttools.load(tmp_path / "sizes.pt") == torch.load(tmp_path / "sizes.pt")
    assert ckpttools.load(tmp_path / "python2.pt") == pickle.loads(old)
