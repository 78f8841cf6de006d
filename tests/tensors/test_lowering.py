"""The ATen route: what it launches and copies, and how it steers around each device's faults."""

import random

import pytest
import torch

from common import SEED, each, falls_back, python, slow
from fasteinsum import EinsumError, einsum
from helpers import (
    KINDS,
    MM,
    VIEWS,
    by_numpy,
    c64,
    c128,
    f16,
    f32,
    meta,
    operands,
    oracle,
    rand,
    same,
    shapes_of,
    steps_of,
    warm,
    whole,
)
from launches import count_work
from random_problems import random_problem, random_tensor


@pytest.fixture(autouse=True)
def _aten(switch):
    switch(aten_on_cpu=True)


def launched(eq, *ops):
    return count_work(lambda: einsum(eq, *ops))


@each("size", [3, 24])
@each("eq", ["abc,eb->aec", "jk,ijkl->il", "ikj,kjl->il", "bid,bjd->bij"])
def test_nothing_is_copied(eq, size, device):
    """A GPU gets a copy in place of calls that are too small to fill it, but no more than torch makes."""
    ops = [torch.ones([size] * len(term), device=device) for term in eq.split("->")[0].split(",")]
    allowed = 0 if device == "cpu" else count_work(lambda: oracle(eq, *ops)).copied_bytes
    assert launched(eq, *ops).copied_bytes <= allowed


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


def products(eq, *ops, **options):
    """The result, and the shapes and strides of the operands of each matrix product."""
    pytest.importorskip("torch", minversion="2.12")  # whose profiler first reports strides
    with torch.profiler.profile(record_shapes=True) as trace:
        result = einsum(eq, *ops, **options)
    events = [
        event
        for event in trace.events()
        if event.cpu_parent and event.cpu_parent.name == "fasteinsum::einsum"
    ]
    names = [event.name for event in events]
    assert not {"aten::baddbmm_", "aten::addmm_"} & set(names)
    return result, [e.structured_input_strides[:2] for e in events if e.name in ("aten::mm", "aten::bmm")]


@each("side, length, calls", [(16, 32766, 1), (16, 32767, 2), (16, 100_000, 4), (15, 100_000, 1)])
def test_mps_splits_only_long_sums_of_wide_matrices(side, length, calls):
    ops = meta(2, side, length), meta(2, length, 16)
    assert [steps_of("bij,bjk->bik", *ops, device=d)[0].launches for d in ("cuda", "mps")] == [1, calls]


def test_mps_gets_huge_tensors_whole_and_contiguous():
    q = meta(288, 4096, 64)
    steps = [steps_of("bid,bjd->bij", q, q, device=device)[0] for device in ("cuda", "mps")]
    assert [(step.kernel, step.copied_bytes) for step in steps] == [("bmm", 0), ("bmm", q.nbytes)]
    with pytest.raises(EinsumError, match="2\\^32"):
        steps_of("bij,bjd->bid", meta(288, 4096, 4096), q, device="mps")


def test_cuda_converts_where_its_widening_bmm_is_refused(switch):
    switch(aten_on_cpu=True, lower_as="cuda")  # the CPU has none either
    q = torch.full((2, 4, 64), 200.0, dtype=f16)
    assert einsum("bid,bjd->bij", q, q, out_dtype=f32).eq(2_560_000).all()


@each(
    "eq, shapes",
    [
        ("nctw,nkctv->kvw", [(32, 64, 300, 25), (32, 3, 64, 300, 25)]),
        ("bclhn,bclhp->bchpn", [(8, 4, 256, 24, 128), (8, 4, 256, 24, 64)]),
        ("bhij,bjhd->bihd", [(4, 8, 1024, 1024), (4, 1024, 8, 80)]),
    ],
)
def test_a_gpu_gets_no_calls_too_small_to_fill_it(eq, shapes):
    (step,) = steps_of(eq, *[meta(*shape) for shape in shapes], device="cuda")
    assert step.kernel == ("mm" if eq.endswith("kvw") else "bmm")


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


@each("eq", KINDS + VIEWS)
def test_autocast_gives_the_dtype_that_torch_gives_on_the_device(eq, device):
    ops = [t.to(device) for t in operands(eq, f32)]
    with torch.autocast(device):
        assert einsum(eq, *ops).dtype == oracle(eq, *ops).dtype


def test_cuda_graph_captures_a_cached_plan(device, pytestconfig):
    if device != "cuda" or pytestconfig.getoption("--simulate"):
        pytest.skip("needs --device cuda, and a real one")
    eq = "bij,jk,kl->bli"
    ops = [whole(*shape).cuda() for shape in shapes_of(eq)]
    warm(eq, *ops)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = einsum(eq, *ops)
    ops[0].add_(1)
    graph.replay()
    same(out, oracle(eq, *ops))


@slow
def test_environment_variable_selects_the_route():
    script = "import torch, fasteinsum; print(fasteinsum.plan('ij,jk', (64, 64), (64, 64)))"
    assert " mm " in python("-c", script, env={"FASTEINSUM_ENGINE": "aten"}).stdout


@each(
    "eq",
    [
        "bihd,bjhd->bhij",
        "bhij,bjhd->bihd",
        "nkctv,kvw->nctw",
        "bclhn,bclhp->bchpn",
        "bij,bjk->bik",
        "bij,jk->bik",
    ],
)
@falls_back
def test_with_backward_a_gpu_copies_and_launches_no_more_than_torch(eq, switch):
    switch(aten_on_cpu=True, lower_as="cuda")
    ops = [
        rand(*[9 + "bihdjnkctvwlp".index(c) for c in term], dtype=f32, grad=True)
        for term in eq.split("->")[0].split(",")
    ]
    seed = torch.ones_like(oracle(eq, *ops), memory_format=torch.contiguous_format)
    ours, theirs = (
        count_work(lambda: torch.autograd.grad(fn(eq, *ops), ops, seed)) for fn in (einsum, oracle)
    )
    assert ours.copied_bytes <= theirs.copied_bytes and len(ours.kernels) <= len(theirs.kernels)


@each("eq", ["bik,ji->bjk", "ac,ae->ce", "ac,ae->ec"])
def test_mm_on_the_cpu_gets_16_bit_rows(eq):
    ops = [whole(*[20] * len(term), dtype=f16, top=1) for term in eq.split("->")[0].split(",")]
    got, strides = products(eq, *ops)
    same(got, by_numpy(eq, *ops).half())
    assert strides and all(len(first) == 3 or first[-1] == 1 for first, _ in strides)
