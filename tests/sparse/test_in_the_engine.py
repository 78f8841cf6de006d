"""A sparse call is a program of the engine, with the plans, transforms and tracing of a dense one."""

import math

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from torch import func
from torch.fx.experimental.proxy_tensor import make_fx

import fasteinsum
from common import each, falls_back, on_engine, slow
from fasteinsum import EinsumError, einsum
from helpers import MM, c128, close, f32, f64, rand, same

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
each_layout = each(
    "layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc], ids=["coo", "csr", "csc"]
)
ROWS, WEIGHTS = rand(6, 3), rand(3, 2)
CALLS = {
    "one pass": lambda a, x: einsum(MM, a, x),
    "with a dense step": lambda a, x: einsum("ij,jd,de->ie", a, x, WEIGHTS, alpha=2),
    "two passes": lambda a, x: einsum("ij,id,jd,je->ie", a, ROWS, x, x),
    "made dense": lambda a, x: einsum("ij,id,jd->ij", a, ROWS, x, dense=True),
    "a diagonal and a sum": lambda a, x: einsum("ij,jd,kk->i", a, x, x[:3]),
}
TRANSFORMS = {
    "vmap": lambda f, x: func.vmap(f, 1)(torch.stack([x, x.cos()], 1)),
    "grad": lambda f, x: func.grad(lambda y: f(y).sin().sum())(x),
    "vmap of grad": lambda f, x: func.vmap(func.grad(lambda y: f(y).sin().sum()))(torch.stack([x, x.cos()])),
    "hessian": lambda f, x: func.hessian(lambda y: f(y).sin().sum())(x),
    "jvp": lambda f, x: func.jvp(f, (x,), (x.cos(),))[1],
}


def thin(*shape, dtype=f64):
    return rand(*shape, dtype=dtype) * (torch.rand(shape) < 0.3)


