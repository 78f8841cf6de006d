"""The functions that cotengra asks of a back end for slicing and for stripping exponents.

They are no part of our interface: each passes its arguments to the library that the arrays belong to.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

_NAMES = frozenset({"abs", "array", "log10", "max", "stack"})


def find(name: str) -> Callable[..., Any]:
    if name not in _NAMES:
        raise AttributeError(f"module 'fasteinsum' has no attribute {name!r}")

    def forward(first: Any, *rest: Any) -> Any:
        import autoray  # cotengra's own way to do so

        return autoray.do(name, first, *rest, like=first[0] if name == "stack" else first)

    return forward
