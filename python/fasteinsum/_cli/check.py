"""Tests this machine's devices, for `fasteinsum info --check`."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator

import torch

from .._einsum import einsum
from .._torch.internals import original_einsum
from .._triton import cuda
from .._triton.launches import Dim, Step, stream_launches, tile_launches
from .._triton.recipes import Platform, recipe_for
from .._triton.trial import Trial
from .check_arrays import CONTRACTIONS

_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64
_MOST_SECONDS = 45


def _contractions(device: torch.device, dtype: torch.dtype) -> bool:
    """Results and gradients, against torch on the CPU in double precision."""
    generator, right = torch.Generator().manual_seed(0), True
    for equation, shapes in CONTRACTIONS.items():
        operands = [torch.randn(shape, dtype=dtype, generator=generator) for shape in shapes]
        outcomes = []
        for function, place in (einsum, device), (original_einsum, torch.promote_types(dtype, torch.float64)):
            leaves = [operand.to(place, copy=True).requires_grad_() for operand in operands]
            result = function(equation, *leaves)
            plain = function(equation, *(leaf.detach() for leaf in leaves))
            outcomes.append([plain, result, *torch.autograd.grad(result, leaves, torch.ones_like(result))])
        tolerance = max(
            8 * torch.finfo(dtype).eps, 1e-12 if dtype == torch.float64 else 2e-3
        )  # TF32 may be on
        right &= all(
            (got.cpu() - want).norm() <= tolerance * want.norm() for got, want in zip(*outcomes, strict=True)
        )
    return right


def _family(platform: Platform, device: torch.device, dtype: torch.dtype, family: str) -> bool:
    if family == "tiles":
        step = Step((Dim(72, (200, 0, 40)), Dim(40, (0, 1, 1)), Dim(200, (1, 40, 0))), dtype, unary=False)
        launch = next(tile_launches(step, tf32=False))
    else:  # with a sum that is cut
        step = Step((Dim(3, (50_000, 0, 1)), Dim(50_000, (1, 1, 0))), dtype, unary=False)
        launch = next(stream_launches(step))
    return Trial(step, device, tf32=False).is_right(recipe_for(launch, platform))


def _checks(device: torch.device) -> Iterator[tuple[str, Callable[[], bool] | str]]:
    names = {
        str(dtype).removeprefix("torch."): dtype
        for dtype in _DTYPES
        if (device.type, dtype) != ("mps", torch.float64)
    }
    for name, dtype in names.items():
        yield f"{device} {name}", functools.partial(_contractions, device, dtype)
    if platform := cuda.platform_for(device):
        for name, dtype in names.items():
            for family in ("tiles", "stream"):
                yield (
                    f"{device} {name} triton {family}",
                    functools.partial(_family, platform, device, dtype, family),
                )
    elif device.type != "cpu":
        yield f"{device} triton", f"not tried: {cuda.obstacle(device)}"


def outcomes() -> dict[str, str]:
    """For each check "ok", "not tried" and why, or "FAILED" and how."""
    found, deadline = {}, time.monotonic() + _MOST_SECONDS
    for device in filter(
        None, [torch.device("cpu"), torch.accelerator.current_accelerator(check_available=True)]
    ):
        for name, check in _checks(device):
            if isinstance(check, str) or time.monotonic() > deadline:
                found[name] = check if isinstance(check, str) else "not tried: out of time"
                continue
            try:
                found[name] = "ok" if check() else "FAILED: wrong result"
            except Exception as failure:  # which is what the report is for
                found[name] = f"FAILED: {type(failure).__name__}: {failure}".partition("\n")[0][:200]
    return found
