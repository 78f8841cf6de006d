"""Sparse operands that share a label, where no order of passes keeps to their entries.

In "ij,jk,ik->i" with one matrix as ij and as ik, each two entries of a row make a *pair*. A piece of the
pairs, z, is then a call on one-hot operands and values: "zi,zj,zk,z,z,jk->i".
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .._core.description import Outline
from .._core.equation import EinsumError
from .assembly import Contraction
from .forms import Form, Stored, outlook
from .library import Pattern, SparseLibrary, coordinates_of
from .matching import SortedEntries, most_pairs
from .one_hot import OneHot

# A piece also costs time for the whole result, so with many entries the pieces grow, and not their number.
_PAIRS_IN_PIECE, _ENTRIES_FOR_PAIR = 1 << 18, 16
_LEAST_ELEMENTS, _ELEMENTS_OF_PAIR = 1 << 20, 8  # in an intermediate that a join is to avoid


def sharing_labels(form: Form) -> list[Stored]:
    """Sparse operands of which each shares a label with one before it."""
    sparse = [x for x in form.stored if not x.leading]
    joined = next(([a, b] for a, b in itertools.combinations(sparse, 2) if set(a.labels) & set(b.labels)), [])
    for other in sparse * len(sparse):
        if other not in joined and any(set(other.labels) & set(x.labels) for x in joined):
            joined.append(other)
    return joined


def operands_to_join(equation: str, form: Form, outlines: tuple[Outline, ...]) -> list[Stored]:
    """There are none if passes do well."""
    if form.diagonals or not (joined := sharing_labels(form)):
        return []
    try:
        steps = outlook(equation, form, outlines, None).steps
    except EinsumError:
        return joined
    labels = [label for x in joined for label in x.labels]
    pairs = math.prod(outlines[x.operand].entries for x in joined) * math.prod(
        form.sizes[x] for x in set(labels)
    )
    pairs //= max(math.prod(form.sizes[x] for x in labels), 1)  # if the entries are spread evenly
    largest = max(
        (
            math.prod(form.sizes[x] for x in step.output if x in labels)
            for step in steps[:-1]
            if len(set(step.output) & set(labels)) > 1
        ),
        default=0,
    )
    return joined if largest > max(_LEAST_ELEMENTS, _ELEMENTS_OF_PAIR * pairs) else []


class _Joint(NamedTuple):
    coordinates: dict[int, Any]  # by label
    entries: list[Any]  # for each of its operands, which entry


class _Partner(NamedTuple):
    """An operand that is joined to those before it."""

    shared: list[int]  # labels that those have too
    entries: SortedEntries  # by those labels
    coordinates: dict[int, Any]  # along its other labels


def pieces(
    library: SparseLibrary,
    call: Contraction,
    form: Form,
    joined: Sequence[Stored],
    patterns: dict[int, Pattern],
    values: Sequence[Any],
) -> Iterator[Contraction]:
    """The sum of their results is the call's. There is at least one."""

    def coordinates_by_label(stored: Stored) -> dict[int, Any]:
        found = coordinates_of(library, patterns[stored.operand], call.operands[stored.operand].shape)
        return {
            label: library.dense.converted(x, "int64") for label, x in zip(stored.labels, found, strict=True)
        }

    places = {stored: coordinates_by_label(stored) for stored in joined}
    joined = _in_cheap_order(library, places)
    first, *rest = (places[stored] for stored in joined)
    partners, seen = [], set(first)
    for own in rest:
        shared = [label for label in own if label in seen]
        entries = SortedEntries(library, [own.pop(x) for x in shared], [form.sizes[x] for x in shared])
        partners.append(_Partner(shared, entries, own))
        seen.update(own)
    row = next(iter(first.values()))
    start = _Joint(first, [library.count_to(len(row), row)])
    most = max(_PAIRS_IN_PIECE, sum(len(values[x.operand]) for x in joined) // _ENTRIES_FOR_PAIR)

    # The form has labels beyond the call's, for axes that broadcast.
    pair, taken = len(form.sizes), [x.operand for x in joined]
    others = [n for n in range(len(call.terms)) if n not in taken]
    needed = set(call.output).union(*(call.terms[n] for n in others), *(form.terms[n] for n in taken))
    for joint in _joints(start, partners, most):
        coordinates = {label: found for label, found in joint.coordinates.items() if label in needed}
        yield Contraction(
            [
                *((pair, label) for label in coordinates),
                *((pair, *form.terms[n][1:]) for n in taken),
                *(call.terms[n] for n in others),
            ],
            call.output,
            [
                *(OneHot(found, form.sizes[label]) for label, found in coordinates.items()),
                *(
                    library.pick(values[n], [entries])
                    for n, entries in zip(taken, joint.entries, strict=True)
                ),
                *(call.operands[n] for n in others),
            ],
            [*form.sizes, len(joint.entries[0])],
        )


def _in_cheap_order(library: SparseLibrary, places: dict[Stored, dict[int, Any]]) -> list[Stored]:
    """A full column and a full row make many pairs, which a third operand may then drop.

    So the first two make few, and each next one shares the most labels with those before it, or else makes
    the fewest pairs with one of them.
    """
    if len(places) == 2:
        return list(places)
    pairs = {
        (a, b): most_pairs(library, [places[a][x] for x in shared], [places[b][x] for x in shared])
        for a, b in itertools.combinations(places, 2)
        if (shared := [x for x in a.labels if x in b.labels])
    }
    # Among about equal ones, the order as written tends to read the entries as they lie.
    order = next([*two] for two, count in pairs.items() if count <= 2 * min(pairs.values()))

    def merit(stored: Stored) -> tuple[int, int]:
        seen = {label for x in order for label in x.labels}
        counts = (count for two, count in pairs.items() if stored in two and set(two) & set(order))
        return len(seen.intersection(stored.labels)), -min(counts, default=0)

    while rest := [x for x in places if x not in order]:
        order.append(max(rest, key=merit))
    return order


def _joints(left: _Joint, partners: Sequence[_Partner], most: int) -> Iterator[_Joint]:
    if not partners:
        yield left
        return
    right, *rest = partners
    for in_left, in_right in right.entries.matches([left.coordinates[x] for x in right.shared], most):
        coordinates = {label: found[in_left] for label, found in left.coordinates.items()}
        coordinates |= {label: found[in_right] for label, found in right.coordinates.items()}
        yield from _joints(_Joint(coordinates, [*(x[in_left] for x in left.entries), in_right]), rest, most)
