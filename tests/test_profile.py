"""fasteinsum.profile, and our name in torch's profiler."""

import sys

import torch

import fasteinsum
from fasteinsum import einsum
from helpers import MM, falls_back, operands, whole


@falls_back
def test_profile_records_each_distinct_call():
    a, b, large = whole(3, 4), whole(4, 5), whole(200, 200)
    fasteinsum.cache_clear()
    with fasteinsum.profile() as recorded, fasteinsum.patch():
        line = sys._getframe().f_lineno
        for _ in range(3):
            torch.einsum(MM, a, b)
        einsum("ij,kj->ik", large, large)
        torch.func.functionalize(lambda row: einsum("j,jk->k", row, b))(a[0])
    einsum(MM, a, b)
    records = {record.equation: record for record in recorded.records}
    assert (records[MM].count, records[MM].cache_misses, records[MM].fallback) == (3, 1, None)
    assert records[MM].source.endswith(f"test_profile.py:{line + 2}")
    assert records["ij,kj->ik"].kernel in ("gemm", "mm")
    assert "functionalize" in records["j,jk->k"].fallback
    text = str(recorded)
    assert sorted(records, key=text.rindex) == sorted(records, key=lambda eq: -records[eq].seconds)


def test_calls_have_a_name_in_torch_profiler():
    with torch.profiler.profile(record_shapes=True) as trace:
        einsum(MM, *operands(MM))
    assert [event.name for event in trace.events()].count("fasteinsum::einsum") == 1


def test_profile_survives_odd_folders_and_file_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    with fasteinsum.profile() as recorded:
        exec(compile("einsum(MM, *operands(MM))", "a\x1b[31m.py", "exec"))
    assert "a?[31m.py:1" in str(recorded)
