"""What the engine would do for a call, found without running it or allocating its operands."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from .equation import EinsumError, Shape, Shapes, parse, symbol

if TYPE_CHECKING:
    from .._extension import _engine

_MOST_OPERANDS_WITH_TWINS = 8  # as in csrc/core/expression.h


class Outline(NamedTuple):
    """All that a plan depends on in an operand."""

    shape: Shape
    strides: Shape  # in elements
    dtype: str
    conjugated: bool = False
    twin: int = -1  # an earlier operand of its dtype that starts at the same address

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


def with_twins(outlines: Sequence[Outline], starts: Sequence[Hashable]) -> tuple[Outline, ...]:
    """`starts` tells where each operand begins in memory."""
    if len(outlines) > _MOST_OPERANDS_WITH_TWINS:
        return tuple(outlines)
    places = [(start, outline.dtype) for start, outline in zip(starts, outlines, strict=True)]
    firsts = [places.index(place) for place in places]
    return tuple(x._replace(twin=firsts[n] if firsts[n] < n else -1) for n, x in enumerate(outlines))


class Step(NamedTuple):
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
    steps: list[Step]
    pairs: list[tuple[int, int]]
    dtype: str
    strides: Shape
    is_view: bool

    @property
    def flops(self) -> int:
        return sum(step.flops for step in self.steps)

    @property
    def peak_bytes(self) -> int:
        """Beyond operands and result. Threads keep their scratch, so the two peaks add up."""
        return max((step.live_bytes for step in self.steps), default=0) + self.scratch_bytes

    @property
    def scratch_bytes(self) -> int:
        return max((step.scratch_bytes for step in self.steps), default=0)


class Planner(Protocol):
    """A binding, as far as planning needs one."""

    def thread_count(self) -> int: ...
    def runs_natively(self, device: str) -> bool: ...
    def describe(
        self, equation: str, outlines: Sequence[Outline], keywords: dict[str, Any], device: str
    ) -> _engine.Description: ...


class Problem(NamedTuple):
    """A call without its data."""

    planner: Planner
    equation: str
    outlines: tuple[Outline, ...]
    optimize: Any = "auto"
    out_dtype: str | None = None
    device: str = "cpu"
    semiring: str | None = None

    @property
    def shapes(self) -> Shapes:
        return tuple(outline.shape for outline in self.outlines)

    def describe(self) -> Description:
        letters = label_letters(parse(self.equation, self.shapes).names)
        keywords = {"optimize": self.optimize, "out_dtype": self.out_dtype, "semiring": self.semiring}
        found = self.planner.describe(self.equation, self.outlines, keywords, self.device)
        steps = [_step_from(record, letters) for record in found["steps"]]
        pairs = [(left, right) for left, right in found["pairs"]]
        return Description(steps, pairs, found["dtype"], tuple(found["strides"]), found["is_view"])


def _step_from(record: dict[str, Any], letters: list[str]) -> Step:
    *inputs, output = ("".join(letters[label] for label in term) for term in record.pop("terms"))
    multiplies, adds = len(inputs) - 1, record["batch_m_n_k"][3] > 1
    per_product = 6 * multiplies + 2 * adds if record.pop("is_complex") else multiplies + adds
    flops = math.prod(record["batch_m_n_k"]) * record["slices"] * per_product
    return Step(f"{','.join(inputs)}->{output}", flops, **record)


def label_letters(names: Sequence[str]) -> list[str]:
    """A character for each label: its own, or for an axis of an ellipsis one that is unused."""
    taken = set(names)
    unused = (letter for letter in map(symbol, range(len(names) + 1)) if letter not in taken)
    return [name if len(name) == 1 else next(unused) for name in names]
