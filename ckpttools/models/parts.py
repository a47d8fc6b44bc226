"""Models made of several: a diffusers pipeline's components, and a sentence-transformers model's modules."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace

from ckpttools.errors import DamagedError, UsageError
from ckpttools.fixes import UseOption
from ckpttools.formats.tree import mapping_of
from ckpttools.models.config import Config
from ckpttools.models.model import Model
from ckpttools.storage.stores.request import Fetch
from ckpttools.storage.text import read_json, read_json_object
from ckpttools.tensors.lazy import TensorMap
from ckpttools.wording import listed

PIPELINE_INDEX = "model_index.json"
MODULE_LIST = "modules.json"

_MODULES_WITH_WEIGHTS = re.compile(r"Dense|LayerNorm|CNN|LSTM|WeightedLayerPooling|\w*Transformer|\w+Embeddings?")
_MODULES_WITHOUT_FILES = ("Normalize",)
_COMPONENTS_WITHOUT_WEIGHTS = re.compile(r".*(Tokenizer|Processor|Extractor|Scheduler|Guid).*")


@dataclass(frozen=True)
class Listed:
    """A subfolder that the model's own list names."""

    name: str
    class_name: str
    is_component: bool
    """True in a diffusers pipeline."""

    @property
    def needs_folder(self) -> bool:
        return self.is_component or self.class_name not in _MODULES_WITHOUT_FILES

    def needs_weights(self, *, has_config: bool) -> bool:
        if self.is_component:
            return has_config and not _COMPONENTS_WITHOUT_WEIGHTS.fullmatch(self.class_name)
        return bool(_MODULES_WITH_WEIGHTS.fullmatch(self.class_name))


def listed_parts(names: Collection[str], fetch: Fetch) -> Iterator[Listed]:
    """Yield what the list among a folder's files names. A damaged model_index.json is an error."""
    if PIPELINE_INDEX in names:
        for name, entry in read_json_object(fetch(PIPELINE_INDEX)).items():
            if isinstance(entry, list) and len(entry) == 2 and isinstance(entry[1], str) and name[:1] != "_":
                yield Listed(name, entry[1], is_component=True)
    elif MODULE_LIST in names:
        try:
            modules = read_json(fetch(MODULE_LIST))
        except DamagedError:  # Other programs use this name too.
            return
        for module in map(mapping_of, modules if isinstance(modules, list) else ()):
            if isinstance(path := module.get("path"), str) and path:
                yield Listed(path, str(module.get("type")).rpartition(".")[2], is_component=False)


def is_diffusers(config: Config) -> bool:
    return "_diffusers_version" in config or ("_class_name" in config and "model_type" not in config)


def all_tensors(model: Model) -> TensorMap:
    """Return the model's tensors and its parts', each under the name of its folder: `unet.conv_in.weight`."""
    inner = {f"{n.replace('/', '.')}.{key}": t for n, part in model.parts.items() for key, t in part.tensors.items()}
    return {**model.tensors, **inner}


def flattened(model: Model) -> Model:
    """Return one model with all the tensors and files of its parts."""
    if not model.parts:
        return model
    files = (*model.origin.files, *(path for part in model.parts.values() for path in part.origin.files))
    return replace(model, tensors=all_tensors(model), parts={}).with_origin(files=files)


def with_each_part(model: Model, change: Callable[[Model], Model]) -> Model:
    return replace(model, parts={name: change(part) for name, part in model.parts.items()})


def require_own_tensors(model: Model, option: str) -> None:
    """Raise if an option that picks keys is given for a model that has nothing but parts."""
    if model.parts and not model.tensors:
        fix = UseOption("Leave out {}, or pass the folder of one of them.", option)
        raise UsageError(f"{model.path} is made of several models: {listed(model.parts)}.", fix)
