"""Log space, max-plus and min-plus, against the broadcast form."""

import pickle
import random

import numpy as np
import pytest
import torch

import fasteinsum
from common import FUZZ, ROOT, SEED, each, on_engine, python
from fasteinsum import EinsumError, einsum
from fasteinsum._extension import engine
from fasteinsum._torch.semirings import tropical
from helpers import (
    INF,
    MM,
    NAN,
    bf16,
    both_routes,
    close,
    f32,
    f64,
    grads,
    operands,
    rand,
    same,
    shapes_of,
    whole,
)
from random_problems import random_problem, random_tensor

REDUCTIONS = {"log": torch.logsumexp, "max_plus": torch.amax, "min_plus": torch.amin}
ZEROS = {"log": -INF, "max_plus": -INF, "min_plus": INF}
each_semiring = each("semiring", REDUCTIONS)


def broadcast(eq, ops, semiring):
    terms, output = eq.split("->")[0].split(","), eq.split("->")[1]
    labels = "".join(dict.fromkeys(output + "".join(terms)))
    total = 0
    for term, x in zip(terms, ops):
        own = "".join(c for c in labels if c in term)
        total = (
            total
            + torch.einsum(f"{term}->{own}", x)[tuple(slice(None) if c in term else None for c in labels)]
        )
    rows = total.reshape(*total.shape[: len(output)], total.shape[len(output) :].numel())
    return REDUCTIONS[semiring](rows, -1) if rows.shape[-1] else rows.sum(-1) + ZEROS[semiring]


@both_routes
@each_semiring
def test_random_equations(semiring, device):
    for seed in range(int(400 * FUZZ)):
        rng = random.Random(SEED * 1_000_000 + seed)
        eq, shapes, explicit, _ = random_problem(rng, rng.choice([1000, 50_000]))
        dtype, spread = rng.choice([f32, f64][: 1 + (device != "mps")]), rng.choice([1, 1, 1000])
        ops = [random_tensor(rng, shape, dtype, False, device=device)[0] for shape in shapes]
        if spread > 1:
            ops = [(x * spread).where(torch.rand_like(x) < 0.8, ZEROS[semiring]) for x in ops]
        slack = dict(
            rtol=1e-5, atol=3e-6 * spread * len(ops), msg=lambda text: f"{seed} {eq} {shapes}: {text}"
        )
        want = broadcast(explicit, ops, semiring)
        close(einsum(eq, *ops, semiring=semiring), want, **slack)

        leaves = [x.detach().requires_grad_() for x in ops]
        got = einsum(eq, *leaves, semiring=semiring)
        close(got, want, **slack)
        found = grads(got, leaves)
        assert all(gradient.isfinite().all() for gradient in found)
        if dtype == f64:  # ties would make gradients differ, and -inf would make the reference's NaN
            leaves = [(torch.randn_like(x.contiguous()) * spread).requires_grad_() for x in ops]
            close(
                grads(einsum(eq, *leaves, semiring=semiring), leaves),
                grads(broadcast(explicit, leaves, semiring), leaves),
                **slack,
            )


@each("dtype", [f32, f64], ids=str)
@each("semiring", ["max_plus", "min_plus"])
@each("kernel", [kernel for kernel in engine.KERNELS if kernel != "dot tiles"])  # which only add and multiply
def test_every_native_kernel(kernel, semiring, dtype, switch):
    switch(aten_on_cpu=False, kernel=kernel)
    runs = 0
    for eq, j in [("aij,bkj->iakb", 37), ("aij,bkj->bkai", 700), ("aij,kj->kai", 700), ("ij,ij->", 9000)]:
        ops = [
            rand(*shape, dtype=dtype) + 9 * (-1) ** (semiring == "max_plus")
            for shape in shapes_of(eq, dict(a=3, b=2, i=13, j=j, k=19))
        ]
        ops[0].view(-1)[5], ops[1].view(-1)[9] = NAN if eq[-1] != ">" else 0, ZEROS[semiring]
        try:
            with on_engine():
                got = einsum(eq, *ops, semiring=semiring)
        except RuntimeError as refusal:
            assert "does not apply" in str(refusal)
            continue
        same(got, broadcast(eq, ops, semiring))
        runs += 1
    assert runs > 0


