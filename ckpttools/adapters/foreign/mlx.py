"""mlx-lm's adapters: LoRA, DoRA and full fine-tunes of some layers, all in adapters.safetensors."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from dataclasses import replace

import numpy as np

from ckpttools.adapters.adapter import Adapter
from ckpttools.adapters.config import AdapterConfig
from ckpttools.adapters.foreign.restatement import Factors, Restatement
from ckpttools.errors import NotFoundError, UnsupportedError, UsageError, damaged
from ckpttools.fixes import UseOption
from ckpttools.formats.tree import mapping_of
from ckpttools.log import Log
from ckpttools.models.config import EMBEDDING, Config
from ckpttools.models.model import Model
from ckpttools.models.side_files import ADAPTER_CONFIG
from ckpttools.storage.catalog import Folder
from ckpttools.tensors.axes import reshaped, swapped
from ckpttools.tensors.dtypes import FLOAT32, Array
from ckpttools.tensors.lazy import InMemory, LazyTensor, TensorMap, Tensors, cast
from ckpttools.tensors.matrices import Added, transposed
from ckpttools.tensors.stream import peek
from ckpttools.wording import listed

MLX = "MLX"
MLX_FILE = re.compile(r"(\d+_)?adapters\.safetensors")
"""The last save, or that of one step."""

_PART = re.compile(r"(?P<module>.+)\.(?P<part>lora_a|lora_b|m)")
_EXPERTS = re.compile(r"(?P<layer>.+?)\.(switch_mlp|experts(\.switch_glu)?)\.(?P<matrix>(gate|up|down)_proj|fc[12])")
_EXPERT_ROLES = {"gate_proj": "gate", "up_proj": "up", "down_proj": "down", "fc1": "up", "fc2": "down"}
_OTHER_EMBEDDINGS = re.compile(r".*\.(wpe|\w*embed\w*)\.weight")
# What mlx-lm does to whole tensors as it loads them, by family. It also turns every one-dimensional convolution.
_TRANSPOSED = {"gpt2": re.compile(r".*\.(c_attn|c_proj|c_fc)\.weight")}
_PLUS_ONE = dict.fromkeys(
    ("qwen3_next", "qwen3_5", "qwen3_5_moe"),
    re.compile(r".*(\.input_layernorm|\.post_attention_layernorm|model\.norm|\.[qk]_norm)\.weight"),
)
_SAMPLE_ELEMENTS = 1 << 14


def is_mlx(model: Model) -> bool:
    is_named = any(MLX_FILE.fullmatch(path.name) for path in model.origin.files[:1])
    return any(key.endswith(".lora_a") for key in model.tensors) or (
        is_named and "peft_type" not in model.side_files.json(ADAPTER_CONFIG)
    )


def without_other_steps(model: Model, folder: Folder, log: Log) -> Model:
    """Account for the copies that mlx-lm saves every so many steps beside the file that is read."""
    read = model.origin.files[0]
    if not MLX_FILE.fullmatch(read.name):
        return model
    others = [name for name in folder.file_names if MLX_FILE.fullmatch(name) and name != read.name]
    if others:
        log.note(f"{read} is read, and not {listed(others, 3)} beside it.")
    return model.with_origin(files=(*model.origin.files, *(folder.path / name for name in others)))


def mlx_config(model: Model, lora_alpha: float | None) -> AdapterConfig:
    """Return what the merge needs of mlx-lm's config, which holds every argument of the training."""
    files = model.side_files
    stated, path = files.json(ADAPTER_CONFIG), files.path(ADAPTER_CONFIG) if ADAPTER_CONFIG in files else model.path
    if any(key.endswith((".A", ".B")) for key in model.tensors):
        message = f"{model.path} is an adapter from mlx-vlm, whose releases differ in how they scale it."
        raise UnsupportedError("unsupported", message, "Merge it with the mlx-vlm that trained it.", model.path)
    ranks = [
        t.shape[-1 if len(t.shape) == 3 else 0] for k, t in model.tensors.items() if k.endswith(".lora_b") and t.shape
    ]
    # A tied head shares the embedding's update, because mlx-lm computes it with the embedding's own module.
    fields = {"peft_type": "LORA", "base_model_name_or_path": stated.get("model"), "ensure_weight_tying": True}
    config = AdapterConfig(fields, path, tool=MLX, common_scale=1.0)
    return replace(config, common_scale=_scale(stated, max(ranks[0], 1), lora_alpha, config)) if ranks else config


def _scale(stated: Config, rank: int, lora_alpha: float | None, config: AdapterConfig) -> float:
    settings, path = mapping_of(stated.get("lora_parameters")), config.path
    scale, alpha = settings.get("scale"), settings.get("alpha")
    if scale is not None and not (type(scale) in (int, float) and math.isfinite(scale)):
        raise config.invalid("lora_parameters.scale", "must be a number")
    is_in_doubt = alpha not in (None, rank) and "fine_tune_type" not in stated
    if scale is not None and not is_in_doubt:
        if lora_alpha is not None and not math.isclose(lora_alpha, scale * rank):
            raise UsageError(f"{path} says that the scale was {scale}.", UseOption("Leave out {}.", "lora_alpha"))
        return float(scale)
    if lora_alpha is not None:
        return lora_alpha / rank
    if scale is None:
        message = f"{path} is an MLX adapter with no lora_parameters.scale, and the tensors do not record it."
        fix = UseOption(f"Pass {{}} the training's scale times its rank, {rank}.", "lora_alpha")
        raise NotFoundError("no_adapter_config", message, fix, path)
    message = f"{path} is from an early mlx-lm, and does not show whether that release used its alpha, {alpha}."
    fix = UseOption(
        f"Pass {{}} scale * alpha if it was older than 0.14.2, and otherwise {scale * rank:g}.", "lora_alpha"
    )
    raise UnsupportedError("unsupported", message, fix, path)


