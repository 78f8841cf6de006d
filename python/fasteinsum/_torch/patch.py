"""Routes torch.einsum to fasteinsum.

The function keeps its identity and gets new code. That reaches callers who imported it earlier, and
leaves TorchScript, fx, Dynamo and __torch_function__ tables, which all match it by identity, working.
"""

from __future__ import annotations

import operator
import threading
from typing import Any

import torch

from .._dispatch import dispatch
from .._equation import EinsumError, without_repeats
from .._extension import engine
from .internals import TORCH_EINSUM, hide_from_dynamo, original_einsum


def _dispatch_as_torch(args: tuple[Any, ...]) -> torch.Tensor:
    """Under the patch, what torch.einsum refuses as a mistake gets torch's own message."""
    try:
        if _has_torchs_form(args):
            return dispatch(args)
    except EinsumError as ours:
        try:
            return original_einsum(*args)
        except (RuntimeError, ValueError) as theirs:
            raise EinsumError(*theirs.args) from ours
    return original_einsum(*args)


hide_from_dynamo(_dispatch_as_torch.__code__)


def _has_torchs_form(args: tuple[Any, ...]) -> bool:
    """No output label is repeated, and sublists hold no label but whole numbers."""
    if args and isinstance(args[0], str):
        return without_repeats(args[0]) == args[0]
    sublists = [*args[1::2], *args[len(args) - len(args) % 2 :]]
    try:
        numbers = [[operator.index(label) for label in labels if label is not ...] for labels in sublists]
    except TypeError:
        return False
    repeats = len(args) % 2 and len(set(numbers[-1])) < len(numbers[-1])
    return not repeats and all(number >= 0 for labels in numbers for number in labels)


_fasteinsum_try = engine.try_einsum
_fasteinsum_dispatch = _dispatch_as_torch
_fasteinsum_error = EinsumError


def einsum(*args: Any) -> torch.Tensor:
    # This code runs with torch.functional's globals, where patch() puts these names.
    try:
        result = _fasteinsum_try(args, "auto")
    except _fasteinsum_error:
        result = None
    return _fasteinsum_dispatch(args) if result is None else result


hide_from_dynamo(einsum.__code__)

_TORCHS_CODE = original_einsum.__code__
_lock = threading.RLock()
_patches: set[_Patch] = set()


def _end(patches: set[_Patch]) -> None:
    with _lock:
        _patches.difference_update(patches)
        if not _patches:
            TORCH_EINSUM.__code__ = _TORCHS_CODE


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
