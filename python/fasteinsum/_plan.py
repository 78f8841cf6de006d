"""A contraction planned ahead: callable, printable and picklable."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING, Any, overload

import numpy

from ._attention import attention
from ._core import dtypes, semirings
from ._core.attention import AttentionProblem
from ._core.call import Call, Library
from ._core.description import Outline, Problem, contiguous, contiguous_strides
from ._core.equation import EinsumError, Shapes, error, quoting, without_repeats
from ._core.units import format_equation, format_shapes, parse_bytes
from ._einsum import einsum
from ._extension import engine
from ._libraries import is_array, is_for_torch, sparse_library_of, tensors, torch_is_loaded
from ._numpy.adapter import ARRAYS, dtype_name
from ._numpy.sparse import maker_of
from ._order.dtypes import result_dtype
from ._order.exhaustive import MOST_OPERANDS
from ._order.formats import SlicedPath, to_path
from ._order.paths import Optimize, follow_torch_flags, normalize
from ._report.plans import report_of
from ._sparse.descriptions import SparseProblem, has_sparse
from ._sparse.library import outline_of
from ._sparse.one_hot import bare, with_dtypes_of_others

if TYPE_CHECKING:
    from torch import Tensor

    from ._einsum import Array, Semiring

# Of the pickled state. Every later release must read every earlier number.
_FORMAT = 5


class Plan:
    """Made by fasteinsum.plan(). Call it with operands of the planned shapes, or print it.

    Attributes:
        equation: As planned.
        shapes: As planned.
        path: The order of contraction, in opt_einsum's format.
    """

    equation: str
    shapes: Shapes
    path: tuple[tuple[int, ...], ...]
    _extents: tuple[tuple[int, int], ...]  # each label that is cut, with the size of its slices
    _dtype: str
    _outlines: tuple[Outline, ...]
    _is_for_arrays: bool
    _device: str
    _out_dtype: str | None
    _memory_limit: int | None
    _semiring: str | None
    _dense: bool
    _kept_dtype: str | None
    _attention: dict[str, Any] | None  # the options of fasteinsum.attention, if the plan is for that
    _prepared: object = None  # which the engine tries before __call__

    @property
    def dtype(self) -> Any:
        """The result's. It is torch's wherever torch is installed, and otherwise NumPy's."""
        if torch_is_loaded() or importlib.util.find_spec("torch"):
            return getattr(importlib.import_module("torch"), self._dtype)
        return numpy.dtype(self._dtype)

    @property
    def flops(self) -> int:
        """The floating-point operations of one call."""
        return self._problem().describe().flops

    @property
    def peak_bytes(self) -> int:
        """The most memory that one call uses, beyond its operands and its result."""
        return self._problem().describe().peak_bytes

    @overload
    def __call__(
        self, *operands: Array, out: Array | None = None, alpha: complex = 1, beta: complex = 0
    ) -> Array: ...
    @overload
    def __call__(
        self, *operands: Tensor, out: Tensor | None = None, alpha: complex = 1, beta: complex = 0
    ) -> Tensor: ...

    def __call__(self, *operands: Any, out: Any = None, alpha: complex = 1, beta: complex = 0) -> Any:
        shapes = tuple([getattr(operand, "shape", ()) for operand in operands])
        if shapes != self.shapes:
            raise error(f"this plan is for shapes {format_shapes(self.shapes)}.", self.equation, shapes)
        if self._attention is not None:
            if out is not None or alpha != 1 or beta != 0:
                raise TypeError("an attention takes no out, alpha or beta")
            return attention(self.equation, *operands, **self._attention)
        options: Any = {"out": out, "alpha": alpha, "beta": beta, **self._options()}
        if (self._out_dtype or self._kept_dtype) and is_for_torch(bare(operands)[0]):
            torch = sys.modules["torch"]
            planned = all(
                its.is_one_hot or getattr(torch, its.dtype) == x.dtype
                for x, its in zip(operands, self._outlines, strict=True)
            )
            name = self._out_dtype or (self._kept_dtype if planned else None)
            options["out_dtype"] = name and getattr(torch, name)
        return einsum(self.equation, *operands, **options)

    def _options(self) -> dict[str, Any]:
        path = SlicedPath(self.path, self._extents) if self._extents else self.path
        return {
            "optimize": "auto" if has_sparse(self._outlines) else path,  # which counts each call's entries
            "out_dtype": self._out_dtype,
            "memory_limit": self._memory_limit,
            "semiring": self._semiring,
            **({"dense": True} if self._dense else {}),
        }

    def _finish(self) -> None:
        self._kept_dtype = None if self._is_for_arrays else self._unusual_dtype()
        if self._kept_dtype is None and self._attention is None and not self._dense:
            # A pair has only one order, so its calls share their plans with einsum's.
            options = (
                self._options()
                if len(self.shapes) > 2 or self._extents
                else {**self._options(), "optimize": "auto"}
            )
            self._prepared = engine.prepare(self.equation, self.shapes, options)

    def _unusual_dtype(self) -> str | None:
        """An integer dtype can depend on the path that torch takes, and on the release that made the plan."""
        names = [outline.dtype for outline in self._outlines]
        if (
            self._out_dtype
            or self._semiring
            or not dtypes.is_exact(self._dtype)
            or not {self._dtype, *names} <= dtypes.ITEM_BYTES.keys()
        ):
            return None
        usual = result_dtype(without_repeats(self.equation), self.shapes, names, self.path)
        can_be_asked = dtypes.promoted([self._dtype, *names]) == self._dtype
        return self._dtype if can_be_asked and usual != self._dtype else None

    def __getstate__(self) -> dict[str, Any]:
        return {
            "format": _FORMAT,
            "attention": self._attention,
            "dense": self._dense,
            "semiring": self._semiring,
            "equation": self.equation,
            "shapes": self.shapes,
            "dtype": self._dtype,
            "operand_dtypes": tuple(outline.dtype for outline in self._outlines),
            "sparse": tuple((outline.sparse_axes, outline.entries) for outline in self._outlines),
            "one_hot": tuple(outline.is_one_hot for outline in self._outlines),
            "for_arrays": self._is_for_arrays,
            "path": self.path,
            "extents": self._extents,
            "device": self._device,
            "out_dtype": self._out_dtype,
            "memory_limit": self._memory_limit,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > _FORMAT:
            raise EinsumError(f"this plan is in format {state['format']}, which needs a newer fasteinsum")
        self.equation, self.shapes, self.path = state["equation"], state["shapes"], state["path"]
        self._dtype, self._out_dtype = state["dtype"], state["out_dtype"]
        self._outlines = tuple(map(contiguous, self.shapes, state["operand_dtypes"]))
        self._device, self._memory_limit = state["device"], state["memory_limit"]
        self._semiring = state.get("semiring")  # from format 2 on
        self._is_for_arrays = state.get("for_arrays", False)  # these two from format 3 on
        self._extents = state.get("extents", ())
        if sparse := state.get("sparse"):  # from format 4 on
            self._outlines = tuple(
                x._replace(sparse_axes=axes, entries=entries)
                for x, (axes, entries) in zip(self._outlines, sparse, strict=True)
            )
        self._attention = state.get("attention")  # these three from format 5 on
        self._dense = state.get("dense", False)
        if one_hot := state.get("one_hot"):
            self._outlines = tuple(
                x._replace(is_one_hot=y) for x, y in zip(self._outlines, one_hot, strict=True)
            )
        self._finish()

    def __repr__(self) -> str:
        return f"<Plan {format_equation(self.equation)} on {format_shapes(self.shapes)}>"

    def __str__(self) -> str:
        return report_of(self._title(), self._problem()).as_text()

    def _repr_html_(self) -> str:
        return report_of(self._title(), self._problem()).as_html()

    def _title(self) -> str:
        problem = f"{format_equation(self.equation)} on {format_shapes(self.shapes)}"
        return ", ".join(filter(None, [problem, self._dtype, self._device, self._semiring]))

    def _library(self) -> Library:
        needs_torch = self._device != "cpu" or (torch_is_loaded() and not self._is_for_arrays)
        return tensors() if needs_torch else ARRAYS

    def _problem(self, optimize: Any = None) -> Problem:
        """By default along the plan's own path."""
        if self._attention is not None:
            return AttentionProblem(
                self._library(),
                self.equation,
                self._outlines,
                device=self._device,
                causal=self._attention["causal"],
            )
        return (SparseProblem if has_sparse(self._outlines) else Problem)(
            self._library(),
            without_repeats(self.equation),
            self._outlines,
            self._options()["optimize"] if optimize is None else optimize,
            self._out_dtype,
            self._device,
            self._semiring,
            self._memory_limit,
            self._dense,
        )


engine.speed_up_calls(Plan)


def _outlines(library: Library, given: tuple[Any, ...], dtype: str | None) -> tuple[Outline, ...]:
    """Without a dtype, shapes get that of the first operand, or else the default."""
    found = {n: outline_of(sparse, x) for n, x in enumerate(given) if (sparse := sparse_library_of([x]))}
    found = {n: x._replace(strides=contiguous_strides(x.shape)) for n, x in found.items()}
    places = [n for n, x in enumerate(given) if n not in found and (is_array(x) or is_for_torch(x))]
    found.update(zip(places, library.outlines([given[n] for n in places]), strict=True))
    default = dtypes.name_of(sys.modules["torch"].get_default_dtype()) if torch_is_loaded() else "float32"
    dtype = dtype or next((x.dtype for _, x in sorted(found.items()) if not x.is_one_hot), default)
    return with_dtypes_of_others(
        [found.get(n) or (x if isinstance(x, Outline) else contiguous(x, dtype)) for n, x in enumerate(given)]
    )


def plan(
    equation: str,
    *operands_or_shapes: Any,
    optimize: Optimize = "auto",
    out_dtype: Any = None,
    memory_limit: int | str | None = None,
    dtype: Any = None,
    device: Any = None,
    semiring: Semiring | None = None,
    dense: bool = False,
    attention: bool = False,
    scale: float | None = None,
    causal: bool | str = False,
) -> Plan:
    """Choose the path once, without running anything. The options are those of einsum.

    A shape stands for a contiguous operand. `dtype` and `device` apply to shapes, and default to those of
    the first operand given, or else to torch's default dtype on the CPU.

    With attention=True, the plan is for fasteinsum.attention, and takes its `scale` and `causal`.
    """
    if not isinstance(equation, str) or not operands_or_shapes:
        raise TypeError("plan takes an equation string, and then an operand or a shape for each term")
    first_tensor = next(filter(is_for_torch, bare(operands_or_shapes)), None)
    made = Plan()
    made._is_for_arrays = any(is_array(x) or maker_of(x) for x in bare(operands_or_shapes))
    if made._is_for_arrays and first_tensor is not None:
        raise TypeError("plan takes tensors or arrays, and not both")
    if device is None:
        device = "cpu" if first_tensor is None or first_tensor.is_meta else first_tensor.device
    made._device = str(device).partition(":")[0] if not isinstance(device, int) else "cuda"
    made._outlines = _outlines(
        made._library(), operands_or_shapes, None if dtype is None else dtype_name(dtype)
    )
    made.equation, made.shapes = str(equation), tuple(outline.shape for outline in made._outlines)
    made._out_dtype = None if out_dtype is None else dtype_name(out_dtype)
    made._memory_limit = None if memory_limit is None else min(parse_bytes(memory_limit), engine.NO_LIMIT)
    made._semiring, made._dense = semiring, bool(dense) and has_sparse(made._outlines)
    made._attention = (
        {"scale": None if scale is None else float(scale), "causal": causal} if attention else None
    )
    _check_options(made)
    if attention and (
        optimize != "auto" or out_dtype or memory_limit or semiring or has_sparse(made._outlines)
    ):
        raise TypeError(
            "an attention takes dense operands, and no optimize, out_dtype, memory_limit or semiring"
        )
    if not attention and (scale is not None or causal):
        raise TypeError("scale and causal need attention=True")
    unique = without_repeats(equation)
    with quoting(equation, instead_of=unique):
        problem = made._problem(follow_torch_flags(normalize(optimize, unique, made.shapes)))
        described = problem.describe()
    made.path = () if attention else to_path(described.pairs)
    # Slices that only keep the limit are found again for each call, which may have gradients or more threads.
    is_searched = isinstance(problem.optimize, SlicedPath) or len(made.shapes) > MOST_OPERANDS
    made._extents = tuple(described.extents.items()) if is_searched else ()
    made._dtype = made._out_dtype or (
        _common_dtype(made) if made._is_for_arrays and not attention else described.dtype
    )
    made._finish()
    return made


def _common_dtype(made: Plan, *others: str) -> str:
    names = {*(outline.dtype for outline in made._outlines), *others}
    if made._is_for_arrays:
        return numpy.result_type(*names).name
    for name in names - dtypes.ITEM_BYTES.keys():
        raise TypeError(f"fasteinsum has no kernels for {name}")
    return dtypes.promoted(names)


def _check_options(made: Plan) -> None:
    common = _common_dtype(made)
    if made._out_dtype and _common_dtype(made, made._out_dtype) != made._out_dtype:
        fault = f"out_dtype={made._out_dtype} must be at least as wide as the operands' {common}."
        raise error(fault, made.equation, made.shapes)
    if made._semiring is not None:
        stand_ins = tuple(numpy.broadcast_to(0, shape) for shape in made.shapes)
        call = Call(ARRAYS, made.equation, stand_ins, semiring=made._semiring)
        semirings.check(call, made._out_dtype or common)
