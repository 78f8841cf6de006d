"""Arrays, as the dispatcher sees them."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy

from .._core import dtypes, scaling, semirings
from .._core.call import Call, Trial
from .._core.description import Outline, with_starts
from .._core.entries import libraries
from .._core.equation import Shape, bind, spell
from .._extension import engine
from .._order.formats import to_path
from .._order.paths import follow_torch_flags, propose
from .internals import original_einsum

_MOST_TERMS_ONE_BY_ONE, _MOST_OPERANDS_ONE_BY_ONE = 10**9, 31  # for numpy.einsum without `optimize`
_EMPTY = "an empty array in a semiring"


def dtype_name(dtype: Any) -> str:
    """Of one of torch's dtypes too."""
    return dtypes.name_of(dtype if type(dtype).__module__ == "torch" else numpy.dtype(dtype))


def _has_own_einsum(array: Any) -> bool:
    return type(array).__array_function__ is not numpy.ndarray.__array_function__


def _in_native_order(array: Any) -> Any:
    return array.astype(array.dtype.newbyteorder("="), copy=False)


class Arrays:
    name = "numpy"

    def checked(self, call: Call) -> Call:
        call = call._replace(operands=tuple(map(numpy.asanyarray, call.operands)))
        if call.semiring:  # which NumPy cannot run for us
            call = call._replace(operands=tuple(map(_in_native_order, call.operands)))
        if not (call.out is None or isinstance(call.out, numpy.ndarray)):
            raise TypeError(f"with arrays, out must be an array, not {type(call.out).__name__}")
        if call.out_dtype is None:
            return call
        dtype, common = dtype_name(call.out_dtype), numpy.result_type(*call.operands)
        if not numpy.can_cast(common, dtype):
            raise call.error(f"out_dtype={dtype} must be at least as wide as the operands' {common}.")
        return call._replace(out_dtype=dtype)

    def shape_of(self, array: Any) -> Shape:
        return tuple(numpy.shape(array))

    def device_of(self, array: Any) -> str:
        return "cpu"

    def outlines(self, operands: Sequence[Any]) -> tuple[Outline, ...]:
        outlines = [
            Outline(x.shape, tuple(n // x.itemsize for n in x.strides), x.dtype.name) for x in operands
        ]
        return with_starts(outlines, [x.__array_interface__["data"][0] for x in operands])

    def result_dtype(self, call: Call) -> str:
        return call.out_dtype or numpy.result_type(*call.operands).name

    def thread_count(self) -> int:
        return engine.thread_count()

    def describe(
        self, equation: str, outlines: Sequence[Outline], keywords: dict[str, Any], device: str
    ) -> dict[str, Any]:
        names = {outline.dtype for outline in outlines}
        # A plan for tensors can be printed before torch is loaded.
        common = dtypes.promoted(names) if "bfloat16" in names else numpy.result_type(*names).name
        dtype = keywords["out_dtype"] or common

        return engine.describe(equation, outlines, keywords | {"out_dtype": dtype})

    def obstacle(self, call: Call) -> str | None:
        if any(map(_has_own_einsum, call.operands)):
            return "an array subclass with an einsum of its own"
        for dtype in {*(x.dtype for x in call.operands), numpy.dtype(call.out_dtype)}:
            if dtypes.in_engine(dtype.name) not in dtypes.ITEM_BYTES or dtype.kind == "V":
                return f"a dtype without kernels, {dtype.name}"
            if not dtype.isnative:
                return "another byte order"
        if call.semiring and not all(x.size for x in call.operands):
            return _EMPTY
        return None if engine.SUITS_PROCESSOR else "no kernels for this processor"

    def obstacle_to_limit(self, call: Call) -> str | None:
        return None if (obstacle := self.obstacle(call)) == _EMPTY else obstacle

    def on_engine(self, call: Call) -> Any:
        result = engine.einsum(call.equation, call.operands, call.keywords)
        return scaling.only_plain(self._within_range)(call) if result is NotImplemented else result

    def _within_range(self, call: Call) -> Any:
        """For a call whose steps have left the range of its dtype."""
        dtype = numpy.dtype(self.result_dtype(call))
        with numpy.errstate(all="ignore"):
            if (wide := numpy.promote_types(dtype, "float64")) != dtype:
                return self.on_engine(call._replace(out_dtype=wide.name)).astype(dtype)
            (terms, rank, _), sizes = bind(call.equation, call.shapes)
            engine.note_fallback("a step that may overflow or underflow in our order")
            in_pairs = math.prod(sizes) > _MOST_TERMS_ONE_BY_ONE or len(terms) > _MOST_OPERANDS_ONE_BY_ONE
            operands = [operand.astype(dtype, copy=False) for operand in call.operands]
            return original_einsum(spell(terms, range(rank)), *operands, optimize=in_pairs)

    def by_original(self, call: Call, obstacle: str) -> Any:
        (terms, rank, _), sizes = bind(call.equation, call.shapes)
        if obstacle == _EMPTY:
            dtype = self.result_dtype(call)
            return numpy.full(sizes[:rank], semirings.zero_of(call.semiring, dtype), dtype)[()]
        if call.semiring:
            raise call.error(f"a semiring cannot be used with {obstacle}.")
        pairs = propose(call.equation, call.shapes, follow_torch_flags(call.optimize), native=False)[0]
        keywords: dict[str, Any] = {"optimize": ["einsum_path", *to_path(pairs)]} if len(terms) > 2 else {}
        if call.out_dtype:
            keywords["dtype"] = call.out_dtype
        engine.note_fallback(obstacle)
        einsum = numpy.einsum if any(map(_has_own_einsum, call.operands)) else original_einsum
        return einsum(spell(terms, range(rank)), *call.operands, **keywords)

    def converted(self, array: Any, dtype: str) -> Any:
        return array.astype(dtype)

    def times(self, array: Any, factor: complex) -> Any:
        """An integer wraps to the array's dtype, as in the kernels, where NumPy would refuse it."""
        array = numpy.asanyarray(array)
        wraps = isinstance(factor, int) and array.dtype.kind in "iu"
        return array * (numpy.array(factor).astype(array.dtype) if wraps else factor)

    def spread(self, result: Any, axes: Sequence[int], zero: float) -> Any:
        whole = numpy.full([result.shape[axis] for axis in axes], zero, result.dtype)
        original_einsum(spell([axes], range(result.ndim)), whole)[...] = result
        return whole

    def prepare_out(self, call: Call, result: Any) -> None:
        out, result = call.out, numpy.asanyarray(result)
        if out.shape != result.shape or not numpy.can_cast(result.dtype, out.dtype, "same_kind"):
            raise call.error(
                f"out is {out.dtype} of shape {out.shape}, "
                f"but the result is {result.dtype} of {result.shape}."
            )

    def store(self, out: Any, result: Any) -> None:
        numpy.copyto(out, result)

    def stopwatch(self, call: Call) -> _Stopwatch:
        return _Stopwatch(call)


class _Stopwatch:
    def __init__(self, call: Call) -> None:
        self._call = call
        self.now: Callable[[], float] = time.perf_counter

    def watch_backward(self, result: Any, report: Callable[[float, bool], None]) -> None:
        """Arrays have none."""

    def try_original(self) -> Trial | None:
        if (original := self._call.original) is None:
            return None
        before, start = engine.stand_aside(True), time.perf_counter()
        try:
            return Trial(original(*self._call.operands), time.perf_counter() - start)
        finally:
            engine.stand_aside(before)

    def largest(self, values: Any) -> float:
        return float(numpy.max(values))

    def where(self, condition: Any, values: Any) -> Any:
        return numpy.where(condition, values, 0)


ARRAYS = libraries[Arrays.name] = Arrays()
