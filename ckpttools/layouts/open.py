"""Any readable path or Hub id as a checkpoint."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ckpttools.errors import NotFoundError, UsageError
from ckpttools.layouts.checkpoint import Checkpoint
from ckpttools.layouts.dcp import model_dcp_folder, read_dcp
from ckpttools.layouts.model_folder import (
    ADAPTER_FILES,
    INDEX_SUFFIX,
    MODEL_FILES,
    read_index,
    read_model_folder,
    weight_files,
    weights_to_fetch,
)
from ckpttools.layouts.side_files import side_files_to_fetch
from ckpttools.layouts.single_file import read_single_file
from ckpttools.layouts.zero.files import is_tag_folder
from ckpttools.layouts.zero.locate import holds_zero_checkpoint, locate_tag, tags_in
from ckpttools.layouts.zero.read import read_zero
from ckpttools.storage.hub import HubOptions, StrPath, locate
from ckpttools.storage.source import list_folder
from ckpttools.wording import listed

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")


def model_files_to_fetch(names: Sequence[str]) -> list[str]:
    weights = weights_to_fetch(names)
    return weights + side_files_to_fetch(names) if weights else []


def open_checkpoint(
    source: StrPath, hub: HubOptions, *, tag: str | None = None, key: str | None = None, trust_shards: bool = False
) -> Checkpoint:
    """Shards win over a half-precision model file beside them; name that file to read it instead."""
    path = locate(source, model_files_to_fetch, hub)
    if not path.is_dir():
        _refuse_option("--tag", tag, path)
        return read_index(path) if path.name.endswith(INDEX_SUFFIX) else read_single_file(path, key)
    if (dcp := model_dcp_folder(path)) is not None:
        _refuse_option("--tag", tag, path)
        return read_dcp(dcp, key)
    _refuse_option("--key", key, path)
    names = [child.name for child in list_folder(path)]
    has_weights = bool(weight_files(names, MODEL_FILES + ADAPTER_FILES))
    is_zero = is_tag_folder(path) or bool(tags_in(path))
    if is_zero or (not has_weights and ("latest" in names or holds_zero_checkpoint(path))):
        return read_zero(locate_tag(path, tag), trust_shards=trust_shards)
    _refuse_option("--tag", tag, path)
    if has_weights:
        return read_model_folder(path)
    inside = [name for name in names if name.endswith(_WEIGHT_SUFFIXES) or name.startswith("checkpoint")]
    fix = f"Name one of its entries: {listed(inside, 10)}." if inside else "Check the path."
    raise NotFoundError(
        "no_weights", f"{path} is not a model folder, a DeepSpeed checkpoint or an FSDP checkpoint.", fix, path
    )


def _refuse_option(flag: str, value: str | None, path: Path) -> None:
    if value is not None:
        raise UsageError(f"`{flag}` does not apply to {path}.", "Leave it out.")
