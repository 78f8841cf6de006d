"""The patch of pyscf's lib.einsum, whether pyscf is imported before it or after."""

from __future__ import annotations

import functools
import sys
from typing import Any

import numpy

from .._core.call import Call
from .._core.entries import add_entry
from .._core.swap import LateSwaps, template
from .._extension import engine
from .adapter import ARRAYS

_MODULE = "pyscf.lib.numpy_helper"
_ACCUMULATION = {"out", "alpha", "beta"}


def _heeds_accumulation(module: Any) -> bool:
    """Older releases take these keywords and ignore them, and pytblis has rules of its own."""
    code = getattr(getattr(module, "contract", None), "__code__", None)
    takes_them = code is not None and set(code.co_varnames[: code.co_argcount]) >= _ACCUMULATION
    return takes_them and getattr(module, "EINSUM_BACKEND", None) != "pytblis"


def _try_einsum(equation: Any, tensors: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """None leaves the call to pyscf, whose own calls of NumPy are patched too."""
    module = sys.modules[_MODULE]
    keywords = {name: value for name, value in options.items() if name != "optimize"}
    # With more than two operands, pyscf ignores `out` and the factors.
    if keywords and not (
        keywords.keys() <= _ACCUMULATION and len(tensors) == 2 and _heeds_accumulation(module)
    ):
        return None
    # Whether a result without axes is a scalar or an array depends on pyscf's release and back end.
    if (
        len(tensors) < 2
        or not isinstance(equation, str)
        or "->" not in equation
        or equation.rstrip().endswith("->")
    ):
        return None
    for factor in keywords.keys() - {"out"}:
        keywords[factor] = numpy.asarray(keywords[factor]).tolist()
    threads = module._np_helper.get_omp_threads()  # what lib.num_threads() sets
    if keywords.keys() == {"alpha"} and isinstance(keywords["alpha"], complex):  # it may widen the result
        product = engine.try_pyscf((equation, *tensors), {}, threads)
        return None if product is None else product * options["alpha"]
    return engine.try_pyscf((equation, *tensors), keywords, threads)


@template
def einsum(scripts: Any, *tensors: Any, **kwargs: Any) -> Any:
    here: Any = "THIS MODULE"
    result = here._try_einsum(scripts, tensors, kwargs)
    return here.PATCH.originals["einsum"](scripts, *tensors, **kwargs) if result is None else result


def _read(equation: Any, tensors: tuple[Any, ...], options: dict[str, Any]) -> Call | None:
    if not (isinstance(equation, str) and tensors):
        return None
    others = {name: value for name, value in options.items() if name not in _ACCUMULATION}
    original = functools.partial(PATCH.originals["einsum"], equation, **others)
    return Call(
        ARRAYS,
        equation,
        tensors,
        original=original,
        **{name: options[name] for name in options.keys() & _ACCUMULATION},
    )


add_entry(
    globals(),
    "_try_einsum",
    lambda equation, tensors, options: einsum(equation, *tensors, **options),
    _read,
)


PATCH = LateSwaps(_MODULE, einsum, needs=["_np_helper.get_omp_threads"])
