"""Results and gradients repeat bit for bit, where torch's indexing would let threads add in any order."""

import pytest
import torch

from common import each, falls_back
from fasteinsum import einsum, one_hot

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
ENTRIES, SIZE = 100_000, 30
FIRST, SECOND = (one_hot(x, SIZE) for x in torch.randint(SIZE, (2, ENTRIES), generator=torch.Generator()))


CALLS = {
    "log-sum": ((ENTRIES,), lambda x: einsum("en,e->n", FIRST, x, semiring="log")),
    "two picks": ((SIZE, SIZE), lambda x: einsum("en,em,nm->e", FIRST, SECOND, x, semiring="log")),
    "scatter": ((ENTRIES,), lambda x: einsum("en,e->n", FIRST, x)),
}


@falls_back
@each("aten", [False, True])
@each("name", CALLS)
def test_on_several_threads(name, aten, switch, threads):
    switch(aten_on_cpu=aten)
    threads(4)
    shape, call = CALLS[name]
    x = torch.randn(shape, requires_grad=True)
    cotangent = torch.randn_like(call(x))
    runs = [(result := call(x), *torch.autograd.grad(result, x, cotangent)) for _ in range(6)]
    assert all(all(map(torch.equal, run, runs[0])) for run in runs)


def test_the_product_of_mostly_empty_matrices(threads):
    threads(4)
    places, shape = torch.ones(70, 70).nonzero().T, (10**9, 10**9)
    values = torch.randn(places.shape[1], requires_grad=True)

    def run():
        matrix = torch.sparse_coo_tensor(places, values, shape, check_invariants=True)
        result = einsum("ij,jk->ik", matrix, matrix).values()
        return result, *torch.autograd.grad(result.square().sum(), values)

    first = run()
    assert all(all(map(torch.equal, run(), first)) for _ in range(5))
