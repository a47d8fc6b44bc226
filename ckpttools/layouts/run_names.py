"""The names that Trainer and Accelerate give to what they save."""

from __future__ import annotations

import re
from collections.abc import Iterable

TRAINER_CHECKPOINT = re.compile(r"checkpoint-\d+")
TRAINER_STATE = "trainer_state.json"

_RANDOM_STATES = {
    "trainer": re.compile(r"rng_state(?:_(\d{1,6}))?\.pth"),
    "accelerate": re.compile(r"random_states_(\d{1,6})\.pkl"),
}


def random_states(names: Iterable[str], framework: str) -> dict[int, str]:
    """Those of `names` that are that framework's random state, by rank."""
    matches = map(_RANDOM_STATES[framework].fullmatch, names) if framework in _RANDOM_STATES else ()
    return dict(sorted((int(match[1] or 0), match[0]) for match in matches if match))


def random_state_name(framework: str, rank: int, world_size: int) -> str:
    if framework == "accelerate":
        return f"random_states_{rank}.pkl"
    return f"rng_state_{rank}.pth" if world_size > 1 else "rng_state.pth"
