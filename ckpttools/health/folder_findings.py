"""What is wrong with one folder: a model, an adapter or a checkpoint. Each file first, then how they fit together."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from ckpttools.errors import CkptError, UnsupportedError
from ckpttools.formats.detect import detect_format
from ckpttools.health.advice import repair_command, rescue_advice
from ckpttools.health.dcp_findings import dcp_findings
from ckpttools.health.file_findings import examine_file
from ckpttools.health.loss_record import recorded_losses
from ckpttools.health.loss_scale import LossScale, loss_scale_in
from ckpttools.health.report import Finding, errors_in
from ckpttools.health.scan import Advance
from ckpttools.health.second_copy import as_saved_beside, disagreeing
from ckpttools.layouts.checkpoint import Checkpoint
from ckpttools.layouts.dcp import dcp_folders
from ckpttools.layouts.key_names import placeholder_names
from ckpttools.layouts.model_config import embedding_name, text_config
from ckpttools.layouts.model_folder import ADAPTER_FILES, MODEL_FILES, read_model_folder, weight_files
from ckpttools.layouts.side_files import ADAPTER_CONFIG, CONFIG, read_side_files
from ckpttools.layouts.tokenizer import token_ids
from ckpttools.layouts.zero.files import is_shard_name, list_tag
from ckpttools.layouts.zero.locate import Located, read_latest, tags_in
from ckpttools.layouts.zero.read import read_zero
from ckpttools.layouts.zero.states import release
from ckpttools.storage.hub import with_own_name
from ckpttools.storage.source import SourceFile, list_folder
from ckpttools.storage.text import read_json_object
from ckpttools.tensors.dtypes import all_finite
from ckpttools.tensors.lazy import TensorMap
from ckpttools.tensors.stream import blocks, peek
from ckpttools.wording import command, counted, listed

TENSOR_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")


@dataclass
class FolderState:
    findings: list[Finding] = field(default_factory=list)
    loss_scale: LossScale | None = None
    world_size: int | None = None


def tensor_files(folder: Path, tag_folder: Path | None) -> list[Path]:
    if not folder.is_dir():
        return [folder] if os.path.lexists(folder) else []
    paths = list_folder(folder) + (list_folder(tag_folder) if tag_folder and tag_folder != folder else [])
    return [path for path in paths if not path.is_dir() and is_checked(path)]


def is_checked(path: Path) -> bool:
    """Whether doctor and repair look inside. A .bin or .pt beside a model may be anything, such as OpenVINO's."""
    if path.name.startswith(".") or not (path.suffix in TENSOR_SUFFIXES or path.name.startswith("random_states_")):
        return False
    known = ("optimizer", "scheduler", "scaler", "rng_state", "random_states", "training_args")
    is_weights = path.suffix == ".safetensors" or bool(weight_files([path.name], MODEL_FILES + ADAPTER_FILES))
    try:
        return (
            is_weights
            or is_shard_name(path.name)
            or path.name.startswith(known)
            or bool(detect_format(SourceFile(path)))
        )
    except CkptError as error:
        return not isinstance(error, UnsupportedError)


def examine_folder(folder: Path, tag_folder: Path | None, *, quick: bool, advance: Advance | None) -> FolderState:
    """`folder` may also be one file."""
    state = FolderState()
    for path in tensor_files(folder, tag_folder):
        survey, findings = examine_file(path, folder, quick=quick, advance=advance)
        state.findings += [f for f in findings if path == folder or f.code != "unsupported"]
        if survey is not None and survey.is_sound:
            state.loss_scale = state.loss_scale or loss_scale_in(survey.tree)
        if survey is not None and path == folder:
            state.findings += _placeholders(survey.tensors, path, folder, has_shards=False)
    if not folder.is_dir():
        return state
    state.findings += [*_broken_json(folder), *recorded_losses(folder)]
    for dcp in dcp_folders(folder):
        state.findings += dcp_findings(dcp, quick=quick, advance=advance)
    shards = None if tag_folder is None else _examine_zero(state, folder, tag_folder, quick)
    has_shards = tag_folder is not None or bool(tags_in(folder))
    names = [path.name for path in list_folder(folder)]
    for families in (MODEL_FILES, ADAPTER_FILES):
        if own := weight_files(names, families):
            damaged = [finding for finding in errors_in(state.findings) if finding.file and finding.file.name in own]
            if not damaged:
                state.findings += _model_findings(folder, families, has_shards, None if quick else shards)
            elif has_shards:
                is_mendable = [f for f in damaged if f.code != "non_finite" or shards is not None]
                fix = f"{repair_command(folder)} refills it from the ZeRO shards."
                state.findings = [replace(f, fix=fix) if f in is_mendable else f for f in state.findings]
    state.findings = list(dict.fromkeys(state.findings))
    return state


