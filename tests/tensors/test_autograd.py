"""Derivatives of every order."""

import itertools

import pytest
import torch
import torch.autograd.forward_ad as fwad

from common import each, falls_back
from fasteinsum import einsum
from helpers import (
    FEW,
    KINDS,
    MM,
    NAN,
    ODD_MATRICES,
    VIEWS,
    Wrapper,
    agree,
    both_routes,
    by_numpy,
    c128,
    close,
    f64,
    grads,
    operands,
    oracle,
    rand,
    same,
    warm,
)

pytestmark = both_routes


@each("dtype", [f64, c128], ids=str)
@each("eq", KINDS + ["iji->ji"])
@falls_back
def test_first_second_and_forward_derivatives(eq, dtype):
    ops = operands(eq, dtype, grad=True)
    call = lambda *xs: einsum(eq, *xs)
    options = dict(fast_mode=True, check_batched_grad=True)
    assert torch.autograd.gradcheck(call, ops, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(call, ops, check_fwd_over_rev=True, **options)


def test_third_derivative_with_one_tensor_used_three_times():
    x = rand(3, 3, grad=True)

    def scenario(fn):
        y, found = fn("ij,jk,ki->", x, x, x), []
        for _ in range(3):
            (y,) = grads(y, [x], create_graph=True)
            found.append(y)
        return found

    agree(scenario)


def test_every_subset_of_operands_requiring_grad():
    eq = "ij,jk,kl->il"
    for needs in itertools.product((False, True), repeat=3):
        ops = [t.requires_grad_(n) for t, n in zip(operands(eq), needs)]
        assert einsum(eq, *ops).requires_grad == any(needs)
        if any(needs):
            agree(lambda fn: grads(fn(eq, *ops), ops))


def test_gradient_of_one_input_at_a_time():
    a, b = operands(MM, grad=True)

    def scenario(fn):
        out = fn(MM, a, b)
        return [grads(out, [t], retain_graph=True) for t in (a, b, a)]

    agree(scenario)


@each("eq", ["ij->i", "ij->", "ij,k->i", "ii,i->i", MM])
def test_accumulated_gradients_are_independent_and_writable(eq):
    def scenario(fn):
        ops = operands(eq, grad=True)
        for _ in range(2):
            fn(eq, *ops).sum().backward()  # a stride-0 cotangent
            for t in ops:
                t.grad.add_(rand(*t.shape))
        return [t.grad for t in ops]

    agree(scenario)


@each("name", [n for n in ODD_MATRICES if n != "parameter"])
def test_unusual_cotangent(name):
    a, b = rand(4, 3, dtype=c128, grad=True), rand(3, 4, dtype=c128, grad=True)
    for g in (rand(4, 4, dtype=c128), ODD_MATRICES[name](c128)):
        before = g.clone()
        close(torch.autograd.grad(einsum(MM, a, b), (a, b), g), (before @ b.mH, a.mH @ before))
        same(g, before)


@each("how", ["is_grads_batched", "vmap", "dual", "subclass"])
@falls_back
def test_cotangent_that_is_not_a_plain_tensor(how):
    """The forward call saw ordinary tensors, so backward needs its own check."""
    a, b = operands(MM, grad=True)
    g = rand(2, 3, 5)

    def scenario(fn):
        out = fn(MM, a, b)
        pull = lambda v, **kw: torch.autograd.grad(out, (a, b), v, retain_graph=True, **kw)
        if how == "is_grads_batched":
            return pull(g, is_grads_batched=True)
        if how == "vmap":
            return torch.vmap(pull)(g)
        if how == "subclass":
            return [t.inner for t in pull(Wrapper(g[0]))]
        with fwad.dual_level():
            return [fwad.unpack_dual(t).tangent for t in pull(fwad.make_dual(g[0], g[1]))]

    agree(scenario)


@each("eq", KINDS + VIEWS)
def test_result_may_be_changed_in_place_under_autograd(eq):
    leaves = operands(eq, grad=True)
    agree(lambda fn: grads(fn(eq, *[t * 1 for t in leaves]).mul_(3).add_(1).relu_(), leaves))


def test_view_of_a_leaf_cannot_be_changed_in_place():
    with pytest.raises(RuntimeError, match="leaf"):
        einsum("ij->ji", rand(2, 3, grad=True)).mul_(2)


def gradients_after_overwriting(fn, eq, leaves, index):
    ops = [t * 1 for t in leaves]
    out = fn(eq, *ops)
    if index is not None:
        ops[index].detach().add_(1)
    return grads(out, leaves)


@each("eq", KINDS)
def test_overwritten_operand_never_gives_a_wrong_gradient(eq):
    leaves = operands(eq, grad=True)
    want = gradients_after_overwriting(oracle, eq, leaves, None)
    for index in range(len(leaves)):
        try:
            got = gradients_after_overwriting(einsum, eq, leaves, index)
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)
        else:
            close(got, want)


