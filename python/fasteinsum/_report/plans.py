"""A plan as a table of its steps, and a rough time for it on this CPU."""

from __future__ import annotations

import math

from .._core import dtypes
from .._core.description import Description, Problem, StepRow, label_letters
from .._core.equation import parse
from .._core.units import format_bytes, format_count, format_equation
from .._extension import engine
from .._order.formats import to_path
from .._order.halving import count_slices
from .._order.network import Network
from .tables import Report

_HEADERS = ["step", "kernel", "batch x M x N x K", "FLOPs", "copied", "peak memory"]

# Fitted on two Zen 3 cores. docs/performance.md says how far off they are.
_CYCLES_PER_SECOND = 2e9
_CALL_SECONDS = 2e-6
_MEMORY_BYTES_PER_SECOND = 12e9  # for each thread
_MOST_MEMORY_THREADS = 8
_BLAS_BYTES_PER_CYCLE = 100  # FLOPs, times the bytes of a real number


def _row(step: StepRow) -> list[str]:
    return [
        format_equation(step.equation),
        step.kernel + (f", {step.slices} slices" if step.slices > 1 else ""),
        " x ".join(map(str, step.batch_m_n_k)),
        format_count(step.flops),
        format_bytes(step.copied_bytes),
        format_bytes(step.live_bytes + step.scratch_bytes),
    ]


def _cuts(problem: Problem, described: Description) -> list[str]:
    if not described.extents:
        return []
    letters = label_letters(parse(problem.equation, problem.shapes).names)
    cuts = ", ".join(f"{letters[label]} by {extent}" for label, extent in described.extents.items())
    slices = count_slices(Network.of(problem.equation, problem.shapes), described.extents)
    unlimited = problem._replace(optimize=to_path(described.pairs), memory_limit=None).describe()
    extra = described.flops / max(unlimited.flops, 1) - 1
    cost = f"That takes {extra:.0%} more FLOPs." if extra >= 0.005 else "That takes no more FLOPs."
    return [f"To save memory, these steps run {slices} times, on slices of {cuts}. {cost}"]


def _total(described: Description) -> str:
    if not described.steps:
        return "Nothing to compute: the result is " + ("a view." if described.is_view else "empty or zero.")
    copied = format_bytes(sum(step.copied_bytes for step in described.steps))
    peak = f"{format_bytes(described.peak_bytes)} of peak memory beyond operands and result"
    return f"Total: {format_count(described.flops)} FLOPs, {copied} copied, {peak}"


def report_of(title: str, problem: Problem) -> Report:
    described = problem.describe()
    rows = [dict(zip(_HEADERS, _row(step), strict=True)) for step in described.steps]
    return Report([title, *_cuts(problem, described)], rows, _HEADERS[3:], [_total(described)])


def _cycles(step: StepRow, dtype: str, threads: int) -> float:
    """Of the busiest thread. ATen's steps come without a price."""
    if step.cycles:
        return step.cycles * step.busiest
    real_bytes = dtypes.ITEM_BYTES[dtype] // (2 if dtypes.is_complex(dtype) else 1)
    return (step.flops * max(real_bytes, 4) / _BLAS_BYTES_PER_CYCLE + step.copied_bytes) / threads


def estimate_seconds(problem: Problem) -> float:
    described, threads = problem.describe(), problem.planner.thread_count()
    if not described.steps:
        return _CALL_SECONDS
    computing = sum(_cycles(step, described.dtype, threads) for step in described.steps) / _CYCLES_PER_SECOND
    last = described.steps[-1]
    written = math.prod(last.batch_m_n_k[:3]) * last.slices
    # A slice skips elements, an expanded axis repeats them, and a diagonal leaves most unread.
    products = sum(math.prod(step.batch_m_n_k) * step.slices for step in described.steps)
    read = sum(
        min(x.span, math.prod(x.shape), products) * dtypes.ITEM_BYTES[dtypes.in_engine(x.dtype)]
        for x in problem.outlines
    )
    moved = written * dtypes.ITEM_BYTES[described.dtype] + read
    rate = _MEMORY_BYTES_PER_SECOND * min(threads, _MOST_MEMORY_THREADS)
    moving = moved / rate if moved > engine.machine()["l3"] / 2 else 0
    return max(_CALL_SECONDS + computing, moving)
