"""Finding the component and the weights that each layer of a diffusion LoRA changes."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ckpttools.adapters.diffusion.keys import DENOISER
from ckpttools.adapters.diffusion.original_names import ORIGINAL_NAMES, SWAPPED_HALVES
from ckpttools.adapters.diffusion.read import DiffusionLora, Layer
from ckpttools.errors import CkptError, MismatchError, UnsupportedError
from ckpttools.fixes import Fix, UseOption, steps_of
from ckpttools.models.families.family import Family
from ckpttools.models.families.translation import renamed_for_memory
from ckpttools.models.gather import config_of
from ckpttools.models.model import Model
from ckpttools.models.parts import is_diffusers
from ckpttools.tensors.axes import concatenated
from ckpttools.tensors.lazy import LazyTensor
from ckpttools.tensors.matrices import slice_rows
from ckpttools.wording import listed

WHOLE = ""
"""The name of the only component of a base that is no pipeline."""

AS_FOLDER = "diffusers turns a single-file checkpoint into a folder: `from_single_file(...).save_pretrained(...)`."

_DENOISERS = ("unet", "transformer")
# Before it used PEFT, diffusers kept the factors in attention processors, under names of their own.
_PROCESSOR_NAMES = (
    (r"\.(to_[qkv]|to_out|add_[kv]_proj)(\.0)?$", r".processor.\1"),
    (r"\.self_attn\.([qkv]|out)_proj$", r".self_attn.to_\1"),
)


def by_component(lora: DiffusionLora, base: Model) -> dict[str, list[Layer]]:
    """Group the layers by the part of the base that they belong to."""
    named: dict[str, list[Layer]] = defaultdict(list)
    for layer in lora.layers:
        named[layer.component].append(layer)
    grouped: dict[str, list[Layer]] = defaultdict(list)
    # A lone text encoder shows only by its folder's name which one it is.
    wanted = [base.path.name] if base.path.name in named else list(named)
    for component, layers in named.items():
        if part := _part_for(component, lora, base):
            grouped[part] += layers
        elif component in wanted and _is_of_kind(component, base) and not grouped:
            grouped[WHOLE] = layers
        else:
            first = layers[0]
            without = UseOption("To merge without those layers, add {}.", "exclude", _prefix(first) + "*")
            if not any(_is_of_kind(other, base) or _part_for(other, lora, base) for other in named):
                evidence = f"it is a diffusion LoRA, with layers such as {first.name}"
                raise _wrong_base(lora, base.path, evidence, AS_FOLDER)
            raise _wrong_base(lora, base.path, f"the base has no component for {first.name}", without)
    return grouped


def _prefix(layer: Layer) -> str:
    return layer.name.removesuffix(layer.module) or layer.name


def _is_of_kind(component: str, base: Model) -> bool:
    return bool(base.tensors) and is_diffusers(config_of(base)) != component.startswith("text_encoder")


def _part_for(component: str, lora: DiffusionLora, base: Model) -> str | None:
    if component in (DENOISER, *_DENOISERS):
        found = [name for name in base.parts if name.removesuffix("_2") in _DENOISERS]
        if found[1:]:  # Wan 2.2 has one for each range of noise, and the LoRAs of both have the same keys.
            message = f"{base.path} has {listed(found)}, and {lora.path} does not say which it was trained on."
            raise UnsupportedError("ambiguous", message, UseOption("Pass that one's folder as {}.", "base"), lora.path)
        return next((name for name in found if component in (DENOISER, name)), None)
    # kohya and ComfyUI count T5 as the third encoder, also where it is the second.
    if component == "text_encoder_3" and component not in base.parts:
        component = "text_encoder_2"
    return component if component in base.parts else None


class Modules:
    """The modules of one component, under each name that a LoRA may give them."""

    def __init__(self, model: Model) -> None:
        self._model, config = model, config_of(model)
        self._class_name = str(config.get("_class_name"))
        self._has_original_names = self._class_name in ORIGINAL_NAMES or not is_diffusers(config)
        weights = [name for name, t in model.tensors.items() if name.endswith(".weight") and len(t.shape) > 1]
        modules = {name.removesuffix(".weight") for name in weights}
        self._named: dict[str, set[tuple[str, ...]]] = defaultdict(set)
        in_memory = {} if is_diffusers(config) else renamed_for_memory(weights, Family(config))
        for weight in weights:
            for name in {weight, in_memory.get(weight, weight)}:
                for spelling in _spellings(name.removesuffix(".weight")):
                    self._named[_flat(spelling)].add((weight.removesuffix(".weight"),))
        if self._class_name in ORIGINAL_NAMES:
            for name, pieces in ORIGINAL_NAMES[self._class_name](modules):
                if modules.issuperset(pieces):
                    self._named[_flat(name)].add(pieces)

    def place(self, layer: Layer, lora: DiffusionLora) -> Iterator[tuple[str, Layer]]:
        """Yield each module that the layer changes, with the layer cut down to that module's rows."""
        name = _flat(layer.module)
        if len(found := self._named.get(name, set())) != 1:
            raise self._unplaced(layer, lora, is_ambiguous=bool(found))
        (modules,) = found
        shapes = [self._model.tensors[f"{module}.weight"].shape for module in modules]
        rows = sum(shape[0] for shape in shapes)
        if rows != layer.up.shape[0] or any(_inputs(shape) != _inputs(layer.down.shape) for shape in shapes):
            wanted, have = [layer.up.shape[0], *layer.down.shape[1:]], [rows, *shapes[0][1:]]
            evidence = f"{layer.name} needs a weight of shape {wanted}, but the base's is {have}"
            raise _wrong_base(lora, self._model.path, evidence)
        first = 0
        for module, (count, *_) in zip(modules, shapes, strict=True):
            runs = [(first, count)]
            if name in map(_flat, SWAPPED_HALVES):
                runs = [(count // 2, count - count // 2), (0, count // 2)]
            magnitude, bias = (tensor and _rows(tensor, runs) for tensor in (layer.magnitude, layer.bias))
            yield module, replace(layer, up=_rows(layer.up, runs), magnitude=magnitude, bias=bias)
            first += count

    def _unplaced(self, layer: Layer, lora: DiffusionLora, *, is_ambiguous: bool) -> CkptError:
        if is_ambiguous:
            message = f"{layer.name} of {lora.path} may stand for several modules of {self._model.path}."
        elif layer.component == DENOISER and not self._has_original_names:
            message = (
                f"{lora.path} has {layer.name}, which {self._model.path} lacks. Either it is for another model, or it "
                f"has the names of the original code, which ckpt does not know for {self._class_name}."
            )
        else:
            return _wrong_base(lora, self._model.path, f"it changes {layer.name}, which the base does not have")
        fix = "Load it with `load_lora_weights` of diffusers, and merge it with `fuse_lora`."
        return UnsupportedError("unsupported", message, fix, lora.path)


def _spellings(module: str) -> set[str]:
    # transformers 4 has CLIP's text model one level further down than transformers 5.
    bare = module.removeprefix("text_model.")
    names = {module, bare, f"text_model.{bare}"}
    return names | {re.sub(pattern, old, name) for name in names for pattern, old in _PROCESSOR_NAMES}


def _flat(module: str) -> str:
    """kohya writes each dot as an underscore."""
    return module.replace(".", "_")


def _inputs(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A linear layer and a 1x1 convolution compute the same, and UNets have one or the other in the same place."""
    return shape[1:2] if set(shape[2:]) <= {1} else shape[1:]


def _rows(tensor: LazyTensor, runs: list[tuple[int, int]]) -> LazyTensor:
    pieces = [slice_rows(tensor, first, count) for first, count in runs]
    return concatenated(pieces, 0) if pieces[1:] else pieces[0]


def _wrong_base(lora: DiffusionLora, base: Path, evidence: str, other_fix: Fix = ()) -> MismatchError:
    fix = (UseOption("Pass {} the whole diffusers pipeline that it was trained on.", "base"), *steps_of(other_fix))
    return MismatchError("wrong_base", f"The adapter in {lora.path} does not fit {base}: {evidence}.", fix, base)
