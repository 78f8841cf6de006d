"""The CPU kernels, each forced in turn. tests/kernels has more, without torch."""

import itertools
import mmap
import os
import random

import pytest
import torch

from common import SEED, each, linux, python, slow
from fasteinsum import einsum
from fasteinsum._extension import engine
from helpers import (
    INTS,
    MM,
    PRODUCT_KERNELS,
    bf16,
    by_numpy,
    c64,
    c128,
    close,
    f16,
    f32,
    f64,
    meta,
    oracle,
    same,
    shapes_of,
    steps_of,
    takes,
    whole,
)
from random_problems import random_tensor

PATTERNS = [
    ("bij,bjk->bik", dict(b=3, i=29, j=70, k=37)),
    ("ji,kj->ki", dict(i=45, j=1100, k=19)),
    ("ijb,kjb->ikb", dict(b=19, i=23, j=40, k=21)),
    ("iaj,jbk->abki", dict(a=3, b=5, i=11, j=6, k=3)),
    ("ij,kj->ik", dict(i=9, j=77, k=5)),
    ("bij,bjk->bik", dict(b=2, i=11, j=43, k=1101)),
    ("aij,bkj->iakb", dict(a=3, b=4, i=11, j=21, k=6)),
    ("ij,ji->", dict(i=96, j=500)),
    ("ij->j", dict(i=700, j=35)),
]


def forced(kernel, eq, *ops, **options):
    """The result, or None if the forced kernel does not apply."""
    try:
        got = einsum(eq, *ops, **options)
    except RuntimeError as refusal:
        assert "does not apply" in str(refusal)
        return None
    assert all(step.kernel.startswith(kernel.split()[0]) for step in steps_of(eq, *ops))
    return got


@pytest.fixture(autouse=True)
def _native(switch):
    switch(aten_on_cpu=False)


@each("dtype", [torch.int8, torch.int32, torch.int64, f16, bf16, f32, f64, c64, c128], ids=str)
@each("kernel", PRODUCT_KERNELS)
def test_every_native_kernel_is_exact(kernel, dtype, switch):
    switch(aten_on_cpu=False, kernel=kernel)
    rng, runs = random.Random(SEED), 0
    for (eq, sizes), plain in itertools.product(PATTERNS, (True, False)):
        ops = [random_tensor(rng, shape, dtype, True, plain)[0] for shape in shapes_of(eq, sizes)]
        if (got := forced(kernel, eq, *ops)) is not None:
            want, runs = by_numpy(eq, *ops), runs + 1
            close(
                got,
                (want.long() if dtype in INTS else want).to(got.dtype),
                rtol=0.02 * (dtype in (f16, bf16)),
                atol=0,
            )
    assert (runs > 0) == takes(kernel, dtype)


@each("dtype", [torch.int32, torch.int64, f32, f64, c64, c128], ids=str)
@each("eq", ["ni,ni->n", "ni->n", "nij,nj->ni", "nij,njk->nik", "nij,nkj->nik", "nij,nji->nij", "ni,ij->nj"])
def test_native_lanes_read_short_axes_of_every_length(eq, dtype, switch):
    switch(aten_on_cpu=False, kernel="lanes")
    for count, length in itertools.product((17, 1003), range(2, 8)):
        ops = [
            whole(*shape, dtype=dtype) for shape in shapes_of(eq, dict(dict.fromkeys("ijk", length), n=count))
        ]
        got = forced("lanes", eq, *ops)
        same(got, by_numpy(eq, *ops).to(got.dtype))


@each("dtype", [f32, c64], ids=str)
@each("modes", [17, 20])
def test_native_groups_run_on_through_a_sliced_batch(modes, dtype, switch):
    """As in a Fourier layer: the weights' modes lie together, and the signal's do not."""
    switch(aten_on_cpu=False, kernel="gemm")
    eq, signal = "bixy,ioxy->boxy", whole(9, 11, 8, 33, dtype=dtype)[..., :5, :modes]
    weights = whole(11, 37, 5, modes, dtype=dtype)
    assert steps_of(eq, signal, weights)[0].kernel == "gemm, grouped"
    same(einsum(eq, signal, weights), by_numpy(eq, signal, weights).to(dtype))


