"""Records what each einsum call of a program costs."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from .._core.call import Call, Stopwatch
from .._core.entries import set_observer
from .._core.equation import Shapes
from .._core.units import format_equation, format_seconds, format_shapes, printable
from .._extension import engine
from .hints import find_attention
from .sources import Source, find_source, has_weights, kind_of_layer
from .tables import Report

if TYPE_CHECKING:
    from .._extension import _engine

_MOST_ROWS_PRINTED = 40
_NO_CALL = [
    "No call reached fasteinsum. The usual reasons:",
    "- Other libraries' calls do so only under fasteinsum.patch(), and NumPy's only with numpy=True.",
    "- Linear layers, convolutions, attention and `@` need matmul=True, and tensors on the CPU.",
    "- The work ran in worker processes. `fasteinsum run` patches those, but a profile sees only its own.",
]


Key = tuple[Any, ...]  # of a record

_lock = threading.Lock()
_active: list[Profile] = []
_observed_threads: set[int] = set()  # that are in a call, or are recording one


class Record:
    """One distinct call: the same line, equation, shapes and dtype, by the same route."""

    def __init__(
        self,
        source: Source,
        equation: str,
        shapes: Shapes,
        kernel: str,
        fallback: str | None,
        layer: str = "",
    ) -> None:
        self.source, self.equation, self.shapes = source.line, equation, shapes
        self.kernel, self.fallback = kernel, fallback
        self.count, self.seconds, self.cache_misses = 0, 0.0, 0
        self.backward_count, self.backward_seconds = 0, 0.0
        self._attention: str | None = None  # the equation of one that ends with this call
        self._overlap = 0.0  # the part of `seconds` that calls in other threads account for
        # A whole model may run from one line, so there the equation and the weights tell its sites apart.
        weights = f" by {format_shapes(shapes[1:])}" if has_weights(equation, shapes) else ""
        self._site = printable(str(source)), equation + weights if source.through or weights else ""
        self._label = f"{layer} {format_equation(equation, 40)}{weights}".lstrip()

    def _add_backward(self, seconds: float, is_first: bool) -> None:
        with _lock:
            self.backward_count += is_first
            self.backward_seconds += seconds


def seconds_of(records: Sequence[Record]) -> float:
    return sum(record.seconds + record.backward_seconds for record in records)


def elapsed_in(records: Sequence[Record]) -> float:
    """Where threads were in calls at once, each has only its share of the time that passed."""
    return seconds_of(records) - sum(record._overlap for record in records)


def _first_of(texts: list[str]) -> str:
    first, *others = dict.fromkeys(texts)
    return f"{first} (+{len(others)})" if others else first


def identify(site: list[Record]) -> dict[str, str]:
    return {"source": site[0]._site[0], "equation": _first_of([record._label for record in site])}


def _hints(sites: list[list[Record]]) -> list[str]:
    found = {
        (record._site[0], record._attention): None for site in sites for record in site if record._attention
    }
    return [
        f"{source} ends a product, a softmax and a product. Without writing out the scores, that is "
        f'fasteinsum.attention("{printable(equation)}", query, key, value, scale=...)'
        for source, equation in found
    ]


class Profile:
    """What fasteinsum.profile() gives. Print it, or leave it as the last line of a notebook's cell."""

    def __init__(self) -> None:
        self._records: dict[Key, Record] = {}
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
            set_observer(_observe)
            self._opened = self._opened or time.perf_counter()
        return self

    def __exit__(self, *exception: object) -> None:
        with _lock:
            _active.remove(self)
            set_observer(_observe if _active else None)
            if self not in _active:
                self._seconds, self._opened = self._wall_seconds(), None

    def __str__(self) -> str:
        return self._report().as_text()

    def _repr_html_(self) -> str:
        return self._report().as_html()

    def _report(self) -> Report:
        by_site: dict[tuple[str, str], list[Record]] = {}
        for record in self.records:
            by_site.setdefault(record._site, []).append(record)
        if not by_site:
            return Report(_NO_CALL, [], [], [])
        sites = sorted(by_site.values(), key=seconds_of, reverse=True)
        wall = max(self._wall_seconds(), elapsed_in(self.records))
        rows = [self._row(site, wall) for site in sites[:_MOST_ROWS_PRINTED]]
        figures = list(rows[0])[: list(rows[0]).index("source")]
        hidden = [f"{len(sites) - len(rows)} cheaper rows are not shown."] * (len(sites) > len(rows))
        return Report([], rows, figures, [*hidden, *_hints(sites), *self._summary(sites, wall).splitlines()])

    def _wall_seconds(self) -> float:
        return self._seconds + (time.perf_counter() - self._opened if self._opened else 0)

    def _row(self, site: list[Record], wall: float) -> dict[str, str]:
        backward = sum(record.backward_seconds for record in site)
        kernels = [f"{r.kernel}: {r.fallback}" if r.fallback else r.kernel for r in site]
        return {
            "time": format_seconds(sum(record.seconds for record in site)),
            "backward": format_seconds(backward) if backward else "-",
            "share": f"{elapsed_in(site) / wall:.1%}",
            "calls": str(sum(record.count for record in site)),
            "misses": str(sum(record.cache_misses for record in site)),
            **identify(site),
            "shapes": _first_of([format_shapes(record.shapes) for record in site]),
            # A fallback is what the reader most needs to hear of.
            "kernel": _first_of(sorted(kernels, key=lambda kernel: ": " not in kernel)),
        }

    def _summary(self, sites: list[list[Record]], wall: float) -> str:
        seconds, calls = sum(map(elapsed_in, sites)), sum(record.count for site in sites for record in site)
        share = f"{seconds / wall:.1%} of {format_seconds(wall)}"
        return f"Total: {format_seconds(seconds)} in {calls} call(s), {share}"

    def _before(self, key: Key, stopwatch: Stopwatch) -> None:
        """What a subclass does before a call. The key is its record's, if we run it."""

    def _after(self, record: Record, call: Call, result: Any, stopwatch: Stopwatch) -> None:
        """What a subclass does once a call has been recorded. Its time counts as that of recording."""


