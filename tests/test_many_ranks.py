"""Checkpoints of many ranks give the right values, with reads, opens and memory that grow slowly. Nothing is timed."""

import errno
import io
import json
import math
import os
import pickle
import re
import resource
import subprocess
import sys
import threading
import time
import tracemalloc
import zipfile
from collections import Counter, OrderedDict
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.checkpoint import metadata as md
from torch.distributed.checkpoint.filesystem import _StorageInfo

import ckpttools
from ckpttools.adapters.patterns import Patterns
from ckpttools.formats.torch_pickle import TorchUnpickler
from ckpttools.tensors.dtypes import INT64
from ckpttools.tensors.lazy import InMemory
from ckpttools.tensors.many_files import read_each
from ckpttools.tensors.pool import run_tasks
from ckpttools.tensors.striped import unstripe
from tests.support import ROOT, assert_same_tensors, flip_bit, load_weights, offset_of, opened, rewrite

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def random_tensors(count, shape, prefix="layers"):
    generator = torch.Generator().manual_seed(len(prefix))
    return {f"{prefix}.{n}.weight": torch.randn(shape, generator=generator) for n in range(count)}


def stripes(tensor, ranks):
    flat = tensor.flatten()
    return torch.nn.functional.pad(flat, (0, -len(flat) % ranks)).view(ranks, -1)


def save_zero3(folder, ranks, trained, frozen=None):
    """Write what stage 3 saves, from one process."""
    (tag := folder / "global_step5").mkdir(parents=True)
    (folder / "latest").write_text(tag.name)
    frozen = frozen or {}
    masters = torch.cat([stripes(tensor, ranks) for tensor in trained.values()], dim=1)
    fragments = {name: stripes(tensor, ranks) for name, tensor in frozen.items()}
    for rank in range(ranks):
        inner = {"state": {0: {"step": torch.tensor(5.0)}}, "param_groups": [{"lr": 0.1, "params": [0]}]}
        shard = {"zero_stage": 3, "partition_count": ranks, "optimizer_state_dict": inner}
        shard["fp32_flat_groups"] = [masters[rank].clone()]
        torch.save({"optimizer_state_dict": shard}, optimizer_file(folder, rank))
        states = {
            "module": OrderedDict((name, torch.empty(0)) for name in trained | frozen),
            "buffer_names": [],
            "param_shapes": [OrderedDict((name, tensor.shape) for name, tensor in trained.items())],
            "frozen_param_shapes": OrderedDict((name, tensor.shape) for name, tensor in frozen.items()),
            "frozen_param_fragments": OrderedDict((name, rows[rank].clone()) for name, rows in fragments.items()),
            "shared_params": {},
            "global_steps": 5,
            "dp_world_size": ranks,
            "ds_version": "0.16.0",
        }
        torch.save(states, model_file(folder, rank))
    return folder


def model_file(folder, rank):
    return folder / f"global_step5/zero_pp_rank_{rank}_mp_rank_00_model_states.pt"


def optimizer_file(folder, rank):
    return folder / f"global_step5/zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


def save_dcp(folder, ranks, tensors, *, axis=0, chunks_per_rank=1, protocol=4, share_sizes=False):
    """With torch's own classes, each rank with its own copy of the names, as they arrive at the coordinator."""
    folder.mkdir(exist_ok=True)
    entries = {
        f"model.{name}": md.TensorStorageMetadata(md.TensorProperties(tensor.dtype), tensor.shape, [])
        for name, tensor in tensors.items()
    }
    places, sizes = {}, {}
    for rank in range(ranks):
        with open(folder / (file_name := f"__{rank}_0.distcp"), "wb") as file:
            for name, tensor in tensors.items():
                key, width = f"model.{name}", math.ceil(tensor.shape[axis] / (ranks * chunks_per_rank))
                for start in range(rank * width, tensor.shape[axis], ranks * width):
                    part = tensor.narrow(axis, start, min(width, tensor.shape[axis] - start)).contiguous().clone()
                    corner = torch.Size(start * (a == axis) for a in range(tensor.ndim))
                    size = sizes.setdefault((start, part.shape), part.shape) if share_sizes else part.shape
                    entries[key].chunks.append(md.ChunkStorageMetadata(corner, size))
                    torch.save(part, buffer := io.BytesIO())
                    where = _StorageInfo(file_name, file.tell(), file.write(buffer.getvalue()))
                    places[md.MetadataIndex(key, corner, len(entries[key].chunks) - 1)] = where
    nesting = {f"model.{name}": ("model", name) for name in tensors}
    (folder / ".metadata").write_bytes(pickle.dumps(md.Metadata(entries, nesting, places, version="1.0.0"), protocol))
    return folder


