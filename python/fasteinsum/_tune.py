"""Turns tuning on and off."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from ._core.imports import when_imported

if TYPE_CHECKING:
    import torch

    from ._triton.tuner import Tuner

_active: set[_Tuning] = set()


@functools.cache
def _tuner() -> Tuner:
    from ._triton.tuner import Tuner

    return Tuner()


def _choose(record: dict[str, Any], device: torch.device, tf32: bool, may_tune: bool) -> Any:
    from ._triton.launches import Step

    return _tuner().choose(Step.of(record), device, tf32, may_tune and bool(_active))


def _start_tuning() -> None:
    from ._torch.binding import LOADED, binding

    if LOADED:
        binding.start_tuning(_choose)


class _Tuning:
    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        _active.discard(self)


def tune() -> _Tuning:
    """Try our own kernels on each new step on a GPU, and keep those that are right and faster than ATen.

    It lasts for good, or until the end of `with fasteinsum.tune():`. What was chosen by then stays in use.
    On the CPU, or without Triton, it changes nothing.
    """
    _active.add(held := _Tuning())
    when_imported("torch", _start_tuning)
    return held
