"""A loop that saves its whole state with torch.distributed.checkpoint."""

from __future__ import annotations

import re

from ckpttools.layouts import Weights
from ckpttools.runs.framework import Framework
from ckpttools.storage.catalog import Folder


class _DcpLoop(Framework):
    name = "dcp"
    title = "torch.distributed.checkpoint"

    def wrote(self, folder: Folder, weights: list[Weights]) -> bool:
        is_own = any(w.layout.is_training_state and w.path == folder.path for w in weights)
        # A folder named for the model or the optimizer is only a part of a save.
        return is_own and not re.search("model|optim", folder.catalog.real_path(folder.path).name)


DCP_LOOP = _DcpLoop()
