"""The writer: each byte once and in order, and torch files whose CRCs follow their data."""

import struct
import zipfile

import numpy as np
import pytest
import torch

from ckpttools.errors import DamagedError
from ckpttools.formats.detect import read_torch_file
from ckpttools.formats.plan import CrcField, FilePlan, Placement, plan_bytes
from ckpttools.formats.safetensors import plan_safetensors
from ckpttools.formats.torch_write import plan_torch_file
from ckpttools.formats.zip_directory import is_sound, read_directory
from ckpttools.formats.zip_salvage import walk_zip
from ckpttools.output.writer import write_files
from ckpttools.storage.sink import SinkFile
from ckpttools.tensors.dtypes import FLOAT32, UINT8
from ckpttools.tensors.lazy import InMemory
from ckpttools.tensors.strided import zeros
from tests.support import opened

ARRAYS = {
    f"w{index}": np.random.default_rng(index).standard_normal(count, np.float32)
    for index, count in enumerate([5000, 0, 1, *range(990, 1030), 20_000])
}
TENSORS = {name: InMemory(values, FLOAT32) for name, values in ARRAYS.items()}


class AppendOnly(SinkFile):
    """A sink that cannot seek, like a pipe or an upload."""

    written = 0

    def write_pages(self, offset, data):
        assert offset == self.written
        self.written += len(data)
        with open(self.path, "ab") as file:
            file.write(data)

    def write(self, offset, data):
        raise AssertionError("a byte was written outside its window")

    def finish(self):
        pass


class Sparse(SinkFile):
    """Leaves a hole for each window of zeros."""

    def __init__(self, path, nbytes):
        super().__init__(path, 0)

    def write_pages(self, offset, data):
        if np.frombuffer(data, np.uint8).max():
            self.write(offset, data)


@pytest.mark.parametrize("plan_file", [plan_torch_file, plan_safetensors])
def test_a_file_streams_from_front_to_back_and_threads_change_nothing(tmp_path, small_blocks, monkeypatch, plan_file):
    monkeypatch.setenv("CKPT_THREADS", "1")
    write_files({tmp_path / "streamed": plan_file(TENSORS)}, create=AppendOnly)
    monkeypatch.setenv("CKPT_THREADS", "9")
    write_files({tmp_path / "threaded": plan_file(TENSORS)})

    assert (tmp_path / "streamed").read_bytes() == (tmp_path / "threaded").read_bytes()


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_crcs_stand_in_descriptors_after_the_data(tmp_path, small_blocks, mmap):
    path = tmp_path / "out.pt"
    write_files({path: plan_torch_file(TENSORS)})

    loaded, content = torch.load(path, weights_only=True, mmap=mmap), path.read_bytes()

    assert {name: t.numpy().tobytes() for name, t in loaded.items()} == {n: a.tobytes() for n, a in ARRAYS.items()}
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
        for entry in archive.infolist():
            flags, crc, name_length, extra_length = struct.unpack_from("<6xH6xI8xHH", content, entry.header_offset)
            end = entry.header_offset + 30 + name_length + extra_length + entry.file_size
            assert (flags, crc) == (8, 0)
            assert struct.unpack_from("<4sIQQ", content, end) == (b"PK\7\10", entry.CRC, *[entry.file_size] * 2)


def test_a_torch_file_above_4_gib_loads_and_can_be_walked(tmp_path):
    path, count = tmp_path / "out.pt", (1 << 32) + 5
    write_files({path: plan_torch_file({"large": zeros(UINT8, count), "after": TENSORS["w0"]})}, create=Sparse)

    loaded = torch.load(path, weights_only=True, mmap=True)
    file = read_torch_file(opened(path)).file
    walked = walk_zip(file)

    assert loaded["large"].shape == (count,)
    assert np.array_equal(loaded["after"], ARRAYS["w0"])
    assert is_sound(read_directory(file))
    assert not walked.absent
    with zipfile.ZipFile(path) as archive:
        assert archive.read("archive/data/1") == ARRAYS["w0"].tobytes()
        for record in walked.saved.records:
            assert (record.crc, record.nbytes) == (
                archive.getinfo(record.name).CRC,
                archive.getinfo(record.name).file_size,
            )


def test_a_failed_window_frees_those_that_wait_for_its_crc(tmp_path, small_blocks, monkeypatch):
    monkeypatch.setenv("CKPT_THREADS", "8")
    for position in range(0, 5000, 500):
        values = ARRAYS["w0"].copy()
        values[position] = np.nan
        with pytest.raises(DamagedError, match=f"element {position:,}"):
            write_files({tmp_path / f"{position}.pt": plan_torch_file({"w": InMemory(values, FLOAT32)})})


def test_a_plan_cannot_put_a_crc_before_its_data():
    with pytest.raises(ValueError, match="must follow"):
        FilePlan(20_064, [Placement("w", TENSORS["w0"], 64)], crc_fields=[CrcField(0, 0)])


def test_empty_files_are_created(tmp_path):
    write_files({tmp_path / "empty": plan_bytes(b""), tmp_path / "text": plan_bytes(b"text")})

    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"empty": b"", "text": b"text"}
