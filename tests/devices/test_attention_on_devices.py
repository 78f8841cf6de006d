"""fasteinsum.attention where torch's own runs it, as on a GPU."""

import pytest
import torch

from common import each, falls_back
from fasteinsum import attention
from fasteinsum._torch import attention as lowering
from random_attention import assert_near, draw_case, plainly

pytestmark = falls_back


@pytest.fixture
def calls(switch, monkeypatch):
    """The operands of each call of torch's attention."""
    switch(aten_on_cpu=True)
    seen, torchs = [], torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        torch.nn.functional,
        "scaled_dot_product_attention",
        lambda *given, **options: seen.append(given) or torchs(*given, **options),
    )
    return seen


@each("most_scores", [1 << 26, 20_000])
def test_random_calls(most_scores, device, calls, monkeypatch):
    monkeypatch.setattr(lowering, "MOST_SCORES", most_scores)
    for seed in range(25):
        equation, given, options = draw_case(seed, torch.float32)
        got = attention(equation, *(x.to(device) for x in given), **options)
        assert got.device.type == device
        assert_near(got.cpu(), plainly(equation, *given, **options), factor=2)
    assert len(calls) >= 25


def test_heads_in_place_are_views(device, calls):
    given = [torch.randn(2, 30, 4, 8, device=device) for _ in range(3)]
    attention("bihd,bjhd,bjhe->bihe", *given, causal=True)
    assert [x.data_ptr() for x in calls[0][:3]] == [x.data_ptr() for x in given]


@each("most_scores, count", [(5000, 4), (500, 24)])
def test_scores_that_torch_would_write_out_come_in_slices(most_scores, count, device, calls, monkeypatch):
    monkeypatch.setattr(lowering, "MOST_SCORES", most_scores)
    given = [torch.randn(shape) for shape in [(2, 4, 30, 8), (2, 4, 50, 8), (2, 4, 50, 3), (4, 30, 50)]]
    got = attention("bhid,bhjd,bhje,hij->bhie", *(x.to(device) for x in given), causal=True)
    assert_near(got.cpu(), plainly("bhid,bhjd,bhje,hij->bhie", *given, causal="i"))
    assert len(calls) == count
    assert all(query.shape[:3].numel() * key.shape[2] <= most_scores for query, key, *_ in calls)
