"""Takes sparse operands apart for the engine, and puts its result together."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy

from .._core import dtypes, scaling, semirings
from .._core.caches import cached, cached_by_hand
from .._core.call import Call
from .._core.description import Outline
from .._core.equation import EinsumError, parse
from .._core.units import parse_bytes
from .._dispatch import dispatch
from .._extension import engine
from .descriptions import has_sparse
from .forms import Form, form_of, outlook, prepared
from .library import Pattern, SparseLibrary, coordinates_of


@cached
def _usual_dtype(library: SparseLibrary, equation: str, outlines: tuple[Outline, ...]) -> str:
    return library.result_dtype(equation, outlines)


# By equation and signature, the calls whose operands need nothing but to be read. A solver's loop is made of
# such calls, so their overhead counts.
_shortcuts: dict[Any, tuple[Form, object]] = cached_by_hand()
_MOST_SHORTCUTS = 1024


def contract(
    library: SparseLibrary, equation: str, operands: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    signature = None if options else library.signature(operands)
    key = signature and (equation, signature)
    if known := _shortcuts.get(key):
        return _by_shortcut(library, operands, *known)
    call = library.checked(Call(library.dense, equation, operands, **options))
    outlines = tuple(map(library.outline, call.operands))
    if not has_sparse(outlines):  # they had no sparse axis
        return dispatch(call)
    if options:
        return _with_options(library, call, outlines)
    is_as_given = all(map(operator.is_, operands, call.operands))
    return _run(
        library, call, outlines, _usual_dtype(library, equation, outlines), key if is_as_given else None
    )


def _by_shortcut(library: SparseLibrary, operands: tuple[Any, ...], form: Form, expression: object) -> Any:
    ((n, _, _),), factors = form.stored, list(operands)
    pattern, factors[n] = library.read(operands[n], False)
    result = library.on_engine(expression, (*factors, *pattern.indices), {})
    return _on_pattern(library, form, operands[n], pattern, result) if form.owner else result


def _with_options(library: SparseLibrary, call: Call, outlines: tuple[Outline, ...]) -> Any:
    # The checks of `out` and of dtypes are those of a dense call on the stored values.
    values = (
        library.stand_in(x) if its.sparse_axes else x for x, its in zip(call.operands, outlines, strict=True)
    )
    on_values = library.dense.checked(call._replace(operands=tuple(values)))
    call = scaling.with_checked_factors(on_values._replace(operands=call.operands))
    if call.progress or (len(outlines) > 2 and call.optimize not in (True, "auto")):
        raise call.error("sparse operands take no `progress`, and no `optimize`: we order by their entries.")
    if call.semiring or call.out_dtype:
        dtype = library.dense.result_dtype(on_values)
    else:
        dtype = _usual_dtype(library, call.equation, outlines)
    if call.semiring is not None:
        semirings.check(call, dtype)
    if call.memory_limit is not None:
        call = call._replace(memory_limit=parse_bytes(call.memory_limit))
    result = _run(library, call._replace(dense=call.dense or call.out is not None), outlines, dtype)
    return result if call.out is None else scaling.store(call, result)


def _run(
    library: SparseLibrary, call: Call, outlines: tuple[Outline, ...], dtype: str, shortcut: Any = None
) -> Any:
    if all(x.sparse_axes for x in outlines) and (product := _by_own_product(library, call)) is not None:
        return product
    form = form_of(call.equation, outlines, dtype, call.semiring, call.dense)
    limit: Any = call.memory_limit
    keywords: dict[str, Any] = {"semiring": call.semiring}
    if limit is not None:
        keywords["memory_limit"] = min(
            limit - outlook(call.equation, form, outlines, limit).copied_bytes, engine.NO_LIMIT
        )
    factors, patterns = _read_operands(library, call, outlines, form)
    expression = prepared(form, tuple(x.is_compressed for x in patterns.values()))
    try:
        result = library.on_engine(
            expression, (*factors, *(x for its in patterns.values() for x in its.indices)), keywords
        )
    except EinsumError as refusal:
        raise call.error(f"{str(refusal).rstrip('.')}.") from None
    converts = {form.dtype, *(x.dtype for x in outlines)} != {form.working}
    if shortcut and len(patterns) == 1 and form.shape and not converts and not form.diagonals:
        if len(_shortcuts) >= _MOST_SHORTCUTS:
            _shortcuts.clear()
        _shortcuts[shortcut] = form, expression
    result = _finished(library, call, form, result)
    if form.owner:
        return _on_pattern(
            library, form, call.operands[form.owner.operand], patterns[form.owner.operand], result
        )
    return result if form.shape or library.dense.name == "torch" else result[()]


def _as(library: SparseLibrary, array: Any, dtype: str) -> Any:
    return array if library.outline(array).dtype == dtype else library.dense.converted(array, dtype)


def _read_operands(
    library: SparseLibrary, call: Call, outlines: tuple[Outline, ...], form: Form
) -> tuple[list[Any], dict[int, Pattern]]:
    values, patterns = list(call.operands), dict[int, Pattern]()
    for n, outline in enumerate(outlines):
        if outline.sparse_axes:
            # Repeated entries add up in ordinary arithmetic, and in their own dtype.
            adds_otherwise = call.semiring or (outline.dtype != form.dtype and dtypes.is_exact(outline.dtype))
            patterns[n], values[n] = library.read(values[n], sums_repeats=bool(adds_otherwise))
        if outline.dtype == form.working:
            continue
        if call.semiring and dtypes.is_exact(outline.dtype):
            values[n] = _widened(library, values[n], outline.dtype, form.working, call.semiring)
        else:
            values[n] = library.dense.converted(values[n], form.working)
    for n, first, second in form.diagonals:
        axes, coordinates = patterns[n].axes, coordinates_of(library, patterns[n], outlines[n].shape)
        agree = coordinates[axes.index(first)] == coordinates[axes.index(second)]
        patterns[n], values[n] = Pattern(axes, tuple(found[agree] for found in coordinates)), values[n][agree]
    return values, patterns


def _widened(library: SparseLibrary, integers: Any, dtype: str, wide: str, semiring: str) -> Any:
    """The integer that stands for infinity becomes the wider dtype's."""
    widened = library.dense.converted(integers, wide)
    if dtype != "bool" and (infinity := semirings.zero_of(semiring, dtype)):
        widened[integers == infinity] = semirings.zero_of(semiring, wide)
    return widened


