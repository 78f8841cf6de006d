"""Takes the operands of a sparse call apart, into factors of one dtype and arrays of indices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from .._core import dtypes, semirings
from .._core.call import Call
from .._core.description import Outline
from .forms import Form
from .library import Pattern, SparseLibrary, coordinates_of

Patterns = dict[int, Pattern]  # by operand


def read(
    library: SparseLibrary, call: Call, outlines: Sequence[Outline], form: Form
) -> tuple[list[Any], Patterns]:
    """The values keep their dtypes."""
    values, patterns = list(call.operands), Patterns()
    for n, outline in enumerate(outlines):
        if outline.is_one_hot:
            indices = values[n].indices
            patterns[n] = Pattern((len(indices.shape),), (for_kernels(library, indices),))
            values[n] = library.one(form.working, call.semiring, indices)
        elif outline.sparse_axes:
            # Repeated entries add up in ordinary arithmetic, and in their own dtype.
            adds_otherwise = call.semiring or (outline.dtype != form.dtype and dtypes.is_exact(outline.dtype))
            patterns[n], values[n] = library.read(values[n], sums_repeats=bool(adds_otherwise))
    for n, first, second in form.diagonals:
        axes, coordinates = patterns[n].axes, coordinates_of(library, patterns[n], outlines[n].shape)
        agree = coordinates[axes.index(first)] == coordinates[axes.index(second)]
        patterns[n], values[n] = Pattern(axes, tuple(found[agree] for found in coordinates)), values[n][agree]
    return values, patterns


def for_kernels(library: SparseLibrary, indices: Any) -> Any:
    """The indices of a one-hot operand, in int32 or int64, and with one stride through all their axes."""
    if indices.dtype != library.functions.int64 and indices.dtype != library.functions.int32:
        indices = library.dense.converted(indices, "int64")
    return indices if indices.ndim == 1 else indices.reshape(-1).reshape(indices.shape or (1,))


def without_unread_rows(
    library: SparseLibrary, outlines: Sequence[Outline], form: Form, values: list[Any], patterns: Patterns
) -> Form:
    """Where few entries pick from a table that has to be converted, it shrinks to one row for each."""
    for stored in form.stored:
        n, arrays = stored.operand, list(patterns[stored.operand].indices)
        for axis, label in enumerate(stored.labels[stored.leading :]):
            tables = [m for m, term in enumerate(form.terms) if label in term]
            if (
                all(outlines[m].dtype == form.working for m in tables)
                or (axis == 0 and patterns[n].is_compressed)
                or label < len(form.shape)
                or sum(label in x.labels for x in form.stored) > 1
                or any(form.terms[m].count(label) > 1 for m in tables)
                or not library.is_eager()
                or not 0 < 2 * (count := math.prod(arrays[axis].shape)) < form.sizes[label]
            ):
                continue
            (rows,) = coordinates_of(
                library, Pattern((0,), (arrays[axis].reshape(-1),)), (form.sizes[label],)
            )
            for m in tables:
                values[m] = values[m][(slice(None),) * form.terms[m].index(label) + (rows,)]
            arrays[axis] = library.count_to(count, rows).reshape(arrays[axis].shape)
            form = form._replace(sizes=(*form.sizes[:label], count, *form.sizes[label + 1 :]))
        patterns[n] = patterns[n]._replace(indices=tuple(arrays))
    return form


def converted(library: SparseLibrary, values: Any, outline: Outline, wide: str, semiring: str | None) -> Any:
    """The integer that stands for infinity becomes the wider dtype's."""
    if outline.dtype == wide or outline.is_one_hot:
        return values
    widened = library.dense.converted(values, wide)
    if semiring and "int" in outline.dtype and (infinity := semirings.zero_of(semiring, outline.dtype)):
        widened[values == infinity] = semirings.zero_of(semiring, wide)
    return widened
