"""`ckpt convert`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ckpttools.jobs.options import WriteOptions, check_options
from ckpttools.jobs.write_model import WriteResult, gather_side_files, write_model
from ckpttools.layouts.key_names import select_keys
from ckpttools.layouts.open import open_checkpoint
from ckpttools.storage.hub import StrPath, local_path
from ckpttools.storage.source import logging_retries
from ckpttools.tensors.dtypes import FLOAT32

if TYPE_CHECKING:
    from typing_extensions import Unpack


def convert(
    source: StrPath,
    output: StrPath,
    *,
    tag: str | None = None,
    key: str | None = None,
    strip_prefix: str | None = None,
    exclude: Sequence[str] = (),
    trust_shards: bool = False,
    **options: Unpack[WriteOptions],
) -> WriteResult:
    """Write the tensors of a file, a model folder, a Hub model or a sharded checkpoint in another form.

    Dtypes stay as they are unless `dtype` is given; ZeRO checkpoints give fp32. Raises `CkptError`, and then leaves
    no output.
    """
    settings = check_options(options)
    target = local_path(output)
    with logging_retries() as retries:
        model = open_checkpoint(source, settings.hub, tag=tag, key=key, trust_shards=trust_shards)
        model = select_keys(model, exclude, strip_prefix)
        if model.kind == "zero" and settings.dtype is None:
            settings = replace(settings, dtype=FLOAT32)
        return write_model(model, gather_side_files(model, target, settings), target, settings, retries)
