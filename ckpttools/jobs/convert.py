"""`ckpt convert`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ckpttools.errors import DamagedError
from ckpttools.jobs.advice import advise
from ckpttools.jobs.options import WriteOptions, check_options, output_path
from ckpttools.jobs.write_model import WriteResult, gather_side_files, write_model
from ckpttools.layouts.key_names import placeholder_names, select_keys
from ckpttools.layouts.open import open_checkpoint
from ckpttools.storage.hub import StrPath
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
    target = output_path(output)
    with logging_retries() as retries:
        model = open_checkpoint(source, settings.hub, tag=tag, key=key, trust_shards=trust_shards)
        model = select_keys(model, exclude, strip_prefix)
        if model.kind == "zero" and settings.dtype is None:
            settings = replace(settings, dtype=FLOAT32)
        if empty := placeholder_names(model.tensors):
            message = f"{model.path} holds empty ZeRO-3 placeholders, such as {empty[0]!r}, instead of weights."
            fix = "The weights are in the checkpoint's shards: run `ckpt zero-to-fp32` on the folder that has `latest`."
            raise DamagedError("placeholders", message, fix, model.path)
        side_files = gather_side_files(model, target, settings)
        if model.kind in ("zero", "dcp"):
            advise(model, side_files, target, is_stripped=strip_prefix is not None)
        return write_model(model, side_files, target, settings, retries)
