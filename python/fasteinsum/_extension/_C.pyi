"""csrc/torch/module.cpp. Keywords are those of fasteinsum.einsum."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch

CompressedRows = tuple[torch.Tensor, torch.Tensor]

SUITS_PROCESSOR: bool  # whether there are kernels for the instruction set that torch uses
ENTRY: object  # for _engine.set_tensor_entry

def try_torch(args: tuple[Any, ...], /) -> Any:
    """torch.einsum. None means that Python has to look at the call, and NotImplemented that torch has to."""

def einsum(equation: str, operands: tuple[torch.Tensor, ...], keywords: dict[str, Any], /) -> Any:
    """It raises for a mistake, and gives None if it cannot write `out` or apply the factors."""

def describe(
    equation: str, outlines: Sequence[object], keywords: dict[str, Any], device: str, /
) -> dict[str, Any]: ...
def semiring_step(
    equation: str, operands: Sequence[torch.Tensor], semiring: str, dtype: str, /
) -> torch.Tensor:
    """On one or two operands of any kind. The dtype is that of the whole call."""

def sparse_einsum(prepared: object, operands: tuple[Any, ...], keywords: dict[str, Any], /) -> torch.Tensor:
    """One tensor in COO or CSR may stand for its values and its indices, if it needs no gradient."""

def pattern_of_product(left: CompressedRows, right: CompressedRows, columns: int, /) -> CompressedRows: ...
def missing_values(
    patterns: Sequence[CompressedRows], values: Sequence[torch.Tensor | None], columns: int, /
) -> torch.Tensor: ...
def obstacle(operands: tuple[Any, ...], /) -> str | None:
    """Why torch has to run a call on these operands itself."""

def is_transformed(operands: Sequence[torch.Tensor], /) -> bool:
    """Whether torch.func or forward mode is at work."""

def is_traced() -> bool:
    """Whether a tracer or a dispatch mode has to see each operator that this thread calls."""

def einsum_has_rival() -> bool:
    """Whether another library has a kernel on the CPU for an operator that einsum would call."""

def override_aten(on: bool, /) -> None:
    """Takes aten::einsum and aten::tensordot on the CPU, or leaves them to torch again."""

def override_matmul(on: bool, /) -> None:
    """The same for aten::matmul and the other products."""

def takes_matmul(left: torch.Tensor, right: torch.Tensor, /) -> bool:
    """Whether that override would run the product of such operands."""

def set_planner(planner: ModuleType, /) -> None: ...
def start_tuning(choose: Callable[..., object], /) -> None:
    """From now on, planning asks choose(step, device, tf32, may_tune) for a recipe for each step on a GPU."""

def bind_step(step: object, recipe: object, device: torch.device, /) -> Callable[..., None]:
    """A function of flat (left, right, result) that runs the step by the recipe, or else through ATen."""

def end_idle_threads() -> None: ...
def attention(
    equation: str, operands: tuple[Any, ...], scale: float | None, causal: int, /
) -> torch.Tensor | None:
    """None unless our kernels can read the operands."""

def override_attention(on: bool, /) -> None: ...
def override_convolutions(on: bool, /) -> None: ...
