"""A profile that also tries a sample of the calls unpatched, and estimates what the patch has gained."""

from __future__ import annotations

import contextlib
import math
import time
import weakref
from typing import Any, NamedTuple

import numpy

from .._core.call import Call, Stopwatch, Trial
from .._core.equation import Shapes
from .._core.units import format_seconds
from .profile import Key, Profile, Record, elapsed_in, identify, seconds_of

_MOST_SAMPLING = 0.25  # of the program's own time, beyond the first call of each site
# From this call of a record on, the original runs before us. After us, it would find its operands in the
# cache. But each such trial leaves them there for us, which would flatter a record with few calls.
_FIRST_EARLY_TRIAL = 8
# A lone call that is this small and short mostly waits for its own code, which in a loop would be in the
# cache. So it is tried again. On larger operands, that would leave them in the cache too.
_FEW_ELEMENTS, _SHORT_SECONDS, _SHORT_TRIALS = 16384, 1e-3, 3
_MOST_SPREAD = 1.5  # between samples that agree
_FIRST_TRIALS = 2  # of a record, in a row. One alone would stand for every later call, page faults and all.
_MOST_UNSTEADY = 0.05  # of the program's time, in an estimate that is not called uncertain


def _agreed(samples: list[float]) -> float | None:
    """The middle sample, if another one is near it."""
    # Not statistics.median_low, since a program under `run` may have a module of that name.
    others = sorted(samples)
    middle = others.pop((len(others) - 1) // 2)
    is_near = (max(other, middle) <= _MOST_SPREAD * min(other, middle) for other in others)
    return middle if any(is_near) else None


def _extrapolate(samples: list[float], count: int) -> float:
    """Only the first call pays for what the library sets up, and a disturbance only ever adds time."""
    return samples[0] + (count - 1) * (_agreed(samples) or min(samples)) if count else 0


def _both(original: float, ours: float) -> str:
    return f"about {format_seconds(original)} without fasteinsum, {format_seconds(ours)} with it"


def _left_to_original(site: list[Record]) -> str:
    left = [record for record in site if record.fallback]
    count, total = (sum(record.count for record in records) for records in (left, site))
    return "" if not left else f"{left[0].fallback}{'' if count == total else f' ({count} of {total} calls)'}"


class Sample(NamedTuple):
    seconds: float
    backward_seconds: float
    difference: float | None  # the largest, over the original's largest magnitude


def _difference(ours: Any, theirs: Any, stopwatch: Stopwatch) -> float:
    if ours.shape != theirs.shape:
        return math.inf
    if math.prod(ours.shape) == 0:
        return 0
    if not any(kind in str(theirs.dtype) for kind in ("float", "complex")):
        ours, theirs = ours * 1.0, theirs * 1.0
    gap, scale = stopwatch.largest(abs(ours - theirs)), stopwatch.largest(abs(theirs))
    if not math.isfinite(gap + scale):  # the same NaN or infinity in both is no difference
        agree = (ours == theirs) | ((ours != ours) & (theirs != theirs))
        gap = stopwatch.largest(stopwatch.where(~agree, abs(ours - theirs)))
        scale = stopwatch.largest(stopwatch.where(abs(theirs) < math.inf, abs(theirs)))
    return gap / (scale or 1) if math.isfinite(gap) else math.inf


_REFUSALS = MemoryError, RuntimeError, TypeError, ValueError


def _trial_of(stopwatch: Stopwatch, shapes: Shapes) -> Trial | None:
    with contextlib.suppress(*_REFUSALS), numpy.errstate(all="ignore"):
        trial = stopwatch.try_original()
        if trial is None or trial.seconds > _SHORT_SECONDS or sum(map(math.prod, shapes)) > _FEW_ELEMENTS:
            return trial
        again = (stopwatch.try_original() or trial for _ in range(_SHORT_TRIALS))
        return min(trial, *again, key=lambda x: x.seconds)
    return None


def try_original(call: Call, ours: Any, stopwatch: Stopwatch, trial: Trial | None = None) -> Sample | None:
    """It runs a trial unless it is given one. None if there is no original, or it cannot run the call."""
    if (trial := trial or _trial_of(stopwatch, call.shapes)) is None:
        return None
    # An `out` may have overwritten an operand.
    is_comparable = call.out is None and not call.is_scaled
    with contextlib.suppress(*_REFUSALS), numpy.errstate(all="ignore"):
        ours = ours.detach() if hasattr(ours, "detach") else ours
        difference = _difference(ours, trial.result, stopwatch) if is_comparable else None
        return Sample(trial.seconds, trial.backward_seconds, difference)
    return None


class Comparison(Profile):
    def __init__(self, seconds_before: float = 0) -> None:
        """The program has taken that long to start, and would have without us."""
        super().__init__()
        self._seconds = seconds_before
        self._trials: dict[Record, list[Sample]] = {}
        self._next_sample: dict[Record, int] = {}
        self._sampled_sites: set[tuple[str, str]] = set()
        self._sampling_seconds = 0.0
        self._early = weakref.WeakKeyDictionary[Stopwatch, Trial | None]()

    def _is_due(self, record: Record, count: int) -> bool:
        has_time = self._sampling_seconds <= _MOST_SAMPLING * self._wall_seconds()
        return count >= self._next_sample.get(record, 0) and has_time

    def _before(self, key: Key, stopwatch: Stopwatch) -> None:
        record = self._records.get(key)
        if record and record.count + 1 >= _FIRST_EARLY_TRIAL and self._is_due(record, record.count + 1):
            start = time.perf_counter()
            self._early[stopwatch] = _trial_of(stopwatch, record.shapes)
            self._sampling_seconds += time.perf_counter() - start

    def _after(self, record: Record, call: Call, result: Any, stopwatch: Stopwatch) -> None:
        early = self._early.pop(stopwatch, None)
        is_due = early is not None or self._is_due(record, record.count)
        if record.fallback or not (is_due or record._site not in self._sampled_sites):
            return
        self._sampled_sites.add(record._site)
        self._next_sample[record] = record.count + (record.count + 1) // 2
        start = time.perf_counter()
        for turn in range(1 if record in self._trials else _FIRST_TRIALS):
            if trial := try_original(call, result, stopwatch, None if turn else early):
                self._trials.setdefault(record, []).append(trial)
        self._sampling_seconds += time.perf_counter() - start

    def _original_seconds(self, site: list[Record]) -> float:
        """Shapes that were never sampled are taken to gain as the site's others do."""
        sampled = [record for record in site if record in self._trials]
        seconds = sum(
            _extrapolate([trial.seconds for trial in self._trials[record]], record.count)
            + _extrapolate([trial.backward_seconds for trial in self._trials[record]], record.backward_count)
            for record in sampled
        )
        left_alone = seconds_of([record for record in site if record.fallback])
        ratio = seconds / seconds_of(sampled) if sampled else 1
        return ratio * (seconds_of(site) - left_alone) + left_alone

    def _is_unsteady(self, site: list[Record]) -> bool:
        """Whether the sample that stands for most of the site's time has no other one to bear it out."""
        sampled = [record for record in site if record in self._trials]
        if not sampled:
            return False
        record = max(sampled, key=lambda x: x.seconds)
        samples = [trial.seconds for trial in self._trials[record]]
        # The first trials meet the same disturbance, so their agreement says nothing of later calls.
        return _agreed(samples) is None or len(samples) <= _FIRST_TRIALS < record.count

    def _row(self, site: list[Record], wall: float) -> dict[str, str]:
        trials = [trial for record in site for trial in self._trials.get(record, [])]
        differences = [trial.difference for trial in trials if trial.difference is not None]
        original, ours = self._original_seconds(site), seconds_of(site)
        return {
            "original": format_seconds(original) if trials else "-",
            "ours": format_seconds(ours),
            "gain": f"{original / ours:.2f}x{'?' if self._is_unsteady(site) else ''}" if trials else "-",
            "difference": f"{max(differences):.1e}" if differences else "-",
            "share": f"{elapsed_in(site) / wall:.1%}",
            "calls": str(sum(record.count for record in site)),
            "sampled": str(len(trials)),
            **identify(site),
            "why not sped up": _left_to_original(site),
        }

    def _summary(self, sites: list[list[Record]], wall: float) -> str:
        ours = sum(map(elapsed_in, sites))
        original = sum(self._original_seconds(site) * elapsed_in(site) / seconds_of(site) for site in sites)
        before = wall - ours + original
        unsteady = list(filter(self._is_unsteady, sites))
        doubted = sum(max(self._original_seconds(site), seconds_of(site)) for site in unsteady)
        kind = "uncertain" if doubted > _MOST_UNSTEADY * before else "estimated"
        gain = f"an {kind} gain of {before / wall:.2f}x"
        lines = [f"Contractions: {_both(original, ours)}", f"Whole program: {_both(before, wall)}, {gain}"]
        if unsteady:
            lines.insert(
                0, "A gain marked ? has few samples, or they disagree. Run longer, or on a quieter machine."
            )
        return "\n".join(lines)


def profile(*, compare: bool = False) -> Profile:
    """Record what each contraction costs, in every thread: `with fasteinsum.profile() as p:`, then print(p).

    Args:
        compare: Also run a sample of the calls as the unpatched library would, and report each line's gain
            and how far the results differ, as `fasteinsum run --compare` does.
    """
    return Comparison() if compare else Profile()
