"""What the patch reaches through torch's dispatcher: tensordot, TorchScript and exported programs."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fasteinsum
from common import FUZZ, SEED, calls_so_far, each, falls_back, on_engine
from helpers import MM, bf16, c128, close, f32, f64, grads, jit, operands, rand, same, whole
from random_problems import random_tensor


def outcome(call):
    try:
        result = call()
    except Exception as error:
        return type(error), str(error)
    return result.dtype, result.shape, result.stride() if result.numel() else None, result.tolist()


@falls_back  # with a sum of one term
def test_random_tensordots_are_torchs():
    for seed in range(int(600 * FUZZ)):
        rng = random.Random(SEED * 1_000_000 + seed)
        dtype = rng.choice([f32, f64, c128, torch.int64])
        shapes = [
            [rng.choice([0, 1, 1, 2, 2, 3, 3, 3, 9, 9, 17]) for _ in range(rng.randint(0, 3))] for _ in "ab"
        ]
        count = rng.randint(0, min(map(len, shapes)))
        dims = [
            [axis - rng.choice([0, len(shape)]) for axis in rng.sample(range(len(shape)), count)]
            for shape in shapes
        ]
        for i, j in zip(*dims):
            shapes[1][j] = rng.choice([shapes[0][i]] * 5 + [1])
        a, b = (
            random_tensor(rng, shape, dtype, True)[0].requires_grad_(dtype != torch.int64) for shape in shapes
        )
        want = torch.tensordot(a, b, dims)
        has_one_term = all(1 in (a.size(i), b.size(j)) for i, j in zip(*dims))
        signs_are_unknown = has_one_term and (dtype.is_complex or (dtype.is_floating_point and count > 0))
        with fasteinsum.patch(), on_engine(0 if signs_are_unknown else 1):
            got = torch.tensordot(a, b, dims)
        assert outcome(lambda: got) == outcome(lambda: want), (shapes, dims)
        if got.requires_grad:
            close(grads(got, [a, b]), grads(want, [a, b]))


X = whole(3, 3)


@each(
    "call",
    [
        lambda: torch.tensordot(X, X[:2], 1),
        lambda: torch.tensordot(X, X.double(), 1),
        lambda: torch.tensordot(X.bool(), X.bool(), 1),
        lambda: torch.tensordot(X.to(torch.int8), X.to(torch.int8)[:1], 1),
        lambda: torch.tensordot(X, X, 3),
        lambda: torch.tensordot(X, X, ([0, 0], [0, 1])),
        lambda: torch.tensordot(X, X, ([2], [0])),
        lambda: torch.tensordot(X, X, ([0], [0, 1])),
        lambda: torch.tensordot(X, X, torch.tensor([[0], [1]])),
        lambda: torch.tensordot(X, X, 1, out=torch.empty(3, 3, dtype=f64)),
        lambda: torch.tensordot(X, X, 1, out=torch.empty(5)),
        lambda: torch.tensordot(X, X, 1, out=torch.empty(3).expand(3, 3)),
        lambda: torch.autocast("cpu")(torch.tensordot)(X, X, 0),
        lambda: torch.ops.aten.einsum("ij->ii", [X]),
        lambda: torch.ops.aten.einsum(MM, [X, X.double()]),
        lambda: torch.ops.aten.einsum("é,", [X[0], X[0, 0]]),
        lambda: torch.ops.aten.einsum("ij,jk,kl", [X, X, X], path=[0, 7, 0, 1]),
        lambda: torch.ops.aten.einsum("", []),
    ],
)
@pytest.mark.filterwarnings("ignore:An output with one or more")
@falls_back
def test_odd_calls_give_torchs_outcome(call):
    want = outcome(call)
    with fasteinsum.patch():
        assert outcome(call) == want


@each("make_out", [lambda a: torch.empty(0), lambda a: torch.empty(3, 6)[:, ::2], lambda a: a])
def test_tensordot_into_out(make_out):
    a = X.clone()
    out = make_out(a)
    with fasteinsum.patch(), on_engine():
        assert torch.tensordot(a, X, 1, out=out) is out
    same(out, X @ X)


def chain(a, b):
    return torch.tensordot(torch.einsum("ij,jk,k->ik", a, b, b[0]), b, dims=([1], [1]))


class Chain(torch.nn.Module):
    def forward(self, a, b):
        return chain(a, b)


PROGRAMS = {
    "script": lambda ops: jit.script(chain),
    "trace": lambda ops: jit.trace(chain, ops),
    "export": lambda ops: torch.export.export(Chain(), ops).module(),
}


@each("made", ["before", "under"])
@each("name", PROGRAMS)
@falls_back
def test_programs_reach_the_engine_while_the_patch_lasts(name, made):
    ops = tuple(operands(MM, grad=True))
    want, program = chain(*ops), PROGRAMS[name](ops)
    with fasteinsum.patch():
        program = PROGRAMS[name](ops) if made == "under" else program
        with on_engine(least=2):
            got = program(*ops)
        close([got, grads(got, ops)], [want, grads(want, ops)])
        with torch.inference_mode(), on_engine(least=2):
            close(program(*ops), want)
        with fasteinsum.profile() as recorded:
            program(*ops)
        assert [record.fallback for record in recorded.records] == [None, None]
    before = calls_so_far()
    close(program(*ops), want)
    assert calls_so_far() == before


def test_autocast_in_a_scripted_einsum():
    ops = operands(MM, f32)
    with fasteinsum.patch(), torch.autocast("cpu"), on_engine():
        assert torch.ops.aten.einsum(MM, ops).dtype == bf16


@each("table", [None, {}], ids=["default", "empty"])
@each("strict", [False, True])
@falls_back
def test_export_and_decomposition_give_torchs_operators(strict, table):
    def operators():
        program = torch.export.export(Chain(), tuple(operands(MM)), strict=strict)
        return [
            [n.target for n in p.graph.nodes if n.op == "call_function"]
            for p in (program, program.run_decompositions(table))
        ]

    want = operators()
    with fasteinsum.patch():
        assert operators() == want


def test_unpatch_restores_the_dispatcher_exactly():
    state = lambda: [
        [torch._C._dispatch_dump_table(f"aten::{name}") for name in ("einsum", "tensordot", "tensordot.out")],
        torch._TorchCompileInductorWrapper.__call__,
        dict(vars(torch.functional)),
    ]
    before = state()
    with fasteinsum.patch():
        assert state() != before
    assert state() == before


def test_threads_call_while_the_patch_comes_and_goes():
    a = rand(40, 40)

    def work(n):
        for _ in range(300):
            if n == 0:
                with fasteinsum.patch():
                    pass
            close(torch.tensordot(a, a, 1), a @ a)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))


@falls_back
def test_compiling_works_after_the_patch_has_gone():
    ops = operands(MM, grad=True)
    for patched in (fasteinsum.patch, contextlib.nullcontext):
        torch._dynamo.reset()
        with patched():
            close(grads(torch.compile(chain, backend="aot_eager")(*ops), ops), grads(chain(*ops), ops))
