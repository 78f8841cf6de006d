"""Large networks: paths that know the limit, and cotengra's trees."""

import pickle
import string

import cotengra
import numpy as np
import pytest
import torch

import fasteinsum
from common import on_engine, python, slow
from helpers import close, rand


def lattice(side, size):
    inputs, output, shapes, sizes = cotengra.utils.lattice_equation([side, side], d_min=size, seed=0)
    tree = cotengra.array_contract_tree(inputs, output, sizes, optimize="greedy", canonicalize=False)
    return cotengra.utils.inputs_output_to_eq(inputs, output), shapes, tree


def test_a_limit_picks_an_order_that_needs_no_slices():
    equation, shapes = ",".join(string.ascii_letters[i : i + 2] for i in range(50)), [(900, 900)] * 50
    limited = fasteinsum.plan(equation, *shapes, memory_limit="64MiB")
    assert limited.flops == fasteinsum.plan(equation, *shapes, optimize=False).flops
    assert limited.peak_bytes <= 64 << 20


def test_a_tree_keeps_its_slices_in_a_stored_plan_too():
    equation, shapes, tree = lattice(5, 4)
    whole = fasteinsum.plan(equation, *shapes, optimize=tree, dtype=torch.float64)
    tree.slice_(target_slices=16, seed=0)
    sliced = fasteinsum.plan(equation, *shapes, optimize=tree, dtype=torch.float64)
    stored = pickle.loads(pickle.dumps(sliced))
    assert f"{tree.nslices} times" in str(stored) and stored.flops == sliced.flops > whole.flops
    ops = [rand(*shape) for shape in shapes]
    for got in stored(*ops), fasteinsum.einsum(equation, *ops, optimize=tree):
        close(got, whole(*ops))


SEARCH = """
import cotengra, fasteinsum
inputs, output, shapes, _ = cotengra.utils.randreg_equation(170, 3, d_min=2, d_max=2, seed=1)
planned = fasteinsum.plan(cotengra.utils.inputs_output_to_eq(inputs, output), *shapes, memory_limit="16MiB")
assert planned.peak_bytes <= 16 << 20
print(planned.path, planned.flops)
"""


@slow
def test_the_search_finds_the_same_in_every_process():
    first, second = (python("-c", SEARCH, env={"PYTHONHASHSEED": seed}).stdout for seed in "12")
    assert first == second


@slow
def test_the_search_comes_near_cotengras():
    equation, shapes, greedy = lattice(12, 4)
    assert fasteinsum.plan(equation, *shapes).flops < 2 * greedy.subtree_reconfigure().contraction_cost() * 2


def test_a_small_network_does_not_import_cotengra():
    script = """
import sys, fasteinsum
fasteinsum.plan(",".join(chr(300 + i) + chr(301 + i) for i in range(40)), *[(8, 8)] * 40)
print("cotengra" in sys.modules)
"""
    assert python("-c", script).stdout.strip() == "False"


def test_the_patch_reaches_cotengra_on_arrays_and_leaves_it_again():
    _, shapes, tree = lattice(4, 3)
    arrays = [np.random.default_rng(0).normal(size=shape) for shape in shapes]
    want = tree.contract(arrays)
    with fasteinsum.patch(numpy=True), on_engine(len(arrays) - 2):
        assert tree.contract(arrays) == pytest.approx(want)
    before = fasteinsum.cache_info()
    assert tree.contract(arrays) == want and fasteinsum.cache_info() == before
