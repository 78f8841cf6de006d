"""Operands other than two like floats."""

import itertools

import numpy as np
import pytest
import torch

from common import each
from fasteinsum import einsum
from helpers import MM, by_numpy, c64, c128, f32, f64, meta, same, shapes_of, steps_of, whole

SIZES = [(16, 16, 16), (33, 1037, 50), (130, 77, 131), (40, 20_000, 40)]


@pytest.fixture(autouse=True)
def _native(switch):
    switch(aten_on_cpu=False)


@each("dtype", ["uint8", "int8", "int16", "uint16"])
@each("i, j, k", SIZES)
def test_narrow_integers_over_their_whole_range(i, j, k, dtype):
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    a, b = (rng.integers(limits.min, limits.max, shape, dtype, endpoint=True) for shape in [(i, j), (j, k)])
    a[0], b[:, 0] = limits.min, limits.min
    want = a.astype("i8") @ b
    for x, y in (a, b), (np.asfortranarray(a), np.asfortranarray(b)):
        assert np.array_equal(einsum(MM, x, y, out_dtype="int32"), want.astype("i4"))
        assert np.array_equal(einsum(MM, x, y), want.astype(dtype))


@each("i, j, k", SIZES)
def test_one_true_term_anywhere_is_enough(i, j, k):
    a, b = (torch.rand(shape) < j**-0.5 for shape in [(i, j), (j, k)])
    same(einsum(MM, a, b), a.float() @ b.float() > 0)
    assert einsum(MM, a | True, b | True).all()


@each("left_bits, right_bits", [(3, 3), (20, 21), (21, 21), (22, 22), (26, 26), (40, 1), (62, 62)])
@each("i, j, k", [*SIZES[1:3], (900, 512, 30)])
def test_int64_is_exact_at_any_magnitude(i, j, k, left_bits, right_bits):
    a, b = torch.randint(1 << left_bits, (i, j)) | 1, -(torch.randint(1 << right_bits, (j, k)) | 1)
    a[0], b[:, 0] = (1 << left_bits) - 1, -(1 << right_bits)
    same(einsum(MM, a, b), a @ b)
    a[i // 2, j // 2] = -(1 << 63)  # so that only one block leaves the doubles
    same(einsum(MM, a, b), a @ b)
    same(einsum(MM, a, b, out=torch.ones(k, i).long().T, alpha=3, beta=-2), 3 * (a @ b) - 2)


@each("real, complex_", [(f32, c64), (f64, c128), (f32, c128), (f64, c64)], ids=str)
@each("eq", [MM, "ij,kj->ki", "bij,bjk->bik", "ij,j->i", "ij,ij->ij", "ij,ij->", "ij,jk,kl->il"])
def test_real_times_complex(eq, real, complex_):
    shapes = shapes_of(eq, dict(b=3, i=70, j=45, k=37, l=20))
    for which, conjugated, alpha in itertools.product(range(2), [False, True], [1, 1j]):
        ops = [whole(*shape, dtype=complex_ if n == which else real) for n, shape in enumerate(shapes)]
        ops[which] = ops[which].conj() if conjugated else ops[which]
        got = einsum(eq, *ops, alpha=alpha)
        same(got, (alpha * by_numpy(eq, *ops)).to(got.dtype))


def test_real_times_complex_takes_two_products_and_no_conversion():
    # Too thin for BLAS to repay a conversion, which on a large square it does against the portable kernels.
    (step,) = steps_of(MM, meta(300, 300, dtype=f64), meta(300, 8, dtype=c128))
    assert step.flops == 2 * 2 * 300 * 300 * 8


def test_int8_is_widened_while_it_is_packed():
    assert len(steps_of(MM, *[meta(300, 300, dtype=torch.int8)] * 2, out_dtype=torch.int32)) == 1


@each(
    "source", ["bool", "uint8", "int8", "uint16", "int16", "uint32", "int64", "uint64", "float16", "float32"]
)
def test_conversions(source, switch):
    switch(aten_on_cpu=False, kernel="convert")
    x = np.random.default_rng(0).integers(-(2**63), 2**63, (9, 5001)).astype("i1" if "f" in source else "i8")
    x = x.astype(source)
    for view, target in itertools.product(
        [x, x.T, x[:, ::-2]], ["int64", "float32", "float64", "complex128"]
    ):
        if source != target and np.can_cast(source, target):
            assert np.array_equal(einsum("ij->ij", view, out_dtype=target), view.astype(target))


@each("dtype, wide", [(torch.bfloat16, f32), (torch.int8, torch.int32)], ids=str)
@each("rows", [5, 18, 70, 300])
@each("terms", [36, 66, 2100])
@each("is_transposed", [False, True])
def test_terms_that_share_a_word_in_memory(is_transposed, terms, rows, dtype, wide):
    # Rows that begin at odd elements, with other numbers beside them.
    most = 9 if dtype.is_floating_point else 128
    numbers = lambda m, n: torch.randint(-most, most, (m, n + 3)).to(dtype)[:, 1:-2]
    a, b = numbers(rows, terms), numbers(101, terms).T if is_transposed else numbers(terms, 101)
    want = a.double() @ b.double()
    assert einsum(MM, a, b, out_dtype=wide).double().equal(want)
    assert einsum(MM, a, b, out=torch.empty(101, rows, dtype=wide).T, out_dtype=wide).double().equal(want)
