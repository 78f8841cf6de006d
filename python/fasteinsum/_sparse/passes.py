"""One pass over the stored entries of a sparse operand, and what each library supplies for it."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol

from .._core.call import Call, Library
from .._core.description import Outline
from .._core.equation import EinsumError, Shape, spell
from .._dispatch import dispatch
from .._extension import engine

Term = tuple[int, ...]
ENTRY = -1  # the label that numbers the stored entries

OUT_OF_RANGE = "a sparse operand has an index that is out of range, or row pointers that are out of order"
_LEAST_FULL, _LEAST_WIDTH = 0.35, 32  # from which the dense kernels are faster (Zen 5)


class Pattern(NamedTuple):
    """Where the entries lie."""

    axes: tuple[int, ...]  # of the operand, for each array of indices
    indices: tuple[Any, ...]
    is_compressed: bool = False  # the first array holds where each row's entries begin


@dataclasses.dataclass(frozen=True)
class Pass:
    """An einsum in which each of some labels is not free, but has a value for every entry."""

    indexed: Term  # those labels, for each array of indices
    terms: tuple[Term, ...]
    output: Term
    sizes: Shape
    semiring: str | None = None
    may_copy: bool = True

    @functools.cached_property
    def prepared(self) -> object:
        fields = self.indexed, self.terms, self.output, self.sizes
        return engine.prepare_indexed(*fields, self.semiring or "", self.may_copy)

    @functools.cached_property
    def gradients(self) -> tuple[Pass, ...]:
        """For each factor, a pass with the cotangent in its place."""
        return tuple(
            dataclasses.replace(self, terms=(*self.terms[:n], self.output, *self.terms[n + 1 :]), output=term)
            for n, term in enumerate(self.terms)
        )

    def is_nearly_full(self, pattern: Pattern) -> bool:
        """Whether it is faster to write the operand out."""
        return len(pattern.indices[-1]) >= self._entries_when_full

    @functools.cached_property
    def _entries_when_full(self) -> float:
        is_product = (
            len(self.terms) == 2 and self.terms[0] == (ENTRY,) and ENTRY not in self.output + self.terms[1]
        )
        if (
            not is_product
            or self.semiring
            or not self.may_copy
            or set(self.output) - {*self.indexed, *self.terms[1]}
        ):
            return math.inf
        width = math.prod(self.sizes[label] for label in self.terms[1] if label not in self.indexed)
        whole = math.prod(self.sizes[label] for label in self.indexed)
        return max(_LEAST_FULL * whole, 1) if width >= _LEAST_WIDTH else math.inf


class SparseLibrary(Protocol):
    """What differs between torch's sparse tensors and sparse arrays. Below, an array is either kind."""

    dense: Library

    def signature(self, operands: Sequence[Any]) -> Hashable:
        """All that `checked` and `outline` depend on, found quickly. For a pair, without the entries.

        None if the call is to take no shortcut.
        """

    def checked(self, call: Call) -> Call: ...
    def outline(self, operand: Any) -> Outline:
        """Of a sparse operand or a dense one, without strides."""

    def result_dtype(self, equation: str, outlines: Sequence[Outline]) -> str: ...
    def read(self, operand: Any, sums_repeats: bool) -> tuple[Pattern, Any]:
        """The pattern, and the values with the entries along their first axis."""

    def stand_in(self, operand: Any) -> Any:
        """A dense array for the checks of a call, found without listing the entries."""

    def contract(self, equation: str, operands: Sequence[Any], **options: Any) -> Any:
        """A step on dense arrays, in their own dtype."""

    def span_of_exponents(self, array: Any) -> tuple[int, int]:
        """Of the least and the greatest magnitude that is finite and not zero."""

    def raises_flags(self, array: Any) -> bool:
        """Whether a pass over it runs in our CPU kernels, whose overflows show in this thread's flags."""

    def can_look(self) -> bool:
        """Whether the course of a call may depend on values, which a tracer would not record."""

    def run(self, step: Pass, pattern: Pattern, factors: Sequence[Any]) -> Any: ...
    def build(self, like: Any, pattern: Pattern, values: Any, shape: Shape) -> Any:
        """Of the same kind, as far as that can hold it. The pattern's axes are its first ones."""

    def trailing_axes(self, like: Any) -> bool:
        """Whether its kind can have dense axes."""

    def own_product(self, left: Any, right: Any, is_elementwise: bool) -> Any: ...
    def transposed(self, matrix: Any) -> Any: ...
    def to_dense(self, operand: Any) -> Any: ...
    def count_to(self, end: int, like: Any) -> Any: ...
    def repeat(self, values: Any, counts: Any) -> Any: ...


def contract_densely(library: Library, equation: str, operands: Sequence[Any], **options: Any) -> Any:
    result = engine.try_einsum((equation, *operands), options)
    return dispatch(Call(library, equation, tuple(operands), **options)) if result is None else result


def run_pass(
    library: SparseLibrary, step: Pass, pattern: Pattern, factors: Sequence[Any], on_entries: Any
) -> Any:
    """on_entries(step, pattern, factors) is the library's kernel."""
    if not step.is_nearly_full(pattern):
        return on_entries(step, pattern, factors)
    # An absent entry adds nothing, where a zero beside an infinity would add a NaN.
    total = library.contract("...->", factors[1:])
    if not abs(total) < math.inf:
        return on_entries(step, pattern, factors)
    labels = tuple(sorted(step.indexed))
    whole = on_entries(dataclasses.replace(step, terms=step.terms[:1], output=labels), pattern, factors[:1])
    equation = spell([labels, step.terms[1]], step.output)
    return library.contract(equation, [whole, factors[1]], out_dtype=whole.dtype)


def coordinates_of(library: SparseLibrary, pattern: Pattern, shape: Shape) -> list[Any]:
    """Each entry's index along each of the pattern's axes, checked."""
    coordinates, checks = list(pattern.indices), library.can_look()
    if pattern.is_compressed:
        pointers, rows = coordinates[0], shape[pattern.axes[0]]
        counts = pointers[1:] - pointers[:-1]
        if len(counts) != rows or (
            checks and (pointers[0] != 0 or pointers[-1] != len(coordinates[1]) or (counts < 0).any())
        ):
            raise EinsumError(OUT_OF_RANGE)
        coordinates[0] = library.repeat(library.count_to(rows, pointers), counts)
    for axis, found in zip(pattern.axes, coordinates, strict=True):
        if checks and len(found) and not (found.min() >= 0 and found.max() < shape[axis]):
            raise EinsumError(OUT_OF_RANGE)
    return coordinates


def rounded(entries: int) -> int:
    """Up, to four bits, so that patterns of about one size share their order of steps."""
    spare = max(entries.bit_length() - 4, 0)
    return -(-entries >> spare) << spare
