"""The steps that the jobs which write a model share, and their result."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from ckpttools.errors import MismatchError, NotFoundError, UsageError
from ckpttools.fixes import RunCommand, UseOption
from ckpttools.jobs.advice import warn_of_misfits
from ckpttools.jobs.job import Job
from ckpttools.jobs.options import WriteOptions, excluded_files, output_settings
from ckpttools.layouts import ReadOptions
from ckpttools.models.borrowed import borrowing_from, config_files, tokenizer_files
from ckpttools.models.card import without_own_card
from ckpttools.models.config import main_dtype
from ckpttools.models.gather import loaded_files, side_files_to_fetch, with_side_files
from ckpttools.models.model import Model
from ckpttools.models.side_files import CONFIG, SideFiles
from ckpttools.models.trainers.publish import published
from ckpttools.output.commit import Destination, claimed
from ckpttools.output.model import write_model
from ckpttools.runs.open import open_model
from ckpttools.storage.address import StrPath
from ckpttools.storage.catalog import Folder, folder_of


@dataclass(frozen=True)
class WriteResult:
    """What a job wrote, or in a dry run would write."""

    output: Path
    source: Path
    """The file or folder whose weights were read."""
    files: dict[str, int]
    """The size of each in bytes, by name."""
    tensor_count: int
    dtype: str | None
    """That of most of the floating-point elements."""
    dry_run: bool
    details: dict[str, object] = field(default_factory=dict)
    """Facts that depend on the job and the source, such as the step."""
    notes: list[str] = field(default_factory=list)
    """Choices that were made on the caller's behalf."""
    warnings: list[str] = field(default_factory=list)
    """Reasons why the output may not be what was wanted."""


@dataclass(frozen=True)
class Writing:
    """A job that has claimed its output."""

    job: Job
    options: WriteOptions
    output: Destination

    def with_side_files(self, model: Model, *, may_override_config: bool = False) -> Model:
        """Add the files beside the model, and then those of `config_from`. An output of one file takes none."""
        path, source = self.output.path, self.options.get("config_from")
        if output_settings(self.options).is_one_file(path):
            if source is not None or self.options.get("eos_token") is not None:
                fix = UseOption(
                    "Give a folder as the output, or leave out {}.", "config_from" if source else "eos_token"
                )
                raise UsageError(f"{path} is one file, so it has no place for a config or a tokenizer.", fix)
            return model
        model = with_side_files(model, path, excluded_files(self.options), self.job.log)
        if (borrowed := self.borrowed_files) is None:
            return model
        is_settled_later = may_override_config and CONFIG in model.side_files
        return borrowing_from(model, borrowed.without(CONFIG) if is_settled_later else borrowed, self.job.log)

    @cached_property
    def borrowed_files(self) -> SideFiles | None:
        """The config and the tokenizer that `config_from` names."""
        source = self.options.get("config_from")
        return None if source is None else config_files(self.job.open(source, side_files_to_fetch, bare_ids=True))

    def tokenizer(self, source: StrPath) -> SideFiles:
        job = replace(self.job, hub=replace(self.job.hub, revision=None))  # A revision belongs to one repository.
        return tokenizer_files(job.open(source, side_files_to_fetch, bare_ids=True))

    def whole_model(self, source: StrPath, *, may_override_config: bool = False, is_base: bool = False) -> Model:
        """Open a model that is to have its config changed, with its side files. A merge's base leaves its card."""
        place = self.job.open(source, bare_ids=True)
        model = open_model(place, ReadOptions(), self.job.log)
        if model.is_adapter:
            fix = RunCommand(
                "Pass the model that it was trained on, or first run {}.", "merge-lora", ("--adapter", source)
            )
            raise MismatchError("not_a_model", f"{model.path} is an adapter, not a whole model.", fix, model.path)
        folder = model.origin.home or folder_of(place)
        model = model if model.origin.home else replace(model, side_files=loaded_files(folder))
        model = without_own_card(model, self.job.log) if is_base else model
        model = published(self.with_side_files(model, may_override_config=may_override_config), self.job.log)
        if CONFIG not in model.side_files and model.tensors:
            fix_config = UseOption("Pass {} a folder or Hub id that has the model's config.", "config_from")
            raise NotFoundError("no_config", f"{folder.path} has no {CONFIG}.", fix_config, folder.path)
        # Some of these are replaced by another tokenizer's, and must not be overwritten either.
        return model.with_origin(files=(*model.origin.files, *(f.path for f in model.side_files.origins.values())))

    def write(self, model: Model, before_commit: Callable[[Folder], dict[str, object]] | None = None) -> WriteResult:
        """Write the model. `before_commit` gets the new files, on a disk; it may raise, or return more details."""
        details, log = dict(model.origin.details), self.job.log

        def check(staged: Folder) -> None:
            details.update(before_commit(staged) if before_commit else {})

        settings = output_settings(self.options)
        if not settings.is_one_file(self.output.path):
            warn_of_misfits(model, self.output, log)
        written = write_model(model, self.output, settings, log, check if before_commit else None)
        dtype = main_dtype(written.tensors)
        return WriteResult(
            self.output.path,
            model.path,
            written.sizes,
            len(written.tensors),
            dtype.name if dtype else None,
            self.output.dry_run,
            details,
            log.notes,
            log.warnings,
        )


@contextmanager
def writing(job: Job, output: Path, options: WriteOptions) -> Iterator[Writing]:
    dry_run, distributed = options.get("dry_run", False), options.get("distributed", False)
    is_one_file = output_settings(options).is_one_file(output)
    with claimed(output, job.disk, dry_run=dry_run, is_one_file=is_one_file, distributed=distributed) as destination:
        yield Writing(job, options, destination)
