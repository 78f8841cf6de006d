"""Gives a function new code, and keeps its identity.

That reaches callers who imported it earlier, and leaves working whatever matches it by identity: TorchScript,
fx, Dynamo, __torch_function__ tables and NumPy's dispatchers.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any


def copy_of(function: types.FunctionType) -> Callable[..., Any]:
    copy = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class Swap:
    """The template's code runs with the function's globals, so it gets its own names another way: its
    constant "HOOKS" becomes an object with the keyword arguments as attributes."""

    def __init__(self, function: types.FunctionType, template: Callable[..., Any], **hooks: Any) -> None:
        self.function, self.own_code = function, function.__code__
        holder = types.ModuleType("hooks")  # since a constant must be hashable
        vars(holder).update(hooks)
        constants = tuple(holder if value == "HOOKS" else value for value in template.__code__.co_consts)
        self.code = template.__code__.replace(co_consts=constants)

    def set(self, on: bool) -> None:
        self.function.__code__ = self.code if on else self.own_code
