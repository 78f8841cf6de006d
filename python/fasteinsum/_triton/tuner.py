"""Chooses how a step runs on a GPU. One of our launches has to prove itself right, and faster than ATen."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections import Counter
from typing import Any

import torch

from .._core.caches import cached
from .._torch.internals import without_function_modes
from . import choices, cuda, trial
from .launches import MOST_CANDIDATES, Launch, Step, every_launch
from .recipes import Platform, Recipe, recipe_for

ATEN = "aten"
_LEAST_GAIN = 1.1
# A program with ever-changing sizes must not tune for ever.
_MOST_SIZES_OF_A_KIND = 16
_FREE_SECONDS, _SHARE_OF_TIME = 120, 0.05
_MOST_BYTES, _SHARE_OF_FREE_MEMORY = 8 << 30, 0.5
_MOST_REMEMBERED = 4096


class Tuner:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._recipes: dict[tuple[Any, ...], Recipe | None] = {}
        self._sizes_tuned: Counter[tuple[Any, ...]] = Counter()
        self._start, self._seconds_spent = time.monotonic(), 0.0

    def choose(self, step: Step, device: torch.device, tf32: bool, may_tune: bool) -> Recipe | None:
        """Whatever goes wrong here leaves the step to ATen, and never fails the user's call."""
        try:
            if (platform := cuda.platform_for(device)) is None:
                return None
            tf32 &= os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"  # which cuBLAS obeys
            with self._lock, without_function_modes(), torch.no_grad():
                known = platform, step, tf32
                if known not in self._recipes and not platform.is_capturing():
                    with platform.beside_captures():
                        self._find(platform, step, device, tf32, may_tune)
                return self._recipes.get(known)
        except torch.OutOfMemoryError:
            return None
        except Exception as failure:
            _report(f"{type(failure).__name__}: {failure}")
            return None

    def _find(self, platform: Platform, step: Step, device: torch.device, tf32: bool, may_tune: bool) -> None:
        key = f"{platform.identity}; {choices.versions()}; {step}; tf32={tf32}"
        stored = choices.load(key)
        tunes = may_tune and platform.may_be_timed() and self._can_afford(step, platform)
        launches = every_launch(step, tf32)[:MOST_CANDIDATES] if stored or tunes else []
        if chosen := next((launch for launch in launches if launch.name == stored), None):
            recipe = _try_compiling(chosen, platform)
        elif stored == ATEN or not tunes:
            return
        else:
            began = time.monotonic()
            try:
                compiled = [_try_compiling(launch, platform) for launch in launches]
                recipe = _fastest(list(filter(None, compiled)), step, platform, device, tf32)
            finally:
                self._sizes_tuned[_kind(step)] += 1
                self._seconds_spent += time.monotonic() - began
            if all(compiled):  # or else a later run, with a compiler that works, should try again
                choices.save(key, recipe.name if recipe else ATEN)
        if len(self._recipes) < _MOST_REMEMBERED:
            self._recipes[platform, step, tf32] = recipe

    def _can_afford(self, step: Step, platform: Platform) -> bool:
        return (
            self._sizes_tuned[_kind(step)] < _MOST_SIZES_OF_A_KIND
            and self._seconds_spent < _FREE_SECONDS + _SHARE_OF_TIME * (time.monotonic() - self._start)
            and trial.bytes_for(step) <= min(_MOST_BYTES, _SHARE_OF_FREE_MEMORY * platform.free_bytes())
        )


def _kind(step: Step) -> tuple[Any, ...]:
    """What stays the same when only sizes change."""
    return step.dtype, *(tuple(min(stride, 2) for stride in dim.strides) for dim in step.dims)


@cached
def _report(failure: str) -> None:
    """Once, and not as a warning, which the program may have made an error."""
    logging.getLogger("fasteinsum").warning("fasteinsum leaves a step to ATen: %s", failure)


def _try_compiling(launch: Launch, platform: Platform) -> Recipe | None:
    try:
        return recipe_for(launch, platform)
    except Exception as failure:  # Triton has many of its own, and another launch may compile
        _report(f"{type(failure).__name__}: {failure}")
        return None


def _fastest(
    recipes: list[Recipe], step: Step, platform: Platform, device: torch.device, tf32: bool
) -> Recipe | None:
    if not recipes:
        return None
    bench = trial.Trial(step, device, tf32)
    best, least = None, platform.seconds(bench.bind(None)) / _LEAST_GAIN
    for recipe in recipes:
        if bench.is_right(recipe) and (seconds := platform.seconds(bench.bind(recipe))) <= least:
            best, least = recipe, seconds
    return best