def _broken_json(folder: Path) -> Iterator[Finding]:
    for name in (CONFIG, ADAPTER_CONFIG, "generation_config.json", "tokenizer_config.json", "trainer_state.json"):
        if os.path.lexists(folder / name):
            try:
                read_json_object(folder / name)
            except CkptError as error:
                yield Finding.of(error)


def _examine_zero(state: FolderState, folder: Path, tag_folder: Path, quick: bool) -> Checkpoint | None:
    """Returns the shards' weights if all is well with them."""
    in_shards = [f for f in errors_in(state.findings) if f.file is not None and f.file.parent == tag_folder]
    if folder != tag_folder:
        state.findings += latest_findings(folder, [tag_folder.name], tag_folder.name)
    if any(finding.code != "non_finite" for finding in in_shards):
        state.findings = [_with_module_rescue(f, folder) if f in in_shards else f for f in state.findings]
        return None
    try:
        checkpoint = read_zero(Located(tag_folder, folder))
    except UnsupportedError as error:
        message = f"The shards were checked one by one, but not against each other. {error.message}"
        state.findings.append(Finding("unchecked", "warning", error.path, message, error.fix))
        return None
    except CkptError as error:
        state.findings.append(_with_module_rescue(Finding.of(error), folder))
        return None
    state.world_size = size if isinstance(size := checkpoint.details["world_size"], int) else None
    if checkpoint.details["stage"] == 3:
        state.findings += _missing_model_files(tag_folder)
        is_old = release(checkpoint.details["deepspeed_version"]) < (0, 9)
        # Those releases left arbitrary bytes in their padding.
        if in_shards and is_old and not quick and _is_finite(checkpoint.tensors):
            state.findings = [f for f in state.findings if not (f in in_shards and "optim_states" in str(f.file))]
    return None if in_shards else checkpoint


def _with_module_rescue(finding: Finding, folder: Path) -> Finding:
    advice = (
        None if finding.code == "non_finite" or "ckpt repair" in finding.fix else rescue_advice(finding.file, folder)
    )
    return replace(finding, fix=f"{finding.fix} {advice}") if advice else finding


def _missing_model_files(tag_folder: Path) -> Iterator[Finding]:
    for files in list_tag(tag_folder).mp_ranks.values():
        for rank in sorted(files.optimizer.keys() - files.model.keys())[:3]:
            path = files.model_path(rank, stage3=True)
            fix = (
                f"Copy it from that rank's node. The weights are whole: {command('ckpt', 'zero-to-fp32', tag_folder)}."
            )
            yield Finding("missing_rank", "error", path, f"{path} is missing, and resuming needs it.", fix)


def _is_finite(tensors: TensorMap) -> bool:
    return all(all_finite(peek(t, *block), t.dtype) for t in tensors.values() for block in blocks(t))


