"""Importing the package, and the examples in its docs."""

import re
import shutil
from pathlib import Path

import torch

import fasteinsum
from helpers import ROOT, each, falls_back, python


def test_import_patches_nothing_and_loads_nothing_heavy():
    script = """
import sys, torch
code = torch.einsum.__code__
import fasteinsum
assert torch.einsum.__code__ is code
print({"torch._dynamo", "matplotlib", "tabulate", "sympy", "torch.distributed.tensor"} & set(sys.modules))
"""
    assert python("-c", script).stdout.strip() == "set()"


def test_another_torch_warns_once_and_falls_back(tmp_path):
    shutil.copytree(
        Path(fasteinsum.__file__).parent, tmp_path / "fasteinsum", ignore=shutil.ignore_patterns("*.so")
    )
    (tmp_path / "fasteinsum/built_with.txt").write_text("2.11.99")
    script = """
import torch, fasteinsum
x = torch.ones(2, 2)
with fasteinsum.patch():
    print(torch.einsum("ij,jk->", x, x).item())
print(fasteinsum.einsum("ij,jk,kl->", x, x, x, optimize=False).item())
"""
    done = python("-c", script, cwd=tmp_path)
    assert done.stdout.split() == ["8.0", "16.0"]
    assert done.stderr.count("built for torch 2.11.99") == 1 and "pip install" in done.stderr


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


def test_a_patch_release_of_torch_keeps_the_engine(tmp_path):
    shutil.copytree(Path(fasteinsum.__file__).parent, tmp_path / "fasteinsum")
    (tmp_path / "fasteinsum/built_with.txt").write_text(torch.__version__.rsplit(".", 1)[0] + ".99")
    script = "import fasteinsum; print(fasteinsum.__file__, fasteinsum.plan('i', (2,)))"
    assert str(tmp_path) in python("-W", "error::UserWarning", "-c", script, cwd=tmp_path).stdout
