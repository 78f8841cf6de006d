"""fasteinsum run --compare."""

import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fasteinsum
from common import calls_so_far, each, falls_back, python, slow
from fasteinsum._core import entries
from fasteinsum._core.call import Call, Trial
from fasteinsum._numpy.adapter import ARRAYS
from fasteinsum._report import comparison, profile
from fasteinsum._report.comparison import Sample, try_original
from fasteinsum._torch.adapter import TENSORS
from helpers import INF, MM, NAN, operands

PROGRAM = """
import numpy, torch
from torch.utils.checkpoint import checkpoint
torch.manual_seed(0), numpy.random.seed(0)
w = torch.randn(20, 20, requires_grad=True)
w.register_hook(lambda gradient: print("hook"))
for _ in range(3):
    x = torch.nn.functional.dropout(torch.randn(5, 20))
    y = checkpoint(lambda x: torch.einsum("bi,ij,jk->bk", x, w, w).tanh(), x, use_reentrant=False)
    torch.tensordot(y, w, 1).sum().backward()
    print(torch.func.vmap(torch.func.grad(lambda v: torch.einsum("i,ij,j", v, w, v)))(x).tolist())
    a = numpy.random.rand(4, 4)
    print(numpy.einsum("ij,jk->ik", a, a, out=a).tolist(), numpy.tensordot(a, a), numpy.einsum("ii->i", a))
print(w.grad.tolist(), w._version, torch.rand(1), numpy.random.rand())
"""


@slow
def test_the_program_is_not_disturbed():
    plain, compared = (
        python("-m", "fasteinsum", "run", *flag, "-c", PROGRAM) for flag in ([], ["--compare"])
    )
    assert compared.stdout == plain.stdout
    header, _, *rows, _, last = compared.stderr.splitlines()
    assert header.split()[:5] == ["original", "ours", "gain", "difference", "share"]
    assert last.startswith("Whole program") and last.endswith("x")
    assert "saved-tensor hooks" in next(row for row in rows if "<string>:9 " in row)
    ours = [row for row in rows if row.split()[0] != "-"]  # the others are calls that were passed on
    for line in 10, 11, 13:
        cells = next(row for row in ours if f"<string>:{line} " in row).split()
        assert float(cells[5]) < 1e-4 and int(cells[8]) > 0  # the difference, and the samples


@falls_back
@each("function", [lambda a, b: torch.einsum(MM, a, b), lambda a, b: torch.tensordot(a, b, 1)])
def test_samples_are_few_and_run_the_real_original(function):
    a, b = operands(MM, grad=True)
    with fasteinsum.patch(), comparison.Comparison(1e9) as compared:
        before = calls_so_far()
        for _ in range(300):
            function(a, b).sum().backward()
        assert calls_so_far() - before == 300
    (trials,) = compared._trials.values()
    assert 5 < len(trials) < 20 and all(trial.backward_seconds > 0 for trial in trials)


