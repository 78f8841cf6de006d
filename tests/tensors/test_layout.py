"""Which results are views, and the strides of the others."""

import itertools

import numpy as np
import torch

from common import each
from fasteinsum import einsum
from helpers import (
    KINDS,
    MM,
    ODD_MATRICES,
    VIEWS,
    both_routes,
    by_numpy,
    c128,
    close,
    f32,
    operands,
    oracle,
    rand,
    same,
    shapes_of,
    shares_memory,
)

pytestmark = both_routes


@each("eq", VIEWS + ["ji", "...", "i...->...i", "...j->j..."])
def test_one_operand_without_a_sum_is_a_writable_view(eq):
    x = rand(3, 3, 3) if eq.startswith("iji") else rand(3, 3)
    twin = x.clone()
    got, want = einsum(eq, x), oracle(eq, twin)
    assert got is not x and got._base is x and got.stride() == want.stride()
    got.fill_(7), want.fill_(7)
    same(x, twin)
    assert x._version == twin._version


def test_view_of_a_lazy_conjugate_still_aliases():
    z = rand(2, 3, dtype=c128)
    got = einsum("ij->ji", z.conj())
    assert shares_memory(got, z)
    same(got, z.mH)


@each(
    "eq, shapes",
    [(eq, shapes_of(eq)) for eq in KINDS]
    + [("ij->i", [(3, 1)]), ("ii", [(1, 1)]), ("i,->i", [(3,), ()]), (MM, [(3, 1), (1, 1)])],
)
def test_every_other_result_owns_fresh_memory(eq, shapes):
    ops = [torch.ones(s) for s in shapes]
    first, second = einsum(eq, *ops), einsum(eq, *ops)
    assert not any(shares_memory(first, t) for t in [second, *ops])
    assert first.untyped_storage().nbytes() == 4 * first.numel()  # torch.save writes all of it
    assert all(t._version == 0 for t in ops)


@each("eq", ["ij,j->i", "ij,ij->ij", "i,j->ij", MM])
def test_result_from_lazy_conjugates_converts_to_numpy(eq):
    ops = [t.conj() for t in operands(eq, c128)]
    np.testing.assert_allclose(einsum(eq, *ops).numpy(), by_numpy(eq, *ops).numpy())


def test_result_from_expanded_operands_is_writable():
    x, w = rand(4).expand(3, 4), rand(4, 5)
    for eq, ops in [(MM, (x, w)), ("ij,ij->ij", (x, x)), ("ij->i", (x,))]:
        want = by_numpy(eq, *ops)
        noise = rand(*want.shape)
        close(einsum(eq, *ops).add_(noise), want + noise)


def test_result_can_be_resized():
    a, b = operands(MM)
    close(einsum(MM, a, b).resize_(1000)[:15], (a @ b).flatten())


def layout_cases():
    for inputs, kept in [
        ("ij,jk", "ik"),
        ("bij,bjk", "bik"),
        ("bij,jk", "bik"),
        ("bqhd,bkhd", "bhqk"),
        ("bhqk,bkhd", "bhqd"),
        ("bij,j", "bij"),
        ("bi,bj", "bij"),
        ("bijk", "bik"),
        ("bij,jk,kl", "bil"),
    ]:
        for out, flipped in itertools.product(itertools.permutations(kept), (False, True)):
            eq = inputs + "->" + "".join(out)
            ops = operands(eq, f32)
            if flipped:
                ops[0] = ops[0].transpose(0, -1).contiguous().transpose(0, -1)
            yield eq, ops


def test_contiguous_whenever_torch_is():
    seen = 0
    for eq, ops in layout_cases():
        if oracle(eq, *ops).is_contiguous():
            seen += 1
            assert einsum(eq, *ops).is_contiguous(), (eq, [t.stride() for t in ops])
    assert seen > 20


def test_many_operands_with_an_empty_sum_give_a_contiguous_result():
    assert einsum("TSwR,cT,ST", rand(6, 0, 4, 63), rand(11, 6), rand(0, 6)).is_contiguous()


def test_same_strides_as_torch():
    """einsum(...).transpose(1, 2).view(...) can rely on a result that is NOT contiguous."""
    for eq, ops in layout_cases():
        if len(ops) < 3:
            assert einsum(eq, *ops).stride() == oracle(eq, *ops).stride(), eq


@each("lazy", [torch.conj, torch._neg_view])
def test_strides_follow_the_copy_that_torch_makes_of_a_lazy_operand(lazy):
    row = rand(1, 4, dtype=c128).expand(5, 4)
    ops = [lazy(row), rand(4, 5, dtype=c128).T]
    assert oracle("ij,ij->ij", *ops).stride() != oracle("ij,ij->ij", row, ops[1]).stride()
    assert einsum("ij,ij->ij", *ops).stride() == oracle("ij,ij->ij", *ops).stride()


def test_scaling_keeps_channels_last():
    x = rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    assert einsum("bchw,c->bchw", x, rand(3)).is_contiguous(memory_format=torch.channels_last)


@each("dtype", [f32, c128], ids=str)
@each("name", ODD_MATRICES)
def test_unusual_operand_after_an_ordinary_one(name, dtype):
    x, odd = rand(4, 4, dtype=dtype), ODD_MATRICES[name](dtype)
    for eq in [MM, "ij,ij->ij", "ij,ji->", "ii,ij->j"]:
        for ops in [(x, x), (odd, x), (x, odd), (odd, odd)]:
            got = einsum(eq, *ops)
            assert type(got) is torch.Tensor
            close(got, by_numpy(eq, *ops).to(dtype))
    close(einsum("ij->j", odd), by_numpy("ij->j", odd).to(dtype))
