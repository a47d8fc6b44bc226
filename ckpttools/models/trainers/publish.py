"""A trainer's model as transformers has it. Every tensor is used, and the result fits its config exactly."""

from __future__ import annotations

import math
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckpttools.errors import MismatchError, NotFoundError, UnsupportedError
from ckpttools.fixes import UseOption
from ckpttools.log import Log
from ckpttools.models.config import Config
from ckpttools.models.gather import config_of
from ckpttools.models.model import Model
from ckpttools.models.quantised.signs import remove_settings, stated_settings
from ckpttools.models.side_files import CONFIG
from ckpttools.models.tokenizer import token_count, token_ids
from ckpttools.models.trainers.architecture import EMBEDDING, HEAD, Architecture, shown_by_shapes, wanted_shapes
from ckpttools.models.trainers.configs import read_config, target_of, write_config
from ckpttools.models.trainers.names import under_common_names
from ckpttools.models.trainers.native import Native, RotaryOrder
from ckpttools.models.trainers.targets import TARGETS, Target
from ckpttools.models.trainers.unfuse import unfused, with_norms_plus_one, with_rotary_halves
from ckpttools.tensors.dtypes import FLOAT32
from ckpttools.tensors.lazy import Shape, TensorMap, Tensors, cast
from ckpttools.tensors.matrices import slice_rows
from ckpttools.tensors.stream import same_bits, to_array
from ckpttools.tensors.strided import zeros
from ckpttools.wording import counted, listed

_AS_THEY_ARE = UseOption("{} writes the tensors as the trainer has them.", "names", "state-dict")
_ROUTER_BIAS = "e_score_correction_bias"
_GELUS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")
_USUAL_PADDING_UNIT = 128 * 8
# What torchtitan's code for each family does. Latent attention turns pairs in transformers too.
_ROTARY_BY_FAMILY: dict[str, RotaryOrder] = {
    **dict.fromkeys(("llama", "mistral"), "pairs"),
    **dict.fromkeys(("qwen3", "qwen3_moe", "deepseek_v3"), "halves"),
}


def published(model: Model, log: Log, fallback: Config | None = None) -> Model:
    """Return the model with transformers' tensors and a config. `fallback` is the config for one that has none."""
    if (native := model.native) is None:
        return model
    if native.inexpressible:
        message = f"{model.path} was trained with {listed(native.inexpressible)}, which ckpt cannot put in a config."
        raise UnsupportedError("unsupported", message, _AS_THEY_ARE, model.path)
    tensors = _common(model.tensors, model.path)
    given = config_of(model) or fallback or {}
    config, target = (
        (deepcopy(given), _target(given, model.path)) if given else _new_config(tensors, native, model.path)
    )
    _hold_against_arguments(config, target, native, model.path, log, is_given=bool(given))
    if native.summed_biases and _read(config, target, model.path).parallel_residual:
        tensors = _common({n: native.summed_biases.get(n, t) for n, t in model.tensors.items()}, model.path)
    tensors = _without_padding(tensors, config, native, model, log, is_given=bool(given))
    tensors = _with_settled_head(tensors, config, target, native, log)
    built = _read(config, target, model.path)
    tensors = unfused(tensors, native, built)
    wanted = wanted_shapes(built)
    tensors = _with_settled_router_bias(tensors, wanted, model.path)
    _require_fit(tensors, wanted, model.path, target, is_given=bool(given))
    if built.positions == "rotary" and _rotary_order(native, target, model.path) == "pairs":
        tensors = with_rotary_halves(tensors, built)
    tensors = with_norms_plus_one(tensors) if native.has_norms_minus_one else tensors
    if stated_settings(config):  # DeepSeek V3 is published in fp8, and trained on in bf16.
        log.note("The weights are not quantised, so the config's quantization_config is left out.")
        remove_settings(config)
    log.note(f"{native.trainer}'s tensors take the names and the order of {target.class_name}.", code="renamed")
    if not given:
        fix = UseOption("{} adds them.", "config_from", "MODEL")
        log.note(
            "config.json is written from the training's arguments, which have no tokenizer and no stop token.", fix
        )
    for remark in native.remarks:
        (log.warn if remark.level == "warning" else log.note)(remark.message, remark.fix, code=remark.code)
    in_files = target.in_files({name: tensors[name] for name in wanted}, built)
    return replace(
        model, tensors=in_files, roles={}, native=None, side_files=model.side_files.with_json(CONFIG, config)
    )


