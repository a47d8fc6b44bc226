"""Loading a DeepSpeed checkpoint into an engine of another precision, with master weights and moments intact."""

from __future__ import annotations

import glob
import os
import sys
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Iterator

from .patching import Call, MisfitError, need
from .session import Session

_FLAT, _SEPARATE, _INNER = "fp32_groups_flat", "fp32_groups", "optimizer_state_dict"


def load_in_any_precision(engine: Any, load: Call, session: Session) -> Any:
    if engine.optimizer is None:
        return load()
    if engine.zero_optimization_stage() == 0:
        return _load_stage0(engine, load, session)
    optimizer = engine.optimizer
    own_scaler, was_dynamic = getattr(optimizer, "loss_scaler", None), getattr(optimizer, "dynamic_loss_scale", False)
    with _finding_shards_of_any_precision(engine, load):
        result = load()
    # The checkpoint's pickled scaler replaces the engine's, which is right only from fp16 to fp16.
    if own_scaler is not None and not (_is_dynamic(own_scaler) and _is_dynamic(optimizer.loss_scaler)):
        optimizer.loss_scaler, optimizer.dynamic_loss_scale, optimizer.overflow = own_scaler, was_dynamic, False
    if session.settings.precision and engine.zero_optimization_stage() < 3 and result[0] is not None:
        _copy_masters_to_model(optimizer)
    return result


@contextmanager
def _finding_shards_of_any_precision(engine: Any, load: Call) -> Iterator[None]:
    """The shards of a bf16 run have a prefix, and older releases look only for the engine's own."""
    prefix, is_bf16 = need(engine, "_get_zero_ckpt_prefix"), _has_bf16_shards(load)
    engine._get_zero_ckpt_prefix = lambda dp_rank, bf16_mode: prefix(dp_rank, is_bf16)
    try:
        yield
    finally:
        del engine._get_zero_ckpt_prefix


def _has_bf16_shards(load: Call) -> bool:
    folder, tag = load.arguments["load_dir"], load.arguments["tag"]
    if tag is None:
        with suppress(OSError), open(os.path.join(folder, "latest"), encoding="utf-8") as latest:
            tag = latest.read().strip()
    return bool(glob.glob(os.path.join(glob.escape(os.path.join(folder, str(tag))), "bf16_*optim_states.pt")))


def _is_dynamic(scaler: Any) -> bool:
    return hasattr(scaler, "last_overflow_iter")


def _copy_masters_to_model(optimizer: Any) -> None:
    """Stages 1 and 2 load the model from its rounded copy."""
    if hasattr(optimizer, "update_lp_params"):
        optimizer.update_lp_params()
        return
    distributed = sys.modules["torch.distributed"]
    for partitions, master, group in zip(
        need(optimizer, "parallel_partitioned_bit16_groups"),
        need(optimizer, "single_partition_of_fp32_groups"),
        need(optimizer, "real_dp_process_group"),
    ):
        own = master.detach().to(partitions[0], copy=True)
        distributed.all_gather([partition.data for partition in partitions], own, group=group)


def _load_stage0(engine: Any, load: Call, session: Session) -> Any:
    """Without ZeRO, each precision wraps the optimizer differently, and saves it in the wrapper's form."""
    optimizer = engine.optimizer
    if type(optimizer).__name__ == "BF16_Optimizer":
        if not _has_bf16_shards(load):
            raise MisfitError("without ZeRO, its bf16 optimizer cannot take the state of another precision")
        return load()
    load_weights, load_optimizer = need(engine, "load_module_state_dict"), optimizer.load_state_dict
    weights: dict[str, Any] = {}

    def keep_weights(*args: Any, **kwargs: Any) -> Any:
        saved: Any = args[0] if args else kwargs.get("checkpoint", kwargs.get("state_dict"))
        weights.update(saved.get("module", saved) or {})
        return load_weights(*args, **kwargs)

    def convert_and_load(saved: Any, *args: Any, **kwargs: Any) -> Any:
        if saved is None:
            raise MisfitError("without ZeRO, the state of its bf16 optimizer cannot move to another precision")
        own = optimizer.state_dict()
        if _form(saved) != _form(own):
            saved = _convert(engine, saved, own, weights)
        elif _INNER in own and not (saved.get("dynamic_loss_scale") and own.get("dynamic_loss_scale")):
            saved = {**own, _INNER: saved[_INNER], _form(own): saved[_form(own)]}
        result = load_optimizer(saved, *args, **kwargs)
        if _INNER in own and session.settings.precision:
            for parameter, master in _pairs(optimizer.fp16_groups, _masters(saved, optimizer.fp16_groups)):
                parameter.data.copy_(master)
        return result

    with ExitStack() as stack:
        stack.callback(vars(engine).pop, "load_module_state_dict")
        stack.callback(vars(optimizer).pop, "load_state_dict")
        vars(engine)["load_module_state_dict"], optimizer.load_state_dict = keep_weights, convert_and_load
        return load()