@pytest.fixture
def reads(monkeypatch):
    """The number of positioned reads, and of bytes, from here on."""
    counts, real = Counter(), os.preadv

    def counting(*arguments):
        counts.update(calls=1, nbytes=(nbytes := real(*arguments)))
        return nbytes

    monkeypatch.setattr(os, "preadv", counting)
    return counts


@pytest.fixture
def parses(monkeypatch):
    """How often each file's pickle has been run."""
    counts, real = Counter(), TorchUnpickler.__init__

    def counting(self, find_record, file=None):
        counts[file.path.name] += 1
        real(self, find_record, file)

    monkeypatch.setattr(TorchUnpickler, "__init__", counting)
    return counts


def test_the_saves_of_this_file_are_ones_that_deepspeed_and_torch_load(tmp_path):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    trained, frozen = random_tensors(3, (7, 3)), random_tensors(2, (5, 5), "base")
    loaded = {name: torch.zeros_like(tensor) for name, tensor in trained.items()}

    dcp.load({"model": loaded}, checkpoint_id=save_dcp(tmp_path / "dcp", 2, trained, chunks_per_rank=2), no_dist=True)

    assert_same_tensors(loaded, trained)
    zero = save_zero3(tmp_path / "zero", 4, trained, frozen)
    assert_same_tensors(get_fp32_state_dict_from_zero_checkpoint(zero), trained | frozen)


@given(data=st.data(), ranks=st.integers(1, 5), sizes=st.lists(st.sampled_from([0, 1, 7, 900, 50_000]), max_size=7))
def test_any_run_of_a_striped_tensor(data, ranks, sizes):
    values = {str(n): torch.arange(size) + 10**6 * n for n, size in enumerate([3, *sizes])}
    dealt = [stripes(tensor, ranks) for tensor in values.values() if len(tensor)]
    vectors = [InMemory(row.numpy(), INT64) for row in torch.cat(dealt, dim=1)]
    tensors = unstripe({name: tuple(tensor.shape) for name, tensor in values.items()}, vectors)
    runs = [(name, 0, len(tensor)) for name, tensor in values.items() if len(tensor)]
    for name, _, size in list(runs):
        start = data.draw(st.integers(0, size - 1))
        runs.append((name, start, size - start - data.draw(st.integers(0, size - start - 1))))

    def check(run, workspace):
        name, start, count = run
        tensors[name].read_into(start, out := np.empty(count, np.int64), workspace)
        assert np.array_equal(out, values[name][start : start + count])

    run_tasks(runs, check, None)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_reads_grow_with_ranks_and_bytes_but_not_with_tensors_times_ranks(tmp_path, reads, parses, is_frozen):
    ranks, many, one = 24, random_tensors(400, (10, 5)), random_tensors(1, (9,), "lora")
    save_zero3(tmp_path / "in", ranks, *((one, many) if is_frozen else (one | many,)))

    result = ckpttools.zero_to_fp32(tmp_path / "in", tmp_path / "out")

    assert_same_tensors(load_weights(result.output), one | many)
    assert reads["calls"] < ranks * 25
    assert sum(count for name, count in parses.items() if "model_states" in name) <= 3


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_changed_bit_in_a_small_stripe_is_found(tmp_path, is_frozen):
    many, one = random_tensors(30, (10, 6)), random_tensors(1, (9,), "lora")
    folder = save_zero3(tmp_path / "in", 12, *((one, many) if is_frozen else (one | many,)))
    path = (model_file if is_frozen else optimizer_file)(folder, 11)
    flip_bit(path, offset_of(path, stripes(many["layers.20.weight"], 12)[11]))

    with pytest.raises(ckpttools.DamagedError) as caught:
        ckpttools.zero_to_fp32(folder, tmp_path / "out")

    assert (caught.value.code, caught.value.path) == ("crc_mismatch", path)


