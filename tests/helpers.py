"""What the tests share. The oracles are numpy in double precision, and torch's own einsum."""

import math
import multiprocessing
import traceback
import types

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from common import SEED
from fasteinsum import einsum
from fasteinsum._core.description import Problem
from fasteinsum._core.dtypes import name_of
from fasteinsum._core.swap import copy_of
from fasteinsum._extension import engine
from fasteinsum._torch.adapter import TENSORS

TORCH_EINSUM = torch.einsum  # the object that __torch_function__ tables are keyed on
oracle = types.FunctionType(
    TORCH_EINSUM.__code__, TORCH_EINSUM.__globals__, "einsum"
)  # a patch leaves it alone
numpy_oracle = copy_of(np.einsum.__wrapped__)
# torch 2.16 has taken these out of torch.jit, and libraries that still need them reach for the private ones.
jit = types.SimpleNamespace(
    script=torch.jit._script.script,
    trace=torch.jit._trace.trace,
    save=torch.jit._serialization.save,
    load=torch.jit._serialization.load,
)
both_routes = pytest.mark.usefixtures("route")

f16, bf16, f32, f64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
c64, c128 = torch.complex64, torch.complex128
INTS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
INF, NAN = math.inf, math.nan
MM = "ij,jk->ik"


def rand(*shape, dtype=f64, grad=False):
    return torch.randn(shape, dtype=dtype, requires_grad=grad)


def whole(*shape, dtype=f32, top=3):
    """Small whole numbers: every order of summation gives the same bits."""
    if dtype == torch.bool:
        return torch.randint(0, 2, shape).bool()
    x = torch.randint(-top if dtype.is_signed else 0, top + 1, shape)
    if dtype.is_complex:
        x = x + 1j * torch.randint(-top, top + 1, shape)
    return x.to(dtype)


SIZE = dict(zip("bijklmhqd", (2, 3, 4, 5, 2, 3, 3, 4, 5)))


def shapes_of(eq, size=SIZE):
    return [tuple(size[c] for c in term) for term in eq.split("->")[0].split(",")]


def operands(eq, dtype=f64, grad=False):
    return [rand(*s, dtype=dtype, grad=grad) for s in shapes_of(eq)]


def warm(eq, *ops):
    """Fills the plan cache, so that an unusual call which follows could hit a plan it should not."""
    for _ in range(2):
        einsum(eq, *[t.detach() for t in ops])


def wide(t):
    return t.detach().cpu().resolve_conj().resolve_neg().to(c128 if t.is_complex() else f64)


def by_numpy(eq, *ops):
    return torch.from_numpy(np.array(np.einsum(eq, *[wide(t).numpy() for t in ops])))


def close(got, want, **kw):
    torch.testing.assert_close(got, want, equal_nan=True, **kw)


def same(got, want):
    close(got, want, rtol=0, atol=0)


def agree(scenario, **kw):
    """Run scenario(fn) with the same random numbers for both functions and compare."""
    results = []
    for fn in (einsum, oracle):
        torch.default_generator.manual_seed(SEED)
        results.append(scenario(fn))
    close(*results, **kw)


def grads(out, ops, **kw):
    """Gradients for a cotangent that is fixed and not constant."""
    g = torch.arange(1, out.numel() + 1).reshape(out.shape).sin().to(out.device, out.dtype)
    if out.is_complex():
        g = g * (1 + 2j)
    return torch.autograd.grad(out, [t for t in ops if t.requires_grad], g, **kw)


def shares_memory(x, y):
    return x.untyped_storage().data_ptr() == y.untyped_storage().data_ptr()


def in_child(body, seconds=30):
    """Run body() in a forked process, so that a crash or a hang fails one test only."""
    context = multiprocessing.get_context("fork")
    receive, send = context.Pipe(duplex=False)

    def main():
        torch.set_num_threads(1)
        try:
            body()
            send.send("ok")
        except BaseException:
            send.send(traceback.format_exc()[-4000:])

    child = context.Process(target=main)
    child.start()
    child.join(seconds)
    if child.is_alive():
        child.kill()
        child.join()
        pytest.fail(f"not finished after {seconds} s")
    assert child.exitcode == 0, f"the process died with code {child.exitcode}"
    report = receive.recv()
    assert report == "ok", report


# One equation for each kind of kernel.
KINDS = [
    "ij->i",
    "iij->j",
    "i,j->ij",
    "ij,ij->ij",
    "ij,ij->",
    "ij,j->i",
    "ij,jk->ik",
    "bij,bjk->kbi",
    "ijl,jk->ilk",
    "ij,k->i",
    "iij,jk->ik",
    "ij,jk,kl->il",
    "bi,bj,bk->ijk",
]
VIEWS = ["ij->ij", "ij->ji", "ii->i", "iji->ji"]
FEW = ["ij->i", "ij,ij->ij", "bij,bjk->kbi", "iij,jk,kl->il"]


ODD_MATRICES = {
    "transposed": lambda d: rand(4, 4, dtype=d).T,
    "offset": lambda d: rand(19, dtype=d)[3:].view(4, 4),
    "stepped": lambda d: rand(8, 12, dtype=d)[::2, 1::3],
    "rows expanded": lambda d: rand(4, dtype=d).expand(4, 4),
    "columns expanded": lambda d: rand(4, 1, dtype=d).expand(4, 4),
    "all expanded": lambda d: rand(dtype=d).expand(4, 4),
    "overlapping": lambda d: rand(7, dtype=d).unfold(0, 4, 1),
    "conj bit": lambda d: rand(4, 4, dtype=d).conj(),
    "neg bit": lambda d: torch._neg_view(rand(4, 4, dtype=d)),
    "imag of conj": lambda d: rand(4, 4, dtype=d.to_complex()).conj().imag.to(d),
    "copy on write": lambda d: torch._lazy_clone(rand(4, 4, dtype=d)),
    "parameter": lambda d: torch.nn.Parameter(rand(4, 4, dtype=d), requires_grad=False),
}


class Functions(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls.append((func, args))
        return func(*args, **(kwargs or {}))


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append(func)
        return func(*args, **(kwargs or {}))


class Wrapper(torch.Tensor):
    """A __torch_dispatch__ subclass: it claims to be on the CPU and has no data itself."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        self = cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda t: t.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, func(*args, **kwargs))


def steps_of(eq, *ops, optimize="auto", out_dtype=None, device="cpu"):
    """The engine's own account of a call. Operands may be on the meta device."""
    return (
        Problem(TENSORS, eq, TENSORS.outlines(ops), optimize, out_dtype and name_of(out_dtype), device)
        .describe()
        .steps
    )


def meta(*shape, dtype=f32):
    return torch.empty(shape, dtype=dtype, device="meta")


def takes(kernel, dtype):
    """Whether it can be forced on some product of two such operands."""
    if "matrix unit" in kernel:
        return dtype in (bf16, torch.int8, torch.uint8) and engine.has_matrix_unit()
    if kernel == "small matrices":
        return dtype.itemsize >= 4 or (
            dtype.is_floating_point and engine.machine()["instruction_set"] == "avx512"
        )
    return kernel not in ("few rows", "dot tiles") or dtype.is_floating_point or dtype.is_complex


# tests/engine/test_numbers.py and test_copies.py force the others.
PRODUCT_KERNELS = [k for k in engine.KERNELS if k not in ("convert", "saturating", "transpose", "shuffle")]
SCALING_KERNELS = [k for k in PRODUCT_KERNELS if k != "small matrices"]  # which apply alpha and beta
