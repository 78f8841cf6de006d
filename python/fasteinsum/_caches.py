"""Caches that cache_clear() empties."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])
_clearers: list[Callable[[], None]] = []


def cached(function: _Function) -> _Function:
    remembering = functools.lru_cache(maxsize=1024)(function)
    _clearers.append(remembering.cache_clear)
    return cast(_Function, remembering)


def clear() -> None:
    for clear_one in _clearers:
        clear_one()