def test_a_forced_kernel_runs_or_raises(switch):
    switch(aten_on_cpu=False, kernel="gemm")
    with pytest.raises(RuntimeError, match="'gemm' does not apply"):
        einsum("i,i", whole(99), whole(99))


@each("dtype", [torch.int64, bf16, f32, c64], ids=str)
def test_native_and_aten_steps_share_one_program(dtype, switch):
    switch(aten_on_cpu=False, aten_leads=True)
    eq, ops = (
        "ij,jk,ik,kl->li",
        [whole(*shape, dtype=dtype, top=1).conj() for shape in shapes_of("ij,jk,ik,kl")],
    )
    assert [step.kernel in ("mm", "bmm") for step in steps_of(eq, *ops, optimize=False)] == [
        True,
        False,
        True,
    ]
    same(einsum(eq, *ops, optimize=False), by_numpy(eq, *ops).to(dtype))


@linux
@each("kernel", [kernel for kernel in PRODUCT_KERNELS if takes(kernel, f32)])
def test_native_offsets_past_32_bits(kernel, switch):
    """Only the pages that are touched take memory."""
    switch(aten_on_cpu=False, kernel=kernel)
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000  # MAP_NORESERVE
    memory = torch.frombuffer(mmap.mmap(-1, 1 << 35, flags), dtype=f32)
    far, runs = (1 << 32) + 4099, 0
    eq, shapes = "acik,bcjk->abji", [(2, 2, 5, 40), (2, 2, 19, 40), (2, 2, 19, 5)]
    if kernel == "dot tiles":  # which sum along one dimension
        eq, shapes[2] = "acik,bcjk->abcji", (2, 2, 2, 19, 5)
    if kernel in ("few rows", "small matrices"):  # whose matrix has contiguous columns
        eq, shapes = "acik,ackj->acij", [(2, 2, 5, 40), (2, 2, 40, 19), (2, 2, 5, 19)]
    for which, axis in itertools.product(range(3), (0, 1)):
        tensors = [whole(*shape) for shape in shapes]
        strides = list(tensors[which].stride())
        strides[axis] = far
        tensors[which] = memory.as_strided(shapes[which], strides).copy_(tensors[which])
        if forced(kernel, eq, *tensors[:2], out=tensors[2]) is not None:
            same(tensors[2].double(), by_numpy(eq, *tensors[:2]))
            runs += 1
    assert runs == 6


@each("dtype", [f16, bf16, f32, f64, c64, c128], ids=str)
@each("kernel", PRODUCT_KERNELS)
def test_native_rounding_is_the_same_for_every_output(kernel, dtype, switch):
    """A last block overlaps the one before it, and two threads may store the same output in either order."""
    switch(aten_on_cpu=False, kernel=kernel)
    equations = [
        "ij,ij->i",
        "ji,ji->i",
        "ij,ji->i",
        "ij,kj->ik",
        "jik,ji->ik",
        "kj,ji->ki",
        "ij->i",
        "ji->i",
        "ilj,mkj->likm",
    ]
    runs = 0
    for eq, i, j in itertools.product(equations, (2, 6, 37), (1, 5, 70, 301)):
        ops = []
        for term, shape in zip(eq.split("->")[0].split(","), shapes_of(eq, dict(i=i, j=j, k=3, l=2, m=5))):
            terms = torch.randn([j if label == "j" else 1 for label in term], dtype=dtype)
            ops.append(terms.expand(shape).contiguous())
        if (got := forced(kernel, eq, *ops)) is not None:
            assert (got == got.flatten()[0]).all(), (eq, i, j)
            runs += 1
    assert (runs > 0) == takes(kernel, dtype)


@slow
@each("dtype", [bf16, f32, f64, c64], ids=str)
@each("terms", [7, 2500])
def test_native_products_of_every_width_count_each_column_once(terms, dtype):
    """A last, partial vector overlaps the one before it, and a long sum adds to the result block by block."""
    left = whole(50, terms, top=1).to(dtype)
    for width in range(1, 140):
        right = whole(terms, width, top=1).to(dtype)
        same(einsum(MM, left, right), by_numpy(MM, left, right).to(dtype))


