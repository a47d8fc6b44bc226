"""Holding a model's names and shapes against its config, as far as they tell without knowing the family."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from ckpttools.models.config import (
    EMBEDDING,
    HEAD,
    Config,
    architecture,
    can_generate,
    embedding_name,
    hidden_size,
    text_config,
)
from ckpttools.models.families.family import Family
from ckpttools.models.quantised.signs import is_quantised
from ckpttools.tensors.lazy import Tensors
from ckpttools.wording import counted, listed

_MATRIX = re.compile(
    r"(.*\.)?((q|k|v|o|qkv|gate|up|down|gate_up|out)_proj|query_key_value|query|key|value|dense(_h_to_4h|_4h_to_h)?"
    r"|c_(attn|fc|proj)|fc[12]|lm_head|lora_[AB](\.\w+)?)\.weight|.*\.lora_embedding_[AB]|(.*\.)?_?flat_param(_\d+)?"
)
_WRAPPER = re.compile(
    r"^(?P<part>(module|_forward_module)\.)"
    r"|(?<![^.])(?P<inner>(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.)"
)
_PEFT_PREFIX = "base_model.model."
_BARE_MODEL = re.compile(r"(?P<prefix>.+\.)(model\.embed_tokens|transformer\.wte|gpt_neox\.embed_in)\.weight")
_BARE_ENCODER = re.compile(
    r"(?P<prefix>.+\.)((bert|roberta|distilbert|deberta|electra|albert)\.embeddings\.word_embeddings"
    r"|encoder\.block\.0\.layer\.0\.SelfAttention\.q)\.weight"
)
_PEFT_LAYER = re.compile(r"\.(base_layer|lora_[AB]|lora_embedding_[AB]|modules_to_save)(\.|$)")
_REPEATED = re.compile(r"(?<![^.])(?P<part>[a-z_]+\.)(?P=part)(?!weight$)")
_LAYER = re.compile(r"(?P<stack>(?:.+?\.)?(?:layers|layer|h)\.)(?P<index>\d+)\.(?P<rest>.+)")
# The axis that has the hidden size, in every family that uses these names.
_HIDDEN_AXIS = {
    "self_attn.o_proj.weight": 0,
    "mlp.down_proj.weight": 0,
    "mlp.gate_proj.weight": 1,
    "input_layernorm.weight": 0,
}
# Where two layers differ only in these, one has lost a weight.
_CORE_WEIGHTS = {
    *(f"self_attn.{name}_proj.weight" for name in "qo"),
    *(f"mlp.{name}_proj.weight" for name in ("gate", "up", "down")),
    *(f"{name}_layernorm.weight" for name in ("input", "post_attention")),
}
_FIXES = {
    "flat_slices": "FSDP saved one rank's part without gathering. Convert the run's sharded checkpoint instead.",
    "shape_mismatch": "Copy the adapter again, or take it from the run's sharded checkpoint.",
    "wrapped_names": "Save the model again without its wrapper, or convert the run's sharded checkpoint.",
    "config_mismatch": "Put the config of the model that was trained beside the weights.",
    "missing_weights": "A loader fills in new values. Take the model from a checkpoint or shards that have them.",
    "unmerged_adapter": "Pass it to `ckpt merge-lora --adapter`, with the adapter_config.json of its training.",
}

_Layers = dict[int, dict[str, tuple[int, ...]]]
"""The shapes of each layer's tensors, by their names within it."""


@dataclass(frozen=True)
class Misfit:
    code: str
    problem: str
    """Continues a sentence that starts with the model's path."""
    is_certain: bool = True
    """False where some family may be built that way."""
    prefix: str | None = None
    """What every key starts with and should not."""
    advice: str | None = None

    @property
    def fix(self) -> str:
        return self.advice or _FIXES[self.code]


def misfits(tensors: Tensors, config: Config, *, is_adapter: bool, is_model: bool = True) -> Iterator[Misfit]:
    """Yield the reasons why the tensors would not load, or would load as random weights.

    `config` may be empty. `is_model` is false for a state dict that only the code which saved it will load.
    """
    floats = {name: tensor for name, tensor in tensors.items() if tensor.dtype.is_float and tensor.numel}
    if flat := _flat_matrices(floats):
        found = f"{flat[0]} has shape {list(floats[flat[0]].shape)}"
        yield Misfit("flat_slices", f"holds flat slices in place of {counted(len(flat), 'weight')}: {found}")
    elif is_adapter:
        yield from _unpaired_factors(tensors)
    elif config and not is_quantised(tensors, config):
        yield from _wrong_sizes(floats, config)
    if not is_adapter and (layer := next(filter(_PEFT_LAYER.search, tensors), None)):
        # A state dict of a PEFT model may be just what its owner wants, and custom code may have such layers.
        is_peft_model = layer.startswith(_PEFT_PREFIX)
        if is_model and (config or is_peft_model) and "auto_map" not in config:
            problem = f"holds PEFT's layers, such as {layer}, for which a model without PEFT has no place"
            yield Misfit("unmerged_adapter", problem, is_certain=is_peft_model)
    elif wrapped := _wrapped_names(list(tensors), config, is_adapter):
        yield wrapped


