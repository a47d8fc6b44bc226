"""Where a script's own training loop is, since such a loop tells nobody that it has ended."""

from __future__ import annotations

import ast
import dis
import linecache
from contextlib import suppress
from types import CodeType, FrameType

from .activity import main_stack


class OwnLoop:
    """Made within a step. It holds no function's frame, which would keep that function's tensors alive."""

    def __init__(self) -> None:
        frames = list(main_stack())[::-1]
        self._script = next((f for f in frames if f.f_code.co_name == "<module>" and _is_main(f)), None)
        # A library's loop around the script, such as a search over settings, is not the training's.
        in_scripts = [frame for frame in frames if "-packages" not in frame.f_code.co_filename]
        self._loop = next(filter(None, map(_loop_around, in_scripts + frames)), None)

    def was_left(self) -> bool:
        if self._loop is None:
            return False
        code, lines = self._loop
        return not any(f.f_code is code and (f.f_lineno or lines[0]) in lines for f in main_stack())

    def script_ran_to_its_end(self) -> bool:
        """At exit: whether the script returned, as opposed to raising or calling `sys.exit`."""
        frame = self._script
        return frame is not None and dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")


def _is_main(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "__main__"


def _loop_around(frame: FrameType) -> tuple[CodeType, range] | None:
    code = frame.f_code
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(code.co_filename)))):  # Outer nodes come first.
            if isinstance(node, (ast.For, ast.While)) and node.lineno >= code.co_firstlineno:
                lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
                if frame.f_lineno in lines:
                    return code, lines
    return None
