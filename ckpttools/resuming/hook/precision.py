"""Checking, on the first step of a resume, that the layers compute in the precision that was asked for."""

from __future__ import annotations

from typing import Any

from .session import Session


class PrecisionCheck:
    """Reads the dtype of what linear and convolutional layers produce, whichever framework runs them."""

    def __init__(self, torch: Any, session: Session) -> None:
        self._torch = torch
        self._session = session
        self._wanted = torch.bfloat16 if session.settings.precision == "bf16" else torch.float32
        self._dtypes: set[Any] = set()
        self._hook = torch.nn.modules.module.register_module_forward_hook(self._after_forward)

    def _after_forward(self, layer: Any, _: Any, output: Any) -> None:
        torch = self._torch
        if _is_compiling(torch) or not (self._session.loaded and _multiplies(torch, layer)):
            return
        # A frozen teacher or an evaluation is not the training.
        if not getattr(output, "requires_grad", False):
            return
        self._dtypes.add(output.dtype)
        if output.dtype in (torch.float16, torch.bfloat16) and output.dtype != self._wanted:
            self._refuse(f"a {type(layer).__name__} layer computes in {output.dtype}")

    def conclude(self, *, may_run_later: bool) -> None:
        """Call around an optimizer's step. One that is given a closure runs the model inside its step."""
        if self._hook is None or not self._session.loaded or (may_run_later and not self._dtypes):
            return
        self._hook.remove()
        self._hook = None
        if not self._dtypes:
            self._session.warn(
                f"ckpt could not check that the model computes in {self._session.settings.precision}, "
                "since it is compiled or has no linear or convolutional layer."
            )
        elif self._wanted not in self._dtypes:
            self._refuse(f"the layers compute in {' and '.join(sorted(map(str, self._dtypes)))}")

    def _refuse(self, found: str) -> None:
        precision = self._session.settings.precision
        self._session.refuse(
            "precision_not_applied",
            f"{precision} was asked for, but {found}: the script sets its precision where ckpt cannot reach.",
            f"Set {precision} in the script, or pass `--script-precision`.",
        )


def _multiplies(torch: Any, layer: Any) -> bool:
    # Conv1D is transformers' linear layer for GPT-2.
    return isinstance(layer, (torch.nn.Linear, torch.nn.modules.conv._ConvNd)) or type(layer).__name__ == "Conv1D"


def _is_compiling(torch: Any) -> bool:
    compiler = getattr(torch, "compiler", None)
    return compiler is not None and hasattr(compiler, "is_compiling") and bool(compiler.is_compiling())
