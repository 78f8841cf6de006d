"""Calls on which a device is known to go wrong. The simulated MPS does, so each fails without its guard."""

import random

import pytest
import torch

from common import FUZZ, SEED, each
from devices.simulated import launches_of
from fasteinsum import einsum
from helpers import NAN, by_numpy, c64, f16, f32, oracle, same, whole
from random_problems import random_problem

BMM = "bij,bjk->bik"


@pytest.fixture(autouse=True)
def _aten(switch):
    switch(aten_on_cpu=True)


def assert_right(device, equation, *operands, **options):
    got = einsum(equation, *(x.to(device) for x in operands), **options)
    same(got.cpu(), by_numpy(equation, *operands).to(got.dtype))


def test_a_lazy_conjugate(device):
    a, b = whole(2, 3, 8, 8, dtype=c64)
    same(einsum(BMM, a.to(device), b.to(device).conj()).cpu(), a @ b.conj())


@each("dtype", [f32, f16], ids=str)
@each("length", [32766, 32767, 100_000])
def test_a_long_sum_of_wide_matrices(length, dtype, device):
    assert_right(
        device, BMM, whole(2, 16, length, dtype=dtype, top=1), whole(2, length, 16, dtype=dtype, top=1)
    )


@each("batch, length", [(1, 9), (3, 9), (1, 5000), (2, 5000), (7, 5000)])
def test_complex_operands_that_are_long_or_strided(batch, length, device):
    assert_right(
        device, "bji,bkj->bik", whole(batch, length, 3, dtype=c64), whole(batch, 4, length, dtype=c64)
    )


def test_a_batch_that_one_operand_lacks(device):
    """On other GPUs, so many matrices get a stride of 0 in place of a copy."""
    assert_right(device, "ij,bjk->bik", whole(40, 40), whole(600, 40, 700))


@each("output", ["ibk", "bik", "bki"])
@each("offset", [0, 1])
def test_an_out_with_strides_or_an_offset(output, offset, device):
    a, b = whole(16, 3, 16), whole(3, 16, 16)
    out = torch.empty(offset + 1, *oracle(f"ibj,bjk->{output}", a, b).shape, device=device)[offset]
    assert_right(device, f"ibj,bjk->{output}", a, b, out=out)


def test_a_factor_beside_an_out_that_holds_nan(device):
    a, b = whole(2, 3, 8, 8)
    out = torch.full((3, 8, 8), NAN, device=device)
    same(einsum(BMM, a.to(device), b.to(device), out=out, alpha=2).cpu(), 2 * a @ b)


def test_a_long_complex_sum_is_one_launch(device):
    x = torch.ones(2**20, dtype=c64, device=device)
    assert launches_of(lambda: einsum("i,i->", x, x))[0] == ["mm"]


@each("equation", ["ij->i", "ij->j", "bhij->bhi", "bhij->bj"])
def test_a_sum_gets_a_contiguous_input(equation, device):
    x = torch.ones([5] * len(equation.partition("->")[0]), device=device)
    assert launches_of(lambda: einsum(equation, x))[0] == ["sum"]


def test_no_more_launches_than_torchs_unless_that_saves_a_copy(device):
    """The layouts of intermediates are chosen step by step, so a chain can cost a copy more, if rarely."""
    count, worse, chains = int(1500 * FUZZ), [], []
    for seed in range(SEED * count, (SEED + 1) * count):
        equation, shapes, _, _ = random_problem(random.Random(seed), 100_000)
        operands = [torch.ones(shape, device=device) for shape in shapes]
        (ours, our_bytes), (theirs, their_bytes) = (
            launches_of(lambda: f(equation, *operands)) for f in (einsum, oracle)
        )
        if len(ours) > len(theirs) and our_bytes >= their_bytes:
            (chains if len(shapes) > 2 else worse).append(
                f"{equation} {shapes}: {ours}, and by torch {theirs}"
            )
    assert not worse and len(chains) <= count / 200, "\n".join(worse + chains)
