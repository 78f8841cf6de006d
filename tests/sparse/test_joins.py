"""Sparse operands that share labels."""

import math

import pytest
import torch

from common import each
from fasteinsum import einsum
from fasteinsum._sparse import assembly, joins

# The terms with a star are sparse.
EQUATIONS = [
    "*ij,j,*ij->i",
    "*ij,jk,*ik->i",
    "*ni,n,*nj->ij",
    "*ij,*jk,*ki->",
    "*ni,nd,*nj->jdi",
    "*ij,*ij,*ij->ij",
    "*ij,j,*jk->ik",
]


@pytest.fixture(autouse=True)
def _in_small_pieces(monkeypatch):
    monkeypatch.setattr(joins, "_MOST_PAIRS", 40)
    monkeypatch.setattr(joins, "_LEAST_ELEMENTS", 0)
    monkeypatch.setattr(joins, "_ELEMENTS_OF_PAIR", 0)
    monkeypatch.setattr(assembly, "_FEW_ENTRIES", 0)


def draw(marked, density):
    terms = marked.split("->")[0].split(",")
    leaves = [
        torch.randn([12] * len(term.lstrip("*")), dtype=torch.float64, requires_grad=True) for term in terms
    ]
    return (
        marked.replace("*", ""),
        leaves,
        [torch.rand(12, 12) < density if "*" in term else None for term in terms],
    )


def sparse(values, mask):
    return torch.sparse_coo_tensor(mask.nonzero().T, values[mask], mask.shape, check_invariants=True)


@each("marked", EQUATIONS)
@each("density", [0, 0.3])
def test_values_and_gradients(marked, density):
    equation, leaves, masks = draw(marked, density)
    got = einsum(equation, *(x if mask is None else sparse(x, mask) for x, mask in zip(leaves, masks)))
    want = torch.einsum(equation, *(x if mask is None else x * mask for x, mask in zip(leaves, masks)))
    assert got.is_sparse == (got.ndim > 1)
    torch.testing.assert_close(got.to_dense(), want)
    gradients = (
        torch.autograd.grad(x.to_dense().square().sum(), leaves, materialize_grads=True) for x in (got, want)
    )
    torch.testing.assert_close(*gradients)


@each("marked", EQUATIONS)
@each("kind", ["csr", "csc", "coo"])
@each("semiring", [None, "min_plus"])
def test_scipy(marked, kind, semiring):
    scipy = pytest.importorskip("scipy.sparse")
    equation, leaves, masks = draw(marked, 0.3)
    pairs = [(x.detach(), mask) for x, mask in zip(leaves, masks)]
    arrays = [
        x.numpy() if mask is None else scipy.coo_array((x * mask).numpy()).asformat(kind) for x, mask in pairs
    ]
    want = einsum(
        equation,
        *(x if mask is None else x.where(mask, math.inf if semiring else 0) for x, mask in pairs),
        semiring=semiring,
    )
    torch.testing.assert_close(
        torch.as_tensor(einsum(equation, *arrays, semiring=semiring, dense=True)), want
    )
    if want.ndim == 2 and not semiring:
        torch.testing.assert_close(torch.as_tensor(einsum(equation, *arrays).toarray()), want)
