"""Builds the engine as one library, the module for arrays, and a binding for each torch.

That is the user's own torch, or those that `make wheel` fetches.

FASTEINSUM_TORCHES  a folder of folders, each with a `torch` package in it, or "none" for NumPy alone
FASTEINSUM_KERNELS  "all" for every instruction set, and not only this processor's best
FASTEINSUM_WERROR   makes warnings errors
MAX_JOBS            how many compilers run at once
"""

import compileall
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

RELEASES = runpy.run_path("python/fasteinsum/_extension/releases.py")
OLDEST, NEWEST = RELEASES["OLDEST_TORCH"], RELEASES["NEWEST_TORCH"]
# With no upper bound: a newer torch is tried, and checked when it is imported.
SUPPORTED_TORCH = f"torch>={OLDEST[0]}.{OLDEST[1]}"
REQUIREMENTS = [
    "bitmath>=2",
    "cotengra>=0.7",
    "humanize>=4.3",
    "numpy>=2",
    "opt_einsum>=3.4",
    "tabulate>=0.9",
    "tqdm",
]
PLATFORM = sys.platform  # that is built for
# On Windows the binding for torch would need Microsoft's C++ ABI, which this compiler lacks.
TORCHES = "none" if PLATFORM == "win32" else os.environ.get("FASTEINSUM_TORCHES")
FETCHED = TORCHES not in (None, "", "none")
PACKAGE = "fasteinsum._extension"