def latest_findings(folder: Path, tags: list[str], best: str | None) -> Iterator[Finding]:
    """`tags` are the ones that `latest` may rightly name."""
    path = folder / "latest"
    fix = (
        f"Write {best} into it, or make a corrected copy with {repair_command(folder)}." if best else "Use another run."
    )
    try:
        named = read_latest(folder)
    except CkptError as error:
        yield Finding("wrong_latest", "error", path, error.message, fix)
        return
    if named is None:
        message = f"{path} is missing or empty, so DeepSpeed would silently start from step 0."
        yield Finding("wrong_latest", "warning", path, message, fix)
    elif named not in tags:
        problem = (
            "a bad checkpoint" if (folder / named[:200].replace("\0", "")).is_dir() else "a folder that is not there"
        )
        yield Finding("wrong_latest", "error", path, f"{path} names {named[:200]!r}, {problem}.", fix)
    elif path.read_bytes().strip() != named.encode():
        message = f"{path} starts with a byte-order mark, which DeepSpeed takes for part of the tag."
        yield Finding("wrong_latest", "warning", path, message, fix)


def _model_findings(
    folder: Path, families: tuple[str, ...], has_shards: bool, shards: Checkpoint | None
) -> Iterator[Finding]:
    try:
        model = read_model_folder(folder, families)
        yield from _placeholders(model.tensors, model.files[0], folder, has_shards=has_shards)
        masters = {} if shards is None else as_saved_beside(shards, is_adapter=model.kind == "adapter")
        if wrong := disagreeing(model.tensors, masters):
            message = (
                f"{model.files[0]} is damaged or from another save: the ZeRO shards disagree on {listed(wrong, 3)}."
            )
            yield Finding("stale_weights", "error", model.files[0], message, f"{repair_command(folder)} refills it.")
        if model.kind == "model":
            yield from _vocabulary_findings(model, folder)
        for warning in (warning for warning in model.warnings if "hides the shards" in warning):
            yield Finding("stale_weights", "warning", model.files[0], warning, "Move the older of the two away.")
    except CkptError as error:
        finding = Finding.of(error)
        if error.code in ("bad_index", "no_weights", "unsafe_name") or ".index.json" in str(error.path):
            yield replace(finding, code="bad_index", fix=f"{repair_command(folder)} rebuilds the index.")
        elif error.code == "missing_shard":
            yield replace(finding, fix=f"{finding.fix} Otherwise {repair_command(folder)} saves the rest.")
        elif not isinstance(error, UnsupportedError):
            yield finding


def _placeholders(tensors: TensorMap, path: Path, folder: Path, *, has_shards: bool) -> Iterator[Finding]:
    names = placeholder_names(tensors)
    if is_shard_name(path.name) or (tensors and not names):
        return
    if not tensors and not weight_files([path.name], MODEL_FILES + ADAPTER_FILES):
        return
    what = f"{counted(len(names), 'empty ZeRO-3 placeholder')} ({listed(names, 2)})" if names else "no tensors"
    message = f"{path} holds {what} instead of weights."
    if has_shards:
        # Training resumes from the shards, so the checkpoint stays good.
        fix = f"The weights are in the shards: {repair_command(folder)} refills the file."
        yield Finding("placeholders", "warning", path, message, fix)
    else:
        fix = "The weights are only in the run's ZeRO shards. Run `ckpt doctor` on the run folder to find them."
        yield Finding("placeholders", "error", path, message, fix)


def _vocabulary_findings(model: Checkpoint, folder: Path) -> Iterator[Finding]:
    embedding = embedding_name(model.tensors)
    if embedding is None or not model.tensors[embedding].dtype.is_float:
        return
    rows, side_files = model.tensors[embedding].shape[0], read_side_files(folder)
    stated = text_config(side_files.json(CONFIG)).get("vocab_size")
    if type(stated) is int and stated > rows:
        message = f"{folder / CONFIG} says vocab_size {stated:,}, but {embedding} has {rows:,} rows."
        yield Finding("config_mismatch", "warning", folder / CONFIG, message, f"Set vocab_size to {rows} in it.")
    tokens = max(token_ids(side_files).values(), default=-1) + 1
    if tokens > rows:
        named = with_own_name(folder)
        output = named.with_name(f"resized-{named.name}")
        message = f"The tokenizer in {folder} has {tokens:,} tokens, but {embedding} has only {rows:,} rows."
        fix = f"Run {command('ckpt', 'resize-embeddings', folder, '--tokenizer', folder, '--output', output)}."
        yield Finding("tokenizer_too_large", "error", folder, message, fix)