@both_routes
@each_semiring
@each("spread", [1, 900])
@each("eq", [MM, "iij,jk,kl->l", "bij,jk->b"])
def test_gradcheck(eq, spread, semiring):
    ops = [(x * spread).requires_grad_() for x in operands(eq)]
    call = lambda *xs: einsum(eq, *xs, semiring=semiring)
    assert torch.autograd.gradcheck(call, ops) and torch.autograd.gradgradcheck(call, ops)


@both_routes
@each("dtype", [f32, f64], ids=str)
def test_log_keeps_its_range(dtype):
    a = torch.tensor([[0, -900.0], [-900, 0], [-INF, -INF], [INF, 0]], dtype=dtype)
    b = torch.tensor([[-900.0, 0, -INF], [0, -INF, -1800]], dtype=dtype)
    close(einsum(MM, a, b, semiring="log"), broadcast(MM, [a, b], "log"))
    a = a[:3].requires_grad_()
    (marginals,) = torch.autograd.grad(einsum(MM, a, b, semiring="log"), a, torch.ones(3, 3, dtype=dtype))
    close(marginals, torch.tensor([[1.5, 1.5], [1, 2], [0, 0]], dtype=dtype))


@both_routes
@each("semiring", ["max_plus", "min_plus"])
@each("size", [3, 40])
def test_a_tie_goes_to_the_first_term(size, semiring):
    a, b = torch.zeros(2, size, size).unbind()
    (gradient,) = torch.autograd.grad(einsum(MM, a.requires_grad_(), b, semiring=semiring).sum(), a)
    assert gradient[:, 0].eq(size).all() and not gradient[:, 1:].any()


@both_routes
@each_semiring
def test_nothing_builds_the_broadcast_tensor(semiring, monkeypatch):
    monkeypatch.setattr(tropical, "BLOCK_ELEMENTS", 1 << 13)
    eq, ops = "bij,bjk->bik", [(rand(2, 64, 64) * 900).requires_grad_() for _ in range(2)]
    with torch.profiler.profile(profile_memory=True) as trace:
        got = einsum(eq, *ops, semiring=semiring)
        found = grads(got, ops)
    assert max(event.self_cpu_memory_usage for event in trace.events()) <= 4 * got.nbytes
    close([got, found], [want := broadcast(eq, ops, semiring), grads(want, ops)])


@each_semiring
def test_other_forms_and_options(semiring):
    a = whole(5, 5, dtype=f64)
    want = broadcast("ij,jk,kl->il", [a] * 3, semiring)
    planned = fasteinsum.plan("ij,jk,kl", a, a, a, semiring=semiring, optimize=[(1, 2), (0, 1)])
    close(pickle.loads(pickle.dumps(planned))(a, a, a, out=torch.empty(5, 10, dtype=f64)[:, ::2]), want)
    got = einsum("ij,jk,kl", a.numpy()[::-1], a.numpy(), a.numpy(), semiring=semiring)
    assert got.flags.owndata and np.allclose(got[::-1], want)
    close(einsum("ij,jk,kl", *[a.to(bf16)] * 3, semiring=semiring), want.to(bf16))
    close(einsum("ij,jk,kl", a, a.long(), a, semiring=semiring), want)
    assert einsum("i->ii", a[0], semiring=semiring)[0].tolist() == [a[0, 0].item()] + [ZEROS[semiring]] * 4
    assert einsum(MM, a[:, :0], a[:0], semiring=semiring).eq(ZEROS[semiring]).all()


@each(
    "dtype, options, words",
    [
        (torch.int64, {}, "floating-point"),
        (torch.bool, {}, "floating-point"),
        (torch.complex64, {}, "floating-point"),
        (f32, dict(semiring="tropical"), "not one of"),
        (f32, dict(alpha=2), "alpha"),
        (f32, dict(memory_limit=10**6), "memory_limit"),
    ],
)
def test_what_makes_no_sense_is_refused(dtype, options, words):
    x = torch.ones(2, 2, dtype=dtype)
    for operand in (x, x.numpy()):
        with pytest.raises(EinsumError, match=words):
            einsum(MM, operand, operand, **{"semiring": "log"} | options)


def test_format_2_still_opens():
    planned = pickle.loads((ROOT / "tests/stored/plan_format_2.pickle").read_bytes())
    ops = operands(MM)
    same(planned(*ops), broadcast(MM, ops, "max_plus"))


@each("name", ["crf", "coupled_cluster"])
def test_example(name):
    assert "agrees" in python(ROOT / f"examples/{name}.py").stdout
