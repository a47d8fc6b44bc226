"""An adapter as PEFT saves it, and its tensors sorted by what they do to the model."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field

from ckpttools.adapters.config import AdapterConfig
from ckpttools.adapters.from_training import PEFT_PREFIX
from ckpttools.layouts import Weights
from ckpttools.models.model import Model
from ckpttools.storage.catalog import Folder
from ckpttools.tensors.lazy import LazyTensor, TensorMap

TOKEN_ROWS = "trainable_tokens_delta"

_PART = re.compile(
    r"(?P<module>.+)\.(?P<part>lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector|ia3_l"
    rf"|{TOKEN_ROWS})(\.weight)?"
)
_PEFT_LAYERS = re.compile(r"\.(base_layer|token_adapter|modules_to_save|original_module)(?=\.|$)")
_NAMED_DUPLICATE = re.compile(r"\.modules_to_save\.[^.]+(?=\.)")
_TRAINING_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_LEADING_WRAPPERS = re.compile(rf"^((module\.)*{re.escape(PEFT_PREFIX)})+")


@dataclass(frozen=True)
class Adapter:
    model: Model
    """Its keys are those of `adapter_model.safetensors`, wherever it was read from."""
    config: AdapterConfig
    folder: Folder
    frozen: TensorMap = field(default_factory=dict)
    """Weights of the base that came with the adapter and that the merge does not use, by name in the model."""
    shards: Weights | None = None
    """The training state beside the adapter's file."""
    outside: tuple[str, ...] = ()
    """What belongs to the training and PEFT does not load, so that no comparison with PEFT speaks for it."""


@dataclass(frozen=True)
class Update:
    """The factors and vectors that change one weight."""

    module: str
    depth: int
    """How many other updates of the module wrap this one: `target_parameters` nests them."""
    parts: TensorMap


@dataclass
class Copies:
    """The whole copies that an adapter holds of one tensor."""

    trained: LazyTensor | None = None
    """From `modules_to_save`."""
    plain: LazyTensor | None = None
    """Under its own name, so either trained in place or frozen."""
    beneath: LazyTensor | None = None
    """What an update applies to."""
    original: LazyTensor | None = None
    """What `modules_to_save` copied; the module itself no longer uses it."""

    @property
    def in_use(self) -> LazyTensor | None:
        return self.trained or self.plain or self.beneath

    @property
    def shared(self) -> LazyTensor | None:
        """The copy that a tied module sees."""
        return self.original or self.beneath or self.plain


@dataclass(frozen=True)
class Contents:
    """An adapter's tensors, under the names that the trained model has without PEFT's layers."""

    updates: list[Update]
    copies: dict[str, Copies]


def saved_key(key: str) -> str:
    """Return the key without what torch.compile, FSDP, DDP or a second `get_peft_model` put into it."""
    return _LEADING_WRAPPERS.sub(PEFT_PREFIX, _TRAINING_WRAPPERS.sub("", key))


def model_name(key: str) -> str:
    """Return what the model that was trained calls the tensor under an adapter's key."""
    return _PEFT_LAYERS.sub("", _NAMED_DUPLICATE.sub("", saved_key(key))).removeprefix(PEFT_PREFIX)


def sort_tensors(adapter: Adapter) -> Contents:
    updates: dict[tuple[str, int], TensorMap] = defaultdict(dict)
    copies: dict[str, Copies] = defaultdict(Copies)
    tensors = adapter.model.tensors
    for key, tensor in tensors.items():
        # In this duplicate of a nested module's tensor, PEFT forgets to take out the adapter's name.
        if _NAMED_DUPLICATE.sub("", key) in tensors and _NAMED_DUPLICATE.search(key):
            continue
        key = key.removeprefix(PEFT_PREFIX)
        if match := _PART.fullmatch(key):
            # Early releases also put factors on the copy that `modules_to_save` takes out of use.
            if ".original_module." not in key:
                depth = len(match["module"].split(".base_layer")) - 1 if match["module"].endswith(".base_layer") else 0
                updates[_PEFT_LAYERS.sub("", match["module"]), depth][match["part"]] = tensor
            continue
        name = _PEFT_LAYERS.sub("", key)
        if ".original_module." in key:
            copies[name].original = tensor
        elif ".modules_to_save." in key or adapter.config.saves_whole(name.rpartition(".")[0]):
            if ".modules_to_save." in key or copies[name].trained is None:
                copies[name].trained = tensor
        elif ".base_layer." in key:
            copies[name].beneath = tensor
        else:
            copies[name].plain = tensor
    return Contents([Update(module, depth, parts) for (module, depth), parts in updates.items()], dict(copies))
