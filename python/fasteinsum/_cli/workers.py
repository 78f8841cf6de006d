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

# A new worker searches its working folder first, where a module of the program's may have the name of one
# that we need. So we are imported along the path that we were found on.
_IN_WORKER = """
import sys
before, loaded, sys.path[:] = list(sys.path), {*sys.modules}, our_path
from fasteinsum._cli import own_modules, workers
workers.start(options, tunes, our_path)
sys.path[:] = before
own_modules.prefer_those_on(programs_path, kept=loaded)
"""


def start(options: dict[str, Any], tunes: bool, our_path: list[str]) -> None:
    """Patches this process, and any that it spawns."""
    patch(**options)
    if tunes:
        tune()
    names = {"options": options, "tunes": tunes, "our_path": our_path}
    for spawner in _SPAWNERS:
        when_imported(spawner, functools.partial(_tell_workers, spawner, _Start(names)))


class _Start:
    """A worker that unpickles this is patched, before it imports the program."""

    def __init__(self, names: dict[str, Any]) -> None:
        self._names = names

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_IN_WORKER, self._names | {"programs_path": sys.path})


def _tell_workers(spawner: str, message: _Start) -> None:
    spawn: Any = sys.modules[spawner]
    if prepare := getattr(spawn, "get_preparation_data", None):
        spawn.get_preparation_data = lambda *args, **more: prepare(*args, **more) | {"fasteinsum": message}
