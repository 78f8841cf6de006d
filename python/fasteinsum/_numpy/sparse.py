"""The sparse arrays of SciPy and of pydata's `sparse`. Only a new sparse result makes us import SciPy."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import math
import operator
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy

from .._core import dtypes
from .._core.caches import cached
from .._core.call import Call, Library
from .._core.description import Outline
from .._core.equation import EinsumError, Shape
from .._extension import engine
from .._order.sparse import rounded
from .._sparse.library import Pattern, Reader, ascends, coordinates_of
from .adapter import ARRAYS

_COMPRESSED_AXES = {"csr": 0, "csc": 1}
_INDEX_DTYPES = numpy.dtype("int32"), numpy.dtype("int64")
_FEW_LINES, _MOST_LINES_FOR_ENTRY = 1 << 20, 16  # rows or columns, in SciPy's own products


def maker_of(operand: object) -> str | None:
    """The library, if the operand is one of its sparse arrays."""
    kind: Any = type(operand)
    return _maker_of_type(kind)


@cached
def _maker_of_type(kind: Any) -> str | None:
    if (scipy := sys.modules.get("scipy.sparse")) and issubclass(kind, (scipy.sparray, scipy.spmatrix)):
        return "scipy"
    base = getattr(sys.modules.get("sparse"), "SparseArray", None)
    return "pydata" if isinstance(base, type) and issubclass(kind, base) else None


@functools.cache
def _name_of(dtype: numpy.dtype[Any]) -> str:
    return dtype.name  # which NumPy works out anew each time, in Python


def _compressed_axis(operand: Any) -> int | None:
    if len(operand.shape) != 2:
        return None
    return (
        int(operand.compressed_axes[0]) if (kind := operand.format) == "gcxs" else _COMPRESSED_AXES.get(kind)
    )


def _for_kernels(indices: Any) -> Any:
    return indices if indices.dtype in _INDEX_DTYPES else indices.astype("int64")


def _in_native_order(array: Any) -> Any:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _without_dict(array: Any) -> Any:
    """pydata's DOK has neither a transpose nor products."""
    return array.asformat("coo") if array.format == "dok" else array


def _without_repeats(array: Any) -> Any:
    """SciPy would add them up in place, also in views of an operand, or in the product's wider dtype."""
    if not getattr(array, "has_canonical_format", True):
        array = array.copy()
        array.sum_duplicates()
    return array


def _suit_a_join(left: Any, right: Any) -> bool:
    """SciPy takes memory for every row and column, where a join of COO operands keeps to the entries."""
    if type(left) is not type(right) or left.format != "coo" or left.ndim < 2:
        return False
    lines = max(max(math.prod(x.shape[:-1]), x.shape[-1]) for x in (left, right))
    is_mostly_empty = lines > max(_FEW_LINES, _MOST_LINES_FOR_ENTRY * (left.nnz + right.nnz))
    return is_mostly_empty and all(x.dtype.name in dtypes.ITEM_BYTES for x in (left, right))


def _scipy() -> Any:
    try:
        return importlib.import_module("scipy.sparse")
    except ImportError:
        raise EinsumError(
            "this result is sparse, which needs SciPy: install it, or pass dense=True"
        ) from None


def _sum_of_repeats(coordinates: Any, values: Any) -> tuple[Any, Any]:
    listed = _scipy().csr_array((values, tuple(coordinates))).tocoo(copy=False)
    return numpy.stack(listed.coords, dtype="int64"), listed.data


