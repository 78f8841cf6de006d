"""The patch of torch: torch.einsum's code, two operators in the dispatcher, and torch.compile's back end."""

from __future__ import annotations

import operator
from typing import Any

import torch

from .._dispatch import dispatch
from .._equation import EinsumError, without_repeats
from .._extension import LOADED, engine
from .._swap import Swap
from .internals import TORCH_EINSUM, forget_dispatch, hide_from_dynamo, original_einsum, precede_inductor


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


def einsum(*args: Any) -> Any:
    hooks: Any = "HOOKS"
    result = hooks.fast(args, "auto")
    return hooks.slow(args) if result is None else result


_EINSUM = Swap(TORCH_EINSUM, einsum, fast=engine.try_tensors, slow=_dispatch_as_torch)
hide_from_dynamo(_EINSUM.code)


def _use_kernels(graph: torch.fx.GraphModule) -> None:
    from .compiled import use_kernels  # which imports Dynamo

    use_kernels(graph)


def set_patched(on: bool) -> None:
    _EINSUM.set(on)
    if LOADED:
        engine.override_aten(on)
        forget_dispatch()
        precede_inductor(_use_kernels if on else None)
