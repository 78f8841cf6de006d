"""The ways in, and how a profile gets between them and the engine.

Each public or patched function begins by handing its arguments to a fast function, which it finds among its
globals. A profile puts its observer there while it is open, so calls cost nothing more at other times.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from .._extension import engine
from .call import Call, Library


class Hook(NamedTuple):
    scope: dict[str, Any]
    name: str  # of the fast function in that scope. The next three take the same arguments.
    fast: Callable[..., Any]
    whole: Callable[..., Any]  # runs the call as its caller did
    read: Callable[..., Call | None]  # leaves them as they are


# observer(read, whole, fast, by_dispatcher, *arguments) gives the result of `whole` or of `fast`.
Observer = Callable[..., Any]

libraries: dict[str, Library] = {}  # by name. Each adds itself.
_hooks: list[Hook] = []
_observer: Observer | None = None


def add_entry(scope: dict[str, Any], name: str, whole: Callable[..., Any], read: Callable[..., Any]) -> None:
    _hooks.append(Hook(scope, name, scope[name], whole, read))
    set_observer(_observer)


def set_observer(observer: Observer | None) -> None:
    global _observer
    _observer = observer
    for entry in _hooks:
        observed = observer and functools.partial(observer, entry.read, entry.whole, entry.fast, False)
        entry.scope[entry.name] = observed or entry.fast
    engine.set_observer(observer and functools.partial(_observe_native_call, observer))


def _observe_native_call(
    observer: Observer,
    library: str,
    equation: str,
    operands: list[Any],
    run: Callable[[], Any],
    original: Callable[..., Any],
) -> None:
    """For a call that has reached the engine past Python, as through torch's dispatcher."""
    observer(lambda: Call(libraries[library], equation, tuple(operands), original=original), run, run, True)
