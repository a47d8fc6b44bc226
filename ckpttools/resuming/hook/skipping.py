"""Leaving out one update. Weights, moments and the loss scale stay as they are; the scheduler and the data go on."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from typing import Any, Iterator

from .patching import replaced


def skip_accelerated_step(optimizer: Any) -> None:
    """In place of `AcceleratedOptimizer.step`."""
    optimizer.optimizer.zero_grad()
    optimizer._is_overflow = False
    if optimizer.scaler is not None:  # Clipping has unscaled the gradients, which is allowed once for each update.
        getattr(optimizer.scaler, "_per_optimizer_states", {}).clear()


@contextmanager
def engine_without_update(engine: Any) -> Iterator[None]:
    """Around DeepSpeed's `_take_model_step`. ZeRO is told of an overflow, as only it can clear its partitions."""
    optimizer = engine.optimizer
    zero_step = optimizer.step

    def overflow(*_: Any, **__: Any) -> None:
        optimizer.overflow = True

    def step(*_: Any, **__: Any) -> None:
        if hasattr(optimizer, "averaged_gradients"):
            zero_step()
        for clear in ("clear_hp_grads", "clear_lp_grads"):
            getattr(optimizer, clear, lambda: None)()
        if hasattr(optimizer, "overflow"):
            optimizer.overflow = False  # Or the engine would hold the scheduler back.

    with ExitStack() as stack:
        stack.enter_context(replaced(optimizer, "step", step))
        stack.enter_context(replaced(optimizer, "_update_scale", overflow))
        stack.enter_context(replaced(engine, "torch_autocast_z0_gradscaler", None))
        yield
