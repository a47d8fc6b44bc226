"""The pool, the order of windows, and the sinks."""

import math
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import ckpttools
from ckpttools.formats.plan import plan_bytes
from ckpttools.formats.safetensors import plan_safetensors
from ckpttools.formats.torch_write import plan_torch_file
from ckpttools.output.schedule import Schedule, plan_schedule
from ckpttools.output.writer import write_files
from ckpttools.storage import memory_file
from ckpttools.storage.cores import quota_in_cores
from ckpttools.tensors import stream, strided
from ckpttools.tensors.cache import SharedCache
from ckpttools.tensors.dtypes import BFLOAT16, FLOAT32, INT64
from ckpttools.tensors.lazy import InMemory, cast
from ckpttools.tensors.low_rank import LowRankSum, Product
from ckpttools.tensors.matrices import append_rows
from ckpttools.tensors.reductions import mean_row

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and tmpfs")


def matrix(*shape):
    return InMemory(np.random.default_rng(shape).standard_normal(shape, np.float32), FLOAT32)


def io_counters():
    lines = Path("/proc/self/io").read_text().splitlines()
    return {name: int(count) for name, count in (line.split(": ") for line in lines)}


class Watched(InMemory):
    """Notes the threads that read it, and is slow enough for all of them to get a turn."""

    def __init__(self, *shape):
        super().__init__(np.ones(shape, np.float32), FLOAT32)
        self.readers, self.most_alive = set(), 0

    def read_into(self, start, out, workspace):
        self.readers.add(threading.get_ident())
        self.most_alive = max(self.most_alive, threading.active_count())
        time.sleep(0.01)
        super().read_into(start, out, workspace)


