"""Steps that the planner adds because they save time: partial sums, and copies to a better layout."""

import math
import random

import numpy as np
import pytest
import torch

import fasteinsum
from common import FUZZ, SEED, each, on_engine
from fasteinsum import einsum
from helpers import bf16, c64, close, f32, f64, grads, oracle, rand, same, shapes_of, steps_of, whole, wide

DTYPES = [f32, f64, c64, bf16, torch.int8, torch.int64]


@pytest.fixture(autouse=True)
def _native(switch):
    switch(aten_on_cpu=False)


def exactly(equation, *operands):
    dtype = operands[0].dtype
    exact = oracle(equation, *map(wide, operands))
    return exact.to(dtype) if dtype != torch.int8 else exact.long().to(dtype)


def kernels_of(call):
    with fasteinsum.profile() as recorded:
        call()
    return recorded.records[0].kernel


@each("dtype", DTYPES, ids=str)
@each("rows", [4096, 3 * 5 * 11 * 29, 4099])
@each("equation", ["nc->c", "nc,n->c", "nc,nc->c", "bnc->cb", "bnc,bn->bc", "nc,nd->cd", "nc,n,n->c"])
def test_sums_over_short_rows(equation, rows, dtype):
    operands = [whole(*s, dtype=dtype, top=1) for s in shapes_of(equation, dict(n=rows, b=5, c=3, d=2))]
    operands[0] = operands[0].conj()
    same(einsum(equation, *operands, out_dtype=dtype), exactly(equation, *operands))


def test_short_rows_are_joined_and_the_factors_applied_once():
    x, out = whole(40_000, 3), whole(3)
    assert [step.equation for step in steps_of("nc->c", x)] == ["nc->nc", "nc->c"]
    want = 2 * x.sum(0) + 3 * out
    same(einsum("nc->c", x, out=out, alpha=2, beta=3), want)
    same(einsum("nck->c", x[..., None].expand(-1, -1, 5)), 5 * x.sum(0))


@each("dtype", DTYPES, ids=str)
@each("equation", ["d,dacb->bca", "adcb->bca", "acb,cba->a", "acb,d->dbca"])
def test_permuted_results(equation, dtype):
    size = dict(a=72, b=20, c=130, d=5)
    operands = [whole(*s, dtype=dtype, top=1) for s in shapes_of(equation, size)]
    out = torch.empty([size[label] for label in equation.split("->")[1]], dtype=dtype)
    same(einsum(equation, *operands, out=out, out_dtype=dtype), exactly(equation, *operands))


def random_arrays(rng, dtype):
    """Large enough for steps to be added, and with short axes."""
    while True:
        size = {label: rng.choice([2, 3, 3, 5, 16, 144, 333, 1024]) for label in "abcd"}
        terms = ["".join(rng.sample("abcd", rng.randint(1, 3))) for _ in range(rng.choice([1, 1, 2, 2, 3]))]
        present = sorted(set("".join(terms)))
        if 8000 < math.prod(size[label] for label in present) < 200_000:
            break
    equation = ",".join(terms) + "->" + "".join(rng.sample(present, rng.randint(0, len(present))))
    values = np.random.default_rng(rng.getrandbits(32))
    return equation, [values.integers(-1, 2, shape).astype(dtype) for shape in shapes_of(equation, size)]


@each("dtype", ["?", "u1", "i1", "u2", "i2", "u4", "u8", "f4", "c16"])
def test_random_arrays(dtype):
    rng = random.Random(SEED)
    for _ in range(int(150 * FUZZ)):
        equation, arrays = random_arrays(rng, dtype)
        want = np.einsum(equation, *arrays)
        with fasteinsum.patch(numpy=True):
            assert np.array_equal(np.einsum(equation, *arrays, order="C"), want), equation


def test_a_result_that_would_be_gathered_is_transposed_afterwards():
    w, x, out = torch.ones(8), torch.ones(8, 600, 700), torch.empty(700, 600)
    assert kernels_of(lambda: einsum("t,thw->wh", w, x, out=out)).endswith("+ transpose")
    assert out.eq(8).all()


def test_steps_stay_fused_when_a_gradient_is_asked_for():
    eq, ops = "zi,zj,ijk->zk", [rand(20_000, 16, grad=True), rand(20_000, 16), rand(16, 16, 16)]
    with on_engine():
        result = einsum(eq, *ops)
    assert [node.variable is ops[0] for node, _ in result.grad_fn.next_functions if node] == [True]
    close([result, grads(result, ops)], [want := oracle(eq, *ops), grads(want, ops)])
