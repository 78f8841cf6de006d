"""The GPU kernels and their tuner, as far as they can be tested without a GPU. The last tests need one."""

import itertools
import json
import mmap
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fasteinsum
from common import FUZZ, SEED, each, falls_back, python, slow
from fasteinsum import _tune, einsum
from fasteinsum._cli import check
from fasteinsum._torch.binding import binding
from fasteinsum._triton import choices, launches, recipes, tuner
from fasteinsum._triton.launches import Dim, Step, every_launch
from fasteinsum._triton.trial import Trial
from helpers import MM, bf16, c64, close, f16, f32, f64, grads, oracle, same, steps_of, whole

pytest.importorskip("triton")
import triton_standin
from triton_standin import interpret

pytestmark = slow

CPU = torch.device("cpu")
PRODUCT = Step((Dim(136, (200, 0, 72)), Dim(72, (0, 1, 1)), Dim(200, (1, 72, 0))), f32, False)
DOTS = Step((Dim(3, (50_000, 0, 1)), Dim(50_000, (1, 1, 0))), f32, False)


def random_step(rng):
    dtype, unary = rng.choice([f16, f32, f64, c64]), rng.random() < 0.15
    roles = (
        [(1, 0, 1), (1, 0, 0), (0, 0, 1)]
        if unary
        else [(1, 0, 1), (0, 1, 1), (1, 1, 0), (1, 1, 0), (1, 1, 1)]
    )
    dims = [
        [rng.choice([2, 3, 4, 8, 12, 16, 17, 40, 700]), list(rng.choice(roles))]
        for _ in range(rng.randint(0, 5))
    ]
    while torch.tensor([size for size, _ in dims]).prod() > 4000:
        dim = rng.choice(dims)
        dim[0] = max(2, dim[0] // 2)
    if not unary and rng.random() < 0.3:  # few of those are large enough for tiles
        dims = [[rng.choice([16, 17, 24]), list(role)] for role in roles[:3]] + [[2, list(rng.choice(roles))]]
    for side in range(3):
        stride = 1
        for size, strides in rng.sample(dims, len(dims)):
            stride += side < 2 and rng.random() < 0.1
            strides[side] *= stride
            stride *= size if strides[side] else 1
    conjugated = tuple(dtype.is_complex and rng.random() < 0.5 for _ in "ab")
    return Step(tuple(Dim(size, tuple(strides)) for size, strides in dims), dtype, unary, conjugated)


def require_interpreter():
    pytest.importorskip("triton", minversion="3.7")  # the interpreter of 3.6 fails with numpy 2.4


def run_interpreted(launch, left, right, result):
    require_interpreter()
    first, *rest = recipes.parts_of(launch)
    target = torch.empty(launch.grid[1] * len(result), dtype=first.writes) if rest else result
    interpret(first, [x.data_ptr() for x in (left, left if launch.step.unary else right, target)])
    for part in rest:
        interpret(part, [x.data_ptr() for x in (target, target, result)])


def reference(step, left, right):
    sizes = [dim.size for dim in step.dims]
    factors = [
        x.as_strided(sizes, [dim.strides[side] for dim in step.dims]) for side, x in enumerate((left, right))
    ]
    a, b = (x.conj() if lazy else x for x, lazy in zip(factors, step.conjugated))
    wide = torch.promote_types(step.dtype, f64)
    places = torch.arange(step.span(2)).as_strided(sizes, [dim.strides[2] for dim in step.dims])
    terms = a.to(wide) if step.unary else a.to(wide) * b
    return (
        torch.zeros(step.span(2), dtype=wide).index_add_(0, places.flatten(), terms.flatten()).to(step.dtype)
    )


def test_random_steps_in_the_interpreter():
    seen = set()
    for seed in range(int(70 * FUZZ)):
        rng = random.Random(SEED * 1_000_000 + seed)
        step = random_step(rng)
        left, right = (whole(step.span(side), dtype=step.dtype, top=2) for side in range(2))
        for launch in rng.sample(found := every_launch(step), min(2, len(found))):
            result = torch.full((step.span(2),), torch.nan, dtype=step.dtype)
            run_interpreted(launch, left, right, result)
            close(result, reference(step, left, right), rtol=0, atol=0, msg=str(launch))
            seen |= {(launch.kernel, step.dtype), launch.variant, ("cut", launch.grid[1] > 1)}
    assert seen >= {
        *itertools.product(["tiles", "stream"], [f16, f32, f64, c64]),
        "reuse",
        "across",
        "rows",
        ("cut", True),
    }


@each("fault, message", [("width", "alignment"), ("contiguous", "contiguity"), ("span", "bounds")])
def test_the_interpreter_notices(fault, message, monkeypatch):
    step = Step((Dim(9, (7, 0, 1)), Dim(3, (2, 1, 0))), f32, False)
    layout = launches.Launch.layout
    if fault == "span":
        monkeypatch.setattr(Step, "span", lambda self, side: 9)
    else:
        monkeypatch.setattr(
            launches.Launch,
            "layout",
            lambda self, side: layout(self, side)._replace(**{fault: 2}) if side == 0 else layout(self, side),
        )
        monkeypatch.setattr(
            triton_standin,
            "check_hint",
            lambda *hint, real=triton_standin.check_hint: None if hint[1] == "tt.constancy" else real(*hint),
        )
    with pytest.raises(Exception, match=message):
        run_interpreted(every_launch(step)[0], whole(99), whole(99), whole(9))


@pytest.mark.skipif(sys.platform != "linux", reason="maps more memory than it uses")
@each("kernel", ["tiles", "stream"])
def test_offsets_past_32_bits(kernel):
    far = 2**32 + 8
    step = Step((Dim(2, (far, 0, 20)), Dim(20, (0, 9, 1)), Dim(9, (1, 1, 0))), f32, False)
    left = torch.frombuffer(
        mmap.mmap(-1, 4 * step.span(0), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000), dtype=f32
    )
    left[:9], left[far:], right, result = whole(9), whole(9), whole(180), torch.empty(40)
    launch = next(launch for launch in every_launch(step) if launch.kernel == kernel)
    run_interpreted(launch, left, right, result)
    same(result, reference(step, left, right))
    assert set(recipes.parameter_bits(recipes.parts_of(launch)[0].compile(90))) == {64}


@each("capability", [80, 90])
@each("dtype", [f16, bf16, f32, f64, c64], ids=str)
def test_every_family_compiles(dtype, capability):
    tiles = next(launches.tile_launches(PRODUCT._replace(dtype=dtype), tf32=False))
    parts = recipes.parts_of(tiles) + recipes.parts_of(every_launch(DOTS._replace(dtype=dtype))[0])
    code = [part.compile(capability).asm["ptx"] for part in parts]
    assert len(code) == 3 and not any("atom." in ptx or "tf32" in ptx for ptx in code)
    assert "mma" in code[0] or dtype.itemsize > 2
    assert ".v4.b32" in code[1] or ".v2.b64" in code[1], "aligned operands are read in vectors"


def test_tf32_only_if_allowed():
    assert (
        "tf32" in recipes.parts_of(next(launches.tile_launches(PRODUCT, tf32=True)))[0].compile(90).asm["ptx"]
    )


@pytest.fixture
def gpu(monkeypatch, switch, tmp_path):
    require_interpreter()
    switch(aten_on_cpu=True, lower_as="cuda")
    monkeypatch.setenv("FASTEINSUM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(_tune, "_active", set())
    _tune._tuner.cache_clear()
    platform = triton_standin.install(monkeypatch)
    yield platform
    assert not platform.library.errors and not platform.library.contexts


def kernel_of(eq, *ops):
    return steps_of(eq, *ops)[-1].kernel


def as_a_new_process():
    _tune._tuner.cache_clear(), fasteinsum.cache_clear()


@each("step", [PRODUCT, DOTS], ids=["one kernel", "a cut sum"])
def test_the_launcher_passes_what_the_kernel_declares(step, gpu):
    trial, recipe = Trial(step, CPU, tf32=False), recipes.recipe_for(every_launch(step)[0], gpu)
    assert trial.is_right(recipe) and len(gpu.library.launches) == len(recipe.calls)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(trial.is_right, recipe).result()


def test_a_proven_kernel_runs_forward_and_backward(gpu):
    ops = [whole(24, 20).requires_grad_(), whole(20, 16).requires_grad_()]
    einsum(MM, *ops)
    assert not gpu.library.launches, "ATen is the default"
    state = torch.get_rng_state()
    with fasteinsum.tune():
        grads(einsum(MM, *ops), ops)
    assert torch.equal(state, torch.get_rng_state())
    assert len({(launch.step, launch.name) for launch in gpu.library.launches}) <= 3 * 4
    gpu.library.launches.clear()
    with fasteinsum.profile() as recorded:
        got = einsum(MM, *ops)
    close([got, grads(got, ops)], [want := oracle(MM, *ops), grads(want, ops)])
    assert len(gpu.library.launches) == 3
    assert gpu.library.launches[0].name == recorded.records[0].kernel
    assert recorded.records[0].kernel in str(fasteinsum.plan(MM, *ops))

    unaligned = whole(24 * 20 + 1)[1:].view(24, 20)
    same(einsum(MM, unaligned, ops[1].detach()), unaligned @ ops[1].detach())
    einsum(MM, whole(25, 20), whole(20, 16))  # a new step, after the block
    assert len(gpu.library.launches) == 3


@each("fault", ["wrong", "slow", "does not compile", "does not start"])
def test_the_tuner_rejects_a_kernel_that_is(fault, gpu, monkeypatch, caplog):
    fasteinsum.cache_clear()
    if fault == "wrong":  # it leaves out the last terms
        gpu.library.before_launch = lambda part, numbers: (*numbers[:-3], numbers[-3] - 4, *numbers[-2:])
    elif fault == "slow":
        gpu.ours = 0.95
    elif fault == "does not start":
        gpu.library.before_launch = lambda *_: 1 / 0
    else:
        monkeypatch.setattr(recipes.Part, "compile", lambda *_: 1 / 0)
    a, b = whole(24, 20), whole(20, 16)
    with fasteinsum.tune():
        same(einsum(MM, a, b), a @ b)
    assert kernel_of(MM, a, b) == "mm" and (gpu.library.launches or "ZeroDivisionError" in caplog.text)
    if fault == "does not start":
        gpu.library.errors.clear()


@each("reason", ["capture", "no waiting", "deterministic", "memory", "time", "only described"])
def test_nothing_is_tuned_because_of(reason, gpu, monkeypatch):
    gpu.is_capturing, gpu.free_bytes = (
        lambda: reason == "capture",
        lambda: 1000 if reason == "memory" else 1 << 30,
    )
    gpu.may_be_timed = lambda: reason != "no waiting"
    if reason == "time":
        monkeypatch.setattr(tuner, "_FREE_SECONDS", -1000)
    torch.use_deterministic_algorithms(reason == "deterministic")
    try:
        with fasteinsum.tune():
            (fasteinsum.plan if reason == "only described" else einsum)(MM, whole(24, 20), whole(20, 16))
    finally:
        torch.use_deterministic_algorithms(False)
    assert not gpu.library.images


def test_tf32_is_rounded_and_the_trial_would_notice_if_not(gpu, monkeypatch):
    trial = Trial(PRODUCT, CPU, tf32=True)
    recipe = recipes.recipe_for(next(launches.tile_launches(PRODUCT, tf32=True)), gpu)
    assert trial.is_right(recipe)
    monkeypatch.setattr(triton_standin.KERNELS, "to_tf32", lambda x: x)
    assert not trial.is_right(recipe)


@each("override", ["0", "1"])
def test_nvidias_switch_against_tf32(override, gpu, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override)
    tuner.Tuner().choose(
        PRODUCT._replace(dims=(Dim(24, (20, 0, 16)), Dim(16, (0, 1, 1)), Dim(20, (1, 16, 0)))),
        CPU,
        True,
        True,
    )
    assert any(launch.variant == "tf32" for launch in gpu.library.launches) == (override == "1")


@each("allowed", [False, True])
def test_torchs_switch_against_split_sums(allowed, gpu, monkeypatch):
    settings, x = torch.backends.cuda.matmul, whole(20_000, dtype=f16, top=1)
    settings.allow_fp16_reduced_precision_reduction = False, allowed
    try:
        with fasteinsum.tune():
            einsum("i,i", x, x)
    finally:
        settings.allow_fp16_reduced_precision_reduction = True
    assert any(launch.grid[1] > 1 for launch in gpu.library.launches) == allowed and gpu.library.launches


@each("where", ["current", "stream"])
def test_a_green_context_gets_aten(where, gpu):
    trial, recipe = Trial(DOTS, CPU, tf32=False), recipes.recipe_for(every_launch(DOTS)[0], gpu)
    if where == "current":
        gpu.library.contexts.append(0x6EE)
    else:
        gpu.library.streams_context = 0x6EE
    assert trial.is_right(recipe) and not gpu.library.launches
    gpu.library.contexts.clear()


@pytest.mark.filterwarnings("error")
@each("broken", [(choices, "versions"), (recipes.Part, "compile"), (Trial, "is_right")], ids=lambda x: x[1])
def test_a_failure_neither_fails_the_call_nor_is_stored(broken, gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(*broken, lambda *_: 1 / 0)
    a = whole(100)
    with fasteinsum.tune():
        same(einsum("i,i->i", a, a), a * a)
    assert not list(tmp_path.iterdir()) and gpu.library.capture_mode == 0


def test_triton_may_be_told_to_store_only_binaries(gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_STORE_BINARY_ONLY", "1")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    assert recipes.recipe_for(every_launch(DOTS)[0], gpu).calls


@falls_back
@each("ours, is_left_to_torch", [(0.5, False), (2, True)])
def test_with_gradients_only_a_step_with_a_kept_kernel_leaves_torchs_calls(ours, is_left_to_torch, gpu):
    gpu.ours, ops = ours, [whole(2, 16, 3, 16).requires_grad_() for _ in "ab"]
    with fasteinsum.tune():
        assert ("Einsum" not in einsum("bihd,bjhd->bhij", *ops).grad_fn.name()) == is_left_to_torch


def test_ever_changing_sizes_end_the_tuning(gpu, monkeypatch):
    monkeypatch.setattr(tuner, "_MOST_SIZES_OF_A_KIND", 3)
    with fasteinsum.tune():
        for size in range(33, 63, 2):
            einsum("i,i->i", whole(size), whole(size))
    assert len({launch.step for launch in gpu.library.launches}) == 3


def test_choices_are_kept_on_disk(gpu, tmp_path):
    a = whole(100)

    def launches_in_a_new_process():
        as_a_new_process(), gpu.library.launches.clear()
        with fasteinsum.tune():
            same(einsum("i,i->i", a, a), a * a)
        return len(gpu.library.launches)

    assert launches_in_a_new_process() > 1 and launches_in_a_new_process() == 1
    (file,) = tmp_path.iterdir()
    entry = json.loads(file.read_text())
    for damaged in [
        "",
        "\xff{",
        "[]",
        json.dumps(entry | {"choice": "gone"}),
        json.dumps(entry | {"key": "old"}),
    ]:
        file.write_text(damaged, "latin-1")
        assert launches_in_a_new_process() > 1 and json.loads(file.read_text()) == entry
    gpu.identity = "another device"
    assert launches_in_a_new_process() > 1 and len(list(tmp_path.iterdir())) == 2


@falls_back
def test_the_check_reports_a_faulty_device(gpu, monkeypatch):
    monkeypatch.setattr(check, "_DTYPES", ["float16"])
    monkeypatch.setattr(check, "_DTYPES_OF_ARRAYS", [])
    assert check.outcomes() == dict.fromkeys(
        ["cpu float16", "cpu float16 triton tiles", "cpu float16 triton stream"], "ok"
    )
    gpu.library.before_launch = lambda part, numbers: (*numbers[:-3], numbers[-3] - 8, *numbers[-2:])
    assert check.outcomes()["cpu float16 triton tiles"] == "FAILED: wrong result"


def test_tuning_is_harmless_on_the_cpu(tmp_path):
    (tmp_path / "a.py").write_text(
        "import sys, torch\nprint(torch.einsum('i,i', *torch.ones(2, 3)), 'triton' in sys.modules)"
    )
    assert python("-m", "fasteinsum", "run", "--tune", tmp_path / "a.py").stdout.strip() == "tensor(3.) False"
    assert python("-m", "fasteinsum", "info", "--check").stdout.count(" ok") >= 5


@each("dtype", [f16, bf16, f32, f64, c64], ids=str)
def test_on_a_gpu_every_launch_is_right_and_can_be_captured(dtype, device):
    if device != "cuda":
        pytest.skip("needs --device cuda")
    place = torch.zeros(1, device=device).device
    platform = triton_standin.cuda.platform_for(place)
    for seed in range(8):
        step = random_step(random.Random(seed))._replace(dtype=dtype, conjugated=(dtype.is_complex, False))
        trial = Trial(step, place, tf32=False)
        for launch in every_launch(step)[:4]:
            recipe = recipes.recipe_for(launch, platform)
            assert trial.is_right(recipe), launch
            eager = trial.result.clone()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                binding.bind_step(step, recipe, place)(*trial.operands, trial.result)
            trial.result.zero_(), graph.replay()
            same(trial.result, eager)
