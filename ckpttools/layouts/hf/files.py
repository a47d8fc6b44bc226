"""The names under which transformers and PEFT look for weights."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import cache

from ckpttools.errors import DamagedError, NotFoundError, damaged
from ckpttools.models.gather import side_files_to_fetch
from ckpttools.models.parts import PIPELINE_INDEX, listed_parts
from ckpttools.models.side_files import ADAPTER_CONFIG, CONFIG
from ckpttools.storage.source import SourceFile
from ckpttools.storage.stores.request import Fetch
from ckpttools.storage.text import read_json_object

INDEX_SUFFIX = ".index.json"
# A family is a whole file, its shards and their index. These are in the order that the libraries try them.
MODEL_FILES = ("model.safetensors", "pytorch_model.bin")
DIFFUSERS_FILES = ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin")
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
FOREIGN_ADAPTER_FILES = ("adapters.safetensors", "pytorch_lora_weights.safetensors", "pytorch_lora_weights.bin")
"""What other programs than PEFT call an adapter."""
_STEMS = "model|pytorch_model|diffusion_pytorch_model"
_SHARD = r"(?:-\d+-of-\d+)?"
# A variant, such as fp16, is a second copy under a name of its own. Its shards have had two spellings.
_VARIANT = re.compile(rf"(?P<stem>{_STEMS}){_SHARD}\.(?P<variant>\w+){_SHARD}\.(?P<suffix>safetensors|bin)")
_INDEX = re.compile(r"(?P<whole>.+)\.index(\.(?P<variant>\w+))?\.json")


def model_families(names: Collection[str]) -> tuple[str, ...]:
    """Return the families that a model folder is read from: the plain ones, or else its only variant."""
    plain = MODEL_FILES + DIFFUSERS_FILES
    if CONFIG not in names or weight_files(names, plain):
        return plain
    found = [match for name in names if (match := _VARIANT.fullmatch(name))]
    if len({match["variant"] for match in found}) != 1:
        return plain
    return tuple(f".{found[0]['variant']}".join(os.path.splitext(whole)) for whole in plain)


def variant_of(whole: str) -> str | None:
    return match["variant"] if (match := _VARIANT.fullmatch(whole)) else None


def index_names(whole: str) -> tuple[str, ...]:
    """Return what a family's index is called, today's spelling first."""
    if match := _VARIANT.fullmatch(whole):
        plain, variant = f"{match['stem']}.{match['suffix']}", match["variant"]
        return f"{plain}.index.{variant}.json", f"{plain}.{variant}{INDEX_SUFFIX}", whole + INDEX_SUFFIX
    return (whole + INDEX_SUFFIX,)


def is_index(name: str) -> bool:
    return bool(_INDEX.fullmatch(name))


def family_of(entry: str) -> str:
    """Return the family of a whole file or an index."""
    if (match := _INDEX.fullmatch(entry)) is None:
        return entry
    return f".{match['variant']}".join(os.path.splitext(match["whole"])) if match["variant"] else match["whole"]


def entry_file(names: Collection[str], families: Iterable[str] = MODEL_FILES + ADAPTER_FILES) -> str | None:
    """Return the one file that a loader would open first: all the weights, or their index."""
    return next((name for whole in families for name in (whole, *index_names(whole)) if name in names), None)


def weight_files(names: Iterable[str], families: Iterable[str]) -> list[str]:
    """Return those of `names` that belong to one of the families."""
    pattern = _pattern(tuple(families))
    return [name for name in names if pattern.fullmatch(name)]


@cache
def _pattern(families: tuple[str, ...]) -> re.Pattern[str]:
    spellings = []
    for whole in families:
        stem, suffix = os.path.splitext(whole)
        pieces = (*os.path.splitext(stem), suffix) if variant_of(whole) else (stem, suffix)
        spellings += [_SHARD.join(map(re.escape, pieces)), *map(re.escape, index_names(whole))]
    return re.compile("|".join(spellings))


def entry_named_by(fetch: Fetch) -> str | None:
    """Return the file that config.json tells transformers to load in place of the usual ones."""
    with suppress(DamagedError, NotFoundError):  # Whoever needs the config reports that.
        if isinstance(named := read_json_object(fetch(CONFIG)).get("transformers_weights"), str):
            return named
    return None


def read_weight_map(index: SourceFile) -> dict[str, str]:
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise damaged(index.path, "has no weight_map from tensor names to files", "bad_index")
    return weight_map


def model_files_to_fetch(names: Sequence[str], fetch: Fetch) -> list[str]:
    """Choose a repository's weights in one format, and their side files."""
    named = entry_named_by(fetch) if CONFIG in names else None
    entry = named if named in names else entry_file(names, model_families(names) + ADAPTER_FILES)
    parts = [name for part in listed_parts(names, fetch) for name in _part_files(f"{part.name}/", names, fetch)]
    chosen = _with_companions(entry, names, fetch) if entry else side_files_to_fetch(names, fetch) if parts else []
    return list(dict.fromkeys([*chosen, *parts]))


def _part_files(prefix: str, names: Sequence[str], fetch: Fetch) -> list[str]:
    inner = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
    if (entry := entry_file(inner, model_families(inner))) is None:
        return []
    shards = set(read_weight_map(fetch(prefix + entry)).values()) if is_index(entry) else set()
    return [prefix + name for name in inner if name == entry or name in shards]


def adapter_files_to_fetch(names: Sequence[str], fetch: Fetch, adapter_name: str | None = None) -> list[str]:
    """Choose a repository's adapter. PEFT saves any but the default one in a folder of its name."""
    if adapter_name is not None and (prefix := f"{adapter_name}/") + ADAPTER_CONFIG in names:
        inner = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
        own = [prefix + name for name in adapter_files_to_fetch(inner, lambda name: fetch(prefix + name))]
        return own and list(dict.fromkeys([*own, *side_files_to_fetch(names, fetch)]))
    return _with_companions(entry_file(names, ADAPTER_FILES) or foreign_adapter_file(names), names, fetch)


def foreign_adapter_file(names: Collection[str]) -> str | None:
    """Return another program's adapter: a file of a known name, or the one file of a LoRA that is published alone."""
    lone = [name for name in names if name.endswith(".safetensors") and "/" not in name and name[0] != "."]
    is_alone = len(lone) == 1 and not {CONFIG, PIPELINE_INDEX} & {*names} and not entry_file(names)
    return entry_file(names, FOREIGN_ADAPTER_FILES) or (lone[0] if is_alone else None)


def _with_companions(entry: str | None, names: Sequence[str], fetch: Fetch) -> list[str]:
    if entry is None:
        return []
    shards = set(read_weight_map(fetch(entry)).values()) if is_index(entry) else set()
    return [entry, *(name for name in names if name in shards), *side_files_to_fetch(names, fetch)]
