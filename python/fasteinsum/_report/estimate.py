"""Turns the cost model's cycles into a rough time on this CPU."""

from __future__ import annotations

import math

from .._core import dtypes
from .._core.description import Step
from .._extension import engine
from .._memory_limit.slicing import Slicing

# Fitted on two Zen 3 cores. docs/performance.md says how far off they are.
_CYCLES_PER_SECOND = 2e9
_CALL_SECONDS = 2e-6
_MEMORY_BYTES_PER_SECOND = 12e9  # for each thread
_MOST_MEMORY_THREADS = 8
_BLAS_BYTES_PER_CYCLE = 100  # FLOPs, times the bytes of a real number


def _cycles(step: Step, dtype: str, threads: int) -> float:
    """Of the busiest thread. ATen's steps come without a price."""
    if step.cycles:
        return step.cycles * step.busiest
    real_bytes = dtypes.ITEM_BYTES[dtype] // (2 if dtypes.is_complex(dtype) else 1)
    return (step.flops * max(real_bytes, 4) / _BLAS_BYTES_PER_CYCLE + step.copied_bytes) / threads


def estimate_seconds(slicing: Slicing) -> float:
    described, repeats, threads = slicing.part, slicing.slices, slicing.problem.planner.thread_count()
    if not described.steps:
        return _CALL_SECONDS
    computing = sum(_cycles(step, described.dtype, threads) for step in described.steps) / _CYCLES_PER_SECOND
    last = described.steps[-1]
    written = math.prod(last.batch_m_n_k[:3]) * last.slices * repeats
    # A slice skips elements, an expanded axis repeats them, and a diagonal leaves most unread.
    products = repeats * sum(math.prod(step.batch_m_n_k) * step.slices for step in described.steps)
    read = sum(
        min(x.span, math.prod(x.shape), products) * dtypes.ITEM_BYTES[dtypes.in_engine(x.dtype)]
        for x in slicing.problem.outlines
    )
    moved = written * dtypes.ITEM_BYTES[described.dtype] + read
    rate = _MEMORY_BYTES_PER_SECOND * min(threads, _MOST_MEMORY_THREADS)
    moving = moved / rate if moved > engine.machine()["l3"] / 2 else 0
    return max(repeats * (_CALL_SECONDS + computing), moving)
