"""Routes other libraries' contractions to fasteinsum, for as long as someone wants that."""

from __future__ import annotations

import threading

from ._numpy import patch as numpy_patch
from ._torch import patch as torch_patch

_lock = threading.RLock()
_patches: set[_Patch] = set()


def _keep_only(patches: set[_Patch]) -> None:
    for library, wants in (torch_patch, lambda _: True), (numpy_patch, lambda held: held.numpy):
        if (wanted := any(map(wants, patches))) != any(map(wants, _patches)):
            library.set_patched(wanted)
    _patches.clear()
    _patches.update(patches)


class _Patch:
    scoped = False

    def __init__(self, numpy: bool) -> None:
        self.numpy = numpy

    def __enter__(self) -> None:
        self.scoped = True

    def __exit__(self, *exception: object) -> None:
        with _lock:
            _keep_only(_patches - {self})


def patch(*, numpy: bool = False) -> _Patch:
    """Make torch's einsum and tensordot run fasteinsum, in every thread and for every caller.

    With numpy=True, the same goes for NumPy's einsum and tensordot, and pyscf's lib.einsum.

    It lasts until unpatch(), or until the end of `with fasteinsum.patch():`. Blocks nest and may overlap
    across threads: a library is restored when the last one that wants it ends.
    """
    with _lock:
        _keep_only(_patches | {held := _Patch(bool(numpy))})
    return held


def unpatch() -> None:
    """Undo every plain call of patch(). If there is none, end the patch of any `with` block too."""
    with _lock:
        blocks = {held for held in _patches if held.scoped}
        _keep_only(blocks if blocks != _patches else set())
