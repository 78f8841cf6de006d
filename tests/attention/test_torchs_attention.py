"""torch's own attention under patch(matmul=True)."""

import contextlib
import functools
import itertools
import math
import random

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as attend

import fasteinsum
from common import FUZZ, SEED, calls_so_far, each, falls_back, on_engine
from random_attention import LONG, WIDTHS, assert_near, draw_bias, laid_out

patch = functools.partial(fasteinsum.patch, matmul=True)
FLASH = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


@pytest.fixture(autouse=True)
def _every_call(switch):
    switch(aten_on_cpu=False, takes_every_matmul=True)


def kernels_in(call):
    with patch(), fasteinsum.profile() as recorded:
        result = call()
    return result, " ".join(record.kernel for record in recorded.records)


def strides_that_count(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1]


def draw_call(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype = rng.choice([torch.float32, torch.float64, torch.bfloat16, torch.float16])
    leading = [rng.randint(1, 3) for _ in range(rng.choice([0, 1, 2, 2, 2, 2, 3]))]
    queries, keys, width = rng.choice(LONG[:-1]), rng.choice(LONG[:-1]), rng.choice(WIDTHS)
    groups = rng.choice([1, 1, 2, 3]) if leading else 1
    of_query = [*leading[:-1], *(heads * groups for heads in leading[-1:])]
    of_key = [1 if rng.random() < 0.1 else size for size in leading]
    shapes = (
        [*of_query, queries, width],
        [*of_key, keys, width],
        [*of_key, keys, rng.choice([width] * 4 + WIDTHS[:2])],
    )
    given = [laid_out(rng, torch.randn(shape).to(dtype)) for shape in shapes]
    options = {"enable_gqa": groups > 1, "scale": rng.choice([None, 0.2]), "is_causal": rng.random() < 0.3}
    if not options["is_causal"] and rng.random() < 0.6:
        shape = [size if rng.random() < 0.7 else 1 for size in (*of_query, queries, keys)]
        mask = draw_bias(rng, shape[-rng.randint(2, len(shape)) :], dtype)
        options["attn_mask"] = mask if mask.dtype == torch.bool else mask.to(dtype)
    return given, options


def test_random_calls_give_torchs_values_and_strides():
    count = int(300 * FUZZ)
    for seed in range(SEED * count, (SEED + 1) * count):
        given, options = draw_call(seed)
        want = attend(*given, **options)
        got, kernels = kernels_in(functools.partial(attend, *given, **options))
        has_unread_keys = options["is_causal"] and given[1].shape[-2] > given[0].shape[-2]
        has_bare_zeros = given[1].shape[-2] == 1 and want.eq(0).any()  # whose signs are torch's to give
        assert "attention" in kernels or has_unread_keys or has_bare_zeros, seed
        assert got.dtype == want.dtype
        assert strides_that_count(got) == strides_that_count(want), seed
        assert_near(got, want, factor=2)


@each("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_gradients_are_as_exact_as_those_of_torchs_unfused_steps(dtype):
    given = [(torch.randn(2, 4, 129, 64) + mean).to(dtype) for mean in (0, 4, 4)]
    given.append(torch.randn(4, 129, 129).to(dtype))
    cotangent = torch.randn_like(given[0])

    def gradients(wide):
        leaves = [x.detach().to(wide).requires_grad_() for x in given]
        return torch.autograd.grad(attend(*leaves), leaves, cotangent.to(wide))

    ours, kernels = kernels_in(lambda: gradients(dtype))
    assert "attention" in kernels
    for got, torchs, exact in zip(ours, gradients(dtype), gradients(torch.float64)):
        assert (got - exact).norm() <= 2 * (torchs - exact).norm()


@each("value", [torch.nan, torch.inf])
@each("is_causal", [False, True])
def test_a_cotangent_that_is_not_finite_reaches_hidden_keys(is_causal, value):
    leaves = [torch.randn(2, 3, 140, width, requires_grad=True) for width in (8, 8, 5)]
    mask, cotangent = (
        None if is_causal else torch.arange(140).expand(140, 140) < 100,
        torch.ones(2, 3, 140, 5),
    )
    cotangent[0, 0, 0, 0] = value
    gradients = lambda: torch.autograd.grad(attend(*leaves, mask, is_causal=is_causal), leaves, cotangent)
    ours, kernels = kernels_in(gradients)
    assert "attention" in kernels
    assert all(got.isfinite().equal(want.isfinite()) for got, want in zip(ours, gradients()))


@each("in_forward, in_backward", [(True, True), (True, False), (False, True)])
def test_random_gradients_wherever_the_patch_ends(in_forward, in_backward):
    count, taken = int(100 * FUZZ), 0
    for seed in range(SEED * count, (SEED + 1) * count):
        given, options = draw_call(seed)
        leaves = [x.requires_grad_() for x in given]
        want = attend(*leaves, **options)
        cotangent, before = torch.randn_like(want), calls_so_far()
        with patch() if in_forward else contextlib.nullcontext():
            got = attend(*leaves, **options)
        with patch() if in_backward else contextlib.nullcontext():
            gradients = torch.autograd.grad(got, leaves, cotangent)
        is_fused = "Flash" in want.grad_fn.name()
        assert not is_fused or calls_so_far() - before == in_forward + in_backward
        taken += is_fused
        for ours, theirs in zip(gradients, torch.autograd.grad(want, leaves, cotangent)):
            assert_near(ours, theirs, factor=12)
            assert not is_fused or strides_that_count(ours) == strides_that_count(theirs)
    assert taken > count // 8


@each("hidden", [-math.inf, torch.finfo(torch.float32).min])
@each("queries", [2, 40])
def test_hidden_rows_and_log_sums_are_torchs(hidden, queries):
    query, key, value = torch.randn(2, 3, queries, 16), *torch.randn(2, 2, 3, 70, 16)
    mask = torch.randn(queries, 70).index_fill(0, torch.tensor([1]), hidden)
    call = functools.partial(FLASH, query, key, value, 0.0, True, attn_mask=mask)
    with patch(), on_engine():
        got = call()
    for ours, theirs in zip(got, call()):
        torch.testing.assert_close(ours, theirs, check_stride=True)


@falls_back
@each("value", [math.nan, math.inf])
@each(
    "options",
    [{"is_causal": True}, {"attn_mask": torch.arange(300).expand(300, 300) < 9}],
    ids=["causal", "mask"],
)
def test_what_is_not_finite_gives_torchs_answer(value, options):
    for place, row in itertools.product(range(3), (3, 290)):
        given = torch.randn(3, 1, 2, 300, 16)
        given[place, 0, 1, row, 5] = value
        with patch():
            got = attend(*given, **options)
        torch.testing.assert_close(got, attend(*given, **options), equal_nan=True)


@falls_back
@each("in_forward", [True, False])
def test_huge_scores_are_torchs_in_both_passes(in_forward):
    query, (key, value) = torch.randn(1, 2, 3, 64) * 1e4, torch.randn(2, 1, 2, 50, 64) * 1e4
    with patch() if in_forward else contextlib.nullcontext():
        result = attend(query, key, value.requires_grad_())
    with contextlib.nullcontext() if in_forward else patch():
        result.sum().backward()
    assert torch.equal(value.grad, torch.autograd.grad(attend(query, key, value).sum(), value)[0])


def test_where_torch_does_not_fuse_a_program_may_still_change_things_in_place():
    def gradient():
        query, key, value = (x.clone() for x in leaves)
        result = attend(query, key, value[..., :5]).mul_(2)
        query.zero_(), key.zero_()
        (first,) = torch.autograd.grad(result.square().sum(), leaves[0], create_graph=True)
        return torch.autograd.grad(first.square().sum(), leaves[1])[0]

    leaves = [torch.randn(2, 30, 8, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    with patch(), on_engine():
        got = gradient()
    assert_near(got, gradient(), factor=100)


@falls_back
def test_dropout_and_mistakes_stay_torchs():
    query = torch.randn(2, 3, 20, 8)
    assert "attention" not in kernels_in(lambda: attend(query, query, query, dropout_p=0.5))[1]
    for given, options in [
        ((query, query[..., :4], query), {}),
        ((query, query.double(), query), {}),
        ((query, query[:, :2], query[:, :2]), {"enable_gqa": True}),
        ((query, query, query, torch.zeros(7, 20)), {}),
        ((query[0], query[0], query[0], torch.zeros(2, 3, 20, 20)), {}),
        ((query[0], query[0], query[0], torch.zeros(20, 20)), {"is_causal": True}),
    ]:
        with pytest.raises(RuntimeError) as theirs:
            attend(*given, **options)
        with patch(), pytest.raises(RuntimeError) as ours:
            attend(*given, **options)
        assert str(ours.value) == str(theirs.value)


@each("has_mask", [False, True])
@each("padding", [None, 0, 5, 30], ids=str)
def test_the_encoders_fast_path(has_mask, padding):
    layer, x = torch.nn.TransformerEncoderLayer(32, 4, 48, batch_first=True).eval(), torch.randn(2, 30, 32)
    mask = torch.ones(30, 30, dtype=torch.bool).tril(-3) if has_mask else None
    padded = None if padding is None else torch.arange(30) < torch.tensor([[0], [padding]])
    with torch.no_grad():
        got, kernels = kernels_in(lambda: layer(x, mask, padded))
        torch.testing.assert_close(got, layer(x, mask, padded), equal_nan=True, check_stride=True)
    assert ("attention" in kernels) == (padding != 30)  # a query that sees no key gives torch's NaN


@falls_back
@each("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_torchs_opinfo_samples(dtype):
    from torch.testing._internal.common_methods_invocations import op_db

    info = next(op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention")
    samples = [
        x for x in info.sample_inputs("cpu", dtype, requires_grad=True) if not x.kwargs.get("dropout_p")
    ]
    assert len(samples) > 4
    for sample in samples:
        given, call = (sample.input, *sample.args), functools.partial(attend, **sample.kwargs)
        with patch(), torch.no_grad(), on_engine(all(x.numel() for x in given)):
            got = call(*given)
        assert_near(got, call(*given), factor=20)  # the samples' scores are in the hundreds
        with patch():
            assert dtype != torch.float64 or torch.autograd.gradcheck(call, given, fast_mode=True)
