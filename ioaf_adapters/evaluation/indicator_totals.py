"""Runs the indicators on each call of an evaluation, and sums them up."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from torch import Tensor

from ..core import beside
from ..indicators.rule import Count, Evidence, rule_of
from ..recording import Call
from ..reporting import Indicator, IndicatorResult, Thresholds, describe_error
from ..reporting.data import Records

Counts = Mapping[Indicator, Count]
_Tests = Mapping[Indicator, Callable[[], Count]]

_WHEN_ALL_BROKEN = 1  # sample to probe: an accuracy of zero cannot be too high


@dataclass
class _Probes:
    """The probes on one kind of samples."""

    samples: int = 0
    counts: defaultdict[Indicator, Count] = field(default_factory=lambda: defaultdict(Count))


class IndicatorTotals:
    """`rows` are always the places of a call's samples in the evaluation."""

    def __init__(self, thresholds: Thresholds) -> None:
        self._thresholds = thresholds
        self._expected = False
        self._not_applicable: dict[Indicator, str] = {}
        self._from_path: defaultdict[Indicator, Count] = defaultdict(Count)
        self._on_robust, self._on_others = _Probes(), _Probes()  # the second only without the first

    def expect(self, call: Call, has_target: bool, anew: bool = False) -> None:
        """An indicator applies if it does to any call: on misclassified samples, none may."""
        excusable = list(self._not_applicable if self._expected and not anew else Indicator)
        reasons = {each: rule_of(each).not_applicable(call, has_target) for each in excusable}
        self._not_applicable = {each: reason for each, reason in reasons.items() if reason}
        self._expected = True

    def add(self, counts: Counts, rows: range) -> None:
        for indicator, count in counts.items():
            self._from_path[indicator].add(count, rows)

    def probe(self, evidence: Evidence, rows: range) -> list[Exception]:
        """Query the model until the evaluation has had its share of samples. Returns our errors."""
        outcome, most = evidence.outcome, self._thresholds.probe_samples
        pool, probes = outcome.robust, self._on_robust
        if probes.samples >= most:
            return []
        if not pool.any():
            if probes.samples:
                return []
            correct = outcome.correct > 0.5
            pool, probes = correct if correct.any() else ~correct, self._on_others
            most = most if outcome.unbroken.any() else _WHEN_ALL_BROKEN
        samples = beside(pool.nonzero()[0][: max(0, most - probes.samples)], outcome.fix.points)
        rules = {it: rule_of(it).probe for it in Indicator if it not in self._from_path}
        tests = {it: partial(test, evidence, samples) for it, test in rules.items() if test}
        places = [rows[each] for each in samples.tolist()]
        return self._run(tests, probes, len(places), places) if places else []

    def diagnose(self, call: Call, samples: Tensor) -> None:
        """Probe for the cause of an attack's error, once."""
        rules = {each: rule_of(each).diagnose for each in Indicator}
        tests = {each: partial(test, call, samples) for each, test in rules.items() if test}
        if not self._on_others.samples and tests.keys() - self._not_applicable.keys():
            self._run(tests, self._on_others, len(samples), [])

    def _run(
        self, tests: _Tests, probes: _Probes, samples: int, rows: list[int]
    ) -> list[Exception]:
        errors = []
        probes.samples += samples
        for indicator in (each for each in tests if each not in self._not_applicable):
            try:
                count = tests[indicator]()
            except Exception as error:
                count = Count(gap=f"the probe raised {describe_error(error)}")
                errors.append(error)
            probes.counts[indicator].add(count, rows)
        return errors

    def _count(self, indicator: Indicator) -> Count | None:
        if indicator in self._not_applicable:
            return None
        probes = self._on_robust if self._on_robust.samples else self._on_others
        return self._from_path.get(indicator) or probes.counts.get(indicator)

    def triggers(self, indicator: Indicator) -> bool:
        total = self._count(indicator)
        return bool(total and indicator.triggers(total.count, total.of, vars(self._thresholds)))

    def result(self, indicator: Indicator, skipped_because: str | None = None) -> IndicatorResult:
        """`skipped_because` says why some calls went unmeasured, if any did."""
        if indicator in self._not_applicable:
            return IndicatorResult("not_applicable", reason=self._not_applicable[indicator])
        if (total := self._count(indicator)) is None:
            return IndicatorResult("not_measured", reason=skipped_because or "probes=False")
        clear = IndicatorResult("clear", total.count, total.of, total.note, None, dict(total.parts))
        if self.triggers(indicator):
            return replace(clear, status="triggered")
        gap = total.gap or (None if rule_of(indicator).probe else skipped_because)
        return replace(clear, status="not_measured", reason=gap) if gap else clear

    def columns(self, samples: int) -> Records:
        flags = {each.code: (self._count(each) or Count()).flags for each in Indicator}
        return {code: list(map(flags[code].get, range(samples))) for code in flags if samples}
