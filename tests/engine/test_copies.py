"""Permuted copies."""

import random

import torch

import fasteinsum
from common import FUZZ, SEED, each
from fasteinsum import einsum
from helpers import c128, f16, f32, f64, same


def random_view(rng, dtype):
    rank = rng.choice([2, 3, 4, 9])
    shape = [rng.choice([2, 3, 5, 16, 67, 130, 700] if rank < 9 else [2, 2, 3]) for _ in range(rank)]
    while torch.Size(shape).numel() > 200_000:
        shape[shape.index(max(shape))] //= 2
    shape[0] += 1
    words = torch.randint(256, (torch.Size(shape).numel() * dtype.itemsize,), dtype=torch.uint8)
    return words.view(dtype).view(shape)[1:].permute(rng.sample(range(rank), rank))


@each("dtype", [torch.uint8, f16, f32, f64, c128], ids=str)
@each("kernel", ["transpose", "shuffle"])
def test_every_bit_arrives_and_nothing_beside_it_changes(kernel, dtype, switch):
    switch(aten_on_cpu=False, kernel=kernel)
    rng, runs = random.Random(SEED), 0
    for _ in range(int(200 * FUZZ)):
        view = random_view(rng, dtype)
        padded = torch.zeros(*view.shape[:-1], view.shape[-1] + rng.choice([0, 0, 3]), dtype=dtype)
        want = padded.clone()
        want[..., : view.shape[-1]] = view
        try:
            einsum("...->...", view, out=padded[..., : view.shape[-1]])
        except RuntimeError as refusal:
            assert "does not apply" in str(refusal)
            continue
        same(padded.view(torch.uint8), want.view(torch.uint8))
        runs += 1
    assert runs > 10


@each("offset", [0, 1])
def test_a_copy_larger_than_the_caches(offset, switch):
    switch(aten_on_cpu=False, kernel="transpose")
    x = torch.randn(2064, 2200)
    same(einsum("ij->ji", x, out=torch.empty(x.numel() + 1)[offset:][: x.numel()].view(2200, 2064)), x.T)


def test_a_transposed_matrix_gets_the_kernel_for_it(switch):
    switch(aten_on_cpu=False)
    with fasteinsum.profile() as recorded:
        einsum("ij->ji", torch.ones(512, 512), out=torch.empty(512, 512))
    assert recorded.records[0].kernel == "transpose"
