"""torch's sparse tensors: their entries, and gradients that stay on their pattern."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from .._core import dtypes
from .._core.call import Call, Library
from .._core.description import Outline
from .._core.equation import EinsumError, Shape
from .._order.dtypes import result_dtype
from .._sparse.passes import Pass, Pattern, contract_densely, coordinates_of, rounded, run_pass
from . import internals
from .adapter import TENSORS
from .binding import binding
from .gathers import run_by_gathers
from .joins import join, numbered

_COO, _CSR, _CSC = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc
_SPARSE_LAYOUTS = {_COO, _CSR, _CSC, torch.sparse_bsr, torch.sparse_bsc}
_DTYPES_OF_TORCHS_PRODUCT = "float32", "float64", "complex64", "complex128"
_DENSE_AXES = "sparse times sparse is not supported with these dense axes: make one dense"
_SEEN = "fasteinsum has looked for constructors"
_NAMES = {getattr(torch, name): name for name in dtypes.ITEM_BYTES}


def _learns(*tensors: torch.Tensor) -> bool:
    return any(x.requires_grad for x in tensors) and torch.is_grad_enabled()


def _stored(tensor: torch.Tensor) -> tuple[Pattern, torch.Tensor]:
    """Without gradients. A batch of compressed matrices is listed entry by entry."""
    tensor = tensor.detach() if tensor.requires_grad else tensor
    if tensor.layout == _COO:
        return Pattern(tuple(range(tensor.sparse_dim())), tensor._indices().unbind()), tensor._values()
    by_rows, values = tensor.layout == _CSR, tensor.values()
    pointers, others = (
        (tensor.crow_indices(), tensor.col_indices())
        if by_rows
        else (tensor.ccol_indices(), tensor.row_indices())
    )
    if not (batch := pointers.ndim - 1):
        return Pattern((0, 1) if by_rows else (1, 0), (pointers, others), True), values
    axes = _sparse_axes(tensor)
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
    lines, others = coordinates_of(SPARSE_TENSORS, tall, (matrices * rows, tensor.shape[axes[-1]]))
    places = (
        torch.unravel_index(lines, (*tensor.shape[:batch], rows)) if len(lines) else [lines] * (batch + 1)
    )
    return Pattern(axes, (*places, others.long())), values.flatten(0, batch)


def _sparse_axes(tensor: torch.Tensor) -> tuple[int, ...]:
    count = tensor.ndim - tensor.dense_dim()
    return (*range(count - 2), count - 1, count - 2) if tensor.layout == _CSC else tuple(range(count))


def _by_axis(pattern: Pattern, shape: Shape) -> torch.Tensor:
    coordinates = coordinates_of(SPARSE_TENSORS, pattern, shape)
    return torch.stack([coordinates[pattern.axes.index(axis)].long() for axis in range(len(coordinates))])


def _has_repeats(pattern: Pattern, shape: Shape) -> bool:
    listed = torch.stack(coordinates_of(SPARSE_TENSORS, pattern, shape))
    return not _ascend(listed) and numbered(listed.long())[0].shape != listed.shape


def _ascend(coordinates: torch.Tensor) -> bool:
    """Whether each entry comes after the one before it. There is a row for each axis."""
    *leading, last = coordinates.diff()
    is_after = last > 0
    for steps in reversed(leading):
        is_after = (steps > 0) | ((steps == 0) & is_after)
    return bool(is_after.all())


def _assemble(
    like: torch.Tensor, pattern: Pattern, values: torch.Tensor, shape: Shape, as_list: bool = False
) -> torch.Tensor:
    """The pattern is that of `like`, with its axes perhaps in another order.

    The result has indices of its own, since an operation in place may rewrite them.
    """
    own = _sparse_axes(like)
    if (
        like.layout != _COO
        and not as_list
        and len(pattern.axes) == len(own)
        and pattern.axes[:-2] == own[:-2]
    ):
        by_rows = like.layout == _CSR
        pointers, others = (
            (like.crow_indices(), like.col_indices())
            if by_rows
            else (like.ccol_indices(), like.row_indices())
        )
        layout = _CSR if pattern.axes[-2] < pattern.axes[-1] else _CSC
        values = values.contiguous().view(*others.shape, *values.shape[1:])
        return torch.sparse_compressed_tensor(
            pointers.clone(),
            others.clone(),
            values,
            shape,
            layout=layout,
            device=values.device,
            check_invariants=False,
        )
    is_coalesced = like.layout == _COO and pattern.axes == own and like.is_coalesced()
    return torch.sparse_coo_tensor(
        _by_axis(pattern, shape),
        values.contiguous(),
        shape,
        is_coalesced=is_coalesced,
        check_invariants=False,
    )


def _mend_constructors(start: Any) -> None:
    """The backward of sparse_coo_tensor leaves the graph, which would drop the values' second derivative."""

    def in_graph(node: Any, outputs: tuple[Any, ...], cotangents: tuple[Any, ...]) -> Any:
        if outputs[0] is None or not _learns(cotangents[0]):
            return None
        return (_values_at(cotangents[0], _stored(internals.saved_result(node))[0]),)

    pending = [start]
    for node in pending:  # grows as it goes
        if node is None or node.metadata.get(_SEEN):
            continue
        node.metadata[_SEEN] = True
        if node.name().startswith("SparseCooTensorWithDimsAndTensorsBackward"):
            node.register_hook(lambda *gradients: in_graph(internals.running_node(), *gradients))
        pending += (earlier for earlier, _ in node.next_functions)


