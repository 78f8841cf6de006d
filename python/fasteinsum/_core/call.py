"""The record of one call, and the adapter through which it reaches its operands' library."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from .description import Outline, Planner
from .equation import EinsumError, Shape, Shapes, error


class Library(Planner, Protocol):
    """What differs between tensors and arrays. Below, an array is either."""

    name: str

    def checked(self, call: Call) -> Call:
        """Checks the operands, `out` and `out_dtype`, and turns the last into a name."""

    def shape_of(self, array: Any) -> Shape: ...
    def device_of(self, array: Any) -> str: ...
    def outlines(self, operands: Sequence[Any]) -> tuple[Outline, ...]: ...
    def result_dtype(self, call: Call) -> str: ...

    def obstacle(self, call: Call) -> str | None:
        """Why the engine cannot run the call."""

    def obstacle_to_limit(self, call: Call) -> str | None:
        """The same for a call with a memory limit, which the original could not keep."""

    def on_engine(self, call: Call) -> Any:
        """None if the engine cannot write `out` or apply the factors itself."""

    def by_original(self, call: Call, obstacle: str) -> Any: ...
    def converted(self, array: Any, dtype: str) -> Any: ...
    def times(self, array: Any, factor: complex) -> Any: ...
    def spread(self, result: Any, axes: Sequence[int], zero: float) -> Any:
        """Puts the result on a diagonal, so that its axis axes[n] becomes axis n."""

    def prepare_out(self, call: Call, result: Any) -> None:
        """Raises unless `out` can take the result."""

    def store(self, out: Any, result: Any) -> None:
        """The two may overlap."""

    def stopwatch(self, call: Call) -> Stopwatch: ...


class Trial(NamedTuple):
    """A run of the original, beside ours."""

    result: Any
    seconds: float
    backward_seconds: float = 0


class Stopwatch(Protocol):
    """Times one call for a profile. It is made just before the call."""

    now: Callable[[], float]  # the time, once the device has done what it was given

    def watch_backward(self, result: Any, report: Callable[[float, bool], None]) -> None:
        """Reports each run of a node that was made for the result, and whether it runs first."""

    def try_original(self) -> Trial | None:
        """Runs the call as the unpatched library would have, and leaves no trace in the program."""

    def largest(self, values: Any) -> float: ...
    def where(self, condition: Any, values: Any) -> Any:
        """The values, and elsewhere 0."""


class Call(NamedTuple):
    library: Library
    equation: str
    operands: tuple[Any, ...]
    optimize: Any = "auto"
    out: Any = None
    out_dtype: Any = None
    memory_limit: int | str | None = None
    alpha: Any = 1
    beta: Any = 0
    semiring: str | None = None
    progress: bool = False
    dense: bool = False  # even if the result could lie on a sparse operand's pattern
    original: Callable[..., Any] | None = None  # of the operands: what the patch stands in for, without `out`

    @property
    def shapes(self) -> Shapes:
        return tuple(map(self.library.shape_of, self.operands))

    @property
    def has_options(self) -> bool:
        """Other than `out`, `alpha` and `beta`."""
        is_automatic = isinstance(self.optimize, str) and self.optimize == "auto"
        return not (
            is_automatic and self.out_dtype is None and self.memory_limit is None and self.semiring is None
        )

    @property
    def is_scaled(self) -> bool:
        return bool(self.alpha != 1 or self.beta != 0)

    @property
    def keywords(self) -> dict[str, Any]:
        """Those that the engine reads."""
        return {
            name: getattr(self, name)
            for name in ("optimize", "out", "out_dtype", "alpha", "beta", "semiring", "memory_limit")
        }

    def error(self, fault: str) -> EinsumError:
        return error(fault, self.equation, self.shapes)
