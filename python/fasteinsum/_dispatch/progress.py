"""A progress bar over the work of one call."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from .._core.call import Call
from .._core.description import Problem
from .._core.units import format_equation
from .._extension import engine

_SECONDS_BETWEEN_LOOKS = 0.1


def _cycles_of(call: Call) -> float:
    """Zero if the work is not the engine's."""
    library = call.library
    if library.obstacle(call) or library.obstacle_to_limit(call):
        return 0
    outlines, device = library.outlines(call.operands), library.device_of(call.operands[0])
    limit: Any = call.memory_limit
    problem = Problem(
        library, call.equation, outlines, call.optimize, call.out_dtype, device, call.semiring, limit
    )
    return sum(step.cycles for step in problem.describe().steps)


@contextlib.contextmanager
def progress_bar(call: Call) -> Iterator[None]:
    """Kernels count their work without the GIL, and a thread of ours shows the count."""
    from tqdm.auto import tqdm

    total, done, ended = _cycles_of(call) or 1, engine.Progress(), threading.Event()
    shape = "{l_bar}{bar}| {elapsed}<{remaining}"
    with tqdm(total=total, desc=format_equation(call.equation, 24), bar_format=shape) as bar:

        def follow() -> None:
            while not ended.wait(_SECONDS_BETWEEN_LOOKS):
                bar.update(min(done.cycles, total) - bar.n)

        follower = threading.Thread(target=follow, daemon=True)
        follower.start()
        engine.count_progress_in(done)
        try:
            yield
        finally:
            engine.count_progress_in(None)
            ended.set()
            follower.join()
        bar.update(total - bar.n)
