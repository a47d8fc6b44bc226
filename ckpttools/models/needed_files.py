"""Files of tensors that are not a model's weights, and without which it does not load."""

from __future__ import annotations

import re
from collections.abc import Collection

from ckpttools.models.file_roles import FileRole, file_role
from ckpttools.storage.stores.request import Fetch

# Qwen2.5-Omni's voices, and the mask of WeatherNext's feature extractor.
_READ_BY_TRANSFORMERS = ("spk_dict.pt", "attention_mask.safetensors")
_MODEL_WEIGHTS = re.compile(r"(\w+_)?model([-.].*)|consolidated\..*")
_LONGEST_TEXT_BYTES = 1 << 22


def needed_tensor_files(names: Collection[str], fetch: Fetch) -> set[str]:
    """Return those of a folder's own files that transformers opens by name, or that the model's custom code names."""
    own = [name for name in names if "/" not in name]
    others = {name for name in own if file_role(name) is FileRole.WEIGHTS and not _MODEL_WEIGHTS.fullmatch(name)}
    needed = others.intersection(_READ_BY_TRANSFORMERS)
    code_files = [name for name in own if name.endswith(".py")]
    if not (others - needed and code_files):
        return needed

    def text(name: str) -> str:
        file = fetch(name)
        return file.head(min(file.size, _LONGEST_TEXT_BYTES)).decode(errors="replace")

    # A training script beside the weights names checkpoints too, so only the modules that a config names count.
    configs = [config for name in own if name.endswith("config.json") and '"auto_map"' in (config := text(name))]
    modules = (name for name in code_files if any(name.removesuffix("py") in config for config in configs))
    code = "".join(map(text, modules))
    return needed | {name for name in others if re.search(rf"""["'/]{re.escape(name)}["']""", code)}
