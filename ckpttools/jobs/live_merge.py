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
from ckpttools.adapters.live import load_live, running_libraries
from ckpttools.adapters.through_peft import merge_through_peft
from ckpttools.adapters.verify import Reference, measure_live, require_same_logits
from ckpttools.layouts.checkpoint import Checkpoint
from ckpttools.layouts.model_config import Config
from ckpttools.layouts.side_files import CONFIG
from ckpttools.storage.staging import require_space
from ckpttools.storage.text import read_json_object
from ckpttools.tensors.dtypes import FLOAT32, DType
from ckpttools.wording import format_size

_OTHER_RELEASES = "Install the releases of PEFT and transformers that trained the adapter"
_NO_VERIFY = f"Nothing was written. {_OTHER_RELEASES}, or merge without `--verify` and `--use-peft`."


@dataclass
class LiveMerge:
    draft: Draft
    base_config: Config
    output: Path
    dtype: DType
    announce: Callable[[str], None] | None
    _reference: Reference = field(init=False)

    @property
    def _elements(self) -> int:
        return sum(tensor.numel for tensor in set(self.draft.tensors.values()))

    @property
    def _memory(self) -> str:
        return f"about {format_size(self._elements * FLOAT32.itemsize)} of memory for the weights in fp32"

    def explain_merge(self, reason: str) -> None:
        line = f"{reason}, so PEFT merges it, which needs {self._memory}."
        (self.announce or self.draft.notes.append)(line)

    def measure(self, rows: Rows | None, *, is_announced: bool) -> None:
        """Before anything is written, so that an adapter which PEFT cannot run costs no write."""
        if self.announce and not is_announced:
            self.announce(f"Verifying loads the model twice in turn, which needs {self._memory}.")
        with running_libraries("Running the live adapter", self.draft.adapter.checkpoint.path, _NO_VERIFY):
            live = load_live(self.draft, self.base_config, rows)
            self._reference = measure_live(live, self.dtype, rows.newest_ids if rows else range(0))
            del live
        gc.collect()

    def merge(self, rows: Rows | None, stack: ExitStack) -> None:
        require_space(self.output, 2 * self._elements * self.dtype.itemsize)
        # The temporary folder's disk is often too small for a model.
        near = next(folder for folder in self.output.resolve().parents if folder.is_dir())
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".ckpt-peft-", dir=near)))
        fix = f"{_OTHER_RELEASES}. If PEFT cannot merge its kind, keep it as an adapter."
        with running_libraries("PEFT's merge", self.draft.adapter.checkpoint.path, fix):
            merge_through_peft(load_live(self.draft, self.base_config, rows), self.draft, rows, self.dtype, scratch)
        gc.collect()

    def compare(self, staged: Path, merged: Checkpoint) -> None:
        """Raises before the commit, so that a wrong result never appears."""
        with tempfile.TemporaryDirectory() as view:
            # A config that the output has already is not staged.
            for name, path in ({CONFIG: self.output / CONFIG} | {p.name: p for p in staged.iterdir()}).items():
                Path(view, name).symlink_to(path.resolve())
            config = read_json_object(Path(view, CONFIG))
            with running_libraries("Running the merged model", self.output, _NO_VERIFY):
                difference = require_same_logits(Path(view), config, self._reference, self.output)
        tolerance, device = self._reference.tolerance, self._reference.device
        merged.details |= {"logit_difference": float(f"{difference:.3g}"), "logit_tolerance": float(f"{tolerance:.3g}")}
        merged.notes.append(f"Verified on the {'GPU' if device == 'cuda' else 'CPU'}: logits match the live adapter's.")
