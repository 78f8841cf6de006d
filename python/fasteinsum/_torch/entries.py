"""The entries of torch's sparse tensors, with gradients that stay on their pattern."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._core.equation import EinsumError, Shape
from .._sparse.library import Pattern, ascends, coordinates_of
from .._sparse.places import numbered
from . import internals
from .binding import binding

COO, CSR, CSC = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc
_SEEN = "fasteinsum has looked for constructors"
_NEEDS_DENSE = "torch has no sparse tensor {}. For a result, pass dense=True."


class Indexing:
    """As much of a SparseLibrary as it takes to list coordinates."""

    functions: Any = torch

    def can_look(self) -> bool:
        return not (binding.is_traced() and internals.is_recording())

    def need_counts(self, purpose: str) -> None:
        if binding.is_traced() and internals.is_faking():
            raise EinsumError(f"{purpose} cannot be exported, since torch hides how many entries there are")

    def count_to(self, end: int, like: torch.Tensor) -> torch.Tensor:
        return torch.arange(end, device=like.device)

    def repeat(self, values: torch.Tensor, counts: torch.Tensor, total: int) -> torch.Tensor:
        return values.repeat_interleave(counts, output_size=total if self.can_look() else None)

    def pick(self, table: torch.Tensor, lookups: Sequence[torch.Tensor]) -> torch.Tensor:
        # The backward of index_select adds in a fixed order on the CPU, and that of indexing elsewhere.
        if not table.is_cpu or not learns(table):
            return table[tuple(lookups)]
        rows, *others = lookups
        for size, lookup in zip(table.shape[1:], others, strict=False):
            rows = rows.long() * size + lookup
        picked = table.flatten(0, len(others)).index_select(0, rows.reshape(-1))
        return picked.reshape(*rows.shape, *picked.shape[1:])


INDEXING = Indexing()


def sums_by_target(count: int, targets: torch.Tensor, terms: torch.Tensor) -> torch.Tensor:
    """In a fixed order, which index_add keeps on the CPU, and index_put elsewhere."""
    totals = terms.new_zeros(count, *terms.shape[1:])
    if terms.is_cpu:
        return totals.index_add(0, targets, terms)
    return totals.index_put((targets,), terms, accumulate=True)


def learns(*tensors: torch.Tensor) -> bool:
    return torch.is_grad_enabled() and any(map(internals.requires_grad_at_any_level, tensors))


def stored(tensor: torch.Tensor) -> tuple[Pattern, torch.Tensor]:
    """Without gradients. A batch of compressed matrices is listed entry by entry."""
    if tensor.layout == COO:
        axes = tuple(range(tensor.sparse_dim()))
        return Pattern(axes, tensor._indices().unbind(), False, not tensor.is_coalesced()), tensor._values()
    by_rows, values = tensor.layout == CSR, tensor.values()
    values = values.detach() if values.requires_grad else values
    pointers, others = (
        (tensor.crow_indices(), tensor.col_indices())
        if by_rows
        else (tensor.ccol_indices(), tensor.row_indices())
    )
    if not (batch := pointers.ndim - 1):
        return Pattern((0, 1) if by_rows else (1, 0), (pointers, others), True), values
    INDEXING.need_counts("a batch in CSR or CSC")
    axes = sparse_axes(tensor)
    matrices, entries, rows = math.prod(others.shape[:-1]), others.shape[-1], pointers.shape[-1] - 1
    # As one tall matrix.
    starts = (
        pointers.reshape(matrices, rows + 1).long()
        + entries * torch.arange(matrices, device=tensor.device)[:, None]
    )
    tall = Pattern(
        (0, 1),
        (
            torch.cat([starts[:, :-1].flatten(), starts[-1:, -1] if matrices else starts.new_zeros(1)]),
            others.flatten(),
        ),
        True,
    )
    lines, others = coordinates_of(INDEXING, tall, (matrices * rows, tensor.shape[axes[-1]]))
    places = (
        torch.unravel_index(lines, (*tensor.shape[:batch], rows)) if len(lines) else [lines] * (batch + 1)
    )
    return Pattern(axes, (*places, others.long())), values.flatten(0, batch)


def dense_axes(tensor: torch.Tensor) -> int:
    if tensor.ndim == 2 and not tensor.is_sparse:
        return 0
    with internals.outside_transforms():  # which would wrap it, and that fails unless it is COO
        return tensor.dense_dim()


def sparse_axes(tensor: torch.Tensor) -> tuple[int, ...]:
    count = tensor.ndim - dense_axes(tensor)
    return (*range(count - 2), count - 1, count - 2) if tensor.layout == CSC else tuple(range(count))


def by_axis(pattern: Pattern, shape: Shape) -> torch.Tensor:
    coordinates = coordinates_of(INDEXING, pattern, shape)
    return torch.stack([coordinates[pattern.axes.index(axis)].long() for axis in range(len(coordinates))])


def _has_repeats(pattern: Pattern, shape: Shape) -> bool:
    if ascends(pattern):
        return False
    listed = by_axis(pattern, shape)
    return bool(numbered(INDEXING, listed)[0].shape != listed.shape)


def _assemble(
    like: torch.Tensor, pattern: Pattern, values: torch.Tensor, shape: Shape, as_list: bool = False
) -> torch.Tensor:
    """The pattern is that of `like`, with its axes perhaps in another order.

    The result has indices of its own, since an operation in place may rewrite them.
    """
    own = sparse_axes(like)
    if like.layout != COO and not as_list and len(pattern.axes) == len(own) and pattern.axes[:-2] == own[:-2]:
        by_rows = like.layout == CSR
        pointers, others = (
            (like.crow_indices(), like.col_indices())
            if by_rows
            else (like.ccol_indices(), like.row_indices())
        )
        layout = CSR if pattern.axes[-2] < pattern.axes[-1] else CSC
        values = values.contiguous().unflatten(0, others.shape) if others.ndim > 1 else values.contiguous()
        return torch.sparse_compressed_tensor(
            pointers.clone(),
            others.clone(),
            values,
            shape,
            layout=layout,
            device=values.device,
            check_invariants=False,
        )
    # A traced graph may get an operand that is not coalesced.
    is_coalesced = like.layout == COO and pattern.axes == own and like.is_coalesced() and INDEXING.can_look()
    return torch.sparse_coo_tensor(
        like._indices().clone() if is_coalesced else by_axis(pattern, shape),
        values.contiguous(),
        shape,
        is_coalesced=is_coalesced,
        check_invariants=False,
    )


def _mend_constructors(start: Any) -> None:
    """The backward of sparse_coo_tensor leaves the graph, which would drop the values' second derivative."""

    def in_graph(node: Any, outputs: tuple[Any, ...], cotangents: tuple[Any, ...]) -> Any:
        if outputs[0] is None or not learns(cotangents[0]):
            return None
        return (_values_at(cotangents[0], stored(internals.saved_result(node))[0]),)

    pending = [start]
    for node in pending:  # grows as it goes
        if node is None or node.metadata.get(_SEEN):
            continue
        node.metadata[_SEEN] = True
        if node.name().startswith("SparseCooTensorWithDimsAndTensorsBackward"):
            node.register_hook(lambda *gradients: in_graph(internals.running_node(), *gradients))
        pending += (earlier for earlier, _ in node.next_functions)


