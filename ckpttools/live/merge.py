"""The steps of `ckpt merge-lora` that load the whole model: `--verify`, and the merge through PEFT."""

from __future__ import annotations

import gc
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from ckpttools.adapters.draft import Draft
from ckpttools.adapters.embeddings import Rows
from ckpttools.layouts import ReadOptions
from ckpttools.live.loading import load_live, running_libraries
from ckpttools.live.through_peft import merge_through_peft
from ckpttools.live.verify import Reference, measure_live, require_same_logits
from ckpttools.log import Log
from ckpttools.models.config import Config
from ckpttools.models.model import Model
from ckpttools.models.quantised.bitsandbytes import BITSANDBYTES
from ckpttools.models.quantised.dequantise import Dequantised, dequantised
from ckpttools.models.quantised.signs import remove_settings, stated_settings
from ckpttools.models.side_files import CONFIG
from ckpttools.output.commit import Destination
from ckpttools.runs.open import open_model
from ckpttools.storage.address import Url
from ckpttools.storage.catalog import Folder
from ckpttools.storage.text import read_json_object
from ckpttools.tensors.dtypes import FLOAT32, DType
from ckpttools.tensors.lazy import Tensors
from ckpttools.wording import format_size, listed

_OTHER_RELEASES = "Install the releases of PEFT and transformers that trained the adapter"
_NO_VERIFY = f"Nothing was written. {_OTHER_RELEASES}, or merge without `--verify` and `--use-peft`."


@dataclass
class LiveMerge:
    draft: Draft
    base_config: Config
    output: Destination
    dtype: DType
    announce: Callable[[str], None] | None
    _reference: Reference = field(init=False)
    _base_tensors: Tensors | None = field(init=False, default=None)

    def read_base_as(self, stored: Model, plain: Dequantised) -> None:
        """Run on ckpt's dequantised weights. Of the schemes, transformers undoes only bitsandbytes everywhere."""
        if isinstance(stored.path, Url):  # transformers reads only local files, so it is handed the tensors.
            self._base_tensors = plain.model.tensors
        elif plain.scheme is BITSANDBYTES and (settings := stated_settings(stored.side_files.json(CONFIG))):
            self.base_config["quantization_config"] = settings
        elif plain.weights:
            self._base_tensors = plain.model.tensors

    @property
    def _elements(self) -> int:
        return sum(tensor.numel for tensor in set(self.draft.tensors.values()))

    @property
    def _memory(self) -> str:
        return f"about {format_size(self._elements * FLOAT32.itemsize)} of memory for the weights in fp32"

    def explain_merge(self, reason: str) -> None:
        line = f"{reason}, so PEFT merges it, which needs {self._memory}."
        (self.announce or self.draft.log.note)(line)

    def measure(self, rows: Rows | None, *, is_announced: bool) -> None:
        """Run the live adapter before anything is written, so that one which PEFT cannot run costs no write."""
        if self.announce and not is_announced:
            self.announce(f"Verifying loads the model twice in turn, which needs {self._memory}.")
        with running_libraries("Running the live adapter", self.draft.adapter.model.path, _NO_VERIFY):
            live = load_live(self.draft, self.base_config, rows, self._base_tensors)
            self._reference = measure_live(live, self.dtype, rows.newest_ids if rows else range(0))
            del live
        gc.collect()

    def merge(self, rows: Rows | None, stack: ExitStack) -> None:
        self.output.require_space(2 * self._elements * self.dtype.itemsize)
        # The temporary folder's disk is often too small for a model.
        output = self.output.path
        near = None if isinstance(output, Url) else next(above for above in output.resolve().parents if above.is_dir())
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".ckpt-peft-", dir=near)))
        fix = f"{_OTHER_RELEASES}. If PEFT cannot merge its kind, keep it as an adapter."
        with running_libraries("PEFT's merge", self.draft.adapter.model.path, fix):
            merge_through_peft(
                load_live(self.draft, self.base_config, rows, self._base_tensors), self.draft, rows, self.dtype, scratch
            )
        gc.collect()

    def compare(self, staged: Folder) -> dict[str, object]:
        """Compare the new files' logits with the live adapter's, and return the figures. Raises if they differ."""
        output, log = self.output.path, self.draft.log
        with tempfile.TemporaryDirectory() as view:
            for name in staged.names:
                Path(view, name).symlink_to((staged.path / name).resolve())
            if CONFIG not in staged:  # The output has it already.
                kept = self.output.catalog.file(output / CONFIG)
                Path(view, CONFIG).write_bytes(kept.head(kept.size))
            config = read_json_object(staged.catalog.file(Path(view, CONFIG)))
            tensors = None
            if self._base_tensors is not None:  # The output may have kept the base's codes.
                written = open_model(staged.catalog.fresh().folder(Path(view)), ReadOptions(), Log())
                tensors = dequantised(written).model.tensors
                remove_settings(config)
            with running_libraries("Running the merged model", output, _NO_VERIFY):
                difference = require_same_logits(Path(view), config, self._reference, output, tensors)
        outside = self.draft.adapter.outside
        is_verified = not (outside or log.has("unmerged") or log.has("missing"))
        if is_verified:
            device = "GPU" if self._reference.device == "cuda" else "CPU"
            log.note(f"Verified on the {device}: logits match the live adapter's.")
        else:
            unseen = listed(dict.fromkeys(outside)) or "what is missing or left out"
            log.warn(f"The comparison with PEFT cannot vouch for this merge, since PEFT knows nothing of {unseen}.")
        figures = {"logit_difference": difference, "logit_tolerance": self._reference.tolerance}
        return {"verified": is_verified} | {name: float(f"{value:.3g}") for name, value in figures.items()}
