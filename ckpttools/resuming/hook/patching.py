"""Wrapping a framework's functions just after it is imported."""

from __future__ import annotations

import functools
import sys
from contextlib import contextmanager
from types import ModuleType
from typing import Any, Callable, Iterator

Function = Callable[..., Any]


class MisfitError(Exception):
    """The framework lacks something that the hook relies on."""


class Patches:
    """The wrappers for one module. None is applied until all of them are known to fit."""

    def __init__(self) -> None:
        self._planned: list[tuple[Any, str, Any]] = []

    def around(self, owner: Any, name: str, *parameters: str) -> Callable[[Function], None]:
        """The decorated function gets the original and then its arguments, which must include `parameters`."""
        planned = [value for known, same, value in self._planned if known is owner and same == name]
        original = planned[-1] if planned else need(owner, name)
        if parameters:
            import inspect

            for parameter in parameters:
                if parameter not in inspect.signature(original).parameters:
                    raise MisfitError(f"{_label(owner)}.{name} takes no {parameter}")

        def plan(wrapper: Function) -> None:
            @functools.wraps(original)
            def wrapped(*args: Any, **kwargs: Any) -> Any:
                return wrapper(original, *args, **kwargs)

            self.replace(owner, name, wrapped)

        return plan

    def replace(self, owner: Any, name: str, value: Any) -> None:
        self._planned.append((owner, name, value))

    def apply(self) -> None:
        for owner, name, value in self._planned:
            setattr(owner, name, value)


def need(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise MisfitError(f"{_label(owner)}.{name} is missing")
    return getattr(owner, name)


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give one object an attribute of its own for a while."""
    fields = vars(owner)
    before = {name: fields[name]} if name in fields else {}
    fields[name] = value
    try:
        yield
    finally:
        fields.pop(name, None)
        fields.update(before)


def _label(owner: Any) -> str:
    return str(getattr(owner, "__name__", type(owner).__name__))


class Call:
    """A call whose arguments can be read and changed by name, however they were passed."""

    def __init__(self, function: Function, *args: Any, **kwargs: Any) -> None:
        import inspect

        self._function = function
        self._bound = inspect.signature(function).bind(*args, **kwargs)
        self._bound.apply_defaults()
        self.arguments = self._bound.arguments

    def __call__(self) -> Any:
        return self._function(*self._bound.args, **self._bound.kwargs)


class AfterImport:
    """An entry of `sys.meta_path` that lets the other finders work and then calls back."""

    def __init__(self, names: set[str], callback: Callable[[ModuleType], None]) -> None:
        self._names = names
        self._callback = callback
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._names or name in self._searching:
            return None
        self._searching.add(name)
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next((spec for spec in specs if spec is not None), None)
        finally:
            self._searching.discard(name)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_call_back(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # One loader may serve a whole archive.
                self._callback(module)

        spec.loader.exec_module = execute_and_call_back  # type: ignore[method-assign]
        return spec
