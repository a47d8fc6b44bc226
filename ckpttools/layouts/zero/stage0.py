"""No ZeRO: under fp16 or bf16 the master weights sit in the model file, without names."""

from __future__ import annotations

from ckpttools.errors import MismatchError
from ckpttools.fixes import RunCommand
from ckpttools.formats.tree import mapping_of
from ckpttools.layouts.zero.flat_groups import groups_from_views, require_agreement
from ckpttools.layouts.zero.states import ModelStates
from ckpttools.log import Log
from ckpttools.storage.records import ReadLedger
from ckpttools.tensors.lazy import LazyTensor, TensorMap, cast
from ckpttools.tensors.stream import peek, same_bits, verify
from ckpttools.wording import listed

_SAMPLE_ELEMENTS = 256


def stage0_masters(model: ModelStates, log: Log, *, trust: bool) -> TensorMap:
    """Return the master weights by name. There are none in fp32, where the module is all there is."""
    optimizer = mapping_of(model.entries.get("optimizer"))
    if vectors := _tensors_in(optimizer.get("fp32_groups_flat")):
        groups = groups_from_views([[(model.path, vector)] for vector in vectors], model, slack=0)
        if not trust:
            require_agreement(groups, model.module, model.path)
        return {name: tensor for group in groups for name, tensor in group.tensors().items()}
    return _match_by_value(_tensors_in(optimizer.get("fp32_groups")), model, log)


def _tensors_in(groups: object) -> list[LazyTensor]:
    members = [group if isinstance(group, list) else [group] for group in groups] if isinstance(groups, list) else []
    return [tensor for group in members for tensor in group if isinstance(tensor, LazyTensor)]


def _sample(tensor: LazyTensor, ledger: ReadLedger | None = None) -> object:
    return tensor.dtype, tensor.shape, peek(tensor, 0, min(tensor.numel, _SAMPLE_ELEMENTS), ledger).tobytes()


def _match_by_value(masters: list[LazyTensor], model: ModelStates, log: Log) -> TensorMap:
    """Name each master weight after the module's tensor that it rounds to."""
    if not masters:
        return {}
    copies = {t: name for name, t in reversed(model.module.items()) if t.dtype.is_float}
    by_sample: dict[object, list[LazyTensor]] = {}
    ledger = ReadLedger()
    for copy in dict.fromkeys(t for t in model.module.values() if t in copies):
        by_sample.setdefault(_sample(copy, ledger), []).append(copy)
    dtypes = {copy.dtype for copy in copies}
    named, unsure = {}, []
    for master in masters:
        bucket = next(filter(None, (by_sample.get(_sample(cast(master, d), ledger)) for d in dtypes)), [])
        matches = bucket if len(bucket) < 2 else [c for c in bucket if same_bits(cast(master, c.dtype), c)]
        if not matches:
            verify(ledger)
            raise MismatchError(
                "stale_shard",
                f"A master weight of shape {list(master.shape)} in {model.path} matches no tensor of its module.",
                RunCommand(
                    "The weights were changed after the last step. Take the module's with {}.",
                    "convert",
                    (model.path, "out", "--key", "module"),
                ),
                model.path,
            )
        if len(matches) > 1 and not same_bits(master, cast(matches[0], master.dtype)):
            unsure += [copies[copy] for copy in matches]
        named[copies[matches[0]]] = master
        bucket.remove(matches[0])
    if unsure:
        log.warn(
            f"{listed(dict.fromkeys(unsure))} are equal in half precision, and their master weights have no names, "
            "so these were paired in order. Each is right at least to half precision."
        )
    return named
