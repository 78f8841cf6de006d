"""The order of contraction."""

import contextlib
import itertools
import math
import random
import string

import opt_einsum
import pytest
import torch

import fasteinsum
from common import SEED, each, linux
from fasteinsum import EinsumError, einsum
from fasteinsum._order import search
from fasteinsum._order.network import Network
from fasteinsum._order.strategies import STRATEGIES
from helpers import (
    SIZE,
    both_routes,
    by_numpy,
    close,
    f64,
    in_child,
    meta,
    operands,
    rand,
    same,
    shapes_of,
    steps_of,
    warm,
    whole,
)

pytestmark = both_routes


@contextlib.contextmanager
def assigned(name, value):
    """Assignment hides the real flag behind an attribute, and flags() then has no effect."""
    backend = torch.backends.opt_einsum
    old = getattr(backend, name)
    setattr(backend, name, value)
    try:
        yield
    finally:
        setattr(backend, name, old)
        vars(backend).pop(name, None)


@each("how", ["flags", "assignment"])
def test_disabling_opt_einsum_means_left_to_right(how):
    """Documented, and visible: here the cheap order overflows and the written one does not."""
    eq = "ij,jk,k->i"
    ops = [torch.full(s, x) for s, x in [((8, 8), 2.0**-100), ((8, 8), 2.0**100), ((8,), 2.0**100)]]
    warm(eq, *ops)
    flags = torch.backends.opt_einsum.flags
    with flags(enabled=False) if how == "flags" else assigned("enabled", False):
        same(einsum(eq, *ops), torch.full((8,), 2.0**106))


def flops(eq, shapes, path):
    return int(opt_einsum.contract_path(eq, *shapes, shapes=True, optimize=list(path))[1].opt_cost)


def test_opt_einsum_strategy():
    eq, shapes = "xyf,xtf,ytpf,fr->tpr", [(35, 37, 59), (35, 51, 59), (37, 51, 51, 59), (59, 27)]
    ops = [rand(*shape) for shape in shapes]
    names = "greedy", "optimal"
    paths = {name: opt_einsum.contract_path(eq, *ops, optimize=name)[0] for name in names}
    assert flops(eq, shapes, paths["optimal"]) < flops(eq, shapes, paths["greedy"])
    for name in names:
        with torch.backends.opt_einsum.flags(enabled=True, strategy=name):
            assert flops(eq, shapes, fasteinsum.plan(eq, *ops).path) == flops(eq, shapes, paths[name])
            assert torch.equal(einsum(eq, *ops), einsum(eq, *ops, optimize=name))


def every_path(count):
    return itertools.product(*[itertools.combinations(range(left), 2) for left in range(count, 1, -1)])


def test_optimal_is_optimal():
    rng = random.Random(SEED)
    problems = [("hqt,htv,ht->hqv", [(32, 4, 2048), (32, 2048, 96), (32, 2048)])]
    for _ in range(25):
        terms = ["".join(rng.sample("abcdef", rng.randint(1, 3))) for _ in range(rng.randint(3, 5))]
        eq = ",".join(terms) + "->" + "".join(c for c in sorted(set("".join(terms))) if rng.random() < 0.3)
        problems.append((eq, shapes_of(eq, {c: rng.choice([1, 2, 7, 30]) for c in "abcdef"})))
    for eq, shapes in problems:
        least = min(flops(eq, shapes, path) for path in every_path(len(shapes)))
        assert flops(eq, shapes, fasteinsum.plan(eq, *shapes, optimize="optimal").path) == least, (eq, shapes)


@linux
@each("name", STRATEGIES)
def test_every_strategy_finishes_a_dense_network_and_refuses_past_its_limit(name):
    limit = STRATEGIES[name].most_operands
    edges = list(itertools.combinations(range(9), 2))
    network = lambda count: [x for edge in edges[:count] for x in (torch.ones(2, 2), edge)]
    in_child(lambda: close(einsum(*network(limit), [], optimize=name).item(), 2.0**9), seconds=20)
    if limit < len(edges):
        with pytest.raises(EinsumError, match=f"at most {limit} operands"):
            einsum(*network(limit + 1), [], optimize=name)


def test_dp_finds_the_best_order_of_a_long_chain():
    rng = random.Random(0)
    sizes = [rng.choice([2, 5, 30, 200]) for _ in range(31)]
    eq = ",".join(map("".join, itertools.pairwise(string.ascii_letters[:31])))
    shapes = list(itertools.pairwise(sizes))
    best = opt_einsum.contract_path(eq, *shapes, shapes=True, optimize="dp")[0]
    assert flops(eq, shapes, fasteinsum.plan(eq, *shapes, optimize="dp").path) == flops(eq, shapes, best)