@pytest.mark.parametrize(
    ("group", "mount", "files", "cores"),
    [
        ("0::/", "/ {} rw - cgroup2", {"cpu.max": "250000 100000"}, 2.5),
        ("0::/", "/ {} rw - cgroup2", {"cpu.max": "max 100000"}, math.inf),
        ("0::/job/step", "/ {} rw - cgroup2", {"job/cpu.max": "300 100", "job/step/cpu.max": "800 100"}, 3),
        ("3:cpu,cpuacct:/box/a", "/box/a {} rw - cgroup", {"cpu.cfs_quota_us": "400", "cpu.cfs_period_us": "100"}, 4),
        ("3:cpu:/", "/ {} rw - cgroup", {"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "100"}, math.inf),
        ("garbled", "/ {} rw - cgroup2", {"cpu.max": "100 100"}, math.inf),
    ],
)
def test_container_quotas_of_both_cgroup_versions(tmp_path, group, mount, files, cores):
    (tmp_path / "cgroup").write_text(f"4:cpuset:/other\n{group}\n")
    (tmp_path / "mountinfo").write_text(f"1 0 8:1 / / rw - ext4 a rw\n2 1 0:5 {mount.format(tmp_path / 'fs')} a rw\n")
    for name, text in files.items():
        (tmp_path / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "fs" / name).write_text(f"{text}\n")
    assert quota_in_cores(tmp_path) == cores


@on_linux
def test_the_pool_follows_the_affinity_mask(monkeypatch):
    monkeypatch.delenv("CKPT_THREADS", raising=False)
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        assert stream.thread_count() == 3
    finally:
        os.sched_setaffinity(0, cores)


def test_tasks_of_a_task_run_on_its_thread(monkeypatch):
    monkeypatch.setenv("CKPT_THREADS", "4")
    pairs = []

    def outer(_, workspace):
        me = threading.get_ident()
        stream.run_tasks(range(4), lambda *_: (time.sleep(0.002), pairs.append((me, threading.get_ident()))), None)

    stream.run_tasks(range(8), outer, None)

    assert len(pairs) == 32
    assert all(owner == runner for owner, runner in pairs)
    assert len(set(pairs)) > 1


def test_a_reduction_has_the_whole_pool_and_no_more(tmp_path, small_blocks, monkeypatch):
    monkeypatch.setenv("CKPT_THREADS", "4")
    monkeypatch.setattr("ckpttools.tensors.reductions._STEP_ELEMENTS", 8)
    summed, alive = Watched(32, 8), threading.active_count()

    write_files({tmp_path / "out": plan_safetensors({"w": append_rows(matrix(900, 8), mean_row(summed), 900)})})

    assert len(summed.readers) > 1
    assert summed.most_alive <= alive + 3
    assert (load_file(tmp_path / "out")["w"][900:] == 1).all()


def test_ctrl_c_frees_the_windows_that_wait_for_a_crc(tmp_path, small_blocks, monkeypatch):
    class Interrupted(Watched):
        def read_into(self, start, out, workspace):
            if threading.current_thread() is threading.main_thread():
                signal.raise_signal(signal.SIGINT)
            super().read_into(start, out, workspace)

    monkeypatch.setenv("CKPT_THREADS", "4")
    with pytest.raises(KeyboardInterrupt):
        write_files({tmp_path / "out": plan_torch_file({str(name): Interrupted(2000) for name in range(30)})})


@given(st.lists(st.integers(0, 9 * stream.BLOCK_BYTES), max_size=12), st.integers(1, 5))
def test_windows_cover_each_file_in_order_with_few_files_open(sizes, files):
    done = [0] * len(sizes)
    for index, start, end in Schedule(sizes, 8, files).windows():
        assert done[index] == start < end <= start + stream.BLOCK_BYTES
        done[index] = end
        assert sum(0 < have < size for have, size in zip(done, sizes, strict=True)) <= files
    assert done == sizes


def test_files_of_unequal_size_finish_together():
    order = [index for index, _, _ in Schedule([50 * stream.BLOCK_BYTES, 30 * stream.BLOCK_BYTES], 8, 4).windows()]
    assert set(order[:2]) == set(order[-3:]) == {0, 1}
    assert sum(a != b for a, b in pairwise(order)) > 55


def test_windows_in_flight_keep_to_the_budget(monkeypatch):
    monkeypatch.setenv("CKPT_THREADS", "500")
    assert plan_schedule([plan_bytes(b"text")]).threads * stream.BLOCK_BYTES == 128 << 20


def test_the_cache_makes_a_value_once_and_drops_the_oldest():
    cache, made = SharedCache(), []
    for key in "abacab":
        assert cache.get(key, 60 << 20, lambda key=key: made.append(key) or key) == key
    assert made == list("abcb")


@pytest.fixture
def in_memory(tmp_path):
    folder = Path("/dev/shm", f"ckpttools-{os.getpid()}-{tmp_path.name}")
    folder.mkdir()
    yield folder
    shutil.rmtree(folder)


@on_linux
@pytest.mark.parametrize("queue", [0, 1, 99])
def test_threads_files_and_ways_of_writing_change_no_byte(tmp_path, in_memory, small_blocks, monkeypatch, queue):
    def plans(folder):
        sums = [LowRankSum(matrix(90, n), [Product(matrix(90, 4), matrix(4, n), 2)]) for n in (70, 200, 333)]
        tensors = {str(index): cast(tensor, BFLOAT16) for index, tensor in enumerate(sums)}
        return {folder / "a": plan_safetensors(tensors), folder / "b": plan_torch_file(tensors)}

    monkeypatch.setenv("CKPT_THREADS", "1")
    write_files(plans(tmp_path))
    monkeypatch.setenv("CKPT_THREADS", "9")
    monkeypatch.setattr(memory_file, "_LONGEST_QUEUE", queue)
    before = io_counters()["wchar"]
    write_files(plans(in_memory))

    assert queue or io_counters()["wchar"] - before < 4096
    assert [(in_memory / name).read_bytes() for name in "ab"] == [(tmp_path / name).read_bytes() for name in "ab"]


@on_linux
def test_a_full_tmpfs_is_an_error_and_not_a_bus_error(tmp_path):
    (tmp_path / "small").mkdir()
    private = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    script = """
import errno, subprocess
from pathlib import Path
from ckpttools.formats.plan import plan_bytes
from ckpttools.output.writer import write_files
from ckpttools.storage import memory_file
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=6m", "none", "small"], check=True)
memory_file._LONGEST_QUEUE = 0
try:
    write_files({Path("small/out"): plan_bytes(bytes(16 << 20))})
except OSError as error:
    print(errno.errorcode[error.errno])
"""
    assert subprocess.check_output([*private, sys.executable, "-c", script], cwd=tmp_path, text=True) == "ENOSPC\n"


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_disk_that_cannot_reserve_space_gets_no_write_for_each_block(tmp_path):
    if not os.major(tmp_path.stat().st_dev):
        pytest.skip("needs a block device")
    source, out, calls = tmp_path / "in.safetensors", tmp_path / "out.safetensors", tmp_path / "calls"
    save_file({"w": np.ones(1 << 21, np.float32)}, source)
    strace = ["strace", "-fqqo", calls, "-e", "trace=fallocate,pwrite64", "-e", "inject=fallocate:error=EOPNOTSUPP"]

    subprocess.run([*strace, sys.executable, "-m", "ckpttools", "convert", source, out], check=True)

    assert "INJECTED" in calls.read_text()
    assert calls.read_text().count("pwrite64(") < 10
    assert (load_file(out)["w"] == 1).all()


@given(st.data(), st.lists(st.integers(1, 9), min_size=2, max_size=4), st.integers(1, 3))
def test_slabs_of_any_permuted_view(data, shape, step):
    values = np.arange(math.prod(shape) * step)
    view = torch.from_numpy(values)[::step].view(shape).permute(data.draw(st.permutations(range(len(shape)))))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stream, "BLOCK_BYTES", data.draw(st.sampled_from([24, 200])))
        for name in ("_SLAB_BYTES", "_PIECE_BYTES", "_LONGEST_SPAN_BYTES", "_SHORT_GAP_BYTES"):
            patch.setattr(strided, name, data.draw(st.sampled_from([8, 100, 1000])))
        read = stream.to_array(strided.Strided(InMemory(values, INT64), 0, view.shape, view.stride()))
    assert np.array_equal(read, view)


@on_linux
@pytest.mark.parametrize("job", ["convert", "cast", "diff"])
@pytest.mark.parametrize(
    ("shape", "axes"), [((2048, 2048), (1, 0)), ((256, 16384), (1, 0)), ((4, 1024, 1024), (2, 1, 0))]
)
def test_a_transposed_tensor_is_read_about_once(tmp_path, job, shape, axes):
    view = torch.randn(shape).bfloat16().float().permute(axes)
    source, plain, out = tmp_path / "in.bin", tmp_path / "plain.bin", tmp_path / "out.bin"
    torch.save({"w": view}, source)
    torch.save({"w": view.contiguous()}, plain)
    ckpttools.convert(plain, tmp_path / "imports.bin")
    before = io_counters()

    if job == "diff":
        assert ckpttools.diff(source, plain).same
    else:
        ckpttools.convert(source, out, dtype="bf16" if job == "cast" else None)

    after = io_counters()
    assert after["rchar"] - before["rchar"] < 2.5 * view.nbytes
    assert after["syscr"] - before["syscr"] < 200
    assert job == "diff" or torch.equal(torch.load(out)["w"].float(), view)


def test_a_flipped_bit_is_found_under_a_transposed_tensor_of_several_slabs(tmp_path, monkeypatch):
    monkeypatch.setattr(strided, "_SLAB_BYTES", 1 << 21)
    source, view = tmp_path / "in.bin", torch.rand(128, 16384).T
    torch.save({"w": view}, source)
    ckpttools.convert(source, tmp_path / "sound.bin")
    content = bytearray(source.read_bytes())
    content[len(content) // 2 // 4 * 4] ^= 1
    source.write_bytes(content)

    with pytest.raises(ckpttools.DamagedError, match="CRC"):
        ckpttools.convert(source, tmp_path / "out.bin")
    assert torch.equal(torch.load(tmp_path / "sound.bin")["w"], view)


@on_linux
@pytest.mark.parametrize("limit", ["-v 600000", "-d 200000", "-n 20"])
def test_the_pool_of_a_large_node_keeps_within_ulimit(tmp_path, limit):
    weights = {f"w{index}": np.full(1 << 21, index, np.float32) for index in range(24)}
    save_file(weights, tmp_path / "in.safetensors")
    ckpttools.convert(tmp_path / "in.safetensors", tmp_path / "in", max_shard_size="9MB")
    convert = [sys.executable, "-m", "ckpttools", "convert", "in", "out", "--max-shard-size", "9MB"]

    limited = ["bash", "-c", f'ulimit {limit}; CKPT_THREADS=32 exec "$@"', "-", *convert]
    done = subprocess.run(limited, cwd=tmp_path, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert ckpttools.diff(tmp_path / "out", tmp_path / "in.safetensors").same


def test_running_out_of_descriptors_is_not_blamed_on_the_disk(tmp_path):
    save_file({"w": np.ones(4, np.float32)}, tmp_path / "in.safetensors")
    convert = [sys.executable, "-m", "ckpttools", "convert", "in.safetensors", "out"]

    limited = ["bash", "-c", 'ulimit -n 5; exec "$@"', "-", *convert]
    done = subprocess.run(limited, cwd=tmp_path, capture_output=True, text=True)

    assert done.returncode == 1
    assert "`ulimit -n`" in done.stderr
