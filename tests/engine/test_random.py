"""Seeded random contractions. EINSUM_SEED and EINSUM_FUZZ give others, and more."""

import contextlib
import math
import random

import pytest
import torch

from common import FUZZ, SEED, each, on_engine, slow_cases
from fasteinsum import einsum
from fasteinsum._extension import engine
from helpers import (
    INTS,
    MM,
    bf16,
    both_routes,
    by_numpy,
    c64,
    c128,
    f16,
    f32,
    f64,
    oracle,
    shapes_of,
    shares_memory,
    whole,
    wide,
)
from random_problems import random_problem, random_tensor

pytestmark = both_routes


def check_within_rounding(got, want, scale, dtype, exact, terms, steps):
    """scale is the same computation on absolute values, which bounds the rounding error."""
    assert got.shape == want.shape, f"shape {tuple(got.shape)}, expected {tuple(want.shape)}"
    assert got.dtype == dtype, f"dtype {got.dtype}, expected {dtype}"
    if dtype in (f16, bf16):
        info = torch.finfo(dtype)
        limit = 2 * (steps + 1) * info.eps * scale + 8 * terms * info.tiny * info.eps
    elif exact and (dtype not in (f32, c64) or not scale.numel() or scale.max() < 2**22):
        limit = 0 * scale
    else:
        limit = (8 * steps + 2 * math.sqrt(terms)) * torch.finfo(dtype).eps * scale
    error = (wide(got) - want).abs()
    assert (error <= limit).all(), f"{int((~(error <= limit)).sum())} wrong, by up to {error.max()}"


@contextlib.contextmanager
def empty_is_nan(on):
    """Memory that the engine allocates is full of NaN, which exposes output that is never written."""
    engine.poison_new_tensors(on)
    try:
        yield
    finally:
        engine.poison_new_tensors(False)


def check_random_case(seed, notes, device="cpu"):
    rng = random.Random(seed)
    torch.default_generator.manual_seed(seed)
    dtype = rng.choice([f32] * 6 + [f64] * 3 + [c64, c64, c128, bf16, f16, torch.int64])
    if device != "cpu" and (dtype in INTS or (device == "mps" and dtype in (f64, c128))):
        dtype = f32  # the device has no bmm for these
    low = dtype in (f16, bf16)
    eq, shapes, explicit, terms = random_problem(rng, 1000 if low else rng.choice([3000, 400_000, 400_000]))
    exact = dtype in INTS or rng.random() < 0.5
    plain = rng.random() < 0.2
    ops, buffers = zip(*[random_tensor(rng, s, dtype, exact, plain, device) for s in shapes])
    notes += [repr(eq), str(dtype)] + [
        f"{tuple(t.shape)} strides {t.stride()} conj={t.is_conj()} neg={t.is_neg()}" for t in ops
    ]
    snapshots = [b.clone() for b in buffers]
    check = lambda *x: check_within_rounding(*x, dtype, exact, terms, len(ops))

    want = by_numpy(explicit, *ops)
    exact_ops = [wide(t).clone().requires_grad_() for t in ops]
    abs_ops = [t.detach().abs().requires_grad_() for t in exact_ops]
    scale = oracle(explicit, *abs_ops)
    with empty_is_nan(rng.random() < 0.5):
        with on_engine():
            got = einsum(eq, *ops)
        check(got, want, scale)
        assert torch.equal(einsum(eq, *ops), got), "the second call differs from the first"
        theirs = oracle(eq, *ops)
        assert got.is_contiguous() or not theirs.is_contiguous(), "torch's result is contiguous"
        if got.numel():
            assert len(ops) > 2 or got.stride() == theirs.stride(), (
                f"strides {got.stride()}, torch has {theirs.stride()}"
            )
            aliases = lambda r: [shares_memory(r, t) for t in ops]
            assert aliases(got) == aliases(theirs), "aliasing differs from torch's"

        if dtype not in INTS:
            chosen = [n for n in range(len(ops)) if rng.random() < 0.75] or [0]
            leaves = [t.detach().requires_grad_(n in chosen) for n, t in enumerate(ops)]
            g, _ = random_tensor(rng, tuple(want.shape), dtype, exact, plain, device)
            notes.append(f"gradients of {chosen}, cotangent strides {g.stride()} conj={g.is_conj()}")
            pull = lambda out, xs, v: torch.autograd.grad(out, [xs[n] for n in chosen], v)
            out = einsum(eq, *leaves)
            check(out, want, scale)
            for triple in zip(
                pull(out, leaves, g),
                pull(oracle(explicit, *exact_ops), exact_ops, wide(g)),
                pull(scale, abs_ops, wide(g).abs()),
            ):
                check(*triple)
    for buffer, snapshot in zip(buffers, snapshots):
        assert torch.equal(buffer.view(torch.uint8), snapshot.view(torch.uint8)), "input changed"


@each("batch", [*range(3), *slow_cases(*range(3, 12))])
@pytest.mark.learns_on_device
def test_random_equations(batch, device):
    for n in range(int(150 * FUZZ)):
        seed, notes = (SEED * 12 + batch) * 1_000_000 + n, []
        try:
            check_random_case(seed, notes, device)
        except Exception as error:
            raise AssertionError("\n".join([f"check_random_case({seed}, [])", *notes, str(error)])) from error


SWEPT = [MM, "ij,kj->ik", "ji,jk->ik", "ji,kj->ki", "ij,j->i", "ji,j->i", "ij,ij->i", "ij,ij->j"]
SWEPT += ["ij,ji->", "i,j->ij", "ij->i", "ij->j", "bij,bjk->bik", "ijb,jkb->ikb", "ibj,kjb->kbi"]


@each("dtype", [f32, *slow_cases(f64, c64)], ids=str)
@each("eq", SWEPT)
def test_every_size_up_to_70_and_some_long_ones(eq, dtype):
    """Each of i, j and k takes every size once, and also crosses usual cache block sizes."""
    rng = random.Random(SEED)
    sizes = list(zip(*[rng.sample(range(1, 71), 70) for _ in range(3)]))
    sizes += [p for n in (257, 1031) for p in [(n, 7, 19), (19, n, 7), (7, 19, n)]]
    pool = whole(1 << 16, dtype=dtype)
    for ijk in sizes:
        ops = []
        for shape in shapes_of(eq, dict(zip("ijk", ijk), b=3)):
            start = rng.randrange(1000)
            ops.append(pool[start : start + math.prod(shape)].view(shape))
        want = oracle(eq, *map(wide, ops)).to(dtype)
        assert torch.equal(einsum(eq, *ops), want), [t.shape for t in ops]
