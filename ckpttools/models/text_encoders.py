"""The parts of a pipeline that read tokens, each together with the tokenizer from its own subfolder."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ckpttools.errors import UnsupportedError, UsageError
from ckpttools.models.model import Model
from ckpttools.models.side_files import CONFIG, SideFiles, is_tokenizer_file
from ckpttools.wording import listed


def with_text_encoders(pipeline: Model, change: Callable[[Model], Model], *, must_be_one: bool) -> Model:
    """Change each text encoder as if it were a model folder with a tokenizer of its own."""
    files, parts = pipeline.side_files, dict(pipeline.parts)
    homes = {name: name.replace("text_encoder", "tokenizer") for name in parts}
    homes = {name: home for name, home in homes.items() if _inside(files, home).has_tokenizer}
    if not homes:
        message = f"No part of {pipeline.path} has a tokenizer."
        raise UnsupportedError("no_embedding", message, "Pass the folder of the model that reads text.", pipeline.path)
    if must_be_one and len(homes) > 1:
        message = f"{pipeline.path} has a vocabulary for each of {listed(homes)}."
        raise UsageError(message, "Pass one of those folders, or only add tokens, which go to all.")
    for name, home in homes.items():
        inside = _inside(files, home)
        old = inside.only(filter(is_tokenizer_file, inside))
        changed = change(replace(parts[name], side_files=old | _inside(files, name).only([CONFIG])))
        new = changed.side_files.only(filter(is_tokenizer_file, changed.side_files))
        files = files.without(*(f"{home}/{file}" for file in old))
        files |= SideFiles({f"{home}/{file}": content for file, content in new.items()})
        parts[name] = replace(changed, side_files=changed.side_files.only([CONFIG]))
    sizes = {name: parts[name].origin.details["vocab_size"] for name in homes}
    return replace(pipeline, parts=parts, side_files=files).with_origin(details={"vocab_sizes": sizes})


def _inside(files: SideFiles, folder: str) -> SideFiles:
    names = {name: name.removeprefix(f"{folder}/") for name in files if name.startswith(f"{folder}/")}
    origins = {short: files.origins[name] for name, short in names.items() if name in files.origins}
    return SideFiles({short: files[name] for name, short in names.items()}, origins)
