"""Keeps count of which calls of an evaluation were fixed, and words that for the report.

A call is fixed if the program gets our best points in place of the attack's result. A call that a
training may use is not fixed, so an evaluation can be fixed in part. The report must then say so,
and its reported accuracy must be that of the points that the program really got.
"""

from dataclasses import dataclass, field
from itertools import chain

from ..reporting.answer import counted
from ..reporting.combine import NOT_FIXED, as_received, partly_fixed
from ..reporting.data import Finding, Records


@dataclass
class FixLog:
    """Says what we have done to the results of one evaluation's calls."""

    fixed_rows: list[range] = field(default_factory=list)  # Each fixed call has these rows.
    changed_calls: int = 0  # This many calls have returned other points than without us.
    why_unfixed: str | None = None  # This completes the sentence "The call was".

    @property
    def fixed_calls(self) -> int:
        return len(self.fixed_rows)

    def is_partial(self, calls: int) -> bool:
        """Return whether some, but not all, of this many calls were fixed."""
        return 0 < self.fixed_calls < calls

    def as_received(self, records: Records) -> Records:
        """Return the records with `reported` as the program got it, for a partial fix."""
        return as_received(records, chain.from_iterable(self.fixed_rows))

    def findings(self, calls: int, samples: int) -> list[Finding]:
        """Say which calls were not fixed and why, unless the options or the attack tell that."""
        sentences = []
        if self.why_unfixed:
            unfixed_calls = calls - self.fixed_calls
            verb = "was" if unfixed_calls == 1 else "were"
            sentences.append(f"{counted(unfixed_calls, 'call')} {verb} {self.why_unfixed}.")
        if self.is_partial(calls):
            fixed_samples = sum(map(len, self.fixed_rows))
            sentences.append(partly_fixed(fixed_samples, samples))
        if not sentences:
            return []
        return [Finding(NOT_FIXED, " ".join(sentences))]
