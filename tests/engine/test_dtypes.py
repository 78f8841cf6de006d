"""Every dtype, and mixtures of them."""

import functools
import random

import pytest
import torch

from common import SEED, each, falls_back, slow
from fasteinsum import einsum, plan
from helpers import (
    INTS,
    KINDS,
    MM,
    VIEWS,
    agree,
    bf16,
    both_routes,
    by_numpy,
    c64,
    c128,
    close,
    f16,
    f32,
    f64,
    grads,
    operands,
    oracle,
    rand,
    same,
    shapes_of,
    warm,
    whole,
)
from random_problems import random_problem

pytestmark = both_routes


ONE_STEP = [eq for eq in KINDS + VIEWS if eq.count(",") < 2] + ["ij,i->i", "ijl,j->i", "ij,->ij"]


def same_as_torch_or_promoted(eq, ops, dtype):
    try:
        want = oracle(eq, *ops)
    except RuntimeError:
        want = by_numpy(eq, *[t.to(c128 if dtype.is_complex else f64) for t in ops])
        want = (want.long() if dtype in INTS else want).to(dtype)
    same(einsum(eq, *ops), want)


@each("dtype", [torch.bool, *INTS, f16, bf16, f32, f64, c64, c128], ids=str)
def test_every_dtype(dtype):
    """Includes that a label summed inside one operand turns bool and ints into int64."""
    for eq in ONE_STEP:
        same_as_torch_or_promoted(eq, [whole(*s, dtype=dtype, top=2) for s in shapes_of(eq)], dtype)


@each("dtype", [*INTS, f16, bf16, f32, c64], ids=str)
def test_chain_keeps_its_dtype(dtype):
    eq = "ij,jk,kl->il"
    ops = [whole(*s, dtype=dtype, top=1) for s in shapes_of(eq)]
    same(einsum(eq, *ops), by_numpy(eq, *ops).to(dtype))


@each("dtype", [torch.uint16, torch.uint64, torch.float8_e4m3fn, torch.complex32], ids=str)
@pytest.mark.filterwarnings("ignore:ComplexHalf")
@falls_back
def test_barely_supported_dtypes(dtype):
    x = torch.randint(0, 3, (3, 4)).float().to(dtype)
    for eq, ops in [("ij->ji", [x]), ("ij,ij->ij", [x, x])]:
        got = einsum(eq, *ops)
        assert got.dtype == dtype
        same(got.to(c64), oracle(eq, *ops).to(c64))


MIXED = [(f32, f64), (f16, f32), (f16, bf16), (torch.int64, f32), (torch.bool, f32), (f64, c64)]
MIXED += [(f32, c64), (torch.int32, torch.int64)]


@each("pair", MIXED + [p[::-1] for p in MIXED], ids=str)
def test_mixed_dtypes(pair):
    """torch promotes wherever it multiplies elementwise, and raises where it needs bmm."""
    for eq in [e for e in ONE_STEP if "," in e]:
        ops = [whole(*s, dtype=d, top=2) for s, d in zip(shapes_of(eq), pair)]
        warm(eq, *[whole(*t.shape) for t in ops])
        same_as_torch_or_promoted(eq, ops, torch.promote_types(*pair))


def test_zero_dim_operand_takes_full_part_in_promotion():
    assert einsum("i,->i", rand(3, dtype=f32), rand(dtype=f64)).dtype == f64  # `*` gives f32


@each("pair", [(f32, f64), (f64, c128), (f32, torch.bool)], ids=str)
def test_mixed_dtype_gradients(pair):
    ops = [whole(3, dtype=d).requires_grad_(d != torch.bool) for d in pair]
    agree(lambda fn: grads(fn("i,j->ij", *ops), ops))


def test_integers_are_exact_and_wrap():
    assert einsum("i,i", torch.tensor([2**60 + 1, 2]), torch.tensor([1, 1])).item() == 2**60 + 3
    x = torch.tensor([100, 100], dtype=torch.int8)
    same(einsum("i,i", x, torch.tensor([2, 1], dtype=torch.int8)), torch.tensor(44).to(torch.int8))
    same(einsum("i->", x), torch.tensor(200))
    same(einsum("ij->i", torch.ones(2, 300, dtype=torch.bool)), torch.tensor([300, 300]))


@each("dtype", [f16, bf16], ids=str)
@each("eq", ["j->", "ji->i", "j,j->", "ji,j->i", MM])
def test_half_precision_accumulates_in_float32(eq, dtype):
    ops = [torch.ones(s, dtype=dtype) for s in shapes_of(eq, dict(i=2, j=8192, k=3))]
    got = einsum(eq, *ops)
    same(got, torch.full(got.shape, 8192, dtype=dtype))


def test_float16_products_may_exceed_its_range():
    x, y = torch.tensor([300.0, 300.0], dtype=f16), torch.tensor([300.0, -300.0], dtype=f16)
    assert einsum("i,i", x, y).item() == 0


