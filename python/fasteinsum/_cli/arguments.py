"""Reads what people type: equations, shapes, dtypes and devices."""

from __future__ import annotations

import argparse
import re
from pathlib import Path
from typing import NoReturn

from .._core.description import Outline, contiguous
from .._core.dtypes import ITEM_BYTES
from .._core.equation import Shapes
from .._core.units import printable

_BRACKETED_OR_WORD = re.compile(r"(?:torch\.Size\()?[(\[][^()\[\]]*[)\]]\)?|[^\s(\[]+|\S")
_SIZES = re.compile(r"([0-9]{1,18}(,[0-9]{1,18})*,?)?")


class UsageError(Exception):
    """A mistake on the command line, which gets one line and no traceback."""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)}\n")


def parse_shapes(words: list[str]) -> Shapes:
    """16x40, 16,40, (16, 40) and [16, 40] are shapes, even if the shell has split them at spaces."""
    text = re.sub(r"\s*[xX*\N{MULTIPLICATION SIGN}]\s*", ",", " ".join(words))
    shapes = []
    for typed in _BRACKETED_OR_WORD.findall(re.sub(r"(?<=[0-9])\s*,\s*(?=[0-9])", ",", text)):
        if typed == ",":
            continue
        bracketed = typed[-1] in ")]" and len(typed) > 1
        sizes = (
            ",".join(typed.removeprefix("torch.Size").strip("()[]").replace(",", " ").split())
            if bracketed
            else typed
        )
        if not _SIZES.fullmatch(sizes):
            raise UsageError(f"{typed!r} is not a shape: write it like 16x4096x40, or '()' for a scalar")
        shapes.append(tuple(int(size) for size in sizes.split(",") if size))
    return tuple(shapes)


def _parse_operands(words: list[str], dtype: str) -> list[Outline]:
    """A colon after a shape brings its strides: 16x40:1x16 is a transposed matrix."""
    outlines: list[Outline] = []
    for place, part in enumerate(" ".join(words).split(":")):
        shapes = parse_shapes([part])
        if place:
            if not (outlines and shapes and len(shapes[0]) == len(outlines[-1].shape)):
                raise UsageError("after a shape and a colon, give one stride for each axis: 16x40:1x16")
            outlines[-1], shapes = outlines[-1]._replace(strides=shapes[0]), shapes[1:]
        outlines += [contiguous(shape, dtype) for shape in shapes]
    return outlines


def mark_sparse(outlines: list[Outline], counts: list[str]) -> list[Outline]:
    """Each count is like 0=5000: the first operand stores that many entries."""
    for typed in counts:
        found = re.fullmatch(r"\s*([0-9]{1,4})\s*=\s*([0-9]{1,18})\s*", typed)
        if not found or (place := int(found[1])) >= len(outlines) or not outlines[place].shape:
            raise UsageError(f"--sparse takes an operand's place and its entries, like 0=5000, not {typed!r}")
        axes = tuple(range(len(outlines[place].shape)))
        outlines[place] = outlines[place]._replace(sparse_axes=axes, entries=int(found[2]))
    return outlines


def read_contraction(arguments: argparse.Namespace) -> tuple[str, list[Outline]]:
    if arguments.equation.rstrip().endswith("-"):
        raise UsageError("put the equation in quotes: the shell took its '>' as a redirection")
    if not "".join(arguments.shapes).strip(", \t\r\n"):
        raise UsageError("give a shape for each operand after the equation, such as 16x4096x40")
    return arguments.equation, _parse_operands(arguments.shapes, arguments.dtype)


def dtype(name: str) -> str:
    short = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
    name = name.strip().lower().removeprefix("torch.")
    if (found := short.get(name, name)) not in ITEM_BYTES:
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(sorted(ITEM_BYTES))}")
    return found


def device(name: str) -> str:
    if not re.fullmatch(r"(cpu|cuda|mps|xpu)(:(0|[1-9][0-9]?))?", name := name.strip().lower()):
        raise argparse.ArgumentTypeError(f"{name!r} is not one of cpu, cuda, mps, xpu")
    return name


def output_file(name: str) -> Path:
    """Checked before any work is done."""
    path = Path(name).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"cannot write {name!r}: it must be a file in a folder that exists")
    return path


def plot_file(name: str) -> Path:
    if Path(name).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"{name!r} must end in .png, .svg or .pdf")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise argparse.ArgumentTypeError("plots need matplotlib: pip install matplotlib") from None
    return output_file(name)


def add_common(parser: argparse.ArgumentParser, plot: str) -> None:
    parser.add_argument(
        "shapes", nargs="*", metavar="SHAPE", help="one for each operand: 16x40, or with strides 16x40:1x16"
    )
    parser.add_argument("--dtype", type=dtype, default="float32", help="default: float32")
    parser.add_argument("--device", type=device, default="cpu", help="cpu (default), cuda, mps or xpu")
    parser.add_argument("--plot", type=plot_file, metavar="FILE", help=f"draw {plot} in a .png, .svg or .pdf")
