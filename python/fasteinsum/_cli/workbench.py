"""Makes operands, checks our results on them, and times calls: on tensors, or without torch on arrays."""

from __future__ import annotations

import importlib
import importlib.util
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy

from .._core import dtypes
from .._core.description import Outline
from .._core.equation import bind, spell
from .._einsum import einsum
from .._libraries import is_array
from .arguments import UsageError

Timed = Callable[[], Any]

_LEAST_BATCH_SECONDS = 2e-4
_MOST_ELEMENTS_IN_DOUBLE = 4096  # a small result is also where sums are longest


def load_torch() -> bool:
    """Whether there is one."""
    return bool(importlib.util.find_spec("torch") and importlib.import_module("torch"))


_MOST_TERMS = 1 << 28


def by_broadcasting(equation: str, operands: Sequence[Any], semiring: str) -> Any:
    (terms, rank, _), sizes = bind(equation, tuple(tuple(x.shape) for x in operands))
    if math.prod(sizes) > _MOST_TERMS:
        raise UsageError("the broadcast form, which checks a semiring, would have more than 2^28 terms")
    library: Any = numpy if is_array(operands[0]) else __import__("torch")
    total: Any = 0
    for term, operand in zip(terms, operands, strict=True):
        in_order = library.einsum(spell([term], sorted(set(term))), operand)
        total = total + in_order[tuple(slice(None) if n in term else None for n in range(len(sizes)))]
    rows = total.reshape(*sizes[:rank], -1)
    if semiring != "log":
        return (library.amax if semiring == "max_plus" else library.amin)(rows, -1)
    return numpy.logaddexp.reduce(rows, -1) if library is numpy else rows.logsumexp(-1)


def relative_error(got: Any, want: Any) -> float:
    """Of two tensors, in the norm. They are scaled first, since their squares may overflow."""
    if got.shape != want.shape:
        return math.inf
    scale = (want.numel() and want.abs().max().item()) or 1.0
    return float((got.to(want.dtype) / scale - want / scale).norm() / (want / scale).norm().clamp_min(1e-30))


def _verdict(errors: Sequence[float], epsilon: float, is_double: bool) -> tuple[float, bool]:
    error = max(errors) if all(map(math.isfinite, errors)) else math.inf
    return error, error <= max(0 if is_double else 1e-3, 4 * math.sqrt(epsilon))


class ArrayBench:
    def __init__(self, device: str, backward: bool, semiring: Any = None) -> None:
        if device != "cpu" or backward:
            raise UsageError("--backward and devices other than the CPU need torch, which is not installed")
        self.device, self.backward, self.semiring = device, backward, semiring

    def operands(self, outlines: Sequence[Outline]) -> list[Any]:
        random, made = numpy.random.default_rng(0), []
        for outline in outlines:
            if outline.dtype == "bfloat16":
                raise UsageError("bfloat16 needs torch, which is not installed")
            size = outline.span
            values = (
                random.integers(2, size=size) if dtypes.is_exact(outline.dtype) else random.normal(size=size)
            )
            memory = values.astype(outline.dtype)
            strides = [stride * memory.itemsize for stride in outline.strides]
            made.append(numpy.lib.stride_tricks.as_strided(memory, outline.shape, strides))
        return made

    def check(self, equation: str, operands: Sequence[Any]) -> tuple[float, bool]:
        """Our error against NumPy in a wider type, and whether that is within rounding."""
        result = numpy.asarray(einsum(equation, *operands, semiring=self.semiring))
        wide = result.dtype if result.dtype.kind in "biu" else numpy.promote_types(result.dtype, "float64")
        widened = [x.astype(wide) for x in operands]
        if self.semiring:
            expected = by_broadcasting(equation, widened, self.semiring)
        else:
            expected = numpy.einsum("".join(equation.split()), *widened, optimize=True)
        if result.dtype.kind in "biu":
            return float(wrong := not numpy.array_equal(result, expected)), not wrong
        size = float(numpy.linalg.norm(numpy.ravel(expected)))
        error = numpy.linalg.norm((result - expected).ravel()) / max(size, 1e-30)
        return _verdict([float(error)], float(numpy.finfo(result.dtype).eps), wide == result.dtype)

    def timed(self, call: Timed, operands: Sequence[Any]) -> Timed:
        return call

    def synchronize(self) -> None:
        """A call on arrays has ended when it returns."""


