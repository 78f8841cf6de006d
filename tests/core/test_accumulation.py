"""alpha and beta."""

import itertools
import random

import numpy as np
import pytest
import torch

import fasteinsum
from common import FUZZ, SEED, each, falls_back, on_engine, python
from fasteinsum import EinsumError, einsum
from helpers import (
    INTS,
    MM,
    NAN,
    SCALING_KERNELS,
    bf16,
    both_routes,
    by_numpy,
    c64,
    c128,
    close,
    f16,
    f32,
    f64,
    grads,
    numpy_oracle,
    operands,
    oracle,
    rand,
    same,
    shapes_of,
    takes,
    whole,
    wide,
)
from random_problems import random_array, random_problem, random_tensor


def random_out(rng, shape, dtype):
    """With any strides that keep its elements apart."""
    order = rng.sample(range(len(shape)), len(shape))
    steps = [rng.choice([1, 1, 1, 2]) for _ in shape]
    buffer = whole(*(shape[n] * steps[n] for n in order), dtype=dtype, top=2)
    return buffer.permute([order.index(n) for n in range(len(shape))])[
        tuple(slice(None, None, n) for n in steps)
    ]


@both_routes
def test_random_accumulations(threads):
    for seed in range(int(700 * FUZZ)):
        rng = random.Random(SEED * 1_000_000 + seed)
        threads(rng.choice([1, 3]))
        dtype = rng.choice([f32, f32, f64, f64, c64, c128, torch.int64, f16, bf16])
        eq, shapes, explicit, _ = random_problem(
            rng, 30 if dtype in (f16, bf16) else rng.choice([3000, 200_000])
        )
        ops = [random_tensor(rng, shape, dtype, True, rng.random() < 0.4)[0] for shape in shapes]
        factors = [0, 1, -2, 3] + [0.5] * (dtype not in INTS) + [1 - 2j] * dtype.is_complex
        alpha, beta, product = rng.choice(factors), rng.choice(factors), by_numpy(explicit, *ops)
        out = random_out(rng, product.shape, dtype)
        want = (alpha * product + beta * wide(out)).to(dtype)
        if beta == 0 and dtype not in INTS:
            out.fill_(NAN)
        slack = dict(rtol=0.02, atol=1) if dtype in (f16, bf16) else dict(rtol=1e-6, atol=0)
        note = lambda text: f"{seed} {eq} {shapes} {dtype} {alpha} {beta}: {text}"
        assert einsum(eq, *ops, out=out, alpha=alpha, beta=beta) is out
        close(out, want, msg=note, **slack)
        close(einsum(eq, *ops, alpha=alpha), (alpha * product).to(dtype), msg=note, **slack)


@each("dtype", [torch.int8, bf16, f32, c128], ids=str)
@each("kernel", SCALING_KERNELS)
def test_every_native_kernel_adds_each_output_once(kernel, dtype, switch):
    switch(aten_on_cpu=False, kernel=kernel)
    rng, runs = random.Random(SEED), 0
    for eq, j in itertools.product(
        ["aij,bkj->iakb", "aij,bkj->bkai", "iaj,kja->kia", "aij,bj->iab", "abj,aji->iab"], (3, 37, 700)
    ):
        ops = [whole(*shape, dtype=dtype, top=1) for shape in shapes_of(eq, dict(a=3, b=5, i=37, j=j, k=19))]
        product = by_numpy(eq, *ops)
        out = random_out(rng, product.shape, dtype)
        want = -product + 2 * wide(out)
        try:
            einsum(eq, *ops, out=out, alpha=-1, beta=2)
        except RuntimeError as refusal:
            assert "does not apply" in str(refusal)
            continue
        same(out, (want.long() if dtype in INTS else want).to(dtype))
        runs += 1
    assert (runs > 0) == takes(kernel, dtype)


@each("eq", [MM, "ij,jk->ki", "ij->ji", "i,j->ij", "ij,jk,kl->il"])
def test_native_accumulation_makes_no_temporary_and_no_new_plan(eq, switch):
    switch(aten_on_cpu=False)
    ops = [
        whole(*shape)
        for shape in shapes_of(
            eq, dict(i=900, j=800 if "k" not in eq else 4, k=5 if "l" in eq else 700, l=600)
        )
    ]
    out = torch.zeros_like(oracle(eq, *ops))
    with torch.profiler.profile(profile_memory=True) as trace:
        for alpha, beta in [(2, 0), (-0.5, 1), (3, 0.25)]:
            einsum(eq, *ops, out=out, alpha=alpha, beta=beta)
    assert max(abs(event.cpu_memory_usage) for event in trace.events()) < out.nbytes // 8
    assert fasteinsum.cache_info()[:2] == (2, 1)
    same(out, 3.375 * oracle(eq, *ops))


@both_routes
def test_out_may_overlap_an_operand():
    a = whole(40, 40)
    for eq, ops in [(MM, [a, a]), ("ij->ji", [a])]:
        want = 2 * oracle(eq, *ops) - a
        same(einsum(eq, *ops, out=a, alpha=2, beta=-1), want)


