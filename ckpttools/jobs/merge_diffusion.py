"""The part of `ckpt merge-lora` that takes the LoRAs of diffusion models."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ckpttools.adapters.diffusion.merge import with_diffusion_loras
from ckpttools.adapters.diffusion.placement import AS_FOLDER
from ckpttools.adapters.diffusion.read import DiffusionLora, is_diffusion_lora
from ckpttools.adapters.open import AdapterSource
from ckpttools.errors import NotFoundError, UnsupportedError, UsageError
from ckpttools.fixes import UseOption
from ckpttools.jobs.merged_card import carded
from ckpttools.jobs.options import output_settings
from ckpttools.jobs.writing import WriteResult, Writing
from ckpttools.storage.address import StrPath
from ckpttools.tensors.low_rank import single_threaded_blas


def are_diffusion_loras(sources: Sequence[AdapterSource]) -> bool:
    """Raises if only some are."""
    paths = {is_diffusion_lora(source): source.weights.path for source in sources}
    if len(paths) > 1:
        message = f"{paths[True]} is a diffusion LoRA and {paths[False]} is not, so they cannot be summed."
        raise UnsupportedError("unsummable", message, "Merge one after the other.", paths[True])
    return True in paths


def merge_diffusion_loras(
    loras: Sequence[DiffusionLora],
    weights: Sequence[float],
    base: StrPath | None,
    out: Writing,
    inapplicable: Mapping[str, object],
) -> WriteResult:
    """`inapplicable` holds the caller's values of the options that are only for PEFT's adapters."""
    path, log = loras[0].path, out.job.log
    if option := next((name for name, value in inapplicable.items() if value), None):
        raise UsageError(f"{path} is a diffusion LoRA.", UseOption("Leave out {}, which is for PEFT's files.", option))
    pass_base = UseOption("Pass {} the folder or Hub id of the diffusers pipeline that it was trained on.", "base")
    if base is None:
        raise NotFoundError("no_base", f"{path} is a diffusion LoRA, which names no base model.", pass_base, path)
    try:
        model = out.whole_model(base, is_base=True)
    except NotFoundError as error:
        if error.code != "no_config":
            raise
        message = f"{path} is a diffusion LoRA, and {base} is not a diffusers folder."
        raise NotFoundError("no_config", message, (pass_base, AS_FOLDER), error.path) from error
    dtype, is_real = output_settings(out.options).dtype, not out.output.dry_run
    with single_threaded_blas():
        merged = with_diffusion_loras(model, loras, weights, dtype, log, measure_rounding=is_real)
        return out.write(carded(merged, model, None, out))
