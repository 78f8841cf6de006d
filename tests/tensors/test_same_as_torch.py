"""Small random programs give the same with the patch as without it."""

import contextlib
import random

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fasteinsum
from common import FUZZ, SEED, calls_so_far, each, falls_back, on_engine, python, slow
from fasteinsum import einsum
from helpers import bf16, c64, close, f32, f64, shares_memory

LETTERS = "abcde"


def draw_operand(rng, shape):
    """In any order in memory, and sometimes with gaps or a broadcast."""
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.4 else list(range(len(shape)))
    step = 2 if shape and rng.random() < 0.15 else 1
    stored = [1 if rng.random() < 0.08 else shape[axis] for axis in order]
    leaf = torch.randn([*stored, step], dtype=f64, requires_grad=rng.random() < 0.7)
    memory = leaf * 1
    return (
        leaf,
        memory,
        memory[..., 0].permute([order.index(axis) for axis in range(len(shape))]).expand(shape),
    )


def draw_einsum(rng):
    size = {letter: rng.choice([1, 2, 3, 3, 4]) for letter in LETTERS}
    terms = [
        "".join(rng.choices(LETTERS, k=rng.randint(0, 3))) for _ in range(rng.choice([1, 2, 2, 2, 3, 4]))
    ]
    present = sorted(set("".join(terms)))
    output = "".join(rng.sample(present, rng.randint(0, len(present))))
    numbers = lambda term: [ord(letter) - ord("a") for letter in term]
    equation, sublist = ",".join(terms) + "->" + output, rng.choice([list, tuple, iter])
    call = rng.choice(
        [
            lambda *xs: torch.einsum(equation, *xs),
            lambda *xs: torch.einsum(equation, list(xs)),
            lambda *xs: torch.ops.aten.einsum(equation, xs),
            lambda *xs: torch.einsum(
                *(y for x, t in zip(xs, terms) for y in (x, sublist(numbers(t)))), sublist(numbers(output))
            ),
        ]
    )
    return call, [[size[letter] for letter in term] for term in terms]


def draw_tensordot(rng):
    left, right = ([rng.randint(1, 3) for _ in range(rng.randint(1, 3))] for _ in range(2))
    count = rng.randint(0, min(len(left), len(right)))
    axes = rng.sample(range(len(left)), count), rng.sample(range(len(right)), count)
    for a, b in zip(*axes):
        right[b] = left[a] if rng.random() < 0.9 else 1
    return lambda a, b: torch.tensordot(a, b, axes), [left, right]


def draw_matmul(rng):
    batch, (m, k, n) = (
        [rng.randint(1, 3) for _ in range(rng.randint(1, 3))],
        (rng.randint(1, 4) for _ in "mkn"),
    )
    stack = lambda least: [
        rng.choice([size, size, 1]) for size in batch[rng.randint(0, len(batch) - least) :]
    ]
    return rng.choice(
        [
            (torch.matmul, [[*stack(0), m, k], [*stack(1), k, n]]),
            (lambda a, b: a @ b, [[*stack(1), m, k], [*stack(0), k, n]]),
            (torch.matmul, [[k], [*stack(1), k, n]]),
            (torch.bmm, [[batch[0], m, k], [batch[0], k, n]]),
            (
                lambda c, a, b: torch.baddbmm(c, a, b, beta=m - 2, alpha=k),
                [[n], [batch[0], m, k], [batch[0], k, n]],
            ),
        ]
    )


