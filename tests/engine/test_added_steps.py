"""Steps that the planner adds because they save time: partial sums, and copies to a better layout."""

import pytest
import torch

import fasteinsum
from common import each
from fasteinsum import einsum
from helpers import bf16, c64, f32, f64, oracle, same, shapes_of, steps_of, whole, wide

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


def test_a_result_that_would_be_gathered_is_transposed_afterwards():
    w, x, out = torch.ones(8), torch.ones(8, 600, 700), torch.empty(700, 600)
    assert kernels_of(lambda: einsum("t,thw->wh", w, x, out=out)).endswith("+ transpose")
    assert out.eq(8).all()
