"""What a file or a folder in a checkpoint is for, as far as its name tells."""

from __future__ import annotations

import re
from enum import Enum

from ckpttools.errors import StorageError
from ckpttools.formats.detect import holds_tensors
from ckpttools.storage.catalog import Folder
from ckpttools.storage.retry import is_denied
from ckpttools.storage.source import SourceFile

LOSS_RECORD = "ckpt-repair.json"
TENSOR_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
"""Those of the formats that ckpt reads."""


class FileRole(Enum):
    """Each value is what the user is told of files that are left out for that reason."""

    SIDE = "side files"
    WEIGHTS = "other weights"
    STATE = "training state"
    LOG = "logs"
    HIDDEN = "hidden files"
    OWN = "ckpt's records"


_TENSORS = "|".join(suffix[1:] for suffix in TENSOR_SUFFIXES)
_OTHER_FORMATS = r"distcp|gguf|ggml|onnx|onnx_data|onnx\.data|h5|keras|msgpack|ot|tflite|mlmodel|nemo|pdparams|engine"
_FILE_PATTERNS = (
    (FileRole.HIDDEN, r"\..*|.*\.sagemaker-\w+|.*_\$folder\$"),  # SageMaker and Hadoop leave markers in buckets.
    (FileRole.OWN, rf"{re.escape(LOSS_RECORD)}|.*\.bak\d*"),
    (
        FileRole.STATE,
        r"(optim|optimizer|scheduler|lr_scheduler|scaler|grad_scaler|sampler|rng_state|random_states|dl_state_dict"
        rf"|custom_checkpoint|extra_state|training_args|training_state|data_?loader)([-_.].*)?\.({_TENSORS}|pkl)"
        r"|(trainer|train|training)_state\.json|latest(_universal|_checkpointed_iteration\.txt)?"
        r"|zero_to_(fp32|torch)\.py|__\d+\.metadata",
    ),
    # Some tokenizers keep their vocabulary in a .bin file.
    (FileRole.SIDE, r"(tokenizer|vocab)[^/]*\.bin"),
    (FileRole.WEIGHTS, rf".*\.({_TENSORS}|{_OTHER_FORMATS})(\.index(\.\w+)?\.json|\.tar)?"),
    (
        FileRole.LOG,
        r".*\.(log(\.\d+)?|out|err|wandb)|.*\.tfevents\..*|std(out|err)(\.txt)?"
        r"|(.*[-_])?(log|logs|logging)([-_].*)?\.(txt|jsonl?|csv)",
    ),
)
_FOLDER_PATTERNS = (
    (FileRole.HIDDEN, r"\..*|__pycache__|lost\+found"),
    (FileRole.OWN, r"_ckpt|interrupted-\d+-.*"),
    (
        FileRole.LOG,
        r"(.*[-_])?logs?|runs|wandb|mlruns|mlartifacts|tensorboard|tb|swanlog|aim|comet|neptune|clearml|dvclive|trackio",
    ),
)
_TEXT_SUFFIXES = (".json", ".md", ".py", ".txt", ".jinja", ".yaml", ".yml")
_ALWAYS_TENSORS = re.compile(
    r".*\.safetensors|.*_states\.pt|(pytorch_model|adapter_model)(_fsdp)?(-\d+-of-\d+|_\d+)?\.bin"
    rf"|(optimizer|scheduler|scaler|rng_state|random_states|training_args)(_\d+)?\.({_TENSORS}|pkl)"
)
_FILE_ROLES, _FOLDER_ROLES = (
    [(role, re.compile(pattern, re.DOTALL | re.IGNORECASE)) for role, pattern in table]
    for table in (_FILE_PATTERNS, _FOLDER_PATTERNS)
)


def file_role(name: str) -> FileRole:
    return next((role for role, pattern in _FILE_ROLES if pattern.fullmatch(name)), FileRole.SIDE)


def must_hold_tensors(name: str) -> bool:
    """Return True for a name that trainers give only to torch and safetensors files. Another .bin may be anything."""
    return bool(_ALWAYS_TENSORS.fullmatch(name))


def is_tensor_file(file: SourceFile) -> bool:
    """Return True if the file's name or its first bytes say that it holds weights or training state."""
    name, role = file.path.name, file_role(file.path.name)
    if name.endswith(_TEXT_SUFFIXES) or name.startswith("latest"):
        return name.endswith(TENSOR_SUFFIXES)
    return role in (FileRole.WEIGHTS, FileRole.STATE) or (role is FileRole.SIDE and holds_tensors(file))


def folder_role(name: str) -> FileRole:
    return next((role for role, pattern in _FOLDER_ROLES if pattern.fullmatch(name)), FileRole.SIDE)


def is_ordinary(folder: Folder) -> bool:
    """Return False for a folder that is hidden, ckpt's own, or kept by an experiment tracker."""
    return folder_role(folder.path.name) is FileRole.SIDE


def is_open_to_us(folder: Folder) -> bool:
    """Return False, with a warning, if this user may not list the folder. Any other failure is raised."""
    try:
        folder.names  # noqa: B018
    except StorageError as error:
        if not is_denied(error):
            raise
        folder.catalog.log.warn(f"{error.message} It is passed over.", error.fix, code="unchecked", path=folder.path)
        return False
    return True


def holds_weights(folder: Folder) -> bool:
    """Return True if weights or training state lie in the folder or below it."""
    parts = folder.walk(lambda child: is_ordinary(child) and is_open_to_us(child))
    return any(file_role(name) in (FileRole.WEIGHTS, FileRole.STATE) for part in parts for name in part.file_names)
