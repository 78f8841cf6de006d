"""`out`, `alpha` and `beta`, wherever the kernels cannot see to them."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

from . import dtypes
from .call import Call

# It gives None if it cannot write `out` or apply the factors itself.
Route = Callable[[Call], Any]


def _narrowest(given: Any, name: str) -> complex:
    """The factor as an int, a float or a complex number."""
    if getattr(given, "ndim", None) == 0 and not getattr(given, "requires_grad", False):
        given = given.item()
    if not isinstance(given, numbers.Complex):
        raise TypeError(f"{name} must be a number that needs no gradient, not {given!r:.80}")
    if isinstance(given, numbers.Integral) and abs(int(given)) < 1 << 64:
        return int(given)
    value = complex(given)
    if value.imag:
        return value
    return int(value.real) if value.real.is_integer() and abs(value) < 1 << 53 else value.real


def with_checked_factors(call: Call) -> Call:
    if type(call.alpha) is type(call.beta) is int and not call.is_scaled:
        return call
    call = call._replace(alpha=_narrowest(call.alpha, "alpha"), beta=_narrowest(call.beta, "beta"))
    if call.beta != 0 and call.out is None:
        raise call.error("beta scales what `out` holds, so it needs an `out`.")
    if call.is_scaled and call.semiring is not None:
        raise call.error("alpha and beta belong to ordinary arithmetic, and cannot be used with a semiring.")
    return call


def can_hold(dtype: str, factor: complex) -> bool:
    if dtypes.is_exact(dtype):
        return factor == 1 or (isinstance(factor, int) and dtype != "bool")
    return dtype == "object" or dtypes.is_complex(dtype) or not isinstance(factor, complex)


def only_plain(route: Route) -> Route:
    """For a route that knows nothing of `out` and the factors."""
    return lambda call: None if call.out is not None or call.is_scaled else route(call)


def deliver(call: Call, route: Route) -> Any:
    """Gives alpha * result + beta * out, and leaves to the route as much of that as it can do."""
    result = route(call)
    if result is not None or (call.out is None and not call.is_scaled):
        return result
    if call.out is None:
        return _scaled_afterwards(call, route)
    return store(call, deliver(call._replace(out=None, beta=0), route))


def _scaled_afterwards(call: Call, route: Route) -> Any:
    """As in the kernels, a 16-bit result is rounded only once it has been scaled."""
    library, dtype = call.library, call.library.result_dtype(call)
    if dtypes.for_sums(dtype) == dtype or not can_hold(dtype, call.alpha):
        return library.times(route(call._replace(alpha=1)), call.alpha)
    wide = route(call._replace(alpha=1, out_dtype=dtypes.for_sums(dtype)))
    return library.converted(library.times(wide, call.alpha), dtype)


def store(call: Call, result: Any) -> Any:
    """Puts a result that has been scaled by alpha in `out`, beside beta times what that held."""
    library, out = call.library, call.out
    library.prepare_out(call, result)
    if call.beta != 0:
        if not can_hold(dtypes.name_of(out.dtype), call.beta):
            raise call.error(f"out is {out.dtype}, which cannot be scaled by beta={call.beta}.")
        result = result + (out if call.beta == 1 else library.times(out, call.beta))
    library.store(out, result)
    return out
