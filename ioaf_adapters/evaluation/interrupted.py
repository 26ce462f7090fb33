"""Shows our progress on a finished attack, and keeps the report true if the user skips that work.

Ctrl-C during the probes or the counter-attack skips those for the rest of the evaluation. Its calls
are still scored, so it keeps its accuracies and its fix. Ctrl-C during the scoring skips that too,
and the accuracies then leave out this call and all later ones.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from ..core import progress, skipping
from ..reporting import Finding
from ..reporting.overstatement import INTERRUPTED
from .totals import Totals

USUAL_PASSES = 80  # The bar expects so many for a call, until the budget says what is left.

_CHECKS_SKIPPED = Finding(
    INTERRUPTED,
    "Ctrl-C skipped the rest of our probes and of the counter-attack, so the accuracy may be too "
    "high by more than we show.",
    "not_checked",
)
_SCORING_SKIPPED = Finding(
    INTERRUPTED,
    "Ctrl-C skipped our scoring of a call, so that call and any later ones were neither measured "
    "nor fixed.",
    "not_checked",
)
_WHY_UNMEASURED = "Ctrl-C skipped it"


@contextmanager
def checking(attack: str, *, shown: bool) -> Iterator[None]:
    """Open the block for our work on a finished call of this attack, which Ctrl-C can skip."""
    work = f"the rest of our checks of {attack}"
    with progress.bar(f"checking {attack}", shown), skipping.on_ctrl_c(work):
        progress.expect_passes(USUAL_PASSES)
        yield


def note_skipped_checks(totals: Totals) -> None:
    """Note that a call has been scored, and that Ctrl-C has left it without some of its checks."""
    totals.skips_checks = True
    totals.indicators.why_unprobed = _WHY_UNMEASURED
    totals.note(_CHECKS_SKIPPED)


def note_skipped_scoring(totals: Totals, samples: int) -> None:
    """Add a call on so many samples that Ctrl-C has left unmeasured."""
    totals.skips_checks = True
    totals.skips_scoring = True
    totals.revise(INTERRUPTED, _SCORING_SKIPPED.message, _SCORING_SKIPPED.effect)
    totals.skip(samples, INTERRUPTED, _WHY_UNMEASURED)
