"""The patch of cotengra, and so of quimb, which on arrays contract each pair through numpy.matmul.

cotengra's own `set_default_implementation` would not do: a tree keeps the implementation that it was first
contracted with, so trees from before the patch would miss it, and later ones would outlast it.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy

from .._core.call import Call
from .._core.entries import add_entry
from .._core.equation import tensordot_equation
from .._core.swap import LateSwaps, template
from .._extension import engine
from .adapter import ARRAYS

_ALL_THREADS = 1 << 30


def _are_ours(a: Any, b: Any, backend: Any) -> bool:
    """Integers are not, since cotengra's sums widen them."""
    are_arrays = type(a) is type(b) is numpy.ndarray and backend in (None, "numpy")
    return are_arrays and a.dtype.kind in "fc" and b.dtype.kind in "fc"


def _try_einsum(equation: str, a: Any, b: Any, backend: Any) -> Any:
    # Whether a result without axes is a scalar or an array depends on the steps that cotengra takes.
    if not _are_ours(a, b, backend) or "->" not in equation or equation.endswith("->"):
        return None
    return engine.try_cotengra((equation, a, b), {}, _ALL_THREADS)


def _try_tensordot(a: Any, b: Any, axes: Any, backend: Any) -> Any:
    if not _are_ours(a, b, backend):
        return None
    summed = axes if isinstance(axes, int) else len(axes[0]) if hasattr(axes[0], "__len__") else 1
    return None if a.ndim == b.ndim == summed else engine.try_cotengra_tensordot(a, b, axes)


@template
def einsum(eq: Any, a: Any, b: Any = None, *, backend: Any = None) -> Any:
    here: Any = "THIS MODULE"
    result = here._try_einsum(eq, a, b, backend)
    return here.PATCH.originals["einsum"](eq, a, b, backend=backend) if result is None else result


@template
def tensordot(a: Any, b: Any, axes: Any = 2, *, backend: Any = None) -> Any:
    here: Any = "THIS MODULE"
    result = here._try_tensordot(a, b, axes, backend)
    return here.PATCH.originals["tensordot"](a, b, axes, backend=backend) if result is None else result


def _read_einsum(equation: str, a: Any, b: Any, backend: Any) -> Call | None:
    original = functools.partial(PATCH.originals["einsum"], equation)
    return Call(ARRAYS, equation, (a, b), original=original) if _are_ours(a, b, backend) else None


def _read_tensordot(a: Any, b: Any, axes: Any, backend: Any) -> Call | None:
    if not _are_ours(a, b, backend):
        return None
    original = functools.partial(PATCH.originals["tensordot"], axes=axes)
    return Call(ARRAYS, tensordot_equation(a.ndim, b.ndim, axes), (a, b), original=original)


PATCH = LateSwaps("cotengra.contract", einsum, tensordot)
add_entry(globals(), "_try_einsum", lambda *args: einsum(*args[:3], backend=args[3]), _read_einsum)
add_entry(globals(), "_try_tensordot", lambda *args: tensordot(*args[:3], backend=args[3]), _read_tensordot)
