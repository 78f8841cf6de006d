"""fasteinsum as a back end of opt_einsum and cotengra."""

import cotengra
import numpy as np
import opt_einsum
import pytest

import fasteinsum
from common import calls_so_far, each
from fasteinsum import EinsumError
from helpers import both_routes, close, grads, operands, oracle, rand

pytestmark = both_routes


@each("contract", [opt_einsum.contract, cotengra.einsum], ids=["opt_einsum", "cotengra"])
@each("eq", ["ij,jk,kl->li", "bij,bjk,kl->bl", "iij,jk,m->k"])
def test_contract(eq, contract):
    ops = operands(eq, grad=True)
    before = calls_so_far()
    got = contract(eq, *ops, backend="fasteinsum")
    assert calls_so_far() - before >= 2
    close([got, grads(got, ops)], [want := oracle(eq, *ops), grads(want, ops)])


@each("axes", [0, 1, 2, (1, 0), ([0, -1], [2, 1]), ((), ())], ids=str)
def test_tensordot_is_numpys(axes):
    a, b = rand(3, 3, 3), rand(3, 3, 3)
    close(fasteinsum.tensordot(a, b, axes).numpy(), np.tensordot(a.numpy(), b.numpy(), axes))


@each("axes", [4, -1, ([0, 0], [0, 1]), ([0], [0, 1])], ids=str)
def test_bad_axes(axes):
    with pytest.raises(EinsumError):
        fasteinsum.tensordot(rand(3, 3), rand(3, 3), axes)


@each("sliced", ["a", "b"])
def test_cotengra_slices_and_strips_exponents(sliced):
    x = rand(4, 4)
    tree = cotengra.einsum_tree("ab,bc,cd->ad", *[x.shape] * 3).remove_ind(sliced)
    close(tree.contract([x] * 3, backend="fasteinsum"), x @ x @ x)
    mantissa, exponent = tree.contract([x] * 3, backend="fasteinsum", strip_exponent=True)
    close(mantissa * 10**exponent, x @ x @ x)
