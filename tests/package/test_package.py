"""Importing the package, and the examples in its docs."""

import re
import shutil
from pathlib import Path

import torch

import fasteinsum
from common import ROOT, each, falls_back, python, slow
from fasteinsum._torch.binding import binding


def test_import_patches_nothing_and_loads_nothing_heavy():
    script = """
import sys, torch
code = torch.einsum.__code__
import fasteinsum
assert torch.einsum.__code__ is code
print({"torch._dynamo", "matplotlib", "tabulate", "sympy", "torch.distributed.tensor"} & set(sys.modules))
"""
    assert python("-c", script).stdout.strip() == "set()"


def copy_package(to):
    """Returns the copy's binding for this torch."""
    shutil.copytree(Path(fasteinsum.__file__).parent, to / "fasteinsum")
    return to / "fasteinsum/_extension" / Path(binding.__file__).parent.name


@slow
def test_another_torch_warns_once_and_falls_back(tmp_path):
    folder_of_ours = copy_package(tmp_path)
    folder_of_ours.rename(folder_of_ours.with_name("torch_1_99"))
    script = """
import torch, fasteinsum
x = torch.ones(2, 2)
with fasteinsum.patch():
    print(torch.einsum("ij,jk->", x, x).item())
print(fasteinsum.einsum("ij,jk,kl->", x, x, x, optimize=False).item())
"""
    done = python("-c", script, cwd=tmp_path)
    assert done.stdout.split() == ["8.0", "16.0"]
    assert done.stderr.count("built for torch 1.99") == 1 and "pip install" in done.stderr
    checked = python("-m", "fasteinsum", "info", "--check", cwd=tmp_path, check=False)
    assert checked.returncode == 1 and "not loaded" in checked.stdout and "native" not in checked.stdout


PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()
]


@falls_back
@each("page", PAGES, ids=lambda page: page.name)
def test_examples_in_the_docs_run(page):
    names = {}
    try:
        for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
            exec(compile(block, page.name, "exec"), names)
    finally:
        fasteinsum.unpatch()


@slow
def test_each_release_of_torch_gets_its_own_binding(tmp_path):
    folder_of_ours = copy_package(tmp_path)
    shutil.copytree(folder_of_ours, folder_of_ours.with_name("torch_2_99"))
    script = """
import sys, torch
torch.__version__ = sys.argv[1]
import fasteinsum
print(fasteinsum._extension._C.__file__, fasteinsum.plan("i", (2,)))
"""
    for version, folder in (
        (torch.__version__.rsplit(".", 1)[0] + ".99", folder_of_ours.name),
        ("2.99.0", "torch_2_99"),
    ):
        done = python("-W", "error::UserWarning", "-c", script, version, cwd=tmp_path)
        assert done.stdout.startswith(str(folder_of_ours.with_name(folder)))


@slow
def test_a_narrower_processor_runs_our_kernels_or_warns(monkeypatch):
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    script = """
import numpy, torch, fasteinsum
fasteinsum.patch(numpy=True)
for library in torch, numpy:
    print(library.einsum("ij,jk->", *[library.ones((40, 40))] * 2).item())
print(fasteinsum.cache_info().misses)
"""
    done = python("-c", script)
    warned = done.stderr.count("FASTEINSUM_KERNELS=all")
    assert (warned, done.stdout.split()) in [
        (n, ["64000.0", "64000.0", calls]) for n, calls in [(0, "2"), (1, "1")]
    ]


@slow
def test_a_binding_that_fails_to_load_warns_and_leaves_the_arrays_on(tmp_path):
    (file,) = copy_package(tmp_path).glob("_C*")
    file.write_bytes(file.read_bytes().replace(b"_wrap_outputs", b"_wrap_outputz"))
    script = """
import numpy, torch, fasteinsum
fasteinsum.patch(numpy=True)
print(*[library.einsum("i,i", *[library.ones(3)] * 2).item() for library in (torch, numpy)])
print(fasteinsum.cache_info().misses)
"""
    done = python("-c", script, cwd=tmp_path)
    assert done.stdout.split() == ["3.0", "3.0", "1"] and done.stderr.count("does not fit torch") == 1


@slow
@each(
    "change, verdict",
    [
        ("pass", "1"),
        ("del torch._C._DisableFuncTorch", "_DisableFuncTorch"),
        (
            "torch._VF.einsum = lambda *args, own=torch._VF.einsum, **path: own(*args, **path).contiguous()",
            "other strides",
        ),
    ],
)
def test_a_newer_torch_gets_our_kernels_only_if_it_passes_the_check(tmp_path, change, verdict):
    folder_of_ours = copy_package(tmp_path)
    folder_of_ours.rename(folder_of_ours.with_name("torch_2_99"))
    script = f"""
import torch
torch.__version__ = "2.99.0"
{change}
import fasteinsum
with fasteinsum.patch():
    assert torch.einsum("ij,jk->", torch.ones(2, 2), torch.ones(2, 2)) == 8
print(fasteinsum.cache_info().misses)
"""
    done = python("-c", script, cwd=tmp_path)
    assert (done.stdout.strip(), done.stderr.count("is newer than")) == (
        ("1", 0) if verdict == "1" else ("0", 1)
    )
    assert verdict in done.stdout + done.stderr


@slow
@each(
    "change, lost",
    [
        ("del numpy._core.einsumfunc.einsum", "numpy.einsum"),
        ("del numpy._core.numeric.tensordot", "numpy.tensordot"),
        ("import pyscf.lib; del pyscf.lib.numpy_helper._np_helper", "pyscf"),
        ("import cotengra; sys.modules['cotengra.contract'].einsum = lambda eq, *arrays: 0", "cotengra"),
    ],
)
def test_a_private_name_that_is_gone_turns_off_one_patch(change, lost):
    script = f"""
import sys, numpy
{change}
import fasteinsum
fasteinsum.patch(numpy=True)
x = numpy.ones((2, 2))
assert numpy.einsum("ij,ij", x, x) == numpy.tensordot(x, x) == fasteinsum.einsum("ij,ij", x, x) == 4
print(sum(fasteinsum.cache_info()[:2]))
"""
    done = python("-c", script)
    assert done.stdout.strip() == ("2" if lost.startswith("numpy") else "3")
    assert done.stderr.count("does not know") == 1 and lost in done.stderr
