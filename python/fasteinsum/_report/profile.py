"""Records what each einsum call of a program costs."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from .._call import Call
from .._equation import Shapes
from .._extension import cache_info, engine
from .._torch.internals import next_node_number
from .backward import clock, time_backward
from .description import describe, layouts_of
from .sources import Source, find_source
from .units import format_equation, format_seconds, format_shapes, printable

_MOST_ROWS_PRINTED = 40
_CPU = torch.device("cpu")

_Result = TypeVar("_Result")

_lock = threading.Lock()
_active: list[Profile] = []
_thread = threading.local()


class Record:
    """One distinct call: the same line, equation, shapes and dtype, by the same route."""

    def __init__(
        self, source: Source, equation: str, shapes: Shapes, kernel: str, fallback: str | None
    ) -> None:
        self.source, self.equation, self.shapes = source.line, equation, shapes
        self.kernel, self.fallback = kernel, fallback
        self.count, self.seconds, self.cache_misses = 0, 0.0, 0
        self.backward_count, self.backward_seconds = 0, 0.0
        # Code that nobody wrote has no lines of its own, so there the equation tells its sites apart.
        self._site = printable(str(source)), equation if source.through else ""

    def _add_backward(self, seconds: float, is_first: bool) -> None:
        with _lock:
            self.backward_count += is_first
            self.backward_seconds += seconds


def seconds_of(records: Sequence[Record]) -> float:
    return sum(record.seconds + record.backward_seconds for record in records)


def _first_of(texts: list[str]) -> str:
    first, *others = dict.fromkeys(texts)
    return f"{first} (+{len(others)})" if others else first


def identify(site: list[Record]) -> dict[str, str]:
    equations = [format_equation(record.equation, 40) for record in site]
    return {"source": site[0]._site[0], "equation": _first_of(equations)}


class Profile:
    def __init__(self) -> None:
        self._records: dict[tuple[Any, ...], Record] = {}
        self._opened: float | None = None
        self._seconds = 0.0  # while it was open before, less the time of recording

    @property
    def records(self) -> list[Record]:
        """The most expensive first."""
        with _lock:
            return sorted(self._records.values(), key=lambda record: -record.seconds)

    def __enter__(self) -> Profile:
        with _lock:
            _active.append(self)
            engine.divert(_observe_operator)
            self._opened = self._opened or time.perf_counter()
        return self

    def __exit__(self, *exception: object) -> None:
        with _lock:
            _active.remove(self)
            engine.divert(_observe_operator if _active else None)
            if self not in _active:
                self._seconds, self._opened = self._wall_seconds(), None

    def __str__(self) -> str:
        from tabulate import tabulate

        by_site: dict[tuple[str, str], list[Record]] = {}
        for record in self.records:
            by_site.setdefault(record._site, []).append(record)
        if not by_site:
            return "No call reached fasteinsum. Other libraries' calls do so only under fasteinsum.patch()."
        sites = sorted(by_site.values(), key=seconds_of, reverse=True)
        # Calls in several threads at once can add up to more than the time that passed.
        wall = max(self._wall_seconds(), seconds_of(self.records))
        rows = [self._row(site, wall) for site in sites[:_MOST_ROWS_PRINTED]]
        figures = list(rows[0]).index("source")
        alignment = ["right"] * figures + ["left"] * (len(rows[0]) - figures)
        lines = [tabulate(rows, "keys", disable_numparse=True, colalign=alignment)]
        if len(sites) > len(rows):
            lines.append(f"{len(sites) - len(rows)} cheaper rows are not shown.")
        return "\n".join([*lines, self._summary(sites, wall)])

    def _wall_seconds(self) -> float:
        return self._seconds + (time.perf_counter() - self._opened if self._opened else 0)

    def _row(self, site: list[Record], wall: float) -> dict[str, str]:
        backward = sum(record.backward_seconds for record in site)
        kernels = [f"{r.kernel}: {r.fallback}" if r.fallback else r.kernel for r in site]
        return {
            "time": format_seconds(sum(record.seconds for record in site)),
            "backward": format_seconds(backward) if backward else "-",
            "share": f"{seconds_of(site) / wall:.1%}",
            "calls": str(sum(record.count for record in site)),
            "misses": str(sum(record.cache_misses for record in site)),
            **identify(site),
            "shapes": _first_of([format_shapes(record.shapes) for record in site]),
            # A fallback is what the reader most needs to hear of.
            "kernel": _first_of(sorted(kernels, key=lambda kernel: ": " not in kernel)),
        }

    def _summary(self, sites: list[list[Record]], wall: float) -> str:
        seconds, calls = sum(map(seconds_of, sites)), sum(record.count for site in sites for record in site)
        share = f"{seconds / wall:.1%} of {format_seconds(wall)}"
        return f"Total: {format_seconds(seconds)} in {calls} call(s), {share}"

    def _after(self, record: Record, call: Call, result: Any) -> None:
        """What a subclass does once a call has been recorded. Its time counts as that of recording."""


def profile() -> Profile:
    """Use as `with fasteinsum.profile() as p:`, then print(p). It sees every thread's calls."""
    return Profile()


def _kernels(call: Call, device: torch.device) -> str:
    out_dtype = call.out_dtype if isinstance(call.operands[0], torch.Tensor) else None
    described = describe(call.equation, layouts_of(call.operands), call.optimize, out_dtype, str(device))
    return " + ".join(dict.fromkeys(step.kernel for step in described.steps)) or (
        "view" if described.is_view else "zeros"
    )


def _observe_operator(
    equation: str, operands: list[torch.Tensor], run: Callable[[], Any], original: Callable[[Any], Any]
) -> None:
    call = Call(equation, tuple(operands), original=lambda *others: original(others))
    observe(call, lambda _: run(), None, by_dispatcher=True)


def observe(
    call: Call, route: Callable[[Call], _Result], fallback: str | None, by_dispatcher: bool = False
) -> _Result:
    """Runs the call, and records it in every open profile."""
    # A mode or a subclass may hand the call back to us, and it still counts once.
    if (
        not _active
        or getattr(_thread, "observing", False)
        or any(getattr(x, "is_nested", False) for x in call.operands)
    ):
        return route(call)
    _thread.observing = True
    try:
        return _run_and_record(call, route, fallback, by_dispatcher)
    finally:
        _thread.observing = False


def _run_and_record(
    call: Call, route: Callable[[Call], _Result], fallback: str | None, by_dispatcher: bool
) -> _Result:
    first = call.operands[0]
    is_tensor = isinstance(first, torch.Tensor)
    device = first.device if is_tensor and fallback is None else _CPU
    first_node, misses, start = next_node_number(), cache_info().misses, clock(device)
    result = route(call)
    end, misses = clock(device), cache_info().misses - misses
    if result is None:  # the dispatcher's call failed, and raises by itself
        return result

    source, shapes, profiles = find_source(call.equation, by_dispatcher), call.shapes, dict.fromkeys(_active)
    key = source, call.equation, shapes, first.dtype, fallback
    for active in profiles:
        if key not in active._records:
            kernel = f"{'torch' if is_tensor else 'numpy'}.einsum" if fallback else _kernels(call, device)
            with _lock:
                active._records.setdefault(key, Record(source, call.equation, shapes, kernel, fallback))
        with _lock:
            record = active._records[key]
            record.count += 1
            record.seconds += end - start
            record.cache_misses += misses
        time_backward(result, first_node, record._add_backward)
        active._after(record, call, result)
    for active in profiles:
        active._seconds -= time.perf_counter() - end
    return result
