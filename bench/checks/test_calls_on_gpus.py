"""Our ATen calls beside torch's, for every model shape at a GPU's size. The kernels only note their calls."""

import contextlib
import functools
from dataclasses import dataclass

import pytest
import torch

from common import each, falls_back, slow
from fasteinsum import einsum
from fasteinsum._extension import engine
from helpers import oracle
from launches import count_work
from suites import load

pytestmark = slow

PRODUCTS = ["mm", "mm.out", "bmm", "bmm.out", "addmm_", "baddbmm_"]
OTHERS = [
    "copy_",
    "mul.Tensor",
    "mul.out",
    "mul_.Tensor",
    "sum.dim_IntList",
    "sum.IntList_out",
    "add.Tensor",
    "dot",
]


@dataclass
class Trace:
    launches: int = 0
    copied_bytes: int = 0
    shortest_side: float = float("inf")
    needs_guard: bool = False

    def note_copy(self, tensor):
        self.launches += 1
        self.copied_bytes += tensor.nbytes

    def note_product(self, a, b):
        self.launches += 1
        self.shortest_side = min(self.shortest_side, *a.shape[-2:], b.shape[-1])
        for x in a, b:  # BLAS copies a matrix that is neither row-major nor column-major
            (rows, columns), (down, across) = x.shape[-2:], x.stride()[-2:]
            by_rows = (across == 1 or columns == 1) and (down >= columns or rows == 1)
            by_columns = (down == 1 or rows == 1) and (across >= rows or columns == 1)
            if not (by_rows or by_columns):
                self.note_copy(x)
        # The guards of MPS: see csrc/torch/devices/traits.cpp.
        self.needs_guard |= a.is_complex() or max(*a.shape[-2:], b.shape[-1]) > 32766


@contextlib.contextmanager
def tracing():
    trace = Trace()

    def kernel(name, *args, **keywords):
        if name in PRODUCTS:
            trace.note_product(*args[-2:] if "add" not in name else args[1:3])
        elif name == "copy_":
            trace.note_copy(args[0])
        else:
            trace.launches += 1
        if "out" in keywords or name.partition(".")[0].endswith("_"):
            return keywords.get("out", args[0])
        on_meta = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
            if torch.is_tensor(x)
            else x
            for x in args
        ]
        like = getattr(torch.ops.aten, name.partition(".")[0])(*on_meta, **keywords)
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)

    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in PRODUCTS + OTHERS:
            library.impl(name, functools.partial(kernel, name), "CPU")
        yield trace


def trace_of(function, case, backward):
    """No page of any tensor is ever touched."""
    ops = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) for x in case.operands("meta")]
    with tracing() as trace:
        result = function(case.equation, *[x.requires_grad_(backward) for x in ops])
        if backward:
            torch.autograd.grad(result, ops, torch.empty(result.shape, dtype=result.dtype))
    return trace


@each("backward", [False, pytest.param(True, marks=falls_back)], ids=["forward", "backward"])
@each("lowering", ["cuda", "mps", "xpu"])
def test_never_more_launches_more_copies_or_shorter_sides(lowering, backward, switch):
    switch(aten_on_cpu=True, lower_as=lowering)
    worse, by_us = [], 0
    for case in load("gpu_models"):
        fallbacks = engine.count_fallbacks()
        ours, theirs = (trace_of(function, case, backward) for function in (einsum, oracle))
        by_us += fallbacks == engine.count_fallbacks() and ours.launches > 0
        is_worse = (
            ours.launches > theirs.launches
            or ours.copied_bytes > theirs.copied_bytes
            or ours.shortest_side < theirs.shortest_side
        )
        if is_worse and not (lowering == "mps" and theirs.needs_guard):
            worse.append(f"{case.name} {case.equation} {case.dtype}: {ours}, and by torch {theirs}")
    assert by_us > 20 and not worse, "\n".join(worse)


def test_never_copies_more_than_torch_on_the_cpu(switch):
    switch(aten_on_cpu=True)
    for case in load("tiny") + load("reported") + load("dtypes")[:5]:
        ops = case.operands("cpu")
        ours, theirs = (count_work(lambda: function(case.equation, *ops)) for function in (einsum, oracle))
        assert ours.copied_bytes <= theirs.copied_bytes, case.name