def _observe(
    read: Callable[..., Call | None],
    whole: Callable[..., Any],
    fast: Callable[..., Any],
    by_dispatcher: bool,
    *arguments: Any,
) -> Any:
    """Runs a call as its caller would have, and records it in every open profile."""
    thread = threading.get_ident()
    # The call comes past here again on its way in, and perhaps once more from a mode or a subclass.
    if thread in _observed_threads or (call := read(*arguments)) is None:
        return fast(*arguments)
    _observed_threads.add(thread)
    try:
        stopwatch, company = call.library.stopwatch(call), len(_observed_threads)
        began = time.perf_counter()
        source = find_source(call.equation, by_dispatcher and call.library.name == "torch")
        for active in set(_active):
            active._before(_key_of(call, source, None), stopwatch)
        engine.open_notes()
        start = stopwatch.now()
        try:
            result = whole(*arguments)
            end = stopwatch.now()
        finally:
            notes = engine.close_notes()
        if result is not None:  # or else the dispatcher's call has failed, or goes on to torch
            own_share = 2 / (company + len(_observed_threads))
            _record(call, result, stopwatch, notes, end - start, own_share, source, by_dispatcher)
            for active in set(_active):
                active._seconds -= (start - began + time.perf_counter() - end) * own_share
        return result
    finally:
        _observed_threads.discard(thread)


def _key_of(call: Call, source: Source, fallback: str | None) -> Key:
    return source, call.equation, call.shapes, getattr(call.operands[0], "dtype", None), fallback


def _record(
    call: Call,
    result: Any,
    stopwatch: Stopwatch,
    notes: _engine.Notes,
    seconds: float,
    own_share: float,
    source: Source,
    by_dispatcher: bool,
) -> None:
    is_ours = notes["has_run"] or by_dispatcher or call.semiring is not None
    fallback = notes["fallback"] or (None if is_ours else "a mode, a subclass or an unusual form")
    kernels = " + ".join(dict.fromkeys(notes["kernels"])) or "none"
    original = call.library.name if by_dispatcher else f"{call.library.name}.einsum"
    kernel, shapes = original if fallback else kernels, call.shapes
    key, layer = _key_of(call, source, fallback), kind_of_layer(call.equation) if by_dispatcher else ""
    attention = find_attention(call, result, looks=any(key not in active._records for active in _active))
    for active in set(_active):
        with _lock:
            if key not in active._records:
                active._records[key] = Record(source, call.equation, shapes, kernel, fallback, layer)
            record = active._records[key]
            record._attention = record._attention or attention
            record.count += 1
            record.seconds += seconds
            record._overlap += seconds * (1 - own_share)
            record.cache_misses += notes["misses"]
        stopwatch.watch_backward(result, record._add_backward)
        active._after(record, call, result, stopwatch)