def outcome_of(seed, draw, patch):
    """All that a program can see."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    call, shapes = draw(rng)
    leaves, memories, operands = zip(*[draw_operand(rng, shape) for shape in shapes])
    hooks, edit = (
        rng.choice([None, None, None, "checkpoint", "cpu"]),
        rng.choice([None, "in place", "in place", "rebind"]),
    )
    forward, backward = rng.choice([(True, True), (True, True), (True, False), (False, True)])
    before = calls_so_far()
    with (
        patch() if forward else contextlib.nullcontext(),
        torch.autograd.graph.save_on_cpu() if hooks == "cpu" else contextlib.nullcontext(),
    ):
        result = (
            checkpoint(call, *operands, use_reentrant=False) if hooks == "checkpoint" else call(*operands)
        )
    seen = {
        "values": result.detach().clone(),
        "learns": result.requires_grad,
        "aliases": [shares_memory(result, memory) for memory in memories],
        "strides": [stride for stride, size in zip(result.stride(), result.shape) if size > 1],
    }
    if draw is draw_einsum and forward and not hooks and patch is not contextlib.nullcontext:
        assert calls_so_far() > before or any(seen["aliases"]), f"seed {seed} did not run on the engine"
    loss, edited = result.clone().sin().sum(), rng.randrange(len(shapes))
    if edit == "in place":
        memories[edited].mul_(2)
    elif edit == "rebind":
        operands[edited].data = torch.zeros_like(operands[edited])
    if loss.requires_grad:
        with patch() if backward else contextlib.nullcontext():
            try:
                seen["gradients"] = torch.autograd.grad(loss, [leaf for leaf in leaves if leaf.requires_grad])
            except RuntimeError as refusal:
                assert "modified by an inplace operation" in str(refusal) or (hooks, edit) == (
                    "checkpoint",
                    "rebind",
                )
    return seen


@falls_back  # under hooks
@each("draw", [draw_einsum, draw_tensordot, draw_matmul])
def test_random_programs(draw, switch):
    switch(aten_on_cpu=False, takes_every_matmul=True)
    patch = lambda: fasteinsum.patch(matmul=draw is draw_matmul)
    count, refused_by_both, refused_by_torch = int(600 * FUZZ), 0, 0
    # Under half of the programs are patched in forward and have no hooks. A matmul's gradients count too.
    with on_engine(count if draw is draw_matmul else count // 3):
        for seed in range(SEED * count, (SEED + 1) * count):
            want, got = (
                outcome_of(seed, draw, contextlib.nullcontext),
                outcome_of(seed, draw, patch),
            )
            # Where torch refuses a change in place, we may not have needed the operand at all.
            if want["learns"] and "gradients" not in want:
                refused_by_torch += 1
                refused_by_both += got.pop("gradients", None) is None
            close(got, want, msg=lambda text: f"seed {seed}: {text}")
    assert refused_by_both > 0.7 * refused_by_torch > 0


def bytes_held_by(call):
    """What the call allocates and keeps, as long as its result lives."""
    with torch.profiler.profile(profile_memory=True) as trace:
        result = call()
    return sum(event.self_cpu_memory_usage for event in trace.events()), result


def mapped_outcome(seed, draw, patch):
    """The same under vmap or without it, with what the graph holds."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    call, shapes = draw(rng)
    axes = [rng.choice([None, rng.randint(0, len(shape))]) if seed % 3 else None for shape in shapes]
    shapes = [
        shape if axis is None else [*shape[:axis], 3, *shape[axis:]] for shape, axis in zip(shapes, axes)
    ]
    leaves, memories, operands = zip(*[draw_operand(rng, shape) for shape in shapes])
    if any(axis is not None for axis in axes):
        call = torch.vmap(call, tuple(axes))
    with patch():
        held, result = bytes_held_by(lambda: call(*operands))
    seen = {
        "values": result.detach().clone(),
        "strides": [n for n, size in zip(result.stride(), result.shape) if size > 1],
    }
    loss = result.clone().sum()
    memories[rng.randrange(len(shapes))].mul_(2)
    if loss.requires_grad:
        with contextlib.suppress(RuntimeError):  # for the change in place
            seen["gradients"] = torch.autograd.grad(loss, [leaf for leaf in leaves if leaf.requires_grad])
    return held, seen


@each("draw", [draw_einsum, pytest.param(draw_tensordot, marks=falls_back), draw_matmul])
def test_random_programs_under_vmap_hold_no_more_than_torchs(draw, switch):
    switch(aten_on_cpu=False, takes_every_matmul=True)
    patch = lambda: fasteinsum.patch(matmul=draw is draw_matmul)
    count = int(200 * FUZZ)
    with on_engine(count * (0.4 if draw is draw_tensordot else 0.8)):
        for seed in range(SEED * count, (SEED + 1) * count):
            (theirs, want), (ours, got) = (
                mapped_outcome(seed, draw, way) for way in (contextlib.nullcontext, patch)
            )
            if "gradients" not in want:
                got.pop("gradients", None)
            close(got, want, msg=lambda text: f"seed {seed}: {text}")
            assert ours <= theirs, f"seed {seed}"


DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, bf16, f32, f32, f64, c64]
MODES = [contextlib.nullcontext, torch.inference_mode, lambda: torch.autocast("cpu")]


def draw_numbers(rng, shape, dtype, can_wrap):
    """Small enough for every float to be exact."""
    top = 120 if can_wrap and dtype in (torch.uint8, torch.int8) else 2
    order = rng.sample(range(len(shape)), len(shape))
    stored = torch.randint(top, [*(shape[axis] for axis in order), rng.choice([1, 1, 2])]).to(dtype)
    operand = stored[..., 0].permute([order.index(axis) for axis in range(len(shape))])
    return (operand * 1j).conj() if dtype == c64 and rng.random() < 0.5 else operand


