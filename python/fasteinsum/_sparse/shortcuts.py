"""Repeats a sparse call whose operands need nothing but to be read.

A solver's loop is made of such calls, and on a small matrix each line here counts beside the product itself.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from .._core.caches import cached_by_hand
from .._core.call import Call
from .._core.description import Outline
from .._core.equation import EinsumError
from .._extension import engine
from . import sweeps
from .forms import Form
from .library import Pattern, SparseLibrary
from .one_hot import OneHot
from .operands import for_kernels
from .sweeps import Sweep

Operands = tuple[Any, ...]
Repeat = Callable[[Operands], Any]  # gives None if the call has to go the long way after all
Place = Callable[[SparseLibrary, Operands, Sweep], Any]  # puts a result on the entries of an operand

_MOST = 256  # families, and calls in each
_SPOILING = ~engine.UNDERFLOW


class _Family(NamedTuple):
    """The calls with one equation and semiring, on operands of the same types."""

    allows_shortcuts: Callable[[], bool]
    sign: Callable[[Any], Hashable]
    repeats: dict[Hashable, Repeat]  # by the operands' signatures


_families: dict[Hashable, _Family] = cached_by_hand()


def can_repeat(options: dict[str, Any]) -> bool:
    """Of a call's options, only a semiring is remembered."""
    return not options or (len(options) == 1 and type(options.get("semiring")) is str)


def run(equation: str, operands: Operands, options: dict[str, Any]) -> Any:
    """None unless such a call is remembered."""
    if options and not can_repeat(options):
        return None
    family = _families.get((equation, options.get("semiring"), *map(type, operands)))
    if family is None or not family.allows_shortcuts():
        return None
    try:
        repeat = family.repeats.get(tuple(map(family.sign, operands)))
        return repeat and repeat(operands)
    except (EinsumError, AttributeError):  # the long way mends the operands, or names the fault
        return None


def remember(
    library: SparseLibrary, call: Call, outlines: tuple[Outline, ...], sweep: Sweep, place: Place
) -> None:
    """There is one sparse operand, or else there are only one-hot ones."""
    operands, kinds = call.operands, tuple(map(type, call.operands))
    if not library.allows_shortcuts() or set(kinds) == {OneHot}:  # which would not tell the library
        return
    sign = library.signer(operands)

    def sign_any(x: Any) -> Hashable:
        return (x.size, sign(x.indices)) if type(x) is OneHot else sign(x)

    family = _with_room(_families).setdefault(
        (call.equation, call.semiring, *kinds),
        _Family(library.allows_shortcuts, sign_any if OneHot in kinds else sign, {}),
    )
    if call.semiring:
        repeat = _for_semiring(library, call._replace(operands=()), outlines, sweep.form, place)
    elif OneHot in kinds:
        repeat = _for_one_hots(library, sweep)
    else:
        repeat = _for_sparse(library, operands, sweep, place)
    if not sweep.form.shape:
        repeat = _giving_scalar(library, repeat)
    _with_room(family.repeats)[tuple(map(family.sign, operands))] = repeat


def _with_room(remembered: dict[Hashable, Any]) -> dict[Hashable, Any]:
    if len(remembered) >= _MOST:
        remembered.clear()
    return remembered


def _giving_scalar(library: SparseLibrary, repeat: Repeat) -> Repeat:
    def give(operands: Operands) -> Any:
        result = repeat(operands)
        return None if result is None else sweeps.as_scalar(library, result)

    return give


def _for_semiring(
    library: SparseLibrary, call: Call, outlines: tuple[Outline, ...], form: Form, place: Place
) -> Repeat:
    """It skips only the checks, since adding up repeated entries can change an operand's format."""

    def repeat(operands: Operands) -> Any:
        with library.without_autocast():
            return place(
                library, operands, sweeps.run(library, call._replace(operands=operands), outlines, form)
            )

    return repeat


def _for_one_hots(library: SparseLibrary, first: Sweep) -> Repeat:
    form, expression = first.form, first.expression
    positions = [stored.operand for stored in form.stored]
    is_narrow = form.dtype != form.working

    def repeat(operands: Operands) -> Any:
        if is_narrow and any(type(x) is not OneHot and x.stride(-1) != 1 for x in operands):
            return None  # since the engine might widen a whole table
        factors, one = [*operands], library.one(form.working, None, operands[positions[0]].indices)
        for n in positions:
            factors[n] = one
            factors.append(for_kernels(library, operands[n].indices))
        result = library.on_engine(expression, tuple(factors), {})
        return library.dense.converted(result, form.dtype) if is_narrow else result

    return repeat


def _for_sparse(library: SparseLibrary, like: Operands, first: Sweep, place: Place) -> Repeat:
    form, expression, on_engine = first.form, first.expression, library.on_engine
    n = form.stored[0].operand
    read_quickly = None if form.owner else library.quick_reader(like[n], n)

    def finish(operands: Operands, pattern: Pattern, result: Any, faults: int) -> Any:
        sweep = Sweep(form, expression, {n: pattern}, result, faults)
        return None if sweep.may_be_spoilt_by_repeats(library) else place(library, operands, sweep)

    def repeat(operands: Operands) -> Any:
        if read_quickly is None:
            factors = [*operands]
            pattern, factors[n] = library.read(operands[n], False)
            result = on_engine(expression, (*factors, *pattern.indices), {})
            return finish(operands, pattern, result, engine.take_float_faults())
        result = on_engine(expression, read_quickly(operands), {})
        if faults := engine.take_float_faults() & _SPOILING:
            return finish(operands, library.read(operands[n], False)[0], result, faults)
        return result

    return repeat
