"""fasteinsum.profile, and our name in torch's profiler."""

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


@falls_back
def test_profile_records_each_distinct_call():
    a, b, large = whole(3, 4), whole(4, 5), whole(200, 200)
    fasteinsum.cache_clear()
    with fasteinsum.profile() as recorded, fasteinsum.patch():
        line = sys._getframe().f_lineno
        for _ in range(3):
            torch.einsum(MM, a, b)
        einsum("ij,kj->ik", large, large)
        torch.vmap(lambda row: einsum("j,jk->k", row, b))(a)
    einsum(MM, a, b)
    records = {record.equation: record for record in recorded.records}
    assert (records[MM].count, records[MM].cache_misses, records[MM].fallback) == (3, 1, None)
    assert records[MM].source.endswith(f"test_profile.py:{line + 2}")
    assert records["ij,kj->ik"].kernel in ("gemm", "mm")
    assert "transform" in records["j,jk->k"].fallback
    text = str(recorded)
    assert sorted(records, key=text.rindex) == sorted(records, key=lambda eq: -records[eq].seconds)


def test_calls_have_a_name_in_torch_profiler():
    with torch.profiler.profile(record_shapes=True) as trace:
        einsum(MM, *operands(MM))
    assert [event.name for event in trace.events()].count("fasteinsum::einsum") == 1
