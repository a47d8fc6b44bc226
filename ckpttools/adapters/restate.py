"""Any adapter of a language model in the terms of today's PEFT."""

from __future__ import annotations

from ckpttools.adapters.adapter import Adapter
from ckpttools.adapters.foreign.mlx import MLX, from_mlx, refuse_quantised_base
from ckpttools.adapters.foreign.tinker import from_tinker
from ckpttools.adapters.foreign.unsloth import is_misread_by_peft
from ckpttools.adapters.old_releases import modernised
from ckpttools.errors import UsageError
from ckpttools.fixes import UseOption
from ckpttools.log import Log
from ckpttools.models.config import Config
from ckpttools.tensors.lazy import Tensors


def restated(adapter: Adapter, base: Tensors, config: Config, log: Log) -> Adapter:
    """`base` must have the names and shapes of unquantised weights."""
    refuse_quantised_base(adapter, config)
    adapter = (from_mlx if adapter.config.tool == MLX else from_tinker)(adapter, base, config, log)
    return adapter if adapter.config.tool else modernised(adapter, config, log)


def require_readable_by_peft(adapter: Adapter, base_config: Config) -> None:
    if tool := adapter.config.tool or (is_misread_by_peft(adapter, base_config) and "Unsloth"):
        message = f"{adapter.model.path} is from {tool}, and PEFT does not read it as {tool} does."
        raise UsageError(message, (UseOption("Merge without {}", "verify"), UseOption("and {}.", "use_peft")))
