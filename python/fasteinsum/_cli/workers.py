"""Carries the patch into spawned workers. Forked ones inherit it."""

from __future__ import annotations

import functools
import sys
from typing import Any

from .._core.imports import when_imported
from .._patch import patch
from .._tune import tune

# concurrent.futures and dask start their processes through the first.
_SPAWNERS = "multiprocessing.spawn", "joblib.externals.loky.backend.spawn", "loky.backend.spawn"


def start(options: dict[str, Any], tunes: bool) -> None:
    """Patches this process, and any that it spawns."""
    patch(**options)
    if tunes:
        tune()
    for spawner in _SPAWNERS:
        when_imported(spawner, functools.partial(_tell_workers, spawner, _Start(options, tunes)))


class _Start:
    """A worker that unpickles this is patched, before it imports the program."""

    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return start, self._arguments


def _tell_workers(spawner: str, message: _Start) -> None:
    spawn: Any = sys.modules[spawner]
    if prepare := getattr(spawn, "get_preparation_data", None):
        spawn.get_preparation_data = lambda *args, **more: prepare(*args, **more) | {"fasteinsum": message}
