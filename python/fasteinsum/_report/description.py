"""What the engine would do for a call, found without running it or allocating its operands."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy
import torch

from .._equation import EinsumError, Shape, parse, symbol
from .._extension import engine


class Layout(NamedTuple):
    """All that a plan depends on in an operand."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    conjugated: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Layout:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.is_conj())

    @property
    def span(self) -> int:
        """The elements from its first to its last."""
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return 1 + reach if all(self.shape) else 0

    def stand_in(self) -> torch.Tensor:
        tensor = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")
        return tensor.conj() if self.conjugated else tensor


def contiguous(shape: Any, dtype: torch.dtype) -> Layout:
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise TypeError(
            f"plan takes tensors, arrays, or shapes such as (16, 40), not {shape!r:.80}"
        ) from None
    if min(sizes, default=0) < 0 or math.prod(size or 1 for size in sizes) > 1 << 58:
        raise EinsumError(f"{sizes} is not the shape of a tensor: sizes run from 0 to 2^58 elements in all")
    return Layout.of(torch.empty(sizes, dtype=dtype, device="meta"))


def torch_dtype(dtype: Any) -> torch.dtype:
    """For a NumPy dtype, the one whose kernels run it."""
    if isinstance(dtype, torch.dtype):
        return dtype
    name = numpy.dtype(dtype).name
    found = vars(torch).get(name if name == "uint8" else name.removeprefix("u"))
    if not isinstance(found, torch.dtype):
        raise TypeError(f"fasteinsum has no kernels for {name}")
    return found


def layouts_of(operands: Sequence[Any], dtype: Any = None) -> tuple[Layout, ...]:
    """Of tensors, or of arrays. Those count as if they had `dtype`, or NumPy's promoted one."""
    if isinstance(operands[0], torch.Tensor):
        return tuple(map(Layout.of, operands))
    common = torch_dtype(numpy.result_type(*operands) if dtype is None else dtype)
    return tuple(Layout(x.shape, tuple(abs(n) // x.itemsize for n in x.strides), common) for x in operands)


class Step(NamedTuple):
    equation: str  # each term in memory order, without axes of size 1
    kernel: str
    batch_m_n_k: tuple[int, ...]  # of one slice
    slices: int
    flops: int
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
    dtype: torch.dtype
    strides: Shape
    is_view: bool

    @property
    def peak_bytes(self) -> int:
        """Beyond operands and result. Threads keep their scratch, so the two peaks add up."""
        return max((step.live_bytes for step in self.steps), default=0) + self.scratch_bytes

    @property
    def scratch_bytes(self) -> int:
        return max((step.scratch_bytes for step in self.steps), default=0)


def label_letters(names: Sequence[str]) -> list[str]:
    """A character for each label: its own, or for an axis of an ellipsis one that is unused."""
    taken = set(names)
    unused = (letter for letter in map(symbol, range(len(names) + 1)) if letter not in taken)
    return [name if len(name) == 1 else next(unused) for name in names]


def describe(
    equation: str, layouts: Sequence[Layout], optimize: Any, out_dtype: torch.dtype | None, device: str
) -> Description:
    letters = label_letters(parse(equation, [layout.shape for layout in layouts]).names)
    found = engine.describe(equation, [layout.stand_in() for layout in layouts], optimize, out_dtype, device)
    steps = []
    for terms, kernel, sides, slices, launches, *costs in found["steps"]:
        *inputs, output = ("".join(letters[label] for label in term) for term in terms)
        multiplies, adds = len(inputs) - 1, sides[3] > 1
        per_product = 6 * multiplies + 2 * adds if found["dtype"].is_complex else multiplies + adds
        flops = math.prod(sides) * slices * per_product
        steps.append(
            Step(f"{','.join(inputs)}->{output}", kernel, tuple(sides), slices, flops, launches, *costs)
        )
    pairs = [(left, right) for left, right in found["path"]]
    return Description(steps, pairs, found["dtype"], tuple(found["strides"]), found["is_view"])
