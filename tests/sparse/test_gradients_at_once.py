"""One sweep over the entries makes all the gradients of a pass."""

import random

import pytest
import torch
from torch.nn import functional

from common import FUZZ, SEED, each
from fasteinsum import einsum, one_hot

SWEEP = "fasteinsum::sparse_gradients"
# A term with a star is one-hot, and one with a plus is in CSR, with a dense axis after its two sparse ones.
EQUATIONS = [
    "*en,*em,miu,ej,ijk,eu->nku", "*en,*em,miu,eik->nku", "*en,*em,mu,ek,eu->nku", "*en,*em,mui,eu->niu",
    "*en,*em,miu,eu->nui", "*btv,btk,vu->bku", "*en,*em,nku,mku,eu->ek", "+ijk,ju->iku",
]  # fmt: skip


@pytest.fixture(autouse=True)
def _native(switch):
    switch(aten_on_cpu=False)


def gradients_and_sweeps(result, leaves, cotangent):
    """The count is negative if a sweep was thrown away, so that each gradient took a pass after all."""
    with torch.profiler.profile() as profile:
        gradients = torch.autograd.grad(result, leaves, cotangent, retain_graph=True)
    names = [event.name for event in profile.events()]
    sweeps = names.count(SWEEP)
    is_repeated = sweeps and names[names.index(SWEEP) :].count("fasteinsum::sparse_einsum") >= len(leaves)
    return gradients, -sweeps if is_repeated else sweeps


def draw(marked, rng, dtype):
    """Operands of whole numbers, whose sums are exact in any order, and the same written out."""
    sizes = dict(e=16000, b=1500, t=20, n=310, m=290, v=900, i=3, j=4, k=3, u=rng.choice([8, 16, 37, 64]))
    if "+" in marked:
        sizes |= dict(i=400, j=300)
    operands, dense = [], []
    for term in marked.split("->")[0].split(","):
        shape = [sizes[label] for label in term.lstrip("*+")]
        if term[0] == "*":
            indices = torch.randint(shape[-1], shape[:-1])
            operands.append(one_hot(indices, shape[-1]))
            dense.append(functional.one_hot(indices, shape[-1]).double())
            continue
        values = torch.randint(-2, 3, shape).to(dtype)
        if term[0] == "+":
            values = (values.abs() + 1) * (torch.rand(*shape[:2], 1) < 0.1)
        operands.append((values.to_sparse_csr(dense_dim=1) if term[0] == "+" else values).requires_grad_())
        dense.append(values.detach().double().requires_grad_())
    return operands, dense


@each("marked", EQUATIONS)
@each("dtype", [torch.float32, torch.float64], ids=str)
def test_against_the_dense_gradients(marked, dtype, threads):
    equation = marked.replace("*", "").replace("+", "")
    for seed in range(SEED * 1000, SEED * 1000 + max(int(2 * FUZZ), 2)):
        torch.manual_seed(seed)
        threads(1 + 2 * (seed % 2))
        operands, dense = draw(marked, random.Random(seed), dtype)
        result = einsum(equation, *operands)
        cotangent = torch.randint(-1, 2, result.shape).to(dtype)
        leaves = [x for x in operands if torch.is_tensor(x)]
        got, sweeps = gradients_and_sweeps(result, leaves, cotangent)
        want = torch.autograd.grad(
            einsum(equation, *dense), [x for x in dense if x.requires_grad], cotangent.double()
        )
        assert sweeps > 0, seed
        for ours, true, leaf in zip(got, want, leaves, strict=True):
            stored = 1 if leaf.layout == torch.strided else leaf.detach().to_dense() != 0
            assert torch.equal(ours.to_dense().double(), true * stored), seed


def messages(edges=4000, powers=(0, 0, 0)):
    torch.manual_seed(0)
    target, source = (one_hot(picks, 30) for picks in torch.randint(30, (2, edges)))
    shapes = (30, 24), (edges, 3), (edges, 24)
    leaves = [
        (torch.randn(shape) * 2.0**power).requires_grad_()
        for shape, power in zip(shapes, powers, strict=True)
    ]
    return einsum("en,em,mu,ek,eu->nku", target, source, *leaves), leaves


def test_gradients_repeat_bit_for_bit(threads):
    threads(3)
    result, leaves = messages()
    cotangent = torch.randn_like(result)
    (first, sweeps), (again, _) = (gradients_and_sweeps(result, leaves, cotangent) for _ in range(2))
    assert sweeps == 1 and all(map(torch.equal, first, again))


def test_a_sweep_that_leaves_the_range_is_made_again():
    """The cotangent times the tiny factor underflows, although each gradient is in range."""
    result, leaves = messages(powers=(90, 90, -80))
    cotangent = torch.randn_like(result)
    got, sweeps = gradients_and_sweeps(result, leaves, cotangent * 2.0**-80)
    want = torch.autograd.grad(*messages(), cotangent)
    assert sweeps == -1
    for ours, true, power in zip(got, want, (-70, -70, 100), strict=True):
        torch.testing.assert_close(ours / 2.0**power, true, rtol=1e-4, atol=1e-3)


@each("entries, sweeps", [(8000, 1), (80_000, 0)])
def test_a_long_sum_keeps_to_its_chunks(entries, sweeps):
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((100, 2, 16), (entries, 16))]
    result = einsum("eg,gku,eu->eku", one_hot(torch.randint(100, (entries,)), 100), *leaves)
    assert gradients_and_sweeps(result, leaves, torch.ones_like(result))[1] == sweeps
