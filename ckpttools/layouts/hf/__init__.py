"""A Hugging Face model folder or adapter folder: one file of weights, or shards with an index."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from ckpttools.errors import CkptError, NotFoundError
from ckpttools.fixes import RunCommand, steps_of
from ckpttools.layouts.hf.files import (
    ADAPTER_FILES,
    INDEX_SUFFIX,
    MODEL_FILES,
    entry_file,
    entry_named_by,
    family_of,
    is_index,
    model_families,
    variant_of,
    weight_files,
)
from ckpttools.layouts.hf.mend import mend_family
from ckpttools.layouts.hf.parts import read_parts
from ckpttools.layouts.hf.read import read_index
from ckpttools.layouts.layout import Examination, Layout, Mending, ReadOptions, Weights, advise_repair
from ckpttools.layouts.single_file import read_single_file
from ckpttools.log import Entry, Log
from ckpttools.models.model import Model
from ckpttools.models.side_files import CONFIG
from ckpttools.storage.catalog import Folder, folder_of
from ckpttools.storage.source import SourceFile


@dataclass(frozen=True)
class _FolderWeights(Weights):
    entry: Path | None = None
    """The file that a loader opens first."""
    families: tuple[str, ...] = ()


class _HuggingFace(Layout):
    title = "Hugging Face"

    def __init__(self, name: str, families: tuple[str, ...], *, is_adapter: bool) -> None:
        self.name = name
        self.is_adapter = is_adapter
        self._families = families

    def find(self, folder: Folder) -> list[Weights]:
        names, families = folder.file_names, self._families
        families = families if self.is_adapter else model_families(names)
        entry = folder.path / name if (name := entry_file(names, families)) else None
        if CONFIG in names and not self.is_adapter and (named := entry_named_by(folder.file)):
            entry = folder.path_named(named, folder.path / CONFIG)
            families = tuple(dict.fromkeys((family_of(named), *families)))
        files = tuple(folder.path / name for name in weight_files(names, families))
        return [_FolderWeights(self, folder.path, folder, files, folder, True, entry, families)] if files else []

    def at(self, file: SourceFile) -> Weights | None:
        if not is_index(file.path.name) or self.is_adapter:
            return None
        folder, family = folder_of(file), family_of(file.path.name)
        return _FolderWeights(self, folder.path, folder, (file.path,), folder, True, file.path, (family,))

    def read(self, weights: Weights, options: ReadOptions, log: Log) -> Model:
        model = self._read_own(weights, log)
        return model if self.is_adapter else replace(model, parts=read_parts(weights.folder, self, log))

    def _read_own(self, weights: Weights, log: Log) -> Model:
        assert isinstance(weights, _FolderWeights)
        folder, entry = weights.folder, weights.entry
        if entry is None:
            message = f"{folder.path} has shards ({weights.files[0].name}) but no index."
            raise NotFoundError("no_weights", message, "Copy the missing file, or check the path.", folder.path)
        if variant := variant_of(family_of(entry.name)):
            log.note(f"Reading the {variant} variant in {folder.path}. An output is named, and loaded, as no variant.")
        if is_index(entry.name):
            model = read_index(entry, folder, log)
        else:
            model = read_single_file(folder.catalog.file(entry), log)
        # mlx-lm writes an index for a single file too.
        if entry.name + INDEX_SUFFIX in folder and any("-of-" in path.name for path in weights.files):
            message = f"{entry} hides the shards beside it; transformers would load it too."
            log.warn(message, "Move the older of the two away.", code="stale_weights", path=entry)
        details = {"format": model.origin.kind}
        model = model.with_origin(kind=self.name, path=folder.path, home=folder, details=details)
        return replace(model, is_adapter=self.is_adapter)

    def leftovers(self, weights: Weights) -> list[Path]:
        assert isinstance(weights, _FolderWeights)
        if weights.entry is None:
            return []
        loaded = weight_files((path.name for path in weights.files), [family_of(weights.entry.name)])
        return [path for path in weights.files if path.name not in loaded]

    def check(self, weights: Weights, found: list[Entry], exam: Examination) -> tuple[list[Entry], Model | None]:
        def repair(sentence: str) -> RunCommand:
            return advise_repair(sentence, exam.folder)

        if any(entry.level == "error" for entry in found):
            if exam.spare is None:
                return found, None
            refill = repair(f"{{}} refills it from the {exam.spare.title} shards.")
            return [entry if entry.code == "non_finite" else replace(entry, fix=refill) for entry in found], None
        log = Log()
        try:
            model = self._read_own(weights, log)
        except CkptError as error:
            entry = Entry.of(error)
            if error.code in ("bad_index", "no_weights", "unsafe_name") or (error.path and is_index(error.path.name)):
                entry = replace(entry, code="bad_index", fix=repair("{} rebuilds the index."))
            elif error.code == "missing_shard":
                entry = replace(entry, fix=(*steps_of(entry.fix), repair("Otherwise {} saves the rest.")))
            return [*found, entry], None
        return found + [entry for entry in log.entries if entry.code == "stale_weights"], model

    def mend(self, weights: Weights, mending: Mending) -> bool:
        assert isinstance(weights, _FolderWeights)
        for family in weights.families:
            mend_family(weights.folder, family, mending)
        return False


MODEL = _HuggingFace("model", MODEL_FILES, is_adapter=False)
ADAPTER = _HuggingFace("adapter", ADAPTER_FILES, is_adapter=True)
