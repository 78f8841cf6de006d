"""A module of the program's own must win over one of its name that we have imported."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Sequence
from importlib.machinery import PathFinder


def _is_hidden(name: str, path: Sequence[str]) -> bool:
    """Whether a fresh import would find another file. Python's built-in and frozen modules always win."""
    loaded = getattr(sys.modules[name], "__spec__", None)
    if not (loaded and loaded.has_location and loaded.name == name):
        return False
    found = PathFinder.find_spec(name, path)
    return bool(found and found.origin and os.path.realpath(found.origin) != os.path.realpath(loaded.origin))


def prefer_those_on(path: Sequence[str], kept: Collection[str] = ()) -> None:
    """The `kept` ones would have been loaded without us too."""
    names = {name for name in sys.modules if "." not in name} - {"__main__", "fasteinsum", *kept}
    hidden = {name for name in names if _is_hidden(name, path)}
    for name in [name for name in sys.modules if name.partition(".")[0] in hidden]:
        del sys.modules[name]
