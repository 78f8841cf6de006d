"""A row that no entry picks adds nothing, even where the fastest order counts the entries first."""

import math

import numpy as np
import pytest
import scipy.sparse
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
    "ij,jd->d": lambda a, b: [listed(a)],
    "ej,jd->jd": lambda a, b: [one_hot(a, ROWS)],
    "ij,jd->jd": lambda a, b: [listed(a)],
}


def listed(columns):
    if isinstance(columns, np.ndarray):
        places = np.arange(len(columns)), columns
        return scipy.sparse.coo_array((np.ones(len(columns)), places), (len(columns), ROWS))
    places = torch.stack([torch.arange(len(columns)), columns])
    return torch.sparse_coo_tensor(places, torch.ones(len(columns)), (len(columns), ROWS)).coalesce()


def picks():
    return torch.randint(1, ROWS, (2, 20_000))


def steps_of(plan):
    return [line.split()[0] for line in str(plan).splitlines()[1:] if "->" in line]


def with_first_row(table, number):
    table = table.clone()
    table[0] = number
    return table


@each("equation", CALLS)
def test_these_calls_count_first(equation):
    plan = fasteinsum.plan(equation, *CALLS[equation](*picks()), torch.rand(ROWS, 64))
    assert ["d" in step for step in steps_of(plan)] == [False, True]


@falls_back
@each("aten", [False, True])
@each("bad", [math.nan, math.inf])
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


@each("create_graph", [False, True])
@each("equation", ["en,ej,jd->nd", "ej,jd->jd"])
def test_in_the_gradient_of_the_result(equation, create_graph):
    """As after a mean over the neighbours of a node that has none."""
    table, given = torch.rand(2, ROWS, 64, dtype=f64)
    result = einsum(equation, *CALLS[equation](*picks()), table.requires_grad_())
    got, want = (
        torch.autograd.grad(result, table, x, retain_graph=True, create_graph=create_graph)[0]
        for x in (with_first_row(given, math.inf), given)
    )
    close(got, want)


@each("create_graph", [False, True])
@each("equation", ["en,ej,jd,df->nf", "ej,jd,df->ef", "ij,jd,df->if"])
def test_in_the_gradient_of_weights_that_multiply_the_table_first(equation, create_graph):
    table, weights = torch.rand(ROWS, 64, dtype=f64), torch.rand(64, 8, dtype=f64, requires_grad=True)
    a, b = picks()
    patterns = {"en": one_hot(b, ROWS), "ej": one_hot(a, ROWS), "ij": listed(a)}
    operands = [patterns[term] for term in equation.split(",")[:-2]]
    assert any(
        step.startswith("jd,df") for step in steps_of(fasteinsum.plan(equation, *operands, table, weights))
    )
    got, want = (
        torch.autograd.grad(einsum(equation, *operands, x, weights).sum(), weights, create_graph=create_graph)
        for x in (with_first_row(table, math.nan), table)
    )
    close(got[0], want[0])


@each("edges", [60, 20_000])
def test_a_mean_over_no_neighbours(edges):
    source, target = picks()[:, :edges]
    table, degrees = torch.rand(ROWS, 64, dtype=f64), target.bincount(minlength=ROWS).double()
    got = einsum("en,ej,n,jd->nd", one_hot(target, ROWS), one_hot(source, ROWS), 1 / degrees, table)
    close(got, torch.zeros_like(table).index_add(0, target, table[source] / degrees[target, None]))


def test_an_empty_sum_times_a_row():
    result = einsum("ej,d->jd", one_hot(picks()[0], ROWS), torch.full((64,), math.inf))
    assert result[0].eq(0).all() and result[1:].isposinf().all()


def test_under_a_limit_that_a_second_run_would_not_fit():
    indices, table = torch.randint(1, 1000, (200_000,)), torch.rand(1000, 64, dtype=f64)
    got = einsum("ej,jd->d", one_hot(indices, 1000), with_first_row(table, math.nan), memory_limit="64KiB")
    close(got, indices.bincount().double() @ table)


@each("row", [0, 1])
def test_in_a_gradient_under_a_limit_that_double_precision_would_not_fit(row):
    operand, table = one_hot(torch.randint(1, 2000, (40_000,)), 2000), torch.rand(2000, 64)
    weights = torch.rand(64, 8, requires_grad=True)
    table[row] = math.nan
    einsum("ej,jd,df->ef", operand, table, weights, memory_limit="1MiB").sum().backward()
    want = table.double()[operand.indices].sum(0).float()[:, None].expand(64, 8)
    torch.testing.assert_close(weights.grad, want, rtol=1e-3, atol=0, equal_nan=True)


def test_no_entry_gets_an_outer_product_for_that():
    table = torch.rand(ROWS, 64)
    matrix = torch.rand(ROWS, ROWS).to_sparse()
    assert len(steps_of(fasteinsum.plan("ij,jd,ie->de", matrix, table, table, semiring="max_plus"))) == 2


@each("dtype", [f32, torch.float16])
def test_a_row_that_is_picked_still_counts(dtype):
    table = with_first_row(torch.ones(ROWS, 64, dtype=dtype), math.inf)
    assert einsum("ej,jd->d", one_hot(picks()[0] - 1, ROWS), table).isposinf().all()
