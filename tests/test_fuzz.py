"""Any mutation of a good file gives one of our errors or, where there is a checksum, the right values."""

import contextlib
import io
import json
import pickle
import resource
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save

import ckpttools
from tests.support import SAMPLES, assert_same_tensors, bits, ckpt_json, load_weights

TENSORS = {
    "a": torch.arange(24.0).reshape(4, 6).t(),
    "b": torch.tensor([1, 2, 3]),
    "c": torch.ones(5, dtype=torch.bfloat16),
}
POSITION = st.integers(0, 1 << 20)
MUTATIONS = st.lists(
    st.one_of(
        st.tuples(st.just("flip"), POSITION, st.integers(0, 7)),
        st.tuples(st.just("set"), POSITION, st.binary(min_size=1, max_size=8)),
        st.tuples(st.just("set"), POSITION, st.sampled_from([bytes(4), bytes(70), b"\xff" * 4, b"\xff" * 8])),
        st.tuples(st.just("insert"), POSITION, st.binary(min_size=1, max_size=8)),
        st.tuples(st.just("delete"), POSITION, st.integers(1, 70) | st.just(1 << 20)),
    ),
    min_size=1,
    max_size=3,
)
many = settings(max_examples=400)


def mutated(content, mutations):
    data = bytearray(content)
    for kind, position, argument in mutations:
        at = position * 7919 % len(data) if data else 0
        if kind == "flip" and data:
            data[at] ^= 1 << argument
        elif kind == "delete":
            del data[at : at + argument]
        elif kind != "flip":
            data[at : at + len(argument) * (kind == "set")] = argument
    return bytes(data)


