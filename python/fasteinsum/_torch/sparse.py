"""torch's sparse tensors, as the engine's adapter sees them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from .._core import dtypes
from .._core.call import Call, Library
from .._core.description import Outline
from .._core.equation import EinsumError, Shape
from .._order.dtypes import result_dtype
from .._order.sparse import rounded
from .._sparse.library import Pattern, Reader, ascends
from . import entries, internals, matrix_product
from .adapter import TENSORS
from .binding import binding
from .entries import COO, CSC, CSR, by_axis, learns, sparse_axes, stored
from .joins import join

_SPARSE_LAYOUTS = {COO, CSR, CSC, torch.sparse_bsr, torch.sparse_bsc}
_DTYPES_WITH_KERNELS = "float32", "float64", "complex64", "complex128"
_MOST_ROWS_FOR_ENTRY = 16  # in a product by rows, which takes memory for every row and column
_DENSE_AXES = "sparse times sparse is not supported with these dense axes: make one dense"
_NAMES = {getattr(torch, name): name for name in dtypes.ITEM_BYTES}


def _listed(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The coordinates and the values, with gradients."""
    pattern, values = entries.read(tensor, sums_repeats=tensor.is_sparse)
    return by_axis(pattern, tuple(tensor.shape)), values


def _coalesced(tensor: torch.Tensor) -> torch.Tensor:
    """In COO. torch trusts a compressed tensor to be in order, but makes some that are not."""
    if tensor.is_sparse and entries.INDEXING.can_look():
        return tensor.coalesce()
    at, values = _listed(tensor)
    is_coalesced = tensor.is_sparse or (entries.INDEXING.can_look() and ascends(Pattern((), at.unbind())))
    listed = torch.sparse_coo_tensor(
        at, values, tensor.shape, is_coalesced=is_coalesced, check_invariants=False
    )
    return listed.coalesce()


