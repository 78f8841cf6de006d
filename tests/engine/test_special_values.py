"""NaN, infinities, signed zeros and subnormals."""

import itertools
import sys

import pytest
import torch

from common import each
from fasteinsum import einsum
from helpers import INF, MM, NAN, bf16, both_routes, by_numpy, f32, f64, operands, same, shapes_of

pytestmark = both_routes


@pytest.fixture
def _without_onednn():
    """Where oneDNN emulates bfloat16 (Skylake), torch's own `mm` can turn an inf into NaN."""
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        yield


@pytest.mark.usefixtures("_without_onednn")
@each("dtype", [f32, f64, bf16], ids=str)
@each("n", [3, 17, 67])
@each("eq", [MM, "ij,kj->ik", "ji,jk->ki", "ij,j->i", "ji,j->i", "ij,ij->i", "i,j->ij"])
def test_nan_and_inf_reach_exactly_the_right_outputs(eq, n, dtype):
    """Fails for kernels that skip zeros, and for those that multiply inf by their padding."""
    shapes = shapes_of(eq, dict(i=n, j=n + 2, k=n + 1))
    for side, at, (special, rest) in itertools.product((0, 1), (0, -1), [(INF, 1.0), (INF, 0.0), (NAN, 0.0)]):
        ops = [torch.full(s, rest, dtype=dtype) for s in shapes]
        ops[side].fill_(1).view(-1)[at] = special
        same(einsum(eq, *ops), by_numpy(eq, *ops).to(dtype))


def test_nan_off_the_diagonal_is_not_read():
    x = torch.full((3, 3), NAN).fill_diagonal_(2).requires_grad_()
    out = einsum("ii,i->", x, torch.tensor([1.0, 2, 3]))
    assert out.item() == 12
    same(torch.autograd.grad(out, x, torch.tensor(INF))[0], torch.full((3,), INF).diag())


def test_empty_sum_is_zero_whatever_the_memory_held():
    for _ in range(5):
        torch.full((9, 7), NAN)
        same(einsum(MM, torch.ones(9, 0), torch.ones(0, 7)), torch.zeros(9, 7))


def test_subnormals_survive():
    x = torch.tensor([5, 9], dtype=torch.int32).view(f32)  # bit patterns: immune to flushing
    assert einsum("i,i", x, torch.ones(2)).view(torch.int32).item() == 14
    assert sys.float_info.min / 2 > 0, "the process now flushes subnormals (-ffast-math?)"


@each("eq", ["i,j->ij", "ij,ij->ij", "bij,j->bij"])
def test_plain_products_are_correctly_rounded(eq):
    ops = operands(eq, f32)
    same(einsum(eq, *ops), by_numpy(eq, *ops).float())


def test_product_keeps_negative_zero():
    assert einsum("i,j->ij", -torch.ones(3), torch.zeros(4)).signbit().all()
