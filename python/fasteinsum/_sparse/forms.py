"""Writes a call with sparse operands in the form that the engine takes, which csrc/core/pass.h describes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from .._core import dtypes
from .._core.caches import cached
from .._core.description import Outline
from .._core.equation import EinsumError, Shape, bind, error
from .._core.units import format_bytes
from .._extension import engine
from .._order.sparse import MOST_OPERANDS, Avoid, Order, OrderedStep, order_steps

Term = tuple[int, ...]
_MOST_SPLIT_MEMBERS = 7  # beyond which the search for an order takes too long


class Stored(NamedTuple):
    """A sparse operand."""

    operand: int
    entry: int  # the label that numbers its entries
    labels: Term  # the leading ones, and then one for each array of its indices
    leading: int = 0  # how many, if it is one-hot


class Form(NamedTuple):
    """It holds for any count of entries."""

    terms: tuple[Term, ...]  # a sparse operand's is that of its values
    output: Term
    sizes: Shape  # by label, with 0 for the entries of a sparse operand
    stored: tuple[Stored, ...]
    diagonals: tuple[tuple[int, int, int], ...]  # a sparse operand, and two of its axes that have to agree
    owner: Stored | None  # of the pattern that the result lies on, if it is sparse
    shape: Shape  # of the result
    dtype: str
    working: str  # the dtype that the kernels compute in
    is_plain: bool  # in no semiring
    twins: tuple[tuple[int, int], ...] = ()  # an operand that is an earlier one again, on the same labels

    @property
    def is_one_pass(self) -> bool:
        """Whether there is no other order to consider, because no sum is within one of two operands."""
        if len(self.stored) > 1 or self.twins or len(self.terms) > 2 or self.stored[0].leading:
            return False
        (stored,), kept = self.stored, set(range(len(self.shape)))
        own = {*self.terms[stored.operand], *stored.labels} - {stored.entry}
        return all(own ^ set(term) <= kept for n, term in enumerate(self.terms) if n != stored.operand)


def _working_dtype(dtype: str, semiring: str | None) -> str:
    if not dtypes.is_exact(dtype):
        return dtypes.for_sums(dtype)
    is_wide = semiring or dtype in ("bool", "uint32", "uint64", "int64")
    return "int64" if is_wide else "int32"


def form_of(
    equation: str, outlines: Sequence[Outline], dtype: str, semiring: str | None, dense: bool
) -> Form:
    return _form_of(
        equation, tuple((x.shape, x.sparse_axes, x.is_one_hot) for x in outlines), dtype, semiring, dense
    )


@cached
def _form_of(
    equation: str,
    operands: tuple[tuple[Shape, Term, bool], ...],
    dtype: str,
    semiring: str | None,
    dense: bool,
) -> Form:
    shapes, working = tuple(x[0] for x in operands), _working_dtype(dtype, semiring)
    if len(shapes) > MOST_OPERANDS:
        raise error(
            f"with a sparse operand, there can be at most {MOST_OPERANDS} operands.", equation, shapes
        )
    if working not in dtypes.ITEM_BYTES:
        raise error(f"sparse operands cannot have the dtype {dtype}.", equation, shapes)
    (given, rank, _), sizes = bind(equation, shapes)
    terms, stored, diagonals = list[Term](), list[Stored](), list[tuple[int, int, int]]()
    for n, (term, (shape, sparse_axes, is_one_hot)) in enumerate(zip(given, operands, strict=True)):
        if is_one_hot and len(set(term)) < len(term):
            raise error("a one-hot operand cannot have a label twice.", equation, shapes)
        labels = list(term)
        # An axis that broadcasts gets a label of its own, and so does the second of a sparse diagonal.
        for axis, (label, size) in enumerate(zip(term, shape, strict=True)):
            if is_diagonal := axis < len(sparse_axes) and term.index(label) < axis:
                diagonals.append((n, term.index(label), axis))
            if is_diagonal or size != sizes[label]:
                labels[axis] = len(sizes)
                sizes.append(size)
        if sparse_axes:
            indexed = tuple(labels[axis] for axis in sparse_axes)
            if is_one_hot and len(shape) == 1:  # a single index gets a leading axis
                indexed = len(sizes), *indexed
                sizes.append(1)
            stored.append(Stored(n, len(sizes), indexed, (len(indexed) - 1) * is_one_hot))
            labels[: len(sparse_axes)] = [len(sizes)]
            sizes.append(int(is_one_hot))
        terms.append(tuple(labels))
    _split_picked_labels(terms, stored, sizes, rank)
    owner = next((x for x in stored if max(x.labels) < rank and not dense and not x.leading), None)
    output = tuple(range(rank))
    if owner:
        output = owner.entry, *(label for label in output if label not in owner.labels)
    return Form(
        tuple(terms),
        output,
        tuple(sizes),
        tuple(stored),
        tuple(diagonals),
        owner,
        tuple(sizes[:rank]),
        dtype,
        working,
        not semiring,
    )


def _split_picked_labels(terms: list[Term], stored: list[Stored], sizes: list[int], rank: int) -> None:
    """Gives each table that a one-hot operand picks from a label and a pattern of its own.

    In "ba,bsd,adr,arf->bsf" the two tables can then be picked from in different steps.
    """
    for one_hot in [x for x in stored if x.leading]:
        *leading, label = one_hot.labels
        is_private = label >= rank and sum(label in x.labels for x in stored) == 1
        tables = [n for n, term in enumerate(terms) if label in term]
        members = len(terms) + len(stored) - len({x.operand for x in stored})
        for n in tables[1:] if is_private and members + len(tables) - 1 <= _MOST_SPLIT_MEMBERS else ():
            terms[n] = tuple(len(sizes) if x == label else x for x in terms[n])
            stored.append(one_hot._replace(entry=len(sizes) + 1, labels=(*leading, len(sizes))))
            sizes += sizes[label], 1


def with_twins(form: Form, operands: Sequence[object]) -> Form:
    """A sparse operand that is given twice with the same labels is two factors on one pattern."""
    for first, second in itertools.combinations(form.stored, 2):
        is_same = operands[first.operand] is operands[second.operand] and first.labels == second.labels
        if is_same and not first.leading and not form.diagonals:
            terms = list(form.terms)
            terms[second.operand] = first.entry, *terms[second.operand][1:]
            stored, twins = (
                tuple(x for x in form.stored if x != second),
                (*form.twins, (second.operand, first.operand)),
            )
            return with_twins(form._replace(terms=tuple(terms), stored=stored, twins=twins), operands)
    return form


@cached
def prepared(form: Form, are_compressed: tuple[bool, ...]) -> object:
    patterns = [
        (
            x.entry,
            x.labels,
            [0] * x.leading + [form.sizes[label] for label in x.labels[x.leading :]],
            is_compressed,
            x.leading,
        )
        for x, is_compressed in zip(form.stored, are_compressed, strict=True)
    ]
    return engine.prepare_sparse(form.terms, form.output, patterns, form.is_one_pass)


class Outlook(NamedTuple):
    """What the engine will do, given about how many entries there are."""

    steps: list[OrderedStep]
    copied_bytes: int  # for conversions, which are done before it starts
    peak_bytes: int


@cached
def outlook(equation: str, form: Form, outlines: tuple[Outline, ...], limit: int | None) -> Outlook:
    """Raises if it cannot run the call."""
    sizes, item = list(form.sizes), dtypes.ITEM_BYTES[form.working]
    for stored in form.stored:
        if not stored.leading:
            sizes[stored.entry] = engine.room_for(outlines[stored.operand].entries, limit is not None)
    tensors = zip((*form.terms, form.output), (*(x.dtype for x in outlines), form.dtype), strict=True)
    copied = item * sum(
        math.prod(sizes[label] for label in term) for term, its in tensors if its != form.working
    )

    def order_within(most_bytes: float) -> Order:
        if form.is_one_pass:
            return Order([OrderedStep(list(range(len(form.terms))), (0,), form.output)], 0)
        patterns, most = [x[1:] for x in form.stored], most_bytes / item
        avoid = Avoid.NONE if form.is_plain else Avoid.WHERE_CHEAP
        return order_steps(form.terms, form.output, patterns, sizes, most, avoid=avoid)

    shapes = [x.shape for x in outlines]
    try:
        order = order_within(math.inf)
    except EinsumError as refusal:
        raise error(str(refusal), equation, shapes) from None
    if limit is not None and (peak := copied + order.elements * item) > limit:
        too_low = error(
            f"memory_limit is too low for these sparse operands: {format_bytes(peak)} would do.",
            equation,
            shapes,
        )
        if copied > limit:
            raise too_low
        try:
            order = order_within(limit - copied)
        except EinsumError:
            raise too_low from None
    return Outlook(order.steps, copied, copied + order.elements * item)
