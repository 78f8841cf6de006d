"""Autocast on the CPU."""

import torch

from common import each
from fasteinsum import einsum
from helpers import (
    MM,
    bf16,
    both_routes,
    by_numpy,
    c64,
    close,
    f16,
    f32,
    f64,
    operands,
    oracle,
    same,
    shapes_of,
    warm,
    whole,
)

pytestmark = both_routes


@each("low", [bf16, f16], ids=str)
@each(
    "eq, lowered",
    [(e, True) for e in [MM, "ij,ij->i", "i,i->", "bij,bjk->kbi", "ij,jk,kl->il"]]
    + [(e, False) for e in ["ij,ij->ij", "i,j->ij", "ij->i", "ij->ji", "ii->", "ij,i->i"]],
)
def test_cpu_autocast_lowers_only_real_contractions(eq, lowered, low):
    ops = [whole(*s, top=1).requires_grad_() for s in shapes_of(eq)]
    warm(eq, *ops)
    want = by_numpy(eq, *ops)
    with torch.autocast("cpu", dtype=low):
        got, untracked = einsum(eq, *ops), einsum(eq, *[t.detach() for t in ops])
    same([got, untracked], [want.to(low if lowered else f32)] * 2)
    same(torch.autograd.grad(got.sum(), ops), torch.autograd.grad(oracle(eq, *ops).sum(), ops))
    same(einsum(eq, *ops), want.float())


@each("pair", [(f32, bf16), (f16, f32), (f64, f64), (c64, c64), (torch.int64,) * 2], ids=str)
def test_autocast_with_other_dtypes(pair):
    a, b = whole(3, 4, dtype=pair[0]), whole(4, 5, dtype=pair[1])
    with torch.autocast("cpu"):
        same(einsum(MM, a, b), oracle(MM, a, b))


def test_autocast_disabled_inside_autocast():
    a, b = operands(MM, f32)
    with torch.autocast("cpu"), torch.autocast("cpu", enabled=False):
        got = einsum(MM, a, b)
    close(got, a @ b)