ZIG = [sys.executable, "-m", "ziglang", "c++"]  # Clang, with the libraries of every platform
ZIG_FOR_WINDOWS = [*ZIG, "-target", "x86_64-windows-gnu", "-Wno-nullability-completeness"]
COMPILER = shlex.split(os.environ.get("CXX", "")) or (ZIG_FOR_WINDOWS if PLATFORM == "win32" else ["c++"])
FLAGS = [
    "-std=c++20",
    "-O2",
    "-DNDEBUG",
    "-fPIC",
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
  command = $compiler $flags $own_flags -MMD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
rule link
  command = $compiler $in $libraries -o $out
"""


def installed_torch() -> list[Path]:
    """The torch of the environment that is being installed into, which an isolated build hides."""
    # pip isolates through these variables. uv and pip's venv-isolation make an environment instead, and
    # leave the active one on the path.
    environment = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    folders = [f for f in os.get_exec_path() if Path(f) != Path(sys.executable).parent]
    is_apart = "UV" in os.environ or Path(sys.prefix).name.startswith("pip-build-env-")
    active = is_apart and shutil.which("python", path=os.pathsep.join(folders))
    probe = "import importlib.util as u; found = u.find_spec('torch'); print(found.origin if found else '')"
    for python, env in (active, environment), (sys.executable, environment), (sys.executable, None):
        if python and (origin := subprocess.check_output([python, "-c", probe], env=env, text=True).strip()):
            return [Path(origin).parent]
    return []


def sources(*folders: str) -> list[Path]:
    return [file for folder in folders for file in sorted(Path("csrc", folder).rglob("*.cpp"))]


class Part(Extension):
    """One shared library. Each of its `units` is a list of files that are compiled as one."""

    def __init__(self, name: str, units: dict[str, list[Path]]) -> None:
        super().__init__(f"{PACKAGE}.{name}", sources=[])
        self.units = units


class Engine(Part):
    def __init__(self) -> None:
        loops = [file for file in sources("cpu") if "simd/each_set.h" in file.read_text()]
        planning = [file for file in sources("core", "platform", "cpu", "engine") if file not in loops]
        units = {f"{file.parent.name}-{file.stem}": [file] for file in loops}
        super().__init__("libengine", {**units, "planning": planning})

    def compile_flags(self) -> list[str]:
        return ["-fno-semantic-interposition"] if PLATFORM == "linux" else []

    def link_flags(self, engine: Path) -> list[str]:
        if PLATFORM == "darwin":
            return ["-dynamiclib", "-install_name", f"@rpath/{engine.name}"]
        return ["-shared", f"-Wl,-soname,{engine.name}", "-Wl,-Bsymbolic-functions", "-pthread", "-ldl"]


class Module(Part):
    """A Python module that stands on the engine."""

    def headers(self) -> list[Path | str]:
        import numpy
        import pybind11

        return [numpy.get_include(), pybind11.get_include()]

    def compile_flags(self) -> list[str]:
        # As system headers, these raise no warnings.
        folders = *self.headers(), sysconfig.get_path("include")
        # To Apple's runtime a hidden python_error is another type than torch's, which would not catch it.
        hidden = "-fvisibility=hidden" if PLATFORM != "darwin" else "-fvisibility-ms-compat"
        return [hidden, *(f"-isystem{folder}" for folder in folders)]

    def link_flags(self, engine: Path) -> list[str]:
        if PLATFORM == "win32":
            library = f"python{sys.version_info.major}{sys.version_info.minor}"
            return ["-shared", f"-L{Path(sys.base_prefix, 'libs')}", f"-l{library}"]
        up = "/.." * (self.name.count(".") - PACKAGE.count(".") - 1)
        if PLATFORM == "darwin":
            return [str(engine), "-bundle", "-undefined", "dynamic_lookup", f"-Wl,-rpath,@loader_path{up}"]
        # glibc ends a daemon thread with libgcc's unwinder, so libc++ must find that one before LLVM's.
        return [str(engine), "-shared", f"-Wl,-rpath,$ORIGIN{up}", "-pthread", "-ldl", "-lgcc_s"]


class TorchBinding(Module):
    def __init__(self, torch: Path) -> None:
        found = re.search(r"__version__ = .(\d+)\.(\d+)", (torch / "version.py").read_text())
        major, minor = map(int, found.groups())
        if (major, minor) < OLDEST:
            raise SystemExit(
                f"fasteinsum needs {SUPPORTED_TORCH}, but torch {major}.{minor} is installed. "
                "For NumPy alone, build with FASTEINSUM_TORCHES=none."
            )
        name = f"torch_{major}_{minor}"
        super().__init__(f"{name}._C", {name: sources("python", "torch")})
        self.torch = torch
        self.optional = (major, minor) > NEWEST  # arrays need no binding, and tensors can go to torch

    def headers(self) -> list[Path | str]:
        import pybind11

        # torch's own copy of pybind11 comes first, since its casters were compiled with that.
        return [self.torch / "include", self.torch / "include/torch/csrc/api/include", pybind11.get_include()]

    def compile_flags(self) -> list[str]:
        return [*super().compile_flags(), "-idiraftercsrc/torch/compat/missing", "-DAT_PER_OPERATOR_HEADERS"]

    def link_flags(self, engine: Path) -> list[str]:
        torchs = [f"-L{self.torch / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"]
        return super().link_flags(engine) + ([] if PLATFORM == "darwin" else torchs)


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
    text = "".join(f'#include "{file.relative_to("csrc").as_posix()}"\n' for file in files)
    if not name.exists() or name.read_text() != text:
        name.write_text(text)
    return name


def parts_for(torches: list[Path]) -> list[Part]:
    engine, arrays = Engine(), Module("_engine", {"arrays": sources("python", "arrays")})
    if PLATFORM != "win32":
        return [engine, arrays, *map(TorchBinding, torches)]
    arrays.units |= engine.units  # since no other module shares it
    return [arrays]


def count_jobs() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return int(os.environ.get("MAX_JOBS") or cores or 1)


def write_ninja_file(folder: Path, parts: list[Part], built: dict[str, Path], flags: list[str]) -> list[str]:
    """Returns the command that runs it."""

    def setting(name: str, words: list[str]) -> str:
        quoted = subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)
        return f"{name} = {quoted.replace('$', '$$')}"

    engine = built.get(f"{PACKAGE}.libengine", Path())
    flags = [*FLAGS, *flags, *(STRICT_FLAGS if os.environ.get("FASTEINSUM_WERROR") else [])]
    lines = [f"builddir = {folder}", setting("compiler", COMPILER), setting("flags", flags), RULES]
    for part in reversed(parts):  # the slowest first
        # The engine has no Python in it, so builds for several Pythons share its objects.
        suffix = ".o" if isinstance(part, Engine) else f".{sys.implementation.cache_tag}.o"
        for unit, files in part.units.items():
            lines += [f"build {folder / unit}{suffix}: compile {joined(folder / f'{unit}.cpp', files)}"]
            lines += ["  " + setting("own_flags", part.compile_flags())]
        objects = " ".join(f"{folder / unit}{suffix}" for unit in part.units)
        needs = "" if isinstance(part, Engine) or PLATFORM == "win32" else f" | {engine}"
        lines += [f"build {built[part.name]}: link {objects}{needs}"]
        lines += ["  " + setting("libraries", part.link_flags(engine))]
    (folder / "build.ninja").write_text("\n".join(lines) + "\n")
    return ["ninja", "-k0", "-f", str(folder / "build.ninja"), f"-j{count_jobs()}"]


class Build(build_ext):
    """Leaves it to ninja what is stale, in a folder that outlives pip's temporary one."""

    def build_extensions(self) -> None:
        sets = instruction_sets()
        folder = Path("build", "native" if sets else "every-set")
        folder.mkdir(parents=True, exist_ok=True)
        built = {
            part.name: folder / Path(self.get_ext_filename(part.name)).relative_to("fasteinsum")
            for part in self.extensions
        }
        ninja = write_ninja_file(folder, self.extensions, built, sets)
        subprocess.run(
            [*ninja, *(built[part.name] for part in self.extensions if not part.optional)], check=True
        )
        for part in [part for part in self.extensions if part.optional]:
            if subprocess.run([*ninja, built[part.name]]).returncode != 0:
                self.warn(
                    f"{part.name} does not compile against this newer torch, which will run its own calls"
                )
                self.extensions.remove(part)
                del built[part.name]
        for name, file in built.items():
            target = Path(self.get_ext_fullpath(name))
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, target)

    def copy_extensions_to_source(self) -> None:
        for extension in self.extensions:
            Path("python", *extension.name.split(".")[:-1]).mkdir(parents=True, exist_ok=True)
        super().copy_extensions_to_source()
        compileall.compile_dir("python", quiet=1)  # as an installer would, so that the first import is quick


if __name__ == "__main__":  # tests/platforms/cross_compile.py imports this file
    torches = (
        sorted(Path(TORCHES).resolve().glob("*/torch")) if FETCHED else [] if TORCHES else installed_torch()
    )
    setup(
        ext_modules=parts_for(torches),
        cmdclass={"build_ext": Build},
        # With none, the installer adds one to the build environment, and runs this file again.
        setup_requires=[] if torches or TORCHES else [SUPPORTED_TORCH],
        install_requires=REQUIREMENTS if TORCHES else [SUPPORTED_TORCH, *REQUIREMENTS],
    )