def refuse_quantised_base(adapter: Adapter, config: Config) -> None:
    if "bits" in (settings := mapping_of(config.get("quantization"))):
        message = (
            f"The base of {adapter.model.path} is quantised by MLX ({settings['bits']} bits), which ckpt cannot read."
        )
        fix = UseOption("Pass {} the 16-bit model that it was made from, or use `mlx_lm.fuse`.", "base")
        raise UnsupportedError("quantised", message, fix, adapter.model.path)


def from_mlx(adapter: Adapter, base: Tensors, config: Config, log: Log) -> Adapter:
    new = Restatement(adapter, MLX, "`mlx_lm.fuse`", base, config)
    modules: dict[str, TensorMap] = defaultdict(dict)
    # A base that mlx-lm converted has its convolutions turned, and all else as mlx-lm holds it.
    is_converted = any(name.endswith("conv1d.weight") and t.shape[-1] == 1 for name, t in base.items())
    for key, tensor in adapter.model.tensors.items():
        if match := _PART.fullmatch(key):
            modules[match["module"]][match["part"]] = tensor
        else:
            _add_whole(key, tensor, new, is_converted=is_converted)
    for module, parts in modules.items():
        if lacking := {"lora_a", "lora_b"} - parts.keys():
            raise damaged(adapter.model.path, f"has no {module}.{min(lacking)}, though it has the rest of that layer")
        if len(parts["lora_b"].shape) == 3 and "m" not in parts:
            _add_experts(module, parts["lora_a"], parts["lora_b"], new)
        else:
            _add_matrix(module, parts, new)
    scale = adapter.config.common_scale or 0.0
    log.note(f"This is an MLX adapter, merged with scale {scale:g}." if modules else "This is a full MLX fine-tune.")
    return new.adapter(scale)


def _add_matrix(module: str, parts: TensorMap, new: Restatement) -> None:
    name, a, b = new.require(f"{module}.weight"), parts["lora_a"], parts["lora_b"]
    if len(a.shape) != 2 or len(b.shape) != 2:
        raise new.unsupported(f"factors of shapes {list(a.shape)} and {list(b.shape)} for {module}")
    is_embedding = EMBEDDING.fullmatch(name) or (
        _OTHER_EMBEDDINGS.fullmatch(name) and new.base[name].shape == (a.shape[0], b.shape[1])
    )
    # As a linear layer's, an embedding's DoRA magnitudes belong to its rows. In PEFT they belong to its columns.
    new.add_factors(name.removesuffix(".weight"), Factors(b, a) if is_embedding else Factors(b, a).transposed())
    if "m" in parts:
        new.add(name.removesuffix("weight") + "lora_magnitude_vector", parts["m"])


def _add_experts(module: str, a: LazyTensor, b: LazyTensor, new: Restatement) -> None:
    if len(a.shape) == 2 and a.shape[0] == b.shape[0] * b.shape[2]:  # As early releases saved it.
        a = reshaped(a, (b.shape[0], b.shape[2], a.shape[1]))
    if name := new.names.find(f"{module}.weight"):
        new.add_stack(name, new.by_expert(module, a, b))
    elif match := _EXPERTS.fullmatch(module):
        new.add_expert_factors(f"{match['layer']}.experts", _EXPERT_ROLES[match["matrix"]], a, b)
    else:
        raise new.unsupported(f"{module}, a stack of experts that ckpt cannot place")


def _add_whole(key: str, tensor: LazyTensor, new: Restatement, *, is_converted: bool) -> None:
    module, _, kind = key.rpartition(".")
    if not new.names.find(key) and len(tensor.shape) > 1 and (match := _EXPERTS.fullmatch(module)):
        new.add_expert_copies(f"{match['layer']}.experts", _EXPERT_ROLES[match["matrix"]], kind, tensor)
        return
    name = new.require(key)
    old = new.base[name]
    if len(old.shape) == 3 and old.shape != tensor.shape and "conv" in module:
        tensor = swapped(tensor, 1, 2) if len(tensor.shape) == 3 else tensor
    elif (pattern := _TRANSPOSED.get(new.family)) and pattern.fullmatch(name) and _is_gpt2_as_published(new.base):
        tensor = transposed(tensor)
    elif (pattern := _PLUS_ONE.get(new.family)) and pattern.fullmatch(name) and not is_converted:
        tensor = Added(tensor, InMemory(np.array([-1], np.float32), FLOAT32))
    if tensor.shape != old.shape:
        raise new.misshapen(name, tensor.shape)
    if _is_another_tensor(name, tensor, old):
        raise new.misfit(f"its {key} is further from the base's than a fine-tune moves it")
    new.add(name, tensor)


def _is_gpt2_as_published(base: Tensors) -> bool:
    return any(name.endswith("c_attn.weight") and t.shape[0] < t.shape[-1] for name, t in base.items())


@np.errstate(all="ignore")
def _is_another_tensor(name: str, trained: LazyTensor, old: LazyTensor) -> bool:
    """Look for what the table lacks: a matrix that mlx-lm rearranges, or a norm that it shifts by one."""

    def sample(tensor: LazyTensor) -> Array:
        return peek(cast(tensor, FLOAT32), 0, min(tensor.numel, _SAMPLE_ELEMENTS))

    if not (old.numel and old.dtype.is_float and trained.dtype.is_float):
        return False
    before, after = sample(old), sample(trained)
    if len(old.shape) == 2:
        return bool(before.any() and before @ after < 0.5 * np.linalg.norm(before) * np.linalg.norm(after))
    return "norm" in name and bool(abs(np.median(after - before)) > 0.5)
