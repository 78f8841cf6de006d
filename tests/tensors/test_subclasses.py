"""Subclasses, modes and other kinds of tensor get torch's own behaviour."""

import re

import pytest
import torch

from common import each, falls_back
from fasteinsum import einsum
from helpers import (
    FEW,
    MM,
    TORCH_EINSUM,
    Functions,
    Wrapper,
    by_numpy,
    close,
    f32,
    f64,
    operands,
    oracle,
    rand,
    warm,
)


class Tagged(torch.Tensor):
    pass


class Duck:
    """Not a tensor. Knows one function, in a table made before any patching."""

    table = {TORCH_EINSUM: lambda *args: args}

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return cls.table[func](*args, **(kwargs or {})) if func in cls.table else NotImplemented


FORMS = {
    "varargs": lambda a, b: einsum("AB,BC->AC", a, b),
    "list": lambda a, b: einsum("AB,BC->AC", [a, b]),
    "sublist": lambda a, b: einsum(a, [0, 1], b, [1, 2], [0, 2]),
}


@falls_back
@each("form", FORMS)
def test_subclass_is_preserved(form):
    a, b = operands(MM)
    FORMS[form](a, b)
    got = FORMS[form](a, b.as_subclass(Tagged))
    assert type(got) is Tagged
    close(got.as_subclass(torch.Tensor), a @ b)


@falls_back
@each("form", FORMS)
def test_torch_function_gets_torch_einsum_and_flat_arguments(form):
    a, duck = rand(2, 3), Duck()
    eq, first, second = FORMS[form](a, duck)
    assert eq == "AB,BC->AC" and first is a and second is duck


@falls_back
def test_torch_function_runs_before_any_validation():
    duck = Duck()
    assert einsum("batch dim -> dim!", duck, 3, None) == ("batch dim -> dim!", duck, 3, None)


@falls_back
@each("form", FORMS)
def test_function_mode_sees_one_call_to_torch_einsum(form):
    a, b = operands(MM)
    FORMS[form](a, b)
    with Functions() as mode:
        got = FORMS[form](a, b)
    assert [(func, args[0]) for func, args in mode.calls] == [(TORCH_EINSUM, "AB,BC->AC")]
    close(got, a @ b)


@falls_back
@each("eq", FEW)
def test_dispatch_subclass(eq):
    ops = operands(eq)
    warm(eq, *ops)
    got = einsum(eq, *ops[:-1], Wrapper(ops[-1]))
    assert type(got) is Wrapper
    close(got.inner, by_numpy(eq, *ops))


@falls_back
@each("part", ["forward", "inference", "backward"])
def test_flop_counter(part):
    from torch.utils.flop_counter import FlopCounterMode

    a, b = operands(MM, grad=True)
    out = einsum(MM, a, b)
    with torch.inference_mode(part == "inference"), FlopCounterMode(display=False) as counter:
        out.sum().backward() if part == "backward" else einsum(MM, a, b)
    assert counter.get_total_flops() == 2 * 3 * 4 * 5 * (2 if part == "backward" else 1)


@falls_back
@each("eq", FEW + ["ii->i"])
def test_meta_and_fake_tensors(eq):
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

    ops = operands(eq, grad=True)
    want = einsum(eq, *ops)
    meta = [t.detach().to("meta").requires_grad_() for t in ops]
    got = einsum(eq, *meta)
    assert (got.is_meta, got.shape, got.dtype) == (True, want.shape, f64)
    assert [g.shape for g in torch.autograd.grad(got.sum(), meta)] == [t.shape for t in ops]
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fakes = [mode.from_tensor(t) for t in ops]
        results = [einsum(eq, *fakes), einsum(eq, *ops)]
    for got in results + [einsum(eq, *fakes)]:
        assert (type(got), got.shape, got.dtype) == (FakeTensor, want.shape, f64)


@each("eq", ["ij->ji", "ij->i", "ij,ij->ij"])
def test_sparse_coo_where_torch_supports_it(eq):
    ops = operands(eq)
    warm(eq, *ops)
    got = einsum(eq, ops[0].to_sparse(), *ops[1:])
    assert got.is_sparse == (eq != "ij->i")
    close(got.to_dense(), by_numpy(eq, *ops))


@falls_back
@each("kind", ["mkldnn", "nested", "jagged"])
@pytest.mark.filterwarnings("ignore:.*(beta state|prototype stage)")
def test_unsupported_layout_raises_or_is_right(kind):
    a, b = operands(MM, f32)
    warm(MM, a, b)
    odd = {
        "mkldnn": a.to_mkldnn,
        "nested": lambda: torch.nested.nested_tensor([a, a[:2]]),
        "jagged": lambda: torch.nested.nested_tensor([a, a[:2]], layout=torch.jagged),
    }[kind]()
    try:
        oracle("...j,jk->...k", odd, b)
    except RuntimeError as theirs:
        with pytest.raises(type(theirs), match=re.escape(str(theirs)[:80])):
            einsum("...j,jk->...k", odd, b)
        return
    got = einsum("...j,jk->...k", odd, b)
    close(got.unbind()[0] if got.is_nested else got.to_dense(), a @ b)


def test_dtensor():
    import torch.distributed as dist
    from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())  # no sockets
    try:
        mesh = init_device_mesh("cpu", (2,))
        a, b = operands(MM)
        spread = DTensor.from_local
        got = einsum(MM, spread(a, mesh, [Shard(0)]), spread(b, mesh, [Replicate()]))
        assert got.placements == (Shard(0),) and got.shape == (6, 5)
        close(got.to_local(), a @ b)
    finally:
        dist.destroy_process_group()
