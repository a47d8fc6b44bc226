"""Adapters that change what the model is: more layers, or another task's head."""

from __future__ import annotations

import re
from collections import defaultdict

from ckpttools.adapters.config import KEEP_AS_ADAPTER
from ckpttools.adapters.draft import Draft
from ckpttools.errors import UnsupportedError
from ckpttools.fixes import UseOption
from ckpttools.formats.tree import mapping_of
from ckpttools.models.config import Config, architecture, text_config
from ckpttools.models.side_files import CONFIG
from ckpttools.tensors.lazy import TensorMap, Window

TASK_HEAD = re.compile(r"(score|classifier|pre_classifier|classification_head|qa_outputs)(\..+)?\.(weight|bias)")
POOLER = re.compile(r"(\w+\.)?pooler\..+")

_LAYER = re.compile(r"(?P<stack>(?:.+?\.)?(?:layers|layer|h)\.)(?P<index>\d+)(?P<rest>\..+)")
_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "num_layers", "n_layers")
_PER_LAYER_LIST = re.compile(r".*(layer_types|layers_block_type|no_rope_layers|_per_layer|_pattern)")
_LEADING_COUNTS = ("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
_PERIODS = (
    *("decoder_sparse_step", "moe_layer_freq", "moe_layer_interval", "interleave_moe_layer_step"),
    *("expert_layer_period", "attn_layer_period", "full_attention_interval", "sliding_window_pattern"),
)
_CLASS_BY_TASK = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_LANGUAGE_HEAD = re.compile(
    r"((language_model\.)?lm_head|embed_out|cls|vocab_\w+|decoder(?=\.\w+$))\..+|final_logits_bias"
    r"|(((lm|mask|generator|discriminator)_)?predictions|generator_lm_head|sop_classifier)\..+"
)
_LM_HEAD_FAMILIES = ("GPT2", "OpenAIGPT", "CTRL", "Bert")
_POOLING_CLASSIFIER = re.compile(r"(Bert|Albert|Deberta(V2)?|Ernie|MegatronBert|RemBert)ForSequenceClassification")


def replicate_layers(draft: Draft) -> None:
    adapter_config, config = draft.adapter.config, text_config(draft.config)
    if not (ranges := adapter_config.fields.get("layer_replication")):
        return
    stacks: dict[str, dict[int, TensorMap]] = defaultdict(lambda: defaultdict(dict))
    for name, tensor in draft.tensors.items():
        if (match := _LAYER.fullmatch(name)) and not re.search("vis(ion|ual)|audio", match["stack"]):
            stacks[match["stack"]][int(match["index"])][match["rest"]] = tensor
    count_key = next((key for key in _LAYER_COUNTS if key in config), None)
    if len(stacks) != 1 or count_key is None:
        message = f"{adapter_config.path} has layer_replication, but {draft.base_path} has no single stack of layers."
        raise UnsupportedError(
            "needs_peft", message, UseOption("Check the base, or add {}.", "use_peft"), draft.base_path
        )
    ((stack, layers),) = stacks.items()
    try:
        sources = [index for start, end in ranges for index in range(start, min(end, len(layers) + 1))]
    except (TypeError, ValueError) as error:
        raise adapter_config.invalid("layer_replication", "must be a list of [start, end] pairs") from error
    if absent := [index for index in sources if index not in layers]:
        raise draft.wrong_base(f"it repeats layer {absent[0]}, and the base has {len(layers)} layers")
    draft.tensors = {name: tensor for name, tensor in draft.tensors.items() if not name.startswith(stack)}
    for index, source in enumerate(sources):
        # A new object for each copy, or they would be written as tied weights.
        draft.tensors |= {f"{stack}{index}{rest}": Window(t, 0, t.shape) for rest, t in layers[source].items()}
    draft.originals = dict(draft.tensors)
    draft.index_names()
    for key, value in config.items():
        if isinstance(value, list) and len(value) == len(layers) and _PER_LAYER_LIST.fullmatch(key):
            config[key] = [value[source] for source in sources]
        elif isinstance(value, list) and key == "mlp_only_layers":
            config[key] = [index for index, source in enumerate(sources) if source in value]
    config[count_key] = len(sources)
    _keep_kinds_of_layers(sources, config, draft)
    draft.log.note(f"layer_replication makes {len(sources)} layers of {len(layers)}.")


def _keep_kinds_of_layers(sources: list[int], config: Config, draft: Draft) -> None:
    """Make the settings that choose a layer's kind by its number true of the new order, or raise."""
    wrong = []
    for key in (key for key in _LEADING_COUNTS if type(config.get(key)) is int):
        is_leading = [source < config[key] for source in sources]
        wrong += [] if is_leading == sorted(is_leading, reverse=True) else [key]
        config[key] = sum(is_leading)
    for key in (key for key in _PERIODS if type(config.get(key)) is int and config[key] > 1):
        is_overruled = "layer_types" in config and key in ("full_attention_interval", "sliding_window_pattern")
        wrong += [key] if any((new - old) % config[key] for new, old in enumerate(sources)) and not is_overruled else []
    if wrong:
        path = draft.adapter.config.path
        message = f"layer_replication in {path} puts the layers in an order that {wrong[0]} in a config cannot express."
        raise UnsupportedError("unmergeable", message, KEEP_AS_ADAPTER, path)


def adopt_task_head(head: TensorMap, draft: Draft) -> None:
    """Put in the adapter's classifier, and take out what the model had for its former task."""
    is_new = any(name not in draft.tensors for name in head)
    if is_new:
        name = _class_name(draft)
        is_without_pooler = "ForSequence" not in name or "roberta" in name.lower() or "Camembert" in name
        draft.tensors = {
            key: tensor
            for key, tensor in draft.tensors.items()
            if not (
                _LANGUAGE_HEAD.fullmatch(key)
                or TASK_HEAD.fullmatch(key)
                or (is_without_pooler and POOLER.fullmatch(key))
            )
        }
        draft.config["architectures"] = [name]
    for key, tensor in head.items():
        if key in draft.tensors and draft.tensors[key].shape[1:] != tensor.shape[1:]:
            raise draft.misshapen(key, tensor.shape, draft.tensors[key].shape)
    draft.tensors |= head
    # The last layer is the one that no other layer of the head can follow.
    matrices = {key: tensor.shape for key, tensor in head.items() if len(tensor.shape) == 2}
    last = [shape[0] for key, shape in matrices.items() if not re.search(r"pre_classifier|\.dense\.", key)]
    if last and (is_new or last[-1] != len(mapping_of(draft.config.get("id2label")) or "01")):
        _set_labels(last[-1], draft)
    elif last:
        _set_labels(last[-1], draft, only_if_saved=True)


def adopt_pooler(pooler: TensorMap, draft: Draft) -> None:
    """Put in the adapter's pooler. A masked language model has none, so its classifier starts with a random one."""
    draft.tensors |= {name: tensor for name, tensor in pooler.items() if draft.names.find(name) is None}
    name, path = architecture(draft.config), draft.adapter.model.path
    if _POOLING_CLASSIFIER.fullmatch(name) and not any(map(POOLER.fullmatch, draft.tensors)):
        raise UnsupportedError(
            "unsaved_pooler",
            f"{name} needs a pooler, and neither {draft.base_path} nor the adapter in {path} has one. "
            "The training used a random one, which PEFT did not save.",
            UseOption(
                'Pass {} the model as the training loaded it, or train with `modules_to_save=["pooler"]`.', "base"
            ),
            path,
        )


def require_task_head(draft: Draft) -> None:
    task = draft.adapter.config.fields.get("task_type")
    is_classifier = re.search("Classification|QuestionAnswering", architecture(draft.config))
    if str(task) in _CLASS_BY_TASK and not is_classifier and not any(map(TASK_HEAD.fullmatch, draft.tensors)):
        raise draft.wrong_base(f"it was trained for {task}, and neither it nor the base has a head for that")


def adopt_language_head(draft: Draft) -> None:
    """Name the class with a head, for a base that was saved as the bare model and trained with a tied head."""
    name = architecture(draft.config)
    if draft.adapter.config.fields.get("task_type") == "CAUSAL_LM" and re.fullmatch(r"\w+(?<!Head)Model", name):
        family = name.removesuffix("Model")
        draft.config["architectures"] = [family + ("LMHeadModel" if family in _LM_HEAD_FAMILIES else "ForCausalLM")]


def trained_class(draft: Draft) -> str:
    """Return the class that the adapter wrapped, which may be the merged model without its head."""
    fields = draft.adapter.config.fields
    if fields.get("task_type") == "FEATURE_EXTRACTION":
        return "AutoModel"
    return str(mapping_of(fields.get("auto_mapping")).get("base_model_class") or architecture(draft.config))


def _class_name(draft: Draft) -> str:
    config = draft.adapter.config
    if stated := mapping_of(config.fields.get("auto_mapping")).get("base_model_class"):
        return str(stated)
    family = re.sub(r"For[A-Z]\w+$|(LMHead|WithLMHead)?Model$", "", architecture(draft.config))
    ending = _CLASS_BY_TASK.get(str(config.fields.get("task_type")))
    if ending is None or not family:
        raise config.invalid("task_type", "must say what the new head is for, such as SEQ_CLS or TOKEN_CLS")
    return family + ending


def _set_labels(count: int, draft: Draft, *, only_if_saved: bool = False) -> None:
    saved = mapping_of(draft.adapter.model.side_files.json(CONFIG).get("id2label"))
    if len(saved) != count or not all(index.isdecimal() for index in saved):
        if only_if_saved:
            return
        saved = {str(index): f"LABEL_{index}" for index in range(count)}
        draft.log.note(f"The adapter does not name its {count} labels; set id2label and label2id in config.json.")
    draft.config |= {"id2label": saved, "label2id": {label: int(index) for index, label in saved.items()}}
    for stale in ("num_labels", "_num_labels", *(() if only_if_saved else ("problem_type",))):
        draft.config.pop(stale, None)
