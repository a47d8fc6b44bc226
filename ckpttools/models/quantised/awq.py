"""AWQ in its GEMM layout: 4-bit integers packed along the outputs, with a scale and a zero for each group of inputs."""

from __future__ import annotations

from ckpttools.models.quantised.scheme import INT32, Scheme, Source, group_size, scale_values, turned
from ckpttools.tensors.lazy import LazyTensor
from ckpttools.tensors.packed import BlockScaled, Unpacked

_FIELD_OF_OUTPUT = (0, 4, 1, 5, 2, 6, 3, 7)


def _check(source: Source) -> None:
    settings = source.settings
    layout = str(settings.get("version") or settings.get("checkpoint_format") or settings.get("format") or "gemm")
    if layout.lower() != "gemm" or settings.get("backend") == "llm-awq":
        raise source.unsupported(f"with AWQ in the {'llm-awq' if layout.lower() == 'gemm' else layout} layout")
    if (bits := settings.get("bits", settings.get("w_bit", 4))) != 4:
        raise source.unsupported(f"with AWQ to {bits} bits")
    # MPT, Falcon and BLOOM divide an activation by these, and the plain model has no place for that.
    for name in source.tensors:
        if name.endswith(".scales") and len(source.tensors[name].shape) == 1:
            raise source.unsupported(f"with AWQ and scaled activations ({name})")


def _read(key: str, source: Source) -> tuple[str, LazyTensor]:
    stem = key.removesuffix("qweight")
    words, zeros, scales = source.take(key), source.take(f"{stem}qzeros"), source.take(f"{stem}scales")
    if words.dtype is not INT32 or zeros.dtype is not INT32:
        raise source.unsupported(f"with AWQ in words of {words.dtype}")
    codes, zeros = (turned(Unpacked(packed, 4, _FIELD_OF_OUTPUT)) for packed in (words, zeros))
    settings = {"group_size": source.settings.get("q_group_size")} | source.settings
    block = 1, group_size(settings, codes.shape[1], scales.shape[0])
    return f"{stem}weight", BlockScaled(codes, scale_values(turned(scales)), block, zeros)


AWQ = Scheme(
    "AWQ",
    ("awq",),
    lambda name, _: name.rpartition(".")[2] == "qweight",
    _read,
    check=_check,
    settings_file="quant_config.json",
)