class SparseTensors(entries.Indexing):
    dense: Library = TENSORS
    sum_of_repeats: Any = None
    build = staticmethod(entries.build)
    without_autocast = staticmethod(internals.without_autocast)

    def holds(self, operand: Any) -> bool:
        """Whether it is a sparse tensor. A function mode is to see the call, and not this question."""
        with internals.without_function_modes():
            return internals.is_plain_or_traced(operand) and operand.layout in _SPARSE_LAYOUTS

    def allows_shortcuts(self) -> bool:
        return self.is_eager() and not internals.has_function_mode()

    def signer(self, operands: Sequence[Any]) -> Callable[[Any], Hashable]:
        """Other dense axes mean another count of arrays of indices, which the engine refuses."""
        return operator.attrgetter("layout", "shape", "dtype", "device", "requires_grad")

    def quick_reader(self, like: torch.Tensor, place: int) -> Reader | None:
        """The binding takes these apart by itself, so the operands go there as they are."""
        suits_binding = like.layout == COO or (like.layout == CSR and like.ndim == 2)
        return tuple if suits_binding and not like.requires_grad else None

    def checked(self, call: Call) -> Call:
        operands = call.operands
        if not all(isinstance(x, torch.Tensor) for x in operands):
            raise TypeError(
                "einsum takes sparse tensors, and one_hot of a tensor, among tensors, "
                "and not among arrays or numbers"
            )
        if internals.is_jit_tracing():
            raise EinsumError("sparse operands cannot be used under torch.jit.trace")
        for x in operands:
            if x.layout not in (torch.strided, COO, CSR, CSC) or x.dtype not in _NAMES or x.is_meta:
                raise call.error(
                    f"a call with sparse operands cannot have one of {x.layout} and {x.dtype} on {x.device}."
                )
            if x.device != operands[0].device:
                raise call.error(f"the operands are on {operands[0].device} and on {x.device}.")
        # torch cannot add two gradients of such a leaf, but it can those of a copy.
        for x in operands:
            if x.layout in (CSR, CSC) and sum(x is y for y in operands) > 1 and x.is_leaf and learns(x):
                pattern, values = self.read(x, False)
                copy = self.build(x, pattern, values, tuple(x.shape))
                return self.checked(call._replace(operands=tuple(copy if y is x else y for y in operands)))
        if any(x.is_sparse and not x.sparse_dim() for x in operands):
            return call._replace(
                operands=tuple(x.to_dense() if x.is_sparse and not x.sparse_dim() else x for x in operands)
            )
        return call

    def outline(self, operand: torch.Tensor) -> Outline:
        if operand.layout == torch.strided:
            return Outline(internals.likely_shape(operand), (), _NAMES[operand.dtype])
        axes, shape = sparse_axes(operand), tuple(map(int, operand.shape))
        with internals.outside_transforms():
            count = internals.size_hint(operand._nnz())
        count *= 1 if operand.is_sparse else math.prod(shape[: len(axes) - 2])
        return Outline(shape, (), _NAMES[operand.dtype], False, -1, axes, rounded(count))

    def result_dtype(self, equation: str, outlines: Sequence[Outline]) -> str:
        return result_dtype(equation, tuple(x.shape for x in outlines), [x.dtype for x in outlines], "auto")

    def read(self, operand: torch.Tensor, sums_repeats: bool) -> tuple[Pattern, torch.Tensor]:
        return entries.read(operand, sums_repeats)

    def contiguous(self, array: torch.Tensor) -> torch.Tensor:
        return array.contiguous()

    def stand_in(self, operand: torch.Tensor) -> torch.Tensor:
        return torch.empty(0, dtype=operand.dtype, device=operand.device)

    def on_engine(self, prepared: object, operands: tuple[Any, ...], keywords: dict[str, Any], /) -> Any:
        return binding.sparse_einsum(prepared, operands, keywords)

    def is_eager(self) -> bool:
        return not binding.is_traced() and not internals.is_under_transform()

    def like_for(self, places: torch.Tensor, sizes: Shape, operand: Any) -> torch.Tensor:
        return torch.sparse_coo_tensor(
            places.contiguous(), places[0], sizes, is_coalesced=True, check_invariants=False
        )

    def is_finite(self, array: torch.Tensor) -> bool:
        return bool(array.detach().isfinite().all())

    def one(self, dtype: str, semiring: str | None, like: torch.Tensor) -> torch.Tensor:
        return torch.full((1,), int(not semiring), dtype=getattr(torch, dtype), device=like.device)

    def widens_itself(self, dtype: str, like: torch.Tensor) -> bool:
        return dtype in ("float16", "bfloat16") and like.is_cpu and self.is_eager()

    def trailing_axes(self, like: torch.Tensor) -> bool:
        return True

    def own_product(self, left: torch.Tensor, right: torch.Tensor, is_elementwise: bool) -> Any:
        """torch's own are wrong for some formats, and in second derivatives. So we mostly avoid them."""
        if left.dense_dim() != right.dense_dim() or (left.dense_dim() and not is_elementwise):
            raise EinsumError(_DENSE_AXES)
        shape = tuple(left.shape) if is_elementwise else (left.shape[0], right.shape[1])
        pattern, values = self._product(left, right, is_elementwise)
        is_compressed = not left.is_sparse and left.ndim == 2
        if is_compressed and pattern.is_compressed:
            pointers, columns = pattern.indices
            like = torch.sparse_csr_tensor(pointers, columns, values.detach(), shape, check_invariants=False)
        else:
            like = torch.sparse_coo_tensor(
                by_axis(pattern, shape), values.detach(), shape, is_coalesced=True, check_invariants=False
            )
            like = like.to_sparse_csr() if is_compressed else like
        return self.build(like, stored(like)[0], values, shape) if learns(values) else like

    def _product(
        self, left: torch.Tensor, right: torch.Tensor, is_elementwise: bool
    ) -> tuple[Pattern, torch.Tensor]:
        """Its entries are in order, and none is repeated."""
        dtype, count = torch.promote_types(left.dtype, right.dtype), left._nnz() + right._nnz()
        suits_rows = not is_elementwise and max(*left.shape, *right.shape) <= _MOST_ROWS_FOR_ENTRY * count
        working = dtypes.for_sums(_NAMES[dtype])
        if suits_rows and working in _DTYPES_WITH_KERNELS and left.is_cpu and self.is_eager():
            pattern, values = matrix_product.multiply(left, right, getattr(torch, working))
            return pattern, values.to(dtype)
        has_kernel = left.dtype == right.dtype and _NAMES[dtype] in _DTYPES_WITH_KERNELS
        if has_kernel and (is_elementwise or suits_rows) and not learns(left, right):
            multiply = torch.mul if is_elementwise else torch.sparse.mm
            product = multiply(_coalesced(left), _coalesced(right)).coalesce()
            at, values = product.indices(), product.values()
        else:
            at, values = join(_listed(left), _listed(right), right.shape, is_elementwise)
        return Pattern(tuple(range(len(at))), at.unbind()), values

    def transposed(self, matrix: torch.Tensor) -> Any:
        if matrix.dense_dim():
            raise EinsumError(_DENSE_AXES)
        pattern, values = self.read(matrix, False)
        axes = tuple(1 - axis for axis in pattern.axes)
        return self.build(matrix, pattern._replace(axes=axes), values, tuple(matrix.shape[::-1]))

    def to_dense(self, operand: torch.Tensor) -> torch.Tensor:
        return operand.to_dense()


SPARSE_TENSORS = SparseTensors()