def _common(tensors: Tensors, path: Path) -> TensorMap:
    common, unknown = under_common_names(tensors)
    if unknown:
        leave_out = UseOption("If the model does without them, leave them out, as with {}.", "exclude", _glob(unknown))
        message = f"No rule of ckpt places {listed(unknown, 3)} of {path}."
        raise UnsupportedError("unknown_tensor", message, (leave_out, _AS_THEY_ARE), path)
    if len(getattr(common.get(EMBEDDING), "shape", ())) != 2:
        raise MismatchError("missing_weights", f"{path} has no token embedding.", _AS_THEY_ARE, path)
    return common


def _glob(names: list[str]) -> str:
    """Return a pattern for a whole module at the top, such as `mtp.*`, and otherwise the first name."""
    top = names[0].partition(".")[0]
    return f"{top}.*" if top in ("mtp", "value_head", "score", "vision_model") else names[0]


def _target(config: Config, path: Path) -> Target:
    if (target := target_of(config)) is None:
        families = listed(sorted(target.model_type for target in TARGETS), len(TARGETS))
        message = f"The config for {path} is of the family {config.get('model_type')!r}. ckpt has rules for {families}."
        raise UnsupportedError("unsupported", message, _AS_THEY_ARE, path)
    return target


def _new_config(tensors: Tensors, native: Native, path: Path) -> tuple[Config, Target]:
    if not native.is_described:
        message = f"{path} has {native.trainer}'s tensors, and does not record its architecture."
        fix = UseOption("Pass {} a folder, a Hub id or a config.json of the same architecture.", "config_from")
        raise NotFoundError("no_config", message, (fix, _AS_THEY_ARE), path)
    return write_config(Architecture(**{**native.assumed, **shown_by_shapes(tensors), **native.recorded}))


def _read(config: Config, target: Target, path: Path) -> Architecture:
    try:
        return read_config(config, target)
    except (ValueError, TypeError) as error:
        fix = UseOption("Pass {} the config.json that transformers saved for this architecture.", "config_from")
        raise MismatchError("config_mismatch", f"The config for {path} cannot be used: {error}.", fix, path) from error


def _hold_against_arguments(
    config: Config, target: Target, native: Native, path: Path, log: Log, *, is_given: bool
) -> None:
    built = _read(config, target, path)
    differences = {n: value for n, value in native.recorded.items() if not _is_same(value, getattr(built, n))}
    if differences.get("sliding_window", 0) is None and (native.trained_length or math.inf) <= (
        built.sliding_window or 0
    ):
        del differences["sliding_window"]  # No sequence of the training was longer than the window.
    if built.activation in _GELUS and differences.get("activation") in _GELUS:
        config[target.keys["activation"][0]] = trained = differences.pop("activation")
        log.note(f"The training's form of GELU is {trained}, which replaces {built.activation} in config.json.")
    if not differences:
        return
    found = "; ".join(
        f"{target.keys.get(name, (name,))[0]} is {value!r} and not {getattr(built, name)!r}"
        for name, value in differences.items()
    )
    if not is_given:
        message = f"No family that ckpt knows computes as {path} does. Unlike in {target.class_name}, its {found}."
        raise UnsupportedError("unsupported", message, _AS_THEY_ARE, path)
    fix = UseOption("Correct a copy of that config, or leave out {} to have one written.", "config_from")
    raise MismatchError("config_mismatch", f"The config is not that of {path}, whose {found}.", fix, path)


def _is_same(recorded: Any, stated: Any) -> bool:
    if isinstance(recorded, float) and isinstance(stated, int | float):
        return math.isclose(recorded, stated, rel_tol=1e-6)
    return bool(recorded == stated or {str(recorded), str(stated)} in ({"silu", "swish"}, set(_GELUS[1::2])))


