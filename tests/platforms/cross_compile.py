"""Builds for another system with the rules of setup.py, and Clang from the `ziglang` package.

    python tests/platforms/cross_compile.py macos FOLDER_OF_A_MAC_TORCH    # with a NumPy beside it
    python tests/platforms/cross_compile.py windows FOLDER_OF_A_WINDOWS_PYTHON
    python tests/platforms/cross_compile.py torch FOLDER_OF_ANOTHER_TORCH    # only compiles

Run it from the project's root. For macOS it checks that every symbol but Python's own resolves. For Windows
it leaves a package in build/windows that Wine can run.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, "")
import setup


def build(folder, parts, outputs, *flags):
    folder.mkdir(parents=True, exist_ok=True)
    built = {part.name: folder / output for part, output in zip(parts, outputs)}
    command = setup.write_ninja_file(folder, parts, built, ["-g0", *flags])
    return subprocess.run([*command, "--quiet"], stdout=subprocess.PIPE, text=True)


def for_macos(torch):
    setup.PLATFORM = "darwin"
    setup.COMPILER = [*setup.ZIG, "-target", "aarch64-macos.14.0", "-Wno-nullability-completeness"]
    parts = setup.parts_for([torch])
    headers = [torch.parent / "numpy/_core/include", parts[1].headers()[-1]]
    parts[1].headers = lambda: headers
    # A module finds its symbols once it is loaded. Linked against all but Python, it names what it lacks.
    libraries = [str(torch / f"lib/lib{name}.dylib") for name in ("c10", "torch_cpu", "torch_python")]
    for module in parts[1:]:
        module.link_flags = lambda engine: ["-dynamiclib", str(engine), *libraries]
    outputs = "libengine.dylib", "_engine.so", "_C.so"
    said = build(Path("build/macos"), parts, outputs, "-O0", "-fno-sanitize=undefined").stdout
    missing = set(re.findall(r"undefined symbol: (\S+)", said))
    others = [line for line in said.splitlines() if "error:" in line and "undefined symbol" not in line]
    unresolved = sorted(name for name in missing if not re.match("_+Py", name))
    if others or unresolved or ("_PyModuleDef_Init" not in missing and "_PyModule_Create2" not in missing):
        sys.exit("\n".join(others + unresolved) or said)
    print(f"Every unit compiles for macOS, and only {len(missing)} of Python's symbols are left to resolve.")


def for_torch(torch):
    binding = setup.TorchBinding(torch)
    (unit,) = binding.units.values()
    source = setup.joined(torch.parent / "binding.cpp", unit)
    flags = *setup.FLAGS, *setup.STRICT_FLAGS, *binding.compile_flags()
    sys.exit(subprocess.run([*setup.COMPILER, *flags, "-fsyntax-only", source]).returncode)


def for_windows(python):
    setup.PLATFORM, setup.COMPILER = "win32", setup.ZIG_FOR_WINDOWS
    (module,) = setup.parts_for([])
    headers = python / "include", python / "Lib/site-packages/numpy/_core/include", module.headers()[-1]
    module.compile_flags = lambda: [f"-isystem{folder}" for folder in headers]
    module.link_flags = lambda _: ["-shared", str(max((python / "libs").glob("python3?*.lib")))]
    if (done := build(folder := Path("build/windows"), [module], ["_engine.pyd"])).returncode:
        sys.exit(done.stdout)
    built_here = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree("python/fasteinsum", folder / "fasteinsum", ignore=built_here, dirs_exist_ok=True)
    shutil.copy(folder / "_engine.pyd", folder / "fasteinsum/_extension")


if __name__ == "__main__":
    {"macos": for_macos, "windows": for_windows, "torch": for_torch}[sys.argv[1]](Path(sys.argv[2]).resolve())
