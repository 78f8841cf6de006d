"""Real libraries give the same outputs and gradients under the patch, and their calls reach us."""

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
from workloads import WORKLOADS

QUICK = ("einops", "tensorly_cp", "tensorly_tucker")


@each("name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.integration) for name in WORKLOADS])
@both_routes
def test_same_results_under_the_patch(name):
    step = WORKLOADS[name](small=True)
    want, before = step(), calls_so_far()
    with fasteinsum.patch():
        got = step()
    assert calls_so_far() > before and len(want) > 1
    for ours, theirs in zip(got, want, strict=True):
        close(ours, theirs, rtol=1e-3, atol=1e-4 * theirs.abs().max().item() + 1e-6)