def test_large_frozen_stripes_are_read_once(tmp_path, reads, small_blocks):
    frozen = random_tensors(2, (300, 400), "base")
    folder = save_zero3(tmp_path / "in", 4, one := random_tensors(1, (9,)), frozen)

    assert_same_tensors(load_weights(ckpttools.zero_to_fp32(folder, tmp_path / "out").output), one | frozen)
    assert reads["nbytes"] < 1.5 * sum(path.stat().st_size for path in folder.rglob("*.pt"))


def test_a_frozen_stripe_of_another_dtype_is_refused(tmp_path):
    folder = save_zero3(tmp_path / "in", 4, random_tensors(1, (9,)), random_tensors(1, (8,), "base"))
    rewrite(
        model_file(folder, 3),
        lambda tree: tree["frozen_param_fragments"].update({"base.0.weight": torch.ones(2).half()}),
    )

    with pytest.raises(ckpttools.MismatchError, match="float16"):
        ckpttools.zero_to_fp32(folder, tmp_path / "out")


def test_a_quick_doctor_makes_a_few_reads_of_each_file_and_parses_none_twice(tmp_path, reads, parses, monkeypatch):
    monkeypatch.setenv("CKPT_THREADS", "1")
    folder = save_zero3(tmp_path, ranks := 20, random_tensors(300, (10, 4)))

    assert ckpttools.doctor(folder, quick=True).healthy

    assert reads["calls"] < 2 * ranks * 8
    # Finding the save reads its first model file, before the examination starts.
    assert {name for name, count in parses.items() if count > 1} <= {model_file(folder, 0).name}
    assert sum("model_states" in name for name in parses) <= 3


