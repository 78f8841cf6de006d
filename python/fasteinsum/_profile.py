"""The public way to a profile."""

from __future__ import annotations

from ._report.comparison import Comparison
from ._report.profile import Profile


def profile(*, compare: bool = False) -> Profile:
    """Record what each contraction costs, in every thread: `with fasteinsum.profile() as p:`, then print(p).

    Args:
        compare: Also run a sample of the calls as the unpatched library would, and report each line's gain
            and how far the results differ, as `fasteinsum run --compare` does.
    """
    return Comparison() if compare else Profile()
