"""`memory_limit=` on tensors: autocast, and a backward pass that keeps the limit too."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from .._core import dtypes
from .._core.call import Call
from .._memory_limit.run import cut, part_of, run_in_slices, slicing_for, windows, without_spare_pages
from .._memory_limit.slicing import Slicing
from .binding import binding
from .internals import without_function_modes


def _forward(call: Call, slicing: Slicing) -> Any:
    if call.semiring or not torch.is_autocast_enabled(call.operands[0].device.type):
        return run_in_slices(call._replace(out_dtype=slicing.dtype), slicing, slicing.dtype)
    # What autocast lowers depends on the device and the steps, so ask a tiny corner of the problem.
    corner = part_of(call, slicing, dict.fromkeys(range(len(slicing.sizes)), slice(0, 2)))
    dtype = call.library.run_whole(corner._replace(out=None, alpha=1, beta=0)).dtype
    return run_in_slices(call, slicing, dtypes.name_of(dtype))


def _share_of(part: torch.Tensor, total: torch.Tensor, is_taken: torch.Tensor, semiring: str) -> torch.Tensor:
    """How much of a sum in a semiring is owed to one slice of it. A tie goes to the first."""
    if semiring == "log":
        return (part - total).where(total != -math.inf, -math.inf).clamp_max(0).exp()
    wins = (part == total) & ~is_taken
    is_taken |= wins
    return wins


@without_spare_pages()
def _backward(
    call: Call,
    slicing: Slicing,
    autocast: dict[str, Any],
    cotangent: torch.Tensor,
    needed: Sequence[bool],
    total: torch.Tensor | None,
) -> list[torch.Tensor | None]:
    # A 16-bit sum of many slices would stall.
    gradients = {
        n: torch.zeros_like(x, dtype=getattr(torch, slicing.gradient_dtype(n, dtypes.name_of(x.dtype))))
        for n, x in enumerate(call.operands)
        if needed[n]
    }
    higher_order = torch.is_grad_enabled()
    is_taken = torch.zeros(() if total is None else total.shape, dtype=torch.bool, device=cotangent.device)
    for window in (kept | summed for kept in windows(slicing, True) for summed in windows(slicing, False)):
        with torch.enable_grad(), torch.autocast(**autocast):
            part = part_of(call, slicing, window)
            result = call.library.run_whole(part)
        seed = cut(cotangent, range(slicing.rank), window)
        if total is not None:
            own_total, own_taken = (cut(x, range(slicing.rank), window) for x in (total, is_taken))
            seed = seed * _share_of(result, own_total, own_taken, str(call.semiring))
        found = torch.autograd.grad(
            result, [part.operands[n] for n in gradients], seed, create_graph=higher_order
        )
        for n, piece in zip(gradients, found, strict=True):
            cut(gradients[n], slicing.terms[n], window).add_(piece)
        del result, found, piece
    return [gradients.get(n) for n in range(len(call.operands))]


class SlicedEinsum(torch.autograd.Function):
    """Saves the operands alone, and recomputes each slice when its gradient is wanted."""

    @staticmethod
    def forward(ctx: Any, call: Call, slicing: Slicing, *operands: torch.Tensor) -> Any:
        device = operands[0].device.type
        ctx.call, ctx.slicing = call, slicing
        ctx.autocast = {
            "device_type": device,
            "dtype": torch.get_autocast_dtype(device),
            "enabled": torch.is_autocast_enabled(device),
        }
        needs_total, dtype = call.semiring and slicing.cuts_a_sum, getattr(torch, slicing.dtype)
        if needs_total:  # in 16 bits it would be too coarse to tell each slice's share
            ctx.slicing = slicing = slicing._replace(dtype=dtypes.for_sums(slicing.dtype))
            ctx.call = call = call._replace(out_dtype=slicing.dtype)
        result = _forward(call._replace(operands=operands), slicing)
        ctx.save_for_backward(result if needs_total else None, *operands)
        return result.to(dtype) if needs_total else result

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        total, *operands = ctx.saved_tensors
        call = ctx.call._replace(operands=tuple(operands))
        return (
            None,
            None,
            *_backward(call, ctx.slicing, ctx.autocast, cotangents[0], ctx.needs_input_grad[2:], total),
        )


def obstacle(call: Call) -> str | None:
    # A function mode, such as a default device, has no say in how a limit is kept. Nor have saved-tensor
    # hooks, since torch has no such call whose saving we must match.
    with without_function_modes(), torch.no_grad():
        if not all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in call.operands):
            return "a tensor subclass"
        transform = "a torch.func transform or forward mode"
        return binding.obstacle(call.operands) or (
            transform if binding.is_transformed(call.operands) else None
        )


def run(call: Call) -> Any:
    if found := obstacle(call):
        raise call.error(f"memory_limit cannot be kept with {found}.")
    with without_function_modes():
        learns = torch.is_grad_enabled() and any(operand.requires_grad for operand in call.operands)
        slicing = slicing_for(
            call, in_stages=learns or torch.is_autocast_enabled(call.operands[0].device.type)
        )
        if not slicing.extents:
            return call.library.run_whole(call._replace(optimize=slicing.path))
        if not learns:
            return _forward(call, slicing)
        if call.out is not None or call.is_scaled:
            return None
        # A view keeps its memory when `.data` is rebound, and autograd refuses inference tensors.
        saved = [x.clone() if x.is_inference() else x.view_as(x) for x in call.operands]
        return SlicedEinsum.apply(call._replace(operands=()), slicing, *saved)