DAMAGE = {
    "pickle": lambda path: flip_bit(path, path.read_bytes().index(b"global_steps")),
    "local header": lambda path: flip_bit(path, zipfile.ZipFile(path).infolist()[9].header_offset),
    "directory": lambda path: flip_bit(path, path.read_bytes().rindex(b"/data/7") + 2),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "stray bytes": lambda path: path.write_bytes(path.read_bytes() + b"stray"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_quick_doctor_finds_damage_in_the_last_of_many_like_files(tmp_path, damage):
    folder = save_zero3(tmp_path, 12, random_tensors(20, (6, 4)))
    DAMAGE[damage](path := model_file(folder, 11))

    report = ckpttools.doctor(folder, quick=True)

    assert [finding.file for save in report.checkpoints for finding in save.findings] == [path]


@pytest.mark.parametrize(
    "options",
    [{}, {"axis": 1}, {"chunks_per_rank": 3}, {"share_sizes": True}, {"protocol": 2}, {"protocol": 5}],
    ids=str,
)
def test_dcp_of_many_ranks(tmp_path, monkeypatch, small_blocks, options):
    monkeypatch.setattr("ckpttools.layouts.dcp.index_pickle._WINDOW_BYTES", 1000)
    tensors = random_tensors(25, (301, 70)) | {"naïve—name": torch.arange(2100).view(70, 30)}
    tensors |= {"five axes": torch.randn(70, 2, 1, 2, 3).bfloat16()}
    folder = save_dcp(tmp_path / "in", 35, tensors, **options)

    assert_same_tensors(load_weights(ckpttools.convert(folder, tmp_path / "out").output), tensors)


def test_dcp_chunks_of_one_shape_are_parsed_once_and_read_together(tmp_path, reads, parses, monkeypatch):
    monkeypatch.setenv("CKPT_THREADS", "1")
    folder = save_dcp(tmp_path / "in", ranks := 16, tensors := random_tensors(100, (32, 4)))

    assert_same_tensors(load_weights(ckpttools.convert(folder, tmp_path / "out").output), tensors)
    assert parses.total() == 2
    assert reads["calls"] < ranks * len(tensors) / 5


def test_a_flipped_bit_in_a_later_dcp_chunk_gives_the_right_values_or_an_error(tmp_path):
    folder = save_dcp(tmp_path, 3, tensors := random_tensors(1, (6, 4)))
    path, refused = folder / "__2_0.distcp", 0
    for position in range(0, path.stat().st_size, 3):
        flip_bit(path, position)
        try:
            assert_same_tensors(ckpttools.load(folder), tensors)
        except ckpttools.CkptError as error:
            refused += error.path == path
        flip_bit(path, position)
    flip_bit(path, offset_of(path, tensors["layers.0.weight"][4:]))

    assert refused > 100
    with pytest.raises(ckpttools.DamagedError, match="CRC"):
        ckpttools.load(folder)


@pytest.fixture(scope="module")
def small_dcp(tmp_path_factory):
    return save_dcp(tmp_path_factory.mktemp("dcp"), 6, random_tensors(3, (12, 2)))


@settings(max_examples=400)
@given(position=st.integers(0, 1 << 20), bit=st.integers(0, 7))
def test_a_flipped_bit_in_dcp_metadata_gives_an_error_or_what_the_plain_unpickler_reads(
    small_dcp, tmp_path_factory, position, bit
):
    folder = tmp_path_factory.mktemp("case")
    for path in small_dcp.glob("*.distcp"):
        (folder / path.name).symlink_to(path)
    (folder / ".metadata").write_bytes(content := (small_dcp / ".metadata").read_bytes())
    flip_bit(folder / ".metadata", position * 7919 % len(content), bit)

    def outcome():
        try:
            return {name: tensor.tolist() for name, tensor in ckpttools.load(folder).items()}
        except ckpttools.CkptError:
            return None

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ckpttools.layouts.dcp.index_pickle._Template.run_at", lambda *_: [])
        record_by_record = outcome()
    assert outcome() in (None, record_by_record)


def test_no_objects_are_kept_for_each_dcp_chunk(tmp_path):
    def peak(ranks):
        folder = save_dcp(tmp_path / str(ranks), ranks, random_tensors(60, (ranks, 2)))
        tracemalloc.start()
        try:
            assert len(ckpttools.inspect(folder).tensors) == 60
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(2)
    # At this size, buffers of fixed size still grow. Objects would take 4 kB for each chunk.
    assert (peak(120) - peak(40)) / (60 * 80) < 1000


@contextmanager
def slow_reads(monkeypatch):
    """Delay every read, and yield the threads that made one."""
    threads, real = set(), os.preadv

    def delayed(*arguments):
        threads.add(threading.get_ident())
        time.sleep(0.03)
        return real(*arguments)

    monkeypatch.delenv("CKPT_THREADS", raising=False)
    monkeypatch.setattr(os, "preadv", delayed)
    yield threads


@pytest.mark.parametrize("save", [save_zero3, save_dcp])
@pytest.mark.parametrize("job", [ckpttools.inspect, lambda path: ckpttools.doctor(path, quick=True)])
def test_ranks_on_slow_storage_are_read_side_by_side(tmp_path, monkeypatch, save, job):
    folder = save(tmp_path, 20, random_tensors(2, (40, 2)))
    want = job(folder)

    with slow_reads(monkeypatch) as threads:
        assert job(folder) == want

    assert len(threads) >= 4


def test_the_first_files_error_is_raised_whichever_comes_first():
    def read(number):
        time.sleep(0.2 if number == 1 else 0.03)
        if number:
            raise OSError(errno.EIO, f"file {number}")

    with pytest.raises(OSError, match=r"file 1$"):
        read_each(range(9), read)


SLOW_CKPT = """
import os, time
from ckpttools.cli import main
real = os.preadv
os.preadv = lambda *arguments: time.sleep(0.15) or real(*arguments)
main()
"""


@pytest.mark.parametrize(("flags", "is_shown"), [((), True), (("--quiet",), False), (("--json",), False)])
def test_a_slow_opening_shows_progress(tmp_path, flags, is_shown):
    folder = save_dcp(tmp_path, 10, random_tensors(1, (20, 2)))

    command = [sys.executable, "-c", SLOW_CKPT, "inspect", folder, *flags]
    run = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"CKPT_THREADS": "1"}, check=True)

    assert bool(re.fullmatch(r"(Opening: \d of 10 files\n)+", run.stderr)) == is_shown
    assert is_shown or not run.stderr


