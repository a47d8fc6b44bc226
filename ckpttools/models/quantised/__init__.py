"""Quantised models. Each scheme is one file and one row of `SCHEMES`."""

from __future__ import annotations

from ckpttools.models.quantised.awq import AWQ
from ckpttools.models.quantised.bitsandbytes import BITSANDBYTES
from ckpttools.models.quantised.compressed_tensors import COMPRESSED_TENSORS
from ckpttools.models.quantised.fp8 import FP8
from ckpttools.models.quantised.gptq import GPTQ
from ckpttools.models.quantised.mxfp4 import MXFP4

SCHEMES = (BITSANDBYTES, FP8, MXFP4, COMPRESSED_TENSORS, GPTQ, AWQ)
