"""One call's arguments, read and checked, and what is done with its result."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ._equation import EinsumError, Shapes, error, from_sublists, repeated_axes
from ._torch.dtypes import DTYPES, promoted
from ._torch.internals import size_hint

_FACTORS_OF: dict[str, Any] = {"i": int, "u": int, "f": int | float, "c": int | float | complex}


def kind_of(dtype: torch.dtype) -> str:
    return (
        "c" if dtype.is_complex else "f" if dtype.is_floating_point else "b" if dtype == torch.bool else "i"
    )


def _number(given: Any, name: str) -> complex:
    if type(given) is int and abs(given) < 1 << 64:
        return given
    if getattr(given, "ndim", None) == 0 and not getattr(given, "requires_grad", False):
        given = given.item()
    if not isinstance(given, numbers.Complex):
        raise TypeError(f"{name} must be a number that needs no gradient, not {given!r:.80}")
    if isinstance(given, numbers.Integral) and abs(int(given)) < 1 << 64:
        return int(given)
    value = complex(given)
    return (
        value
        if value.imag
        else int(value.real)
        if value.real.is_integer() and abs(value) < 1 << 53
        else value.real
    )


class Call(NamedTuple):
    equation: str
    operands: tuple[Any, ...]  # all tensors, or all arrays
    optimize: Any = "auto"
    out: Any = None
    out_dtype: Any = None
    memory_limit: int | str | None = None
    alpha: Any = 1
    beta: Any = 0
    semiring: str | None = None
    original: Callable[..., Any] | None = None  # of the operands: what the patch stands in for, without `out`

    @property
    def shapes(self) -> Shapes:
        return tuple(tuple(map(size_hint, operand.shape)) for operand in self.operands)

    @property
    def has_options(self) -> bool:
        """Other than `out`, `alpha` and `beta`."""
        is_automatic = isinstance(self.optimize, str) and self.optimize == "auto"
        return not (
            is_automatic and self.out_dtype is None and self.memory_limit is None and self.semiring is None
        )

    @property
    def scaling(self) -> tuple[Any, Any] | None:
        return None if self.alpha == 1 and self.beta == 0 else (self.alpha, self.beta)

    def with_plain_factors(self) -> Call:
        """Checks alpha and beta, and makes each the narrowest of int, float and complex."""
        call = self._replace(alpha=_number(self.alpha, "alpha"), beta=_number(self.beta, "beta"))
        if call.beta != 0 and call.out is None:
            raise call.error("beta scales what `out` holds, so it needs an `out`.")
        if call.scaling and call.semiring is not None:
            raise call.error(
                "alpha and beta belong to ordinary arithmetic, and cannot be used with a semiring."
            )
        return call

    def factors_fit(self, kind: str) -> bool:
        """Whether scaling leaves the dtype of a result as it is. Kinds are NumPy's."""
        return all(isinstance(x, _FACTORS_OF.get(kind, ())) for x in (self.alpha, self.beta))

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
        """Puts the result in `out`, beside beta times what it held, unless there is none or that is done."""
        out: torch.Tensor | None = self.out
        if out is None or result is out:
            return result
        if out.device != result.device or not torch.can_cast(result.dtype, out.dtype):
            raise self.error(
                f"out is {out.dtype} on {out.device}, but the result is {result.dtype} on {result.device}."
            )
        if out.shape != result.shape:
            if out.numel() or self.beta != 0:
                raise self.error(
                    f"out has shape {tuple(out.shape)}, but the result has {tuple(result.shape)}."
                )
            out.resize_(result.shape)
        if len(self.operands) == 1:  # the result may be a view of it, and so of `out`
            result = result.clone()
        if self.beta == 0:
            return out.copy_(result)
        if self.beta != 1 and not self._replace(alpha=1).factors_fit(kind_of(out.dtype)):
            raise self.error(f"out is {out.dtype}, which cannot be scaled by beta={self.beta}.")
        return (out if self.beta == 1 else out.mul_(self.beta)).add_(result)


def split_arguments(args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """The equation and the operands, from any of torch.einsum's three forms."""
    if len(args) < 2:
        raise EinsumError("einsum needs an equation and an operand, or an operand and its list of labels")
    if isinstance(args[0], torch.Tensor):
        return from_sublists(args)
    return args[0], tuple(args[1]) if len(args) == 2 and isinstance(args[1], list | tuple) else args[1:]


def spread(result: torch.Tensor, equation: str, zero: float) -> torch.Tensor:
    """Puts the result on the diagonal that the output's repeated labels describe."""
    axes = repeated_axes(equation, result.dim())
    for axis, source in enumerate(axes):
        if (first := axes.index(source)) < axis:
            moved = result.movedim(first, -1)
            result = torch.diag_embed(moved, dim1=first, dim2=axis)
            if zero:
                result = result.where(
                    torch.diag_embed(torch.ones_like(moved, dtype=torch.bool), dim1=first, dim2=axis), zero
                )
    return result
