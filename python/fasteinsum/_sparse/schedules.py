"""Turns a call with sparse operands into a list of dense steps and passes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from .._core import dtypes
from .._core.caches import cached
from .._core.description import Outline
from .._core.equation import EinsumError, Shape, bind, error, spell
from .._core.units import format_bytes
from .order import MOST_OPERANDS, Node, Search
from .passes import ENTRY, Pass, Term

# Intermediates may be this many times as large as the operands and the result, or else this small.
_MOST_GROWTH, _FEW_ELEMENTS = 16, 1 << 22
_DOUBLE = {"float32": "float64", "complex64": "complex128"}


class Instruction(NamedTuple):
    """Operands count from 0, and a sparse one stands for its values. Each result takes the next number."""

    inputs: tuple[int, ...]
    terms: tuple[Term, ...]
    output: Term
    equation: str = ""  # of a dense step
    step: Pass | None = None
    over: int = -1  # the operand whose entries the pass runs over


class Schedule(NamedTuple):
    instructions: tuple[Instruction, ...]
    dtype: str
    working: str  # the dtype that the kernels compute in
    shape: Shape
    sizes: Shape  # by label
    diagonals: tuple[tuple[int, int, int], ...]  # a sparse operand, and two of its axes that have to agree
    on_pattern_of: int | None  # the operand, if the result is sparse
    result_axes: Term  # then, for each array of its indices, the result's axis
    peak_bytes: int


class SparseTimesSparse(EinsumError):
    """No order has only one sparse operand in each step, short of writing one out."""


def _working_dtype(dtype: str, semiring: str | None) -> str:
    if not dtypes.is_exact(dtype):
        return dtypes.for_sums(dtype)
    is_wide = semiring or dtype in ("bool", "uint32", "uint64", "int64")
    return "int64" if is_wide else "int32"


class _Writer:
    """An axis that broadcasts gets a label of its own, and so does the second of a sparse diagonal."""

    def __init__(
        self, equation: str, outlines: Sequence[Outline], semiring: str | None, may_copy: bool
    ) -> None:
        (terms, self.rank, _), self.sizes = bind(equation, tuple(x.shape for x in outlines))
        self.outlines, self.semiring, self.may_copy = outlines, semiring, may_copy
        self.instructions: list[Instruction] = []
        self.diagonals: list[tuple[int, int, int]] = []
        self.terms = [self._own_labels(n, term) for n, term in enumerate(terms)]

    def _own_labels(self, operand: int, term: Term) -> Term:
        outline, labels = self.outlines[operand], list(term)
        for axis, (label, size) in enumerate(zip(term, outline.shape, strict=True)):
            is_diagonal = axis < len(outline.sparse_axes) and term.index(label) < axis
            if is_diagonal:
                self.diagonals.append((operand, term.index(label), axis))
            if is_diagonal or size != self.sizes[label]:
                labels[axis] = len(self.sizes)
                self.sizes.append(size)
        return tuple(labels)

    def indexed(self, operand: int) -> Term:
        return tuple(self.terms[operand][axis] for axis in self.outlines[operand].sparse_axes)

    def write(self, node: Node) -> tuple[int, Term]:
        """The number of the node's value, and its term."""
        output = (ENTRY,) * node.is_on_pattern + tuple(sorted(node.labels))
        if node.operand is not None:
            return self._read(node.operand, output)
        inputs, terms = zip(*map(self.write, node.parts), strict=True)
        if node.over is None:
            return self._add(Instruction(inputs, terms, output, spell(terms, output)))
        step = Pass(self.indexed(node.over), terms, output, tuple(self.sizes), self.semiring, self.may_copy)
        return self._add(Instruction(inputs, terms, output, step=step, over=node.over))

    def _read(self, operand: int, needed: Term) -> tuple[int, Term]:
        """Diagonals are taken first, and so are sums that involve no other operand."""
        count = len(self.outlines[operand].sparse_axes)
        term = (ENTRY,) * bool(count) + self.terms[operand][count:]
        kept = tuple(
            label
            for label in dict.fromkeys(term)
            if label in needed or (count and label in self.indexed(operand))
        )
        if kept == term:
            return operand, term
        return self._add(Instruction((operand,), (term,), kept, spell([term], kept)))

    def _add(self, instruction: Instruction) -> tuple[int, Term]:
        self.instructions.append(instruction)
        return len(self.outlines) + len(self.instructions) - 1, instruction.output


def _stored_elements(outline: Outline) -> int:
    trailing = math.prod(outline.shape[len(outline.sparse_axes) :])
    return trailing * (outline.entries if outline.sparse_axes else 1)


@cached
def schedule_for(
    equation: str,
    outlines: tuple[Outline, ...],
    dtype: str,
    semiring: str | None,
    dense: bool,
    limit: int | None,
    is_wide: bool = False,
) -> Schedule:
    """A wide one computes in double precision, from copies of the operands."""
    shapes, working = [x.shape for x in outlines], _working_dtype(dtype, semiring)
    working = _DOUBLE.get(working, working) if is_wide else working
    if len(outlines) > MOST_OPERANDS:
        raise error(
            f"with a sparse operand, there can be at most {MOST_OPERANDS} operands.", equation, shapes
        )
    if working not in dtypes.ITEM_BYTES:
        raise error(f"sparse operands cannot have the dtype {dtype}.", equation, shapes)
    writer = _Writer(equation, outlines, semiring, may_copy=limit is None)
    output, item = frozenset(range(writer.rank)), dtypes.ITEM_BYTES[working]
    sparse = {n: (frozenset(writer.indexed(n)), x.entries) for n, x in enumerate(outlines) if x.sparse_axes}
    owner = next((n for n, (labels, _) in sparse.items() if labels <= output and not dense), None)
    copied = sum(_stored_elements(x) for x in outlines if is_wide or x.dtype != working)
    kept, entries = (output, 1) if owner is None else (output - sparse[owner][0], sparse[owner][1])
    result_elements = entries * math.prod(writer.sizes[label] for label in kept)
    if is_wide or dtype != working:
        copied += result_elements

    def search(most_elements: float) -> Node | None:
        return Search(list(map(frozenset, writer.terms)), output, writer.sizes, sparse, most_elements).best(
            owner
        )

    # One sparse operand can always keep to its entries. Among several, one might be written out instead.
    held = sum(_stored_elements(x) for x in outlines) + result_elements
    most = math.inf if len(sparse) < 2 else max(_MOST_GROWTH * held, _FEW_ELEMENTS)
    if (best := search(most)) is None:
        fault = "sparse times sparse is not supported here. Multiply those two first, or make one dense."
        raise SparseTimesSparse(*error(fault, equation, shapes).args)
    peak = int(best.elements + copied) * item
    if limit is not None and peak > limit and (best := search(min(most, limit / item - copied))) is None:
        raise error(
            f"memory_limit is too low for these sparse operands: {format_bytes(peak)} would do.",
            equation,
            shapes,
        )
    writer.write(best)
    return Schedule(
        tuple(writer.instructions),
        dtype,
        working,
        tuple(writer.sizes[: writer.rank]),
        tuple(writer.sizes),
        tuple(writer.diagonals),
        owner,
        () if owner is None else writer.indexed(owner),
        int(best.elements + copied) * item,
    )
