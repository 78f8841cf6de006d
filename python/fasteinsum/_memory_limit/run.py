"""Runs a contraction, and its backward pass, slice by slice under `memory_limit=`."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy
import torch

from .._call import Call
from .._extension import engine
from .._order.paths import follow_torch_flags
from .._report.description import Layout, layouts_of
from .._report.units import parse_bytes
from .._torch.internals import without_function_modes
from .slicing import Slicing, find_slicing, sum_dtype

Window = dict[int, slice]


@contextlib.contextmanager
def _without_spare_pages() -> Iterator[None]:
    """Freed blocks that the engine kept for later would count against the limit."""
    before = engine.pause_page_reuse(True)
    try:
        yield
    finally:
        engine.pause_page_reuse(before)


def _windows(slicing: Slicing, kept: bool) -> Iterator[Window]:
    cuts = {label: n for label, n in slicing.extents.items() if (label < slicing.rank) == kept}
    pieces = [[slice(at, at + n) for at in range(0, slicing.sizes[label], n)] for label, n in cuts.items()]
    return (dict(zip(cuts, chosen, strict=True)) for chosen in itertools.product(*pieces))


def _cut(tensor: Any, term: Sequence[int], window: Window) -> Any:
    whole = slice(None)
    cuts = [
        whole if size == 1 else window.get(label, whole)
        for label, size in zip(term, tensor.shape, strict=True)
    ]
    return tensor[(*cuts, ...)]  # the ellipsis keeps an array without axes an array


class _SlicedCall:
    def __init__(self, equation: str, slicing: Slicing, out_dtype: torch.dtype | None, device: str) -> None:
        self.equation, self.slicing, self.out_dtype = equation, slicing, out_dtype
        self.autocast = {"device_type": device, "dtype": torch.get_autocast_dtype(device)}
        self.lowered = torch.is_autocast_enabled(device)

    def cut(self, operands: Sequence[torch.Tensor], window: Window) -> tuple[torch.Tensor, ...]:
        return tuple(_cut(x, term, window) for x, term in zip(operands, self.slicing.terms, strict=True))

    def contract(self, parts: tuple[torch.Tensor, ...], dtype: torch.dtype | None) -> torch.Tensor:
        return engine.einsum(self.equation, parts, self.slicing.path, dtype, None)

    def result_dtype(self, operands: Sequence[torch.Tensor]) -> torch.dtype:
        if not self.lowered:
            return self.slicing.whole.dtype
        # What autocast lowers depends on the device and the steps, so ask a tiny corner of the problem.
        corner = dict.fromkeys(range(len(self.slicing.sizes)), slice(0, 2))
        return self.contract(self.cut(operands, corner), self.out_dtype).dtype

    def forward(self, operands: Sequence[torch.Tensor], call: Call) -> torch.Tensor:
        slicing, dtype = self.slicing, self.result_dtype(operands)
        out: torch.Tensor | None = call.out
        shape = tuple(slicing.sizes[: slicing.rank])
        if out is None or (out.shape, out.dtype, out.device) != (shape, dtype, operands[0].device):
            call = call._replace(beta=0)  # the caller sees to that
            try:
                out = operands[0].new_empty_strided(shape, slicing.whole.strides, dtype=dtype)
            except RuntimeError as refusal:
                raise torch.OutOfMemoryError(
                    f"einsum: cannot allocate a result of shape {shape}"
                ) from refusal
        for kept in _windows(slicing, kept=True):
            target = _cut(out, range(slicing.rank), kept)
            sums = (self.cut(operands, kept | summed) for summed in _windows(slicing, kept=False))
            if slicing.cuts_a_sum:
                total = torch.zeros_like(target, dtype=sum_dtype(dtype))
                for parts in sums:
                    total += self.contract(parts, total.dtype)
                if call.alpha != 1:
                    total *= call.alpha
            else:
                part_dtype = self.out_dtype if self.lowered else dtype
                total = engine.einsum(
                    self.equation, next(sums), slicing.path, part_dtype, target, call.scaling
                )
            call._replace(operands=(), out=target).deliver(total)
            del total  # before the next slice allocates its own
        return out

    @_without_spare_pages()
    def backward(
        self, operands: Sequence[torch.Tensor], cotangent: torch.Tensor, needed: Sequence[bool]
    ) -> list[torch.Tensor | None]:
        gradients = {n: torch.zeros_like(x) for n, x in enumerate(operands) if needed[n]}
        higher_order = torch.is_grad_enabled()
        for kept, summed in itertools.product(
            _windows(self.slicing, kept=True), _windows(self.slicing, kept=False)
        ):
            window = kept | summed
            with torch.enable_grad(), torch.autocast(**self.autocast, enabled=self.lowered):  # type: ignore[arg-type]
                parts = self.cut(operands, window)
                result = self.contract(parts, self.out_dtype)
            seed = _cut(cotangent, range(self.slicing.rank), window)
            found = torch.autograd.grad(
                result, [parts[n] for n in gradients], seed, create_graph=higher_order
            )
            for n, part in zip(gradients, found, strict=True):
                _cut(gradients[n], self.slicing.terms[n], window).add_(part)
            del result, found, part
        return [gradients.get(n) for n in range(len(operands))]


class SlicedEinsum(torch.autograd.Function):
    """Saves the operands alone, and recomputes each slice when its gradient is wanted."""

    @staticmethod
    def forward(ctx: Any, call: _SlicedCall, *operands: torch.Tensor) -> torch.Tensor:
        ctx.call = call
        ctx.save_for_backward(*[x.clone() if x.is_inference() else x for x in operands])
        return call.forward(operands, Call(call.equation, operands))

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *ctx.call.backward(ctx.saved_tensors, cotangents[0], ctx.needs_input_grad[1:])


def run_in_slices(call: Call) -> torch.Tensor:
    equation, operands, optimize, out, out_dtype, memory_limit, *_ = call
    limit = parse_bytes(memory_limit)
    # A function mode, such as a default device, has no say in how a limit is kept.
    with without_function_modes():
        transform = "a torch.func transform or forward mode"
        if obstacle := engine.obstacle(operands) or (engine.is_transformed(operands) and transform):
            raise call.error(f"memory_limit cannot be kept with {obstacle}.")
    with without_function_modes(), _without_spare_pages():
        device = operands[0].device.type
        differentiable = torch.is_grad_enabled() and any(operand.requires_grad for operand in operands)
        in_stages = differentiable or torch.is_autocast_enabled(device)
        layouts = tuple(map(Layout.of, operands))
        optimize = follow_torch_flags(optimize)
        slicing = find_slicing(
            equation, layouts, optimize, out_dtype, device, limit, in_stages, torch.get_num_threads()
        )
        if not slicing.extents:
            return engine.einsum(equation, operands, slicing.path, out_dtype, out, call.scaling)
        sliced = _SlicedCall(equation, slicing, out_dtype, device)
        if differentiable:
            result: torch.Tensor = SlicedEinsum.apply(sliced, *operands)  # type: ignore[no-untyped-call]
            return result if call.alpha == 1 else result * call.alpha
        return sliced.forward(
            operands, call if engine.may_write_into(out, operands) else call._replace(out=None)
        )


@_without_spare_pages()
def run_arrays_in_slices(call: Call, contract: Callable[[Call], Any]) -> Any:
    dtype = numpy.result_type(*call.operands) if call.out_dtype is None else call.out_dtype
    layouts, limit = layouts_of(call.operands, dtype), parse_bytes(call.memory_limit)
    options = (
        follow_torch_flags(call.optimize),
        layouts[0].dtype,
        "cpu",
        limit,
        False,
        torch.get_num_threads(),
    )
    slicing = find_slicing(call.equation, layouts, *options)
    if not slicing.extents:
        return contract(call._replace(optimize=slicing.path))
    out, shape = call.out, tuple(slicing.sizes[: slicing.rank])
    if (
        out is None
        or (out.shape, out.dtype) != (shape, dtype)
        or any(numpy.may_share_memory(out, x) for x in call.operands)
    ):
        out, call = numpy.empty(shape, dtype), call._replace(beta=0)  # the caller sees to that
    wide = numpy.dtype("f4") if slicing.cuts_a_sum and dtype == "f2" else dtype
    for kept in _windows(slicing, kept=True):
        target, total = _cut(out, range(slicing.rank), kept), None
        for summed in _windows(slicing, kept=False):
            parts = tuple(
                _cut(x, term, kept | summed) for x, term in zip(call.operands, slicing.terms, strict=True)
            )
            part = call._replace(operands=parts, optimize=slicing.path, out=target, out_dtype=wide)
            found = contract(part._replace(out=None, beta=0) if slicing.cuts_a_sum else part)
            total = found if total is None else total + found
        if total is not target:
            target[...] = total + call.beta * target if call.beta != 0 else total
    return out if out is call.out or shape else out[()]