@each("dtype", [f32, f64], ids=str)
@each("batch, terms, width", [(3, 5, 16), (2, 1101, 80), (1, 333, 2064), (70, 301, 256)])
def test_native_thin_products_copy_nothing(batch, terms, width, dtype, switch):
    switch(aten_on_cpu=False, kernel="gemm")
    eq = "bij,bjk->bik"
    right = whole(batch, terms, width + 3, top=1).to(dtype)[..., 1:-2]
    for rows in (7, 13, 16):
        left = whole(batch, rows, terms, top=1).to(dtype)
        (step,) = steps_of(eq, left, right)
        assert step.copied_bytes == 0 and step.kernel.startswith("gemm")
        same(einsum(eq, left, right), oracle(eq, left, right))


@each(
    "eq, shapes, kernel",
    [
        ("bid,bjd->bij", [(4, 512, 40)] * 2, "small matrices"),
        ("bid,bjd->bij", [(4, 512, 600)] * 2, "gemm"),
        ("bikd,bjkd->bijd", [(1, 128, 128, 64)] * 2, "gemm, grouped"),
        ("ij,j->i", [(512, 512), (512,)], "dot tiles"),
        ("ij,ij->i", [(512, 512)] * 2, "dot"),
        ("ji,j->i", [(200, 4096), (200,)], "few rows"),
        ("ji,j->i", [(4096, 64), (4096,)], "lanes, split sum"),
        ("ij,ij->ij", [(64, 64)] * 2, "lanes"),
        ("i,i->", [(1 << 20,)] * 2, "dot, split sum"),
        ("bij,bjk->bik", [(2000, 12, 12)] * 2, "small matrices"),
        ("ii->", [(64, 64)], "scalar"),
    ],
)
def test_native_kernel_suits_the_shape(eq, shapes, kernel, threads):
    threads(2)
    assert steps_of(eq, *[meta(*shape) for shape in shapes])[-1].kernel == kernel


def test_a_large_strided_product_is_no_stack_of_small_matrices():
    for eq in "dca,bd->abc", "bda,ed->abe":
        kernels = [step.kernel for step in steps_of(eq, meta(256, 256, 256), meta(16, 256))]
        assert kernels != ["small matrices"]


@each("count", [1, 3, 64])
def test_native_results_do_not_depend_on_the_split(count, threads):
    threads(count)
    for eq, sizes in [
        (MM, dict(i=40_000, j=9, k=20)),
        (MM, dict(i=20, j=9, k=40_000)),
        (MM, dict(i=20, j=40_000, k=24)),
        ("ij,ij->", dict(i=900, j=901)),
        ("bid,bjd,bje->bie", dict(b=3, i=1001, j=700, d=8, e=9)),
    ]:
        ops = [whole(*shape, top=1) for shape in shapes_of(eq, sizes)]
        same(einsum(eq, *ops, optimize=False), oracle(eq, *ops))


def test_native_expanded_axes_cost_no_work():
    huge = torch.ones(1, 1, 3).expand(2**20, 2**20, 3)
    assert einsum("abc,abc->", huge, huge).item() == 3 * 2**40
    x, w = meta(64).expand(10_000, 64), meta(64, 64)
    assert sum(step.flops for step in steps_of(MM, x, w)) == 2 * 64 * 64


def test_native_large_intermediates_run_in_slices():
    attention = steps_of("bid,bjd,bje->bie", *[meta(16, 4096, 40)] * 3, optimize=False)
    elementwise = steps_of("ij,ij,ij,ij->i", *[meta(4096, 4096)] * 4)
    for step in attention + elementwise:
        assert step.slices > 1 and step.live_bytes <= 16 * 2**20 * torch.get_num_threads()


@each(
    "eq, shapes",
    [
        ("i->", [(1 << 22,)]),
        ("i,i->", [(1 << 22,)] * 2),
        ("ij->j", [(1 << 18, 24)]),
        (MM, [(24, 1 << 17), (1 << 17, 24)]),
    ],
)
def test_native_long_sums_are_as_accurate_as_torch(eq, shapes):
    ops = [torch.rand(shape) for shape in shapes]
    want = by_numpy(eq, *ops)
    ours, theirs = (((fn(eq, *ops) - want) / want).square().mean().sqrt() for fn in (einsum, oracle))
    assert ours <= max(1.2 * theirs, torch.finfo(f32).eps)


