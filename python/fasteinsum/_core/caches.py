"""The engine's cache of plans, and the caches that Python keeps beside it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from .._extension import engine

_Function = TypeVar("_Function", bound=Callable[..., Any])
_clearers: list[Callable[[], None]] = [engine.cache_clear]


def cached(function: _Function) -> _Function:
    """Remembers results until cache_clear()."""
    remembering = functools.lru_cache(maxsize=1024)(function)
    _clearers.append(remembering.cache_clear)
    return cast(_Function, remembering)


def cached_by_hand() -> dict[Any, Any]:
    """A dictionary that cache_clear() empties."""
    remembered: dict[Any, Any] = {}
    _clearers.append(remembered.clear)
    return remembered


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    maxsize: int
    currsize: int


def cache_info() -> CacheInfo:
    """The plan cache's statistics. Each call that the engine has run is one hit or one miss."""
    return CacheInfo(**engine.cache_info())


def cache_clear() -> None:
    """Forget every plan, reset the statistics, and return spare memory to the system."""
    for clear in _clearers:
        clear()