def test_the_estimate_adds_up(monkeypatch):
    """Each of our calls takes 1 s, and the original's 3 s, of a program that takes 10 s more."""
    now, trials = [0], iter([Sample(3, 0, 0.25)] * 2)

    def tried(call, result, stopwatch, early):
        now[0] += 3
        return next(trials, None)

    monkeypatch.setattr(time, "perf_counter", lambda: 1 + now[0])
    monkeypatch.setattr(comparison, "try_original", tried)
    with comparison.Comparison(10) as compared:
        for n in range(10):
            x = torch.ones(1 + n // 2)
            run = lambda: now.insert(0, now[0] + 1) or fasteinsum.einsum("i->", x)
            entries._observe_native_call(entries._observer, "torch", "i->", [x], run, torch.sum)
    row, *_, last = str(compared).splitlines()[2:]
    assert row.split()[:8] == ["30", "s", "10", "s", "3.00x", "2.5e-01", "50.0%", "10"]
    assert last == "Whole program: about 40 s without fasteinsum, 20 s with it, an estimated gain of 2.00x"


@each("library", [torch.tensor, np.array])
@each(
    "ours, theirs, difference",
    [
        ([1, 4], [2, 4], 0.25),
        ([NAN, INF, 1], [NAN, INF, 2], 0.5),
        ([NAN], [1.0], INF),
        ([True], [False], 1),
        ([], [], 0),
    ],
)
def test_the_difference(library, ours, theirs, difference):
    call = Call(ARRAYS if library is np.array else TENSORS, "i->i", (library(theirs),), original=lambda x: x)
    assert try_original(call, library(ours), call.library.stopwatch(call)).difference == pytest.approx(
        difference
    )


def test_calls_in_several_threads_count_as_the_time_that_passed(monkeypatch):
    """Four threads are in their calls during the same second."""
    now, x = [0], torch.ones(2)
    all_inside = threading.Barrier(4, action=lambda: now.insert(0, now[0] + 1), timeout=60)
    all_outside = threading.Barrier(4, timeout=60)
    record = profile._record

    def run():
        all_inside.wait()
        return fasteinsum.einsum("i->", x)

    def call(_):
        entries._observe_native_call(entries._observer, "torch", "i->", [x], run, torch.sum)

    monkeypatch.setattr(time, "perf_counter", lambda: 1 + now[0])
    monkeypatch.setattr(profile, "_record", lambda *given: (record(*given), all_outside.wait()))
    with fasteinsum.profile() as recorded, ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(4)))
    # A thread that came early counts the company that it had then, so its share is above a quarter.
    assert profile.seconds_of(recorded.records) == 4 and 1 <= profile.elapsed_in(recorded.records) < 1.3


@falls_back
def test_the_time_of_a_call_includes_all_that_the_patch_adds(monkeypatch):
    now = [0]

    class Slow:
        def __array__(self, *options, **more):
            now[0] += 1  # before the engine is reached
            return np.ones(2)

    monkeypatch.setattr(time, "perf_counter", lambda: 1 + now[0])
    with fasteinsum.patch(numpy=True), fasteinsum.profile() as recorded:
        np.einsum(Slow(), [0], np.ones(2), [0])
    assert recorded.records[0].seconds == 1


@falls_back
def test_a_product_that_is_passed_on_has_a_row_with_its_reason():
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 5), torch.nn.Conv1d(1, 1, 1))
    with fasteinsum.patch(matmul=True), fasteinsum.profile(compare=True) as compared:
        model(torch.ones(1, 2))
    rows = [line for line in str(compared).splitlines() if "no clear gain" in line]
    assert len(rows) == 3 and "TorchScript" not in str(compared)
    assert all(any(f" by {shape}" in row for row in rows) for shape in ("2x3", "3x5", "1x1x1"))


def test_later_trials_run_before_our_call(monkeypatch):
    monkeypatch.setattr(comparison, "_MOST_SAMPLING", INF)
    x, order = torch.ones(3), []
    with fasteinsum.profile(compare=True):
        for _ in range(8):
            run = lambda: order.append("ours") or fasteinsum.einsum("i->", x)
            original = lambda x: order.append("theirs") or x.sum()
            entries._observe_native_call(entries._observer, "torch", "i->", [x], run, original)
    assert order[:3] == ["ours", "theirs", "theirs"] and order[-2:] == ["theirs", "ours"]


@falls_back
def test_so_have_an_attention_and_a_product_of_arrays():
    query, square = torch.ones(1, 1, 1, 2), np.ones((300, 300))
    with fasteinsum.patch(numpy=True, matmul=True), fasteinsum.profile(compare=True) as compared:
        torch.nn.functional.scaled_dot_product_attention(query, query, query, scale=-1)
        results = square @ square, square.dot(square), np.inner(square, square)
    assert all((result == 300).all() for result in results)
    assert all("no clear gain" in record.fallback for record in compared.records)
    assert sorted(len(record.shapes) for record in compared.records) == [2, 2, 2, 3]


