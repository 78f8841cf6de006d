"""torch.func transforms."""

import torch

from helpers import FEW, MM, agree, each, falls_back, operands, rand, warm

pytestmark = falls_back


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
    "functionalize": lambda f, x: F.functionalize(lambda y: f(y.clone().mul_(2)).add_(1))(x),
    "vectorized jacobian": lambda f, x: torch.autograd.functional.jacobian(
        f, x, vectorize=True, strategy="forward-mode"
    ),
}


@each("eq", FEW)
@each("name", TRANSFORMS)
def test_function_transform(name, eq):
    x, *rest = operands(eq)
    warm(eq, x, *rest)
    agree(lambda fn: TRANSFORMS[name](lambda y: fn(eq, y, *rest), x))


@each("name", ["vmap", "grad", "jvp", "functionalize"])
def test_captured_parameters_inside_a_transform(name):
    """No operand is wrapped, but custom autograd functions are restricted here anyway."""
    a, b = operands(MM, grad=True)
    agree(lambda fn: TRANSFORMS[name](lambda y: y * fn(MM, a, b), rand(3, 5)))
