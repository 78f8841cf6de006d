from collections.abc import Callable, Sequence
from typing import Any, TypedDict

import torch

KERNELS: list[str]
SUITS_PROCESSOR: bool  # if not, running a kernel would crash

class Description(TypedDict):
    # Terms, and then the fields of _report.description.Step from `kernel` on, without `flops`.
    steps: list[tuple[Any, ...]]
    path: list[list[int]]
    strides: list[int]
    dtype: torch.dtype
    is_view: bool

def try_einsum(args: tuple[Any, ...], optimize: object, /) -> Any:
    """The whole of an ordinary call. None means that Python has to look at it."""

def try_tensors(args: tuple[Any, ...], optimize: object, /) -> torch.Tensor | None:
    """The same, without arrays."""

def try_into(args: tuple[Any, ...], optimize: object, out: object, alpha: object, beta: object, /) -> Any:
    """The same, if the factors are real and the result can go straight to a floating-point `out`."""

def try_numpy(args: tuple[Any, ...], out: object, layout: int, most_threads: int, /) -> Any:
    """The same for arrays alone, if NumPy reads the call as we do. _numpy/arrays.py names the layouts."""

def einsum_arrays(
    equation: str,
    operands: tuple[Any, ...],
    optimize: object,
    out: object,
    layout: int,
    most_threads: int,
    scaling: tuple[complex, complex] | None,
    /,
) -> Any:
    """None if the kernels cannot read an operand as it is, or cannot write `out`."""

def einsum(
    equation: str,
    operands: tuple[torch.Tensor, ...],
    optimize: object,
    out_dtype: torch.dtype | None,
    out: torch.Tensor | None,
    scaling: tuple[complex, complex] | None = None,
    semiring: int = 0,
) -> torch.Tensor:
    """Runs plain operands. Returns `out` if it could write there, and else a new tensor, without beta."""

def best_terms(left: torch.Tensor, right: torch.Tensor, /) -> torch.Tensor:
    """For batches of matrices, the first k that makes left[i, k] + right[k, j] greatest."""

def describe(
    equation: str,
    operands: Sequence[torch.Tensor],
    optimize: object,
    out_dtype: torch.dtype | None,
    device: str,
    /,
) -> Description:
    """Plans without running. The operands may be on the meta device."""

def obstacle(operands: tuple[Any, ...], /) -> str | None:
    """Why torch has to run a call on these operands itself."""

def may_write_into(out: object, operands: Sequence[torch.Tensor], /) -> bool:
    """Whether it is a plain tensor that shares no memory with the operands, nor among its own elements."""

def divert(observe: Callable[..., None] | None, /) -> None:
    """Makes the try_ functions leave every call to Python, and torch's dispatcher run each through this."""

def is_transformed(operands: Sequence[torch.Tensor], /) -> bool:
    """Whether torch.func or forward mode is at work."""

def override_aten(on: bool, /) -> None:
    """Takes aten::einsum and aten::tensordot on the CPU, or gives them back."""

def stand_aside(on: bool, /) -> None:
    """While on, those two operators are torch's own in this thread."""

def is_spelled_for_numpy(equation: str, /) -> bool: ...
def runs_natively(device: str, /) -> bool: ...
def set_planner(
    consult: Callable[..., object], error: type[Exception], flag_scopes: tuple[dict[str, Any], ...], /
) -> None:
    """Takes _planner.consult, EinsumError, and the dicts that hold torch.backends.opt_einsum's flags."""

def set_switches(
    aten_on_cpu: bool,
    kernel: str | None = None,
    lower_as: str | None = None,
    aten_leads: bool = False,
    processor: tuple[str, int, int, int] | None = None,
) -> None:
    """Chooses the route. Tests can force a CPU kernel, which runs or raises, or another device's lowering.

    Plans for another `processor`, as `machine` gives it, can be described but must not run.
    """

def pause_page_reuse(paused: bool, /) -> bool:
    """Whether this thread's large tensors go straight back to the system. Returns the old setting."""

def poison_new_tensors(on: bool, /) -> None: ...
def start_tuning(choose: Callable[..., object], /) -> None:
    """From now on, planning asks choose(step, device, tf32, may_tune) for a recipe for each step on a GPU."""

def bind_step(step: object, recipe: object, device: torch.device, /) -> Callable[..., None]:
    """A function of flat (left, right, result) that runs the step by the recipe, or else through ATen."""

def end_idle_threads() -> None: ...
def cache_clear() -> None: ...
def cache_info() -> tuple[int, int, int, int]: ...
def machine() -> tuple[str, int, int, int]:
    """The instruction set in use, and the bytes of L1, L2 and L3 that blocking assumes."""
