"""The patch of NumPy. Whatever we might read differently, or might refuse, goes to the original."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy

from .._call import Call
from .._equation import LETTERS, EinsumError, from_sublists, parse
from .._extension import LOADED, engine
from .._order.paths import normalize
from .._report.profile import observe
from .._swap import Swap
from . import arrays, pyscf
from .internals import EINSUM, TENSORDOT, original_einsum, original_tensordot


def _read_call(args: tuple[Any, ...], out: Any, optimize: Any, dtype: Any) -> Call:
    """Raises ValueError or TypeError if the call is not plainly right."""
    dtype = None if dtype is None else numpy.dtype(dtype)
    if isinstance(args[0], str):
        equation, operands = args[0], args[1:]
    else:
        sublists = [*args[1::2], *args[len(args) - len(args) % 2 :]]
        labels = [label for sublist in sublists for label in sublist if label is not ...]
        if not all(
            isinstance(n, int | numpy.integer) and n is not bool(n) and 0 <= n < len(LETTERS) for n in labels
        ):
            raise ValueError
        equation, operands = from_sublists(args)
    if isinstance(optimize, list | tuple) and optimize[0] == "einsum_path":
        order = normalize(optimize, equation, ())
    elif optimize in (False, True, None, "greedy", "optimal"):
        order = "auto"
    else:
        raise ValueError
    call = Call(equation, arrays.as_arrays(operands), order, out)
    parsed = parse(equation, call.shapes)
    if out is None and len(operands) == 1 and len(parsed.names) == parsed.rank:
        return call  # a view, whatever the dtype
    outs = [] if out is None else [out]
    return call._replace(out_dtype=numpy.result_type(*call.operands, *outs) if dtype is None else dtype)


def _obstacle(call: Call, casting: Any) -> str | None:
    dtype, outs = call.out_dtype, [] if call.out is None else [call.out]
    if reason := arrays.obstacle(
        [*call.operands, *outs, *([] if dtype is None else [numpy.empty(0, dtype)])]
    ):
        return reason
    if not engine.is_spelled_for_numpy(call.equation):
        return "an equation that NumPy may read differently"
    dtype = call.operands[0].dtype if dtype is None else dtype
    casts = all(numpy.can_cast(x.dtype, dtype, rule) for x in call.operands for rule in (casting, "safe"))
    if not casts or any(out.dtype != dtype for out in outs):
        return f"a conversion under casting={casting!r}"
    return (
        "float16, which NumPy does not round between steps"
        if len(call.operands) > 2 and dtype == "f2"
        else None
    )


def _run(layout: int, order: str, call: Call) -> Any:
    if order == "A":
        order = "F" if all(array.flags.f_contiguous for array in call.operands) else "C"
    result = arrays.run(call, arrays.ROWS if order == "C" and len(call.operands) > 1 else layout)
    if call.out is None and result.ndim and result.base is None:
        return numpy.asarray(result, order=order)  # type: ignore[call-overload]
    return arrays.deliver(call, result)


def _einsum(args: tuple[Any, ...], out: Any, optimize: Any, options: dict[str, Any]) -> Any:
    original = functools.partial(original_einsum, *args, out=out, optimize=optimize, **options)
    try:
        order = {letter: letter.upper() for letter in "CFAKcfak"}[options.get("order", "K")]
        call = _read_call(args, out, optimize, options.get("dtype"))
        reason = _obstacle(call, options.get("casting", "safe"))
        is_plain = options.keys() <= {"dtype", "order", "casting"} and (out is None or out.flags.writeable)
    except (AttributeError, LookupError, TypeError, ValueError):
        is_plain = False
    if not is_plain:
        return original()
    if reason:
        return observe(call, lambda _: original(), reason)
    call = call._replace(original=lambda *_: original(out=None))
    layout = arrays.PREFER_ROWS if optimize else arrays.KEEP
    return _unless_refused(
        lambda: observe(call, functools.partial(_run, layout, order), None), original, EinsumError
    )


def _unless_refused(ours: Callable[[], Any], original: Callable[[], Any], refusals: Any) -> Any:
    try:
        return ours()
    except refusals:
        pass  # so that the original's error is not chained to ours
    return original()


def _tensordot(a: Any, b: Any, axes: Any) -> Any:
    return _unless_refused(
        lambda: arrays.tensordot(a, b, axes), lambda: original_tensordot(a, b, axes), (TypeError, ValueError)
    )


def einsum(*operands: Any, out: Any = None, optimize: Any = False, **kwargs: Any) -> Any:
    hooks: Any = "HOOKS"
    if not kwargs and (optimize is False or optimize is True):  # which are KEEP and PREFER_ROWS
        result = hooks.fast(operands, out, optimize, 1 << 30)
        if result is not None:
            return result
    return hooks.slow(operands, out, optimize, kwargs)


def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    hooks: Any = "HOOKS"
    return hooks.run(a, b, axes)


_SWAPS = Swap(EINSUM, einsum, fast=engine.try_numpy, slow=_einsum), Swap(TENSORDOT, tensordot, run=_tensordot)


def set_patched(on: bool) -> None:
    if LOADED:
        for swap in _SWAPS:
            swap.set(on)
        pyscf.set_patched(on)