def _signed(forward: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Function.apply binds its arguments to this signature on each call, and the true one takes long."""
    vars(forward)["__signature__"] = inspect.signature(lambda *_: None)
    return forward


def _refuse_mapping(*_: Any) -> Any:
    fault = _NEEDS_DENSE.format("that vmap could map")
    raise EinsumError(f"{fault} For the gradients of stored values, use a loop in place of jacrev or vmap.")


class _Values(torch.autograd.Function):
    """torch's own constructors and accessors would make the whole dense matrix in backward."""

    @staticmethod
    @_signed
    def forward(tensor: torch.Tensor, pattern: Pattern, values: torch.Tensor) -> torch.Tensor:
        return values.detach()

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        context.save_for_backward(inputs[0])
        context.pattern = inputs[1]

    vmap = _refuse_mapping

    @staticmethod
    def backward(context: Any, cotangent: torch.Tensor) -> Any:
        if torch.is_grad_enabled():
            _mend_constructors(context)
        (operand,) = context.saved_tensors
        # torch can add two compressed gradients only as plain CSR matrices. Only a leaf needs its own layout.
        as_list = not operand.is_leaf and (operand.layout == CSC or operand.ndim > 2)
        return (
            _OnPattern.apply(cotangent, operand.detach(), context.pattern, tuple(operand.shape), as_list),
            None,
            None,
        )


class _OnPattern(torch.autograd.Function):
    @staticmethod
    @_signed
    def forward(
        values: torch.Tensor, like: torch.Tensor, pattern: Pattern, shape: Shape, as_list: bool
    ) -> torch.Tensor:
        return _assemble(like, pattern, values.detach(), shape, as_list)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        context.save_for_backward(inputs[1])  # so that a change in place is noticed
        context.pattern = inputs[2]

    vmap = _refuse_mapping

    @staticmethod
    def jvp(*_: Any) -> Any:
        raise EinsumError(_NEEDS_DENSE.format("with a tangent, for forward mode"))

    @staticmethod
    def backward(context: Any, cotangent: torch.Tensor) -> Any:
        _ = context.saved_tensors
        return _values_at(cotangent, context.pattern), None, None, None, None


def _values_at(tensor: torch.Tensor, pattern: Pattern) -> torch.Tensor:
    """A cotangent can be dense, or have any pattern."""
    shape = tuple(tensor.shape)
    if tensor.layout == torch.strided:
        return INDEXING.pick(tensor, tuple(by_axis(pattern, shape)))
    # Each of some repeated entries is owed the whole cotangent at their place.
    its_pattern, values = read(tensor, sums_repeats=tensor.is_sparse)
    if (
        its_pattern.is_compressed == pattern.is_compressed
        and its_pattern.axes == pattern.axes
        and all(map(torch.equal, its_pattern.indices, pattern.indices))
    ):
        return values
    wanted, present = by_axis(pattern, shape), by_axis(its_pattern, shape)
    if not wanted.shape[1] or not present.shape[1]:
        return values.new_zeros(wanted.shape[1], *values.shape[1:])
    distinct, places = numbered(INDEXING, torch.cat([wanted, present], 1))
    totals = sums_by_target(distinct.shape[1], places[wanted.shape[1] :], values)
    return INDEXING.pick(totals, [places[: wanted.shape[1]]])


def read(operand: torch.Tensor, sums_repeats: bool) -> tuple[Pattern, torch.Tensor]:
    if internals.is_under_transform():
        if not internals.is_wrapped(operand):  # the transform would wrap it, which fails unless it is COO
            with internals.without_transforms():
                return read(operand, sums_repeats)
        if internals.is_mapped(operand):
            raise EinsumError("vmap cannot map over a sparse operand: give its mapped axis a label instead")
    is_learnt = learns(operand)
    if sums_repeats and operand.is_sparse and not is_learnt and not INDEXING.can_look():
        # A traced graph may get an operand that is not coalesced.
        operand = torch.sparse_coo_tensor(
            operand._indices(), operand._values(), operand.shape, is_coalesced=False, check_invariants=False
        )
    # The gradient of a repeated entry would count once for each repeat.
    if operand.is_sparse and not operand.is_coalesced() and (sums_repeats or is_learnt):
        coordinates_of(INDEXING, stored(operand)[0], tuple(operand.shape))  # torch trusts them
        widens = not sums_repeats and operand.dtype in (torch.float16, torch.bfloat16)  # as the kernels would
        operand = (operand.float() if widens else operand).coalesce()
    pattern, values = stored(operand)
    if (
        sums_repeats
        and not operand.is_sparse
        and INDEXING.can_look()
        and _has_repeats(pattern, tuple(operand.shape))
    ):
        raise EinsumError(
            "torch forbids repeated entries in CSR and CSC. Here they would matter, so use COO."
        )
    if is_learnt and not INDEXING.can_look():  # a tracer would record only the Function's forward
        return pattern, operand.values().flatten(0, operand.values().ndim - values.ndim)
    return pattern, _Values.apply(operand, pattern, values) if is_learnt else values


def build(like: torch.Tensor, pattern: Pattern, values: torch.Tensor, shape: Shape) -> torch.Tensor:
    if binding.is_transformed([values]):
        if not internals.is_wrapped(values) and internals.is_under_transform():
            with internals.without_transforms():
                return build(like, pattern, values, shape)
        if internals.is_wrapped(values) and not like.is_sparse:
            raise EinsumError(_NEEDS_DENSE.format("but COO under torch.func"))
    elif not learns(values) or not INDEXING.can_look():  # a tracer would record only the Function's forward
        return _assemble(like, pattern, values, shape)
    result: torch.Tensor = _OnPattern.apply(values, like.detach(), pattern, shape, False)
    return result
