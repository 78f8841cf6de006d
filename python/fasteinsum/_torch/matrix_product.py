"""The product of two sparse matrices on the CPU, with every derivative."""

from __future__ import annotations

from typing import Any

import torch

from .._sparse.library import Pattern
from . import entries
from .binding import binding

CompressedRows = tuple[torch.Tensor, torch.Tensor]


class _MissingValues(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, patterns: list[CompressedRows], columns: int, *values: torch.Tensor | None
    ) -> torch.Tensor:
        context.save_for_backward(*values)
        context.patterns, context.columns = patterns, columns
        return binding.missing_values(patterns, values, columns)

    @staticmethod
    def backward(context: Any, cotangent: torch.Tensor) -> Any:
        values = [cotangent if x is None else x.conj() for x in context.saved_tensors]
        gradients = (
            _MissingValues.apply(context.patterns, context.columns, *values[:n], None, *values[n + 1 :])
            if is_wanted
            else None
            for n, is_wanted in enumerate(context.needs_input_grad[2:])
        )
        return None, None, *gradients


def _by_rows(matrix: torch.Tensor, dtype: torch.dtype) -> tuple[CompressedRows, torch.Tensor]:
    """The indices are copies, since backward trusts them."""
    pattern, values = entries.read(matrix, sums_repeats=matrix.is_sparse)
    if matrix.layout == entries.CSR:
        starts, columns = pattern.indices
    else:
        rows, columns = entries.by_axis(pattern, tuple(matrix.shape))
        starts = torch.nn.functional.pad(rows.bincount(minlength=matrix.shape[0]).cumsum(0), (1, 0))
        if not matrix.is_sparse:
            order = rows.argsort(stable=True)
            columns, values = columns[order], values[order]
    return (starts.to(torch.int64, copy=True), columns.to(torch.int64, copy=True)), values.to(dtype)


def multiply(left: torch.Tensor, right: torch.Tensor, dtype: torch.dtype) -> tuple[Pattern, torch.Tensor]:
    """Their indices have been checked. The result's rows are compressed and in order."""
    (on_left, of_left), (on_right, of_right) = _by_rows(left, dtype), _by_rows(right, dtype)
    found = binding.pattern_of_product(on_left, on_right, columns := right.shape[1])
    values = _MissingValues.apply([on_left, on_right, found], columns, of_left, of_right, None)
    return Pattern((0, 1), tuple(x.clone() if values.requires_grad else x for x in found), True), values