@each("eq, shape", [("i->", (1 << 17,)), ("ij->j", (1 << 15, 4))])
def test_long_float32_sum_does_not_drift(eq, shape):
    x = torch.full(shape, 0.1)
    close(einsum(eq, x).double(), by_numpy(eq, x), rtol=1e-5, atol=0)


def test_complex_operands_are_not_conjugated():
    z = torch.tensor([1j, 2])
    assert einsum("i,i", z, z).item() == 3


@falls_back
def test_default_dtype_and_device_are_ignored():
    a, b = operands(MM, f32)
    torch.set_default_dtype(f64)
    try:
        close(einsum(MM, a, b), a @ b)
    finally:
        torch.set_default_dtype(f32)
    with torch.device("meta"):
        got = einsum(MM, a, b)
    close(got, a @ b)


@each("other", [torch.bool, torch.int64, c64, f64, bf16], ids=str)
def test_matrix_product_promotes_where_torch_refuses(other):
    a, b = whole(9, 40).requires_grad_(), whole(40, 17, dtype=other)
    with pytest.raises(RuntimeError):
        oracle(MM, a, b)
    common = torch.promote_types(f32, other)
    want = a.to(common) @ b.to(common)
    same(einsum(MM, a.detach(), b), want.detach())
    close(grads(einsum(MM, a, b), [a]), grads(want, [a]), rtol=1e-4, atol=1e-4)


def test_masks_count_before_a_float_operand_joins():
    mask = torch.ones(3, 3, dtype=torch.bool)
    same(einsum("ij,jk,k->i", mask, mask, torch.ones(3), optimize=False), torch.full((3,), 9.0))


@each("dtype", [f16, bf16], ids=str)
def test_every_16_bit_value_converts_both_ways(dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    same(einsum("i->i", x, out_dtype=f32), x.float())
    for factor in torch.tensor([1.0, 0.37, 3.1], dtype=dtype):
        same(einsum("i,->i", x, factor), (x.float() * factor.float()).to(dtype))


def test_random_dtypes_are_torchs_or_promoted():
    rng = random.Random(SEED)
    pools = [[torch.bool], [torch.uint8], [torch.int32], [torch.bool, *INTS], [torch.int8, f32, f64, c64]]
    for _ in range(1500):
        eq, shapes, explicit, _ = random_problem(rng, 200)
        if rng.random() < 0.4:
            emptied = rng.choice([1, *(size for shape in shapes for size in shape)])
            shapes = [tuple(0 if size == emptied > 1 else size for size in shape) for shape in shapes]
        pool = rng.choice(pools)
        ops = [whole(*shape, dtype=rng.choice(pool), top=1) for shape in shapes]
        try:
            want = oracle(eq, *ops).dtype
        except RuntimeError:
            want = functools.reduce(torch.promote_types, [t.dtype for t in ops])
        got, planned = einsum(eq, *ops), plan(eq, *ops)
        assert got.dtype == planned.dtype == planned(*ops).dtype == want, (eq, shapes, [t.dtype for t in ops])
        if want == torch.bool:
            same(got, by_numpy(explicit, *ops).bool())


def test_a_bool_contraction_stays_bool():
    links = torch.eye(4, dtype=torch.bool).roll(1, 0).tril()
    same(einsum("ab,bc->a", links, links), torch.tensor([False, False, True, True]))


@slow
def test_a_bool_sum_never_wraps(route):
    x = torch.ones(1, dtype=torch.bool).expand(2**32)
    assert einsum("i,i", x, x).item() is True
    if route == "native":  # these overlap, and the other route would copy them
        y = torch.ones(2**17, dtype=torch.bool).as_strided((2**16, 2**16), (1, 1))
        assert einsum("ij,ij", y, y).item() is True


def test_repeated_terms_are_counted_exactly():
    n = 2**29 + 1
    assert einsum("ij->", torch.tensor(3).expand(n, n)).item() == 3 * n * n
    assert einsum("ij,kl->", *[torch.tensor(1).expand(n, n)] * 2).item() == (n**4 + 2**63) % 2**64 - 2**63
    assert einsum("ij,kl->", *[torch.tensor(1.0, dtype=f64).expand(n, n)] * 2).item() == pytest.approx(n**4)


@each("narrow, wider", [(f16, f32), (bf16, f32), (f16, f64), (f32, c64), (c64, c128)], ids=str)
@each("eq", [MM, "ij,ij->ij", "ij,kl->i"])
def test_a_lazy_negation_survives_widening(eq, narrow, wider):
    a, b = torch._neg_view(whole(16, 16, dtype=narrow)), whole(16, 16, dtype=wider)
    want = by_numpy(eq, a, b).to(wider)
    same(einsum(eq, a, b), want)
    same(einsum(eq, a, b.to(narrow) if not b.is_complex() or a.is_complex() else b, out_dtype=wider), want)
