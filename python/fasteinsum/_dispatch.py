"""Finds a route for each call that the engine's fast entry leaves to Python. No route leads back here."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from ._core import dtypes, scaling, semirings
from ._core.call import Call
from ._core.description import Problem
from ._core.equation import MAX_EQUATION_LENGTH, parse, quoting, repeated_axes, without_repeats
from ._core.units import format_equation, parse_bytes
from ._extension import engine
from ._order.formats import SlicedPath
from ._order.paths import normalize


def dispatch(call: Call) -> Any:
    call = scaling.with_checked_factors(call.library.checked(call))
    if call.semiring is not None:
        semirings.check(call, call.library.result_dtype(call))
    if (unique := without_repeats(call.equation)) == call.equation:
        return _run(call)
    # A label that the output repeats puts the result on a diagonal.
    with quoting(call.equation, instead_of=unique):
        result = _run(call._replace(equation=unique, out=None, beta=0))
    axes = repeated_axes(call.equation, result.ndim)
    result = call.library.spread(result, axes, semirings.zero_of(call.semiring, dtypes.name_of(result.dtype)))
    return result if call.out is None else scaling.store(call, result)


def _run(call: Call) -> Any:
    if not call.equation.isascii() or len(call.equation) > MAX_EQUATION_LENGTH:
        parse(
            call.equation, call.shapes
        )  # the engine cannot even read some characters, and would copy it all
    if call.has_options:
        call = call._replace(optimize=normalize(call.optimize, call.equation, call.shapes))
    if call.memory_limit is not None:
        call = call._replace(memory_limit=min(parse_bytes(call.memory_limit), engine.NO_LIMIT))
    if not call.progress:
        return scaling.deliver(call, route_for(call))
    with progress_bar(call):
        return scaling.deliver(call, route_for(call))


def route_for(call: Call) -> scaling.Route:
    library = call.library
    if call.memory_limit is not None and (obstacle := library.obstacle_to_limit(call)):
        raise call.error(f"memory_limit cannot be kept with {obstacle}.")
    if not (obstacle := library.obstacle(call)):
        return library.on_engine
    optimize = call.optimize.path if isinstance(call.optimize, SlicedPath) else call.optimize
    return scaling.only_plain(lambda plain: library.by_original(plain._replace(optimize=optimize), obstacle))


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
