"""Carries the patch into the workers that multiprocessing spawns. Forked ones inherit it."""

from __future__ import annotations

import functools
import sys
from typing import Any

from .._core.imports import when_imported
from .._patch import patch
from .._tune import tune


def start(options: dict[str, Any], tunes: bool) -> None:
    """Patches this process, and any that it spawns."""
    patch(**options)
    if tunes:
        tune()
    when_imported("multiprocessing.spawn", functools.partial(_tell_workers, _Start(options, tunes)))


class _Start:
    """A worker that unpickles this is patched, before it imports the program."""

    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return start, self._arguments


def _tell_workers(message: _Start) -> None:
    spawn: Any = sys.modules["multiprocessing.spawn"]
    prepare = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: prepare(name) | {"fasteinsum": message}