@each("eq", ["ij->i", "iij->j", "ij,ij->ij", MM, "ij,jk,kl->il"])
def test_operand_that_backward_does_not_need_may_be_overwritten(eq):
    """As in h += einsum("ij,jk->ik", h, frozen_weight)."""
    leaves = operands(eq)
    leaves[0].requires_grad_()
    agree(lambda fn: gradients_after_overwriting(fn, eq, leaves, 0))


def test_second_backward_needs_retain_graph():
    a, b = operands(MM, grad=True)
    loss = einsum(MM, a, b).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    close(a.grad, 2 * b.sum(1).expand_as(a))
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_storage_moves_between_forward_and_backward():
    a, w = operands(MM, grad=True)
    out, values, nbytes = einsum(MM, a, w), w.detach().clone(), w.untyped_storage().nbytes()
    w.data.fill_(NAN)
    w.untyped_storage().resize_(0)
    squatter = torch.full_like(values, NAN)
    w.untyped_storage().resize_(nbytes)
    w.data.copy_(values)
    close(torch.autograd.grad(out.sum(), a)[0], values.sum(1).expand_as(a))
    del squatter


@each("eq", FEW)
def test_no_grad_and_inference_mode(eq):
    ops = operands(eq, grad=True)
    want = by_numpy(eq, *ops)
    with torch.inference_mode():
        inside, frozen = einsum(eq, *ops), [t.clone() for t in ops]
    with torch.no_grad():
        quiet = einsum(eq, *ops)
    outside, tracked = einsum(eq, *frozen), einsum(eq, *ops)
    results = [inside, quiet, outside, tracked]
    assert [t.is_inference() for t in results] == [True, False, False, False]
    assert [t.requires_grad for t in results] == [False, False, False, True]
    close(results, [want] * 4)
    close(grads(tracked, ops), grads(oracle(eq, *ops), ops))


@each("mode", [torch.enable_grad, torch.no_grad])
@each("eq", FEW + ["ii->i"])
@falls_back
def test_dual_tensors_look_plain_but_carry_a_tangent(eq, mode):
    ops = operands(eq)
    warm(eq, *ops)
    for n, t in enumerate(ops):
        tangent = rand(*t.shape)
        with fwad.dual_level(), mode():
            out = einsum(eq, *ops[:n], fwad.make_dual(t, tangent), *ops[n + 1 :])
            got = fwad.unpack_dual(out).tangent
        close(got, by_numpy(eq, *ops[:n], tangent, *ops[n + 1 :]))


@each("eq", [MM, "bij,bjk->kbi", "ij,ij->ij", "ij,jk,kl->il"])
@falls_back
def test_backward_uses_what_saved_tensor_hooks_return(eq):
    """Offloading hooks give back the same values with other strides."""
    ops = [t.detach().mT.contiguous().mT.requires_grad_() for t in operands(eq)]
    want = grads(oracle(eq, *ops), ops)
    pack = lambda t: t.detach().clone(memory_format=torch.contiguous_format)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
        out = einsum(eq, *ops)
    for t in ops:
        t.data.fill_(NAN)
    close(grads(out, ops), want)


@falls_back
def test_hooks_see_what_torch_would_save():
    a, b = rand(3, 4, 5, grad=True), rand(5, 6, 4, grad=True)

    def scenario(fn):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            fn("ijk,klj->li", a, b), fn("ijk,klj->li", a, b.detach())
        return saved

    agree(scenario)


def test_backward_computes_only_what_is_asked_for(route):
    a, b = operands(MM, grad=True)
    out, seed = einsum(MM, a, b), rand(3, 5)
    with torch.profiler.profile() as trace:
        torch.autograd.grad(out, a, seed)
    assert [event.name for event in trace.events()].count("aten::mm") == (route == "aten")


@each("options", [{}, {"memory_limit": 40_000}], ids=str)
def test_an_operand_from_inference_mode_beside_one_that_needs_a_gradient(options):
    with torch.inference_mode():
        constant = rand(60, 60)
    x = rand(60, 60, grad=True)
    got = einsum("ij,jk,kl->il", constant, x, constant, **options)
    plain = constant.clone()
    close(grads(got, [x]), grads(plain @ x @ plain, [x]))