def _finished(library: SparseLibrary, call: Call, form: Form, result: Any) -> Any:
    if call.alpha != 1 and not scaling.can_hold(form.dtype, call.alpha):
        return library.dense.times(_as(library, result, form.dtype), call.alpha)
    if call.alpha != 1:
        result = library.dense.times(result, call.alpha)
    if call.semiring and dtypes.is_exact(form.dtype) and form.dtype != form.working:
        limits = numpy.iinfo(form.dtype)
        result = result.clip(limits.min, limits.max)
    return _as(library, result, form.dtype)


def _on_pattern(library: SparseLibrary, form: Form, like: Any, pattern: Pattern, values: Any) -> Any:
    """Dense axes become sparse ones too, unless they follow all of those and the kind can have them."""
    assert form.owner
    axes, shape = form.owner.labels, form.shape
    end = max(axes) + 1 if library.trailing_axes(like) else len(shape)
    spread = [axis for axis in range(end) if axis not in axes]
    if not spread:
        return library.build(like, pattern._replace(axes=axes), values, shape)
    repeats = math.prod(shape[axis] for axis in spread)
    places = library.count_to(len(values) * repeats, pattern.indices[0])
    indices = [found[places // max(repeats, 1)] for found in coordinates_of(library, pattern, like.shape)]
    for axis in spread:
        repeats //= max(shape[axis], 1)
        indices.append(places // max(repeats, 1) % max(shape[axis], 1))
    return library.build(
        like, Pattern((*axes, *spread), tuple(indices)), values.reshape(len(places), *shape[end:]), shape
    )


def _by_own_product(library: SparseLibrary, call: Call) -> Any:
    """For the matrix product and the elementwise product of two sparse operands. Otherwise None."""
    terms, rank, names = parse(call.equation, call.shapes)
    if len(terms) != 2 or call.has_options or call.is_scaled:
        return None
    (left, right), (a, b) = terms, call.operands
    if is_elementwise := left == right == tuple(range(rank)) and a.shape == b.shape:
        pair = a, b
    elif rank == 2 and len(names) == 3 and sorted(map(sorted, terms)) == [[0, 2], [1, 2]]:
        (left, a), (right, b) = sorted([(left, a), (right, b)], key=lambda x: min(x[0]))
        pair = a if left[0] == 0 else library.transposed(a), b if right[1] == 1 else library.transposed(b)
        if pair[0].shape[1] != pair[1].shape[0]:
            return None
    else:
        return None
    for operand in a, b:
        coordinates_of(library, library.read(operand, False)[0], operand.shape)  # the library trusts them
    product = library.own_product(*pair, is_elementwise)
    return library.to_dense(product) if call.dense else product
