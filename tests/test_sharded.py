"""DTensor operands, in real processes over gloo on loopback."""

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
import socket

pytestmark = linux


def torchrun(script, processes):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--nproc-per-node", processes, "--master-addr", "127.0.0.1", "--master-port", port]
    return python("-m", "torch.distributed.run", *options, ROOT / script, env={"GLOO_SOCKET_IFNAME": "lo"}).stdout


@each("processes", [2, 4], ids=["1-D mesh", "2-D mesh"])
def test_placements_values_and_gradients(processes):
    assert torchrun("tests/sharded_worker.py", processes).count("checked") == processes


def test_example():
    assert "hidden: (Shard(dim=2),), output: (Partial(sum),)" in torchrun("examples/sharded_mlp.py", 2)
