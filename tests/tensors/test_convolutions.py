"""torch's convolutions under patch(matmul=True)."""

import functools
import math
import random

import pytest
import torch
from torch.nn import functional

import fasteinsum
from common import FUZZ, SEED, calls_so_far, each, falls_back, on_engine, slow
from random_attention import assert_near, laid_out

patch = functools.partial(fasteinsum.patch, matmul=True)
FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def _every_call(switch):
    switch(aten_on_cpu=False, takes_every_matmul=True)


def kernels_in(call):
    with patch(), fasteinsum.profile() as recorded:
        result = call()
    return result, [record.kernel for record in recorded.records]


def strides_that_count(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1]


def draw_call(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype, is_transposed, is_usual = rng.choice(FLOATS), rng.random() < 0.3, rng.random() < 0.3
    rank = 2 if is_usual else rng.choice([1, 2, 2, 3])
    groups = rng.choice([1, 1, 1, 2, 5, 35])
    inputs, outputs = (
        rng.choice([1, 1, 2] if groups > 5 else [1, 3, 16, 20, 33, 70][2 * is_usual : 6 - rank // 3 * 2])
        for _ in range(2)
    )

    def each_axis(*choices):
        return [choices[0] if is_usual else rng.choice(choices) for _ in range(rank)]

    taps, step, dilation = each_axis(3, 1, 1, 2, 3, 4), each_axis(1, 1, 2, 3), each_axis(1, 1, 1, 2, 3)
    padding = [rng.randint(0, 2) for _ in taps]
    sizes = [
        (t - 1) * d + 1 + 4 * is_transposed + rng.randint(0, rng.choice([2, [600, 40, 6][rank - 1]]))
        for t, d in zip(taps, dilation)
    ]
    extra = [rng.randrange(s) * is_transposed for s in step]
    filters = [groups * inputs, outputs] if is_transposed else [groups * outputs, inputs]
    given = [torch.randn(rng.choice([1, 2, 5]), groups * inputs, *sizes), torch.randn(*filters, *taps)]
    last = {2: torch.channels_last, 3: torch.channels_last_3d}.get(rank)
    given = [
        x.contiguous(memory_format=last)
        if last and rng.random() < 0.3
        else laid_out(rng, x)
        if rng.random() < 0.3
        else x
        for x in given
    ]
    given = [x.to(dtype) for x in given + [torch.randn(groups * outputs)] * (rng.random() < 0.6)]
    return given, lambda x, w, b=None: torch.convolution(
        x, w, b, step, padding, dilation, is_transposed, extra, groups
    )


@each("count", [1, 2, 7])
def test_random_calls_and_their_gradients(count, threads):
    threads(count)
    cases, taken = int(100 * FUZZ), 0
    for seed in range((SEED * 8 + count) * cases, (SEED * 8 + count + 1) * cases):
        given, call = draw_call(seed)
        leaves, exact = (
            [x.requires_grad_() for x in given],
            [x.detach().double().requires_grad_() for x in given],
        )
        theirs, want, before = call(*leaves), call(*exact), calls_so_far()
        cotangent = torch.randn_like(theirs)
        got, kernels = kernels_in(functools.partial(call, *leaves))
        if not any("convolution" in kernel for kernel in kernels):
            continue
        with patch():
            ours = got, *torch.autograd.grad(got, leaves, cotangent)
        taken += calls_so_far() - before == 3
        plain = theirs, *torch.autograd.grad(theirs, leaves, cotangent)
        for mine, torchs, true in zip(
            ours, plain, (want, *torch.autograd.grad(want, exact, cotangent.double()))
        ):
            assert mine.dtype == torchs.dtype and strides_that_count(mine) == strides_that_count(torchs), seed
            assert_near(mine, true)
    assert taken > 0.8 * cases


@each("dtype", FLOATS, ids=str)
@each("channels", [6, 131, 240])
@each("shape, taps, dilation", [((1, 5, 3), (3, 3), 2), ((7, 3, 5), (5, 3), 3), ((2, 3, 3, 3), (3, 3, 3), 2)])
@each("groups", [1, 2])
def test_many_filters_on_a_small_map_are_unfolded(dtype, channels, shape, taps, dilation, groups):
    images = torch.randn(shape[0], groups * channels, *shape[1:]).to(dtype)
    given = images, torch.randn(groups * 203, channels, *taps).to(dtype), torch.randn(groups * 203).to(dtype)
    convolve = functional.conv2d if len(taps) == 2 else functional.conv3d
    call = functools.partial(convolve, padding="same", dilation=dilation, groups=groups)
    got, kernels = kernels_in(lambda: call(*given))
    assert kernels == ["convolution, unfolded"]
    assert_near(got, call(*(x.double() for x in given)))


@each("offset", [0, 1000])
def test_winograd_is_within_three_times_torchs_error(offset):
    images, weights = torch.randn(2, 128, 30, 30) + offset, torch.randn(64, 128, 3, 3) / 30
    call = functools.partial(functional.conv2d, images, weights, padding=1)
    exact = functional.conv2d(images.double(), weights.double(), padding=1)
    got, kernels = kernels_in(call)
    assert kernels == ["convolution, Winograd"]
    assert (got - exact).abs().max() <= 3 * (call() - exact).abs().max()


def test_a_masked_convolution_sees_nothing_of_what_it_hides():
    images, weights = torch.randn(1, 64, 20, 20), torch.randn(64, 64, 3, 3) * (torch.arange(9) < 4).view(3, 3)
    changed = images.clone()
    changed[..., 11:, :] = 1e20
    with patch(), on_engine(2):
        first, second = (functional.conv2d(x, weights, padding=1)[..., :11, :] for x in (images, changed))
    assert torch.equal(first, second)


@each("dtype", [torch.float32, torch.float64])
@each("tap", range(9))
@each("small", [0, 1e-18])
def test_a_lone_small_tap_keeps_an_outlier_away(dtype, tap, small):
    images, weights = torch.randn(2, 70, 21, 37, dtype=dtype), torch.randn(40, 70, 3, 3, dtype=dtype) / 25
    images[1, 60, 10, 33] = 1e18
    weights[21, 60, tap // 3, tap % 3] = small
    got, kernels = kernels_in(lambda: functional.conv2d(images, weights))
    assert kernels == ["convolution, Winograd"]
    place = 1, 21, 10 - tap // 3, 33 - tap % 3
    assert_near(got[place], functional.conv2d(images.double(), weights.double())[place], factor=3)


@falls_back
def test_a_mask_on_some_filters_hides_as_well():
    images, weights = torch.randn(1, 64, 20, 20), torch.randn(64, 64, 3, 3)
    weights[40:, :, 2] = 0
    changed = images.clone()
    changed[..., 11:, :] += 1e4
    with patch():
        first, second = (functional.conv2d(x, weights, padding=1)[:, 40:, :11] for x in (images, changed))
    assert torch.equal(first, second)


def test_whole_numbers_keep_their_exact_sums():
    images, weights = torch.randint(-3000, 3000, (2, 128, 28, 28)), torch.randint(1, 200, (32, 128, 3, 3))
    weights[:, ::2] *= -1
    with patch(), on_engine():
        got = functional.conv2d(images.float() // 2, weights.float())
    assert torch.equal(got.double(), functional.conv2d(images.double() // 2, weights.double()))


@each("filters, taps, padding", [(1, 1024, 0), (2, 700, 37), (3, 100, 5)])
def test_a_long_transposed_step(filters, taps, padding):
    given = torch.randn(2, 20, 30), torch.randn(20, filters, taps), torch.randn(filters)
    call = functools.partial(functional.conv_transpose1d, stride=256, padding=padding, output_padding=9)
    with patch(), on_engine():
        got = call(*given)
    assert_near(got, call(*(x.double() for x in given)))


@falls_back
def test_axes_of_one_element_keep_torchs_strides():
    for dtype in FLOATS:
        given = torch.randn(8, 100, 1, dtype=dtype).mT, torch.randn(16, 1, 3, dtype=dtype)
        with patch():
            got = functional.conv1d(*given)
        assert got.stride() == functional.conv1d(*given).stride()


@falls_back
def test_a_vast_window_stays_torchs():
    given = torch.randn(1, 1, 2, 2), torch.randn(1, 1, 2, 2), None, 1, 1000, 2000
    _, kernels = kernels_in(lambda: functional.conv2d(*given))
    assert not any("convolution" in kernel for kernel in kernels)


@each("library", ["torch", "numpy"])
@each("equation", ["ncxyij,ocij->noxy", "nxycij,oijc->nxyo", "ocij,ncxyij->nxyo"])
@each("spoilt", [None, 0, math.inf])
def test_einsum_on_windows_runs_by_winograd(library, equation, spoilt):
    weights_first = equation[0] == "o"
    images, weights = torch.randn(2, 64, 40, 40), torch.randn(128, 64, 3, 3)
    if spoilt is not None:
        weights[40:, 8:, 1, 2] = spoilt
    if "xyc" in equation:
        images, weights = images.permute(0, 2, 3, 1).contiguous(), weights.permute(0, 2, 3, 1).contiguous()
    axis = 1 if "xyc" in equation else 2
    operands = [images.unfold(axis, 3, 1).unfold(axis + 1, 3, 1), weights][:: -1 if weights_first else 1]
    want = torch.einsum(equation, *(x.double() for x in operands))
    with fasteinsum.profile() as recorded:
        got = fasteinsum.einsum(equation, *(x.numpy() if library == "numpy" else x for x in operands))
    assert "convolution, Winograd" in recorded.records[0].kernel
    torch.testing.assert_close(torch.as_tensor(got).double(), want, rtol=0, atol=3e-4, equal_nan=True)


@falls_back
@each("value", [math.inf, math.nan, 3e38])
def test_what_may_not_be_finite_gives_torchs_answer(value):
    images, weights = torch.randn(1, 64, 20, 20), torch.randn(64, 64, 3, 3) / 100
    images[0, 3, 7:9, 7:9] = value
    with patch():
        got = functional.conv2d(images, weights)
    assert torch.equal(got.nan_to_num(7), functional.conv2d(images, weights).nan_to_num(7))


@falls_back
def test_mistakes_get_torchs_errors():
    x, w = torch.randn(1, 4, 8, 8), torch.randn(6, 4, 3, 3)
    for given in [
        (x, w[:, :3]),
        (x[..., :2], w),
        (x, w.double()),
        (x, w, torch.ones(5)),
        (x, w, None, 0),
        (x, w, None, 1, -1),
        (x, w, None, 1, 0, 1, 4),
    ]:
        with pytest.raises(RuntimeError) as theirs:
            functional.conv2d(*given)
        with patch(), pytest.raises(RuntimeError) as ours:
            functional.conv2d(*given)
        assert str(ours.value) == str(theirs.value)


@slow
@falls_back
@each("name", [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)])
def test_torchs_opinfo_samples(name):
    from torch.testing._internal.common_methods_invocations import op_db

    info = next(op for op in op_db if op.name == f"nn.functional.{name}")
    samples = list(info.sample_inputs("cpu", torch.float64, requires_grad=True))
    with on_engine(len(samples)):
        for sample in samples:
            given, call = (sample.input, *sample.args), functools.partial(info.op, **sample.kwargs)
            want = call(*given)
            with patch():
                torch.testing.assert_close(call(*given), want)
                assert torch.autograd.gradcheck(call, given, fast_mode=True)
                assert torch.autograd.gradgradcheck(call, given, fast_mode=True)


@each("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@each("taps, step, length", [((2,), 1, 5), ((4,), 1, 515), ((7,), 2, 70), ((3, 3), 1, 19), ((2, 3), 2, 40)])
def test_short_depthwise_kernels(taps, step, length, dtype):
    numbers = lambda *shape: torch.randint(-3, 4, shape).to(dtype)
    operands = numbers(2, 70, *[length] * len(taps)), numbers(70, 1, *taps), numbers(70)
    call = functools.partial(getattr(functional, f"conv{len(taps)}d"), *operands, step, 1, 1, 70)
    got, kernels = kernels_in(call)
    assert kernels == ["convolution, depthwise"] and got.equal(call())
