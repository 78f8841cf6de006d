"""Log space, max-plus and min-plus, against the broadcast form."""

import itertools
import pickle
import random

import numpy as np
import pytest
import torch

import fasteinsum
from common import FUZZ, ROOT, SEED, each, linux, on_engine, python, slow
from fasteinsum import EinsumError, einsum
from helpers import (
    INF,
    INTS,
    MM,
    NAN,
    PRODUCT_KERNELS,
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
    takes,
    whole,
)
from random_problems import random_problem, random_tensor

REDUCTIONS = {"log": torch.logsumexp, "max_plus": torch.amax, "min_plus": torch.amin}
ONLY_MULTIPLY = "dot tiles", "few rows", "small matrices"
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


@slow
@both_routes
@each_semiring
def test_random_equations(semiring, device):
    for seed in range(int(400 * FUZZ)):
        rng = random.Random(SEED * 1_000_000 + seed)
        eq, shapes, explicit, _ = random_problem(rng, rng.choice([1000, 50_000]))
        dtype, spread = rng.choice([f32, f64][: 1 + (device != "mps")]), rng.choice([1, 1, 5, 20, 100, 1000])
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
@each_semiring
@each("kernel", [k for k in PRODUCT_KERNELS if k not in ONLY_MULTIPLY and takes(k, f32)])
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
        (close if semiring == "log" else same)(got, broadcast(eq, ops, semiring))
        runs += 1
    assert runs > 0


