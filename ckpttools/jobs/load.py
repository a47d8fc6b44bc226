"""`ckpttools.load`."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckpttools.errors import CkptError, damaged
from ckpttools.formats.detect import detect_format, read_torch_file
from ckpttools.formats.tree import Storage
from ckpttools.layouts.open import model_files_to_fetch, open_checkpoint
from ckpttools.optional import require_package
from ckpttools.storage.hub import HubOptions, StrPath, locate
from ckpttools.storage.source import SourceFile, logging_retries
from ckpttools.tensors.lazy import LazyTensor
from ckpttools.tensors.stream import fill_arrays
from ckpttools.tensors.to_torch import empty_like

if TYPE_CHECKING:
    import torch

# Tensors bound for a GPU pass through the host's memory in batches of this size.
_BATCH_BYTES = 1 << 28


def load(path: StrPath, map_location: Any = None, *, allow: Collection[Any] = ()) -> Any:
    """What `torch.load` or safetensors' `load_file` gives, without mmap, with retries and with CRCs checked.

    No code from the file runs. An object of a class outside the safe set comes back as an `Inert` record, unless
    `allow` holds that class or its dotted name. `map_location` is as in `torch.load`. A model folder, a Hub id or a
    sharded checkpoint gives its state dict. Needs torch.
    """
    require_package("torch", "`ckpttools.load`")
    with logging_retries() as retries:
        found = locate(path, model_files_to_fetch, HubOptions())
        if found.is_dir() or found.name.endswith(".index.json") or detect_format(SourceFile(found)) == "safetensors":
            checkpoint = open_checkpoint(found, HubOptions())
            made = dict(_read(dict.fromkeys(checkpoint.tensors.values()), map_location, found))
            result, remarks = {name: made[t] for name, t in checkpoint.tensors.items()}, checkpoint.all_warnings
        else:
            result, remarks = _load_tree(found, map_location, [allow] if isinstance(allow, str) else allow), []
    for remark in remarks + retries.warnings():
        warnings.warn(remark, stacklevel=2)
    return result


def _load_tree(path: Path, map_location: Any, allow: Collection[Any]) -> Any:
    import torch

    from ckpttools.formats.to_objects import Builder

    saved = read_torch_file(path)
    tensors = dict(_read(saved.storages, map_location, path))
    storages = {storage.record: tensors[storage].untyped_storage() for storage in saved.storages}
    try:
        return Builder(storages, allow).build(saved.tree)
    except (TypeError, ValueError, RuntimeError, AttributeError, LookupError, ArithmeticError) as error:
        raise damaged(path, f"describes an object that cannot be built ({error})") from error
    finally:
        torch._utils._validate_loaded_sparse_tensors()  # type: ignore[no-untyped-call]


def _read(tensors: Iterable[LazyTensor], map_location: Any, path: Path) -> Iterator[tuple[LazyTensor, torch.Tensor]]:
    for batch in _batches(tensors):
        made = {tensor: empty_like(tensor) for tensor in batch}
        fill_arrays((tensor, array) for tensor, (_, array) in made.items())
        for tensor, (on_cpu, _) in made.items():
            yield tensor, _placed(on_cpu, tensor.device if isinstance(tensor, Storage) else "cpu", map_location, path)


def _batches(tensors: Iterable[LazyTensor]) -> Iterator[list[LazyTensor]]:
    batch, nbytes = [], 0
    for tensor in tensors:
        batch.append(tensor)
        nbytes += tensor.nbytes
        if nbytes >= _BATCH_BYTES:
            yield batch
            batch, nbytes = [], 0
    yield batch


def _placed(tensor: torch.Tensor, saved_on: str, map_location: Any, path: Path) -> torch.Tensor:
    import torch

    if callable(map_location) and (moved := map_location(tensor.untyped_storage(), saved_on)) is not None:
        return torch.empty(0, dtype=tensor.dtype, device=moved.device).set_(moved).view(tensor.shape)
    if isinstance(map_location, Mapping):
        device = map_location.get(saved_on, saved_on)
    else:
        device = saved_on if map_location is None or callable(map_location) else map_location
    try:
        return tensor.to(device)
    except (RuntimeError, AssertionError, ImportError) as error:
        message = f"A tensor of {path} cannot be put on {device}: {str(error).splitlines()[0]}."
        raise CkptError("device", message, 'Pass `map_location="cpu"`.', path) from error
