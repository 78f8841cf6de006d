"""Finds the line of the user's program that a call belongs to."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import types
from collections.abc import Iterator
from typing import NamedTuple

# These only pass on someone else's contraction.
_CARRIERS = re.compile(
    r"(fasteinsum|torch|numpy|einops|opt_einsum|opt_einsum_fx|cotengra|autoray|quimb|tensorly|contextlib"
    r"|pyscf\.lib\.numpy_helper)(\.|$)"
)

_WRAPPER_NAMES = re.compile(r"_*(einsum|tensordot|contract|wrapper|wrapped)")
_MOST_WRAPPERS = 4
_TYPED_IN = "<stdin", "<ipython", "<python-input"


class Source(NamedTuple):
    line: str  # as "path:number"
    through: str  # the kind of code between that line and the call, if nobody wrote it

    def __str__(self) -> str:
        return f"{self.line} ({self.through})" if self.through else self.line


def _module(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_generated_by_torch(code: types.CodeType) -> bool:
    """Such code belongs to no module, but is named after a file of torch's."""
    torch = sys.modules.get("torch")
    return torch is not None and code.co_filename.startswith(torch.__path__[0] + os.sep)


def _programs_frames() -> Iterator[types.FrameType]:
    frame: types.FrameType | None = sys._getframe()
    while frame and _module(frame) != "fasteinsum._cli.run":
        if not _module(frame).startswith("fasteinsum."):
            yield frame
        frame = frame.f_back


def _called_from(module: str) -> str:
    """What made a call that came through torch's dispatcher, by the last Python before it."""
    if module.startswith("torch.autograd"):
        return "backward"
    return "" if module in ("torch.functional", "torch._ops") else "TorchScript"


def _line(frame: types.FrameType) -> str:
    path = frame.f_code.co_filename.rpartition("site-packages" + os.sep)[2]
    with contextlib.suppress(OSError):  # the working folder may be gone
        path = path.removeprefix(os.getcwd() + os.sep)
    return f"{path}:{frame.f_lineno}"


def find_source(equation: str, by_dispatcher: bool) -> Source:
    """The nearest function that spells the equation out, or else the nearest that looks like no wrapper."""
    through, written, last = "", list[types.FrameType](), sys._getframe()
    for depth, last in enumerate(_programs_frames()):
        module, code = _module(last), last.f_code
        if depth == 0 and by_dispatcher:
            through = _called_from(module)
        if not written and module.startswith("torch._inductor"):
            through = "compiled"
        if _CARRIERS.match(module) or _is_generated_by_torch(code):
            continue
        if code.co_filename.startswith("<") and not code.co_filename.startswith(_TYPED_IN):
            if not written and (module != "__main__" or "__file__" in last.f_globals):
                through = through or "generated"
                continue
        elif not written and through:
            return Source(_line(last), through)
        if equation in code.co_consts:
            return Source(_line(last), through)
        written.append(last)
        if len(written) > _MOST_WRAPPERS:
            break
    own = (frame for frame in written if not _WRAPPER_NAMES.fullmatch(frame.f_code.co_name))
    return Source(_line(next(own, written[0] if written else last)), through)
