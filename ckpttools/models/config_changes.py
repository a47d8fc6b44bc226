"""The settings in which two configs of one model differ, as far as they change what it computes."""

from __future__ import annotations

import json
import re

from ckpttools.models.config import Config
from ckpttools.wording import listed

# These describe the file, the run or the task's head, or are settled from the weights and the tokenizer.
_HARMLESS = re.compile(
    r"_.*|(torch_)?dtype|.*_version|use_cache|architectures|auto_map|name_or_path|quantization_config"
    r"|.*_token_id|.*vocab_size.*|tie_word_embeddings|id2label|label2id|num_labels|problem_type|finetuning_task"
    r"|.*(dropout|pdrop|layerdrop|_loss_coef|jitter).*|init(ializer)?_.*|gradient_checkpointing|output_.*|return_dict.*"
    r"|attn_implementation|use_flash_att.*|pretraining_tp|task_specific_params|transformers_weights|unsloth.*"
    r"|keys_to_ignore.*|cache_implementation|(max|min)_length|do_sample|temperature|top_[kp]|num_beams|model_name"
)
# A newer transformers writes defaults that an older config lacks, so of added settings only these count.
_MATTERS_WHEN_ADDED = re.compile(r"rope.*|.*sliding_window|max_position_embeddings|.*softcap.*|mm_.*|is_causal")


def changed_settings(old: Config, new: Config) -> dict[str, tuple[object, object]]:
    """Return the old and the new value of each setting that differs, by dotted name."""
    before, after = _flattened(old), _flattened(new)
    return {
        key: (before.get(key), after.get(key))
        for key in before | after
        if before.get(key) != after.get(key) and not any(map(_HARMLESS.fullmatch, key.split(".")))
        if (key in before and key in after) or _counts_alone(key, before.get(key, after.get(key)), key in after)
    }


def describe_changes(changes: dict[str, tuple[object, object]]) -> str:
    return listed(f"{key} is {json.dumps(new)}, not {json.dumps(old)}" for key, (old, new) in changes.items())


def with_settings_of(config: Config, donor: Config) -> Config:
    """Return `donor`, with all that does not change the computation taken from `config`."""
    merged = {key: value for key, value in config.items() if not key.startswith("rope")}
    for key, value in donor.items():
        if isinstance(value, dict) and isinstance(config.get(key), dict) and key.endswith("_config"):
            merged[key] = config[key] if _HARMLESS.fullmatch(key) else with_settings_of(config[key], value)
        elif not _HARMLESS.fullmatch(key):
            merged[key] = value
    has_rope = any(key.startswith("rope") for key in donor)
    return merged if has_rope else {key: value for key, value in config.items() if key.startswith("rope")} | merged


def _counts_alone(key: str, value: object, is_added: bool) -> bool:
    last = key.rpartition(".")[2]
    if last == "rope_theta" or not value:  # Where one config has no theta, the family's default applies.
        return False
    return ".rope." in f".{key}" if not is_added else any(map(_MATTERS_WHEN_ADDED.fullmatch, key.split(".")))


def _flattened(config: Config) -> dict[str, object]:
    """Return the settings by dotted name, with RoPE spelled alike for transformers 4 and 5."""
    flat: dict[str, object] = {}
    for key, value in config.items():
        if key in ("rope_scaling", "rope_parameters") and isinstance(value, dict):
            spelled = {"rope_type" if name == "type" else name: item for name, item in value.items()}
            if spelled.get("rope_type") == "default":
                del spelled["rope_type"]
            shared = {name: spelled.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in spelled}
            flat |= shared | {f"rope.{name}": item for name, item in spelled.items()}
        elif isinstance(value, dict) and key.endswith("_config"):
            flat |= {f"{key}.{name}": item for name, item in _flattened(value).items()}
        else:
            flat[key] = value
    return flat