def saved(tree, **options):
    torch.save(tree, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


ZIP = saved(TENSORS)


def with_pickle(content):
    """A zip whose CRCs are right, so that the bytes reach the unpickler."""
    with zipfile.ZipFile(io.BytesIO(ZIP)) as old, zipfile.ZipFile(buffer := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, content if name.endswith("data.pkl") else old.read(name))
    return buffer.getvalue()


@pytest.fixture(scope="module")
def new_file(tmp_path_factory):
    def write(content, name="in"):
        path = tmp_path_factory.mktemp("case") / name
        path.write_bytes(content)
        return path

    return write


def try_every_reader(path):
    for job in (ckpttools.load, ckpttools.doctor, lambda path: ckpttools.convert(path, path.parent / "out.pt")):
        with contextlib.suppress(ckpttools.CkptError):
            job(path)
    with contextlib.suppress(ckpttools.CkptError):
        ckpttools.repair(path, path.parent / "mended")


@many
@given(mutations=MUTATIONS)
def test_a_zip_gives_the_right_values_or_an_error(new_file, mutations):
    path = new_file(mutated(ZIP, mutations))
    with contextlib.suppress(ckpttools.CkptError):
        assert_same_tensors(ckpttools.load(path), TENSORS)
    with contextlib.suppress(ckpttools.CkptError):
        result = ckpttools.repair(path, path.parent / "mended.pt")
        kept = {t.name for t in result.tensors if t.status == "exact" and not t.detail}
        mended = load_weights(result.output)
        assert all(bits(mended[name]) == bits(TENSORS[name]) for name in kept)
        assert result.complete == (len(mended) == len(TENSORS))


def test_whatever_torch_refuses_in_a_zip_directory_the_doctor_finds(new_file):
    path = new_file(ZIP)
    for position in range(ZIP.index(b"PK\x01\x02"), len(ZIP)):
        for bit in (0, 4):
            path.write_bytes(ZIP[:position] + bytes([ZIP[position] ^ 1 << bit]) + ZIP[position + 1 :])
            if ckpttools.doctor(path).healthy:
                assert_same_tensors(torch.load(path), TENSORS)


@many
@given(mutations=MUTATIONS)
def test_a_pickle(new_file, mutations):
    try_every_reader(
        new_file(with_pickle(mutated(zipfile.ZipFile(io.BytesIO(ZIP)).read("archive/data.pkl"), mutations)))
    )


@many
@given(mutations=MUTATIONS)
def test_a_legacy_file(new_file, mutations):
    try_every_reader(new_file(mutated(saved(TENSORS, _use_new_zipfile_serialization=False), mutations)))


@many
@given(mutations=MUTATIONS)
def test_a_safetensors_header(new_file, mutations):
    try_every_reader(new_file(mutated(save({name: t.contiguous() for name, t in TENSORS.items()}), mutations)))


@many
@given(mutations=MUTATIONS)
def test_an_index(new_file, mutations):
    shard = "model-00001-of-00001.safetensors"
    index = json.dumps({"metadata": {}, "weight_map": {"b": shard}}).encode()
    folder = new_file(mutated(index, mutations), "model.safetensors.index.json").parent
    (folder / shard).write_bytes(save({"b": TENSORS["b"]}))

    with contextlib.suppress(ckpttools.CkptError):
        assert_same_tensors(ckpttools.load(folder), {"b": TENSORS["b"]})
    ckpttools.repair(folder, f"{folder}-mended")
    assert_same_tensors(ckpttools.load(f"{folder}-mended"), {"b": TENSORS["b"]})


@pytest.fixture(scope="module")
def fsdp(tmp_path_factory):
    dcp.save({"model": TENSORS}, checkpoint_id=(folder := tmp_path_factory.mktemp("fsdp")), no_dist=True)
    # A path and a random id would make each run mutate different bytes.
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    metadata.storage_meta = None
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    return folder


@many
@given(mutations=MUTATIONS)
def test_fsdp_metadata(new_file, fsdp, mutations):
    folder = new_file(mutated((fsdp / ".metadata").read_bytes(), mutations), ".metadata").parent
    (folder / "__0_0.distcp").symlink_to(fsdp / "__0_0.distcp")

    with contextlib.suppress(ckpttools.CkptError):
        assert {bits(tensor) for tensor in ckpttools.load(folder).values()} <= set(map(bits, TENSORS.values()))


@many
@given(mutations=MUTATIONS, which=st.integers(0, 3))
def test_a_zero_checkpoint_gives_the_right_values_or_an_error(new_file, mutations, which):
    files = sorted((SAMPLES / "trainer-zero3/global_step20").iterdir())
    folder = new_file(mutated(files[which].read_bytes(), mutations), files[which].name).parent
    for other in set(files) - {files[which]}:
        (folder / other.name).symlink_to(other)

    with contextlib.suppress(ckpttools.CkptError):
        assert ckpttools.diff(folder, SAMPLES / "trainer-zero3").same


def doubling(times):
    value = [torch.ones(1)]
    for _ in range(times):
        value = [value, value]
    return value


HOSTILE = {
    "huge memo index": with_pickle(b"\x80\x02Nr\xff\xff\xff\x7f."),
    "huge length": with_pickle(b"\x80\x04\x8e" + (1 << 40).to_bytes(8, "little") + b"."),
    "huge bytearray": with_pickle(b"\x80\x02c__builtin__\nbytearray\nJ\xff\xff\xff\x7f\x85R."),
    "deep list": with_pickle(b"\x80\x02" + b"]" * 200_000 + b"a" * 199_999 + b"."),
    "deep key": with_pickle(b"\x80\x02})" + b"\x85" * 200_000 + b"Ns."),
    "doubling key": with_pickle(b"\x80\x02})" + b"2\x86" * 80 + b"Ns."),
    "doubling tree": saved(doubling(60)),
    "huge expansion": saved(torch.ones(1).expand(1 << 20, 1 << 20)),
    "huge header": (99_000_000).to_bytes(8, "little") + b'{"a":1}' + bytes(20),
    "deep header": (200_001).to_bytes(8, "little") + b'{"a":' + b"[" * 199_996,
    "plain pickle": pickle.dumps(TENSORS["b"].tolist() * 9),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_files_are_refused_in_little_memory(new_file, name):
    def cap_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (500 << 20, 500 << 20))

    path = new_file(HOSTILE[name])
    status, report = ckpt_json("convert", path, path.parent / "out", preexec_fn=cap_memory)

    assert status == 1
    assert report["error"]["file"] == str(path)
