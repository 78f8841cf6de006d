"""Calls on arrays that the engine's fast entry leaves to Python."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch

from .._call import Call
from .._equation import from_sublists, parse, repeated_axes, spell, tensordot_equation, without_repeats
from .._extension import LOADED, engine
from .._memory_limit.run import run_arrays_in_slices
from .._order.formats import to_path
from .._order.paths import follow_torch_flags, normalize, propose
from .._report.profile import observe
from .._semirings import steps as semirings
from .internals import original_einsum, original_tensordot

# A new result lies as with order="K"; the same unless the operands are contiguous; or contiguous.
KEEP, PREFER_ROWS, ROWS = range(3)
ALL_THREADS = 1 << 30


def are_arrays(operands: Sequence[Any]) -> bool:
    """Numbers and lists may stand beside an array, but no tensor."""
    has_array = any(isinstance(x, numpy.ndarray | numpy.generic) for x in operands)
    return has_array and not any(isinstance(x, torch.Tensor) for x in operands)


def as_arrays(operands: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(map(numpy.asanyarray, operands))


def obstacle(arrays: Sequence[Any]) -> str | None:
    """Why NumPy has to run a call on these itself."""
    for array in arrays:
        if type(array) is not numpy.ndarray:
            return "an array subclass"
        if array.dtype.char not in "?bBhHiIlLqQefdFD":
            return f"a dtype without kernels, {array.dtype.name}"
        if not array.dtype.isnative:
            return "another byte order"
    return None if LOADED else "the extension is not loaded"


def _readable(array: Any, dtype: Any) -> Any:
    """A copy, only if the kernels can neither convert the array nor address its elements."""
    is_odd = not array.flags.aligned or any(stride % array.itemsize for stride in array.strides)
    return array.astype(dtype, order="K") if is_odd or array.dtype != dtype else array


def run(call: Call, layout: int = KEEP, threads: int = ALL_THREADS) -> Any:
    """Returns `out` if it could be written directly, and else a new array or scalar, without beta."""
    dtype = numpy.result_type(*call.operands) if call.out_dtype is None else call.out_dtype
    contract = functools.partial(engine.einsum_arrays, call.equation)
    if numpy.result_type(*call.operands) == dtype:
        result = contract(call.operands, call.optimize, call.out, layout, threads, call.scaling)
        if result is not None:
            return result
    operands = tuple(_readable(array, dtype) for array in call.operands)
    return contract(operands, call.optimize, None, layout, threads, call._replace(beta=0).scaling)


def _times(array: Any, factor: complex) -> Any:
    """An integer wraps to the array's dtype, as in the kernels, where NumPy would refuse it."""
    wraps = isinstance(factor, int) and array.dtype.kind in "iu"
    return array * (numpy.array(factor).astype(array.dtype) if wraps else factor)


def scale_and_run(call: Call, route: Callable[[Call], Any], reason: str | None) -> Any:
    """Returns `out`, or else alpha times the result."""
    kind = numpy.result_type(*call.operands).kind if call.out_dtype is None else call.out_dtype.kind
    if call.scaling is None or (reason is None and call.factors_fit(kind)):
        return observe(call, route, reason)
    result = observe(call._replace(out=None, alpha=1, beta=0), route, reason)
    return result if call.alpha == 1 else _times(numpy.asanyarray(result), call.alpha)


def deliver(call: Call, result: Any) -> Any:
    out: Any = call.out
    if out is None or result is out:
        return result
    if out.shape != result.shape or not numpy.can_cast(result.dtype, out.dtype, "same_kind"):
        raise call.error(
            f"out is {out.dtype} of shape {out.shape}, but the result is {result.dtype} of {result.shape}."
        )
    if call.beta != 0:
        if call.beta != 1 and not call._replace(alpha=1).factors_fit(out.dtype.kind) and out.dtype != object:
            raise call.error(f"out is {out.dtype}, which cannot be scaled by beta={call.beta}.")
        result = result + (out if call.beta == 1 else _times(out, call.beta))
    numpy.copyto(out, result)  # which sees to overlap
    return out


def _by_numpy(call: Call) -> Any:
    terms, rank, _ = parse(call.equation, call.shapes)
    pairs = propose(call.equation, call.shapes, follow_torch_flags(call.optimize), native=False).paths[0]
    optimize = len(terms) > 2 and ["einsum_path", *to_path(pairs)]
    return original_einsum(spell(terms, range(rank)), *call.operands, optimize=optimize, dtype=call.out_dtype)


