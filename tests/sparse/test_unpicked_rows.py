"""A row that no entry picks adds nothing, even where the fastest order counts the entries first."""

import math

import numpy as np
import pytest
import torch

import fasteinsum
from common import each, falls_back
from fasteinsum import einsum, one_hot
from helpers import close, f32, f64

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
ROWS = 40
# The last operand is the table.
CALLS = {
    "ej,jd->d": lambda a, b: [one_hot(a, ROWS)],
    "bkj,jd->bd": lambda a, b: [one_hot(a.reshape(20, -1), ROWS)],
    "en,ej,jd->nd": lambda a, b: [one_hot(b, ROWS), one_hot(a, ROWS)],
    "ij,jd->d": lambda a, b: [one_hot(a % 7 + 1, ROWS) if isinstance(a, np.ndarray) else listed(a)],
}


def listed(columns):
    places = torch.stack([torch.arange(len(columns)), columns])
    return torch.sparse_coo_tensor(places, torch.ones(len(columns)), (len(columns), ROWS)).coalesce()


def picks():
    return torch.randint(1, ROWS, (2, 20_000))


def with_first_row(table, number):
    table = table.clone()
    table[0] = number
    return table


@each("equation", CALLS)
def test_these_calls_count_first(equation):
    with fasteinsum.profile() as profile:
        einsum(equation, *CALLS[equation](*picks()), torch.rand(ROWS, 64))
    assert " + " in profile.records[0].kernel


@falls_back
@each("aten", [False, True])
@each("bad", [math.nan, math.inf, -math.inf])
@each("semiring", [None, "max_plus", "log"])
@each("equation", CALLS)
def test_on_tensors(equation, semiring, bad, aten, switch):
    switch(aten_on_cpu=aten)
    operands, table = CALLS[equation](*picks()), torch.rand(ROWS, 64)
    want = einsum(equation, *operands, table.double(), semiring=semiring).float()
    got = einsum(equation, *operands, with_first_row(table, bad), semiring=semiring)
    torch.testing.assert_close(got, want, rtol=1e-3, atol=0)


@each("equation", CALLS)
def test_on_arrays(equation):
    operands, table = CALLS[equation](*picks().numpy()), torch.rand(ROWS, 64, dtype=f64)
    got = einsum(equation, *operands, with_first_row(table, math.nan).numpy())
    np.testing.assert_allclose(got, einsum(equation, *operands, table.numpy()), rtol=1e-12, equal_nan=False)


@falls_back
@each("semiring", [None, "log"])
@each("equation", CALLS)
def test_with_gradients(equation, semiring):
    operands, table = CALLS[equation](*picks()), torch.rand(ROWS, 64, dtype=f64)

    def result_and_gradient(table):
        result = einsum(equation, *operands, table.requires_grad_(), semiring=semiring)
        return result, *torch.autograd.grad(result.sum(), table)

    for got, want in zip(result_and_gradient(with_first_row(table, math.nan)), result_and_gradient(table)):
        close(got, want)


@each("dtype", [f32, torch.float16])
def test_a_row_that_is_picked_still_counts(dtype):
    table = with_first_row(torch.ones(ROWS, 64, dtype=dtype), math.inf)
    assert einsum("ej,jd->d", one_hot(picks()[0] - 1, ROWS), table).isposinf().all()