LAYERS = {
    "convolution": (torch.nn.functional.conv2d, [(2, 16, 12, 12), (16, 16, 3, 3)]),
    "attention": (torch.nn.functional.scaled_dot_product_attention, [(2, 2, 40, 16)] * 3),
}


def backward_of_layer(layer):
    """Its record, and its row in the report."""
    function, shapes = LAYERS[layer]
    leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
    want = torch.autograd.grad(function(*leaves).square().sum(), leaves)
    with fasteinsum.patch(matmul=True):
        loss = function(*leaves).square().sum()
        with fasteinsum.profile(compare=True) as compared:
            got = torch.autograd.grad(loss, leaves)
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-2)
    (record,), (row,) = compared.records, [line for line in str(compared).splitlines() if layer in line]
    assert "(backward)" in row and record.count == 1
    return record, row


@each("layer", LAYERS)
def test_the_backward_pass_of_a_layer_is_compared(layer, switch):
    switch(aten_on_cpu=False, takes_every_matmul=True)
    record, row = backward_of_layer(layer)
    assert record.fallback is None and float(re.search(r"x\?? +(\S+e-\d+)", row)[1]) < 1e-4


@each("layer", LAYERS)
def test_so_is_one_that_is_left_to_torch_shown(layer, switch):
    switch(aten_on_cpu=True)
    record, _ = backward_of_layer(layer)
    assert record.kernel == "torch" and "no clear gain" in record.fallback


@falls_back
def test_a_call_that_ran_twice_says_so_and_the_next_one_does_not(switch):
    images, weights = torch.full((1, 64, 20, 20), torch.nan).half(), torch.randn(64, 64, 3, 3).half()
    switch(aten_on_cpu=False, takes_every_matmul=True)
    with fasteinsum.patch(matmul=True), fasteinsum.profile() as recorded:
        torch.conv2d(images, weights)
        switch(aten_on_cpu=False)
        torch.mm(torch.ones(2, 2), torch.ones(2, 2))
    reasons = {len(record.shapes[0]) > 2: record.fallback for record in recorded.records}
    assert "not finite" in reasons[True] and "no clear gain" in reasons[False]


def report_on_samples(seconds, calls):
    with fasteinsum.patch(), fasteinsum.profile(compare=True) as compared:
        for _ in range(calls):
            torch.einsum("ij,jk->ik", *torch.ones(2, 40, 40))
    (trials,) = compared._trials.values()
    trials[:] = [trials[0]._replace(seconds=x) for x in seconds]
    compared._seconds = 10
    return str(compared)


@each("seconds, calls, is_marked", [([1, 1.1, 9], 5, 0), ([1, 9], 1, 1), ([1, 1.1], 1, 0), ([1, 1.1], 5, 1)])
def test_a_gain_is_marked_if_its_samples_are_few_or_disagree(seconds, calls, is_marked):
    report = report_on_samples(seconds, calls)
    assert ("x?" in report) == ("marked ?" in report) == ("an uncertain gain" in report) == bool(is_marked)


def test_a_small_line_with_a_mark_leaves_the_estimate_of_the_program_alone():
    report = report_on_samples([0.001, 0.009], 1)
    assert "x?" in report and "an estimated gain" in report


@each("side, first, counted", [(8, 5e-5, 2e-6), (800, 5e-5, 5e-5), (8, 0.1, 0.1)])
def test_only_a_small_and_short_trial_is_repeated(side, first, counted):
    stopwatch = SimpleNamespace(try_original=(Trial(None, x, 0) for x in (first, 3e-6, 2e-6, 4e-6)).__next__)
    assert comparison._trial_of(stopwatch, [(side, side)]).seconds == counted


@each("samples, seconds", [([9, 8, 1, 8.5], 9 + 10 * 8), ([9, 4, 1, 20], 9 + 10 * 1)])
def test_of_samples_that_disagree_the_fastest_counts(samples, seconds):
    assert comparison._extrapolate(samples, 11) == seconds
