"""A changed file is refused with one of our errors, or reads as the real library reads it. A sound one always reads.

Each case also tries a sound file, so that a reader which refuses everything fails it.
"""

import contextlib
import io
import json
import pickle
import pickletools
import re
import resource
import struct
import types
import warnings
import zipfile

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import example, given, settings
from hypothesis import strategies as st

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
REFUSED = "refused"
# C's unpickler sizes its memo by the largest index, which a mutation can make huge.
PYTHON_PICKLE = types.SimpleNamespace(__name__="pickle", Unpickler=pickle._Unpickler, load=pickle._load)


def fuzzed(test):
    """Run the test with no mutation, and then with many."""
    return settings(max_examples=400)(example(mutations=[])(given(mutations=MUTATIONS)(test)))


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


def flipped(content, position, bit):
    return content[:position] + bytes([content[position] ^ 1 << bit]) + content[position + 1 :]


def saved(tree, **options):
    torch.save(tree, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def saved_as_legacy(tensors):
    """The format names and orders storages by their addresses, which would make each run mutate different bytes."""
    storages = sorted((torch.UntypedStorage(0) for _ in tensors), key=lambda storage: str(storage._cdata))
    copies = {
        name: torch.empty(0, dtype=t.dtype).set_(storage, 0, t.shape, t.stride()).copy_(t)
        for storage, (name, t) in zip(storages, tensors.items(), strict=True)
    }
    content = saved(copies, _use_new_zipfile_serialization=False)
    for number, storage in enumerate(storages):
        key = b"%d" % storage._cdata
        content = content.replace(struct.pack("<I", len(key)) + key, struct.pack("<I", 1) + b"%d" % number)
    return content


ZIP = saved(TENSORS)
PICKLE = zipfile.ZipFile(io.BytesIO(ZIP)).read("archive/data.pkl")
LEGACY = saved_as_legacy(TENSORS)
SAFETENSORS = safetensors.torch.save({name: tensor.contiguous() for name, tensor in TENSORS.items()})


def with_pickle(content):
    """Return a zip whose CRCs are right, so that the bytes reach the unpickler."""
    with zipfile.ZipFile(io.BytesIO(ZIP)) as old, zipfile.ZipFile(buffer := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(zipfile.ZipInfo(name), content if name.endswith("data.pkl") else old.read(name))
    return buffer.getvalue()


def zip_regions(content):
    """Return the positions of tensor data, and those of the times and padding, which no reader uses."""
    data, unused = [], []
    for entry in zipfile.ZipFile(io.BytesIO(content)).infolist():
        header = entry.header_offset
        name_bytes, extra_bytes = struct.unpack_from("<HH", content, header + 26)
        start = header + 30 + name_bytes + extra_bytes
        unused += [*range(header + 10, header + 14), *range(start - extra_bytes + 4, start)]
        if re.search(r"/data/\d+$", entry.filename):
            data += range(start, start + entry.file_size)
    return data, unused


@pytest.fixture(scope="module")
def new_file(tmp_path_factory):
    root, count = tmp_path_factory.mktemp("cases"), iter(range(1 << 30))

    def write(content, name="in"):
        (folder := root / str(next(count))).mkdir()
        (folder / name).write_bytes(content)
        return folder / name

    return write


def comparable(value):
    """Turn a loaded tree into one that `==` compares bit for bit. Raise LookupError if it holds unbuilt objects."""
    if isinstance(value, ckpttools.Inert | ckpttools.Global):
        raise LookupError(value)
    if isinstance(value, torch.Tensor):
        return bits(value.clone(memory_format=torch.contiguous_format))
    if isinstance(value, torch.storage.TypedStorage):
        return value.dtype, bytes(value._untyped_storage.tolist())
    if isinstance(value, dict):
        return {repr(key): comparable(item) for key, item in value.items()}
    return [comparable(item) for item in value] if isinstance(value, list | tuple) else repr(value)


def outcome(read, path, errors=Exception, **options):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            loaded = read(path, **options)
    except errors:
        return REFUSED
    return comparable(loaded)


def ours(path):
    return outcome(ckpttools.load, path, ckpttools.CkptError)


def may_refuse(is_allowed):
    return contextlib.suppress(ckpttools.CkptError) if is_allowed else contextlib.nullcontext()


RIGHT = comparable(TENSORS)


def assert_other_jobs_cope(path, loaded):
    """Doctor, convert and repair raise only our errors, and agree with `load` on a file that gave the right values."""
    with may_refuse(loaded != RIGHT):
        ckpttools.doctor(path)
    for job, name in ((ckpttools.convert, "converted.pt"), (ckpttools.repair, "repaired.pt")):
        with may_refuse(loaded != RIGHT):
            output = job(path, path.parent / name).output
            is_plain_copy = job is ckpttools.repair and output.read_bytes() == path.read_bytes()
            if loaded == RIGHT and not is_plain_copy:
                read = torch.load if zipfile.is_zipfile(output) else safetensors.torch.load_file
                assert comparable(read(output)) == RIGHT


def assert_reads_as_torch_does(path):
    try:
        loaded = ours(path)
    except LookupError:  # The mutation named another function, which torch would call.
        assert_other_jobs_cope(path, REFUSED)
        return
    if loaded == REFUSED:
        # torch ignores what a legacy file says of its byte order.
        is_big_endian = re.search(rb"little_endian..\x89", path.read_bytes(), re.DOTALL)
        assert is_big_endian or outcome(torch.load, path, weights_only=True) != RIGHT
    elif loaded != RIGHT:
        # We read past some damage that stops torch, such as a changed name in a tensor's hooks.
        assert outcome(torch.load, path, weights_only=False, pickle_module=PYTHON_PICKLE) in (loaded, REFUSED)
    assert_other_jobs_cope(path, loaded)


@fuzzed
def test_a_zip_gives_the_right_values_or_an_error(new_file, mutations):
    path = new_file(mutated(ZIP, mutations))
    is_sound = path.read_bytes() == ZIP

    assert ours(path) in ([RIGHT] if is_sound else [RIGHT, REFUSED])
    with may_refuse(not is_sound):
        result = ckpttools.repair(path, path.parent / "mended.pt")
        kept = {t.name for t in result.tensors if t.status == "exact" and not t.detail}
        mended = load_weights(result.output)
        assert all(bits(mended[name]) == bits(TENSORS[name]) for name in kept)
        assert result.complete == (len(mended) == len(TENSORS))
        assert kept == set(TENSORS) or not is_sound


def test_a_tensor_is_not_vouched_for_when_a_cut_took_only_its_checksum(new_file):
    last = zip_regions(ZIP)[0][-1]
    for size in range(last + 1, last + 13):
        path = new_file(flipped(ZIP, last, 0)[:size])

        result = ckpttools.repair(path, path.parent / "mended.pt")

        assert [tensor.detail for tensor in result.tensors] == ["", "", "its checksum was cut off"]


def test_a_flipped_bit_in_a_zip_is_caught_in_tensors_and_harmless_in_padding(new_file):
    data, unused = zip_regions(ZIP)
    assert len(data) == sum(tensor.nbytes for tensor in TENSORS.values())
    for position in data:
        path = new_file(flipped(ZIP, position, position % 8))
        with pytest.raises(ckpttools.DamagedError) as caught:
            ckpttools.load(path)
        assert caught.value.code == "crc_mismatch"
        assert not ckpttools.doctor(path).healthy
    for position in unused:
        assert ours(new_file(flipped(ZIP, position, position % 8))) == RIGHT


def test_whatever_torch_refuses_in_a_zip_directory_the_doctor_finds(new_file):
    directory = ZIP.index(b"PK\x01\x02")
    times = {entry.start() + offset for entry in re.finditer(b"PK\x01\x02", ZIP) for offset in range(12, 16)}
    path = new_file(ZIP)
    for position in range(directory, len(ZIP)):
        for bit in (0, 4):
            path.write_bytes(flipped(ZIP, position, bit))
            if ckpttools.doctor(path).healthy:
                assert_same_tensors(torch.load(path), TENSORS)
            else:
                assert position not in times


@fuzzed
def test_a_pickle_reads_as_in_torch(new_file, mutations):
    assert_reads_as_torch_does(new_file(with_pickle(mutated(PICKLE, mutations))))


@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
def test_another_spelling_of_the_same_pickle_reads_the_same(new_file, protocol):
    spelling = zipfile.ZipFile(io.BytesIO(saved(TENSORS, pickle_protocol=protocol))).read("archive/data.pkl")

    assert ours(new_file(with_pickle(spelling))) == RIGHT
    assert ours(new_file(with_pickle(pickletools.optimize(spelling)))) == RIGHT


@fuzzed
def test_a_legacy_file_reads_as_in_torch(new_file, mutations):
    assert_reads_as_torch_does(new_file(mutated(LEGACY, mutations)))


@fuzzed
def test_a_safetensors_file_reads_as_in_safetensors(new_file, mutations):
    path = new_file(mutated(SAFETENSORS, mutations))

    loaded = ours(path)

    assert loaded == outcome(safetensors.torch.load_file, path)
    assert_other_jobs_cope(path, loaded)


@fuzzed
def test_an_index(new_file, mutations):
    shard, tensors = "model-00001-of-00001.safetensors", {"b": TENSORS["b"]}
    index = mutated(json.dumps({"metadata": {"total_size": 24}, "weight_map": {"b": shard}}).encode(), mutations)
    folder = new_file(index, "model.safetensors.index.json").parent
    (folder / shard).write_bytes(safetensors.torch.save(tensors))
    try:
        is_sound = json.loads(index.decode())["weight_map"] == {"b": shard}
    except (ValueError, LookupError, TypeError):
        is_sound = False

    assert ours(folder) in ([comparable(tensors)] if is_sound else [comparable(tensors), REFUSED])
    mended = ckpttools.repair(folder, f"{folder}-mended").output
    assert_same_tensors(load_weights(mended), tensors)
    assert_same_tensors(ckpttools.load(mended), tensors)


@pytest.fixture(scope="module")
def fsdp(tmp_path_factory):
    dcp.save({"model": TENSORS}, checkpoint_id=(folder := tmp_path_factory.mktemp("fsdp")), no_dist=True)
    # A path and a random id would make each run mutate different bytes.
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    metadata.storage_meta = None
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    return folder


@fuzzed
def test_fsdp_metadata(new_file, fsdp, mutations):
    metadata = (fsdp / ".metadata").read_bytes()
    folder = new_file(mutated(metadata, mutations), ".metadata").parent
    (folder / "__0_0.distcp").symlink_to(fsdp / "__0_0.distcp")

    loaded = ours(folder)

    if mutated(metadata, mutations) == metadata:
        assert loaded == RIGHT
    elif loaded != REFUSED:  # No checksum covers the names, and a changed one can take a tensor out of the model.
        assert set() < set(loaded.values()) <= set(RIGHT.values())


@pytest.fixture(scope="module")
def zero():
    """The files of a ZeRO-3 save, and the weights that DeepSpeed reads from them."""
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    files = sorted((SAMPLES / "trainer-zero3/global_step20").iterdir())
    return files, comparable(get_fp32_state_dict_from_zero_checkpoint(SAMPLES / "trainer-zero3"))


def with_one_file_changed(new_file, files, file, content):
    folder = new_file(content, file.name).parent
    for other in set(files) - {file}:
        (folder / other.name).symlink_to(other)
    return folder


@settings(max_examples=400)
@example(mutations=[], which=0)
@given(mutations=MUTATIONS, which=st.integers(0, 3))
def test_a_zero_checkpoint_gives_the_right_values_or_an_error(new_file, zero, mutations, which):
    files, right = zero
    content = files[which].read_bytes()
    changed = mutated(content, mutations)

    loaded = ours(with_one_file_changed(new_file, files, files[which], changed))

    assert loaded in ([right] if changed == content else [right, REFUSED])


@given(which=st.integers(0, 3), position=POSITION, bit=st.integers(0, 7))
def test_a_zero_checkpoint_reads_past_changed_padding(new_file, zero, which, position, bit):
    files, right = zero
    content = files[which].read_bytes()
    unused = zip_regions(content)[1]
    changed = flipped(content, unused[position % len(unused)], bit)

    assert ours(with_one_file_changed(new_file, files, files[which], changed)) == right


def doubling(times):
    value = [torch.ones(1)]
    for _ in range(times):
        value = [value, value]
    return value


def with_header(header, length):
    return length.to_bytes(8, "little") + header


def nested_header(depth):
    header = b'{"a":{"dtype":"U8","shape":[0],"data_offsets":[0,0],"x":' + b"[" * depth + b"]" * depth + b"}}"
    return with_header(header, len(header))


def with_opcodes(opcodes, protocol=2):
    return with_pickle(bytes([0x80, protocol]) + opcodes + b".")


# How to make a file of some size, a size that is ordinary, and one that is hostile.
HOSTILE = {
    "huge memo index": (lambda n: with_opcodes(b"Nr" + struct.pack("<I", n)), 1000, (1 << 31) - 1),
    "huge length": (lambda n: with_opcodes(b"\x8e" + struct.pack("<Q", n) + b"abc", protocol=4), 3, 1 << 40),
    "huge bytearray": (
        lambda argument: with_opcodes(b"c__builtin__\nbytearray\n" + argument + b"\x85R"),
        b"C\x03abc",
        b"J\xff\xff\xff\x7f",
    ),
    "deep list": (lambda n: with_opcodes(b"]" * n + b"a" * (n - 1)), 20, 200_000),
    "deep key": (lambda n: with_opcodes(b"})" + b"\x85" * n + b"Ns"), 3, 200_000),
    "doubling key": (lambda n: with_opcodes(b"})" + b"2\x86" * n + b"Ns"), 2, 80),
    "doubling tree": (lambda n: saved(doubling(n)), 5, 60),
    "huge expansion": (lambda n: saved(torch.ones(1).expand(n, n)), 30, 1 << 20),
    "huge header": (
        lambda n: with_header(SAFETENSORS[8:], n),
        int.from_bytes(SAFETENSORS[:8], "little"),
        99_000_000,
    ),
    "deep header": (nested_header, 5, 200_000),
    "plain pickle": (lambda dump: dump([1, 2, 3] * 9), saved, pickle.dumps),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_file_is_refused_in_little_memory_and_its_ordinary_twin_is_read(new_file, name):
    def cap_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (500 << 20, 500 << 20))

    make, ordinary, hostile = HOSTILE[name]
    twin, path = new_file(make(ordinary)), new_file(make(hostile))

    status, report = ckpt_json("convert", path, path.parent / "out", preexec_fn=cap_memory)

    assert (status, report["error"]["file"]) == (1, str(path))
    real = torch.load(twin, weights_only=False) if zipfile.is_zipfile(twin) else safetensors.torch.load_file(twin)
    assert ours(twin) == comparable(real)
