"""adapter_config.json. Its fields come and go between PEFT releases, so each is read with a default."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ckpttools.adapters.patterns import Patterns
from ckpttools.errors import DamagedError, UnsupportedError
from ckpttools.fixes import UseOption
from ckpttools.formats.tree import mapping_of

KEEP_AS_ADAPTER = "Keep it as an adapter, and load it over its base with `PeftModel.from_pretrained`."

_STREAMED_TYPES = ("LORA", "IA3", "TRAINABLE_TOKENS")
_VIRTUAL_TOKENS = "it feeds the model virtual tokens and changes no weight"
_BY_INPUT = "its update depends on the input"
_UNMERGEABLE_TYPES = {
    **dict.fromkeys(("PROMPT_TUNING", "MULTITASK_PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING"), _VIRTUAL_TOKENS),
    **dict.fromkeys(("CPT", "CARTRIDGE", "ADAPTION_PROMPT"), _VIRTUAL_TOKENS),
    **dict.fromkeys(("XLORA", "POLY"), _BY_INPUT),
}
_UNMERGEABLE_FIELDS = {
    "alora_invocation_tokens": "it acts only after its invocation tokens",
    "arrow_config": _BY_INPUT,
    "use_qalora": "it acts on pooled inputs of a GPTQ model",
}
# Any other switch or sub-config that is set may be a variant with arithmetic of its own.
_KNOWN_SWITCHES = {
    *("use_dora", "use_rslora", "runtime_config", "megatron_config"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
}
_KNOWN_SETTINGS = {
    *_KNOWN_SWITCHES,
    *_UNMERGEABLE_FIELDS,
    # What the merge reads.
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision", "lora_alpha"),
    *("alpha_pattern", "fan_in_fan_out", "init_lora_weights", "modules_to_save", "target_modules", "exclude_modules"),
    *("layers_to_transform", "layer_replication", "target_parameters", "ensure_weight_tying"),
    *("trainable_token_indices", "token_indices"),
    # What the tensors show.
    *("r", "rank_pattern", "layers_pattern", "bias", "lora_bias", "feedforward_modules"),
    # What matters only in training. The last are LoRA+, as Swift saves it, and Unsloth's marks.
    *("inference_mode", "lora_dropout", "megatron_core", "qalora_group_size", "init_ia3_weights", "init_weights"),
    *("merge_weights", "lora_dtype", "lorap_lr_ratio", "lorap_emb_lr", "loraplus_lr_ratio", "unsloth_fixed"),
    # What PEFT 0.2 and Unsloth say of their own arrangement of the factors.
    *("enable_lora", "lora_B_layout", "unsloth_fused_expert_lora"),
}
_INITS_THAT_KEEP_THE_BASE = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_UNSTREAMED_VARIANTS = ("use_bdlora",)
_REPEATABLE_INITS = ("pissa", "olora")
_NAMES_THAT_PEFT_TIES = ("embed_tokens", "lm_head")


@dataclass(frozen=True)
class AdapterConfig:
    fields: dict[str, Any]
    path: Path
    tool: str | None = None
    """The program that wrote the adapter, if PEFT cannot load it. Once restated, its keys are the base's own."""
    common_scale: float | None = None
    """What such a program multiplies every product by, whatever its rank."""

    @property
    def peft_type(self) -> str:
        return str(self.fields.get("peft_type") or "LORA").upper()

    @property
    def release(self) -> tuple[int, ...]:
        """The release of PEFT. Empty, and so lower than any other, before 0.18."""
        return tuple(map(int, re.findall(r"\d+", str(self.fields.get("peft_version")))[:2]))

    @property
    def is_from_memory(self) -> bool:
        """True if PEFT was new enough for transformers 5, whose names in memory are not those of the files."""
        return self.release >= (0, 18) and self.tool is None

    @property
    def base_change(self) -> str | None:
        """The initialisation, if it took something out of the base's weights before training began."""
        init = str(self.fields.get("init_lora_weights")).lower()
        return None if self.peft_type != "LORA" or init in _INITS_THAT_KEEP_THE_BASE else init

    @property
    def variant_without_stream(self) -> str | None:
        if self.peft_type not in _STREAMED_TYPES:
            return self.peft_type
        if self.fields.get("layer_replication") and self.base_change in _REPEATABLE_INITS:
            # The copies of a layer share one weight, from which each takes its part in turn.
            return f"layer_replication with {self.base_change}"
        switches = (name for name, value in self.fields.items() if value and re.fullmatch(r"use_.*|.*_config", name))
        return next((f"LoRA with {name}" for name in switches if name not in _KNOWN_SWITCHES), None)

    @property
    def kept_tied(self) -> bool:
        """True if `ensure_weight_tying` took effect. PEFT goes by two names, and tied no LoRA before 0.19."""
        if not self.fields.get("ensure_weight_tying"):
            return False
        if self.tool is not None:
            return True
        targets, named = self.fields.get("target_modules"), self.names("modules_to_save")
        if self.release >= (0, 19):
            named += self.names("target_modules")
            if isinstance(targets, str):
                with suppress(re.error):
                    named += [name for name in _NAMES_THAT_PEFT_TIES if re.fullmatch(targets, name)]
        return any(name.rpartition(".")[2] in _NAMES_THAT_PEFT_TIES for name in named)

    def unknown_settings(self, known_elsewhere: set[str]) -> dict[str, Any]:
        """Return the fields, other than None, that neither the merge nor `known_elsewhere` accounts for."""
        known = _KNOWN_SETTINGS | known_elsewhere | {name for name in _UNSTREAMED_VARIANTS if not self.fields.get(name)}
        return {name: value for name, value in self.fields.items() if name not in known and value is not None}

    def names(self, field: str) -> list[str]:
        value = self.fields.get(field)
        return [name for name in value if isinstance(name, str)] if isinstance(value, list) else []

    def require_mergeable(self, *, base_is_residual: bool) -> None:
        causes = [(name, why) for name, why in _UNMERGEABLE_FIELDS.items() if self.fields.get(name)]
        if why := _UNMERGEABLE_TYPES.get(self.peft_type):
            causes.append((self.peft_type, why))
        if causes:
            message = f"{self.path} describes an adapter with {causes[0][0]}, which cannot be merged: {causes[0][1]}."
            raise UnsupportedError("unmergeable", message, KEEP_AS_ADAPTER, self.path)
        if self.base_change not in (None, *_REPEATABLE_INITS) and not base_is_residual:
            raise UnsupportedError(
                "changed_base",
                f"{self.path} has init_lora_weights={self.base_change!r}, which changed the base before training "
                "in a way that the adapter does not record.",
                UseOption(
                    "Pass the changed model that the training saved as the base, and add {}.", "base_is_residual"
                ),
                self.path,
            )

    @cached_property
    def _alpha_patterns(self) -> Patterns:
        try:
            return Patterns(mapping_of(self.fields.get("alpha_pattern")))
        except re.error as error:
            raise self.invalid("alpha_pattern", f"has a key that is not a regular expression ({error})") from error

    def alphas(self, module: str) -> list[float]:
        """Return the alpha of each pattern that matches the module, or else the default. The first applies."""
        found = [self.fields["alpha_pattern"][key] for key in self._alpha_patterns.matching(module)]
        alphas = found or [self.fields.get("lora_alpha")]
        if not all(type(alpha) in (int, float) and math.isfinite(alpha) for alpha in alphas):
            raise self.invalid("alpha_pattern" if found else "lora_alpha", "must give a number")
        return alphas

    def scale(self, module: str, rank: int) -> float:
        if self.common_scale is not None:
            return self.common_scale
        return self.alphas(module)[0] / (math.sqrt(rank) if self.fields.get("use_rslora") else rank)

    def saves_whole(self, module: str) -> bool:
        """Return True if `modules_to_save` names the module or one that holds it."""
        return any(f"{ending}." in f"{module}." for ending in self.names("modules_to_save"))

    def parameters_of(self, module: str) -> list[str]:
        """Return the module's parameters that `target_parameters` names."""
        targets = {target: target.rpartition(".")[2] for target in self.names("target_parameters")}
        return sorted({last for target, last in targets.items() if f".{module}.{last}".endswith(f".{target}")})

    def token_indices(self, module: str, count: int) -> list[int]:
        """Return the rows of the module that its `count` trainable tokens replace."""
        field = "token_indices" if self.peft_type == "TRAINABLE_TOKENS" else "trainable_token_indices"
        indices = self.fields.get(field)
        if isinstance(indices, dict):
            own = [value for ending, value in indices.items() if module.endswith(ending)]
            # A tied head holds the embedding's rows without being named.
            indices = next(iter(own or indices.values()), None)
        if (
            not isinstance(indices, list)
            or len(indices) != count
            or not all(type(i) is int and i >= 0 for i in indices)
        ):
            raise self.invalid(field, f"must list the {count} token ids whose rows the adapter holds for {module}")
        return indices

    def invalid(self, field: str, problem: str) -> DamagedError:
        fix = "Set it as the training script did, or copy the file again."
        return DamagedError("bad_adapter_config", f"In {self.path}, {field} {problem}.", fix, self.path)