def outcome_with_dtypes(seed, patch):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    call, shapes = draw_einsum(rng)
    dtypes, mode = rng.choices(DTYPES, k=2), rng.choice(MODES)
    can_wrap = not {bf16, f32, c64} & set(dtypes)
    operands = [draw_numbers(rng, shape, rng.choice(dtypes), can_wrap) for shape in shapes]
    with patch(), mode():
        result = call(*operands)
    return {
        "values": result.resolve_conj(),
        "aliases": [shares_memory(result, operand) for operand in operands],
        "strides": [n for n, size in zip(result.stride(), result.shape) if size > 1],
    }


@slow
@falls_back  # where integers might wrap
def test_random_dtypes_and_modes():
    count = int(3000 * FUZZ)
    with on_engine(0.6 * count):
        for seed in range(SEED * count, (SEED + 1) * count):
            try:
                want = outcome_with_dtypes(seed, contextlib.nullcontext)
            except RuntimeError:
                continue  # torch refuses most products of mixed dtypes
            close(outcome_with_dtypes(seed, fasteinsum.patch), want, msg=lambda text: f"seed {seed}: {text}")


@falls_back
@each("transform", [lambda f: f, torch.vmap])
def test_narrow_integers_wrap_where_torchs_path_pairs_them(transform):
    small, wide = torch.full((2, 3), 100, dtype=torch.uint8), torch.ones(2, 50, dtype=f64)
    call = transform(lambda a, b: torch.einsum("...i,...i,...j->...ij", a, a, b))
    with fasteinsum.patch():
        assert call(small, wide).eq(100 * 100 % 256).all()


def test_narrow_integers_are_promoted_where_torch_refuses_them():
    small, wide = torch.full((3, 3), 100, dtype=torch.uint8), torch.ones(3, 3)
    with fasteinsum.patch():
        assert torch.einsum("ij,jk,kl", small, small, wide).eq(9 * 100 * 100).all()


def test_a_tangent_has_a_gradient_for_its_primal_as_torchs_does():
    x, w = torch.ones(2, 3, requires_grad=True), torch.ones(3, 4, requires_grad=True)
    with fasteinsum.patch():
        _, tangent = torch.func.jvp(lambda x: torch.einsum("ij,jk", x, w), (x,), (torch.ones(2, 3),))
    close(torch.autograd.grad(tangent.sum(), [x, w]), [torch.zeros(2, 3), torch.full((3, 4), 2.0)])


def test_any_byte_but_zero_is_true():
    mask = torch.from_numpy(np.full((40, 40), 255, "u1").view(bool))
    with fasteinsum.patch():
        assert torch.einsum("ij->", mask) == 1600
    assert einsum("ij,jk->ik", mask, torch.ones(40, 40)).eq(40).all()


def test_small_results_are_aligned_as_torchs_are():
    results = [einsum("i,j", torch.ones(n), torch.ones(3)) for n in range(1, 120)]
    assert {result.data_ptr() % 64 for result in results} == {0}


def test_threads_take_the_callers_flush_mode(threads):
    threads(2)
    x = np.full((1500, 1500), 1e-20, "f4")
    try:
        torch.set_flush_denormal(True)
        assert not einsum("ij,ij->ij", x, x).any()
    finally:
        torch.set_flush_denormal(False)
    assert all(einsum("ij,ij->ij", x, x).all() for _ in range(5))


def test_a_device_that_multiplies_by_a_zero_beta_gives_no_nan(switch):
    switch(aten_on_cpu=True, lower_as="mps")
    q = torch.randn(4, 32, 16)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(
            "baddbmm_", lambda c, a, b, *, beta=1, alpha=1: c.copy_(beta * c + alpha * (a @ b)), "CPU"
        )
        got = einsum("bid,bjd->bij", q, q, alpha=0.25, out=torch.full((4, 32, 32), torch.nan))
    close(got, q @ q.mT / 4)


@slow
def test_ctrl_c_inside_torchscript_stays_a_keyboard_interrupt():
    script = """
import signal, string, time, torch, fasteinsum
equation = ",".join(string.ascii_letters[i : i + 2] for i in range(30))
unit = torch.jit.CompilationUnit(f"def f(xs: List[Tensor]):\\n  return torch.einsum('{equation}', xs)\\n")
fasteinsum.patch()
signal.signal(signal.SIGALRM, signal.default_int_handler)
try:
    xs = [torch.randn(900, 900) / 30 for _ in range(30)]
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    unit.f(xs), time.sleep(5)
except BaseException as raised:
    print(type(raised).__name__)
"""
    assert python("-c", script).stdout.strip() == "KeyboardInterrupt"
