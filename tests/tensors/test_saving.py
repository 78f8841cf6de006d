"""What is kept for backward: programs change operands in place, and hooks look at what is saved."""

import contextlib

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, jacfwd, jvp, vmap
from torch.utils.checkpoint import checkpoint

import fasteinsum
from common import each, falls_back, on_engine
from fasteinsum import einsum
from helpers import MM, agree, both_routes, close, grads, oracle, rand

MIXING = "bchw,dc->bdhw"  # torch has to copy the first operand


def with_and_without(program):
    torch.manual_seed(0)
    want = program()
    torch.manual_seed(0)
    with fasteinsum.patch():
        close(program(), want)


def residual(start, w):
    x = start * 2
    x += torch.einsum(MIXING, x, w)
    return x.sin().sum()


@both_routes
@each("transform", ["none", "second order", "grad", "vmap", "vmap of grad"])
def test_a_residual_in_place(transform):
    def program():
        x, w = rand(2, 4, 3, 3, grad=True), rand(4, 4, grad=True)
        if transform == "grad":
            return grad(residual, (0, 1))(x, w)
        if transform == "vmap of grad":
            return vmap(grad(residual, 1), (0, None))(torch.stack([x, -x]), w)
        loss = (
            vmap(residual, (0, None))(torch.stack([x, -x]), w).sum()
            if transform == "vmap"
            else residual(x, w)
        )
        first = torch.autograd.grad(loss, (x, w), create_graph=transform == "second order")
        return (
            torch.autograd.grad(sum(g.square().sum() for g in first), (x, w)) if first[0].grad_fn else first
        )

    with on_engine():
        with_and_without(program)


@falls_back
@each("hooks", ["checkpoint", "save_on_cpu"])
def test_a_residual_in_place_under_hooks(hooks):
    def program():
        x, w = rand(2, 4, 3, 3), rand(4, 4, grad=True)
        with torch.autograd.graph.save_on_cpu() if hooks == "save_on_cpu" else contextlib.nullcontext():
            loss = (
                checkpoint(residual, x, w, use_reentrant=False) if hooks == "checkpoint" else residual(x, w)
            )
        return torch.autograd.grad(loss, w)

    with_and_without(program)


@falls_back
@each("patched", ["forward", "backward"])
def test_a_checkpoint_outlives_the_patch(patched):
    a, b = rand(2, 4, 4, grad=True), rand(2, 4, 4, grad=True)
    block = lambda a, b: torch.einsum("bij,bjk->bik", a, b).sin().sum()
    with fasteinsum.patch() if patched == "forward" else contextlib.nullcontext():
        loss = checkpoint(block, a, b, use_reentrant=False)
    with fasteinsum.patch() if patched == "backward" else contextlib.nullcontext():
        got = torch.autograd.grad(loss, (a, b))
    close(got, torch.autograd.grad(block(a, b), (a, b)))


@each("options", [{}, {"memory_limit": "600kB"}])
def test_rebinding_data_leaves_the_old_values_for_backward(options):
    x, w = rand(4000, 5, grad=True), torch.nn.Parameter(rand(5, 5))
    want = torch.autograd.grad(oracle("ij,jk,ik->i", x, w, x).sum(), x)
    loss = einsum("ij,jk,ik->i", x, w, x, **options).sum()
    w.data = torch.zeros_like(w)
    close(torch.autograd.grad(loss, x), want)


def test_a_change_that_torch_would_notice_raises():
    x, w = rand(3, 4), rand(4, 5, grad=True)
    loss = einsum(MM, x, w).sum()
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each(
    "view",
    [
        lambda x: x[:8].view(2, 4, 1, 1).expand(2, 4, 300, 300),
        lambda x: x.as_strided((2, 4, 300, 300), (1, 2, 1, 1)),
    ],
)
def test_the_copy_holds_only_what_the_operand_does(view):
    memory, w = rand(700), rand(4, 4, grad=True)
    want = torch.autograd.grad(oracle(MIXING, view(memory), w).sum(), w)
    with torch.profiler.profile(profile_memory=True) as trace:
        loss = einsum("bchw,dc->dbhw", view(memory), w).sum()
    memory.zero_()
    close(torch.autograd.grad(loss, w), want)
    assert sum(event.self_cpu_memory_usage for event in trace.events()) < 100_000


@each("dtype", [torch.bfloat16, torch.float16])
def test_slices_of_a_16_bit_gradient_are_added_in_32_bits(dtype):
    x, u = torch.rand(100_000, 8).to(dtype), (torch.rand(100_000, 16) / 100).to(dtype)
    w = torch.rand(8, 16).to(dtype).requires_grad_()
    einsum("ni,ij,nj->n", x, w, u, memory_limit="200kB").sum().backward()
    close(w.grad.float(), x.float().T @ u.float(), rtol=1e-2, atol=0)


@both_routes
@each("run", [lambda f, x: f(x), lambda f, x: f(x.requires_grad_()), lambda f, x: vmap(f)(x[None])[0]])
def test_alpha_applies_before_float16_rounds(run):
    x = torch.full((2, 2), 300.0).half()
    result = run(lambda x: einsum("ij,jk", x, x, alpha=1e-3), x)
    assert result.dtype == torch.float16 and result.eq(180).all()


def test_a_tangent_has_a_gradient_where_torchs_has():
    def scenario(fn):
        x = rand(3, grad=True)
        with forward_ad.dual_level():
            y = fn("ij,j->i", rand(2, 3), forward_ad.make_dual(x, rand(3)))
            return grads(forward_ad.unpack_dual(y).tangent, [x])

    agree(scenario)


@falls_back  # for a tangent that is one of torch's zero tensors
def test_a_tangent_of_zeros_can_be_changed_in_place():
    a, x = torch.ones(2, 1), torch.ones(1)
    doubled = lambda x: torch.tensordot(a * 1, x * 1, 1).mul_(2)
    with_and_without(lambda: jacfwd(lambda y: jvp(doubled, (y,), (x,))[1])(x))
