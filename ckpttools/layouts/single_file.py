"""One torch or safetensors file as a checkpoint."""

from __future__ import annotations

from pathlib import Path

from ckpttools.errors import NotFoundError
from ckpttools.formats.detect import detect_format
from ckpttools.formats.flatten import flatten
from ckpttools.formats.safetensors import read_safetensors
from ckpttools.formats.torch_read import read_legacy, read_zip
from ckpttools.formats.tree import mapping_of
from ckpttools.layouts.checkpoint import Checkpoint
from ckpttools.storage.source import SourceFile
from ckpttools.wording import listed


def read_single_file(path: Path, key: str | None = None) -> Checkpoint:
    """`key` picks one entry of a torch file's top-level dict, such as `state_dict`."""
    file = SourceFile(path)
    kind = detect_format(file)
    if kind == "safetensors":
        if key is not None:
            raise NotFoundError("not_found", f"{path} is flat, so it has no entry {key!r}.", "Leave out `--key`.", path)
        stored = read_safetensors(file)
        return Checkpoint(kind, path, dict(stored.tensors), [path], details={"metadata": stored.metadata})
    tree = (read_zip(file) if kind == "torch-zip" else read_legacy(file)).tree
    top = mapping_of(tree)
    if key is not None and key not in top:
        fix = f"Choose `--key` from: {listed(top, 20)}."
        raise NotFoundError("not_found", f"{path} has no entry {key!r}.", fix, path)
    flattened = flatten(tree if key is None else top[key], path)
    checkpoint = Checkpoint(kind, path, flattened.require_readable(path), [path])
    step = next((top[name] for name in ("global_steps", "global_step", "step") if type(top.get(name)) is int), None)
    if step is not None:
        checkpoint.details["step"] = step
    if flattened.others:
        checkpoint.warnings.append(f"Left out, as they are not tensors: {listed(flattened.others)}.")
    nested = [name for name in ("state_dict", "model_state_dict", "model", "module") if mapping_of(top.get(name))]
    if "dp_world_size" in top or "ds_config" in top:
        checkpoint.notes.append("This is one file of a DeepSpeed checkpoint. Pass its folder for the master weights.")
    elif nested and key is None:
        checkpoint.notes.append(f"For the model's weights alone, under their own names, pass `--key {nested[0]}`.")
    return checkpoint