@falls_back  # for the dense answer
@each_layout
@each("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@each("call", CALLS.values(), ids=CALLS)
def test_under_a_transform(call, transform, layout):
    a, x = thin(6, 5), rand(5, 3)
    graph = a.to_sparse(layout=layout)
    with on_engine():
        got = transform(lambda y: call(graph, y), x)
    close(got, transform(lambda y: call(a, y), x))


@falls_back
@each("semiring", ["log", "max_plus"])
@each("name", ["vmap", "grad", "vmap of grad", "jvp"])
def test_a_semiring_under_a_transform(name, semiring):
    a, x = thin(6, 5) + torch.eye(6, 5), rand(5, 3)
    a[5, 0] = 1
    calls = [
        lambda y, b=b: einsum(MM, b, y, semiring=semiring)
        for b in (a.to_sparse(), a.where(a != 0, -math.inf))
    ]
    close(*(TRANSFORMS[name](call, x) for call in calls))


@falls_back
def test_learnt_values_under_grad_of_grad():
    at, values, x = torch.tensor([[0, 2, 2, 0, 1], [1, 0, 2, 1, 1]]), rand(5), rand(3, 2)
    ways = (
        lambda v: torch.sparse_coo_tensor(at, v, (3, 3)),
        lambda v: v.new_zeros(3, 3).index_put(tuple(at), v, accumulate=True),
    )

    def second(build):
        first = func.grad(lambda v: einsum(MM, build(v), x).sin().sum())
        return func.grad(lambda v: first(v).square().sum())(values)

    close(*map(second, ways))


def test_a_sparse_result_that_torch_cannot_hold_is_refused_by_name():
    a, x = thin(6, 5).to_sparse(), rand(5, 3)
    scores = lambda y: einsum("ij,id,jd->ij", a, ROWS, y).to_dense()
    for name in "vmap", "jvp":
        with pytest.raises(EinsumError, match="dense=True"):
            TRANSFORMS[name](scores, x)


@falls_back
@slow
@each_layout
@each("name, backend", [*((name, "aot_eager") for name in CALLS), ("with a dense step", "inductor")])
def test_in_one_compiled_graph(name, backend, layout):
    torch.compiler.reset()
    call = lambda a, x: CALLS[name](a, x * 2).sin()
    compiled = torch.compile(call, fullgraph=True, backend=backend)
    for learns in False, False, False, True:  # each time on another graph
        a, x = thin(6, 5).requires_grad_(learns), rand(5, 3, grad=True)
        graph = a.detach().to_sparse(layout=layout).requires_grad_(learns)
        with on_engine():
            got = compiled(graph, x)
        want = call(a, x)
        close(got, want)
        ours, theirs = (
            torch.autograd.grad(y.sum(), [x, b][: 1 + learns]) for y, b in [(got, graph), (want, a)]
        )
        close(ours[0], theirs[0])
        if learns:
            close(ours[1].to_dense(), theirs[1] * (a != 0))


@falls_back
@each_layout
def test_an_exported_graph_takes_other_entries(layout):
    class Layer(torch.nn.Module):
        def forward(self, a, x):
            return CALLS["with a dense step"](a, x)

    first, second, x = thin(6, 5), thin(6, 5), rand(5, 3)
    example = first.to_sparse(layout=layout), x
    traced = make_fx(Layer(), tracing_mode="fake", _allow_non_fake_inputs=True)(*example)
    for graph in traced, torch.export.export(Layer(), example).module():
        close(graph(second.to_sparse(layout=layout), x), Layer()(second, x))


@each("equation, counts", [(MM, [0, 1, 70, 5000]), ("ij,jk,kl->il", [1030, 1100, 1200])])
def test_a_new_graph_is_no_miss(equation, counts):
    others = [np.ones((300, 300))] * equation.count(",")
    graphs = [
        sp.coo_array((np.ones(n), np.random.randint(300, size=(2, n))), (300, 300)) for n in counts[::-1]
    ]
    fasteinsum.cache_clear()
    for graph in graphs:
        np.testing.assert_array_equal(
            einsum(equation, graph, *others), np.einsum(equation, graph.toarray(), *others, optimize=True)
        )
    # NumPy gives an empty array other strides.
    assert fasteinsum.cache_info().misses == 1 + (0 in counts and np.ones(0).strides != (8,))


@each("aten", [False, True])
@each("bad", [math.inf, math.nan])
def test_an_absent_entry_adds_nothing_where_a_matrix_is_written_out(bad, aten, switch):
    switch(aten_on_cpu=aten)
    a, x = torch.ones(40, 40).triu(), torch.ones(40, 32)
    with fasteinsum.profile() as profile:
        einsum(MM, a.to_sparse(), x)
    assert " + " in profile.records[0].kernel
    x[0] = bad
    same(einsum(MM, a.to_sparse(), x)[1:], a[1:].sum(1, True).expand(-1, 32))


@falls_back
@each("aten", [False, True])
@each("dtype, large", [(f32, 1e25), (f64, 1e200), (c128, 1e200)])
@each("equation", ["ij,id,jd->", "ij,jd,id,de->e"])
@each("scales", [(1, -1, -1, 0), (1, 1, -1, -1), (0, 1, -1, 0), (1, 0, 0, -1)], ids=str)
def test_gradients_stay_in_range(scales, equation, dtype, large, aten, switch):
    switch(aten_on_cpu=aten)
    count, seed = equation.count(",") + 1, 1 / large if scales[1] >= 0 else 1
    units = [torch.eye(300, dtype=dtype), *(torch.ones(n, 40, dtype=dtype) for n in (300, 300, 40))][:count]
    leaves = [(x * large**n).requires_grad_() for x, n in zip(units, scales)]
    result = einsum(equation, leaves[0].detach().to_sparse(), *leaves[1:])
    got = torch.autograd.grad(result, leaves[1:], torch.full_like(result, seed))
    plain = einsum(equation, *(x.requires_grad_() for x in units))
    for n, unit in enumerate(torch.autograd.grad(plain, units[1:], torch.ones_like(plain)), 1):
        power = sum(scales[:count]) - scales[n] - (seed != 1)
        if abs(power) <= 1:
            torch.testing.assert_close(got[n - 1], unit * large**power, rtol=1e-4, atol=0)


@each("semiring", ["max_plus", "min_plus"])
def test_a_tie_goes_to_the_first_term_as_in_a_dense_call(semiring):
    gradients = []
    for a in torch.ones(2, 3), torch.ones(2, 3).to_sparse():
        x = torch.zeros(3, requires_grad=True)
        gradients += torch.autograd.grad(einsum("ij,j->i", a, x, semiring=semiring).sum(), x)
    same(*gradients)


def test_the_operator_refuses_what_would_lead_outside_its_operands():
    values, at = torch.ones(2), torch.tensor([0, 3])
    words = [1, 0, 1, 1, 1, 1, 1, 0, 1, 0, 0, 1, 0, 4]  # e -> i, with i of size 4
    same(torch.ops.fasteinsum.sparse_einsum(words, [values, at], "", 1 << 40), torch.tensor([1.0, 0, 0, 1]))
    for wrong, operands in [
        (words[:-1], [values, at]),
        ([*words[:-1], 3], [values, at]),
        (words, [values[:1], at]),
    ]:
        with pytest.raises(EinsumError):
            torch.ops.fasteinsum.sparse_einsum(wrong, operands, "", 1 << 40)


@falls_back
def test_compiled_autograd_over_an_eager_graph():
    torch.compiler.reset()
    a, x, call = thin(6, 5), rand(5, 3, grad=True), CALLS["with a dense step"]
    loss = call(a.to_sparse(), x).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    close(x.grad, *torch.autograd.grad(call(a, x).sum(), x))
