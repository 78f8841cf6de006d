"""What the tests share that needs no torch."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

import fasteinsum

SEED = int(os.environ.get("EINSUM_SEED", "0"))
FUZZ = float(os.environ.get("EINSUM_FUZZ", "1"))  # multiplies the number of random cases
ROOT = Path(__file__).parent.parent

each = pytest.mark.parametrize
linux = pytest.mark.skipif(sys.platform != "linux", reason="uses fork, mmap or /proc")
falls_back = pytest.mark.falls_back
slow = pytest.mark.slow


def slow_cases(*values):
    """The part of a sweep that is left to `make test-slow`."""
    return [pytest.param(value, marks=slow) for value in values]


def python(*words, check=True, **options):
    """Runs a new interpreter."""
    options["env"] = os.environ | options.get("env", {})
    done = subprocess.run(
        [sys.executable, *map(str, words)], capture_output=True, text=True, timeout=300, **options
    )
    assert not check or done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done


def calls_so_far():
    info = fasteinsum.cache_info()
    return info.hits + info.misses


@contextlib.contextmanager
def on_engine(least=1):
    """The block must have the engine run this many calls to their end."""
    before = calls_so_far()
    yield
    assert calls_so_far() - before >= least, "the call was not run by the engine"
