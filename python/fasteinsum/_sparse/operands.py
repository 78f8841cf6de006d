"""Takes the operands of a sparse call apart, into factors of one dtype and arrays of indices."""

from __future__ import annotations

import itertools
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
    library: SparseLibrary, call: Call, outlines: Sequence[Outline], form: Form, sums_repeats: bool = False
) -> tuple[list[Any], Patterns]:
    """The values keep their dtypes."""
    values, patterns = list(call.operands), Patterns()
    twins = dict(form.twins)
    for n, outline in enumerate(outlines):
        if n in twins:
            values[n] = values[twins[n]]
        elif outline.is_one_hot:
            indices = values[n].indices
            patterns[n] = Pattern((len(indices.shape),), (for_kernels(library, indices),))
            values[n] = library.one(form.working, call.semiring, indices)
        elif outline.sparse_axes:
            # Repeated entries add up in ordinary arithmetic, and in their own dtype.
            is_widened = outline.dtype != form.dtype or call.alpha != 1
            adds_otherwise = call.semiring or (is_widened and dtypes.is_exact(outline.dtype))
            patterns[n], values[n] = library.read(
                values[n], sums_repeats or bool(adds_otherwise) or n in twins.values()
            )
    for n, first, second in form.diagonals:
        if patterns[n].is_compressed:
            library.need_counts("a diagonal in CSR or CSC")
        axes, coordinates = patterns[n].axes, coordinates_of(library, patterns[n], outlines[n].shape)
        agree = coordinates[axes.index(first)] == coordinates[axes.index(second)]
        patterns[n], values[n] = Pattern(axes, tuple(found[agree] for found in coordinates)), values[n][agree]
    return values, patterns


def for_kernels(library: SparseLibrary, indices: Any) -> Any:
    """The indices of a one-hot operand, in int32 or int64, and with one stride through all their axes."""
    if indices.dtype != library.functions.int64 and indices.dtype != library.functions.int32:
        indices = library.dense.converted(indices, "int64")
    if indices.ndim == 0:
        return indices.reshape(1)
    return indices if indices.ndim == 1 else library.contiguous(indices)


def without_unread_rows(
    library: SparseLibrary, outlines: Sequence[Outline], form: Form, values: list[Any], patterns: Patterns
) -> Form:
    """Where few entries pick from a table that has to be converted, it shrinks to what they pick."""
    terms, taken = list(form.terms), {x.operand for x in form.stored} | dict(form.twins).keys()
    for stored, n in itertools.product(form.stored, range(len(terms))):
        term, pattern = terms[n], patterns[stored.operand]
        picked = [label for label in term if label in stored.labels]
        if n in taken or outlines[n].dtype == form.working or len(set(term)) < len(term):
            continue
        if not 0 < 2 * math.prod(pattern.indices[-1].shape) < math.prod(form.sizes[x] for x in picked):
            continue
        if set(picked) <= set(leading := stored.labels[: stored.leading]):
            continue
        if stored.leading:
            shape = pattern.indices[0].shape
            flat = Pattern((0,), (pattern.indices[0].reshape(-1),))
            (picks,) = coordinates_of(library, flat, (form.sizes[stored.labels[-1]],))
            counts = (
                library.count_to(size, picks).reshape(-1, *[1] * (len(shape) - axis - 1))
                for axis, size in enumerate(shape)
            )
            found = [*counts, picks.reshape(shape)]
        else:
            found = coordinates_of(library, pattern, outlines[stored.operand].shape)
        table = library.functions.moveaxis(
            values[n], tuple(map(term.index, picked)), tuple(range(len(picked)))
        )
        values[n] = library.pick(table, [found[stored.labels.index(label)] for label in picked])
        terms[n] = *(leading or (stored.entry,)), *(label for label in term if label not in picked)
        taken.add(n)
    return form._replace(terms=tuple(terms))


def converted(library: SparseLibrary, values: Any, outline: Outline, wide: str, semiring: str | None) -> Any:
    """The integer that stands for infinity becomes the wider dtype's."""
    if outline.dtype == wide or outline.is_one_hot:
        return values
    widened = library.dense.converted(values, wide)
    if semiring and "int" in outline.dtype and (infinity := semirings.zero_of(semiring, outline.dtype)):
        widened[values == infinity] = semirings.zero_of(semiring, wide)
    return widened


def factors_of(
    library: SparseLibrary,
    outlines: Sequence[Outline],
    form: Form,
    values: Sequence[Any],
    semiring: str | None,
) -> list[Any]:
    """The engine may widen 16-bit floats itself, but not along entries, whose count its plans do not know."""
    entries, is_plain = {x.entry for x in form.stored}, form.working == "float32" and not semiring
    return [
        x
        if is_plain and entries.isdisjoint(term) and library.widens_itself(its.dtype, x)
        else converted(library, x, its, form.working, semiring)
        for x, its, term in zip(values, outlines, form.terms, strict=True)
    ]
