"""Gives a function new code, and keeps its identity.

That reaches callers who imported it earlier, and leaves working whatever matches it by identity: TorchScript,
fx, Dynamo, __torch_function__ tables and NumPy's dispatchers.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

from .imports import stop_waiting, when_imported

_NOT_FOR_DYNAMO = "_torchdynamo_disable"  # which would trace into a template, and fail at its module

_Function = TypeVar("_Function", bound=Callable[..., Any])


def copy_of(function: types.FunctionType) -> Callable[..., Any]:
    """Its code in a function of its own, which a swap does not touch."""
    copy = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def template(function: _Function) -> _Function:
    """Makes a function's code independent of its globals: its constant "THIS MODULE" becomes its module."""
    module, code = sys.modules[function.__module__], function.__code__
    constants = tuple(module if value == "THIS MODULE" else value for value in code.co_consts)
    function.__code__ = code.replace(co_consts=constants)
    return function


class Swap:
    """The new code, which runs with the function's globals, is that of a template."""

    def __init__(self, function: types.FunctionType, template: Callable[..., Any]) -> None:
        self.function, self._own_code, self._template = function, function.__code__, template

    def set(self, on: bool) -> None:
        self.function.__code__ = self._template.__code__ if on else self._own_code


class LateSwaps:
    """Swaps functions of a library that may be imported before the patch, after it, or never."""

    def __init__(self, module: str, *templates: Callable[..., Any]) -> None:
        """Each template has the name of the function that it stands in for."""
        self._module, self._templates = module, templates
        self._swaps: list[Swap] = []
        self.originals: dict[str, Callable[..., Any]] = {}

    def _apply(self) -> None:
        for new in self._templates:
            function = getattr(sys.modules[self._module], new.__name__, None)
            if isinstance(function, types.FunctionType) and not function.__closure__:
                self.originals[new.__name__] = copy_of(function)
                self._swaps.append(Swap(function, new))
                self._swaps[-1].set(True)
                vars(function)[_NOT_FOR_DYNAMO] = True

    def set(self, on: bool) -> None:
        if on:
            return when_imported(self._module, self._apply)
        stop_waiting(self._module)
        while self._swaps:
            swap = self._swaps.pop()
            swap.set(False)
            del vars(swap.function)[_NOT_FOR_DYNAMO]
