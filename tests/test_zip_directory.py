"""Our reader of zip directories against the standard library's, and files that repeat another's pickle."""

import io
import zipfile

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ckpttools import DamagedError
from ckpttools.formats.twins import Twin, Twins
from ckpttools.formats.zip_directory import is_sound, read_directory
from ckpttools.tensors.stream import to_array
from tests.support import flip_bit, offset_of, opened


def directory_of(path):
    return read_directory(opened(path))


@given(
    contents=st.dictionaries(st.text("abé/. ", min_size=1, max_size=9), st.binary(max_size=90), max_size=6),
    method=st.sampled_from([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]),
    comment=st.sampled_from([0, 5, 4060, 65535]),
    zip64_above=st.sampled_from([zipfile.ZIP64_LIMIT, 40]),
    prefix=st.sampled_from([0, 7]),
)
def test_entries_agree_with_zipfile(tmp_path_factory, contents, method, comment, zip64_above, prefix):
    path = tmp_path_factory.mktemp("zip") / "in.zip"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", zip64_above)
        with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
            archive.comment = b"c" * comment
            for name, content in {"version": b"3", **contents}.items():
                archive.writestr(f"top/{name}", content)
    path.write_bytes(bytes(prefix) + buffer.getvalue())

    directory = directory_of(path)

    listed = zipfile.ZipFile(path).infolist()
    want = [(e.filename, e.header_offset, e.file_size, e.compress_size, e.CRC, e.compress_type) for e in listed]
    assert [entry[:6] for entry in directory.entries] == want
    assert directory.end == path.stat().st_size
    assert is_sound(directory) == (not prefix)


def test_a_header_far_from_its_neighbours_is_checked(tmp_path):
    torch.save([torch.ones(50_000) for _ in range(3)], path := tmp_path / "in.pt")
    assert is_sound(directory_of(path))

    flip_bit(path, zipfile.ZipFile(path).getinfo("in/data/1").header_offset + 31)

    assert not is_sound(directory_of(path))


def state(seed, step=1):
    flat = torch.randn(12, generator=torch.Generator().manual_seed(seed))
    return {"step": step, "empty": torch.empty(0), "views": [flat[:4], flat[4:].view(2, 4).t()]}


@pytest.fixture
def twins(tmp_path):
    torch.save(state(0), tmp_path / "rank_9.pt")
    known = Twins()
    assert not isinstance(known.read(opened(tmp_path / "rank_9.pt")), Twin)
    return known


def test_a_twin_gives_its_own_values_and_checks_its_own_crcs(tmp_path, twins):
    torch.save(state(1), path := tmp_path / "rank_10.pt")

    twin = twins.read(opened(path))

    assert twin.saved_as == "rank_10"
    for view, want in zip(twin.original.tree["views"], state(1)["views"], strict=True):
        assert to_array(twin.counterpart(view)).tolist() == want.tolist()
    flip_bit(path, offset_of(path, state(1)["views"][0]))
    with pytest.raises(DamagedError, match="rank_10/data/1"):
        to_array(twins.read(opened(path)).counterpart(twin.original.tree["views"][1]))


def test_another_pickle_is_no_twin_even_under_the_same_crc(tmp_path, twins):
    torch.save(state(0, step=2), tmp_path / "later.pt")
    torch.save(state(0), damaged := tmp_path / "damaged.pt")
    flip_bit(damaged, damaged.read_bytes().index(b"views"))

    assert twins.read(opened(tmp_path / "later.pt")).tree["step"] == 2
    with pytest.raises(DamagedError, match="CRC"):
        twins.read(opened(damaged))


def test_a_file_that_lacks_a_record_is_no_twin(tmp_path, twins):
    with zipfile.ZipFile(tmp_path / "rank_9.pt") as old, zipfile.ZipFile(tmp_path / "in.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name.replace("data/1", "data/7"), old.read(name))

    with pytest.raises(DamagedError, match="no record data/1"):
        twins.read(opened(tmp_path / "in.pt"))
