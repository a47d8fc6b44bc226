"""`ckpt average`."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ckpttools.adapters.verl import refuse_untrained_base
from ckpttools.errors import UsageError
from ckpttools.fixes import UseOption
from ckpttools.health.last_good import last_good_saves
from ckpttools.jobs.job import running
from ckpttools.jobs.options import WriteOptions, excluded_files, hub_options, output_path, output_settings
from ckpttools.jobs.writing import WriteResult, writing
from ckpttools.layouts import ReadOptions
from ckpttools.models.average import averaged
from ckpttools.models.keys import without_keys, without_prefix
from ckpttools.models.trainers.together import alike, all_published
from ckpttools.runs.open import open_model
from ckpttools.storage.address import StrPath

if TYPE_CHECKING:
    from typing_extensions import Unpack


def average(
    sources: StrPath | Sequence[StrPath],
    output: StrPath,
    *,
    weight: Sequence[float] = (),
    last: int | None = None,
    key: str | None = None,
    strip_prefix: str | None = None,
    exclude: Sequence[str] = (),
    **options: Unpack[WriteOptions],
) -> WriteResult:
    """Write the weighted mean of several checkpoints, from their master weights where they have any.

    Args:
        sources: Anything that `convert` reads; or with `last`, one run folder. The last gives the side files.
        output: A folder, or one file if it is named like one.
        weight: One for each checkpoint, oldest first for a run. They are divided by their sum. By default equal.
        last: Take this many of the run's newest good checkpoints.
        key: The one entry to read of each torch file or FSDP checkpoint, such as `state_dict`.
        strip_prefix: A wrapper's prefix, such as `model.`, to take off every key.
        exclude: Shell patterns of keys to leave out.
        **options: See `WriteOptions`.

    Raises:
        CkptError: And then there is no output.
    """
    settings, target = output_settings(options), output_path(output)
    named = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    count, weights = len(named) if last is None else last, list(weight)
    if count < 2 or (last is not None and len(named) != 1):
        fix = UseOption("Name two or more checkpoints, or one run with {}.", "last", "N")
        raise UsageError("There is nothing to average." if count < 2 else "Only one run can be averaged.", fix)
    if weights and (len(weights) != count or not _has_positive_sum(weights)):
        message = f"The weights {weights} do not fit {count} checkpoints."
        raise UsageError(message, "Give one for each, and make their sum positive.")
    with running(average, hub_options(options)) as job, writing(job, target, options) as out:
        places = [job.open(source) for source in named]
        places = places if last is None else last_good_saves(places[0], last, job.log)
        opened = (open_model(place, ReadOptions(key), job.log) for place in places)
        models = [without_prefix(without_keys(model, exclude, job.log), strip_prefix) for model in opened]
        for model in models:
            refuse_untrained_base(model, excluded_files(options))
        whole, models[-1] = models[-1], out.with_side_files(models[-1])
        excluded = whole.parts.keys() - models[-1].parts.keys()
        models = [replace(m, parts={name: p for name, p in m.parts.items() if name not in excluded}) for m in models]
        publish = not settings.is_one_file(target)
        models = all_published(models, job.log) if publish else alike(models, job.log)
        return out.write(averaged(models, weights or [1.0] * count, settings.dtype, job.log, publish=publish))


def _has_positive_sum(weights: Sequence[float]) -> bool:
    """Return False also for a sum that overflows, or that only rounding keeps from zero, as 0.1 + 0.2 - 0.3."""
    size = sum(map(abs, weights))
    return math.isfinite(size) and sum(weights) > 1e-9 * size
