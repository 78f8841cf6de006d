"""What the engine would do for a call, found without running it or allocating its operands."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol

from .equation import EinsumError, Shape, Shapes, parse, symbol


class Outline(NamedTuple):
    """All that a plan depends on in an operand."""

    shape: Shape
    strides: Shape  # in elements
    dtype: str
    conjugated: bool = False
    start: int = -1  # the same number for operands that begin at one address, or -1
    sparse_axes: tuple[int, ...] = ()  # its first ones, in the order of its arrays of indices
    entries: int = 0  # about how many it stores
    is_one_hot: bool = False

    @property
    def span(self) -> int:
        """The elements from its first to its last."""
        reach = sum((size - 1) * abs(stride) for size, stride in zip(self.shape, self.strides, strict=True))
        return 1 + reach if all(self.shape) else 0


def contiguous_strides(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(size or 1 for size in shape[axis + 1 :]) for axis in range(len(shape)))


def contiguous(shape: Any, dtype: str) -> Outline:
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise TypeError(
            f"plan takes tensors, arrays, or shapes such as (16, 40), not {shape!r:.80}"
        ) from None
    if min(sizes, default=0) < 0 or math.prod(size or 1 for size in sizes) > 1 << 58:
        raise EinsumError(f"{sizes} is not the shape of a tensor: sizes run from 0 to 2^58 elements in all")
    return Outline(sizes, contiguous_strides(sizes), dtype)


def with_starts(outlines: Sequence[Outline], addresses: Sequence[Hashable]) -> tuple[Outline, ...]:
    numbers: dict[Hashable, int] = {}
    return tuple(
        x._replace(start=numbers.setdefault(at, len(numbers)))
        for x, at in zip(outlines, addresses, strict=True)
    )


class StepRow(NamedTuple):
    equation: str  # each term in memory order, without axes of size 1
    flops: int
    kernel: str
    batch_m_n_k: tuple[int, ...]  # of one slice
    slices: int
    launches: int
    copied_bytes: int
    live_bytes: int  # of intermediates
    scratch_bytes: int
    cycles: float  # on the CPU, by the cost model
    threads: int
    busiest: float  # that thread's part of the cycles


class Description(NamedTuple):
    steps: list[StepRow]
    pairs: list[tuple[int, int]]
    dtype: str
    strides: Shape
    is_view: bool
    extents: dict[int, int]  # each label that is cut, with the size of its slices
    peak_bytes: int  # beyond operands and result

    @property
    def flops(self) -> int:
        return sum(step.flops for step in self.steps)


class Planner(Protocol):
    """A binding, as far as planning needs one."""

    def thread_count(self) -> int: ...
    def describe(
        self, equation: str, outlines: Sequence[Outline], keywords: dict[str, Any], device: str
    ) -> dict[str, Any]: ...


class Problem(NamedTuple):
    """A call without its data."""

    planner: Planner
    equation: str
    outlines: tuple[Outline, ...]
    optimize: Any = "auto"
    out_dtype: str | None = None
    device: str = "cpu"
    semiring: str | None = None
    memory_limit: int | None = None
    dense: bool = False  # the result, even where it could be sparse
    causal: bool | str = False  # of an attention

    @property
    def shapes(self) -> Shapes:
        return tuple(outline.shape for outline in self.outlines)

    def describe(self) -> Description:
        letters = label_letters(parse(self.equation, self.shapes).names)
        keywords = {
            name: getattr(self, name) for name in ("optimize", "out_dtype", "semiring", "memory_limit")
        }
        found: dict[str, Any] = self.planner.describe(self.equation, self.outlines, keywords, self.device)
        found["steps"] = [_step_from(record, letters) for record in found["steps"]]
        found["pairs"], found["strides"] = list(map(tuple, found["pairs"])), tuple(found["strides"])
        return Description(**found)


def _step_from(record: dict[str, Any], letters: list[str]) -> StepRow:
    *inputs, output = ("".join(letters[label] for label in term) for term in record.pop("terms"))
    return StepRow(f"{','.join(inputs)}->{output}", **record)


def label_letters(names: Sequence[str]) -> list[str]:
    """A character for each label: its own, or for an axis of an ellipsis one that is unused."""
    taken = set(names)
    unused = (letter for letter in map(symbol, range(len(names) + 1)) if letter not in taken)
    return [name if len(name) == 1 else next(unused) for name in names]
