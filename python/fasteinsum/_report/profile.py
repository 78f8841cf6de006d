"""Records what each einsum call of a program costs."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .._call import Call
from .._equation import Shapes
from .._extension import cache_info, engine
from .description import describe, layouts_of
from .units import format_equation, format_seconds, format_shapes, printable

# A call is charged to the first line outside these, since they only pass on someone else's equation.
_CARRIERS = frozenset({"fasteinsum", "torch", "einops", "opt_einsum", "cotengra", "autoray", "numpy"})
_MOST_ROWS_PRINTED = 40

_Result = TypeVar("_Result")

_lock = threading.Lock()
_active: list[Profile] = []
_thread = threading.local()


class Record:
    """One distinct call: the same line, equation, shapes and dtype, by the same route."""

    def __init__(self, source: str, equation: str, shapes: Shapes, kernel: str, fallback: str | None) -> None:
        self.source, self.equation, self.shapes = source, equation, shapes
        self.kernel, self.fallback = kernel, fallback
        self.count, self.seconds, self.cache_misses = 0, 0.0, 0


class Profile:
    def __init__(self) -> None:
        self._records: dict[tuple[Any, ...], Record] = {}

    @property
    def records(self) -> list[Record]:
        """The most expensive first."""
        with _lock:
            return sorted(self._records.values(), key=lambda record: -record.seconds)

    def __enter__(self) -> Profile:
        with _lock:
            _active.append(self)
            engine.divert(_observe_operator)
        return self

    def __exit__(self, *exception: object) -> None:
        with _lock:
            _active.remove(self)
            engine.divert(_observe_operator if _active else None)

    def __str__(self) -> str:
        from tabulate import tabulate

        records = self.records
        if not records:
            return "No call reached fasteinsum. Other libraries' calls do so only under fasteinsum.patch()."
        rows = [
            (
                format_seconds(record.seconds),
                record.count,
                record.cache_misses,
                printable(record.source),
                format_equation(record.equation, 40),
                format_shapes(record.shapes),
                f"{record.kernel}: {record.fallback}" if record.fallback else record.kernel,
            )
            for record in records[:_MOST_ROWS_PRINTED]
        ]
        headers = ["time", "calls", "misses", "source", "equation", "shapes", "kernel"]
        table = tabulate(rows, headers, disable_numparse=True, colalign=["right"] * 3 + ["left"] * 4)
        seconds, calls = sum(r.seconds for r in records), sum(r.count for r in records)
        total = f"Total: {format_seconds(seconds)} in {calls} call(s)"
        hidden = len(records) - len(rows)
        return f"{table}\n{total}" + (f", with {hidden} cheaper rows not shown" if hidden else "")


def profile() -> Profile:
    """Use as `with fasteinsum.profile() as p:`, then print(p). It sees every thread's forward calls."""
    return Profile()


def _is_carrier(frame: types.FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    return module.partition(".")[0] in _CARRIERS or module == "pyscf.lib.numpy_helper"


def _source() -> str:
    frame = sys._getframe()
    while frame.f_back and _is_carrier(frame):
        frame = frame.f_back
    path = frame.f_code.co_filename.rpartition("site-packages" + os.sep)[2]
    with contextlib.suppress(OSError):  # the working folder may be gone
        path = path.removeprefix(os.getcwd() + os.sep)
    return f"{path}:{frame.f_lineno}"


def _device(call: Call) -> str:
    return str(call.operands[0].device) if isinstance(call.operands[0], torch.Tensor) else "cpu"


def _kernels(call: Call) -> str:
    out_dtype = call.out_dtype if isinstance(call.operands[0], torch.Tensor) else None
    described = describe(call.equation, layouts_of(call.operands), call.optimize, out_dtype, _device(call))
    return " + ".join(dict.fromkeys(step.kernel for step in described.steps)) or (
        "view" if described.is_view else "zeros"
    )


def _observe_operator(equation: str, operands: list[torch.Tensor], run: Callable[[], None]) -> None:
    observe(Call(equation, tuple(operands)), lambda _: run(), None)


def observe(call: Call, route: Callable[[Call], _Result], fallback: str | None) -> _Result:
    """Runs the call, and records it in every open profile."""
    equation, operands = call.equation, call.operands
    # A mode or a subclass may hand the call back to us, and it still counts once.
    if (
        not _active
        or getattr(_thread, "observing", False)
        or any(getattr(x, "is_nested", False) for x in operands)
    ):
        return route(call)
    library = "torch" if isinstance(operands[0], torch.Tensor) else "numpy"
    waits = _device(call) != "cpu" and fallback is None
    _thread.observing = True
    try:
        if waits:
            torch.accelerator.synchronize(operands[0].device)
        misses, start = cache_info().misses, time.perf_counter()
        result = route(call)
        if waits:
            torch.accelerator.synchronize(operands[0].device)
        seconds, misses = time.perf_counter() - start, cache_info().misses - misses
    finally:
        _thread.observing = False

    source, shapes = _source(), call.shapes
    key = source, equation, shapes, operands[0].dtype, fallback
    for active in list(_active):
        if key not in active._records:
            kernel = f"{library}.einsum" if fallback else _kernels(call)
            with _lock:
                active._records.setdefault(key, Record(source, equation, shapes, kernel, fallback))
        with _lock:
            record = active._records[key]
            record.count += 1
            record.seconds += seconds
            record.cache_misses += misses
    return result
