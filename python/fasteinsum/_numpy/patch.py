"""The patch of NumPy. csrc/arrays decides which calls the original has to run."""

from __future__ import annotations

import functools
from typing import Any

import numpy

from .._core.caches import cached
from .._core.call import Call
from .._core.entries import add_entry
from .._core.equation import peek_arguments, tensordot_equation
from .._core.swap import Swap, template, warn_unpatched
from .._extension import engine
from . import cotengra, pyscf
from .adapter import ARRAYS
from .internals import (
    EINSUM,
    KRON,
    TENSORDOT,
    original_einsum,
    original_kron,
    original_tensordot,
    plain_einsum,
)


@cached
def _gives_an_array(equation: str, shapes: tuple[tuple[int, ...], ...], optimize: Any) -> bool:
    """With `optimize`, NumPy's path and its release decide whether a result without axes is an array."""
    stand_ins: list[Any] = [numpy.broadcast_to(0.0, shape) for shape in shapes]
    path = numpy.einsum_path(
        equation, *stand_ins, optimize=list(optimize) if type(optimize) is tuple else optimize
    )[0]
    corners = [array[(*[slice(2)] * array.ndim, ...)] for array in stand_ins]
    return isinstance(original_einsum(equation, *corners, optimize=path), numpy.ndarray)


def _as_original_gives(scalar: Any, args: tuple[Any, ...], optimize: Any) -> Any:
    equation, operands = peek_arguments(args) or ("", ())
    if isinstance(optimize, list | tuple):
        optimize = (optimize[0], *map(tuple, optimize[1:]))
    is_array = _gives_an_array(equation, tuple(map(numpy.shape, operands)), optimize)
    return numpy.asarray(scalar) if is_array else scalar


_try_einsum, _try_tensordot = engine.try_numpy, engine.try_tensordot
_plain_einsum, _try_kron, _original_kron = plain_einsum, engine.try_kron, original_kron


@template
def einsum(*operands: Any, out: Any = None, optimize: Any = False, **kwargs: Any) -> Any:
    here: Any = "THIS MODULE"
    result = here._try_einsum(operands, out, optimize, kwargs)
    if result is not None:
        if optimize is False or out is not None or result.ndim:
            return result
        return here._as_original_gives(result, operands, optimize)
    if optimize is False and out is None:  # which spares a call that we pass on the time of a second frame
        return here._plain_einsum(*operands, **kwargs)
    return here.original_einsum(*operands, out=out, optimize=optimize, **kwargs)


@template
def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    here: Any = "THIS MODULE"
    result = here._try_tensordot(a, b, axes)
    return here.original_tensordot(a, b, axes) if result is None else result


@template
def kron(a: Any, b: Any) -> Any:
    here: Any = "THIS MODULE"
    result = here._try_kron(a, b, here._original_kron)
    return here._original_kron(a, b) if result is None else result


def _whole_einsum(args: tuple[Any, ...], out: Any, optimize: Any, keywords: dict[str, Any]) -> Any:
    return einsum(*args, out=out, optimize=optimize, **keywords)


def _read_einsum(args: tuple[Any, ...], out: Any, optimize: Any, keywords: dict[str, Any]) -> Call | None:
    def original(*_: Any) -> Any:
        return original_einsum(*args, optimize=optimize, **keywords)

    found = peek_arguments(args)
    return found and Call(ARRAYS, *found, out=out, original=original)


def read_tensordot(a: Any, b: Any, axes: Any) -> Call | None:
    try:
        equation = tensordot_equation(numpy.ndim(a), numpy.ndim(b), axes)
    except (TypeError, ValueError):
        return None
    return Call(ARRAYS, equation, (a, b), original=functools.partial(original_tensordot, axes=axes))


add_entry(globals(), "_try_einsum", _whole_einsum, _read_einsum)
add_entry(globals(), "_try_tensordot", tensordot, read_tensordot)
_SWAPS = Swap("numpy.einsum", EINSUM, einsum), Swap("numpy.tensordot", TENSORDOT, tensordot)
_KRON = Swap("numpy.kron", KRON, kron)
engine.set_pairs_add_to_zero(
    not numpy.signbit(original_einsum("i,i->i", numpy.zeros(2), -numpy.ones(2), optimize=True)).any()
)
TEMPLATES = einsum, tensordot, kron, pyscf.einsum, cotengra.einsum, cotengra.tensordot


def set_patched(on: bool) -> None:
    for swap in _SWAPS:
        swap.set(on)
    pyscf.PATCH.set(on)
    cotengra.PATCH.set(on)


def set_matmul_patched(on: bool) -> None:
    _KRON.set(on)
    for name in engine.hook_products(on):
        warn_unpatched(name)
