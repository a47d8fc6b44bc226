"""Reading lazy tensors into torch tensors, on the devices that `map_location` names."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckpttools.errors import CkptError
from ckpttools.formats.tree import Storage
from ckpttools.tensors import stream
from ckpttools.tensors.lazy import LazyTensor, Workspace
from ckpttools.tensors.to_torch import empty_like, torch_dtype

if TYPE_CHECKING:
    import torch

# Tensors for a callable `map_location`, or for a device other than CUDA, pass through host memory in such batches.
_BATCH_BYTES = 1 << 28


def read_tensors(tensors: Iterable[LazyTensor], map_location: Any, path: Path) -> dict[LazyTensor, torch.Tensor]:
    """Read the tensors with CRCs checked. `map_location` is as in `torch.load`, and `path` is for messages."""
    import torch

    on_gpu, through_host = {}, []
    for tensor in tensors:
        device = _device_for(tensor, map_location)
        with _explained(device, path):
            if not callable(map_location) and torch.device(device).type == "cuda":
                on_gpu[tensor] = torch.empty(tensor.shape, dtype=torch_dtype(tensor.dtype), device=device)
            else:
                through_host.append(tensor)
    fill_through_buffers(on_gpu)
    return on_gpu | dict(_read_in_batches(through_host, map_location, path))


def fill_through_buffers(targets: Mapping[LazyTensor, torch.Tensor]) -> None:
    """Fill contiguous torch tensors a block at a time, so that the host holds one block for each thread.

    For a GPU each thread has a pinned buffer and a stream, so its copy overlaps the reads of the others.
    """
    import torch

    as_bytes = {lazy: target.view(-1).view(torch.uint8) for lazy, target in targets.items() if lazy.numel}
    # The allocator may have handed out memory that work queued on the caller's stream still uses.
    for device in {target.device for target in as_bytes.values() if target.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    lane = _Lane()

    def copy_block(task: tuple[LazyTensor, int, int], workspace: Workspace) -> None:
        tensor, start, count = task
        target = as_bytes[tensor][start * tensor.dtype.itemsize : (start + count) * tensor.dtype.itemsize]
        with lane.leading_to(target.device) as buffer:
            block = buffer[: len(target)]
            tensor.read_into(start, block.numpy().view(tensor.dtype.carrier), workspace)
            target.copy_(block)  # Returns, without the GIL, once this stream has done the copy.

    steps = {tensor: stream.BLOCK_BYTES // tensor.dtype.itemsize for tensor in as_bytes}
    blocks = ((t, at, min(step, t.numel - at)) for t, step in steps.items() for at in range(0, t.numel, step))
    stream.run_verified(blocks, copy_block, spans_of=lambda task: task[0].spans(*task[1:]))


class _Lane(threading.local):
    """Each thread's buffer, and its stream for each GPU."""

    def __init__(self) -> None:
        self._buffer: torch.Tensor | None = None
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    @contextmanager
    def leading_to(self, device: torch.device) -> Iterator[torch.Tensor]:
        import torch

        is_gpu = device.type == "cuda"
        with ExitStack() as stack:
            # Only in this mode may a thread fill tensors that its caller made in this mode.
            stack.enter_context(torch.inference_mode())
            if is_gpu:
                # A new thread starts on GPU 0, and pinning there would cost a context on a GPU that is not in use.
                stack.enter_context(torch.cuda.device(device))
                if device not in self._streams:
                    self._streams[device] = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
                stack.enter_context(torch.cuda.stream(self._streams[device]))
            if self._buffer is None:
                self._buffer = torch.empty(stream.BLOCK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=is_gpu)
            yield self._buffer


def _read_in_batches(
    tensors: Iterable[LazyTensor], map_location: Any, path: Path
) -> Iterator[tuple[LazyTensor, torch.Tensor]]:
    for batch in _batches(tensors):
        made = {tensor: empty_like(tensor) for tensor in batch}
        stream.fill_arrays((tensor, array) for tensor, (_, array) in made.items())
        for tensor, (on_cpu, _) in made.items():
            yield tensor, _placed(tensor, on_cpu, map_location, path)


def _batches(tensors: Iterable[LazyTensor]) -> Iterator[list[LazyTensor]]:
    batch, nbytes = [], 0
    for tensor in tensors:
        batch.append(tensor)
        nbytes += tensor.nbytes
        if nbytes >= _BATCH_BYTES:
            yield batch
            batch, nbytes = [], 0
    yield batch


def _placed(tensor: LazyTensor, on_cpu: torch.Tensor, map_location: Any, path: Path) -> torch.Tensor:
    import torch

    if callable(map_location) and (moved := map_location(on_cpu.untyped_storage(), _saved_on(tensor))) is not None:
        return torch.empty(0, dtype=on_cpu.dtype, device=moved.device).set_(moved).view(on_cpu.shape)
    device = _device_for(tensor, map_location)
    with _explained(device, path):
        return on_cpu.to(device)


def _saved_on(tensor: LazyTensor) -> str:
    return tensor.device if isinstance(tensor, Storage) else "cpu"


def _device_for(tensor: LazyTensor, map_location: Any) -> Any:
    if isinstance(map_location, Mapping):
        return map_location.get(_saved_on(tensor), _saved_on(tensor))
    return _saved_on(tensor) if map_location is None or callable(map_location) else map_location


@contextmanager
def _explained(device: object, path: Path) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AssertionError, ImportError) as error:
        message = f"A tensor of {path} cannot be put on {device}: {str(error).splitlines()[0]}."
        raise CkptError("device", message, 'Pass `map_location="cpu"`.', path) from error