@slow
@each("capability, name", [("default", "portable"), ("avx2", "avx2")])
def test_instruction_set_follows_torch(capability, name):
    if capability == "avx2" and engine.machine()["instruction_set"] == "portable":
        pytest.skip("needs AVX2")
    script = "import torch, fasteinsum; print(fasteinsum._extension.engine.machine()['instruction_set'])"
    done = python("-c", script, env={"ATEN_CPU_CAPABILITY": capability})
    if os.environ.get("FASTEINSUM_KERNELS") != "all" and "without FASTEINSUM_KERNELS=all" in done.stderr:
        pytest.skip("this build has only the processor's best instruction set")
    assert done.stdout.strip() == name


@each("dtype", [f32, f64, c64, f16, torch.int32, torch.int8])
@each("eq", ["nc,nd->ncd", "nc,ncd->ncd", "cd,nc->ncd", "d,ncd->ncd", "nd,c->ncd", "ndc->ncd"])
def test_products_whose_innermost_axis_is_short(eq, dtype):
    for d, c in itertools.product([2, 3, 5, 6, 7, 9, 12, 23], [8, 33, 48, 700]):
        ops = [whole(*shape, dtype=dtype) for shape in shapes_of(eq, dict(n=5, c=c, d=d))]
        out = torch.zeros(5, c, d, dtype=dtype)
        same(einsum(eq, *ops, out=out), oracle(eq, *ops))


@each("dtype", [f32, f64, bf16, c64, c128])
def test_a_few_vectors_against_a_matrix(dtype, switch):
    switch(aten_on_cpu=False, kernel="dot tiles")
    for rows, columns, terms in itertools.product([4, 37], range(1, 16, 3), [16, 31, 100]):
        a, b = whole(2, rows, terms, dtype=dtype), whole(2, columns, terms, dtype=dtype)
        if not dtype.is_complex:
            a[0, 0, -1] = float("inf")  # which the lanes that a last vector repeats must not turn into NaN
        b[0, :, -1] = 1
        for eq in "bik,bjk->bij", "bik,bjk->jib":
            same(
                einsum(eq, a, b),
                (oracle(eq, a, b) if dtype.is_complex else oracle(eq, a.double(), b.double())).to(dtype),
            )


@each("dtype", [torch.int32, torch.int64, f32, f64, c64, c128], ids=str)
def test_stacks_of_every_small_side(dtype, switch):
    switch(aten_on_cpu=False, kernel="small matrices")
    for side in [*range(2 if engine.machine()["instruction_set"] != "portable" else 4, 35), 49, 64, 70]:
        a, b = whole(7, side + 3, 5, dtype=dtype), whole(7, 5, side, dtype=dtype)
        for right, eq in itertools.product(
            [b, b.mT.contiguous().mT, b[:1]], ["bij,bjk->bik", "bij,bjk->bki"]
        ):
            want = oracle(eq, a, right).contiguous()
            same(einsum(eq, a, right, out=torch.empty_like(want)), want)


@each("terms", [2, 3, 16, 23])
@each("columns", [3, 16, 21, 100])
def test_pairs_of_terms_stay_within_their_row(terms, columns, switch):
    """bfloat16 may be multiplied in pairs, and what follows a row of odd length is none of its terms."""
    switch(aten_on_cpu=False)
    left = torch.full((3, 19, terms + 1), float("nan"), dtype=torch.bfloat16)[..., :terms]
    left.copy_(torch.randint(-2, 3, left.shape))[:, 5, -2] = float("inf")
    right = torch.randint(1, 3, (3, terms, columns)).bfloat16()
    if takes("small matrices", torch.bfloat16):
        switch(aten_on_cpu=False, kernel="small matrices")
    for other in right, right.mT.contiguous().mT, right[:1].expand_as(right):
        same(einsum("bij,bjk->bik", left, other), (left.float() @ other.float()).bfloat16())
