"""The settings that decide a training, as far as its arguments show them."""

from __future__ import annotations

import enum
import re
from typing import Any

from .patching import Function, Patches

_DECIDES = re.compile(
    r"(^|_)(lr|rate|seed|batch|accumulation|warmup|schedule|scheduler|decay|beta\d?|eps|epsilon|clip|norm|optim|optimizer"
    r"|epochs?|iters|data|dataset|model|revision|lora|dropout|seq|length|block|precision|fp16|bf16|dtype|smoothing)(_|$)"
    r"|^train_file"
)
_SECRET_OR_PASSING = re.compile(
    r"(^|_)(token|key|secret|password|auth|credentials?|port|addr|host|url|rank|out|output|cache|resume|hub|log|logging"
    r"|report|save|eval|workers|run|best|tmp)(_|$)"
)
# Addresses with credentials, dates and times, and the scratch folders of one job.
_SECRET_OR_PASSING_VALUE = re.compile(r"://.*[@?]|\bhf_\w{20}|\d{4}-?\d\d-?\d\d[-_T/ ]\d\d|^/(tmp|dev/shm)/.*\d{4}")
_SETS_THE_LENGTH = re.compile(
    r"(^|\.)((max|num|n|total|train|training)_)*(steps?|epochs?|iters?|iterations|updates)(_num)?$"
)
_LONGEST_VALUE = 200


def deciding(arguments: dict[str, Any]) -> dict[str, Any]:
    """Those of a script's arguments whose names say that they matter. A name that says nothing may hold a secret."""
    return {
        name: value
        for name, value in arguments.items()
        if _DECIDES.search(str(name).lower()) or sets_the_length(str(name))
    }


def sets_the_length(name: str) -> bool:
    return bool(_SETS_THE_LENGTH.search(name.lower()))


def as_text(settings: dict[str, Any]) -> dict[str, str]:
    texts = {name: _text(value) for name, value in settings.items() if not _SECRET_OR_PASSING.search(name.lower())}
    return {
        name: text[:_LONGEST_VALUE]
        for name, text in texts.items()
        if text is not None and not _SECRET_OR_PASSING_VALUE.search(text)
    }


def _text(value: Any) -> str | None:
    """None for an object, whose text may hold its address, and for a mapping, which may hold anything."""
    if isinstance(value, enum.Enum):
        return _text(value.value)
    if isinstance(value, (list, tuple)):
        parts = [_text(part) for part in value]
        return None if None in parts else ", ".join(map(str, parts))
    return str(value) if isinstance(value, (str, int, float, type(None))) or hasattr(value, "__fspath__") else None


def patch_argparse(module: Any, patches: Patches, session: Any) -> None:
    @patches.around(module.ArgumentParser, "parse_known_args")
    def parse(original: Function, parser: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(parser, *args, **kwargs)
        session.arguments.update(deciding(getattr(result[0], "__dict__", {})))
        session.resume_flag.offer(parser, result[0], may_give=session.resuming and not session.loaded)
        return result


def patch_argument_files(module: Any, patches: Patches, session: Any) -> None:
    """HfArgumentParser reads JSON and YAML without argparse."""
    if hasattr(getattr(module, "HfArgumentParser", None), "parse_dict"):

        @patches.around(module.HfArgumentParser, "parse_dict")
        def parse(original: Function, *args: Any, **kwargs: Any) -> Any:
            groups = original(*args, **kwargs)
            for group in groups:
                session.arguments.update(deciding(getattr(group, "__dict__", {})))
            return groups
