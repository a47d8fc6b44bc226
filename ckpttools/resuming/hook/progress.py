"""The loss and loss scale of each step, reported in batches so that a step never waits for the device."""

from __future__ import annotations

import sys
import time
from typing import Any, Callable, Sequence

_FLUSH_SECONDS = 0.5


class Progress:
    """Only rank 0 is `enabled`: an overflow or a NaN on any rank reaches it through the gradients."""

    def __init__(
        self,
        emit: Callable[..., None],
        step: int,
        skipped_steps: Sequence[int] = (),
        on_step: Callable[[], None] = lambda: None,
    ) -> None:
        self._skipped_steps = skipped_steps
        self._on_step = on_step
        self.enabled = False
        self.step = step
        self._emit = emit
        self._losses: list[Any] = []
        self._pending: list[tuple[int, list[Any], bool, Any]] = []
        self._flushed_at = 0.0

    def note_loss(self, loss: Any) -> None:
        if self.enabled and hasattr(loss, "detach"):
            loss = loss.detach()
            # A copy, since CUDA graphs reuse their outputs.
            self._losses.append(loss.mean() if loss.dim() else loss.clone())

    def end_step(self, step: int, scale: Any, *, losses_add_up: bool = False) -> None:
        """`scale` is a number, a tensor or None. The step's loss is the mean of its parts unless they add up."""
        self.step = step
        self._on_step()
        if step in self._skipped_steps:
            self._losses, scale = [], None
        if self.enabled:
            self._pending.append((step, self._losses, losses_add_up, scale))
            self._losses = []
            if time.monotonic() - self._flushed_at >= _FLUSH_SECONDS:
                self.flush()

    def flush(self) -> None:
        pending, self._pending = self._pending, []
        if not pending:
            return
        losses = iter(_numbers([loss for _, parts, _, _ in pending for loss in parts]))
        scales = iter(_numbers([scale for _, _, _, scale in pending if hasattr(scale, "device")]))
        rows = []
        for step, parts, add_up, scale in pending:
            loss = sum(next(losses) for _ in parts) / (1 if add_up else len(parts)) if parts else None
            scale = next(scales) if hasattr(scale, "device") else scale
            rows.append((step, loss, scale))
        self._emit("steps", rows=rows)
        self._flushed_at = time.monotonic()


def _numbers(tensors: list[Any]) -> list[float]:
    if not tensors:
        return []
    device = tensors[0].device
    stacked = sys.modules["torch"].stack([t if t.device == device else t.to(device) for t in tensors])
    return list(stacked.flatten().tolist())


def scale_of_scaler(scaler: Any) -> Any:
    """`GradScaler.get_scale` would wait for the device."""
    scale = getattr(scaler, "_scale", None)
    return None if scale is None else scale.clone()


def scale_of_engine(engine: Any) -> float | None:
    optimizer = engine.optimizer
    config = getattr(optimizer, "loss_scale_config", optimizer)
    if engine.fp16_enabled() and getattr(config, "dynamic_loss_scale", False):
        return float(getattr(optimizer, "loss_scaler", config).cur_scale)
    return None
