"""Runs a call with sparse or one-hot operands, and puts its result together."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from typing import Any

import numpy

from .._core import dtypes, scaling, semirings
from .._core.caches import cached
from .._core.call import Call
from .._core.description import Outline
from .._core.equation import Shape, bind, parse, spell
from .._core.units import parse_bytes
from .._dispatch import dispatch
from . import joins, shortcuts, sweeps
from .assembly import Contraction, add_up, assemble
from .descriptions import has_sparse
from .forms import Form, Stored, Term, form_of, with_twins
from .library import Pattern, SparseLibrary, check_indices, coordinates_of, outlines_of
from .one_hot import OneHot, bare
from .operands import converted, read
from .sweeps import Sweep


@cached
def _usual_dtype(library: SparseLibrary, equation: str, outlines: tuple[Outline, ...]) -> str:
    return library.result_dtype(equation, outlines)


def contract(
    library: SparseLibrary, equation: str, operands: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    with library.without_autocast():
        call = _checked(library, Call(library.dense, equation, operands, **options))
        outlines = outlines_of(library, call.operands)
        if not has_sparse(outlines):  # they had no sparse axis
            return dispatch(call)
        may_remember = shortcuts.can_repeat(options) and all(
            map(operator.is_, bare(operands), bare(call.operands))
        )
        if options:
            return _with_options(library, call, outlines, may_remember)
        return _run(library, call, outlines, _usual_dtype(library, equation, outlines), may_remember)


def _checked(library: SparseLibrary, call: Call) -> Call:
    """The indices of one-hot operands count as dense operands."""
    given = call.operands
    checked = library.checked(call._replace(operands=bare(given))).operands
    return call._replace(
        operands=tuple(
            OneHot(new, x.size) if type(x) is OneHot else new for x, new in zip(given, checked, strict=True)
        )
    )


def _with_options(
    library: SparseLibrary, call: Call, outlines: tuple[Outline, ...], may_remember: bool
) -> Any:
    # The checks of `out` and of dtypes are those of a dense call on the stored values.
    values = (
        library.one(its.dtype, None, x.indices)
        if its.is_one_hot
        else library.stand_in(x)
        if its.sparse_axes
        else x
        for x, its in zip(call.operands, outlines, strict=True)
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
    result = _run(
        library, call._replace(dense=call.dense or call.out is not None), outlines, dtype, may_remember
    )
    return result if call.out is None else scaling.store(call, result)


def _run(
    library: SparseLibrary, call: Call, outlines: tuple[Outline, ...], dtype: str, may_remember: bool = False
) -> Any:
    are_sparse = all(x.sparse_axes and not x.is_one_hot for x in outlines)
    if are_sparse and (product := _by_own_product(library, call)) is not None:
        return product
    form = form_of(call.equation, outlines, dtype, call.semiring, call.dense)
    if len(form.stored) > 1 and library.is_eager():
        form = with_twins(form, call.operands)
    if len(form.stored) > 1:
        may_join = call.memory_limit is None and library.is_eager()
        joined = joins.operands_to_join(call.equation, form, outlines) if may_join else []
        if len(joined) == 2 and (product := _by_scaled_product(library, call, form)) is not None:
            return product
        if joined or (not call.dense and not form.owner and _as_contraction(call).sparse_labels()):
            return _in_pieces(library, call, outlines, form, joined)
    for sums_repeats in False, True:
        sweep = sweeps.run(library, call, outlines, form, sums_repeats)
        sweep = sweep._replace(result=_finished(library, call, form, sweep.result))
        if sums_repeats or call.semiring or not sweep.may_be_spoilt_by_repeats(library):
            break
    # Adding up repeats can change the format that the expression is for.
    if may_remember and not sums_repeats and sweeps.needs_only_reading(library, call, outlines, sweep):
        shortcuts.remember(library, call, outlines, sweep, _placed)
    return _placed(library, call.operands, sweep)


def _placed(library: SparseLibrary, operands: tuple[Any, ...], sweep: Sweep) -> Any:
    """The result, on the entries of the operand that gives it its pattern, if one does."""
    if not (owner := sweep.form.owner):
        return sweep.result
    n = owner.operand
    return _on_pattern(library, owner.labels, sweep.form.shape, operands[n], sweep.patterns[n], sweep.result)


def _as_contraction(call: Call) -> Contraction:
    (terms, rank, _), sizes = bind(call.equation, call.shapes)
    return Contraction(terms, tuple(range(rank)), call.operands, sizes)


def _in_pieces(
    library: SparseLibrary, call: Call, outlines: tuple[Outline, ...], form: Form, joined: list[Stored]
) -> Any:
    """Joins sparse operands, or makes a new pattern for the result, or both."""

    def run(piece: Contraction) -> Any:
        semiring = None if piece.is_count else call.semiring
        own = Call(library.dense, piece.equation, tuple(piece.operands), semiring=semiring, dense=True)
        its = outlines_of(library, own.operands)
        if not has_sparse(its):
            widened = (
                converted(library, *x, form.working, semiring) for x in zip(own.operands, its, strict=True)
            )
            return dispatch(own._replace(operands=tuple(widened)))
        return _run(library, own, its, "int64" if piece.is_count else form.working)

    whole = _as_contraction(call)
    if not joined and (call.memory_limit is not None or not library.is_eager()):
        raise call.error(
            "this result is sparse, which memory_limit, tracers and torch.func cannot have: pass dense=True."
        )
    pieces = iter([whole])
    if joined:
        form = form_of(call.equation, outlines, form.dtype, call.semiring, call.dense)  # without twins
        joined = joins.sharing_labels(form)
        values, patterns = read(library, call, outlines, form, sums_repeats=True)
        pieces = joins.pieces(library, whole, form, joined, patterns, values)
    first = next(pieces)
    if call.dense or not (labels := first.sparse_labels()):
        axes = tuple(range(len(form.shape) + 1))

        def add(total: Any, piece: Contraction) -> Any:
            return run(Contraction([axes], axes[1:], [library.functions.stack([total, run(piece)])], ()))

        return _finished(library, call, form, functools.reduce(add, pieces, run(first)))
    listings = (
        assemble(library, piece, run, not call.semiring) for piece in itertools.chain([first], pieces)
    )
    places, values = add_up(library, listings, run)
    sizes = tuple(form.shape[label] for label in labels)
    like = library.like_for(places, sizes, call.operands[joined[0].operand] if joined else None)
    return _on_pattern(
        library,
        labels,
        form.shape,
        like,
        Pattern(labels, tuple(places)),
        _finished(library, call, form, values),
    )


def _as(library: SparseLibrary, array: Any, dtype: str) -> Any:
    return array if library.outline(array).dtype == dtype else library.dense.converted(array, dtype)


def _finished(library: SparseLibrary, call: Call, form: Form, result: Any) -> Any:
    if call.alpha != 1 and not scaling.can_hold(form.dtype, call.alpha):
        return sweeps.as_scalar(library, library.dense.times(_as(library, result, form.dtype), call.alpha))
    if call.alpha != 1:
        result = library.dense.times(result, call.alpha)
    if call.semiring and dtypes.is_exact(form.dtype) and form.dtype != form.working:
        limits = numpy.iinfo(form.dtype)
        result = result.clip(limits.min, limits.max)
    return sweeps.as_scalar(library, _as(library, result, form.dtype))


def _on_pattern(
    library: SparseLibrary, axes: Term, shape: Shape, like: Any, pattern: Pattern, values: Any
) -> Any:
    """Dense axes become sparse ones too, unless they follow all of those and the kind can have them."""
    pattern = pattern._replace(axes=axes)
    end = max(axes) + 1 if library.trailing_axes(like) else len(shape)
    spread = [axis for axis in range(end) if axis not in axes]
    if not spread:
        return library.build(like, pattern, values, shape)
    library.need_counts("a sparse result with a dense axis before a sparse one")
    repeats = math.prod(shape[axis] for axis in spread)
    places = library.count_to(len(values) * repeats, pattern.indices[0])
    indices = [found[places // max(repeats, 1)] for found in coordinates_of(library, pattern, shape)]
    for axis in spread:
        repeats //= max(shape[axis], 1)
        indices.append(places // max(repeats, 1) % max(shape[axis], 1))
    return library.build(
        like, Pattern((*axes, *spread), tuple(indices)), values.reshape(len(places), *shape[end:]), shape
    )


def _by_scaled_product(library: SparseLibrary, call: Call, form: Form) -> Any:
    """For two sparse matrices and the dense factors of the first, as in "ni,n,nj->ij". Otherwise None."""
    terms, output, operands, *_ = _as_contraction(call)
    left, right, *more = (x.operand for x in form.stored)
    own = [n for n in range(len(terms)) if n != right]
    is_product = len(output) == 2 == len(terms[left]) == len(terms[right]) and set(terms[left]) ^ set(
        terms[right]
    ) == set(output)
    if more or form.twins or not is_product or call.has_options or call.is_scaled or len(own) == 1:
        return None
    # Only on the CPU can we tell that the scaled matrix has stayed in range.
    is_on_cpu = library.dense.device_of(library.stand_in(operands[left])) == "cpu"
    if not is_on_cpu or any(library.outline(x).dtype != form.working for x in operands):
        return None
    if not all(set(terms[n]) <= set(terms[left]) for n in own) or any(
        1 in x.shape or len(x.shape) != len(its.labels)
        for x, its in zip((operands[left], operands[right]), form.stored, strict=True)
    ):
        return None
    first = Call(library.dense, spell([terms[n] for n in own], terms[left]), tuple(operands[n] for n in own))
    its = outlines_of(library, first.operands)
    sweep = sweeps.run(
        library, first, its, form_of(first.equation, its, form.working, None, False), sums_repeats=True
    )
    if sweep.faults:
        return None
    scaled = _placed(library, first.operands, sweep)
    return _by_own_product(
        library,
        call._replace(
            equation=spell([terms[left], terms[right]], output), operands=(scaled, operands[right])
        ),
    )


def _by_own_product(library: SparseLibrary, call: Call) -> Any:
    """For the matrix product and the elementwise product of two sparse operands. Otherwise None."""
    terms, rank, names = parse(call.equation, call.shapes)
    if len(terms) != 2 or call.has_options:
        return None
    names_of_dtypes = (library.outline(x).dtype for x in call.operands)
    if call.alpha != 1 and any(dtypes.for_sums(name) != name for name in names_of_dtypes):
        return None  # since a 16-bit result is rounded only once it has been scaled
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
    library.need_counts("sparse times sparse")
    for operand in (a, b) if library.can_look() else ():
        check_indices(library.read(operand, False)[0], operand.shape)  # the library trusts them
    product = library.own_product(*pair, is_elementwise)
    if product is None:
        return None
    if call.alpha == 1:
        return library.to_dense(product) if call.dense else product
    if call.dense:
        return library.dense.times(library.to_dense(product), call.alpha)
    pattern, values = library.read(product, False)
    return library.build(product, pattern, library.dense.times(values, call.alpha), tuple(product.shape))
