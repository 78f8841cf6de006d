"""csrc/arrays/module.cpp. Keywords are those of fasteinsum.einsum, and dtypes go by their names."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypedDict

COSTS: dict[str, float]  # the rough ones of csrc/cpu/costs.h
KERNELS: list[str]
ITEM_BYTES: dict[str, int]
INDEX_OUT_OF_RANGE: str
NO_LIMIT: int
UNASKED_BYTES: int  # of intermediates, that a call may take beyond what the original would
SUITS_PROCESSOR: bool  # if not, running a kernel would crash

class Notes(TypedDict):
    has_run: bool  # the call itself, and not only products within the original's run of it
    kernels: list[str]
    misses: int
    fallback: str  # why the original ran the call, if it did

class Machine(TypedDict):
    instruction_set: str
    l1: int  # the bytes of each cache that blocking assumes
    l2: int
    l3: int

def try_einsum(args: tuple[Any, ...], keywords: dict[str, Any], /) -> Any:
    """The whole of an ordinary call, on tensors too. None means that Python has to look at it."""

def try_numpy(args: tuple[Any, ...], out: object, optimize: object, keywords: dict[str, Any], /) -> Any:
    """numpy.einsum. None means that the original has to run the call, as for the next two."""

def set_pairs_add_to_zero(they_do: bool, /) -> None: ...
def try_cotengra_tensordot(a: object, b: object, axes: object, /) -> Any: ...
def try_own_tensordot(a: object, b: object, axes: object, /) -> Any: ...
def try_tensordot(a: object, b: object, axes: object, /) -> Any: ...
def try_cotengra(args: tuple[Any, ...], keywords: dict[str, Any], threads: int, /) -> Any: ...
def try_pyscf(args: tuple[Any, ...], keywords: dict[str, Any], threads: int, /) -> Any: ...
def try_kron(a: object, b: object, original: object, /) -> Any: ...
def hook_products(on: bool, /) -> list[str]:
    """Takes NumPy's matmul, dot and their kin, or gives them back. Returns those that it cannot take."""

def stand_aside(on: bool, /) -> bool:
    """While on, this thread's products are the original's own. Returns the old setting."""

def einsum(equation: str, operands: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """On arrays. It raises for a mistake, and gives None if it cannot write `out` or apply the factors.

    NotImplemented means that a step has left the range of the dtype.
    """

def describe(equation: str, outlines: Sequence[object], keywords: dict[str, Any], /) -> dict[str, Any]:
    """Plans for arrays, without running. It gives the fields of _core.description.Description."""

def prepare(equation: str, shapes: Sequence[Sequence[int]], keywords: dict[str, Any], /) -> object:
    """What a Plan keeps as `_prepared`."""

def prepare_sparse(
    terms: Sequence[Sequence[int]],
    output: Sequence[int],
    patterns: Sequence[tuple[int, Sequence[int], Sequence[int], bool, int]],
    is_one_step: bool,
    /,
) -> object:
    """The fields of a SparseExpression, in csrc/core/pass.h."""

def sparse_einsum(prepared: object, operands: tuple[Any, ...], keywords: dict[str, Any], /) -> Any: ...

UNDERFLOW: int

def take_float_faults() -> int:
    """The flags for overflow, underflow and invalid that this thread and its kernels have raised since."""

def room_for(entries: int, has_memory_limit: bool, /) -> int:
    """The count of entries that a plan of several steps is made for."""

def speed_up_calls(plan_class: type, /) -> None:
    """Calling an instance then tries its `_prepared` call before __call__."""

def tensordot_equation(left_rank: int, right_rank: int, axes: object, /) -> str | None: ...
def bind_sizes(
    terms: Sequence[Sequence[int]], label_count: int, shapes: Sequence[Sequence[int]], /
) -> list[int] | tuple[int, int]:
    """Each label's size, or else the operand and the axis at which they first disagree."""

def symbol(label: int, /) -> str: ...
def promoted(first: str, second: str, /) -> str: ...
def set_tensor_entry(entry: object, /) -> None: ...
def set_planner(planner: ModuleType, /) -> None: ...
def set_patch_limit(limit: int, /) -> None: ...

class Progress:
    cycles: int  # of the work that is done, by the cost model

def count_progress_in(progress: Progress | None, /) -> None:
    """For this thread's calls. The caller must keep it alive."""

def set_observer(observe: Callable[..., None] | None, /) -> None:
    """Calls that Python does not see go to observe(library, equation, operands, run, original)."""

def open_notes() -> None:
    """While a profile is open, starts to note what this thread's calls do."""

def close_notes() -> Notes: ...
def note_fallback(reason: str, /) -> None: ...
def count_fallbacks() -> int:
    """How many calls the original has had to run, in C++ and in Python."""

def set_switches(
    aten_on_cpu: bool,
    kernel: str | None = None,
    lower_as: str | None = None,
    aten_leads: bool = False,
    takes_every_matmul: bool = False,
    processor: Machine | None = None,
    borrows_blas_threads: bool = True,
) -> None:
    """Chooses the route. Tests can force a CPU kernel, which runs or raises, or another device's lowering.

    Plans for another `processor` can be described, but must not run.
    """

def poison_new_tensors(on: bool, /) -> None: ...
def cache_clear() -> None: ...
def cache_info() -> dict[str, int]: ...
def host_threads() -> int: ...
def thread_count() -> int:
    """For a call on arrays."""

def has_matrix_unit() -> bool: ...
def machine() -> Machine: ...
def attention(equation: str, operands: tuple[Any, ...], scale: float | None, causal: int, /) -> Any: ...
def attention_role(terms: Sequence[Sequence[int]], rank: int, label: int, /) -> int: ...
def describe_attention(
    equation: str, outlines: Sequence[object], causal: int, threads: int, /
) -> dict[str, Any]: ...
