"""The public entry point."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from torch.compiler import is_dynamo_compiling

from ._dispatch import dispatch
from ._extension import engine
from ._numpy import arrays
from ._order.paths import Optimize
from ._torch.internals import script_as_einsum

_try_einsum = engine.try_einsum
_ONE, _ZERO = 1, 0


def einsum_with_options(
    *args: Any,
    optimize: Optimize = "auto",
    out: Any = None,
    out_dtype: Any = None,
    memory_limit: int | str | None = None,
    alpha: complex = _ONE,
    beta: complex = _ZERO,
    semiring: str | None = None,
) -> Any:
    """einsum(equation, *operands): everything that torch.einsum takes, and the same result.

    NumPy arrays give an array, by NumPy's rules.

    Args:
        optimize: The order of three or more operands. "auto" follows torch.backends.opt_einsum, and False
            is left to right. An opt_einsum strategy's name, a PathOptimizer or a path works too.
        out: Where to write the result to. It may have any strides, and may overlap an operand.
        out_dtype: A wider dtype to compute and return, such as float32 for 16-bit operands.
        memory_limit: The most memory to use beyond operands and result, in bytes or as text like "256MiB".
        alpha, beta: Give alpha * result + beta * out. With beta=0, what `out` holds is never read.
        semiring: "log", "max_plus" or "min_plus" in place of sums and products.
    """
    if is_dynamo_compiling():
        # Imported here because registering with Dynamo imports it, which takes about a second.
        from ._torch.compiled import trace

        return trace(args, optimize, out, out_dtype, memory_limit, alpha, beta, semiring)
    if out_dtype is None and memory_limit is None and semiring is None:
        if out is None and alpha is _ONE and beta is _ZERO:
            result = _try_einsum(args, optimize)
        else:
            result = engine.try_into(args, optimize, out, alpha, beta)
        if result is not None:
            return result
    if found := arrays.split_arguments(args):
        return arrays.dispatch(*found, optimize, out, out_dtype, memory_limit, alpha, beta, semiring)
    return dispatch(args, optimize, out, out_dtype, memory_limit, alpha, beta, semiring)


if TYPE_CHECKING:
    einsum = einsum_with_options
else:
    # Filling in the defaults of six more keywords would take a tenth of a tiny call.
    @functools.wraps(einsum_with_options, assigned=["__doc__"])
    def einsum(*args, optimize="auto", **options):
        if options or is_dynamo_compiling() or (result := _try_einsum(args, optimize)) is None:
            return einsum_with_options(*args, optimize=optimize, **options)
        return result


script_as_einsum(einsum)
