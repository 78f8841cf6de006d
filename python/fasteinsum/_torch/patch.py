"""The patch of torch: torch.einsum's code, two operators in the dispatcher, and torch.compile's back end."""

from __future__ import annotations

import operator
from typing import Any

import torch

from .._core.entries import add_entry
from .._core.equation import MAX_EQUATION_LENGTH, EinsumError, can_read_twice, without_repeats
from .._core.swap import Swap, template
from .adapter import dispatch_tensors, read_call
from .binding import binding
from .internals import TORCH_EINSUM, hide_from_dynamo, original_einsum, precede_inductor


def _dispatch_as_torch(args: tuple[Any, ...]) -> torch.Tensor:
    """Under the patch, what torch.einsum refuses as a mistake gets torch's own message."""
    if not _has_torchs_form(args):
        return original_einsum(*args)
    try:
        return dispatch_tensors(args, {})
    except EinsumError as ours:
        try:
            return original_einsum(*args)
        except (RuntimeError, ValueError) as theirs:
            raise EinsumError(*theirs.args) from ours


def _has_torchs_form(args: tuple[Any, ...]) -> bool:
    """No output label is repeated, and sublists hold no label but whole numbers."""
    if args and isinstance(args[0], str):
        return without_repeats(args[0]) == args[0]
    sublists = [*args[1::2], *args[len(args) - len(args) % 2 :]]
    if not all(map(can_read_twice, sublists)):
        return False
    if any(len(labels) > MAX_EQUATION_LENGTH for labels in sublists):
        raise EinsumError(f"a sublist holds more than {MAX_EQUATION_LENGTH:,} labels")
    try:
        numbers = [[operator.index(label) for label in labels if label is not ...] for labels in sublists]
    except TypeError:
        return False
    repeats = len(args) % 2 and len(set(numbers[-1])) < len(numbers[-1])
    return not repeats and all(number >= 0 for labels in numbers for number in labels)


_try_einsum = binding.try_torch


@template
def einsum(*args: Any) -> Any:
    here: Any = "THIS MODULE"
    result = here._try_einsum(args)
    if result is NotImplemented:
        return here.original_einsum(*args)
    return here._dispatch_as_torch(args) if result is None else result


add_entry(globals(), "_try_einsum", lambda args: einsum(*args), read_call)
hide_from_dynamo(einsum)
_EINSUM = Swap("torch.einsum", TORCH_EINSUM, einsum)


def _use_kernels(graph: torch.fx.GraphModule) -> None:
    from .rewriting import use_kernels  # which imports Dynamo

    if not binding.einsum_has_rival():
        use_kernels(graph)


def set_patched(on: bool) -> None:
    _EINSUM.set(on)
    binding.override_aten(on)
    precede_inductor(_use_kernels if on else None)


def set_matmul_patched(on: bool) -> None:
    binding.override_matmul(on)
    binding.override_attention(on)
    binding.override_convolutions(on)
