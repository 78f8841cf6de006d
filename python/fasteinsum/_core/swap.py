"""Gives a function new code, and keeps its identity.

That reaches callers who imported it earlier, and leaves working whatever matches it by identity: TorchScript,
fx, Dynamo, __torch_function__ tables and NumPy's dispatchers.
"""

from __future__ import annotations

import inspect
import operator
import sys
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard, TypeVar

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


def _parameters(code: types.CodeType) -> tuple[object, ...]:
    """What a caller can tell of them. Libraries rename their positional ones."""
    keywords = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
    return code.co_argcount, keywords, code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)


def can_swap(function: object, template: Callable[..., Any]) -> TypeGuard[types.FunctionType]:
    """A new release of its library may have dropped the function, or changed its parameters."""
    return (
        isinstance(function, types.FunctionType)
        and not function.__closure__
        and _parameters(function.__code__) == _parameters(template.__code__)
    )


def warn_unpatched(name: str) -> None:
    warnings.warn(f"fasteinsum does not know this release's {name}, and leaves it as it is", stacklevel=2)


class Swap:
    """The new code, which runs with the function's globals, is that of a template."""

    def __init__(self, name: str, function: object, template: Callable[..., Any]) -> None:
        self._name, self._template = name, template
        self.function = function if can_swap(function, template) else None
        self._own_code = self.function.__code__ if self.function else template.__code__

    def set(self, on: bool) -> None:
        if self.function:
            self.function.__code__ = self._template.__code__ if on else self._own_code
        elif on:
            warn_unpatched(self._name)


class LateSwaps:
    """Swaps functions of a library that may be imported before the patch, after it, or never."""

    def __init__(self, module: str, *templates: Callable[..., Any], needs: Sequence[str] = ()) -> None:
        """Each template has the name of the function that it stands in for. They use the names in `needs`."""
        self._module, self._templates, self._needs = module, templates, needs
        self._swaps: list[Swap] = []
        self.originals: dict[str, Callable[..., Any]] = {}

    def _apply(self) -> None:
        module = sys.modules[self._module]
        try:
            for name in self._needs:
                operator.attrgetter(name)(module)
        except AttributeError:
            return warn_unpatched(self._module)
        for new in self._templates:
            swap = Swap(f"{self._module}.{new.__name__}", getattr(module, new.__name__, None), new)
            if swap.function:
                self.originals[new.__name__] = copy_of(swap.function)
                vars(swap.function)[_NOT_FOR_DYNAMO] = True
            self._swaps.append(swap)
            swap.set(True)

    def set(self, on: bool) -> None:
        if on:
            return when_imported(self._module, self._apply)
        stop_waiting(self._module)
        while self._swaps:
            swap = self._swaps.pop()
            swap.set(False)
            if swap.function:
                del vars(swap.function)[_NOT_FOR_DYNAMO]
