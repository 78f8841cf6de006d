"""The layers of docs/architecture.md: each folder uses only those before it."""

import ast
import re

from common import ROOT, each

# What each folder of csrc may include, of ours and of other libraries.
ENGINE = {"core", "platform", "cpu", "engine"}
MAY_INCLUDE = {
    "core": {"core"},
    "platform": {"platform"},
    "cpu": {"core", "platform", "cpu"},
    "engine": ENGINE,
    "python": ENGINE | {"python", "<Python>"},
    "arrays": ENGINE | {"python", "arrays", "<Python>", "<NumPy>"},
    "torch": ENGINE | {"python", "torch", "<Python>", "<torch>"},
}
LIBRARIES = {"Python.h": "<Python>", "pybind11": "<Python>", "numpy": "<NumPy>"}
LIBRARIES |= dict.fromkeys(["ATen", "c10", "torch"], "<torch>")

TOP = "the top modules"
PACKAGES = [
    "_extension",
    "_core",
    "_order",
    "_dispatch",
    "_sparse",
    "_numpy",
    "_torch",
    "_triton",
    "_report",
    TOP,
    "_cli",
]
MAY_IMPORT_TORCH = {"_torch", "_triton", "_cli"}
SOURCE = ROOT / "python/fasteinsum"


def test_every_folder_has_its_place():
    assert {folder.name for folder in (ROOT / "csrc").iterdir()} == MAY_INCLUDE.keys()
    assert {file.parent.name for file in SOURCE.glob("*/__init__.py")} == set(PACKAGES) - {TOP, "_dispatch"}


@each("folder", MAY_INCLUDE)
def test_includes(folder):
    text = "".join(file.read_text() for file in (ROOT / "csrc" / folder).rglob("*.*"))
    ours = set(re.findall(r'#include "(\w+)/', text))
    others = {LIBRARIES[name] for name in re.findall(r"#include <([\w.]+)", text) if name in LIBRARIES}
    assert ours and ours | others <= MAY_INCLUDE[folder]


def imports_of(file):
    """Absolute names, without those that only a type checker reads."""
    package, pending = ["fasteinsum", *file.relative_to(SOURCE).parts[:-1]], [ast.parse(file.read_text())]
    for node in pending:  # grows as it goes
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            yield from (".".join([*base, *filter(None, [node.module, alias.name])]) for alias in node.names)
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            pending += ast.iter_child_nodes(node)


@each("package", PACKAGES)
def test_imports(package):
    if package == TOP:
        files = set(SOURCE.glob("*.py")) - {SOURCE / "__main__.py", SOURCE / "_dispatch.py"}
    else:
        files = [*(SOURCE / package).rglob("*.py"), *SOURCE.glob(f"{package}.py")]
    names = [name.split(".") for file in files for name in imports_of(file)]
    used = {name[1] if name[1] in PACKAGES else TOP for name in names if name[0] == "fasteinsum"}
    assert used <= set(PACKAGES[: PACKAGES.index(package) + 1])
    assert package in MAY_IMPORT_TORCH or not any(name[0] == "torch" for name in names)
    assert package != "_torch" or "_numpy" not in used


def test_only_one_folder_knows_the_operating_system():
    headers = (
        r"#include <(unistd|dlfcn|pthread|sched|signal|link|malloc|cpuid|windows|sys/\w+)\.h>|__builtin_cpu_"
    )
    knowing = {
        file.parts[-2] for file in (ROOT / "csrc").rglob("*.*") if re.search(headers, file.read_text())
    }
    assert knowing == {"platform"}


def test_the_tests_import_nothing_from_the_benchmarks():
    text = "".join(file.read_text() for file in (ROOT / "tests").rglob("*.py"))
    imported = set(re.findall(r"^\s*(?:from|import) (\w+)", text, re.MULTILINE))
    assert "helpers" in imported and not imported & {file.stem for file in (ROOT / "bench").glob("*.py")}
