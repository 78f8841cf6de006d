"""fasteinsum as a back end of opt_einsum and cotengra."""

import contextlib
import copy
import ctypes
import gc
import importlib
import io
import itertools
import math
import mmap
import multiprocessing
import os
import pickle
import random
import string
import sys
import threading
import traceback
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.autograd.forward_ad as fwad
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
import subprocess
from pathlib import Path
import fasteinsum
from fasteinsum import einsum
from fasteinsum._description import Layout, describe
from helpers import FEW, FUZZ, Functions, INF, INTS, KINDS, MM, NAN, ODD_MATRICES, Operators, ROOT, SEED, SIZE, TORCH_EINSUM, VIEWS, Wrapper, agree, bf16, both_routes, by_numpy, c128, c64, calls_so_far, close, each, f16, f32, f64, falls_back, grads, in_child, linux, meta, operands, oracle, python, rand, same, shapes_of, shares_memory, steps_of, warm, whole, wide
from fasteinsum import EinsumError, _C
import cotengra
import opt_einsum

pytestmark = both_routes


@each("contract", [opt_einsum.contract, cotengra.einsum], ids=["opt_einsum", "cotengra"])
@each("eq", ["ij,jk,kl->li", "bij,bjk,kl->bl", "iij,jk,m->k"])
def test_contract(eq, contract):
    ops = operands(eq, grad=True)
    before = calls_so_far()
    got = contract(eq, *ops, backend="fasteinsum")
    assert calls_so_far() - before >= 2
    close([got, grads(got, ops)], [want := oracle(eq, *ops), grads(want, ops)])


@each("axes", [0, 1, 2, (1, 0), ([0, -1], [2, 1]), ((), ())], ids=str)
def test_tensordot_is_numpys(axes):
    a, b = rand(3, 3, 3), rand(3, 3, 3)
    close(fasteinsum.tensordot(a, b, axes).numpy(), np.tensordot(a.numpy(), b.numpy(), axes))


@each("axes", [4, -1, ([0, 0], [0, 1]), ([0], [0, 1])], ids=str)
def test_bad_axes(axes):
    with pytest.raises(EinsumError):
        fasteinsum.tensordot(rand(3, 3), rand(3, 3), axes)