def _without_padding(
    tensors: TensorMap, config: Config, native: Native, model: Model, log: Log, *, is_given: bool
) -> TensorMap:
    """Cut the rows that no token has, since they can be sampled. Rows that may be trained tokens stay."""
    rows, stated, tokens = tensors[EMBEDDING].shape[0], config["vocab_size"], token_count(token_ids(model.side_files))
    if tokens > rows:
        message = f"The tokenizer has {tokens:,} tokens, but {model.path} has only {rows:,} rows."
        raise MismatchError("config_mismatch", message, "Use the tokenizer of the training.", model.path)
    size = max(stated if is_given else native.assumed.get("vocab_size", rows), tokens, native.least_vocab_size)
    size = size if 0 <= rows - size < (native.padding_unit or _USUAL_PADDING_UNIT) else rows
    if is_given and size != stated:
        log.warn(
            f"The training had {size:,} rows for tokens, so vocab_size was changed from {stated:,} in config.json. "
            "If it added tokens, the model needs the tokenizer that has them."
        )
    elif not is_given and native.padding_unit != 1 and "vocab_size" not in native.assumed:
        fix = UseOption("{} cuts them.", "config_from", "MODEL")
        log.warn(f"The last of the {rows:,} rows of the vocabulary may be padding, which can be sampled.", fix)
    config["vocab_size"] = size
    if size == rows:
        return tensors
    log.note(f"Cut {counted(rows - size, 'row')} of padding from the vocabulary, which leaves {size:,}.")
    padded = (name for name in (EMBEDDING, HEAD) if name in tensors and tensors[name].shape[0] == rows)
    return tensors | {name: slice_rows(tensors[name], 0, size) for name in padded}


def _with_settled_head(tensors: TensorMap, config: Config, target: Target, native: Native, log: Log) -> TensorMap:
    """Drop the second copy of a tied head. One that is no copy is kept, and untied."""
    if HEAD not in tensors or not config.get(*target.keys["tied_head"]):
        return tensors
    head, embedding = tensors[HEAD], tensors[EMBEDDING]
    if head.shape != embedding.shape:
        return tensors
    if not same_bits(head, cast(embedding, head.dtype)):
        config["tie_word_embeddings"] = False
        log.warn(f"{native.trainer}'s head differs from the embedding, so tie_word_embeddings is now false.")
        return tensors
    return {name: tensor for name, tensor in tensors.items() if name != HEAD}


def _with_settled_router_bias(tensors: TensorMap, wanted: dict[str, Shape], path: Path) -> TensorMap:
    """Add or drop a bias of zeros, which a training may lack or a family have no place for."""
    own, needed = ({name for name in names if name.endswith(_ROUTER_BIAS)} for names in (tensors, wanted))
    if not own:
        return tensors | {name: zeros(FLOAT32, wanted[name][0]) for name in needed}
    if not needed and any(to_array(cast(tensors[name], FLOAT32)).any() for name in own):
        message = f"{path} chooses its experts with a trained bias, for which that family has no place."
        fix = UseOption("{} leaves it out, and some tokens then go to other experts.", "exclude", "*expert_bias*")
        raise UnsupportedError("unsupported", message, fix, path)
    return tensors if needed else {name: tensor for name, tensor in tensors.items() if name not in own}


def _require_fit(tensors: Tensors, wanted: dict[str, Shape], path: Path, target: Target, *, is_given: bool) -> None:
    problems = [
        f"its {name} is {list(tensors[name].shape)} and not {list(shape)}"
        for name, shape in wanted.items()
        if name in tensors and tensors[name].shape != shape
    ][:1]
    if surplus := [name for name in tensors if name not in wanted]:
        problems.append(f"there is no place for its {listed((f'{n} {list(tensors[n].shape)}' for n in surplus), 2)}")
    if lacking := [name for name in wanted if name not in tensors]:
        problems.append(f"it lacks {listed(lacking, 2)}")
    if problems:
        what = "the config" if is_given else f"{target.class_name}, the nearest family"
        other = UseOption("Pass {} the architecture that was trained.", "config_from")
        message = f"{path} does not fit {what}: {'; '.join(problems)}."
        raise MismatchError("config_mismatch", message, (other, _AS_THEY_ARE) if is_given else _AS_THEY_ARE, path)
    if codes := [name for name, tensor in tensors.items() if tensor.dtype.itemsize < 2 or not tensor.dtype.is_float]:
        message = f"{path} holds {listed(codes, 2)} in {tensors[codes[0]].dtype.name}, whose scales ckpt does not read."
        raise UnsupportedError("quantised", message, "Save it again in bf16.", path)


def _rotary_order(native: Native, target: Target, path: Path) -> RotaryOrder:
    if order := native.rotary or _ROTARY_BY_FAMILY.get(target.model_type):
        return order
    message = (
        f"{path} does not record which rows of a head turn together, and {native.trainer} has no {target.model_type}."
    )
    fix = UseOption(
        "If the training used Llama's model code, pass {}, and otherwise `halves`.", "rotary_order", "pairs"
    )
    raise UnsupportedError("ambiguous", message, fix, path)
