"""`ckpt-repair.json`: the record in a folder that lacks something, so that it cannot later pass for whole."""

from __future__ import annotations

import re
from dataclasses import asdict, dataclass, fields

from ckpttools.errors import UnsupportedError
from ckpttools.models.file_roles import LOSS_RECORD, FileRole, file_role
from ckpttools.storage.catalog import Folder
from ckpttools.storage.text import json_bytes, read_json_object

_VERSION = 1
_STATE = re.compile(r"(^|\.)(optim|optimizers?(_\d+)?|(lr_)?scheduler|dataloader|train_state)\.|exp_avg")


@dataclass(frozen=True)
class Losses:
    """Each field lists tensors, or whole files."""

    lost: tuple[str, ...] = ()
    restarted: tuple[str, ...] = ()
    """Optimizer and random state, which training starts afresh."""
    reduced_precision: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.lost or self.restarted or self.reduced_precision)

    def __or__(self, other: Losses) -> Losses:
        pairs = zip(asdict(self).values(), asdict(other).values(), strict=True)
        return Losses(*(tuple(dict.fromkeys(first + second)) for first, second in pairs))

    def to_bytes(self) -> bytes:
        return json_bytes({"version": _VERSION, **asdict(self)})


def is_training_state(name: str) -> bool:
    """Return True for a lost file or entry that is no weight of the model."""
    return file_role(name) is FileRole.STATE or bool(_STATE.search(name))


def read_losses(folder: Folder) -> Losses:
    if LOSS_RECORD not in folder:
        return Losses()
    record, path = read_json_object(folder.file(LOSS_RECORD)), folder.path / LOSS_RECORD
    if record.get("version", _VERSION) != _VERSION:
        message = f"{path} is of version {record['version']!r}, and this ckpt reads version {_VERSION}."
        raise UnsupportedError("record_version", message, "Upgrade ckpttools.", path)
    lists = (record.get(field.name) for field in fields(Losses))
    return Losses(*(tuple(map(str, names)) if isinstance(names, list) else () for names in lists))
