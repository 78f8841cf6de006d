"""A report as a terminal shows it, and as a notebook does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class Report(NamedTuple):
    above: Sequence[str]
    rows: Sequence[dict[str, str]]
    figures: Sequence[str]  # the columns that are aligned to the right
    below: Sequence[str]

    def _table(self, style: str) -> list[str]:
        from tabulate import tabulate

        if not self.rows:
            return []
        alignment = ["right" if name in self.figures else "left" for name in self.rows[0]]
        return [tabulate(self.rows, "keys", style, disable_numparse=True, colalign=alignment)]

    def as_text(self) -> str:
        return "\n".join([*self.above, *self._table("simple"), *self.below])

    def as_html(self) -> str:
        """tabulate escapes the cells. The classes keep a notebook from reading `$` as mathematics."""
        import html  # here, since a program under `run` may have a module of that name

        above, below = (
            [f"<p>{html.escape(line)}</p>" for line in lines] for lines in (self.above, self.below)
        )
        return "\n".join(
            ['<div class="tex2jax_ignore mathjax_ignore">', *above, *self._table("html"), *below, "</div>"]
        )
