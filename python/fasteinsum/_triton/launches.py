"""From a step's record to the launches of kernels.py that could run it. This needs no Triton."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

LEFT, RIGHT, RESULT = SIDES = range(3)
MOST_CANDIDATES = 4
# These are estimates. They only decide which launches are tried: what runs has been timed on the device.
_PROGRAMS_TO_FILL = 4 * 132  # four for each multiprocessor of an H100
_LEAST_BLOCKS_IN_A_PIECE = 8
_MOST_STREAMED_REUSE = 24  # products for each element of the three tensors
_VECTOR_BYTES = 16
# The longer and shorter side of a tile, the bytes along its sum, and its warps.
_TILES_ON_MATRIX_UNITS = (128, 64, 128, 4), (128, 128, 128, 8), (64, 64, 128, 4), (32, 32, 256, 2)
_TILES_OF_WIDE_NUMBERS = (64, 64, 128, 4), (32, 32, 128, 2), (128, 16, 128, 4)


class Dim(NamedTuple):
    size: int
    strides: tuple[int, ...]


Axis = tuple[Dim, ...]


def _volume(dims: Sequence[Dim]) -> int:
    return math.prod(dim.size for dim in dims)


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Step(NamedTuple):
    dims: Axis
    dtype: torch.dtype
    unary: bool
    conjugated: tuple[bool, ...] = (False, False)
    may_cut_sum: bool = True  # torch has a switch against it

    @classmethod
    def of(cls, record: dict[str, Any]) -> Step:
        dims = tuple(Dim(dim["size"], tuple(dim["strides"])) for dim in record["dims"])
        return cls(dims, record["dtype"], record["unary"], tuple(record["conjugated"]), record["may_cut_sum"])

    @property
    def kept(self) -> Axis:
        return tuple(dim for dim in self.dims if dim.strides[RESULT])

    @property
    def summed(self) -> Axis:
        return tuple(dim for dim in self.dims if not dim.strides[RESULT])

    def elements(self, side: int) -> int:
        return _volume([dim for dim in self.dims if dim.strides[side]])

    def span(self, side: int) -> int:
        return 1 + sum((dim.size - 1) * dim.strides[side] for dim in self.dims)

    def densest(self, side: int) -> Dim | None:
        return min((d for d in self.dims if d.strides[side]), key=lambda d: d.strides[side], default=None)

    def axis(self, dims: Sequence[Dim]) -> Axis:
        """Follows the largest tensor that is densest along these, and joins any that continue."""
        leader = max(
            SIDES, key=lambda s: (self.densest(s) in dims, any(d.strides[s] for d in dims), self.elements(s))
        )
        joined: list[Dim] = []
        for dim in sorted(dims, key=lambda d: (d.strides[leader] or math.inf, d.strides[RESULT])):
            if joined and dim.strides == tuple(stride * joined[-1].size for stride in joined[-1].strides):
                joined[-1] = Dim(joined[-1].size * dim.size, joined[-1].strides)
            else:
                joined.append(dim)
        return tuple(joined) or (Dim(1, (0, 0, 0)),)


class Layout(NamedTuple):
    """What a kernel may assume of one tensor, which starts at a multiple of 16 bytes."""

    axis: int  # of the tile, along which it is densest
    width: int  # of its aligned vectors, in elements
    contiguous: int  # elements along that axis, from each multiple of this on
    present: int  # a bit for each axis that it has


class Launch(NamedTuple):
    kernel: str  # "tiles" or "stream"
    variant: str  # how tiles multiplies float32, or how stream groups the kept dimensions
    step: Step
    axes: tuple[Axis, ...]
    block: tuple[int, int, int]
    warps: int = 4
    stages: int = 1

    @property
    def name(self) -> str:
        return f"triton {self.kernel}, {self.variant} {'x'.join(map(str, self.block))}/{self.warps}"

    @property
    def grid(self) -> tuple[int, int, int]:
        """Programs for the result, pieces of the sum, and blocks in a piece."""
        y, x, k, *batch = map(_volume, self.axes)
        programs = _ceil_div(y, self.block[0]) * _ceil_div(x, self.block[1]) * math.prod(batch)
        blocks = _ceil_div(k, self.block[2])
        # A sum is cut only to fill the device.
        wanted = (
            _PROGRAMS_TO_FILL // programs
            if self.step.may_cut_sum and 4 * programs <= _PROGRAMS_TO_FILL
            else 1
        )
        piece = _ceil_div(blocks, max(1, min(wanted, blocks // _LEAST_BLOCKS_IN_A_PIECE)))
        return programs, _ceil_div(blocks, piece), piece

    @property
    def is_wide(self) -> bool:
        """Whether an offset or an index may need 64 bits."""
        spans = *map(self.step.span, SIDES), self.grid[1] * self.step.span(RESULT), *map(_volume, self.axes)
        return max(spans) >= 2**31 - 2**16

    @property
    def numbers(self) -> tuple[Any, ...]:
        """The kernel's run-time arguments after its three pointers."""
        axes = [tuple((dim.size, *dim.strides) for dim in axis) for axis in self.axes]
        return *axes, *map(_volume, self.axes[:3]), self.grid[2], self.step.span(RESULT)

    def layout(self, side: int) -> Layout:
        strides = {n: min(d.strides[side] or math.inf for d in axis) for n, axis in enumerate(self.axes)}
        present = sum(1 << n for n, stride in strides.items() if stride < math.inf)
        tiled = [n for n in range(3) if self.block[n] > 1 and present >> n & 1]
        if not tiled:
            return Layout(-1, 1, 1, present)
        inner = min(tiled, key=strides.__getitem__)
        run, rest = 1, list(self.axes[inner])
        while rest and rest[0].strides[side] == run:
            run *= rest.pop(0).size
        others = [*rest, *(dim for n, axis in enumerate(self.axes) if n != inner for dim in axis)]
        vector = _VECTOR_BYTES // self.step.dtype.itemsize
        width = math.gcd(vector, self.block[inner], run, *(dim.strides[side] for dim in others))
        return Layout(inner, width, math.gcd(self.block[inner], run if rest else 0), present)

    def total(self) -> Launch:
        """Adds the pieces of a cut sum in a fixed order. They lie side by side, each like the result."""
        size, pieces = self.step.span(RESULT), self.grid[1]
        kept, summed = Dim(size, (1, 0, 1)), Dim(pieces, (size, 0, 0))
        step, depth = Step((kept, summed), self.step.dtype, unary=True, may_cut_sum=False), _fit(pieces, 32)
        axes = step.axis(()), (kept,), (summed,)
        return Launch("stream", "flat", step, axes, (1, _fit(size, 1024 // depth), depth))


def _fit(size: int, limit: int, least: int = 1) -> int:
    """The largest power of two up to the limit that pads the size by at most a third, or fits it once."""
    block = max(least, min(limit, 1 << (size - 1).bit_length()))
    while block > max(least, 16) and _ceil_div(size, block) * block > size * 1.34:
        block //= 2
    return block


def tile_launches(step: Step, tf32: bool) -> Iterator[Launch]:
    def having(left: bool, right: bool) -> list[Dim]:
        return [d for d in step.kept if (d.strides[LEFT] != 0, d.strides[RIGHT] != 0) == (left, right)]

    roles = having(True, False), having(False, True), step.summed, having(True, True) + having(False, False)
    axes, itemsize = tuple(map(step.axis, roles)), step.dtype.itemsize
    m, n, k = map(_volume, axes[:3])
    if step.unary or k < 2 or m * n * k < 256 or max(m, n) < 8:
        return
    # Not tf32x3, which is nearly as accurate as float32 but can turn an infinity into NaN.
    precision = "tf32" if tf32 and step.dtype == torch.float32 else "ieee"
    shapes = _TILES_ON_MATRIX_UNITS if itemsize == 2 or precision == "tf32" else _TILES_OF_WIDE_NUMBERS
    for long, short, depth_bytes, warps in shapes:
        rows, columns = (long, short) if m >= n else (short, long)
        block = _fit(m, rows, 16), _fit(n, columns, 16), _fit(k, depth_bytes // itemsize, 16)
        yield Launch("tiles", precision, step, axes, block, warps, min(3, _ceil_div(k, block[2])))


def _groupings(step: Step, large: int) -> Iterator[tuple[str, Sequence[Dim], Sequence[Dim]]]:
    """Ways to deal the kept dimensions to a block's two axes, the most promising first."""
    by_result = sorted(step.kept, key=lambda dim: dim.strides[RESULT])
    by_operand = sorted((dim for dim in by_result if dim.strides[large]), key=lambda dim: dim.strides[large])

    def reaching(count: int, elements: int) -> int:
        return next((n for n in range(1, count) if _volume(by_result[:n]) >= elements), count)

    # One load of the large operand serves several results.
    if 0 < len(by_operand) < len(by_result):
        yield "reuse", [dim for dim in by_result if dim not in by_operand], by_operand
    # The large operand and the result lie across each other.
    agreeing = next((n for n, dim in enumerate(by_operand) if dim != by_result[n]), None)
    if agreeing is not None and _volume(by_operand[:agreeing]) < 16:
        count = reaching(by_result.index(by_operand[agreeing]), 32)
        yield "across", by_result[:count], by_result[count:]
    yield "flat", (), by_result
    # Long rows share the arithmetic of their addresses.
    if (count := reaching(len(by_result), 16)) < len(by_result):
        yield "rows", by_result[:count], by_result[count:]


def stream_launches(step: Step) -> Iterator[Launch]:
    if _volume(step.dims) > _MOST_STREAMED_REUSE * sum(map(step.elements, SIDES)):
        return
    terms, large, k = step.axis(step.summed), max((LEFT, RIGHT), key=step.elements), _volume(step.summed)
    along_sum = step.densest(large) in step.summed
    depths = [_fit(k, 512), _fit(k, 32)] if along_sum else [_fit(k, 8), 1, _fit(k, 64)]
    sizes = (1024, 4096) if step.dtype.itemsize < 8 else (512, 2048)
    for elements, depth, (variant, outer, inner) in itertools.product(sizes, depths, _groupings(step, large)):
        axes, room = (step.axis(outer), step.axis(inner), terms), max(1, elements // depth)
        rows = _fit(_volume(outer), min(room, 256 if variant == "rows" else 32))
        yield Launch("stream", variant, step, axes, (rows, _fit(_volume(inner), max(1, room // rows)), depth))


def every_launch(step: Step, tf32: bool = False) -> list[Launch]:
    """The two families take turns, each with its most promising launches first."""
    turns = itertools.zip_longest(stream_launches(step), tile_launches(step, tf32))
    named = {launch.name: launch for turn in turns for launch in turn if launch}
    return [launch for launch in named.values() if launch.grid[0] < 2**31]
