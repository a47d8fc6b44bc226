"""A folder that holds nothing but the list of its models, such as a diffusers pipeline."""

from __future__ import annotations

from ckpttools.errors import CkptError, NotFoundError
from ckpttools.layouts.hf import ADAPTER, MODEL
from ckpttools.layouts.hf.parts import part_folders, read_parts
from ckpttools.layouts.layout import Examination, Layout, Mending, ReadOptions, Weights
from ckpttools.layouts.mending import mend_other_file
from ckpttools.log import Entry, Log
from ckpttools.models.model import Model, Origin
from ckpttools.models.parts import MODULE_LIST, PIPELINE_INDEX
from ckpttools.storage.catalog import Folder, folder_of
from ckpttools.storage.source import SourceFile
from ckpttools.storage.text import read_json_object


class _Pipeline(Layout):
    name = "pipeline"
    title = "pipeline"
    has_whole_files = False

    def find(self, folder: Folder) -> list[Weights]:
        listing = next((name for name in (PIPELINE_INDEX, MODULE_LIST) if name in folder), None)
        if listing is None or MODEL.find(folder) or ADAPTER.find(folder):
            return []
        if listing == MODULE_LIST and not part_folders(folder):
            return []
        return [Weights(self, folder.path, folder, (folder.path / listing,), folder)]

    def at(self, file: SourceFile) -> Weights | None:
        return next(iter(self.find(folder_of(file))), None) if file.path.name == PIPELINE_INDEX else None

    def read(self, weights: Weights, options: ReadOptions, log: Log) -> Model:
        folder = weights.folder
        if not (parts := read_parts(folder, MODEL, log)):
            message = f"None of the folders that {weights.files[0]} lists holds weights."
            raise NotFoundError("no_weights", message, "Copy or download them again.", folder.path)
        return Model({}, Origin(self.name, folder.path, weights.files, folder, {"parts": list(parts)}), parts=parts)

    def check(self, weights: Weights, found: list[Entry], exam: Examination) -> tuple[list[Entry], Model | None]:
        """Each part is examined as a folder of its own."""
        try:
            if PIPELINE_INDEX in weights.folder:
                read_json_object(weights.folder.file(PIPELINE_INDEX))
        except CkptError as error:
            return [*found, Entry.of(error)], None
        return found, None

    def mend(self, weights: Weights, mending: Mending) -> bool:
        mend_other_file(weights.files[0], mending)
        return False


PIPELINE = _Pipeline()
