"""The ATen route: what it launches and copies, and how it steers around each device's faults."""

import random

import pytest
import torch

from copies import count_work
from fasteinsum import einsum
from helpers import (
    KINDS,
    MM,
    SEED,
    VIEWS,
    by_numpy,
    c64,
    c128,
    each,
    f16,
    f32,
    meta,
    operands,
    oracle,
    python,
    rand,
    same,
    shapes_of,
    steps_of,
    warm,
    whole,
)
from random_problems import random_problem, random_tensor
from suites import load


@pytest.fixture(autouse=True)
def _aten(switch):
    switch(aten_on_cpu=True)


def launched(eq, *ops):
    return count_work(lambda: einsum(eq, *ops))


@each("size", [3, 24])
@each("eq", ["abc,eb->aec", "jk,ijkl->il", "ikj,kjl->il", "bid,bjd->bij"])
def test_nothing_is_copied(eq, size, device):
    ops = [torch.ones([size] * len(term), device=device) for term in eq.split("->")[0].split(",")]
    assert launched(eq, *ops).copied_bytes == 0


def test_only_the_smaller_operand_is_copied(device):
    large, small = torch.ones(90, 70, 80, device=device), torch.ones(80, 70, 4, device=device)
    assert launched("ijk,kjl->il", large, small).copied_bytes == small.nbytes


@each(
    "eq, kernels",
    [
        ("i,j->ij", ["mul"]),
        ("ij,ij->ij", ["mul"]),
        ("ij,->ij", ["mul"]),
        (MM, ["mm"]),
        ("b i d, b j d -> b i j", ["bmm"]),  # a sum after this bmm once cost MPS a factor of 50
        ("ijl,jk->ik", ["sum", "mm"]),
    ],
)
def test_only_the_needed_kernels_are_launched(eq, kernels, device):
    ops = [t.to(device) for t in operands(eq.replace(" ", ""), f32)]
    assert launched(eq, *ops).kernels == kernels


def test_an_axis_of_size_1_is_never_summed():
    assert launched("ij,jk->ik", rand(3, 1), rand(1, 4)).kernels == ["mul"]
    assert launched("ijl,jk->ik", rand(3, 4, 1), rand(4, 5)).kernels == ["mm"]


def test_an_expanded_axis_is_never_materialised():
    weights = rand(1, 1, 30, 40).expand(5, 6, 30, 40)
    assert launched("abij,abjk->abik", rand(5, 6, 20, 30), weights).copied_bytes == 0


def test_a_short_loop_avoids_a_large_copy():
    q = meta(2, 512, 8, 64)
    (step,) = steps_of("bihd,bjhd->bhij", q, q)
    assert (step.kernel, step.copied_bytes) == ("bmm, 2 calls", 0)


def test_mps_resolves_lazy_conjugates():
    a = meta(4, 8, 8, dtype=c64)
    copied = [steps_of("bij,bjk->bik", a, a.conj().mT, device=d)[0].copied_bytes for d in ("cuda", "mps")]
    assert copied == [0, a.nbytes]


@each("length, calls", [(32766, 1), (32767, 2), (100_000, 4)])
def test_mps_splits_long_sums(length, calls, switch):
    ops = whole(2, 3, length, top=1), whole(2, length, 4, top=1)
    assert steps_of("bij,bjk->bik", *ops, device="cuda")[0].launches == 1
    switch(aten_on_cpu=True, lower_as="mps")
    assert len(launched("bij,bjk->bik", *ops).kernels) == calls
    same(einsum("bij,bjk->bik", *ops), ops[0] @ ops[1])


@each("shape", [(288, 4096, 64), (1, 100_000, 64)])
def test_mps_splits_huge_results(shape):
    q = meta(*shape)
    assert steps_of("bid,bjd->bij", q, q, device="cuda")[0].launches == 1
    assert steps_of("bid,bjd->bij", q, q, device="mps")[0].launches >= shape[0] * shape[1] ** 2 / 2**31


def test_mps_never_gets_a_strided_out(switch):
    a, b, out = whole(64, 3, 64), whole(3, 64, 64), torch.empty(64, 3, 64)
    results = {}
    for lowering in ("cuda", "mps"):
        switch(aten_on_cpu=True, lower_as=lowering)
        results[lowering] = count_work(lambda: einsum("ibj,bjk->ibk", a, b, out=out.zero_())).copied_bytes
        same(out, oracle("ibj,bjk->ibk", a, b))
    assert results == {"cuda": 0, "mps": out.nbytes}


def test_float16_overflow_uses_a_widening_bmm_where_there_is_one():
    q = meta(4, 64, 64, dtype=f16)
    copied = [
        steps_of("bid,bjd->bij", q, q, out_dtype=f32, device=d)[0].copied_bytes for d in ("cuda", "mps")
    ]
    assert copied == [0, 4 * q.nbytes]


@each("lowering", ["cuda", "mps"])
def test_other_devices_lowerings_are_right(lowering, switch):
    switch(aten_on_cpu=True, lower_as=lowering)
    rng = random.Random(SEED)
    for _ in range(200):
        eq, shapes, explicit, _ = random_problem(rng, 100_000)
        ops = [random_tensor(rng, shape, c128, True)[0] for shape in shapes]
        same(einsum(eq, *ops), by_numpy(explicit, *ops))


def test_never_copies_more_than_torch():
    for case in load("tiny") + load("reported") + load("dtypes")[:5]:
        ops = case.operands("cpu")
        theirs = count_work(lambda: oracle(case.equation, *ops))
        assert launched(case.equation, *ops).copied_bytes <= theirs.copied_bytes, case.name


@each("eq", KINDS + VIEWS)
def test_autocast_gives_the_dtype_that_torch_gives_on_the_device(eq, device):
    ops = [t.to(device) for t in operands(eq, f32)]
    with torch.autocast(device):
        assert einsum(eq, *ops).dtype == oracle(eq, *ops).dtype


def test_cuda_graph_captures_a_cached_plan(device):
    if device != "cuda":
        pytest.skip("needs --device cuda")
    eq = "bij,jk,kl->bli"
    ops = [whole(*shape).cuda() for shape in shapes_of(eq)]
    warm(eq, *ops)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = einsum(eq, *ops)
    ops[0].add_(1)
    graph.replay()
    same(out, oracle(eq, *ops))


def test_environment_variable_selects_the_route():
    script = "import fasteinsum; print(fasteinsum.plan('ij,jk', (64, 64), (64, 64)))"
    assert " mm " in python("-c", script, env={"FASTEINSUM_ENGINE": "aten"}).stdout
