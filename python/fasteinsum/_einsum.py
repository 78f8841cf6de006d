"""The public entry point."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

import numpy

from ._core.call import Call
from ._core.entries import add_entry
from ._core.equation import EinsumError, from_sublists, peek_arguments, tensordot_equation
from ._core.imports import when_imported
from ._dispatch import dispatch
from ._extension import engine
from ._libraries import library_of, sparse_library_of
from ._numpy.adapter import ARRAYS
from ._order import planner
from ._sparse import shortcuts
from ._sparse.calls import contract

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike, NDArray
    from torch import Tensor
    from torch import dtype as TorchDtype
    from typing_extensions import Unpack

    from ._order.paths import Optimize

    Array = NDArray[Any]
    Semiring = Literal["log", "max_plus", "min_plus"]

    class _Options(TypedDict, total=False):
        optimize: Optimize
        memory_limit: int | str | None
        alpha: complex
        beta: complex
        semiring: Semiring | None
        progress: bool
        dense: bool

    class TensorOptions(_Options, total=False):
        out: Tensor | None
        out_dtype: TorchDtype | None

    class ArrayOptions(_Options, total=False):
        out: Array | None
        out_dtype: DTypeLike | None


_DEFAULTS: dict[str, Any] = {
    "optimize": "auto",
    "out": None,
    "out_dtype": None,
    "memory_limit": None,
    "alpha": 1,
    "beta": 0,
    "semiring": None,
    "progress": False,
    "dense": False,
}

engine.set_planner(planner)
_try_einsum = engine.try_einsum
is_compiling: Callable[[], bool] = bool  # which gives False, until torch is loaded


@overload
def einsum(equation: str, first: Array, /, *others: ArrayLike, **options: Unpack[ArrayOptions]) -> Array: ...
@overload
def einsum(equation: str, first: Tensor, /, *others: Tensor, **options: Unpack[TensorOptions]) -> Tensor: ...
@overload
def einsum(equation: str, operands: Sequence[Array], /, **options: Unpack[ArrayOptions]) -> Array: ...
@overload
def einsum(equation: str, operands: Sequence[Tensor], /, **options: Unpack[TensorOptions]) -> Tensor: ...
@overload
def einsum(
    equation: str,
    first: complex | numpy.generic | Sequence[Any],
    /,
    *others: ArrayLike,
    **options: Unpack[ArrayOptions],
) -> Array: ...
@overload
def einsum(first: Array, labels: Iterable[Any], /, *rest: Any, **options: Unpack[ArrayOptions]) -> Array: ...
@overload
def einsum(
    first: Tensor, labels: Iterable[Any], /, *rest: Any, **options: Unpack[TensorOptions]
) -> Tensor: ...


def einsum(*args: Any, **options: Any) -> Any:
    """einsum(equation, *operands): everything that torch.einsum takes, and the same result.

    NumPy arrays give an array, by NumPy's rules. Operands may be sparse: torch's, SciPy's or pydata's.
    `one_hot` makes an operand that gathers or scatters.

    Other Parameters:
        optimize: The order of three or more operands. "auto" follows torch.backends.opt_einsum, and False
            is left to right. An opt_einsum strategy's name, a PathOptimizer or a path works too.
        out: Where to write the result to. It may have any strides, and may overlap an operand.
        out_dtype: A wider dtype to compute and return, such as float32 for 16-bit operands.
        memory_limit: The most memory to use beyond operands and result, in bytes or as text like "256MiB".
        alpha: The factor of the result.
        beta: The factor of what `out` holds, which is added. With 0, that is never read.
        semiring: "log", "max_plus" or "min_plus" in place of sums and products.
        progress: Show a progress bar over the work.
        dense: Give a dense result even where it could lie on a sparse operand's pattern.
    """
    if is_compiling():
        # Imported here because registering with Dynamo imports it, which takes about a second.
        from ._torch.compiled import trace

        return trace(_in_python, args, **options)
    result = _try_einsum(args, options)
    return _in_python(args, options) if result is None else result


# Filling in the defaults of real keywords would take a tenth of a tiny call.
einsum.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [
        inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL),
        *(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=x)
            for name, x in _DEFAULTS.items()
        ),
    ]
)


def _in_python(args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    for name in options and options.keys() - _DEFAULTS.keys():
        raise TypeError(f"einsum() got an unexpected keyword argument {name!r}")
    if len(args) < 2:
        raise EinsumError("einsum needs an equation and an operand, or an operand and its list of labels")
    has_equation = isinstance(args[0], str)
    operands = args[1:] if has_equation else args[: len(args) - 1 : 2]
    if has_equation and len(args) == 2 and isinstance(args[1], list | tuple):
        operands = tuple(args[1])
    if has_equation and (result := shortcuts.run(args[0], operands, options)) is not None:
        return result
    if sparse := sparse_library_of(operands):
        if not has_equation:
            return _in_python((from_sublists(args)[0], *operands), options)
        return contract(sparse, args[0], operands, options)
    if library_of(operands, also=args) is not ARRAYS:
        from ._torch.adapter import dispatch_tensors

        return dispatch_tensors(args, options)
    equation = args[0] if has_equation else from_sublists(args)[0]
    return dispatch(Call(ARRAYS, equation, operands, **options))


def _read(args: tuple[Any, ...], options: dict[str, Any]) -> Call | None:
    equation, operands = peek_arguments(args, may_hold_list=True) or ("", ())
    if not operands or options.keys() - _DEFAULTS.keys():
        return None
    if sparse := sparse_library_of(operands):
        return Call(sparse.dense, equation, operands, **options)
    if library_of(operands) is ARRAYS:
        return Call(ARRAYS, equation, operands, **options)
    from ._torch.adapter import read_call

    call = read_call(args)
    return call and call._replace(**options)


add_entry(globals(), "_try_einsum", lambda args, options: einsum(*args, **options), _read)


def _meet_torch() -> None:
    global is_compiling
    from ._torch import internals
    from ._torch.binding import LOADED

    if LOADED:
        from ._torch import patch  # noqa: F401  which also shows a profile the calls of our operator

        internals.hide_from_dynamo(_in_python)
    is_compiling = internals.is_dynamo_compiling
    internals.script_as_einsum(einsum)
    internals.treat_as_constant(tensordot_equation)


when_imported("torch", _meet_torch)
