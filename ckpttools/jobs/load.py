"""`ckpttools.load`."""

from __future__ import annotations

import warnings
from collections.abc import Collection
from typing import Any

from ckpttools.errors import damaged
from ckpttools.formats.detect import detect_format, read_torch_file
from ckpttools.jobs.job import running
from ckpttools.layouts import ReadOptions, is_index, single_file_weights
from ckpttools.live.to_device import read_tensors
from ckpttools.models.parts import all_tensors
from ckpttools.optional import require_package
from ckpttools.runs.open import choose_weights, read_model
from ckpttools.storage.address import StrPath
from ckpttools.storage.source import SourceFile


def load(path: StrPath, map_location: Any = None, *, allow: Collection[Any] = ()) -> Any:
    """Return what `torch.load` or safetensors' `load_file` would, without mmap, with retries and with CRCs checked.

    No code from the file runs. This needs torch.

    Args:
        path: A file; or a model folder, a Hub id or a sharded checkpoint, which gives its state dict.
        map_location: As in `torch.load`.
        allow: Classes, or their dotted names, that may be built. Objects of others come back as `Inert` records.
    """
    require_package("torch", "`ckpttools.load`")
    with running(load) as job:
        place = job.open(path)
        is_file = isinstance(place, SourceFile) and not is_index(place.path.name)
        if is_file and isinstance(place, SourceFile) and detect_format(place) != "safetensors":
            result = _load_tree(place, map_location, [allow] if isinstance(allow, str) else allow)
        else:
            # A file is loaded as it is, even if it is one rank's part.
            weights = single_file_weights(place) if is_file and isinstance(place, SourceFile) else None
            tensors = all_tensors(read_model(weights or choose_weights(place, job.log), ReadOptions(), job.log))
            made = read_tensors(dict.fromkeys(tensors.values()), map_location, place.path)
            result = {name: made[tensor] for name, tensor in tensors.items()}
    for remark in job.log.warnings:
        warnings.warn(remark, stacklevel=2)
    return result


def _load_tree(file: SourceFile, map_location: Any, allow: Collection[Any]) -> Any:
    import torch

    from ckpttools.formats.to_objects import Builder

    saved, path = read_torch_file(file), file.path
    tensors = read_tensors(saved.storages, map_location, path)
    storages = {storage.record: tensors[storage].untyped_storage() for storage in saved.storages}
    try:
        return Builder(storages, allow).build(saved.tree)
    except (TypeError, ValueError, RuntimeError, AttributeError, LookupError, ArithmeticError) as error:
        raise damaged(path, f"describes an object that cannot be built ({error})") from error
    finally:
        torch._utils._validate_loaded_sparse_tensors()  # type: ignore[no-untyped-call]