@both_routes
@each("eq, limit", [("bid,bjd,bje->bie", 100_000), ("bid,bjd,bje->b", 2000)])
def test_plans_and_memory_limits(eq, limit):
    x = whole(2, 200, 4, dtype=f64)
    product = oracle(eq, x, x, x)
    planned = fasteinsum.plan(eq, x, x, x, optimize=False, memory_limit=limit)
    assert planned._problem().describe().extents
    for convert in (torch.clone, lambda t: t.clone().numpy()):
        with on_engine():
            got = planned(*[convert(x)] * 3, out=convert(product), alpha=-2, beta=0.5)
        same(torch.as_tensor(got), -1.5 * product)
        same(torch.as_tensor(planned(*[convert(x)] * 3, alpha=3)), 3 * product)


@both_routes
def test_gradients():
    def accumulate(a, b, total):
        return einsum(MM, a, b, out=total.clone(), alpha=-2, beta=0.5)

    ops = [*operands(MM, grad=True), rand(3, 5, grad=True)]
    close(grads(accumulate(*ops), ops), grads(-2 * ops[0] @ ops[1] + 0.5 * ops[2], ops))
    with pytest.raises(RuntimeError, match="leaf"):
        einsum(MM, *ops[:2], out=ops[2], beta=2)
    close(torch.vmap(lambda row: einsum("j,jk", row, ops[1], alpha=2))(ops[0]), 2 * ops[0] @ ops[1])


@falls_back
def test_under_compile():
    (a, b), total = operands(MM), rand(3, 5)
    want = 2 * a @ b - total
    torch.compile(
        lambda: einsum(MM, a, b, out=total, alpha=2, beta=-1), backend="aot_eager", fullgraph=True
    )()
    close(total, want)


def test_factors_promote_as_in_a_product():
    a = whole(3, 3, dtype=torch.int64)
    same(einsum(MM, a, a, alpha=0.5), a @ a * 0.5)
    same(einsum(MM, a, a, alpha=np.int64(2**60 + 1)), a @ a * (2**60 + 1))
    total = whole(3, 3, dtype=c64)
    same(
        einsum(MM, a.float(), a.float(), out=total.clone(), alpha=1j, beta=torch.tensor(2.0)),
        1j * (a @ a) + 2 * total,
    )
    assert np.array_equal(einsum(MM, a.numpy(), a.numpy(), alpha=1j), 1j * (a @ a).numpy())
    for convert in (torch.clone, lambda t: t.clone().numpy()):
        x = convert(a)
        for options in [dict(beta=1), dict(out=x, alpha=0.5), dict(out=x, beta=0.5), dict(out=x[:0], beta=1)]:
            with pytest.raises(EinsumError):
                einsum(MM, x, x, **options)
        assert (x == convert(a)).all()
        with pytest.raises(TypeError, match="alpha must be a number"):
            einsum(MM, x, x, alpha="2")


def test_random_arrays():
    for seed in range(int(500 * FUZZ)):
        rng = random.Random(SEED * 1_000_000 + seed)
        _, shapes, eq, _ = random_problem(rng, rng.choice([3000, 100_000]))
        dtype = rng.choice(["i4", "u2", "f4", "f8", "c16"])
        ops = [random_array(rng, shape, dtype) for shape in shapes]
        product = numpy_oracle(eq, *ops)
        out = random_array(rng, product.shape, dtype, writeable=True)
        want = product + product + product + out + out
        assert einsum(eq, *ops, out=out, alpha=3, beta=2) is out and np.array_equal(out, want), (seed, eq)


def test_pyscf():
    python(
        "-c",
        """
import sys, numpy, fasteinsum
sys.modules["pytblis"] = None  # with which pyscf refuses these keywords
from pyscf import lib
fasteinsum.patch(numpy=True)
a, total = numpy.arange(900.0).reshape(30, 30), numpy.ones((30, 30))
assert lib.einsum("ij,jk->ki", a, a, out=total, alpha=-2, beta=0.5) is total
assert numpy.array_equal(total, 0.5 - 2 * (a @ a).T)
assert numpy.array_equal(lib.einsum("ij,jk->ik", a, a, alpha=1j), 1j * a @ a)
assert sum(fasteinsum.cache_info()[:2]) == 2
""",
    )


@falls_back
def test_keywords_that_pyscf_ignores_are_not_applied(monkeypatch):
    """As pyscf 2.9 does."""
    from pyscf.lib import numpy_helper

    monkeypatch.setattr(numpy_helper, "EINSUM_BACKEND", None, raising=False)
    monkeypatch.setattr(numpy_helper, "contract", lambda subscripts, a, b, **ignored: a @ b)
    with fasteinsum.patch(numpy=True):
        assert numpy_helper.einsum("ij,jk->ik", np.eye(2), np.eye(2), alpha=3).trace() == 2


def test_an_early_sum_of_bfloat16_is_not_rounded_for_a_large_product():
    """Such a product may go to torch's mm, which would round its operands."""
    terms = torch.ones(256, 128, 2, dtype=torch.bfloat16)
    terms[:, ::2, 1], terms[:, 1::2, 1] = 2**-10, 0
    signs = torch.ones(128, 256, dtype=torch.bfloat16)
    signs[1::2] = -1
    assert (einsum("ijl,jkl->ik", terms, signs[..., None].expand(-1, -1, 2)) == 64 * 2**-10).all()
