"""Ctrl-C and the progress bar."""

import signal

import numpy as np
import pytest
import torch

from common import each, linux
from fasteinsum import einsum


@pytest.fixture
def interrupt_soon():
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    yield lambda: signal.setitimer(signal.ITIMER_REAL, 0.3)
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, before)


def overlapping(shape):
    """A huge tensor in little memory."""
    return torch.ones(sum(shape)).as_strided(shape, [1] * len(shape))


@linux
@each("as_array", [False, True])
@each(
    "equation, shapes",
    [
        ("iab,abj->ij", [(512, 1 << 15, 1 << 15), (1 << 15, 1 << 15, 512)]),
        ("ijk,ijk->", [(1 << 16,) * 3] * 2),
        ("ijkl->l", [(1 << 16,) * 3 + (16,)]),
    ],
)
def test_an_interrupt_ends_a_step_that_would_take_hours(equation, shapes, as_array, interrupt_soon):
    operands = [x.numpy() if as_array else x for x in map(overlapping, shapes)]
    interrupt_soon()
    with pytest.raises(KeyboardInterrupt):
        einsum(equation, *operands)
    corners = [x[(slice(3),) * x.ndim] for x in operands]
    assert (np.asarray(einsum(equation, *corners)) == np.einsum(equation, *corners)).all()


@each("options", [{}, {"memory_limit": "4MiB"}])
def test_progress_is_shown_only_when_asked(options, capsys):
    x = np.ones((900, 900), "f4")
    quiet = einsum("ij,jk,kl->il", x, x, x, **options)
    assert capsys.readouterr().err == ""
    assert (einsum("ij,jk,kl->il", x, x, x, progress=True, **options) == quiet).all()
    assert "ij,jk,kl->il: 100%" in capsys.readouterr().err