def _form(state: dict[str, Any]) -> str:
    return next((key for key in (_FLAT, _SEPARATE) if key in state), "plain")


def _pairs(left: Any, right: Any) -> list[tuple[Any, Any]]:
    return [pair for groups in zip(left, right) for pair in zip(*groups)]


def _split(flat: Any, parameters: Any) -> list[Any]:
    pieces = flat.detach().split([parameter.numel() for parameter in parameters])
    return [piece.view(parameter.shape).clone() for piece, parameter in zip(pieces, parameters)]


def _join(tensors: Any) -> Any:
    return sys.modules["torch"].cat([tensor.detach().float().cpu().flatten() for tensor in tensors])


def _masters(saved: dict[str, Any], groups: Any) -> Any:
    if _FLAT in saved:
        return [_split(flat, group) for flat, group in zip(saved[_FLAT], groups)]
    return saved[_SEPARATE]


def _convert(engine: Any, saved: dict[str, Any], own: dict[str, Any], weights: dict[str, Any]) -> Any:
    optimizer = engine.optimizer
    groups = need(optimizer, "fp16_groups") if _INNER in own else [group["params"] for group in optimizer.param_groups]
    if _INNER in saved:
        masters, inner = _masters(saved, groups), saved[_INNER]
    else:
        names = {id(parameter): name for name, parameter in engine.module.named_parameters()}
        masters, inner = [[weights[names[id(parameter)]] for parameter in group] for group in groups], saved
    if _FLAT in saved:
        inner = _state_per_parameter(inner, groups)
    if _FLAT in own:
        return {**own, _INNER: _state_per_group(inner, groups), _FLAT: [_join(group) for group in masters]}
    if _SEPARATE in own:
        return {**own, _INNER: inner, _SEPARATE: masters}
    for parameter, master in _pairs(groups, masters):
        parameter.data.copy_(master.data)
    return inner


def _is_moment(name: str, value: Any) -> bool:
    return name != "step" and hasattr(value, "dim") and value.dim() > 0


def _state_per_parameter(inner: dict[str, Any], groups: Any) -> dict[str, Any]:
    state: dict[int, Any] = {}
    param_groups, first = [], 0
    for saved_group, parameters in zip(inner["param_groups"], groups):
        indices = list(range(first, first + len(parameters)))
        first += len(parameters)
        param_groups.append({**saved_group, "params": indices})
        for name, value in inner["state"].get(saved_group["params"][0], {}).items():
            if _is_moment(name, value):
                pieces = _split(value, parameters)
            else:
                pieces = [value.clone() if hasattr(value, "clone") else value for _ in parameters]
            for index, piece in zip(indices, pieces):
                state.setdefault(index, {})[name] = piece
    return {"state": state, "param_groups": param_groups}


def _state_per_group(inner: dict[str, Any], groups: Any) -> dict[str, Any]:
    state: dict[int, Any] = {}
    for index, (saved_group, parameters) in enumerate(zip(inner["param_groups"], groups)):
        states = [inner["state"].get(key, {}) for key in saved_group["params"]]
        for name, value in max(states, key=len).items():
            if _is_moment(name, value):  # A parameter that never had a gradient has no state.
                value = _join(s[name] if s else value.new_zeros(p.shape) for s, p in zip(states, parameters))
            state.setdefault(index, {})[name] = value
    return {"state": state, "param_groups": [{**g, "params": [i]} for i, g in enumerate(inner["param_groups"])]}