@both_routes
@each_semiring
@each("spread", [1, 900])
@each("eq", [MM, "iij,jk,kl->l", "bij,jk->b"])
def test_gradcheck(eq, spread, semiring):
    ops = [(x * spread).requires_grad_() for x in operands(eq)]
    call = lambda *xs: einsum(eq, *xs, semiring=semiring)
    assert torch.autograd.gradcheck(call, ops, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(call, ops, check_fwd_over_rev=True, fast_mode=True)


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


PEAK = """
import resource, torch, fasteinsum
def run(size):
    a = (torch.randn(size, size) * 300).requires_grad_()
    for semiring in "log", "max_plus":
        fasteinsum.einsum("ij,jk", a, a, semiring=semiring).sum().backward()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
print(-run(50) + run(500))
"""


@slow
@linux
def test_nothing_builds_the_broadcast_tensor(route):
    """That would take 477 MiB."""
    assert int(python("-c", PEAK, env={"FASTEINSUM_ENGINE": route}).stdout) < 150


@each("dtype", [f32, f64], ids=str)
@each("spread", [1, 8, 20, 40, 300, 1000])
@each("mask", [None, -INF, -1e9, "least"])
def test_large_products_in_log_space(mask, spread, dtype):
    a, b = rand(70, 600, dtype=dtype) * spread, rand(600, 61, dtype=dtype) * spread
    if mask:
        a[torch.rand_like(a) < 0.3] = b[:, 3] = torch.finfo(dtype).min if mask == "least" else mask
    ops, slack = [a.requires_grad_(), b.requires_grad_()], 16 * spread * torch.finfo(dtype).eps
    got, want = einsum(MM, *ops, semiring="log"), broadcast(MM, ops, "log")
    close(got, want, rtol=slack / spread, atol=slack)
    unmasked = [0, 1, 2, *range(4, 61)]
    expected = grads(broadcast(MM, [a, b[:, unmasked]], "log"), ops)
    close(grads(got[:, unmasked], ops), expected, rtol=0, atol=8 * slack)


@both_routes
def test_infinities_touch_only_the_gradients_that_depend_on_them():
    least = torch.finfo().min
    a = torch.tensor([[0.0, least], [INF, 0]], requires_grad=True)
    y = einsum(MM, a, torch.tensor([[least, 0.0], [least, 0.0]]), semiring="log")
    assert y[1].tolist() == [INF, INF]
    assert torch.autograd.grad(y[0, 1], a)[0].tolist() == [[1, 0], [0, 0]]


@both_routes
@each_semiring
def test_an_empty_result_passes_on_no_gradient(semiring):
    a = torch.zeros(2, 2, requires_grad=True)
    y = einsum("ij,i->i", a, torch.tensor([0.0, ZEROS[semiring]]), semiring=semiring)
    assert y[1] == ZEROS[semiring] and not torch.autograd.grad(y[1], a)[0].any()


def test_a_broadcast_counts_each_term_in_log_space():
    x = rand(3, 1).expand(3, 1000)
    for eq, ops in ("ij->i", [x]), ("ij,kj->ik", [x, x]), ("ij,ij->", [x, x]):
        close(einsum(eq, *ops, semiring="log"), broadcast(eq, ops, "log"))


TRANSFORMS = {
    "vmap": lambda f, a, b: torch.vmap(f, (0, None))(torch.stack([a, -a]), b),
    "grad": lambda f, a, b: torch.func.grad(lambda *xs: f(*xs).sin().sum(), (0, 1))(a, b),
    "jvp": lambda f, a, b: torch.func.jvp(f, (a, b), (a.cos(), b.cos())),
    "hessian": lambda f, a, b: torch.func.hessian(lambda x: f(x, b).sin().sum())(a),
    "forward twice": lambda f, a, b: torch.func.jacfwd(torch.func.jacfwd(lambda x: f(x, b).sin().sum()))(a),
    "grad of vmap": lambda f, a, b: torch.func.grad(lambda x: torch.vmap(f, (None, 0))(x, b[None]).sum())(a),
    "meta": lambda f, a, b: f(a.to("meta"), b.to("meta")).shape,
}


@both_routes
@each_semiring
@each("spread", [1, 300])
@each("transform", TRANSFORMS)
def test_transforms(transform, spread, semiring):
    eq, (a, b) = "ij,jk,lk->il", (x * spread for x in operands(MM))
    ours, theirs = (
        lambda x, y: einsum(eq, x, y, y, semiring=semiring),
        lambda x, y: broadcast(eq, [x, y, y], semiring),
    )
    close(TRANSFORMS[transform](ours, a, b), TRANSFORMS[transform](theirs, a, b))


@slow
@each_semiring
def test_compile_and_export(semiring):
    class Chain(torch.nn.Module):
        def forward(self, a, b):
            return einsum("ij,jk,lk->il", a, b, b, semiring=semiring)

    compiled = torch.compile(Chain(), fullgraph=True, dynamic=True)
    for rows in 3, 7:
        ops = [rand(rows, 4, grad=True), rand(4, 5, grad=True)]
        want = broadcast("ij,jk,lk->il", [*ops, ops[1]], semiring)
        for got in (
            compiled(*ops),
            torch.export.export(Chain(), tuple(ops)).run_decompositions().module()(*ops),
        ):
            close([got, grads(got, ops)], [want, grads(want, ops, retain_graph=True)])


@both_routes
@each_semiring
@each("eq", ["id,jd,je->ie", "id,jd,ij->", "id,jd,ij->d"])
def test_a_memory_limit(eq, semiring):
    ops = [rand(*shape, grad=True) for shape in shapes_of(eq, dict(i=90, j=80, d=3, e=2))]
    want, options = (
        broadcast(eq, ops, semiring),
        dict(semiring=semiring, optimize=False, memory_limit="40KiB"),
    )
    got = einsum(eq, *ops, **options)
    assert "SlicedEinsum" in got.grad_fn.name()
    close([got, grads(got, ops)], [want, grads(want, ops)])
    close(torch.tensor(einsum(eq, *[x.detach().numpy() for x in ops], **options)), want.detach())


@both_routes
@each("dtype", INTS, ids=str)
@each("semiring", ["max_plus", "min_plus"])
@each("eq", [MM, "ij,kj->ki", "ij,j->i", "ij,ij->", "ij->j", "ij,ij->ij"])
def test_integers_saturate(eq, semiring, dtype):
    limits = torch.iinfo(dtype)
    zero, best = (limits.min, max) if semiring == "max_plus" else (limits.max, min)
    values = torch.tensor(
        [limits.min, limits.min + 1, 0, 1, 7, limits.max // 2 + 1, limits.max - 1, limits.max], dtype=dtype
    )
    for j in 2, 70:
        size = dict(i=5, j=j, k=67)
        ops = [values[torch.randint(8, shape)] for shape in shapes_of(eq, size)]
        (*terms, output), want = eq.replace("->", ",").split(","), {}
        labels, lists = sorted(set("".join(terms))), [x.numpy() for x in ops]
        for index in itertools.product(*(range(size[label]) for label in labels)):
            at = dict(zip(labels, index))
            factors = [int(x[tuple(map(at.get, term))]) for x, term in zip(lists, terms)]
            term = zero if zero and zero in factors else min(max(sum(factors), limits.min), limits.max)
            place = tuple(map(at.get, output))
            want[place] = best(want.get(place, zero), term)
        for got in (
            einsum(eq, *ops, semiring=semiring).numpy(),
            np.asarray(einsum(eq, *lists, semiring=semiring)),
        ):
            assert got.dtype == lists[0].dtype and dict(np.ndenumerate(got)) == want


@each_semiring
def test_other_forms_and_options(semiring):
    a = whole(5, 5, dtype=f64)
    want = broadcast("ij,jk,kl->il", [a] * 3, semiring)
    planned = fasteinsum.plan("ij,jk,kl", a, a, a, semiring=semiring, optimize=[(1, 2), (0, 1)])
    close(pickle.loads(pickle.dumps(planned))(a, a, a, out=torch.empty(5, 10, dtype=f64)[:, ::2]), want)
    got = einsum("ij,jk,kl", a.numpy()[::-1], a.numpy(), a.numpy(), semiring=semiring)
    assert got.flags.owndata and np.allclose(got[::-1], want)
    assert np.allclose(einsum("ij,jk,kl", *[a.numpy().astype(">f8")] * 3, semiring=semiring), want)
    close(einsum("ij,jk,kl", *[a.to(bf16)] * 3, semiring=semiring), want.to(bf16))
    close(einsum("ij,jk,kl", a, a.long(), a, semiring=semiring), want)
    assert einsum("i->ii", a[0], semiring=semiring)[0].tolist() == [a[0, 0].item()] + [ZEROS[semiring]] * 4
    for x in a, a.numpy():
        assert (einsum(MM, x[:, :0], x[:0], semiring=semiring) == ZEROS[semiring]).all()


@each(
    "dtype, options, words",
    [
        (torch.int64, {}, "floating-point"),
        (torch.bool, {}, "floating-point"),
        (torch.complex64, {}, "floating-point"),
        (f32, dict(semiring="tropical"), "not one of"),
        (f32, dict(alpha=2), "alpha"),
        (torch.bool, dict(semiring="max_plus"), "signed integers"),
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


@slow
@each("name", ["crf", "coupled_cluster"])
def test_example(name):
    assert "agrees" in python(ROOT / f"examples/{name}.py").stdout


@each("semiring", ["min_plus", "max_plus"])
@each("wider", [torch.int32, torch.int64, torch.float32, torch.float64], ids=str)
@each("how", ["tensors", "arrays", "vmap", "mixed"])
def test_a_widened_integer_keeps_its_infinity(semiring, wider, how):
    sign = 1 if semiring == "min_plus" else -1
    none = torch.iinfo(torch.int16).max if sign == 1 else torch.iinfo(torch.int16).min
    a = torch.tensor([[none, sign * 20000], [none, none]], dtype=torch.int16)
    b = torch.tensor([[-sign * 5], [sign * 20000]], dtype=torch.int16)
    call = lambda a, b, dtype: einsum("ij,jk->ik", a, b, semiring=semiring, out_dtype=dtype)
    got = {
        "tensors": lambda: call(a, b, wider),
        "arrays": lambda: torch.tensor(call(a.numpy(), b.numpy(), str(wider).removeprefix("torch."))),
        "vmap": lambda: torch.vmap(lambda a: call(a, b, wider))(a[None])[0],
        "mixed": lambda: call(a, b.to(wider), None),
    }[how]()
    limits = None if wider.is_floating_point else torch.iinfo(wider)
    assert got.flatten().tolist() == [
        sign * 40000,
        (limits.max if sign == 1 else limits.min) if limits else sign * INF,
    ]


@each("semiring", ["log", "max_plus"])
@each(
    "equation, shapes",
    [("i->", [(1,)]), ("ij->i", [(3, 1)]), ("i,i->", [(1,), (1,)]), ("ij,k->i", [(2, 1), (1,)])],
)
def test_a_masked_sum_of_one_term_passes_on_no_gradient(semiring, equation, shapes):
    operands = [torch.full(shape, -INF, requires_grad=True) for shape in shapes]
    einsum(equation, *operands, semiring=semiring).sum().backward()
    assert not any(operand.grad.any() for operand in operands)


@each("semiring", ["log", "max_plus"])
@each("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_slices_leave_a_16_bit_gradient_as_it_is(semiring, dtype):
    a, b = (torch.randn(8, 20000) * 5 - 100).to(dtype), (torch.randn(20000, 8) * 5 - 100).to(dtype)

    def gradient(**options):
        x = a.clone().requires_grad_()
        return torch.autograd.grad(einsum("ij,jk->ik", x, b, semiring=semiring, **options)[0, 0], x)

    close(gradient(memory_limit="1MiB"), gradient())
