"""Slices that nobody asked for: those that are free, and those that keep a patched call near the original.

The engine asks here only about a plan whose intermediates are large: see csrc/engine/memory.h.
"""

from __future__ import annotations

from typing import Any

import numpy

from .._core import dtypes
from .._core.caches import cached
from .._core.call import Call
from .._core.description import Problem
from .._core.equation import EinsumError
from .._extension import engine
from .._order import search
from .._order.formats import to_pairs
from .._order.network import Network
from .._order.paths import follow_torch_flags, torchs_pairs
from .run import problem_of, run_in_slices, slicing_for
from .search import FREE, find_slicing
from .slicing import Slicing, halvings

_CACHED_BYTES = 8 << 20  # slices as small stay in the cache, and in memory that a thread keeps
_MOST_SLICE_OVERHEAD = 1.1


def _held(slicing: Slicing) -> int:
    """Without the scratch memory that any call has."""
    return slicing.peak_bytes - slicing.part.scratch_bytes


def _for_free(whole: Slicing) -> Slicing:
    """The finest slices that repeat no work, down to those that suit the cache."""
    best = whole
    for extents in halvings(Network.of(whole.problem.equation, whole.problem.shapes), whole.part.pairs, {}):
        slicing = whole.cut(extents, in_stages=False) if extents else whole
        if extents and (
            slicing.flops > FREE * whole.flops or slicing.cost > _MOST_SLICE_OVERHEAD * whole.cost + 1e8
        ):
            break
        best = min(best, slicing, key=_held)
        if _held(best) <= _CACHED_BYTES:
            break
    return best


def _originals_bytes(whole: Slicing, original: str) -> int:
    """At least this much goes to the original's intermediates."""
    equation, shapes, optimize = whole.problem.equation, whole.problem.shapes, whole.problem.optimize
    if original == "term by term" or len(shapes) < 3:
        return 0
    if isinstance(optimize, tuple):
        pairs = whole.part.pairs
    elif original == "numpy in pairs":
        path = numpy.einsum_path(
            equation, *(numpy.broadcast_to(0, shape) for shape in shapes), optimize=True
        )[0][1:]
        if max(map(len, path)) > 2:  # it has refused an intermediate, and sums the rest term by term
            return 0
        pairs = to_pairs(path, equation, shapes)
    else:
        pairs = (
            torchs_pairs(equation, shapes, follow_torch_flags("auto"))
            if original == "torch"
            else search.left_to_right(len(shapes))
        )
    return Network.of(equation, shapes).summed_alone().peak_elements(pairs) * dtypes.ITEM_BYTES[whole.dtype]


@cached
def unasked_slicing(problem: Problem, original: str | None, threads: int) -> Slicing:
    """`original` says how the function that the call stands in for would contract."""
    whole = find_slicing(problem, None, False, threads)
    if _held(whole) <= engine.UNASKED_BYTES or not problem.planner.runs_natively(problem.device):
        return whole
    free = _for_free(whole)
    if original is None or _held(free) <= (
        allowed := _originals_bytes(whole, original) + engine.UNASKED_BYTES
    ):
        return free
    if problem.optimize != "auto" and not isinstance(problem.optimize, tuple):
        problem = problem._replace(optimize="auto")
    try:
        return find_slicing(problem, allowed + whole.part.scratch_bytes, False, threads)._replace(
            is_tight=False
        )
    except EinsumError:  # so many slices would be needed that the original could never finish either
        return free


def run_within_memory(call: Call, original: str | None) -> Any:
    """Writes the result to the call's `out`, or gives None if the engine's own plan is fine."""
    problem = problem_of(call)
    slicing = unasked_slicing(problem, original, call.library.thread_count())
    if call.memory_limit is not None and slicing.peak_bytes > int(call.memory_limit):
        slicing = slicing_for(call)
    if (
        not slicing.extents
        and slicing.part.pairs == find_slicing(problem, None, False, call.library.thread_count()).part.pairs
    ):
        return None
    return run_in_slices(call, slicing, call.out_dtype)
