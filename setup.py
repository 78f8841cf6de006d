"""Builds the kernels once, and a binding for each torch: the user's own, or those that `make wheel` fetches.

FASTEINSUM_TORCHES  a folder of folders, each with a `torch` package in it
FASTEINSUM_KERNELS  "all" for every instruction set, and not only this processor's best
FASTEINSUM_WERROR   makes warnings errors
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

OLDEST, NEWEST = (2, 11), (2, 14)
SUPPORTED_TORCH = f"torch>={OLDEST[0]}.{OLDEST[1]},<{NEWEST[0]}.{NEWEST[1] + 1}"
REQUIREMENTS = ["numpy", "opt_einsum>=3.4", "tabulate>=0.9", "tqdm"]
FETCHED = os.environ.get("FASTEINSUM_TORCHES")

COMPILER = shlex.split(os.environ.get("CXX", "c++"))
FLAGS = [
    "-std=c++20",
    "-O2",
    "-DNDEBUG",
    "-fPIC",
    "-fvisibility=hidden",
    "-ffp-contract=fast",  # fused multiply-adds; never -ffast-math, which breaks NaN and subnormals
    "-fwrapv",  # integer einsums wrap, as torch's do
    "-fno-strict-aliasing",
    "-Wno-psabi",
    "-iquotecsrc",
]
# GCC wrongly finds uninitialised memory in c10::SmallVector, and Clang does not know that warning.
STRICT_FLAGS = ["-Wall", "-Wextra", "-Werror", "-Wno-maybe-uninitialized", "-Wno-unknown-warning-option"]
RULES = """
rule compile
  command = $compiler $flags $includes -MMD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
rule link
  command = $compiler $in $libraries -o $out
"""


def installed_torch() -> list[Path]:
    """The torch of the environment that is being installed into, which an isolated build hides."""
    # pip isolates through these variables. uv makes an environment, and leaves the active one on the path.
    environment = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    folders = [f for f in os.get_exec_path() if Path(f) != Path(sys.executable).parent]
    active = "UV" in os.environ and shutil.which("python", path=os.pathsep.join(folders))
    probe = "import importlib.util as u; found = u.find_spec('torch'); print(found.origin if found else '')"
    for python, env in (active, environment), (sys.executable, environment), (sys.executable, None):
        if python and (origin := subprocess.check_output([python, "-c", probe], env=env, text=True).strip()):
            return [Path(origin).parent]
    return []


class Binding(Extension):
    def __init__(self, torch: Path) -> None:
        found = re.search(r"__version__ = .(\d+)\.(\d+)", (torch / "version.py").read_text())
        major, minor = map(int, found.groups())
        if not OLDEST <= (major, minor) <= NEWEST:
            raise SystemExit(f"fasteinsum needs {SUPPORTED_TORCH}, but torch {major}.{minor} is installed")
        super().__init__(f"fasteinsum._bindings.torch_{major}_{minor}._C", sources=[])
        self.torch = torch

    def includes(self) -> list[str]:
        import numpy

        # As system headers, these raise no warnings.
        torchs = self.torch / "include", self.torch / "include/torch/csrc/api/include"
        folders = *torchs, numpy.get_include(), sysconfig.get_path("include")
        return [
            *(f"-isystem{f}" for f in folders),
            "-idiraftercsrc/torch/missing",
            "-DAT_PER_OPERATOR_HEADERS",
        ]

    def link_flags(self) -> list[str]:
        if sys.platform == "darwin":
            return ["-bundle", "-undefined", "dynamic_lookup"]
        return ["-shared", f"-L{self.torch / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python", "-pthread"]


def instruction_sets() -> list[str]:
    """The definitions that csrc/cpu/sets.h reads. Each set takes a minute to compile."""
    if FETCHED or os.environ.get("FASTEINSUM_KERNELS") == "all" or "x86_64" not in sysconfig.get_platform():
        return []
    macros = subprocess.check_output(
        [*COMPILER, "-march=native", "-dM", "-E", "-xc++", os.devnull], text=True
    )
    best = "AVX512" if "__AVX512VL__" in macros else "AVX2" if "__AVX2__" in macros else "PORTABLE"
    return [f"-DFE_SETS=FE_{best}"]


def joined(name: Path, files: list[Path]) -> Path:
    """Files that are compiled as one, since their headers take longer than they all do."""
    text = "".join(f'#include "{file.relative_to("csrc")}"\n' for file in files)
    if not name.exists() or name.read_text() != text:
        name.write_text(text)
    return name


def sources(*folders: str) -> list[Path]:
    return [file for folder in folders for file in sorted(Path("csrc", folder).rglob("*.cpp"))]


class Build(build_ext):
    """Leaves it to ninja what is stale, in a folder that outlives pip's temporary one."""

    def build_extensions(self) -> None:
        sets = instruction_sets()
        folder = Path("build", sys.implementation.cache_tag + ("-native" if sets else ""))
        folder.mkdir(parents=True, exist_ok=True)
        loops = [file for file in sources("cpu") if "simd/each_set.h" in file.read_text()]
        planning = joined(folder / "planning.cpp", [f for f in sources("core", "cpu") if f not in loops])
        binding = joined(folder / "binding.cpp", sources("python", "torch", "device"))
        kernels = {folder / f"{file.parent.name}-{file.stem}.o": file for file in [*loops, planning]}

        def setting(name: str, words: list[str]) -> str:
            return f"{name} = {shlex.join(words).replace('$', '$$')}"

        flags = [*FLAGS, *sets, *(STRICT_FLAGS if os.environ.get("FASTEINSUM_WERROR") else [])]
        lines = [f"builddir = {folder}", setting("compiler", COMPILER), setting("flags", flags), RULES]
        for extension in self.extensions:
            stem = folder / extension.name
            lines += [f"build {stem}.o: compile {binding}", "  " + setting("includes", extension.includes())]
            lines += [f"build {stem}.so: link {stem}.o {' '.join(map(str, kernels))}"]
            lines += ["  " + setting("libraries", extension.link_flags())]
        lines += [f"build {built}: compile {file}" for built, file in kernels.items()]
        (folder / "build.ninja").write_text("\n".join(lines) + "\n")
        subprocess.run(["ninja", "-f", folder / "build.ninja", f"-j{os.cpu_count()}"], check=True)
        for extension in self.extensions:
            target = Path(self.get_ext_fullpath(extension.name))
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(folder / f"{extension.name}.so", target)

    def copy_extensions_to_source(self) -> None:
        for extension in self.extensions:
            Path("python", *extension.name.split(".")[:-1]).mkdir(parents=True, exist_ok=True)
        super().copy_extensions_to_source()


torches = sorted(Path(FETCHED).resolve().glob("*/torch")) if FETCHED else installed_torch()
setup(
    ext_modules=[Binding(torch) for torch in torches],
    cmdclass={"build_ext": Build},
    # With none, the installer adds one to the build environment, and runs this file again.
    setup_requires=[] if torches else [SUPPORTED_TORCH],
    # A range would let the wheel replace a torch that it has no binding for.
    install_requires=["torch" if FETCHED else SUPPORTED_TORCH, *REQUIREMENTS],
)
