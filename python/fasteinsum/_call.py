"""One call's arguments, read and checked, and what is done with its result."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ._equation import EinsumError, Shapes, error, from_sublists, repeated_axes
from ._torch.dtypes import DTYPES, promoted
from ._torch.internals import size_hint


class Call(NamedTuple):
    equation: str
    operands: tuple[Any, ...]  # all tensors, or all arrays
    optimize: Any = "auto"
    out: Any = None
    out_dtype: Any = None
    memory_limit: int | str | None = None

    @property
    def shapes(self) -> Shapes:
        return tuple(tuple(map(size_hint, operand.shape)) for operand in self.operands)

    @property
    def has_options(self) -> bool:
        """Other than `out`."""
        is_automatic = isinstance(self.optimize, str) and self.optimize == "auto"
        return not (is_automatic and self.out_dtype is None and self.memory_limit is None)

    def error(self, fault: str) -> EinsumError:
        return error(fault, self.equation, self.shapes)

    def check_out_dtype(self) -> None:
        if (dtype := self.out_dtype) is None:
            return
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"out_dtype must be a torch.dtype, not {dtype!r}")
        common = promoted(operand.dtype for operand in self.operands)
        if dtype not in DTYPES or torch.promote_types(common, dtype) != dtype:
            raise self.error(
                f"out_dtype={dtype} must be a standard dtype, at least as wide as the operands' {common}."
            )

    def deliver(self, result: torch.Tensor) -> torch.Tensor:
        """Copies the result to `out`, unless there is none or it is there already."""
        out: torch.Tensor | None = self.out
        if out is None or result is out:
            return result
        if out.device != result.device or not torch.can_cast(result.dtype, out.dtype):
            raise self.error(
                f"out is {out.dtype} on {out.device}, but the result is {result.dtype} on {result.device}."
            )
        if out.shape != result.shape:
            if out.numel():
                raise self.error(
                    f"out has shape {tuple(out.shape)}, but the result has {tuple(result.shape)}."
                )
            out.resize_(result.shape)
        # With one operand the result may be a view of it, and so of `out`.
        return out.copy_(result.clone() if len(self.operands) == 1 else result)


def split_arguments(args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """The equation and the operands, from any of torch.einsum's three forms."""
    if len(args) < 2:
        raise EinsumError("einsum needs an equation and an operand, or an operand and its list of labels")
    if isinstance(args[0], torch.Tensor):
        return from_sublists(args)
    return args[0], tuple(args[1]) if len(args) == 2 and isinstance(args[1], list | tuple) else args[1:]


def spread(result: torch.Tensor, equation: str) -> torch.Tensor:
    """Puts the result on the diagonal that the output's repeated labels describe."""
    axes = repeated_axes(equation, result.dim())
    for axis, source in enumerate(axes):
        if (first := axes.index(source)) < axis:
            result = torch.diag_embed(result.movedim(first, -1), dim1=first, dim2=axis)
    return result