class TensorBench:
    def __init__(self, device: str, backward: bool, semiring: Any = None) -> None:
        import torch

        if not torch.get_device_module(device).is_available():
            raise UsageError(f"this torch has no {device.partition(':')[0]} device")
        self.device, self.backward, self.semiring = device, backward, semiring

    def operands(self, outlines: Sequence[Outline]) -> list[Any]:
        import torch

        generator, made = torch.Generator().manual_seed(0), []
        for outline in outlines:
            options: dict[str, Any] = {
                "size": (outline.span,),
                "dtype": getattr(torch, outline.dtype),
                "generator": generator,
            }
            memory = (
                torch.randint(0, 2, **options) if dtypes.is_exact(outline.dtype) else torch.randn(**options)
            )
            made.append(
                memory.to(self.device)
                .as_strided(outline.shape, outline.strides)
                .requires_grad_(self.backward)
            )
        return made

    def check(
        self, equation: str, operands: Sequence[Any], path: Any = None, call: Timed | None = None
    ) -> tuple[float, bool]:
        """Our error, or that of another call, against torch in a wider type, and whether it is rounding."""
        import torch

        from .._core.call import Call
        from .._torch import pairwise
        from .._torch.adapter import TENSORS

        def ours() -> Any:
            return (
                torch.as_tensor(call())
                if call
                else einsum(equation, *operands, semiring=self.semiring, optimize=path)
            )

        result = ours().detach().cpu()
        is_exact, is_small = (
            dtypes.is_exact(dtypes.name_of(result.dtype)),
            result.numel() < _MOST_ELEMENTS_IN_DOUBLE,
        )
        wide = (
            torch.int64
            if is_exact
            else torch.promote_types(
                result.dtype, torch.float64 if is_small or self.semiring else torch.float32
            )
        )
        widened = tuple(x.detach().to("cpu", wide).requires_grad_(self.backward) for x in operands)

        def theirs() -> Any:
            if self.semiring:
                return by_broadcasting(equation, widened, self.semiring)
            return pairwise.run(
                Call(TENSORS, equation, widened, optimize=path or "auto", out_dtype=dtypes.name_of(wide))
            )

        if is_exact:
            return float(wrong := not torch.equal(result, theirs().to(result.dtype))), not wrong
        pairs = [(result, theirs().detach())]
        if self.backward:
            pairs += zip(self.timed(ours, operands)(), self.timed(theirs, widened)(), strict=True)
        errors = [relative_error(got.cpu(), want) for got, want in pairs]
        return _verdict(errors, torch.finfo(result.dtype).eps, wide.itemsize <= result.dtype.itemsize)

    def timed(self, call: Timed, operands: Sequence[Any]) -> Timed:
        """With backward it gives the gradients, for a cotangent that is the same for every call."""
        import torch

        if not self.backward:
            return call
        result = call()
        cotangent = torch.randint(-2, 3, result.shape, generator=torch.Generator().manual_seed(0)).to(result)
        return lambda: torch.autograd.grad(call(), operands, cotangent)

    def synchronize(self) -> None:
        import torch

        if self.device != "cpu":
            torch.accelerator.synchronize(self.device)


Workbench = ArrayBench | TensorBench


def workbench(device: str, backward: bool, semiring: str | None = None) -> Workbench:
    return (TensorBench if load_torch() else ArrayBench)(device, backward, semiring)


def timings(call: Timed, synchronize: Callable[[], None], budget: float) -> list[float]:
    """Seconds for one call, in each batch. Batches grow until the clock's own cost no longer counts."""
    found, batch, end = list[float](), 1, time.perf_counter() + budget
    while not found or time.perf_counter() < end:
        start = time.perf_counter()
        for _ in range(batch):
            call()
        synchronize()
        elapsed = time.perf_counter() - start
        if elapsed < _LEAST_BATCH_SECONDS:
            batch *= 4
        else:
            found.append(elapsed / batch)
    return found


def best_seconds(call: Timed, device: str = "cpu", budget: float = 0.1) -> float:
    return min(timings(call, workbench(device, False).synchronize, budget))