def _flat_matrices(tensors: Tensors) -> list[str]:
    names = (name for name, tensor in tensors.items() if len(tensor.shape) == 1)
    flat = [name for name in names if _MATRIX.fullmatch(name) or EMBEDDING.fullmatch(name)]
    # A norm can have a projection's name, and then has a bias of its own length.
    biases = {name: tensors.get(name.removesuffix("weight") + "bias") for name in flat}
    return [name for name, bias in biases.items() if bias is None or bias.shape != tensors[name].shape]


def _unpaired_factors(tensors: Tensors) -> Iterator[Misfit]:
    for name, tensor in tensors.items():
        for own, other in (("lora_A.weight", "lora_B.weight"), ("lora_B.weight", "lora_A.weight")):
            if name.endswith(own) and name.removesuffix(own) + other not in tensors:
                yield Misfit("shape_mismatch", f"has {name} without its {other}")
                return
        second = tensors.get(name.replace("lora_A.weight", "lora_B.weight")) if "lora_A.weight" in name else None
        if second and len(tensor.shape) == len(second.shape) == 2 and tensor.shape[0] != second.shape[1]:
            shapes = f"{list(tensor.shape)} and {list(second.shape)}"
            yield Misfit("shape_mismatch", f"has factors of different ranks: {name} and its lora_B are {shapes}")
            return


def _wrapped_names(names: list[str], config: Config, is_adapter: bool) -> Misfit | None:
    def misfit(name: str, part: str, *, is_certain: bool = True) -> Misfit:
        is_everywhere = all(other.startswith(part) for other in names)
        problem = f"has {part!r} in its keys, as in {name}, so a loader finds no place for them"
        return Misfit("wrapped_names", problem, is_certain, part if is_everywhere else None)

    is_custom = "auto_map" in config
    for name in names:
        if wrapper := _WRAPPER.search(name):
            return misfit(name, wrapper["part"] or wrapper["inner"])
        if name.count(_PEFT_PREFIX) > is_adapter and name.startswith(_PEFT_PREFIX):
            return misfit(name, _PEFT_PREFIX, is_certain=not is_custom)
        if is_adapter and ".lora_" in name and not name.startswith(_PEFT_PREFIX):
            return misfit(name, name.partition(_PEFT_PREFIX)[0], is_certain=False) if _PEFT_PREFIX in name else None
        if is_adapter and (holder := re.search(r"\.lora_[AB]\.(\w+\.)weight$", name)):
            return misfit(name, holder[1])
    for name in filter(EMBEDDING.fullmatch, names if config and not is_adapter else ()):
        is_certain = can_generate(config) and not is_custom
        repeated = _REPEATED.search(name)
        # Some models of several parts nest a name by design, but then not in every key.
        if repeated and (not _has_parts(config) or all(other.startswith(repeated["part"]) for other in names)):
            return misfit(name, repeated["part"], is_certain=is_certain)
        if (bare := _BARE_MODEL.fullmatch(name)) and is_certain and not _has_parts(config):
            return misfit(name, bare["prefix"])
    if config and not (is_adapter or is_custom or _has_parts(config)):
        bare = next(filter(None, map(_BARE_ENCODER.fullmatch, names)), None)
        if bare and all(name.startswith(bare["prefix"]) for name in names):
            return misfit(bare[0], bare["prefix"], is_certain=False)
    return None


def _has_parts(config: Config) -> bool:
    """Return True for a model made of several, each under a prefix of its own."""
    return any(
        key.endswith("_config") and isinstance(value, dict) and "model_type" in value for key, value in config.items()
    )


