"""Tests this machine's devices, for `fasteinsum info --check`."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from .._core.description import contiguous
from .workbench import ArrayBench, TensorBench, Workbench, load_torch

if TYPE_CHECKING:
    import torch

    from .._triton.recipes import Platform

_CONTRACTIONS: dict[str, list[tuple[int, ...]]] = {
    "bihd,bjhd->bhij": [(2, 70, 3, 40), (2, 33, 3, 40)],
    "nij,njk->nik": [(5000, 3, 3), (5000, 3, 3)],
    "ka,kb->ab": [(40_000, 17), (40_000, 16)],
    "iij,k,jk->ki": [(20, 20, 9), (31,), (9, 31)],
    "i,j->ji": [(300,), (77,)],
}
_DTYPES = "float16", "bfloat16", "float32", "float64", "complex64"
_DTYPES_OF_ARRAYS = "int64", "float32", "float64", "complex128"
# A few units in the last place of each, and room for TF32.
_TOLERANCE = {"float16": 8e-3, "bfloat16": 6e-2, "float64": 1e-12, "complex128": 1e-12}
_MOST_SECONDS = 45


def _contractions(benches: list[Workbench], dtype: str) -> bool:
    errors = (
        bench.check(equation, bench.operands([contiguous(shape, dtype) for shape in shapes]))[0]
        for bench in benches
        for equation, shapes in _CONTRACTIONS.items()
    )
    return max(errors) <= _TOLERANCE.get(dtype, 2e-3)


def _family(platform: Platform, device: torch.device, name: str, family: str) -> bool:
    import torch

    from .._triton.launches import Dim, Step, stream_launches, tile_launches
    from .._triton.recipes import recipe_for
    from .._triton.trial import Trial

    dtype = getattr(torch, name)
    if family == "tiles":
        step = Step((Dim(72, (200, 0, 40)), Dim(40, (0, 1, 1)), Dim(200, (1, 40, 0))), dtype, unary=False)
        launch = next(tile_launches(step, tf32=False))
    else:  # with a sum that is cut
        step = Step((Dim(3, (50_000, 0, 1)), Dim(50_000, (1, 1, 0))), dtype, unary=False)
        launch = next(stream_launches(step))
    return Trial(step, device, tf32=False).is_right(recipe_for(launch, platform))


def _checks() -> Iterator[tuple[str, Callable[[], bool] | str]]:
    """Each with its name. Text says why it cannot be tried."""
    for dtype in _DTYPES_OF_ARRAYS:
        yield f"arrays {dtype}", functools.partial(_contractions, [ArrayBench("cpu", backward=False)], dtype)
    if not load_torch():
        return
    import torch

    from .._triton import cuda

    for device in filter(
        None, [torch.device("cpu"), torch.accelerator.current_accelerator(check_available=True)]
    ):
        names = [name for name in _DTYPES if (device.type, name) != ("mps", "float64")]
        benches: list[Workbench] = [TensorBench(str(device), backward) for backward in (False, True)]
        for name in names:
            yield f"{device} {name}", functools.partial(_contractions, benches, name)
        if platform := cuda.platform_for(device):
            for name, family in itertools.product(names, ("tiles", "stream")):
                yield (
                    f"{device} {name} triton {family}",
                    functools.partial(_family, platform, device, name, family),
                )
        elif device.type != "cpu":
            yield f"{device} triton", f"not tried: {cuda.obstacle(device)}"


def outcomes() -> dict[str, str]:
    """For each check "ok", "not tried" and why, or "FAILED" and how."""
    found, deadline = {}, time.monotonic() + _MOST_SECONDS
    for name, check in _checks():
        if isinstance(check, str) or time.monotonic() > deadline:
            found[name] = check if isinstance(check, str) else "not tried: out of time"
            continue
        try:
            found[name] = "ok" if check() else "FAILED: wrong result"
        except Exception as failure:  # which is what the report is for
            found[name] = f"FAILED: {type(failure).__name__}: {failure}".partition("\n")[0][:200]
    return found
