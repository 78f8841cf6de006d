"""Results on a pattern of their own, as where two labels are scattered in "eai,eab,ebj->ij"."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from .._core.equation import spell
from .forms import Term
from .library import Pattern, SparseLibrary, coordinates_of
from .one_hot import OneHot
from .places import numbered

_FEW_ENTRIES = 1 << 20


class Contraction(NamedTuple):
    """A call with numbers for labels."""

    terms: Sequence[Term]
    output: Term
    operands: Sequence[Any]
    sizes: Sequence[int]  # by label
    is_count: bool = False  # in plain integers, whatever the semiring

    @property
    def equation(self) -> str:
        return spell(self.terms, self.output)

    def scattering(self) -> list[int]:
        """The one-hot operands whose last label the result keeps."""
        return [
            n
            for n, (term, x) in enumerate(zip(self.terms, self.operands, strict=True))
            if type(x) is OneHot and term[-1] in self.output and x.size == self.sizes[term[-1]]
        ]

    def sparse_labels(self) -> Term:
        """Of the result, which has none unless two of its labels are scattered."""
        terms = [self.terms[n] for n in self.scattering()]
        if len({term[-1] for term in terms}) < 2:
            return ()
        return tuple(label for label in self.output if any(label in term for term in terms))


Run = Callable[[Contraction], Any]  # gives a dense result


class Listing(NamedTuple):
    places: Any  # a row for each sparse label. They are in order, and none is repeated.
    values: Any  # the entries, and then the other labels of the result


def assemble(library: SparseLibrary, call: Contraction, run: Run, is_plain: bool) -> Listing:
    """`is_plain` is false under a semiring."""
    scattering, labels, sizes = call.scattering(), call.sparse_labels(), call.sizes
    others = tuple(label for label in call.output if label not in labels)
    leading = tuple(dict.fromkeys(label for n in scattering for label in call.terms[n][:-1]))
    if math.prod(sizes[label] for label in labels) <= math.prod(sizes[label] for label in leading):
        # Counting at every place is cheaper than sorting the entries.
        terms, operands = ([given[n] for n in scattering] for given in (call.terms, call.operands))
        counts = run(Contraction(terms, labels, operands, sizes, is_count=True))
        places = library.functions.argwhere(
            library.functions.broadcast_to(counts, [sizes[x] for x in labels])
        ).T
        return Listing(places, run(call._replace(output=(*labels, *others)))[tuple(places)])

    coordinates, shape = _coordinates(library, call, leading), [sizes[label] for label in leading]
    is_read = [
        sum(term[-1] in other for other in call.terms) > 1 for term in (call.terms[n] for n in scattering)
    ]
    kept = [n for n in range(len(call.terms)) if n not in scattering or is_read[scattering.index(n)]]
    terms, operands = ([given[n] for n in kept] for given in (call.terms, call.operands))
    is_matrix = len(labels) == len(call.output) == 2 and max(sizes[x] for x in labels) <= math.prod(shape)
    if is_plain and is_matrix and library.sum_of_repeats and set(leading) <= set().union(*terms):
        values = library.functions.broadcast_to(run(Contraction(terms, leading, operands, sizes)), shape)
        return Listing(*library.sum_of_repeats(coordinates, values.reshape(-1)))

    # One operand takes over the scattering, to the numbers of the places.
    places, numbers = numbered(library, coordinates)
    place, count = len(sizes), places.shape[1]
    terms, operands = [(*leading, place), *terms], [OneHot(numbers.reshape(shape), count), *operands]
    return Listing(places, run(Contraction(terms, (place, *others), operands, [*sizes, count])))


def _coordinates(library: SparseLibrary, call: Contraction, leading: Term) -> Any:
    """Along each sparse label of the result, for each index of the leading labels."""
    shape = [call.sizes[label] for label in leading]
    like = call.operands[call.scattering()[0]].indices

    def along(label: int, size: int) -> Any:
        return library.count_to(size, like).reshape([size if other == label else 1 for other in leading])

    found = {label: along(label, size) for label, size in zip(leading, shape, strict=True)}
    for n in call.scattering():
        (*term, label), operand = call.terms[n], call.operands[n]
        indices = library.dense.converted(operand.indices, "int64")
        coordinates_of(library, Pattern((0,), (indices.reshape(-1),)), (operand.size,))  # which checks them
        found.setdefault(label, indices[tuple(map(along, term, indices.shape))])
    broadcast = library.functions.broadcast_to
    rows = [broadcast(found[label], shape) for label in call.sparse_labels()]
    return library.functions.stack(rows).reshape(len(rows), math.prod(shape))


def add_up(library: SparseLibrary, listings: Iterable[Listing], run: Run) -> Listing:
    def merged(parts: list[Listing]) -> Listing:
        if len(parts) == 1:
            return parts[0]
        places, numbers = numbered(library, library.functions.concatenate([x.places for x in parts], 1))
        values, count = library.functions.concatenate([x.values for x in parts]), places.shape[1]
        others = tuple(range(2, values.ndim + 1))
        return Listing(
            places,
            run(Contraction([(0, 1), (0, *others)], (1, *others), [OneHot(numbers, count), values], ())),
        )

    pending: list[Listing] = []
    for listing in listings:
        pending.append(listing)
        if sum(len(x.values) for x in pending[1:]) > max(len(pending[0].values), _FEW_ENTRIES):
            pending = [merged(pending)]
    return merged(pending)
