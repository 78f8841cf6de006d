"""Routes torch.einsum to fasteinsum.

The function keeps its identity and gets new code. That reaches callers who imported it earlier, and
leaves TorchScript, fx, Dynamo and __torch_function__ tables, which all match it by identity, working.
"""

from __future__ import annotations

import threading
from typing import Any

import torch

from ._dispatch import dispatch_as_torch
from ._equation import EinsumError
from ._extension import engine
from ._torch_internals import TORCH_EINSUM, hide_from_dynamo, original_einsum

_fasteinsum_try = engine.try_einsum
_fasteinsum_dispatch = dispatch_as_torch
_fasteinsum_error = EinsumError


def einsum(*args: Any) -> torch.Tensor:
    # This code runs with torch.functional's globals, where patch() puts these names.
    try:
        result = _fasteinsum_try(args, "auto")
    except _fasteinsum_error:
        result = None
    return _fasteinsum_dispatch(args) if result is None else result


hide_from_dynamo(einsum.__code__)

_lock = threading.RLock()
_patches: set[_Patch] = set()


def _end(patches: set[_Patch]) -> None:
    with _lock:
        _patches.difference_update(patches)
        if not _patches:
            TORCH_EINSUM.__code__ = original_einsum.__code__


class _Patch:
    scoped = False

    def __enter__(self) -> None:
        self.scoped = True

    def __exit__(self, *exception: object) -> None:
        _end({self})


def patch() -> _Patch:
    """Make torch.einsum run fasteinsum, in every thread and for every caller.

    It lasts until unpatch(), or until the end of `with fasteinsum.patch():`. Blocks nest and may overlap
    across threads: torch.einsum is restored when the last one ends.
    """
    with _lock:
        _patches.add(held := _Patch())
        vars(torch.functional).update(
            _fasteinsum_try=_fasteinsum_try,
            _fasteinsum_dispatch=_fasteinsum_dispatch,
            _fasteinsum_error=EinsumError,
        )
        TORCH_EINSUM.__code__ = einsum.__code__
    return held


def unpatch() -> None:
    """Undo every plain call of patch(). If there is none, end the patch of any `with` block too."""
    with _lock:
        _end({held for held in _patches if not held.scoped} or set(_patches))
