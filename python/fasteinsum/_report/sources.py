"""Finds the line of the user's program that a call belongs to."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
import types
from collections.abc import Iterator
from typing import NamedTuple

from .._core.caches import cached
from .._core.equation import Shapes

# These only pass on someone else's contraction, wherever they are installed from.
_CARRIERS = re.compile(r"(fasteinsum|torch|numpy)(\.|$)")
_STANDARD_LIBRARY = os.path.dirname(contextlib.__file__) + os.sep

_WRAPPER_NAMES = re.compile(r"_*(einsum|tensordot|contract|wrapper|wrapped)")
_MOST_WRAPPERS = 4
_OF_MATMUL = "...ij,...jk->...ik", "j,...jk->...k", "...ij,jk->...ik", "...j,j->..."
_DISPATCHING = "torch.functional", "torch._ops", "torch.nn.modules.linear"
# As the patch spells them.
_LAYERS = re.compile(r"(?P<convolution>ng?cx[a-z]+,.*)|(?P<attention>[A-Z]*id,[A-Z]*jd,[A-Z]*je.*)")
_TYPED_IN = "<stdin", "<ipython", "<python-input"


class Source(NamedTuple):
    line: str  # as "path:number"
    through: str  # between that line and the call: a library, or a kind of code that nobody wrote

    def __str__(self) -> str:
        return f"{self.line} ({self.through})" if self.through else self.line


def _module(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_generated_by_torch(code: types.CodeType) -> bool:
    """Such code belongs to no module, but is named after a file of torch's."""
    torch = sys.modules.get("torch")
    return torch is not None and code.co_filename.startswith(torch.__path__[0] + os.sep)


@cached
def _is_installed(path: str) -> bool:
    is_in_packages = not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))
    return is_in_packages or path.startswith((_STANDARD_LIBRARY, "<frozen "))


def _callers(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    while frame and _module(frame) != "fasteinsum._cli.run":
        if not _module(frame).startswith("fasteinsum."):
            yield frame
        frame = frame.f_back


def _frames_of_main_thread() -> Iterator[types.FrameType]:
    """A library's worker thread, such as dask's, works for the line at which the main thread waits."""
    if threading.current_thread() is not threading.main_thread():
        yield from _callers(sys._current_frames().get(threading.main_thread().ident or 0))


def kind_of_layer(equation: str) -> str:
    found = _LAYERS.fullmatch(equation)
    return str(found.lastgroup) if found else ""


def _called_from(module: str, equation: str) -> str:
    """What made a call that came through torch's dispatcher, by the last Python before it."""
    if module.startswith("torch.autograd"):
        return "backward"
    is_plain = module in _DISPATCHING or equation in _OF_MATMUL or kind_of_layer(equation)
    return "" if is_plain else "TorchScript"


def has_weights(equation: str, shapes: Shapes) -> bool:
    """Whether it may be a linear layer or a convolution, whose second operand has a fixed shape."""
    is_layer = equation == "...ij,jk->...ik" or kind_of_layer(equation) == "convolution"
    return is_layer and len(shapes) == 2


def _line(frame: types.FrameType) -> str:
    path = frame.f_code.co_filename.rpartition("site-packages" + os.sep)[2]
    with contextlib.suppress(OSError):  # the working folder may be gone
        path = path.removeprefix(os.getcwd() + os.sep)
    return f"{path}:{frame.f_lineno}"


def find_source(equation: str, by_dispatcher: bool) -> Source:
    """The user's own line. In a program that is installed itself, the nearest outside torch and NumPy."""
    frames = list(_callers(sys._getframe()))
    return (
        _nearest(frames, equation, by_dispatcher, past_libraries=True)
        or _nearest([*frames, *_frames_of_main_thread()], equation, by_dispatcher, past_libraries=True)
        or _nearest(frames, equation, by_dispatcher, past_libraries=False)
        or Source(
            _line(frames[-1] if frames else sys._getframe()),
            _called_from(_module(frames[0]), equation) if frames and by_dispatcher else "",
        )
    )


def _nearest(
    frames: list[types.FrameType], equation: str, by_dispatcher: bool, past_libraries: bool
) -> Source | None:
    """The nearest function that spells the equation out, or else the nearest that looks like no wrapper."""
    through = _called_from(_module(frames[0]), equation) if frames and by_dispatcher else ""
    library, written = "", list[types.FrameType]()
    for frame in frames:
        module, code = _module(frame), frame.f_code
        if not written and module.startswith("torch._inductor"):
            through = "compiled"
        if _CARRIERS.match(module) or _is_generated_by_torch(code):
            continue
        if past_libraries and _is_installed(code.co_filename):
            if not written and module.partition(".")[0] not in sys.stdlib_module_names:
                library = module.partition(".")[0]
            continue
        if code.co_filename.startswith("<") and not code.co_filename.startswith(_TYPED_IN):
            if not written and (module != "__main__" or "__file__" in frame.f_globals):
                through = through or "generated"
                continue
        elif not written and through:
            return Source(_line(frame), through)
        if equation in code.co_consts:
            return Source(_line(frame), through)
        written.append(frame)
        if len(written) > _MOST_WRAPPERS:
            break
    own = (frame for frame in written if not _WRAPPER_NAMES.fullmatch(frame.f_code.co_name))
    return Source(_line(next(own, written[0])), through or library) if written else None
