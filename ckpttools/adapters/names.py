"""An adapter names tensors as the model in memory did. The base's files keep the names they were published with."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable

# Both sides are reduced to one spelling, so it does not matter which transformers release wrote which.
_SAME_SPELLING = tuple(
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^(model\.)?(language_model\.(model\.)?)?", ""),
        (r"^(vision_tower|vision_model)\.vision_model\.", r"\1."),
        (r"^embed_out\.", "lm_head."),
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"\.mlp\.router(\.layer)?\.", ".mlp.gate."),
        (r"\.mlp\.input_linear\.weight", ".mlp.experts.gate_up_proj"),
        (r"\.mlp\.output_linear\.weight", ".mlp.experts.down_proj"),
        (r"(\.experts\.\d+)\.w1\.", r"\1.gate_proj."),
        (r"(\.experts\.\d+)\.w2\.", r"\1.down_proj."),
        (r"(\.experts\.\d+)\.w3\.", r"\1.up_proj."),
        (r"LayerNorm\.gamma$", "LayerNorm.weight"),
        (r"LayerNorm\.beta$", "LayerNorm.bias"),
        # ViT and its relatives.
        (r"\bencoder\.layer\.", "layers."),
        (r"\.attention\.attention\.([qkv])(uery|ey|alue)\.", r".attention.\1_proj."),
        (r"\.attention\.output\.dense\.", ".attention.o_proj."),
        (r"\.intermediate\.dense\.", ".mlp.fc1."),
        (r"\.output\.dense\.", ".mlp.fc2."),
    )
)
# Without its first part, the name of a layer in one of these would pass for a layer of the language model.
_TOWER = re.compile(r"vis(ion|ual)|audio|image|^(en|de)coder$|^\d+$")


class BaseNames:
    def __init__(self, names: Iterable[str]) -> None:
        self._exact = set(names)
        self._by_spelling: dict[str, list[str]] = defaultdict(list)
        self._by_inner_spelling: dict[str, list[str]] = defaultdict(list)
        for name in sorted(self._exact):
            spelling = _spelling(name)
            self._by_spelling[spelling].append(name)
            if inner := _inner(spelling):
                self._by_inner_spelling[inner].append(name)

    def find(self, name: str) -> str | None:
        """The one tensor that `name` stands for. One side may be the bare model, and the other have a head on it."""
        if name in self._exact:
            return name
        spelling = _spelling(name)
        found = (
            self._by_spelling.get(spelling)
            or self._by_spelling.get(_inner(spelling))
            or self._by_inner_spelling.get(spelling)
        )
        return found[0] if found and not found[1:] else None

    def missing_prefix(self, names: Iterable[str]) -> str:
        """What the adapter's names start with and the base's lack, if the base was saved without its head."""
        pairs = ((name.partition("."), self.find(name)) for name in names)
        return next((first + dot for (first, dot, rest), found in pairs if rest == found), "")


def _spelling(name: str) -> str:
    for pattern, replacement in _SAME_SPELLING:
        name = pattern.sub(replacement, name)
    return name


def _inner(spelling: str) -> str:
    first, _, rest = spelling.partition(".")
    return "" if _TOWER.search(first) or "." not in rest else rest