def _in_semiring(call: Call) -> Any:
    dtype = numpy.result_type(*call.operands) if call.out_dtype is None else call.out_dtype
    if dtype.char not in "efd":
        raise call.error(f"semiring={call.semiring!r} needs floating-point operands, not {dtype}.")
    # A tensor has no negative strides, and is always writeable.
    usable = (x if min(x.strides, default=0) >= 0 else x.copy() for x in call.operands)
    tensors = tuple(torch.from_numpy(numpy.require(x, numpy.dtype(dtype.char), ["A", "W"])) for x in usable)
    result = semirings.run(call._replace(operands=tensors, out=None, out_dtype=None)).numpy()
    return result.copy(order="K") if result.ndim else result[()]


def _spread(result: Any, equation: str, zero: float) -> Any:
    axes = repeated_axes(equation, result.ndim)
    whole = numpy.full([result.shape[axis] for axis in axes], zero, result.dtype)
    original_einsum(spell([axes], range(result.ndim)), whole)[...] = result
    return whole


def _checked_dtype(call: Call) -> Any:
    given = call.out_dtype
    dtype = numpy.dtype(str(given).removeprefix("torch.") if isinstance(given, torch.dtype) else given)
    if not numpy.can_cast(common := numpy.result_type(*call.operands), dtype):
        raise call.error(f"out_dtype={dtype} must be at least as wide as the operands' {common}.")
    return dtype


def split_arguments(args: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]] | None:
    """The equation and the operands, or None if they are not arrays."""
    if len(args) < 2:
        return None
    if not isinstance(args[0], str):
        return from_sublists(args) if are_arrays(args[: len(args) - 1 : 2]) else None
    operands = tuple(args[1]) if len(args) == 2 and isinstance(args[1], list | tuple) else args[1:]
    return (args[0], operands) if are_arrays(operands) else None


def dispatch(equation: str, operands: tuple[Any, ...], *options: Any) -> Any:
    """The options are Call's, in its order."""
    call = Call(equation, as_arrays(operands), *options).with_plain_factors()
    if not (call.out is None or isinstance(call.out, numpy.ndarray)):
        raise TypeError(f"with arrays, out must be an array, not {type(call.out).__name__}")
    unique = without_repeats(equation)
    parse(unique, call.shapes)
    inner = call._replace(
        equation=unique,
        optimize=normalize(call.optimize, unique, call.shapes),
        out=call.out if unique == equation else None,
        beta=call.beta if unique == equation else 0,
        out_dtype=None if call.out_dtype is None else _checked_dtype(call),
    )
    reason = obstacle(
        [*call.operands, *([] if inner.out_dtype is None else [numpy.empty(0, inner.out_dtype)])]
    )
    if call.semiring is not None:
        result = observe(inner, _in_semiring, None)
    elif call.memory_limit is None:
        result = scale_and_run(inner, _by_numpy if reason else run, reason)
    elif reason:
        raise call.error(f"memory_limit cannot be kept with {reason}.")
    else:
        result = scale_and_run(inner, functools.partial(run_arrays_in_slices, contract=run), None)
    return deliver(
        call, result if unique == equation else _spread(result, equation, semirings.zero_of(call.semiring))
    )


def tensordot(a: Any, b: Any, axes: Any) -> Any:
    a, b = numpy.asanyarray(a), numpy.asanyarray(b)
    equation, left_axes, right_axes = tensordot_equation(a.ndim, b.ndim, axes)
    for left, right in zip(left_axes, right_axes, strict=True):
        if a.shape[left] != b.shape[right]:  # where einsum would broadcast
            raise Call(equation, (a, b)).error(f"tensordot: axes {left} and {right} differ in size.")
    result = engine.try_numpy((equation, a, b), None, ROWS, ALL_THREADS)
    if result is None:
        reason = obstacle([a, b])
        original = functools.partial(original_tensordot, axes=axes)
        route = (lambda _: original(a, b)) if reason else functools.partial(run, layout=ROWS)
        result = observe(Call(equation, (a, b), original=original), route, reason)
    return numpy.asanyarray(result)