def test_autograd_takes_the_path_that_a_plain_call_takes(threads):
    threads(1)
    eq, shapes = "abcd,ai,bj->ijcd", [(8, 3, 32, 64), (8, 128), (3, 8)]
    ops = [rand(*shape, dtype=torch.float32, grad=True) for shape in shapes]
    same(einsum(eq, *ops), einsum(eq, *ops, optimize=fasteinsum.plan(eq, *ops).path))


def test_false_is_strictly_left_to_right():
    steps = steps_of("ab,bc,cd,d->a", meta(9, 9), meta(9, 9), meta(9, 9), meta(9), optimize=False)
    assert [set(step.equation.partition("->")[2]) for step in steps] == [{"a", "c"}, {"a", "d"}, {"a"}]


def test_every_kind_of_optimize():
    import cotengra

    eq = "ij,jk,kl,lm->mi"
    ops = operands(eq)
    searches = [
        opt_einsum.DynamicProgramming(),
        cotengra.GreedyOptimizer(),
        cotengra.einsum_tree(eq, *shapes_of(eq)),
    ]
    paths = [[(2, 3), (0, 1), (0, 1)], [[0, 1, 2, 3]], ["einsum_path", (1,), (0, 1), (0, 1), (0, 1)]]
    for optimize in [True, False, None, "dp", "branch-2", "auto-hq", *searches, *paths]:
        close(einsum(eq, *ops, optimize=optimize), by_numpy(eq, *ops))
    assert fasteinsum.plan(eq, *ops, optimize=paths[0]).path == tuple(paths[0])


@each(
    "optimize",
    ["fastest", [(0, 3)], [(1, 1), (0, 1)], [(0, 1)], [(-1, 0), (0, 1)], [()], [(0, 2**70)]],
    ids=str,
)
def test_bad_optimize(optimize):
    with pytest.raises(EinsumError):
        einsum("ij,jk,kl", *operands("ij,jk,kl"), optimize=optimize)


@each("optimize", ["auto", "greedy", "optimal", "dp"])
@each("empty", "ijkl")
def test_search_with_an_empty_axis(empty, optimize):
    eq = "ij,jk,kl->il"
    ops = [rand(*shape) for shape in shapes_of(eq, SIZE | {empty: 0})]
    same(einsum(eq, *ops, optimize=optimize), by_numpy(eq, *ops))


def test_repeated_labels_need_no_large_intermediate(switch):
    switch(aten_on_cpu=False)  # elsewhere the path is torch's
    steps = steps_of("ij,jk,kl,jk->il", *[meta(500, 500)] * 4)
    assert max(len(step.equation.partition("->")[2]) for step in steps) <= 2
    assert sum(step.flops for step in steps) < 4.1 * 500**3


@each("count", [1000, 10_000])
def test_ring_of_many_matrices(count):
    angle = 2 * math.pi / count
    turn = torch.tensor([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]], dtype=f64)
    close(einsum(*[x for n in range(count) for x in (turn, [n, (n + 1) % count])]).item(), 2.0)


def test_a_thorough_search_beats_greedy_on_a_lattice():
    import cotengra

    inputs, _, shapes, _ = cotengra.utils.lattice_equation([6, 6], d_min=2, d_max=6, seed=0)
    eq = ",".join(map("".join, inputs)) + "->"
    costs = [flops(eq, shapes, fasteinsum.plan(eq, *shapes, optimize=name).path) for name in ("dp", "greedy")]
    assert costs[0] < 0.8 * costs[1]


def test_sizes_that_round_alike_share_one_search(monkeypatch, switch):
    switch(aten_on_cpu=False)
    fasteinsum.cache_clear()
    searches, shortlist = [], search.shortlist
    monkeypatch.setattr(
        search, "shortlist", lambda network, **how: searches.append(1) or shortlist(network, **how)
    )
    for s in range(256, 512):
        ops = whole(8, 64), whole(s, 64), whole(s, 16)
        assert torch.equal(einsum("hd,sd,se->he", *ops), ops[0] @ ops[1].T @ ops[2])
    assert len(searches) == 4


def test_many_vectors_meet_their_core_halfway():
    eq, shapes = "na,nb,nc,nd,ne,nf,ng,nh,ni,nj,abcdefghijz->nz", [(6000, 2)] * 10 + [(2,) * 10 + (3,)]
    network = Network.of(eq, shapes)
    largest = max(network.elements(result) for *_, result in network.steps(search.shortlist(network)[0]))
    assert largest <= 6000 * 128


@each("count", [10, 11, 12, 13, 14, 17, 20])
def test_many_vectors_against_one_core_meet_no_cliff(count, switch):
    switch(aten_on_cpu=False)  # elsewhere the path is torch's
    labels = "ABCDEFGHIJKLMNOPQRST"[:count]
    eq, shapes = (
        ",".join(f"n{c}" for c in labels) + f",{labels}z->nz",
        [(6000, 2)] * count + [(2,) * count + (3,)],
    )
    assert fasteinsum.plan(eq, *shapes).flops < 1.2 * 2 * 6000 * 3 * 2**count
