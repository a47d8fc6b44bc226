"""A quantised model as the floating-point one that it computes with."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ckpttools.errors import MismatchError, UnsupportedError, damaged
from ckpttools.fixes import UseOption
from ckpttools.log import Log
from ckpttools.models.config import Config, is_conv1d, main_dtype, text_config
from ckpttools.models.gather import config_of
from ckpttools.models.model import Model
from ckpttools.models.quantised import SCHEMES
from ckpttools.models.quantised.scheme import Scheme, Source, turned, unsupported
from ckpttools.models.quantised.signs import (
    CACHE_SCALE,
    is_scale_or_packed,
    module_and_leaf,
    quantised_modules,
    remove_settings,
    stated_settings,
)
from ckpttools.models.side_files import CONFIG
from ckpttools.storage.text import read_json_object
from ckpttools.tensors.dtypes import BFLOAT16, FLOAT32, Array, DType
from ckpttools.tensors.lazy import LazyTensor, TensorMap, Tensors, Workspace, cast
from ckpttools.tensors.stream import to_array
from ckpttools.wording import counted, listed

_MODELOPT_FILE = "hf_quant_config.json"
SETTINGS_FILES = (*(scheme.settings_file for scheme in SCHEMES if scheme.settings_file), _MODELOPT_FILE)


class Unrounded(LazyTensor):
    """Dequantised values in float32, which are written as `usual` unless another dtype is asked for."""

    __slots__ = ("base", "usual")

    def __init__(self, base: LazyTensor, usual: DType) -> None:
        super().__init__(FLOAT32, base.shape)
        self.base, self.usual = base, usual

    def read_into(self, start: int, out: Array, workspace: Workspace) -> None:
        self.base.read_into(start, out, workspace)


def in_usual_dtypes(tensors: Tensors) -> TensorMap:
    return {name: cast(t, t.usual) if isinstance(t, Unrounded) else t for name, t in tensors.items()}


@dataclass(frozen=True)
class Dequantised:
    model: Model
    """With plain weights, and no word of the scheme in its side files."""
    scheme: Scheme | None = None
    weights: Sequence[str] = ()
    """The names of the weights that were quantised."""
    parts: TensorMap = field(default_factory=dict)
    """The stored tensors that `model` no longer has."""
    unused: Sequence[str] = ()
    """Those of `parts` that no weight depends on."""
    unscaled: Sequence[str] = ()
    """Float8 tensors and integer weights of which neither scales nor a config say anything. They are as they were."""

    def report(self, subject: str, log: Log) -> None:
        if self.scheme and self.weights:
            log.note(f"{subject} is quantised ({self.scheme.title}); the output holds its dequantised weights.")
        elif self.scheme:
            log.note(f"The config names {self.scheme.title}, but no weight is quantised, so the output's does not.")
        if self.unused:
            count = counted(len(self.unused), "tensor")
            log.note(f"Left out {count} that only the quantised model needs: {listed(self.unused, 2)}.")


def dequantised(model: Model) -> Dequantised:
    """Return the model with lazy plain weights. Raises if it is quantised in a way that is not known exactly."""
    config, modules = config_of(model), quantised_modules(model.tensors)
    if not modules and not stated_settings(config):
        return Dequantised(model)
    settings = stated_settings(config) or _settings_beside(model)
    scheme, source = _scheme(model, settings), Source(dict(model.tensors), settings, model.path)
    weights = _read_weights(scheme, source) if scheme else {}
    unused = _unused(scheme, weights, source, config) if scheme else []
    rest = source.tensors
    for name in unused:
        del rest[name]
    unscaled = _require_nothing_left(rest, weights, scheme, source)
    usual = main_dtype({name: t for name, t in rest.items() if name.endswith("weight")}) or BFLOAT16
    placed = {}
    for mark, (name, values) in weights.items():
        values = turned(values) if scheme and scheme.turns_conv1d and is_conv1d(name, config) else values
        placed[mark] = name, Unrounded(values, usual) if values.dtype is FLOAT32 else values
    pairs = (placed.get(name) or (name, rest[name]) for name in model.tensors if name in placed or name in rest)
    remove_settings(config)
    files = model.side_files.without(*SETTINGS_FILES)
    # A model that has no side files would get its old config from its home.
    files = files.with_json(CONFIG, config) if config else files
    return Dequantised(
        replace(model, tensors=dict(pairs), side_files=files),
        scheme,
        [name for name, _ in weights.values()],
        {name: tensor for name, tensor in model.tensors.items() if name not in rest},
        unused,
        unscaled,
    )


def for_casting(model: Model, whole: Model, log: Log) -> Model:
    """Return the model with plain weights, for an output in another dtype. `whole` is it before keys were left out."""
    if model.origin.dtype and quantised_modules(model.tensors):
        return model  # A training's own state. The writer leaves its codes and scales as they are.
    remaining = set(model.tensors.values())
    for module, names in quantised_modules(whole.tensors).items():
        if 0 < len(lost := [name for name in names if whole.tensors[name] not in remaining]) < len(names):
            message = f"{module} of {model.path} is quantised, and cannot be dequantised without {listed(lost)}."
            raise MismatchError("quantised", message, UseOption("Give {} all of it or none.", "exclude"), model.path)
    result = dequantised(model)
    result.report(str(model.path), log)
    if result.unscaled:
        log.warn(f"No scales were found for {listed(result.unscaled, 3)}, so the dtype stays as it is there.")
    return result.model


def note_stored_form(model: Model, verb: str, log: Log) -> None:
    """Say, if the model is quantised, that a job which `verb` its tensors sees codes and scales, and not weights."""
    modules = quantised_modules(model.tensors)
    if any(is_scale_or_packed(name) for names in modules.values() for name in names):
        method = stated_settings(config_of(model)).get("quant_method")
        log.note(
            f"{model.path} is quantised{f' ({method})' if method else ''}, and this {verb} its codes and scales. "
            "`ckpt convert --dtype fp32` turns them into weights."
        )


def _settings_beside(model: Model) -> Config:
    """Return the settings from a library's own file, which older models have in place of `quantization_config`."""
    methods = {s.settings_file: s.methods[0] for s in SCHEMES if s.settings_file} | {_MODELOPT_FILE: "modelopt"}
    for name, method in methods.items():
        if (home := model.origin.home) and name in home:
            return {"quant_method": method} | read_json_object(home.file(name))
    return {}


