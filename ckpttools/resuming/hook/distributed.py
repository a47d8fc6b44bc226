"""torch.distributed, where the script has set it up."""

from __future__ import annotations

import os
import sys
from typing import Any


def distributed() -> Any:
    module: Any = sys.modules.get("torch.distributed")
    return module if hasattr(module, "is_initialized") and module.is_initialized() else None


def rank_and_world_size() -> tuple[int, int]:
    module = distributed()
    return (module.get_rank(), module.get_world_size()) if module else (0, 1)


def from_every_rank(value: Any) -> list[Any]:
    """A collective, so only for a step that the ranks have agreed on."""
    values = [value] * rank_and_world_size()[1]
    if len(values) > 1:
        distributed().all_gather_object(values, value)
    return values


def shared_store() -> Any:
    """Our corner of the store through which the ranks met. Using it involves no device and no other rank."""
    if rank_and_world_size()[1] == 1:
        return None
    # torchrun's store outlives a restart of the ranks.
    prefix = "ckpt-" + os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return distributed().PrefixStore(prefix, distributed().distributed_c10d._get_default_store())