COUNT_OPENS = """
import json, os, resource, sys
from ckpttools.log import Log
from ckpttools.storage.stores import disk_catalog
from pathlib import Path
limits = int(sys.argv[2]), int(sys.argv[3])
resource.setrlimit(resource.RLIMIT_NOFILE, limits)
catalog, opens = disk_catalog(Log()), []
files = [catalog.file(path) for path in Path(sys.argv[1]).iterdir()]
sys.addaudithook(lambda event, arguments: event == "open" and opens.append(arguments[0]))
for _ in range(10):
    assert all(file.read(0, 5000) == file.path.name.encode() * 1000 for file in files)
count = len(opens)
others = [os.open(os.devnull, os.O_RDONLY) for _ in range(limits[0] // 2 - 10)]
print(json.dumps([count, resource.getrlimit(resource.RLIMIT_NOFILE) == limits]))
"""


@pytest.mark.parametrize(("soft", "hard", "most_opens"), [(64, 256, 100), (160, 160, 550)])
def test_more_ranks_than_open_files_are_not_reopened_for_each_tensor(tmp_path, soft, hard, most_opens):
    assert resource.getrlimit(resource.RLIMIT_NOFILE)[1] >= hard
    for number in range(100):
        (tmp_path / f"{number:05}").write_text(f"{number:05}" * 1000)

    printed = subprocess.check_output([sys.executable, "-c", COUNT_OPENS, tmp_path, str(soft), str(hard)], cwd=ROOT)

    opens, kept_its_limits = json.loads(printed)
    assert opens <= most_opens
    assert kept_its_limits


@given(runs=st.lists(st.tuples(st.integers(0, 40_000), st.sampled_from([0, 1, 30, 4096, 4097])), max_size=8))
def test_short_reads_give_the_files_bytes(tmp_path_factory, runs):
    path = tmp_path_factory.mktemp("blocks") / "file"
    path.write_bytes(content := np.random.default_rng(0).bytes(44_097))
    file = opened(path)

    for offset, nbytes in [*runs, (16_380, 8), (44_090, 7)]:
        assert file.read(offset, nbytes) == content[offset : offset + nbytes]


def test_short_reads_that_lie_far_apart_fetch_little_else(tmp_path, reads):
    (tmp_path / "file").write_bytes(bytes(500 * 20_000))
    file = opened(tmp_path / "file")

    for row in range(500):
        file.read(row * 20_000, 512)

    assert reads["nbytes"] < 2 * 500 * 512


NAMES = st.lists(st.sampled_from(["a", "b", "ab", "1", "a_b", "a-1"]), min_size=1, max_size=4).map(".".join)
FORMS = ["{}".format, "^{}".format, "{}$".format, re.escape, "{}.*".format, "(b|{})".format, r"\d\.{}".format]


@settings(max_examples=300)
@given(
    keys=st.lists(st.builds(lambda form, name: form(name), st.sampled_from(FORMS), NAMES), unique=True), module=NAMES
)
def test_alpha_patterns_match_as_in_peft(keys, module):
    from peft.utils.other import get_pattern_key

    assert Patterns(keys).matching(module) == [key for key in keys if get_pattern_key([key, ".*"], module) == key]


def test_a_pattern_for_each_module_is_compiled_once_and_tried_once(monkeypatch):
    modules = [f"model.layers.{n // 20}.mlp.experts.{n % 20}.up_proj" for n in range(1200)]
    tries, real = Counter(), re.compile

    class Counted:
        def __init__(self, text):
            tries["compile"] += 1
            self.pattern = real(text)

        def fullmatch(self, text):
            tries["match"] += 1
            return self.pattern.fullmatch(text)

    with monkeypatch.context() as patch:
        patch.setattr(re, "compile", Counted)
        patterns = Patterns(modules)
        found = [patterns.matching(module) for module in modules]

    assert found == [[module] for module in modules]
    assert tries == {"compile": 1200, "match": 1200}