def _scheme(model: Model, settings: Config) -> Scheme | None:
    if not settings:
        tensors = dict(model.tensors)
        return next((s for s in SCHEMES if not s.needs_settings and any(s.marks(n, tensors) for n in tensors)), None)
    # Neither early transformers nor MLX names the method.
    is_mlx = {"bits", "group_size"} <= settings.keys()
    method = str(settings.get("quant_method") or ("MLX" if is_mlx else "bitsandbytes"))
    if scheme := next((s for s in SCHEMES if method.lower().replace("_", "-") in s.methods), None):
        return scheme
    raise unsupported(model.path, f"with {method}")


def _read_weights(scheme: Scheme, source: Source) -> dict[str, tuple[str, LazyTensor]]:
    """Return each weight's name and values, by the name that marks it."""
    scheme.check(source)
    weights = {}
    for mark in [name for name in source.tensors if scheme.marks(name, source.tensors)]:
        try:
            weights[mark] = scheme.read(mark, source)
        except (ValueError, TypeError, LookupError, ZeroDivisionError) as error:
            cause = error if isinstance(error, ValueError) else repr(error)
            raise damaged(source.path, f"has an incomplete {scheme.title} state at {mark}: {cause}") from error
    return weights


def _unused(scheme: Scheme, weights: dict[str, tuple[str, LazyTensor]], source: Source, config: Config) -> list[str]:
    """Return the scales of activations, and the biases that AutoGPTQ gives to layers that have none."""
    if pattern := scheme.for_activations:
        has_cache = bool(source.settings.get("kv_cache_scheme"))
        return [
            name
            for name, tensor in source.tensors.items()
            if pattern.search(name) or (CACHE_SCALE.search(name) and (has_cache or tensor.numel == 1))
        ]
    biases = [name.removesuffix("weight") + "bias" for name, _ in weights.values()]
    is_biased = any("bias" in key and value is True for key, value in text_config(config).items())
    if scheme.adds_biases and not is_biased and set(biases) == {n for n in source.tensors if n.endswith(".bias")}:
        return [name for name in biases if not to_array(cast(source.tensors[name], FLOAT32)).any()]
    return []


def _require_nothing_left(
    rest: Tensors, weights: dict[str, tuple[str, LazyTensor]], scheme: Scheme | None, source: Source
) -> list[str]:
    """Raise if a code or a scale is unexplained. Returns the codes that may be plain values, having no scales."""
    layers = {module_and_leaf(name)[0] for name, _ in weights.values() if module_and_leaf(name)[1] == "weight"}
    odd = [name for name in rest if module_and_leaf(name)[0] in layers and not name.endswith("bias")]
    unscaled = []
    for names in quantised_modules(rest).values():
        is_bare = not any(is_scale_or_packed(name) for name in names)
        if is_bare and not (source.settings or weights):
            unscaled += names
        else:
            odd += names
    if not odd:
        return unscaled
    if source.settings and scheme:
        raise source.unsupported(f"with {scheme.title} in a variant that leaves {listed(odd, 3)} unexplained")
    message = f"{source.path} is quantised ({listed(odd, 3)}), and no config.json says how."
    fix = ("Name the whole model's folder, with its config.json.", UseOption("Or leave out {}.", "dtype"))
    raise UnsupportedError("quantised", message, fix, source.path)
