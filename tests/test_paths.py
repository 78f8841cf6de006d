"""The order of contraction."""

import contextlib
import math

import pytest
import torch

import fasteinsum
from fasteinsum import EinsumError, einsum
from helpers import (
    SIZE,
    both_routes,
    by_numpy,
    close,
    each,
    f64,
    meta,
    operands,
    rand,
    same,
    shapes_of,
    steps_of,
    warm,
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


@each("strategy", ["auto", "greedy", "optimal"])
def test_opt_einsum_strategy(strategy):
    pytest.importorskip("opt_einsum")
    eq = "ij,jk,kl,lm->mi"
    ops = operands(eq)
    with torch.backends.opt_einsum.flags(enabled=True, strategy=strategy):
        close(einsum(eq, *ops), by_numpy(eq, *ops))
        assert torch.backends.opt_einsum.enabled and torch.backends.opt_einsum.strategy == strategy


def test_false_is_strictly_left_to_right():
    steps = steps_of("ab,bc,cd,d->a", meta(9, 9), meta(9, 9), meta(9, 9), meta(9), optimize=False)
    assert [set(step.equation.partition("->")[2]) for step in steps] == [{"a", "c"}, {"a", "d"}, {"a"}]


def test_every_kind_of_optimize():
    import cotengra
    import opt_einsum

    eq = "ij,jk,kl,lm->mi"
    ops = operands(eq)
    searches = [opt_einsum.DynamicProgramming(), cotengra.GreedyOptimizer()]
    paths = [[(2, 3), (0, 1), (0, 1)], [[0, 1, 2, 3]], ["einsum_path", (1,), (0, 1), (0, 1), (0, 1)]]
    for optimize in [True, False, "dp", "branch-2", "auto-hq", *searches, *paths]:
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


def test_repeated_labels_need_no_large_intermediate():
    steps = steps_of("ij,jk,kl,jk->il", *[meta(500, 500)] * 4)
    assert max(len(step.equation.partition("->")[2]) for step in steps) <= 2
    assert sum(step.flops for step in steps) < 4.1 * 500**3


@each("count", [1000, 10_000])
def test_ring_of_many_matrices(count):
    angle = 2 * math.pi / count
    turn = torch.tensor([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]], dtype=f64)
    close(einsum(*[x for n in range(count) for x in (turn, [n, (n + 1) % count])]).item(), 2.0)