def _wrong_sizes(tensors: Tensors, config: Config) -> Iterator[Misfit]:
    fields, width, is_certain = text_config(config), hidden_size(config), "auto_map" not in config
    if width and tensors and not any(width in tensor.shape for tensor in tensors.values()):
        # Outside language models the field may describe a part that this class does not have.
        is_certain = is_certain and any(map(EMBEDDING.fullmatch, tensors))
        yield Misfit("config_mismatch", f"has no tensor as wide as its config's hidden size, {width}", is_certain)
        return
    yield from _wrong_vocabulary(tensors, fields)
    stacks: dict[str, _Layers] = defaultdict(lambda: defaultdict(dict))
    for name, tensor in tensors.items():
        if match := _LAYER.fullmatch(name):
            stacks[match["stack"]][int(match["index"])][match["rest"]] = tensor.shape
    if len(stacks) != 1 or _has_parts(config):
        return
    ((stack, layers),) = stacks.items()
    count = next((fields[key] for key in ("num_hidden_layers", "n_layer") if key in fields), None)
    # Some families count attention and the MLP as a layer each.
    if count == 2 * len(layers) and Family(config).counts_half_layers:
        count = len(layers)
    if type(count) is int and (absent := [index for index in range(min(count, 1 << 16)) if index not in layers]):
        yield Misfit("config_mismatch", f"lacks layer {listed(absent)} of the {count} in its config", is_certain=False)
    # Layers that predict further tokens follow the counted ones.
    predicts_more = any(value and re.search("nextn|mtp", key) for key, value in fields.items())
    if type(count) is int and max(layers) >= count and not predicts_more:
        yield Misfit("config_mismatch", f"has layer {max(layers)}, beyond the {count} in its config", is_certain=False)
    if is_certain:
        yield from _absent_weights(tensors, config, stack, layers)
        yield from _wrong_heads(layers, fields, width)
    stated = {value for value in fields.values() if type(value) is int}
    for index, shapes in layers.items():
        for rest, axis in _HIDDEN_AXIS.items():
            shape, name = shapes.get(rest, ()), f"{stack}{index}.{rest}"
            if width and len(shape) > axis and shape[axis] < width:
                problem = f"has {name} of shape {list(shape)}, where its config's hidden size is {width}"
                yield Misfit("config_mismatch", problem, is_certain)
                return
        inner = shapes.get("mlp.down_proj.weight", ())[1:]
        if inner and type(fields.get("intermediate_size")) is int and inner[0] not in stated:
            problem = f"has an MLP of width {inner[0]}, where its config says {fields['intermediate_size']}"
            yield Misfit("config_mismatch", problem, is_certain=False)
            return


def _absent_weights(tensors: Tensors, config: Config, stack: str, layers: _Layers) -> Iterator[Misfit]:
    """Yield what a save loses that takes views of one flat buffer for tied weights, or that leaves out frozen ones."""
    kinds = {frozenset(shapes) for shapes in layers.values()}
    absent = [
        f"{stack}{index}.{rest}"
        for index, shapes in layers.items()
        for rest in sorted({rest for kind in kinds if kind > shapes.keys() for rest in kind - shapes.keys()})
        if rest in _CORE_WEIGHTS
    ]
    outer = {name: tensor.shape for name, tensor in tensors.items() if not name.startswith(stack)}
    is_like_llama = any({"input_layernorm.weight", "self_attn.o_proj.weight"} <= kind for kind in kinds)
    if is_like_llama and can_generate(config) and all(len(shape) != 1 for shape in outer.values()):
        absent.append("the final norm")
    matrices = [name for name, shape in outer.items() if len(shape) > 1]
    if architecture(config).endswith(("ForCausalLM", "LMHeadModel")):
        if not matrices:
            absent.append("the token embedding")
        elif not matrices[1:] and text_config(config).get("tie_word_embeddings") is False:
            absent.append("the token embedding" if HEAD.fullmatch(matrices[0]) else "the output head, which is untied")
    if absent:
        yield Misfit("missing_weights", f"lacks {listed(absent, 3)}", is_certain=False)


def _wrong_heads(layers: _Layers, fields: Config, width: int | None) -> Iterator[Misfit]:
    heads, groups, size = (fields.get(key) for key in ("num_attention_heads", "num_key_value_heads", "head_dim"))
    rows = {shape[0] for shapes in layers.values() if (shape := shapes.get("self_attn.k_proj.weight"))}
    # Under latent attention those fields describe other layers than the ones with a k_proj.
    if width and type(heads) is type(groups) is int and heads and len(rows) == 1 and "kv_lora_rank" not in fields:
        size = size if type(size) is int else width // heads
        if rows != {groups * size}:
            problem = f"has {rows.pop()} rows in k_proj, where its config says {groups} key-value heads of {size}"
            yield Misfit("config_mismatch", problem, is_certain=False)


def _wrong_vocabulary(tensors: Tensors, fields: Config) -> Iterator[Misfit]:
    stated = fields.get("vocab_size")
    if (embedding := embedding_name(tensors)) is None or type(stated) is not int:
        return
    rows = tensors[embedding].shape[0]
    # Some families keep more rows in the embedding than the config says, but none does so in the head.
    has_such_head = any(HEAD.fullmatch(name) and t.shape[:1] == (rows,) for name, t in tensors.items())
    if stated > rows or (stated < rows and has_such_head):
        problem = f"has {rows:,} rows in {embedding}, where its config says vocab_size {stated:,}"
        yield Misfit("config_mismatch", problem, is_certain=False, advice=f"Set vocab_size to {rows} in config.json.")
    elif (head := tensors.get("lm_head.weight")) and head.shape and head.shape[0] < stated == rows:
        if any(value == head.shape[0] for key, value in fields.items() if "vocab" in key):  # Such as an unpadded size.
            return
        problem = f"has {rows:,} rows in {embedding}, but lm_head.weight has shape {list(head.shape)}"
        yield Misfit("config_mismatch", problem, is_certain=False, advice="Resize the head with the embedding.")
