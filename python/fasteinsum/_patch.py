"""Routes other libraries' contractions to fasteinsum, for as long as someone wants that."""

from __future__ import annotations

import threading
from collections.abc import Callable

from ._core.imports import when_imported
from ._core.units import parse_bytes
from ._extension import engine
from ._numpy import patch as numpy_patch

_lock = threading.RLock()
_patches: set[Patch] = set()


class _Target:
    """A library that is patched while some patch wants it."""

    def __init__(self, set_patched: Callable[[bool], None], is_wanted: Callable[[Patch], bool]) -> None:
        self._set_patched, self._is_wanted, self._is_patched = set_patched, is_wanted, False

    def update(self) -> None:
        if (wanted := any(map(self._is_wanted, _patches))) != self._is_patched:
            self._set_patched(wanted)
            self._is_patched = wanted


_targets = [
    _Target(numpy_patch.set_patched, lambda held: held.numpy),
    _Target(numpy_patch.set_matmul_patched, lambda held: held.numpy and held.matmul),
]


def _keep_only(patches: set[Patch]) -> None:
    global _patches
    _patches = patches
    engine.set_patch_limit(min((held.memory_limit for held in patches), default=engine.NO_LIMIT))
    for target in _targets:
        target.update()


def _meet_torch() -> None:
    from ._torch.binding import LOADED

    if LOADED:
        from ._torch import internals, patch

        for template in numpy_patch.TEMPLATES:
            internals.hide_from_dynamo(template)
        with _lock:
            _targets.append(_Target(patch.set_patched, lambda _: True))
            _targets.append(_Target(patch.set_matmul_patched, lambda held: held.matmul))
            _keep_only(_patches)


class Patch:
    """What patch() gives. As a context manager, it ends that patch with its block."""

    scoped = False

    def __init__(self, numpy: bool, matmul: bool, memory_limit: int) -> None:
        self.numpy: bool = numpy
        self.matmul: bool = matmul
        self.memory_limit = memory_limit

    def __enter__(self) -> None:
        self.scoped = True

    def __exit__(self, *exception: object) -> None:
        with _lock:
            _keep_only(_patches - {self})


def patch(*, numpy: bool = False, matmul: bool = False, memory_limit: int | str | None = None) -> Patch:
    """Make torch's einsum and tensordot run fasteinsum, in every thread and for every caller.

    It lasts until unpatch(), or until the end of `with fasteinsum.patch():`. Blocks nest and may overlap
    across threads: a library is restored when the last one that wants it ends. A library that is imported
    later is patched then.

    Args:
        numpy: Do the same for NumPy's einsum and tensordot, for pyscf, and for cotengra and so quimb.
        matmul: On the CPU, also take linear layers, `@` and torch's other products where that clearly gains.
            With `numpy`, also NumPy's `@`, dot and kron.
        memory_limit: The most memory for each call, beyond its operands and result. The least of the limits
            of all patches counts.
    """
    limit = engine.NO_LIMIT if memory_limit is None else min(parse_bytes(memory_limit), engine.NO_LIMIT)
    with _lock:
        _keep_only(_patches | {held := Patch(bool(numpy), bool(matmul), limit)})
    return held


def unpatch() -> None:
    """Undo every plain call of patch(). If there is none, end the patch of any `with` block too."""
    with _lock:
        blocks = {held for held in _patches if held.scoped}
        _keep_only(blocks if blocks != _patches else set())


when_imported("torch", _meet_torch)
