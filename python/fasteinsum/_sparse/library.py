"""Where a sparse operand's entries lie, and what its library supplies to read and to build one."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from .._core.call import Call, Library
from .._core.description import Outline
from .._core.equation import EinsumError, Shape
from .._extension import engine
from .one_hot import OneHot, with_dtypes_of_others

Reader = Callable[[tuple[Any, ...]], tuple[Any, ...]]  # turns operands into what `on_engine` takes


class Pattern(NamedTuple):
    """Where the entries lie."""

    axes: tuple[int, ...]  # of the operand, for each array of indices
    indices: tuple[Any, ...]
    is_compressed: bool = False  # the first array holds where each row's entries begin
    may_repeat: bool = False  # as far as the operand says without a scan


class Indexing(Protocol):
    functions: Any  # torch or numpy, for those that both have

    def can_look(self) -> bool:
        """Whether the course of a call may depend on values, which a tracer would not record."""

    def need_counts(self, purpose: str) -> None:
        """Raises if a tracer does not know how many entries there are."""

    def count_to(self, end: int, like: Any) -> Any: ...
    def repeat(self, values: Any, counts: Any, total: int) -> Any: ...
    def pick(self, table: Any, lookups: Sequence[Any]) -> Any:
        """`table[tuple(lookups)]` for indices in range, with a gradient that adds in a fixed order."""


class SparseLibrary(Indexing, Protocol):
    """What differs between torch's sparse tensors and sparse arrays. Below, an array is either kind."""

    dense: Library
    # Takes and gives the coordinates and values of a matrix. None unless it beats our own sorting.
    sum_of_repeats: Callable[[Any, Any], tuple[Any, Any]] | None

    def allows_shortcuts(self) -> bool: ...
    def signer(self, operands: Sequence[Any]) -> Callable[[Any], Hashable]:
        """For operands of these types, it finds what `checked` and `outline` depend on.

        It leaves out the count of entries, and what the engine refuses anyway.
        """

    def quick_reader(self, like: Any, place: int) -> Reader | None:
        """For calls with one sparse operand, which has this signature and place. It checks nothing."""

    def checked(self, call: Call) -> Call: ...
    def outline(self, operand: Any) -> Outline:
        """Of a sparse operand or a dense one, without strides."""

    def result_dtype(self, equation: str, outlines: Sequence[Outline]) -> str: ...
    def read(self, operand: Any, sums_repeats: bool) -> tuple[Pattern, Any]:
        """The pattern, and the values with the entries along their first axis."""

    def contiguous(self, array: Any) -> Any: ...
    def stand_in(self, operand: Any) -> Any:
        """A dense array for the checks of a call, found without listing the entries."""

    def on_engine(self, prepared: object, operands: tuple[Any, ...], keywords: dict[str, Any], /) -> Any:
        """The operands are the factors, and then the arrays of indices."""

    def build(self, like: Any, pattern: Pattern, values: Any, shape: Shape) -> Any:
        """Of the same kind, as far as that can hold it. The pattern's axes are its first ones."""

    def is_eager(self) -> bool:
        """Whether no tracer and no transform such as vmap is at work."""

    def is_finite(self, array: Any) -> bool:
        """It saves nothing for backward, since a checkpoint's second run may not ask."""

    def without_autocast(self) -> AbstractContextManager[Any]: ...
    def like_for(self, places: Any, sizes: Shape, operand: Any) -> Any:
        """What `build` needs for a new pattern, whose places are in order. The operand may be None."""

    def one(self, dtype: str, semiring: str | None, like: Any) -> Any:
        """An array with one element, the factor that changes nothing."""

    def widens_itself(self, dtype: str, like: Any) -> bool:
        """Whether the engine takes a factor of this narrow dtype, for a plain call in float32."""

    def trailing_axes(self, like: Any) -> bool:
        """Whether its kind can have dense axes."""

    def own_product(self, left: Any, right: Any, is_elementwise: bool) -> Any:
        """None leaves it to a join."""

    def transposed(self, matrix: Any) -> Any: ...
    def to_dense(self, operand: Any) -> Any: ...


def check_indices(pattern: Pattern, shape: Shape) -> None:
    listed = list(zip(pattern.axes, pattern.indices, strict=True))
    if pattern.is_compressed:
        axis, pointers = listed.pop(0)
        is_whole = len(pointers) == shape[axis] + 1 and pointers[0] == 0 and pointers[-1] == len(listed[0][1])
        if not is_whole or (pointers[1:] < pointers[:-1]).any():
            raise EinsumError(engine.INDEX_OUT_OF_RANGE)
    if any(len(found) and not (found.min() >= 0 and found.max() < shape[axis]) for axis, found in listed):
        raise EinsumError(engine.INDEX_OUT_OF_RANGE)


def coordinates_of(library: Indexing, pattern: Pattern, shape: Shape) -> list[Any]:
    """Each entry's index along each of the pattern's axes, checked."""
    if library.can_look():
        check_indices(pattern, shape)
    if not pattern.is_compressed:
        return list(pattern.indices)
    pointers, others = pattern.indices
    rows = library.count_to(shape[pattern.axes[0]], pointers)
    return [library.repeat(rows, pointers[1:] - pointers[:-1], len(others)), others]


def ascends(pattern: Pattern) -> bool:
    """Whether each entry comes after the one before it, so that none is repeated."""
    *leading, last = pattern.indices
    is_after = last[1:] > last[:-1]
    if pattern.is_compressed:
        pointers = leading[0]
        is_after[pointers[(pointers > 0) & (pointers < len(last))] - 1] = True
    else:
        for row in reversed(leading):
            is_after = (row[1:] > row[:-1]) | ((row[1:] == row[:-1]) & is_after)
    return bool(is_after.all())


def outline_of(library: SparseLibrary, operand: Any) -> Outline:
    if type(operand) is not OneHot:
        return library.outline(operand)
    shape = library.outline(operand.indices).shape
    return Outline(
        (*shape, operand.size), (), "int64", False, -1, tuple(range(len(shape) + 1)), math.prod(shape), True
    )


def outlines_of(library: SparseLibrary, operands: Sequence[Any]) -> tuple[Outline, ...]:
    return with_dtypes_of_others([outline_of(library, x) for x in operands])
