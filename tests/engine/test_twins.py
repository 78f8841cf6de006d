"""One tensor given twice: its sums are taken once, and half of a symmetric product is computed."""

import numpy as np
import pytest
import torch

from common import each
from fasteinsum import einsum
from fasteinsum._extension import engine
from helpers import bf16, c64, c128, close, f32, f64, grads, oracle, rand, same, steps_of, whole


@pytest.fixture(autouse=True)
def _native(switch):
    switch(aten_on_cpu=False)
    engine.poison_new_tensors(True)
    yield
    engine.poison_new_tensors(False)


def kernels(eq, *ops):
    return [step.kernel for step in steps_of(eq, *ops)]


@each("count", [1, 2, 7])
@each("dtype", [f32, f64, c64, c128, torch.int32, torch.int8])
@each(
    "eq, shape",
    [
        ("ij,kj->ik", (301, 700)),
        ("ij,kj->ki", (53, 130)),
        ("ji,jk->ik", (9000, 50)),
        ("bij,bkj->bik", (3, 97, 129)),
        ("ibj,kbj->ikb", (49, 2, 131)),
        ("abj,cdj->abcd", (7, 9, 200)),
    ],
)
def test_gram_matrices(eq, shape, dtype, count, threads, switch):
    switch(aten_on_cpu=False, kernel="gemm")
    threads(count)
    x = whole(*shape, dtype=dtype)
    for left, right in (x, x), (x, x.conj()), (x.conj(), x):
        assert kernels(eq, left, right)[-1].endswith("symmetric")
        same(einsum(eq, left, right), oracle(eq, left, right))


def test_half_of_a_gram_matrix_is_computed_where_that_is_cheaper():
    large, thin = whole(500, 500), whole(500, 4)
    assert [kernels("ij,kj->ik", x, x)[-1].endswith("symmetric") for x in (large, thin)] == [True, False]


def test_a_gram_matrix_in_16_bits_and_into_strided_memory():
    x = whole(100, 1500, dtype=bf16)
    want = x.float() @ x.float().T
    same(einsum("ij,kj->ik", x, x), want.to(bf16))
    same(einsum("ij,kj->ik", x, x, out_dtype=f32), want)
    out = torch.ones(100, 200)
    einsum("ij,kj->ik", *[x.float()] * 2, out=out[:, ::2])
    same(out, torch.stack([want, torch.ones_like(want)], -1).flatten(1))


def test_accumulating_keeps_an_unsymmetric_out():
    x, out = whole(60, 200), whole(60, 60)
    want = x @ x.T + out
    same(einsum("ij,kj->ik", x, x, out=out, beta=1), want)


def test_reversed_arrays():
    x = whole(70, 140, dtype=f64).numpy()[::-1, ::-1]
    np.testing.assert_array_equal(einsum("ij,kj->ik", x, x), x @ x.T)


@each("eq", ["ij,kj->ik", "ij,ik->i", "ij,kl->ik"])
def test_a_plan_for_twins_serves_no_others(eq):
    memory = whole(161, 160)
    x = memory[:160]
    for other in x, x.clone(), memory[1:], x.T, x:
        same(einsum(eq, x, other), oracle(eq, x, other))


@each(
    "eq, count, steps", [("ij,ik->i", 2, 2), ("ij,kl->ik", 2, 2), ("ij,ik,il->i", 3, 3), ("ij,ki->i", 2, 3)]
)
@each("on_aten", [False, True])
def test_a_sum_is_taken_once(eq, count, steps, on_aten, switch):
    switch(aten_on_cpu=on_aten)
    ops = [whole(30, 30)] * count
    assert len(kernels(eq, *ops)) == steps
    same(einsum(eq, *ops), oracle(eq, *ops))


def test_gradient_of_a_gram_matrix():
    x = rand(50, 70, grad=True)
    close(grads(einsum("ij,kj->ik", x, x), [x]), grads(x @ x.T, [x]))
