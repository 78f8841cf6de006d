"""Runs a call that has sparse operands."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy

from .._core import dtypes, scaling, semirings
from .._core.caches import cached, cached_by_hand
from .._core.call import Call
from .._core.description import Outline
from .._core.equation import parse
from .._core.units import parse_bytes
from .._dispatch import dispatch
from .._extension import engine
from . import ranges
from .descriptions import has_sparse
from .passes import Pattern, SparseLibrary, coordinates_of
from .schedules import Instruction, Schedule, SparseTimesSparse, schedule_for


@cached
def _usual_dtype(library: SparseLibrary, equation: str, outlines: tuple[Outline, ...]) -> str:
    return library.result_dtype(equation, outlines)


# By equation and signatures: the schedules of calls that are one pass over operands as they are.
_single_passes: dict[Any, Schedule] = cached_by_hand()
_MOST_REMEMBERED = 1024


def contract(
    library: SparseLibrary, equation: str, operands: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    signature = None if options else library.signature(operands)
    key = signature and (equation, signature)
    if (known := _single_passes.get(key)) and (
        result := _run_single_pass(library, known, operands)
    ) is not None:
        return result
    call = library.checked(Call(library.dense, equation, operands, **options))
    outlines = tuple(map(library.outline, call.operands))
    if not has_sparse(outlines):  # they had no sparse axis
        return dispatch(call)
    if options:
        return _with_options(library, call, outlines)
    dtype = _usual_dtype(library, equation, outlines)
    is_as_given = key and not known and all(map(operator.is_, operands, call.operands))
    if is_as_given and (schedule := _as_single_pass(library, call, outlines, dtype)):
        if len(_single_passes) >= _MOST_REMEMBERED:
            _single_passes.clear()
        _single_passes[key] = schedule
        if (result := _run_single_pass(library, schedule, operands)) is not None:
            return result
    return _run(library, call, outlines, dtype)


def _as_single_pass(
    library: SparseLibrary, call: Call, outlines: tuple[Outline, ...], dtype: str
) -> Schedule | None:
    sees_faults = library.raises_flags(call.operands[0])
    if sum(bool(x.sparse_axes) for x in outlines) > 1 or (len(outlines) > 2 and not sees_faults):
        return None
    schedule = schedule_for(call.equation, outlines, dtype, None, False, None)
    converts = {schedule.dtype, *(x.dtype for x in outlines)} != {schedule.working}
    is_one_pass = len(schedule.instructions) == 1 and not converts and not schedule.diagonals
    return schedule if is_one_pass and schedule.shape else None


def _run_single_pass(library: SparseLibrary, schedule: Schedule, operands: tuple[Any, ...]) -> Any:
    """As _run, with less overhead, which counts in a solver's loop. None if it has left the range."""
    inputs, _, _, _, step, over = schedule.instructions[0]
    assert step
    pattern, values = library.read(operands[over], False)
    if has_order := len(inputs) > 2:
        engine.clear_float_faults()
    result = library.run(step, pattern, [values if n == over else operands[n] for n in inputs])
    if has_order and engine.has_left_range():
        return None
    if schedule.on_pattern_of is None:
        return result
    return _on_pattern(library, schedule, operands[over], pattern, result)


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


def _run(library: SparseLibrary, call: Call, outlines: tuple[Outline, ...], dtype: str) -> Any:
    limit: Any = call.memory_limit
    find_schedule = functools.partial(
        schedule_for, call.equation, outlines, dtype, call.semiring, call.dense, limit
    )
    try:
        schedule = find_schedule()
    except SparseTimesSparse:
        if (product := _by_own_product(library, call)) is None:
            raise
        return product
    has_order = len(outlines) > 2 and not call.semiring and not dtypes.is_exact(schedule.working)
    if has_order and not library.can_look():
        schedule, has_order = find_schedule(is_wide=True), False
    values, patterns = _read_operands(library, call, outlines, schedule)
    result, is_doubtful = _follow(library, call, schedule, values, patterns, watches=has_order)
    if is_doubtful and not ranges.shows_no_harm(library, values, result, schedule.working):
        del result, values
        usual, schedule = schedule, find_schedule(is_wide=True)
        values, patterns = _read_operands(library, call, outlines, schedule)
        shifts = (
            ranges.shifts_for(library, values) if usual.working == schedule.working else [0] * len(values)
        )
        values = [ranges.shifted(library, x, bits) for x, bits in zip(values, shifts, strict=True)]
        result, _ = _follow(library, call, schedule, values, patterns, watches=False)
        result = ranges.shifted(library, result, -sum(shifts))
    result = _finished(library, call, schedule, result)
    if schedule.on_pattern_of is None:
        return result if schedule.shape or library.dense.name == "torch" else result[()]
    return _on_pattern(
        library, schedule, call.operands[schedule.on_pattern_of], patterns[schedule.on_pattern_of], result
    )


