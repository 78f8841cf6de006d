"""Wherever the original's result is finite and accurate, so is ours: forward and backward, in every dtype."""

import contextlib
import math
import random

import numpy as np
import torch

import fasteinsum
from common import FUZZ, SEED, each, falls_back, on_engine, slow, slow_cases
from fasteinsum import einsum
from helpers import bf16, both_routes, c64, close, f16, f32, f64, numpy_oracle, oracle, steps_of, wide

# In each of these some sizes make another order cheaper than torch's, or let an operand be summed early.
EQUATIONS = [
    "ij,j,jk->ik",
    "bi,oij,bj->bo",
    "zi,zj,ijk->zk",
    "ij,j,j->i",
    "ij,jk,kl->il",
    "bi,bj,bk->ijk",
    "bhi,bhj,bh->hij",
    "ij,jk,kl,l->ik",
    "bi,ij,jk,bk,k->b",
    "bnd,bde->bne",
    "bnd,n->bd",
    "ij,k->i",
]


def draw_exponents(rng, count, dtype):
    """From the whole range, but with a sum that is in it too."""
    most = int(math.log2(torch.finfo(dtype).max)) - 1
    while True:
        exponents = [round(rng.choice([-1, 1]) * rng.random() ** 0.5 * (most - 2)) for _ in range(count)]
        if -most + 2 < sum(exponents) < most - 10:
            return exponents


def draw_numbers(rng, shape, dtype):
    """From 1 to 2, so that nothing cancels. Some rows are zeros, and some axes are expanded."""
    stored = [1 if rng.random() < 0.15 else size for size in shape]
    numbers = (torch.rand(stored, dtype=f64) + 1).to(dtype)
    if stored and stored[0] > 1 and rng.random() < 0.2:
        numbers[0] = 0
    return numbers


def draw_problem(seed, dtype):
    """The last tensor is the cotangent."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    equation = rng.choice(EQUATIONS)
    terms = equation.replace("->", ",").split(",")
    size = {label: rng.choice([3, 16, 48, 64]) for label in sorted(set("".join(terms)))}
    shapes = [[size[label] for label in term] for term in terms]
    exponents = draw_exponents(rng, len(terms) - 1, dtype)
    learner = rng.randrange(len(exponents))
    return rng, equation, shapes, [draw_numbers(rng, shape, dtype) for shape in shapes], exponents, learner


def value_and_gradient(function, equation, shapes, numbers, exponents, learner, is_mapped=False):
    # With the learner's scale for the cotangent, its gradient is as large as the result.
    *operands, cotangent = (
        (wide(x) * 2.0**exponent).to(x.dtype).expand(shape)
        for x, exponent, shape in zip(numbers, [*exponents, exponents[learner]], shapes)
    )
    call = lambda *xs: function(equation, *xs)
    if is_mapped:
        call = lambda *xs: torch.vmap(lambda *ys: function(equation, *ys))(*(x[None] for x in xs))[0]
    plain = call(*operands)
    operands[learner] = operands[learner].detach().requires_grad_()
    result = call(*operands)
    return plain, result.detach(), *torch.autograd.grad(result, operands[learner], cotangent)


def is_accurate(got, exact, tolerance):
    return (wide(got) - exact).abs() <= tolerance * exact.abs()


@both_routes
@each("dtype", [f32, *slow_cases(f16, bf16, f64, c64)], ids=str)
def test_random_scales_on_tensors(dtype):
    count, tolerance, compared = int(120 * FUZZ), 4 * torch.finfo(dtype).eps, 0
    with on_engine(count):
        for seed in range(SEED * count, (SEED + 1) * count):
            rng, equation, shapes, numbers, exponents, learner = draw_problem(seed, dtype)
            units = value_and_gradient(
                oracle, equation, shapes, map(wide, numbers), [0] * len(exponents), learner
            )
            is_mapped, function = rng.random() < 0.3, rng.choice([einsum, torch.einsum])
            problem = equation, shapes, numbers, exponents, learner, is_mapped
            theirs = value_and_gradient(oracle, *problem)
            with fasteinsum.patch():
                ours = value_and_gradient(function, *problem)
            for unit, want, got in zip(units, theirs, ours):
                exact = unit * 2.0 ** sum(exponents)
                counts = is_accurate(want, exact, tolerance) & exact.isfinite()
                assert is_accurate(got, exact, 8 * tolerance)[counts].all(), f"seed {seed}: {equation}"
                compared += bool(counts.any())
    assert compared > count


@slow
@falls_back  # once a step has left the range
@each("dtype", [f16, f32, f64, c64], ids=str)
def test_random_scales_on_arrays(dtype):
    count, tolerance, compared = int(150 * FUZZ), 4 * torch.finfo(dtype).eps, 0
    with on_engine(count), np.errstate(all="ignore"):
        for seed in range(SEED * count, (SEED + 1) * count):
            rng, equation, shapes, numbers, exponents, _ = draw_problem(seed, dtype)
            unit = oracle(equation, *(wide(x).expand(shape) for x, shape in zip(numbers[:-1], shapes)))
            exact = unit * 2.0 ** sum(exponents)
            arrays = [
                (wide(x) * 2.0**n).to(dtype).expand(shape).numpy()
                for x, n, shape in zip(numbers, exponents, shapes)
            ]
            optimize = rng.random() < 0.5
            want = torch.tensor(numpy_oracle(equation, *arrays, optimize=optimize))
            counts = is_accurate(want, exact, tolerance) & exact.isfinite()
            with fasteinsum.patch(numpy=True):
                results = [np.einsum(equation, *arrays, optimize=optimize)]
            for got in results if optimize else [*results, einsum(equation, *arrays)]:
                assert is_accurate(torch.tensor(got), exact, 8 * tolerance)[counts].all(), (
                    f"seed {seed}: {equation}"
                )
            compared += bool(counts.any())
    assert compared > count / 4


@both_routes
def test_the_gradient_of_a_float16_sum_stays_finite():
    x, w = (
        torch.full((4, 4096, 8), 25.0, dtype=f16),
        torch.full((4, 8, 3), 0.01, dtype=f16, requires_grad=True),
    )
    (einsum("bnd,bde->bne", x, w).sum(1) / 4096).sum().backward()
    assert w.grad.eq(25).all()


def left_to_right(*operands):
    """The original's order is given, and ours is far cheaper."""
    with fasteinsum.patch():
        return torch.ops.aten.einsum("ij,j,j->i", operands)


