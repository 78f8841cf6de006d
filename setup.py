"""Builds the extension against the user's torch, which pip's isolated build would otherwise hide."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

from setuptools import setup

SUPPORTED_TORCH = "torch>=2.11,<2.15"
REQUIREMENTS = ["numpy", "opt_einsum>=3.4", "tabulate>=0.9", "tqdm"]
TORCH_FREE, WITH_TORCH = ["cpu", "core"], ["python", "torch", "device"]
FLAGS = [
    "-std=c++20",
    "-O2",
    "-g0",
    "-fvisibility=hidden",
    "-ffp-contract=fast",  # fused multiply-adds; never -ffast-math, which breaks NaN and subnormals
    "-fwrapv",  # integer einsums wrap, as torch's do
    "-fno-strict-aliasing",
    "-Wno-psabi",
]
# GCC wrongly finds uninitialised memory in c10::SmallVector, and Clang does not know that warning.
STRICT_FLAGS = ["-Wall", "-Wextra", "-Werror", "-Wno-maybe-uninitialized", "-Wno-unknown-warning-option"]


def reveal_installed_torch() -> None:
    """pip isolates a build through these variables, so a child without them sees the real environment."""
    environment = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    probe = [sys.executable, "-c", "import json, sys; print(json.dumps(sys.path))"]
    output = subprocess.run(probe, env=environment, capture_output=True, text=True, check=True).stdout
    sys.path.extend(path for path in json.loads(output.splitlines()[-1]) if path and path not in sys.path)


def sources() -> list[str]:
    """The files that need torch are compiled as one, since its headers take longer than they all do."""
    files = {folder: sorted(Path("csrc", folder).rglob("*.cpp")) for folder in TORCH_FREE + WITH_TORCH}
    text = "".join(
        f'#include "{file.relative_to("csrc")}"\n' for folder in WITH_TORCH for file in files[folder]
    )
    joined = Path("build/binding.cpp")
    if not joined.exists() or joined.read_text() != text:
        joined.parent.mkdir(exist_ok=True)
        joined.write_text(text)
    return [str(joined), *(str(file) for folder in TORCH_FREE for file in files[folder])]


def build_options() -> dict[str, object]:
    import numpy
    import torch
    from torch.utils.cpp_extension import BuildExtension, CppExtension, include_paths

    release = ".".join(torch.__version__.split(".")[:2])
    if not (2, 11) <= tuple(map(int, release.split("."))) < (2, 15):
        raise SystemExit(f"fasteinsum needs {SUPPORTED_TORCH}, but torch {torch.__version__} is installed")

    class Build(BuildExtension):
        def run(self) -> None:
            # Leave it to ninja what is stale, in a folder that outlives pip's temporary one.
            self.force = True
            self.build_temp = f"build/torch-{torch.__version__}-{sys.implementation.cache_tag}"
            super().run()
            stamp = Path(self.get_ext_fullpath("fasteinsum._C")).with_name("built_with.txt")
            stamp.write_text(torch.__version__)

    # As system headers, torch's own raise no warnings.
    flags = [
        *FLAGS,
        f"-iquote{Path('csrc').resolve()}",
        *(f"-isystem{path}" for path in [*include_paths(), numpy.get_include()]),
    ]
    flags.append(f"-idirafter{Path('csrc/torch/missing').resolve()}")
    extension = CppExtension(
        "fasteinsum._C",
        sources(),
        extra_compile_args=flags + (STRICT_FLAGS if os.environ.get("FASTEINSUM_WERROR") else []),
    )
    return {
        "ext_modules": [extension],
        "cmdclass": {"build_ext": Build},
        "install_requires": [f"torch=={release}.*", *REQUIREMENTS],
    }


if importlib.util.find_spec("torch") is None:
    reveal_installed_torch()
if importlib.util.find_spec("torch") is None:
    # The installer adds it to the build environment, and runs this file again.
    setup(setup_requires=[SUPPORTED_TORCH], install_requires=[SUPPORTED_TORCH, *REQUIREMENTS])
else:
    setup(**build_options())
