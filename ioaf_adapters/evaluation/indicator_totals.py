"""Runs the indicators on each call of an evaluation, and sums their counts into its results.

Some indicators are read from the recorded path of every sample. Others need a "probe", which makes
queries of its own, and so runs only until the evaluation has had a few samples probed. Probes go to
robust samples, since those make up the accuracy that is claimed. Only while an evaluation has none
do they go to other samples, whose counts are dropped as soon as a robust one comes.

Throughout, `rows` are the numbers that a call's samples have in the whole evaluation.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from torch import Tensor

from ..core import beside
from ..indicators.budget import QueryBudget
from ..indicators.rule import Count, Evidence, rule_of
from ..recording import Call
from ..reporting import Indicator, IndicatorResult, Thresholds, describe_error
from ..reporting.data import Records

Counts = Mapping[Indicator, Count]
_Tests = dict[Indicator, Callable[[], Count]]

_PROBED_WHEN_ALL_BROKEN = 1  # One sample is enough, since an accuracy of zero cannot be too high.
# A further call is probed if the probes have taken at most this share of the budget's passes. The
# share is larger while they have seen only a few samples.
_PASSES_SHARE = 0.1
_PASSES_SHARE_IF_FEW = 0.25
_FEW_SAMPLES = 4


@dataclass
class _ProbeTotals:
    """Holds the number of samples of one kind that were probed, and each indicator's count."""

    samples: int = 0
    counts: defaultdict[Indicator, Count] = field(default_factory=lambda: defaultdict(Count))


class IndicatorTotals:
    """Holds the counts of all indicators for one evaluation."""

    def __init__(self, thresholds: Thresholds) -> None:
        self._thresholds = thresholds
        self._has_seen_call = False
        self._not_applicable: dict[Indicator, str] = {}  # This has the reason for each.
        self._from_path: defaultdict[Indicator, Count] = defaultdict(Count)
        self._on_robust = _ProbeTotals()
        self._on_others = _ProbeTotals()
        self.why_unprobed = "probes=False"
        self._passes = 0  # The probes have taken so many.

    def expect(self, call: Call, has_target: bool, *, anew: bool = False) -> None:
        """Note which indicators apply to this call. With `anew`, forget the earlier calls'.

        An indicator applies to the evaluation if it applies to any call. On a batch of
        misclassified samples an attack may do nothing, so that none applies.
        """
        undecided = list(Indicator)
        if self._has_seen_call and not anew:
            undecided = list(self._not_applicable)
        reasons = {}
        for indicator in undecided:
            reason = rule_of(indicator).not_applicable(call, has_target)
            if reason:
                reasons[indicator] = reason
        self._not_applicable = reasons
        self._has_seen_call = True

    def add(self, counts: Counts, rows: range) -> None:
        """Add the counts that were read from one call's path."""
        for indicator, count in counts.items():
            self._from_path[indicator].add(count, rows)

    def probe(self, evidence: Evidence, rows: range) -> list[Exception]:
        """Probe some of a call's samples if more are needed, and return the probes' errors."""
        outcome = evidence.outcome
        wanted = self._thresholds.probe_samples
        if self._on_robust.samples >= wanted or not self._affords_more_probes(evidence.budget):
            return []
        if outcome.robust.any():
            totals = self._on_robust
            is_candidate = outcome.robust
        elif self._on_robust.samples:
            return []
        else:
            totals = self._on_others
            is_correct = outcome.correct > 0.5
            is_candidate = is_correct if is_correct.any() else ~is_correct
            if not outcome.unbroken.any():
                wanted = _PROBED_WHEN_ALL_BROKEN
        chosen = is_candidate.nonzero()[0][: max(0, wanted - totals.samples)]
        if not len(chosen):
            return []
        samples = beside(chosen, outcome.fix.points)
        tests: _Tests = {}
        for indicator in Indicator:
            probe = rule_of(indicator).probe
            if probe and indicator not in self._from_path:
                tests[indicator] = partial(probe, evidence, samples)
        errors = self._run(tests, totals, len(chosen), [rows[sample] for sample in chosen.tolist()])
        self._passes += evidence.recording.call.model.passes
        return errors

    def _affords_more_probes(self, budget: QueryBudget) -> bool:
        """Return whether to probe another call, which takes as many passes as the first did."""
        probed = self._on_robust.samples
        if not probed:
            return True
        share = _PASSES_SHARE if probed >= _FEW_SAMPLES else _PASSES_SHARE_IF_FEW
        return self._passes <= min(share * budget.limit.passes, budget.left.passes)

    def diagnose(self, call: Call, samples: Tensor) -> None:
        """Probe for the cause of an attack's exception, once in the evaluation."""
        tests: _Tests = {}
        for indicator in Indicator:
            diagnose = rule_of(indicator).diagnose
            if diagnose and indicator not in self._not_applicable:
                tests[indicator] = partial(diagnose, call, samples)
        if tests and not self._on_others.samples:
            self._run(tests, self._on_others, len(samples), rows=[])

    def _run(
        self, tests: _Tests, totals: _ProbeTotals, samples: int, rows: list[int]
    ) -> list[Exception]:
        errors = []
        totals.samples += samples
        for indicator, test in tests.items():
            if indicator in self._not_applicable:
                continue
            try:
                count = test()
            except Exception as error:
                count = Count(gap=f"the probe raised {describe_error(error)}")
                errors.append(error)
            totals.counts[indicator].add(count, rows)
        return errors

    def _count(self, indicator: Indicator) -> Count | None:
        if indicator in self._not_applicable:
            return None
        if indicator in self._from_path:
            return self._from_path[indicator]
        probed = self._on_robust if self._on_robust.samples else self._on_others
        return probed.counts.get(indicator)

    def triggers(self, indicator: Indicator) -> bool:
        """Return whether the indicator is triggered by the calls so far."""
        total = self._count(indicator)
        if total is None:
            return False
        return bool(indicator.triggers(total.count, total.of, vars(self._thresholds)))

    def result(self, indicator: Indicator, skipped_because: str | None = None) -> IndicatorResult:
        """Return the indicator's result. `skipped_because` says why any calls went unmeasured."""
        if indicator in self._not_applicable:
            return IndicatorResult("not_applicable", reason=self._not_applicable[indicator])
        total = self._count(indicator)
        if total is None:
            return IndicatorResult("not_measured", reason=skipped_because or self.why_unprobed)
        clear = IndicatorResult("clear", total.count, total.of, total.note, None, dict(total.parts))
        if self.triggers(indicator):
            return replace(clear, status="triggered")
        if total.gap:
            return replace(clear, status="not_measured", reason=total.gap)
        # A probe looks at only a few samples anyway, so it does not need the skipped calls.
        if skipped_because and not rule_of(indicator).probe:
            return replace(clear, status="not_measured", reason=skipped_because)
        return clear

    def flags_of_triggered(self) -> list[Mapping[int, bool]]:
        """Return the flags, by row, of each indicator that triggers on the calls so far."""
        counts = [self._count(indicator) for indicator in Indicator if self.triggers(indicator)]
        return [count.flags for count in counts if count]

    def columns(self, samples: int) -> Records:
        """Return each indicator's flag for each of so many samples, or None where it has none."""
        columns: Records = {}
        if not samples:
            return columns
        for indicator in Indicator:
            total = self._count(indicator) or Count()
            columns[indicator.code] = [total.flags.get(row) for row in range(samples)]
        return columns