class _Values(torch.autograd.Function):
    """torch's own constructors and accessors would make the whole dense matrix in backward."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, pattern: Pattern, values: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(tensor)
        context.pattern = pattern
        return values.detach()

    @staticmethod
    def backward(context: Any, cotangent: torch.Tensor) -> Any:
        if torch.is_grad_enabled():
            _mend_constructors(context)
        (operand,) = context.saved_tensors
        # torch can add two compressed gradients only as plain CSR matrices. Only a leaf needs its own layout.
        as_list = not operand.is_leaf and (operand.layout == _CSC or operand.ndim > 2)
        return (
            _OnPattern.apply(cotangent, operand.detach(), context.pattern, tuple(operand.shape), as_list),
            None,
            None,
        )


class _OnPattern(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, values: torch.Tensor, like: torch.Tensor, pattern: Pattern, shape: Shape, as_list: bool
    ) -> torch.Tensor:
        context.save_for_backward(like)  # so that a change in place is noticed
        context.pattern = pattern
        return _assemble(like, pattern, values.detach(), shape, as_list)

    @staticmethod
    def backward(context: Any, cotangent: torch.Tensor) -> Any:
        _ = context.saved_tensors
        return _values_at(cotangent, context.pattern), None, None, None, None


def _values_at(tensor: torch.Tensor, pattern: Pattern) -> torch.Tensor:
    """A cotangent can be dense, or have any pattern."""
    shape = tuple(tensor.shape)
    if tensor.layout == torch.strided:
        return tensor[tuple(_by_axis(pattern, shape))]
    # Each of some repeated entries is owed the whole cotangent at their place.
    its_pattern, values = SPARSE_TENSORS.read(tensor, sums_repeats=tensor.is_sparse)
    if (
        its_pattern.is_compressed == pattern.is_compressed
        and its_pattern.axes == pattern.axes
        and all(map(torch.equal, its_pattern.indices, pattern.indices))
    ):
        return values
    wanted, present = _by_axis(pattern, shape), _by_axis(its_pattern, shape)
    if not wanted.shape[1] or not present.shape[1]:
        return values.new_zeros(wanted.shape[1], *values.shape[1:])
    distinct, places = numbered(torch.cat([wanted, present], 1))
    totals = values.new_zeros(distinct.shape[1], *values.shape[1:])
    return totals.index_put((places[wanted.shape[1] :],), values, accumulate=True)[places[: wanted.shape[1]]]


def _on_entries(step: Pass, pattern: Pattern, factors: Sequence[torch.Tensor]) -> torch.Tensor:
    if not factors[0].is_cpu:
        return run_by_gathers(SPARSE_TENSORS, step, pattern, factors)
    return binding.run_indexed(step.prepared, pattern.is_compressed, pattern.indices, factors)


class _Pass(torch.autograd.Function):
    """Each gradient is another pass over the same entries."""

    @staticmethod
    def forward(context: Any, step: Pass, pattern: Pattern, *factors: torch.Tensor) -> Any:
        context.step, context.pattern = step, pattern._replace(indices=())
        learns = context.needs_input_grad[2:]
        is_needed = [sum(learns) > own for own in learns]
        context.save_for_backward(
            *(x if needed else None for x, needed in zip(factors, is_needed, strict=True)), *pattern.indices
        )
        return SPARSE_TENSORS.run(step, pattern, factors)

    @staticmethod
    def backward(context: Any, cotangent: torch.Tensor) -> Any:
        saved, count = context.saved_tensors, len(context.step.terms)
        factors, pattern = (
            # A view of a compressed tensor's values cannot be conjugated lazily.
            [cotangent if x is None else (x if x.requires_grad else x.data).conj() for x in saved[:count]],
            context.pattern._replace(indices=saved[count:]),
        )
        if cotangent.layout != torch.strided or cotangent._is_zerotensor():
            cotangent = cotangent.to_dense().clone()
        return (
            None,
            None,
            *(
                SPARSE_TENSORS.run(step, pattern, [*factors[:n], cotangent, *factors[n + 1 :]])
                if is_wanted
                else None
                for n, (step, is_wanted) in enumerate(
                    zip(context.step.gradients, context.needs_input_grad[2:], strict=True)
                )
            ),
        )


def _listed(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The coordinates and the values, with gradients."""
    pattern, values = SPARSE_TENSORS.read(tensor, sums_repeats=tensor.is_sparse)
    return _by_axis(pattern, tuple(tensor.shape)), values


