"""Turns the cost model's cycles into a rough time on this CPU."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from .._extension import engine
from .description import Description, Layout, Step

# Fitted on two Zen 3 cores. docs/performance.md says how far off they are.
_CYCLES_PER_SECOND = 2e9
_CALL_SECONDS = 2e-6
_MEMORY_BYTES_PER_SECOND = 12e9  # for each thread
_MOST_MEMORY_THREADS = 8
_BLAS_BYTES_PER_CYCLE = 100  # FLOPs, times the bytes of a real number


def _cycles(step: Step, dtype: torch.dtype) -> float:
    """Of the busiest thread. ATen's steps come without a price."""
    if step.cycles:
        return step.cycles * step.busiest
    computing = step.flops * max(dtype.itemsize // (2 if dtype.is_complex else 1), 4) / _BLAS_BYTES_PER_CYCLE
    return (computing + step.copied_bytes) / torch.get_num_threads()


def estimate_seconds(described: Description, layouts: Sequence[Layout], repeats: int) -> float:
    """Of a call that runs the described steps `repeats` times."""
    if not described.steps:
        return _CALL_SECONDS
    computing = sum(_cycles(step, described.dtype) for step in described.steps) / _CYCLES_PER_SECOND
    last = described.steps[-1]
    written = math.prod(last.batch_m_n_k[:3]) * last.slices * repeats
    # A slice skips elements, an expanded axis repeats them, and a diagonal leaves most unread.
    products = repeats * sum(math.prod(step.batch_m_n_k) * step.slices for step in described.steps)
    read = sum(min(x.span, math.prod(x.shape), products) * x.dtype.itemsize for x in layouts)
    moved = written * described.dtype.itemsize + read
    rate = _MEMORY_BYTES_PER_SECOND * min(torch.get_num_threads(), _MOST_MEMORY_THREADS)
    moving = moved / rate if moved > engine.machine()[3] / 2 else 0
    return max(repeats * (_CALL_SECONDS + computing), moving)
