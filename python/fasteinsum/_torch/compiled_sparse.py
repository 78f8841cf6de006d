"""Sparse operands in a compiled graph.

Dynamo ends its graph at any sparse tensor that it looks at. But it looks at an argument only once that is
used, so we have it fetch the values and the indices instead, which are dense.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._core.call import Call
from .._core.description import Outline
from .._core.equation import EinsumError, Shape, parse
from .._order.sparse import rounded
from .._sparse.calls import contract
from .._sparse.forms import form_of
from .._sparse.joins import operands_to_join
from .._sparse.library import Pattern
from .._sparse.one_hot import OneHot
from . import internals
from .entries import COO, CSC, CSR, sparse_axes
from .sparse import SPARSE_TENSORS, SparseTensors

_INDICES = {
    COO: ["_indices()"],
    CSR: ["crow_indices()", "col_indices()"],
    CSC: ["ccol_indices()", "row_indices()"],
}


def _fetches(tensor: torch.Tensor) -> list[str]:
    """The attributes and calls that give a _Parts. Dynamo guards each one."""
    # Dynamo would follow a view to its sparse base.
    if tensor.is_sparse and tensor.requires_grad:
        arrays = ["coalesce().values().clone()", "coalesce().indices().detach()"]
    else:
        values = "_values()" if tensor.is_sparse else "values()"
        arrays = [f"{values}.clone()" if tensor.requires_grad else f"{values}.detach()"]
        arrays += (f"{indices}.detach()" for indices in _INDICES[tensor.layout])
    return ["layout", "shape", "requires_grad", *arrays]


def _can_take_apart(tensor: torch.Tensor, term: Sequence[int], rank: int, dense: bool) -> bool:
    """Whether reading it takes no look at its entries, and the result will not be sparse."""
    if tensor.layout not in _INDICES or not (tensor.is_floating_point() or tensor.is_complex()):
        return False
    labels = term[: len(sparse_axes(tensor))]
    is_plain = 0 < len(labels) == len(set(labels)) and (tensor.is_sparse or len(labels) == 2)
    return is_plain and (dense or max(labels) >= rank)


def _needs_entries(equation: str, operands: Sequence[torch.Tensor]) -> bool:
    """As a join does."""
    try:
        outlines = tuple(map(SPARSE_TENSORS.outline, operands))
        return bool(operands_to_join(equation, form_of(equation, outlines, "float32", None, True), outlines))
    except (EinsumError, KeyError):
        return True


def take_apart(context: Any) -> None:
    """Dynamo calls this while it traces `trace`. If all is usual, it sets that frame's `parts`."""
    if not torch.compiler.is_exporting():
        with contextlib.suppress(AttributeError):  # a newer Dynamo then ends its graph here
            _take_apart(internals.TracedFrame(context))


def _take_apart(frame: internals.TracedFrame) -> None:
    (equation, *operands), options = frame.peek("args"), frame.peek("options")
    if not isinstance(equation, str) or not all(isinstance(x, torch.Tensor) for x in operands):
        return
    sparse = {n: x for n, x in enumerate(operands) if x.layout != torch.strided}
    if not 0 < len(sparse) < max(len(operands), 2) or options.get("semiring") is not None:
        return
    try:
        terms, rank, _ = parse(equation, tuple(map(internals.likely_shape, operands)))
    except EinsumError:
        return
    if len(sparse) > 1 and _needs_entries(equation, operands):
        return
    if all(_can_take_apart(x, terms[n], rank, options.get("dense") is True) for n, x in sparse.items()):
        frame.fetch("parts", "args", {n + 1: _fetches(x) for n, x in sparse.items()})


class _Parts(NamedTuple):
    shape: Shape
    pattern: Pattern
    values: torch.Tensor


def _parts_from(
    layout: torch.layout, shape: Sequence[int], _: bool, values: torch.Tensor, *indices: torch.Tensor
) -> _Parts:
    if layout == COO:
        pattern = Pattern(tuple(range(len(indices[0]))), indices[0].unbind())
    else:
        pattern = Pattern((0, 1) if layout == CSR else (1, 0), indices, True)
    return _Parts(tuple(map(int, shape)), pattern, values)


class _TakenApart(SparseTensors):
    def allows_shortcuts(self) -> bool:
        return False

    def checked(self, call: Call) -> Call:
        super().checked(
            call._replace(operands=tuple(x.values if isinstance(x, _Parts) else x for x in call.operands))
        )
        return call

    def outline(self, operand: Any) -> Outline:
        if not isinstance(operand, _Parts):
            return super().outline(operand)
        values = super().outline(operand.values)
        return values._replace(
            shape=operand.shape, sparse_axes=operand.pattern.axes, entries=rounded(values.shape[0])
        )

    def read(self, operand: Any, sums_repeats: bool) -> tuple[Pattern, torch.Tensor]:
        return operand.pattern, operand.values

    def stand_in(self, operand: Any) -> torch.Tensor:
        return super().stand_in(operand.values)


_TAKEN_APART = _TakenApart()


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def sparse_in_graph(equation: str, *parts: Any, **options: Any) -> Any:
    """Dynamo records this as one call, and later stages trace it to our operator."""
    operands = tuple(_parts_from(*x) if isinstance(x, list | tuple) else x for x in parts)
    return contract(_TAKEN_APART, equation, operands, options)


def can_trace_one_hots(
    equation: str, ranks: tuple[int, ...], one_hots: tuple[bool, ...], dense: bool
) -> bool:
    """Whether the result is dense."""
    try:
        terms, rank, _ = parse(equation, [(2,) * x for x in ranks])
    except EinsumError:
        return False
    return (
        dense or len({term[-1] for term, x in zip(terms, one_hots, strict=True) if x and term[-1] < rank}) < 2
    )


internals.treat_as_constant(can_trace_one_hots)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def one_hots_in_graph(equation: str, *parts: Any, **options: Any) -> Any:
    """The same for one-hot operands, each as its indices and its size."""
    operands = tuple(OneHot(x[0], int(x[1])) if isinstance(x, list | tuple) else x for x in parts)
    return contract(SPARSE_TENSORS, equation, operands, options)
