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
from .recipes import Instruction, Recipe, SparseTimesSparse, recipe_for


@cached
def _usual_dtype(library: SparseLibrary, equation: str, outlines: tuple[Outline, ...]) -> str:
    return library.result_dtype(equation, outlines)


# By equation and signatures: the recipes of calls that are one pass over operands as they are.
_single_passes: dict[Any, Recipe] = cached_by_hand()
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
    if is_as_given and (recipe := _as_single_pass(library, call, outlines, dtype)):
        if len(_single_passes) >= _MOST_REMEMBERED:
            _single_passes.clear()
        _single_passes[key] = recipe
        if (result := _run_single_pass(library, recipe, operands)) is not None:
            return result
    return _run(library, call, outlines, dtype)


def _as_single_pass(
    library: SparseLibrary, call: Call, outlines: tuple[Outline, ...], dtype: str
) -> Recipe | None:
    sees_faults = library.raises_flags(call.operands[0])
    if sum(bool(x.sparse_axes) for x in outlines) > 1 or (len(outlines) > 2 and not sees_faults):
        return None
    recipe = recipe_for(call.equation, outlines, dtype, None, False, None)
    converts = {recipe.dtype, *(x.dtype for x in outlines)} != {recipe.working}
    is_one_pass = len(recipe.instructions) == 1 and not converts and not recipe.diagonals
    return recipe if is_one_pass and recipe.shape else None


def _run_single_pass(library: SparseLibrary, recipe: Recipe, operands: tuple[Any, ...]) -> Any:
    """As _run, with less overhead, which counts in a solver's loop. None if it has left the range."""
    inputs, _, _, _, step, over = recipe.instructions[0]
    assert step
    pattern, values = library.read(operands[over], False)
    if has_order := len(inputs) > 2:
        engine.clear_float_faults()
    result = library.run(step, pattern, [values if n == over else operands[n] for n in inputs])
    if has_order and engine.has_left_range():
        return None
    if recipe.on_pattern_of is None:
        return result
    return _on_pattern(library, recipe, operands[over], pattern, result)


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
    find_recipe = functools.partial(
        recipe_for, call.equation, outlines, dtype, call.semiring, call.dense, limit
    )
    try:
        recipe = find_recipe()
    except SparseTimesSparse:
        if (product := _by_own_product(library, call)) is None:
            raise
        return product
    has_order = len(outlines) > 2 and not call.semiring and not dtypes.is_exact(recipe.working)
    if has_order and not library.can_look():
        recipe, has_order = find_recipe(is_wide=True), False
    values, patterns = _read_operands(library, call, outlines, recipe)
    result, is_doubtful = _follow(library, call, recipe, values, patterns, watches=has_order)
    if is_doubtful and not ranges.shows_no_harm(library, values, result, recipe.working):
        del result, values
        usual, recipe = recipe, find_recipe(is_wide=True)
        values, patterns = _read_operands(library, call, outlines, recipe)
        shifts = ranges.shifts_for(library, values) if usual.working == recipe.working else [0] * len(values)
        values = [ranges.shifted(library, x, bits) for x, bits in zip(values, shifts, strict=True)]
        result, _ = _follow(library, call, recipe, values, patterns, watches=False)
        result = ranges.shifted(library, result, -sum(shifts))
    result = _finished(library, call, recipe, result)
    if recipe.on_pattern_of is None:
        return result if recipe.shape or library.dense.name == "torch" else result[()]
    return _on_pattern(
        library, recipe, call.operands[recipe.on_pattern_of], patterns[recipe.on_pattern_of], result
    )


def _follow(
    library: SparseLibrary,
    call: Call,
    recipe: Recipe,
    operands: list[Any],
    patterns: dict[int, Pattern],
    watches: bool,
) -> tuple[Any, bool]:
    """The result of the recipe's steps, and whether one that was watched may have left the range."""
    options = {name: x for name in ("semiring", "memory_limit") if (x := getattr(call, name)) is not None}
    values, is_doubtful = list(operands), False
    for instruction in recipe.instructions:
        factors = [values[n] for n in instruction.inputs]
        # A last product of two factors is as safe in our order as in any.
        is_watched = watches and (instruction is not recipe.instructions[-1] or len(factors) > 2)
        # A pass may read little of its factors, so it should not have to scan them.
        by_flags = is_watched and _is_by_entries(instruction, patterns) and library.raises_flags(factors[0])
        if by_flags:
            engine.clear_float_faults()
        if instruction.step:
            values.append(library.run(instruction.step, patterns[instruction.over], factors))
        else:
            result = library.contract(instruction.equation, factors, **options)
            values.append(_as(library, result, recipe.working))  # torch sums integers in int64
        if is_watched and not is_doubtful:
            is_doubtful = (
                engine.has_left_range() if by_flags else ranges.could_leave(library, factors, recipe.working)
            )
        for n in instruction.inputs:
            values[n] = None
    return values[-1], is_doubtful


def _is_by_entries(instruction: Instruction, patterns: dict[int, Pattern]) -> bool:
    return instruction.step is not None and not instruction.step.is_nearly_full(patterns[instruction.over])


def _as(library: SparseLibrary, array: Any, dtype: str) -> Any:
    return array if library.outline(array).dtype == dtype else library.dense.converted(array, dtype)


def _read_operands(
    library: SparseLibrary, call: Call, outlines: tuple[Outline, ...], recipe: Recipe
) -> tuple[list[Any], dict[int, Pattern]]:
    values, patterns = list(call.operands), dict[int, Pattern]()
    for n, outline in enumerate(outlines):
        if outline.sparse_axes:
            # Repeated entries add up in ordinary arithmetic, and in their own dtype.
            adds_otherwise = call.semiring or (
                outline.dtype != recipe.dtype and dtypes.is_exact(outline.dtype)
            )
            patterns[n], values[n] = library.read(values[n], sums_repeats=bool(adds_otherwise))
        if outline.dtype == recipe.working:
            continue
        if call.semiring and dtypes.is_exact(outline.dtype):
            values[n] = _widened(library, values[n], outline.dtype, recipe.working, call.semiring)
        else:
            values[n] = library.dense.converted(values[n], recipe.working)
    for n, first, second in recipe.diagonals:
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


def _finished(library: SparseLibrary, call: Call, recipe: Recipe, result: Any) -> Any:
    if call.alpha != 1 and not scaling.can_hold(recipe.dtype, call.alpha):
        return library.dense.times(_as(library, result, recipe.dtype), call.alpha)
    if call.alpha != 1:
        result = library.dense.times(result, call.alpha)
    if call.semiring and dtypes.is_exact(recipe.dtype) and recipe.dtype != recipe.working:
        limits = numpy.iinfo(recipe.dtype)
        result = result.clip(limits.min, limits.max)
    return _as(library, result, recipe.dtype)


def _on_pattern(library: SparseLibrary, recipe: Recipe, like: Any, pattern: Pattern, values: Any) -> Any:
    """Dense axes become sparse ones too, unless they follow all of those and the kind can have them."""
    axes, shape = recipe.result_axes, recipe.shape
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
