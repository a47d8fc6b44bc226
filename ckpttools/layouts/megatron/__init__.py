"""Megatron's two layouts: `torch_dist`, which is DCP, and a folder of torch files for each model-parallel rank."""

from ckpttools.layouts.megatron.dist import MEGATRON_DIST
from ckpttools.layouts.megatron.ranks import MEGATRON_RANKS

__all__ = ["MEGATRON_DIST", "MEGATRON_RANKS"]
