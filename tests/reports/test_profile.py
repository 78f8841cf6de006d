"""fasteinsum.profile, and our name in torch's profiler."""

import re
import sys
import time

import opt_einsum
import pytest
import torch

import fasteinsum
from common import each, falls_back, slow
from fasteinsum import einsum
from helpers import MM, jit, operands, steps_of, whole


@falls_back
def test_profile_records_each_distinct_call():
    a, b, large = whole(3, 4), whole(4, 5), whole(200, 200)
    fasteinsum.cache_clear()
    with fasteinsum.profile() as recorded, fasteinsum.patch():
        line = sys._getframe().f_lineno
        for _ in range(3):
            torch.einsum(MM, a, b)
        einsum("ij,kj->ik", large, large)
        einsum("j,jk->k", a[0].to("meta"), b.to("meta"))
    einsum(MM, a, b)
    records = {record.equation: record for record in recorded.records}
    assert (records[MM].count, records[MM].cache_misses, records[MM].fallback) == (3, 1, None)
    assert records[MM].source.endswith(f"test_profile.py:{line + 2}")
    assert records["ij,kj->ik"].kernel == " + ".join(
        step.kernel for step in steps_of("ij,kj->ik", large, large)
    )
    assert "not dense" in records["j,jk->k"].fallback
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


class Sub(torch.Tensor):
    pass


def rows_of(recorded):
    header, _, *rows, _ = str(recorded).splitlines()
    return [dict(zip(header.split(), re.split(r"  +", row.strip()))) for row in rows]


def test_a_site_has_one_row_whatever_its_shapes():
    with fasteinsum.profile() as recorded:
        for n in range(1, 51):
            einsum(MM, whole(n, 4), whole(4, 5))
    (row,) = rows_of(recorded)
    assert row["calls"] == "50" and row["shapes"].endswith("(+49)") and row["backward"] == "-"
    assert 0 < float(row["share"].rstrip("%")) <= 100 and len(recorded.records) == 50


@falls_back
@each("wrap", [lambda x: x, lambda x: x.as_subclass(Sub)], ids=["ours", "torch"])
def test_backward_is_charged_to_its_own_call(wrap, monkeypatch):
    a, b, c = map(wrap, operands("ij,jk,kl", grad=True))
    now = [0]
    monkeypatch.setattr(time, "perf_counter", lambda: now.append(now[-1] + 1) or now[-1])
    with fasteinsum.profile() as recorded:
        used = einsum("ij,jk,kl->il", einsum("ij,ij->ij", a, a).sin(), b, c)
        einsum(MM, a, b)

    for _ in range(2):
        used.sum().backward(retain_graph=True)
    found = {r.equation: (r.backward_count, r.backward_seconds) for r in recorded.records}
    assert found[MM] == (0, 0) and found["ij,ij->ij"][0] == found["ij,jk,kl->il"][0] == 2
    assert 2 <= found["ij,ij->ij"][1] < found["ij,jk,kl->il"][1]


def checked(equation, *tensors):
    return einsum(equation, *tensors)


def contract(labels, tensor):
    return einsum(labels + "->", tensor)


def test_the_source_is_the_users_line_and_no_wrappers():
    a, b = operands(MM)
    with fasteinsum.profile() as recorded, fasteinsum.patch():
        line = sys._getframe().f_lineno
        checked("ij,jk->ki", a, b)
        contract("ij", a)
        opt_einsum.contract(MM, a, b)
    assert sorted(int(r.source.split("test_profile.py:")[1]) - line for r in recorded.records) == [1, 2, 3]


def two_products(a, b):
    return torch.einsum("ij,jk->ik", a, b).sum() + torch.einsum("ij,jk->ki", a, b).sum()