class SparseArrays:
    dense: Library = ARRAYS
    functions: Any = numpy
    on_engine = staticmethod(engine.sparse_einsum)
    sum_of_repeats: Any = staticmethod(_sum_of_repeats) if importlib.util.find_spec("scipy") else None
    contiguous = staticmethod(numpy.ascontiguousarray)

    def allows_shortcuts(self) -> bool:
        return True

    def signer(self, operands: Sequence[Any]) -> Callable[[Any], Hashable]:
        sign = operator.attrgetter("shape", "dtype")
        if "pydata" not in map(maker_of, operands):
            return sign
        return lambda x: (sign(x), maker_of(x) and (_compressed_axis(x), x.fill_value == 0))

    def quick_reader(self, like: Any, place: int) -> Reader | None:
        def read(operands: tuple[Any, ...]) -> tuple[Any, ...]:
            factors, matrix = [*operands], operands[place]
            factors[place] = matrix.data
            return *factors, matrix.indptr, matrix.indices

        return None if _compressed_axis(like) is None else read

    def checked(self, call: Call) -> Call:
        operands = []
        for operand in call.operands:
            if (maker := maker_of(operand)) == "pydata" and operand.fill_value != 0:
                raise call.error(f"a sparse operand must have a fill value of 0, not {operand.fill_value}.")
            if hasattr(type(operand), "__torch_function__"):
                raise TypeError(
                    "einsum takes sparse arrays, and one_hot of an array or a list, among arrays, "
                    "and not among tensors"
                )
            is_dense = not maker or not operand.ndim
            operands.append(
                _in_native_order(numpy.asarray(operand.todense() if maker else operand))
                if is_dense
                else operand
            )
        return call._replace(operands=tuple(operands))

    def outline(self, operand: Any) -> Outline:
        if not maker_of(operand):
            return Outline(operand.shape, (), _name_of(operand.dtype))
        axes = (1, 0) if _compressed_axis(operand) == 1 else tuple(range(operand.ndim))
        return Outline(operand.shape, (), _name_of(operand.dtype), False, -1, axes, rounded(operand.nnz))

    def result_dtype(self, equation: str, outlines: Sequence[Outline]) -> str:
        return numpy.result_type(*(x.dtype for x in outlines)).name

    def read(self, operand: Any, sums_repeats: bool) -> tuple[Pattern, Any]:
        if (axis := _compressed_axis(operand)) is not None:
            pointers, others, values = operand.indptr, operand.indices, operand.data
            if len(pointers) and 0 <= (used := pointers.item(-1)) < len(values):  # SciPy may keep spare room
                others, values = others[:used], values[:used]
            pattern = Pattern((axis, 1 - axis), (_for_kernels(pointers), _for_kernels(others)), True, True)
        else:
            listed = operand.asformat("coo")
            pattern, values = (
                Pattern(tuple(range(operand.ndim)), tuple(map(_for_kernels, listed.coords))),
                listed.data,
            )
            pattern = pattern._replace(may_repeat=not getattr(listed, "has_canonical_format", True))
        values = _in_native_order(values)
        if not sums_repeats or ascends(pattern):
            return pattern, values
        coordinates = coordinates_of(self, pattern, operand.shape)
        order = numpy.lexsort(coordinates[::-1])
        listed = numpy.stack(coordinates)[:, order]
        starts = numpy.flatnonzero(numpy.diff(listed, prepend=-1).any(0))
        if len(starts) == len(values):
            return pattern, values
        return Pattern(pattern.axes, tuple(listed[:, starts])), numpy.add.reduceat(
            values[order], starts, dtype=values.dtype
        )

    def stand_in(self, operand: Any) -> Any:
        has_array = operand.format not in ("dok", "lil")
        return _in_native_order(operand.data if has_array else numpy.empty(0, operand.dtype))

    def can_look(self) -> bool:
        return True

    def need_counts(self, purpose: str) -> None:
        pass

    def is_finite(self, array: Any) -> bool:
        return bool(numpy.isfinite(array).all())

    def without_autocast(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def is_eager(self) -> bool:
        return True

    def like_for(self, places: Any, sizes: Shape, operand: Any) -> Any:
        return _scipy().coo_array((1, 1)) if operand is None else operand

    def one(self, dtype: str, semiring: str | None, like: Any) -> Any:
        return numpy.array([not semiring], dtype)

    def widens_itself(self, dtype: str, like: Any) -> bool:
        return False

    def trailing_axes(self, like: Any) -> bool:
        return False

    def build(self, like: Any, pattern: Pattern, values: Any, shape: Shape) -> Any:
        """With indices of its own, since both libraries sort them in place."""
        by_axis = numpy.argsort(pattern.axes)
        if maker_of(like) == "pydata":
            coordinates = numpy.stack(coordinates_of(self, pattern, shape))[by_axis]
            return sys.modules["sparse"].COO(coordinates, values, shape).asformat(like.format)
        scipy = sys.modules["scipy.sparse"]
        kind = "matrix" if isinstance(like, scipy.spmatrix) and len(shape) == 2 else "array"
        if values.dtype == "float16":
            raise EinsumError("SciPy has no sparse result of float16: pass dense=True, or a wider out_dtype")
        if pattern.is_compressed:
            make = getattr(scipy, f"{'csc' if pattern.axes[0] else 'csr'}_{kind}")
            return make((values, pattern.indices[1].copy(), pattern.indices[0].copy()), shape)
        listed = getattr(scipy, f"coo_{kind}")(
            (values, tuple(pattern.indices[n].copy() for n in by_axis)), shape
        )
        return listed.asformat(like.format) if len(shape) == like.ndim else listed

    def own_product(self, left: Any, right: Any, is_elementwise: bool) -> Any:
        if maker_of(left) != maker_of(right):
            raise TypeError("sparse times sparse needs both operands from SciPy, or both from pydata")
        if maker_of(left) == "pydata":
            left, right = map(_without_dict, (left, right))
            return left * right if is_elementwise else left @ right
        if _suit_a_join(left, right):
            return None
        # SciPy's products of two DIA arrays fail where the result is empty.
        left, right = (x.tocsr() if x.format == "dia" else _without_repeats(x) for x in (left, right))
        return left.multiply(right) if is_elementwise else left @ right

    def transposed(self, matrix: Any) -> Any:
        return _without_dict(matrix).T

    def to_dense(self, operand: Any) -> Any:
        return numpy.asarray(operand.todense())

    def count_to(self, end: int, like: Any) -> Any:
        return numpy.arange(end)

    def repeat(self, values: Any, counts: Any, total: int) -> Any:
        return numpy.repeat(values, counts)

    def pick(self, table: Any, lookups: Sequence[Any]) -> Any:
        return table[tuple(lookups)]


SPARSE_ARRAYS = SparseArrays()
