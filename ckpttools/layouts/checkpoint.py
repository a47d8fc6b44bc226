"""What every reader returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from ckpttools.tensors.lazy import TensorMap


@dataclass
class Checkpoint:
    kind: str
    path: Path
    """The file or folder that was read; for ZeRO, the tag folder."""
    tensors: TensorMap
    files: list[Path]
    """No job may replace these."""
    folder: Path | None = None
    """Where its config and tokenizer would be."""
    frozen: frozenset[str] = frozenset()
    """Parameters that the optimizer did not train, where the files say so."""
    buffers: frozenset[str] = frozenset()
    details: dict[str, object] = field(default_factory=dict)
    """Facts for people and for JSON, such as the step."""
    notes: list[str] = field(default_factory=list)
    """Choices made on the user's behalf."""
    warnings: list[str] = field(default_factory=list)
    lacks: str | None = None
    """A warning that frozen weights were not saved, which matters to a whole model but not to an adapter."""

    @property
    def all_warnings(self) -> list[str]:
        return [self.lacks, *self.warnings] if self.lacks else list(self.warnings)
