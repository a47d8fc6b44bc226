"""The bare work of a cast or a merge: read, sum CRCs, compute in C, test for NaN, and write. It plans nothing.

Its output is the windows alone, dealt out to the files in turn, and no program can load it.
`python -m benchmarks.probe cast|merge SOURCE OUTPUT FILES LIBRARY`, where LIBRARY is probe.c compiled.
"""

from __future__ import annotations

import ctypes
import itertools
import json
import math
import os
import struct
import sys
import threading
import zipfile
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"
import numpy as np
from zlib_ng.zlib_ng import crc32

WINDOW = 1 << 21
STEP = 1 << 18


def cast_windows(source: Path, library: ctypes.CDLL):
    """Yield, for each window of each rank's master weights, a function that fills a buffer and returns its length."""
    for path in sorted(source.rglob("*_optim_states.pt")):
        with zipfile.ZipFile(path) as archive:
            masters = max(archive.infolist(), key=lambda entry: entry.file_size)
        file = os.open(path, os.O_RDONLY)
        name_and_extra = struct.unpack("<26x2H", os.pread(file, 30, masters.header_offset))
        begin = masters.header_offset + 30 + sum(name_and_extra)
        for offset in range(begin, begin + masters.file_size, 4 * WINDOW):

            def fill(out, floats, file=file, offset=offset, count=(begin + masters.file_size - offset) // 4):
                count, out_at, floats_at = min(count, WINDOW), out.ctypes.data, floats.ctypes.data
                for done in range(0, count, STEP):
                    part = floats[: count - done]
                    os.preadv(file, [part], offset + 4 * done)
                    crc32(part)
                    assert not library.round_all(floats_at, out_at + 2 * done, len(part))
                return count

            yield fill


def merge_windows(source: Path, library: ctypes.CDLL):
    """Like `cast_windows`, for whole rows of the base with the adapter's update added."""
    adapter = dict(tensors_in(source / "adapter/adapter_model.safetensors"))
    for path in sorted((source / "base").glob("*.safetensors")):
        for name, (file, offset, shape) in tensors_in(path):
            left, right = (
                read_factor(adapter.get(f"base_model.model.{name}".replace(".weight", f".lora_{letter}.weight")))
                for letter in "BA"
            )
            columns, rows = shape[-1], math.prod(shape[:-1])
            for top in range(0, rows, WINDOW // columns):
                height = min(WINDOW // columns, rows - top)
                factors = None if left is None else (left[top : top + height], right)

                def fill(out, floats, file=file, at=offset + 2 * top * columns, count=height * columns, pair=factors):
                    os.preadv(file, [out[:count]], at)
                    if pair:
                        add_product(library, out, floats, *pair)
                    return count

                yield fill


def add_product(library: ctypes.CDLL, out: np.ndarray, floats: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    columns, out_at, floats_at = right.shape[1], out.ctypes.data, floats.ctypes.data
    for top in range(0, len(left), STEP // columns):
        rows = left[top : top + STEP // columns]
        np.matmul(rows, right, out=floats[: len(rows) * columns].reshape(-1, columns))
        assert not library.add_and_round(floats_at, out_at + 2 * top * columns, len(rows) * columns)


def tensors_in(path: Path):
    file = os.open(path, os.O_RDONLY)
    length = int.from_bytes(os.pread(file, 8, 0), "little")
    for name, entry in json.loads(os.pread(file, length, 8)).items():
        if "shape" in entry:
            yield name, (file, 8 + length + entry["data_offsets"][0], entry["shape"])


def read_factor(place: tuple[int, int, list[int]] | None) -> np.ndarray | None:
    if place is None:
        return None
    file, offset, shape = place
    return np.frombuffer(os.pread(file, 4 * math.prod(shape), offset), np.float32).reshape(shape)


def main(job: str, source: str, output: str, files: str, library_path: str) -> None:
    library = ctypes.CDLL(library_path)
    for function in (library.round_all, library.add_and_round):
        function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
    windows = list({"cast": cast_windows, "merge": merge_windows}[job](Path(source), library))
    os.mkdir(output)
    sinks = [os.open(f"{output}/{number}", os.O_WRONLY | os.O_CREAT) for number in range(int(files))]
    tickets, written = itertools.count(), []

    def work() -> None:
        out, floats = np.empty(WINDOW, np.uint16), np.empty(STEP, np.float32)
        while (index := next(tickets)) < len(windows):
            place, sink = divmod(index, len(sinks))
            written.append(os.pwrite(sinks[sink], out[: windows[index](out, floats)], place * out.nbytes))

    threads = [threading.Thread(target=work) for _ in os.sched_getaffinity(0)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(written) == len(windows) > 0
    for sink in sinks:
        os.fsync(sink)


if __name__ == "__main__":
    main(*sys.argv[1:])