@slow
@falls_back  # while it is traced
@each(
    "convert, kind",
    [(jit.script, "TorchScript"), (torch.fx.symbolic_trace, "generated"), (torch.compile, "compiled")],
)
def test_code_that_nobody_wrote_is_named_by_its_caller(convert, kind):
    a, b = operands(MM)
    with fasteinsum.patch():
        converted = convert(two_products)
        converted(a, b)
        with fasteinsum.profile() as recorded:
            converted(a, b)
    rows = rows_of(recorded)
    assert len(rows) == 2 and all(
        re.search(rf"test_profile.py:\d+ \({kind}\)", row["source"]) for row in rows
    )


def test_a_default_device_hands_the_call_back_to_the_engine():
    with torch.device("cpu"), fasteinsum.patch(), fasteinsum.profile() as recorded:
        torch.einsum(MM, *operands(MM))
    assert [record.fallback for record in recorded.records] == [None]


@falls_back
def test_a_pair_that_a_gpu_leaves_to_torch_shows_as_torchs(switch):
    switch(aten_on_cpu=True, lower_as="cuda")
    with fasteinsum.profile() as recorded:
        einsum("bihd,bjhd->bhij", *operands("bihd,bjhd", grad=True))
    assert "copies less" in recorded.records[0].fallback


@falls_back
@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_a_profile_adds_no_warning_to_a_trace():
    with fasteinsum.patch(), fasteinsum.profile() as recorded:
        jit.trace(lambda a: torch.einsum("ij,jk", a, a), whole(3, 3), check_trace=False)
    assert recorded.records[0].shapes == ((3, 3), (3, 3))


def test_a_printed_plan_names_the_kernel_that_runs(switch):
    switch(aten_on_cpu=False, aten_leads=True)
    x = whole(300, 400)
    for ops, options in [((x.numpy(), x.numpy()), {}), ((x, x), {"semiring": "max_plus"}), ((x, x + 1), {})]:
        with fasteinsum.profile() as recorded:
            einsum("ij,kj->ik", *ops, **options)
        assert f" {recorded.records[0].kernel}  " in str(fasteinsum.plan("ij,kj->ik", *ops, **options))


@each("eq, backward", [("bij,bjk->bik", False), ("bij,bjk->bik", True), ("ij,jk,kl->il", False)])
def test_torchs_profiler_counts_the_flops_and_sees_the_shapes(eq, backward):
    ops = [whole(*[16] * len(term)).requires_grad_(backward) for term in eq.split("->")[0].split(",")]

    def look():
        with torch.profiler.profile(with_flops=True, record_shapes=True) as trace:
            result = torch.einsum(eq, *ops)
            if backward:
                torch.autograd.grad(result, ops, result)
        events = trace.events()
        return sum(e.flops or 0 for e in events), any([*ops[0].shape] in e.input_shapes for e in events)

    want = look()
    with fasteinsum.patch():
        assert look() == want and all(want)


LIBRARY = """
import concurrent.futures, fasteinsum
def dot(a):
    return fasteinsum.einsum("i,i", a, a)
def in_worker(a):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(dot, a).result()
"""


def test_any_installed_library_is_passed_over():
    library = {"__name__": "anything.at_all"}
    exec(compile(LIBRARY, "/somewhere/site-packages/anything/at_all.py", "exec"), library)
    with fasteinsum.profile() as recorded:
        line = sys._getframe().f_lineno
        library["dot"](whole(3))
        library["in_worker"](whole(3))
    sources = sorted(row["source"].rpartition("/")[2] for row in rows_of(recorded))
    assert sources == [f"test_profile.py:{line + n} (anything)" for n in (1, 2)]


def test_in_a_notebook_they_are_tables_and_text_stays_text():
    with fasteinsum.profile(compare=True) as recorded:
        exec(compile("einsum(MM, *operands(MM))", "a<script>.py", "exec"))
    page, planned = recorded._repr_html_(), fasteinsum.plan(MM, (3, 4), (4, 5))._repr_html_()
    assert "<table>" in page and "a&lt;script&gt;.py" in page and "Whole program" in page
    assert "<table>" in planned and "ij,jk-&gt;ik" in planned and "->" not in planned + page


def test_an_empty_profile_says_why_that_can_be():
    assert all(reason in str(fasteinsum.profile()) for reason in ["matmul=True", "worker processes"])
