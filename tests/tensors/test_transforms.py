"""torch.func transforms."""

import random

import pytest
import torch
import torch.autograd.forward_ad as forward_ad

import fasteinsum
from common import FUZZ, SEED, each, falls_back, on_engine, slow
from fasteinsum import einsum
from fasteinsum._extension import engine
from helpers import (
    FEW,
    MM,
    agree,
    both_routes,
    c128,
    close,
    f32,
    f64,
    meta,
    operands,
    oracle,
    rand,
    steps_of,
    warm,
)
from random_problems import random_problem, random_tensor

pytestmark = both_routes


F = torch.func
TRANSFORMS = {
    "vmap": lambda f, x: F.vmap(f)(torch.stack([x, 2 * x])),
    "vmap last": lambda f, x: F.vmap(f, -1, -1)(torch.stack([x, 2 * x], -1)),
    "vmap twice": lambda f, x: F.vmap(F.vmap(f))(rand(2, 3, *x.shape)),
    "vmap empty": lambda f, x: F.vmap(f)(rand(0, *x.shape)),
    "grad": lambda f, x: F.grad(lambda y: f(y).sin().sum())(x),
    "vmap grad": lambda f, x: F.vmap(F.grad(lambda y: f(y).sin().sum()))(rand(2, *x.shape)),
    "jvp": lambda f, x: F.jvp(f, (x,), (x.cos(),)),
    "jacrev": lambda f, x: F.jacrev(f)(x),
    "jacfwd": lambda f, x: F.jacfwd(f)(x),
    "hessian": lambda f, x: F.hessian(lambda y: f(y).sin().sum())(x),
    "grad of vmap": lambda f, x: F.grad(lambda y: F.vmap(f)(y).sin().sum())(rand(2, *x.shape)),
    "jacfwd of jacfwd": lambda f, x: F.jacfwd(F.jacfwd(lambda y: f(y.sin())))(x),
    "vjp later": lambda f, x: (pair := F.vjp(f, x))[1](pair[0].cos()),
    "dual": lambda f, x: dual(f, x),
}
LEFT_TO_TORCH = {
    "functionalize": lambda f, x: F.functionalize(lambda y: f(y.clone().mul_(2)).add_(1))(x),
    "vectorized jacobian": lambda f, x: torch.autograd.functional.jacobian(
        f, x, vectorize=True, strategy="forward-mode"
    ),
}


def dual(f, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))))


def without_torchs_products(call, trapped=("bmm", "bmm.out", "mm", "mm.out")):
    """On our kernels, that is. The other route is made of them."""
    is_native = steps_of(MM, meta(2, 2), meta(2, 2))[0].kernel in engine.KERNELS
    with (
        torch.profiler.profile() as trace,
        on_engine(),
        torch.library._scoped_library("aten", "IMPL") as library,
    ):
        # The profiler cannot tell, since our steps show in it under these names too.
        for name in trapped if is_native else ():
            library.impl(name, lambda *_, **__: pytest.fail("one of torch's products ran"), "CPU")
        result = call()
    assert "aten::einsum" not in {event.name for event in trace.events()}
    return result


@each("eq", FEW)
@each("name", TRANSFORMS)
def test_function_transform(name, eq):
    x, *rest = operands(eq)
    warm(eq, x, *rest)
    run = lambda fn: TRANSFORMS[name](lambda y: fn(eq, y, *rest), x)
    agree(lambda fn: without_torchs_products(lambda: run(fn)) if fn is einsum else run(fn))


@each("eq", FEW)
@each("name", LEFT_TO_TORCH)
@falls_back
def test_transform_that_torch_runs(name, eq):
    x, *rest = operands(eq)
    warm(eq, x, *rest)
    agree(lambda fn: LEFT_TO_TORCH[name](lambda y: fn(eq, y, *rest), x))


@each("name", ["vmap", "grad", "jvp", "functionalize"])
@falls_back
def test_captured_parameters_inside_a_transform(name):
    """No operand is wrapped, but custom autograd functions are restricted here anyway."""
    a, b = operands(MM, grad=True)
    agree(lambda fn: (TRANSFORMS | LEFT_TO_TORCH)[name](lambda y: y * fn(MM, a, b), rand(3, 5)))


def test_vmap_is_one_call_whatever_the_batch():
    fasteinsum.cache_clear()
    F.vmap(F.vmap(lambda x: einsum("ij,jk,k", x, x, x[0])))(rand(50, 40, 3, 3))
    assert fasteinsum.cache_info()[:2] == (0, 1)


@each("name", TRANSFORMS)
def test_options_under_a_transform(name):
    x, w = rand(3, 3), rand(3, 3, dtype=f32)
    run = lambda f: (torch.manual_seed(0), TRANSFORMS[name](f, x))[1]
    want = run(lambda y: y @ w.double() @ y)
    close(run(lambda y: einsum("ij,jk,kl", y, w, y, optimize=[(1, 2), (0, 1)], out_dtype=f64)), want)


MAPS_GRADIENTS = "vmap grad", "grad of vmap", "hessian"


@each("name", [pytest.param(name, marks=[falls_back] * (name in MAPS_GRADIENTS)) for name in TRANSFORMS])
def test_tensordot_under_a_transform(name, switch):
    """With gradients under vmap, torch's tensordot runs, and we take its products."""
    switch(aten_on_cpu=False, takes_every_matmul=True)
    x, w = rand(3, 3), rand(3, 3)
    run = lambda f: (torch.manual_seed(0), TRANSFORMS[name](f, x))[1]
    want = run(lambda y: y @ w @ y)
    twice = lambda: run(lambda y: torch.tensordot(torch.tensordot(y, w, 1), y, 1))
    with fasteinsum.patch(matmul=name in MAPS_GRADIENTS), on_engine(2):
        # We would stand aside for a kernel on mm.
        trapped = ("bmm", "bmm.out", "mm.out")
        close(twice() if name in MAPS_GRADIENTS else without_torchs_products(twice, trapped), want)


@slow
def test_random_equations_under_transforms():
    for seed in range(int(250 * FUZZ)):
        rng = random.Random(SEED * 1_000_000 + seed)
        eq, shapes, _, _ = random_problem(rng, 500)
        axes = [rng.choice([None, rng.randint(0, len(shape))]) for shape in shapes]
        axes[0], dtype, batch = axes[0] or 0, rng.choice([f64, c128]), rng.choice([1, 2, 5])
        ops = [
            random_tensor(
                rng, shape if axis is None else (*shape[:axis], batch, *shape[axis:]), dtype, False
            )[0]
            for shape, axis in zip(shapes, axes)
        ]

        def run(fn):
            def sample(*xs):
                result, pull = F.vjp(lambda *ys: fn(eq, *ys), *xs)
                return pull(result.sin()), F.jvp(lambda *ys: fn(eq, *ys), xs, tuple(x.cos() for x in xs))

            return F.vmap(lambda *xs: fn(eq, *xs), tuple(axes))(*ops), F.vmap(sample, tuple(axes))(
                *[x.clone() for x in ops]
            )

        got, want = run(einsum), run(oracle)
        close(got, want, rtol=1e-6, atol=1e-6, msg=lambda text: f"{eq} {shapes} {axes}: {text}")
        assert got[0][0].is_contiguous() or not want[0][0].is_contiguous(), (eq, shapes, axes)