@each("first, rest", [(1e-30, 1e25), (1e30, 1e-25)], ids=["overflow", "underflow"])
@each("dtype", [bf16, f32])
@each("route", ["kernels", "blas"])
def test_one_row_out_of_range_is_noticed(first, rest, dtype, route, switch):
    switch(aten_on_cpu=False, aten_leads=route == "blas")
    kernel, u = torch.zeros(600, 600, dtype=dtype), torch.ones(600, dtype=dtype)
    kernel[:-1, :-1], kernel[-1, -1], u[-1] = 1, first, rest
    close(
        left_to_right(kernel, u, u)[-1].item(), first * rest * rest, rtol=4 * torch.finfo(dtype).eps, atol=0
    )


@each("special", [0.0, 1e-25, math.inf, math.nan])
def test_zeros_tails_and_missing_values_cause_no_second_run(special, switch):
    switch(aten_on_cpu=False)
    kernel, u = torch.full((600, 600), 3.0), torch.tensor([special, 1] * 300)
    assert steps_of("ij,j,j->i", kernel, u, u)[0].equation == "j,j->j"
    with fasteinsum.profile() as calm:
        left_to_right(kernel, torch.ones(600), torch.ones(600))
    with fasteinsum.profile() as recorded:
        result = left_to_right(kernel, u, u.clone())
    close(result, (kernel * u * u).sum(1))
    assert recorded.records[0].kernel == calm.records[0].kernel


@each("library", [torch, np])
def test_beta_is_applied_once_when_a_call_runs_again(library, switch):
    switch(aten_on_cpu=False)
    operands = [torch.full((600, 600), 1e-30), torch.full((600,), 1e25), torch.full((600,), 1e25)]
    out = torch.full((600,), 1e22)
    *operands, target = (x if library is torch else x.numpy() for x in (*operands, out))
    with torch.backends.opt_einsum.flags(enabled=False):
        einsum("ij,j,j->i", *operands, out=target, beta=2, optimize=[(1, 2), (0, 1)])
    close(out, torch.full((600,), 8e22))


@each("lowering", ["cuda", "mps"])
def test_away_from_our_kernels_the_order_is_torchs(lowering, switch):
    switch(aten_on_cpu=True, lower_as=lowering)
    shapes = [(4, 4096), (4096,), (4096, 1024)]
    operands = [(torch.randn(shape) * scale).half() for shape, scale in zip(shapes, [100, 100, 1e-3])]
    assert einsum("ij,j,jk->ik", *operands).isfinite().eq(oracle("ij,j,jk->ik", *operands).isfinite()).all()


@each("patch", [contextlib.nullcontext, fasteinsum.patch])
def test_three_operands_have_torchs_strides_under_the_patch_and_are_contiguous_without(patch, switch):
    switch(aten_on_cpu=False)
    q, k, v = torch.randn(3, 2, 9, 4, 8)
    want = oracle("bnhd,bmhd,bmhe->bnhe", q, k, v)
    assert not want.is_contiguous()
    with patch(), on_engine():
        got = (einsum if patch is contextlib.nullcontext else torch.einsum)("bnhd,bmhd,bmhe->bnhe", q, k, v)
    assert got.is_contiguous() if patch is contextlib.nullcontext else got.stride() == want.stride()