def _follow(
    library: SparseLibrary,
    call: Call,
    schedule: Schedule,
    operands: list[Any],
    patterns: dict[int, Pattern],
    watches: bool,
) -> tuple[Any, bool]:
    """The result of the schedule's steps, and whether one that was watched may have left the range."""
    options = {name: x for name in ("semiring", "memory_limit") if (x := getattr(call, name)) is not None}
    values, is_doubtful = list(operands), False
    for instruction in schedule.instructions:
        factors = [values[n] for n in instruction.inputs]
        # A last product of two factors is as safe in our order as in any.
        is_watched = watches and (instruction is not schedule.instructions[-1] or len(factors) > 2)
        # A pass may read little of its factors, so it should not have to scan them.
        by_flags = is_watched and _is_by_entries(instruction, patterns) and library.raises_flags(factors[0])
        if by_flags:
            engine.clear_float_faults()
        if instruction.step:
            values.append(library.run(instruction.step, patterns[instruction.over], factors))
        else:
            result = library.contract(instruction.equation, factors, **options)
            values.append(_as(library, result, schedule.working))  # torch sums integers in int64
        if is_watched and not is_doubtful:
            is_doubtful = (
                engine.has_left_range()
                if by_flags
                else ranges.could_leave(library, factors, schedule.working)
            )
        for n in instruction.inputs:
            values[n] = None
    return values[-1], is_doubtful


def _is_by_entries(instruction: Instruction, patterns: dict[int, Pattern]) -> bool:
    return instruction.step is not None and not instruction.step.is_nearly_full(patterns[instruction.over])


def _as(library: SparseLibrary, array: Any, dtype: str) -> Any:
    return array if library.outline(array).dtype == dtype else library.dense.converted(array, dtype)


def _read_operands(
    library: SparseLibrary, call: Call, outlines: tuple[Outline, ...], schedule: Schedule
) -> tuple[list[Any], dict[int, Pattern]]:
    values, patterns = list(call.operands), dict[int, Pattern]()
    for n, outline in enumerate(outlines):
        if outline.sparse_axes:
            # Repeated entries add up in ordinary arithmetic, and in their own dtype.
            adds_otherwise = call.semiring or (
                outline.dtype != schedule.dtype and dtypes.is_exact(outline.dtype)
            )
            patterns[n], values[n] = library.read(values[n], sums_repeats=bool(adds_otherwise))
        if outline.dtype == schedule.working:
            continue
        if call.semiring and dtypes.is_exact(outline.dtype):
            values[n] = _widened(library, values[n], outline.dtype, schedule.working, call.semiring)
        else:
            values[n] = library.dense.converted(values[n], schedule.working)
    for n, first, second in schedule.diagonals:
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


def _finished(library: SparseLibrary, call: Call, schedule: Schedule, result: Any) -> Any:
    if call.alpha != 1 and not scaling.can_hold(schedule.dtype, call.alpha):
        return library.dense.times(_as(library, result, schedule.dtype), call.alpha)
    if call.alpha != 1:
        result = library.dense.times(result, call.alpha)
    if call.semiring and dtypes.is_exact(schedule.dtype) and schedule.dtype != schedule.working:
        limits = numpy.iinfo(schedule.dtype)
        result = result.clip(limits.min, limits.max)
    return _as(library, result, schedule.dtype)


def _on_pattern(library: SparseLibrary, schedule: Schedule, like: Any, pattern: Pattern, values: Any) -> Any:
    """Dense axes become sparse ones too, unless they follow all of those and the kind can have them."""
    axes, shape = schedule.result_axes, schedule.shape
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
