"""fasteinsum.plan."""

import pickle

import pytest
import torch

import fasteinsum
from common import ROOT, falls_back
from fasteinsum import EinsumError
from helpers import (
    both_routes,
    by_numpy,
    close,
    f16,
    f32,
    f64,
    grads,
    operands,
    oracle,
    same,
    shapes_of,
    whole,
)

pytestmark = both_routes
EQ = "ij,jk,kl->il"


def test_plan_from_shapes_runs_on_tensors():
    ops = operands(EQ, grad=True)
    planned = fasteinsum.plan(EQ, *shapes_of(EQ), dtype=f64)
    close(grads(planned(*ops), ops), grads(oracle(EQ, *ops), ops))
    with pytest.raises(EinsumError, match="this plan is for shapes 3x4 4x5 5x2"):
        planned(ops[0][:2], *ops[1:])


def test_plan_allocates_no_operands_and_prints_each_step():
    text = str(fasteinsum.plan("bid,bjd->bij", (16, 10**6, 40), (16, 10**6, 40)))
    assert all(part in text for part in ["16 x 1000000 x 1000000 x 40", "1.28 P", "copied", "peak memory"])


def test_pickle_holds_no_internals():
    planned = fasteinsum.plan(
        EQ, *operands(EQ, f16), optimize=[(1, 2), (0, 1)], out_dtype=f32, memory_limit="1MiB"
    )
    stored = pickle.dumps(planned)
    assert b"fasteinsum._" not in stored and b"torch" not in stored
    assert str(pickle.loads(stored)) == str(planned)


def test_format_1_still_opens():
    planned = pickle.loads((ROOT / "tests/stored/plan_format_1.pickle").read_bytes())
    ops = [whole(*shape, dtype=f16) for shape in shapes_of(EQ)]
    assert (planned.equation, planned.path, planned.dtype) == (EQ, ((1, 2), (0, 1)), f32)
    same(planned(*ops), by_numpy(EQ, *ops).float())


def test_format_3_still_opens():
    planned = pickle.loads((ROOT / "tests/stored/plan_format_3.pickle").read_bytes())
    ops = [whole(*shape).numpy() for shape in shapes_of(EQ)]
    assert (planned.path, planned.dtype) == (((1, 2), (0, 1)), f32) and "5 times" in str(planned)
    assert (planned(*ops) == ops[0] @ ops[1] @ ops[2]).all()


@falls_back  # attention, where the engine stands for a GPU
def test_format_5_still_opens():
    attending, picking = pickle.loads((ROOT / "tests/stored/plan_format_5.pickle").read_bytes())
    x, picks = whole(4, 3), torch.tensor([3, 0])
    same(attending(x, x, x), fasteinsum.attention("id,jd,je->ie", x, x, x, scale=0.5, causal=True))
    same(picking(fasteinsum.one_hot(picks, 4), x), x[picks])


def test_format_4_still_opens():
    planned = pickle.loads((ROOT / "tests/stored/plan_format_4.pickle").read_bytes())
    dense = whole(50, 8, dtype=torch.float64)
    assert "indexed" in str(planned) and planned.flops < 1000
    same(planned(torch.eye(50).double().to_sparse(), dense), dense)