def _coalesced(tensor: torch.Tensor) -> torch.Tensor:
    """In COO. torch trusts a compressed tensor to be in order, but makes some that are not."""
    if tensor.is_sparse:
        return tensor.coalesce()
    at, values = _listed(tensor)
    listed = torch.sparse_coo_tensor(
        at, values, tensor.shape, is_coalesced=_ascend(at), check_invariants=False
    )
    return listed.coalesce()


def _without_autocast(tensor: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """A pass is never lowered, so a dense step must not be, or the precision would depend on the density."""
    device = tensor.device.type
    return (
        torch.autocast(device, enabled=False)
        if torch.is_autocast_enabled(device)
        else contextlib.nullcontext()
    )


class SparseTensors:
    dense: Library = TENSORS

    def holds(self, operand: Any) -> bool:
        """Whether it is a sparse tensor. A function mode is to see the call, and not this question."""
        with internals.without_function_modes():
            return type(operand) in (torch.Tensor, torch.nn.Parameter) and operand.layout in _SPARSE_LAYOUTS

    def signature(self, operands: Sequence[Any]) -> Hashable:
        if binding.is_traced():
            return None
        parts: list[Hashable] = []
        for x in operands:
            if not isinstance(x, torch.Tensor):
                return None
            parts += (layout := x.layout), x.shape, x.dtype, x.device
            if layout is not torch.strided:
                parts += x.dense_dim(), len(operands) > 2 and rounded(x._nnz())
        return *parts, binding.is_transformed(operands)

    def checked(self, call: Call) -> Call:
        operands = call.operands
        if not all(isinstance(x, torch.Tensor) for x in operands):
            raise TypeError("einsum takes sparse tensors among tensors, and not among arrays or numbers")
        if internals.is_jit_tracing():
            raise EinsumError("sparse operands cannot be used under torch.jit.trace")
        if binding.is_transformed(operands):
            raise call.error(
                "sparse operands cannot be used under vmap, another torch.func transform, or forward mode."
            )
        for x in operands:
            if x.layout not in (torch.strided, _COO, _CSR, _CSC) or x.dtype not in _NAMES or x.is_meta:
                raise call.error(
                    f"a call with sparse operands cannot have one of {x.layout} and {x.dtype} on {x.device}."
                )
            if x.device != operands[0].device:
                raise call.error(f"the operands are on {operands[0].device} and on {x.device}.")
        if any(x.is_sparse and not x.sparse_dim() for x in operands):
            return call._replace(
                operands=tuple(x.to_dense() if x.is_sparse and not x.sparse_dim() else x for x in operands)
            )
        return call

    def outline(self, operand: torch.Tensor) -> Outline:
        if operand.layout == torch.strided:
            return Outline(tuple(operand.shape), (), _NAMES[operand.dtype])
        axes, shape = _sparse_axes(operand), tuple(operand.shape)
        entries = operand._nnz() * (1 if operand.is_sparse else math.prod(shape[: len(axes) - 2]))
        return Outline(shape, (), _NAMES[operand.dtype], False, -1, axes, rounded(entries))

    def result_dtype(self, equation: str, outlines: Sequence[Outline]) -> str:
        return result_dtype(equation, tuple(x.shape for x in outlines), [x.dtype for x in outlines], "auto")

    def read(self, operand: torch.Tensor, sums_repeats: bool) -> tuple[Pattern, torch.Tensor]:
        # The gradient of a repeated entry would count once for each repeat.
        if operand.is_sparse and not operand.is_coalesced() and (sums_repeats or _learns(operand)):
            coordinates_of(self, _stored(operand)[0], tuple(operand.shape))  # torch trusts them
            operand = operand.coalesce()
        pattern, values = _stored(operand)
        if sums_repeats and not operand.is_sparse and _has_repeats(pattern, tuple(operand.shape)):
            raise EinsumError(
                "torch forbids repeated entries in CSR and CSC. Here they would matter, so use COO."
            )
        return pattern, _Values.apply(operand, pattern, values) if _learns(operand) else values

    def stand_in(self, operand: torch.Tensor) -> torch.Tensor:
        values = operand.detach()._values() if operand.is_sparse else operand.detach().values()
        return values.data.requires_grad_(operand.requires_grad)

    def contract(self, equation: str, operands: Sequence[torch.Tensor], **options: Any) -> Any:
        with _without_autocast(operands[0]):
            return contract_densely(TENSORS, equation, operands, **options)

    def span_of_exponents(self, array: torch.Tensor) -> tuple[int, int]:
        if not array.numel():
            return 0, 0
        if not array.is_cpu:
            magnitudes = array.detach().abs().nan_to_num(0, 0)
            greatest = magnitudes.max()
            array = torch.stack([magnitudes.where(magnitudes != 0, greatest).min(), greatest]).cpu()
        return binding.span_of_exponents(array)

    def raises_flags(self, array: torch.Tensor) -> bool:
        return array.is_cpu and not binding.is_traced()

    def can_look(self) -> bool:
        return not (binding.is_traced() and internals.is_recording())

    def run(self, step: Pass, pattern: Pattern, factors: Sequence[torch.Tensor]) -> Any:
        if binding.is_traced():
            return run_by_gathers(self, step, pattern, factors)
        if not _learns(*factors):
            return run_pass(self, step, pattern, factors, _on_entries)
        return (
            run_by_gathers(self, step, pattern, factors)
            if step.semiring
            else _Pass.apply(step, pattern, *factors)
        )

    def trailing_axes(self, like: torch.Tensor) -> bool:
        return True

    def build(self, like: torch.Tensor, pattern: Pattern, values: torch.Tensor, shape: Shape) -> Any:
        if _learns(values):
            return _OnPattern.apply(values, like.detach(), pattern, shape, False)
        return _assemble(like, pattern, values, shape)

    def own_product(self, left: torch.Tensor, right: torch.Tensor, is_elementwise: bool) -> Any:
        """torch's own are wrong for some formats, and in second derivatives. So we mostly avoid them."""
        if left.dense_dim() != right.dense_dim() or (left.dense_dim() and not is_elementwise):
            raise EinsumError(_DENSE_AXES)
        is_compressed = not left.is_sparse and left.ndim == 2
        has_kernel = left.dtype == right.dtype and _NAMES[left.dtype] in _DTYPES_OF_TORCHS_PRODUCT
        if has_kernel and not _learns(left, right):
            multiply = torch.mul if is_elementwise else torch.sparse.mm
            with _without_autocast(left):
                product = multiply(_coalesced(left), _coalesced(right)).coalesce()
            at, values = product.indices().contiguous(), product.values()
        else:
            at, values = join(_listed(left), _listed(right), is_elementwise)
        shape = tuple(left.shape) if is_elementwise else (left.shape[0], right.shape[1])
        like = torch.sparse_coo_tensor(at, values.detach(), shape, is_coalesced=True, check_invariants=False)
        like = like.to_sparse_csr() if is_compressed else like
        return self.build(like, _stored(like)[0], values, shape) if _learns(values) else like

    def transposed(self, matrix: torch.Tensor) -> Any:
        if matrix.dense_dim():
            raise EinsumError(_DENSE_AXES)
        pattern, values = self.read(matrix, False)
        axes = tuple(1 - axis for axis in pattern.axes)
        return self.build(matrix, pattern._replace(axes=axes), values, tuple(matrix.shape[::-1]))

    def to_dense(self, operand: torch.Tensor) -> torch.Tensor:
        return operand.to_dense()

    def count_to(self, end: int, like: torch.Tensor) -> torch.Tensor:
        return torch.arange(end, device=like.device)

    def repeat(self, values: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        return values.repeat_interleave(counts)


SPARSE_TENSORS = SparseTensors()
