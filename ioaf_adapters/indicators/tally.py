"""An evaluation's running totals, and the record that they add up to."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace

from torch import Tensor

from ..report import verdicts
from ..report.data import (
    INDICATORS,
    Accuracy,
    Evaluation,
    Finding,
    Indicator,
    Scalar,
    Status,
)
from . import setup
from .count import Count
from .defects import Defect, describe
from .samples import Samples
from .thresholds import Thresholds

PROBED = ("I1", "I2", "I6")


@dataclass(frozen=True, kw_only=True)
class Heading:
    """What is known of an evaluation before anything is measured."""

    library: str
    library_version: str | None
    attack: str
    site: str
    norm: str | None = None
    eps: float | None = None
    minimum_norm: bool = False
    on_target: bool = False
    loss: str | None = None
    model: str | None = None
    settings: dict[str, Scalar] = field(default_factory=dict)
    inferred: list[str] = field(default_factory=list)


@dataclass
class Probes:
    """I1, I2 and I6 on one kind of samples."""

    samples: int = 0
    counts: defaultdict[str, Count] = field(default_factory=lambda: defaultdict(Count))
    marks: list[tuple[str, Tensor, Tensor]] = field(default_factory=list)  # code, rows, flags


@dataclass
class Tally:
    heading: Heading
    thresholds: Thresholds
    advice: Mapping[str, str] = field(default_factory=dict)
    not_applicable: Mapping[str, str] = field(default_factory=dict)
    targeted: bool = False
    random_model: bool | None = None
    calls: int = 0
    fixed_calls: int = 0
    samples: int = 0
    correct: float = 0
    broken_as_returned: float = 0
    broken_at_best: float = 0
    queries: int = 0
    unmatched: int = 0
    counts: defaultdict[str, Count] = field(default_factory=lambda: defaultdict(Count))
    on_unbroken: Probes = field(default_factory=Probes)
    on_others: Probes = field(default_factory=Probes)  # count only if no sample is left unbroken
    records: Samples = field(default_factory=Samples)
    valid_successes: float = 0
    faults: dict[str, setup.Fault] = field(default_factory=dict)
    defects: dict[Defect, bool] = field(default_factory=dict)  # and whether each was mended
    findings: dict[str, Finding] = field(default_factory=dict)
    skipped_samples: int = 0
    skipped_because: str | None = None
    hidden: bool = False  # its points were only ever meant for another model
    amend: list[Callable[[Evaluation], Evaluation]] = field(default_factory=list)

    def skip(self, samples: int, code: str, reason: str) -> None:
        """Note a call that was not measured."""
        self.calls += 1
        self.skipped_samples += samples
        self.skipped_because = self.skipped_because or reason
        self.findings.setdefault(code, Finding(code, reason))

    def note(self, faults: Mapping[str, setup.Fault]) -> None:
        for code, fault in faults.items():
            self.faults[code] = self.faults.get(code, setup.Fault(0)) + fault

    def evaluation(self) -> Evaluation:
        indicators = {code: self._indicator(code) for code in INDICATORS}
        indicators["I2"] = self._explain_instability(indicators["I2"])
        if indicators["I2"].status == "triggered" and "I4" not in self.not_applicable:
            distrust = "not to be trusted while I2 is triggered: the loss curve is noisy"
            indicators["I4"] = replace(
                indicators["I4"],
                reason=indicators["I4"].reason or distrust,
                details={"trusted": False},
            )
        findings = self.all_findings()
        verdict = verdicts.verdict(indicators, findings)
        for mark in self._probes.marks:
            self.records.mark(*mark)
        evaluation = Evaluation(
            **asdict(self.heading),
            samples=self.samples or self.skipped_samples,
            accuracy=self._accuracy(),
            indicators=indicators,
            findings=findings,
            verdict=verdict,
            reason=self._unchecked_because(indicators) if verdict == "not_checked" else None,
            calls=self.calls,
            targeted=self.targeted,
            random_model=self.random_model,
            fixed=self.fixed_calls == self.calls > 0,
            queries=self.queries,
            unmatched=self.unmatched,
            thresholds=asdict(self.thresholds),
            curves=self.records.curves(),
            pictures=self.records.pictures(),
            records={
                column: [None] * len(values) if column in self.not_applicable else list(values)
                for column, values in self.records.columns.items()
            },
        )
        for amend in self.amend:
            evaluation = amend(evaluation)
        return evaluation

    @property
    def _probes(self) -> Probes:
        return self.on_unbroken if self.on_unbroken.samples else self.on_others

    def _accuracy(self) -> Accuracy:
        if not self.samples:
            return Accuracy()
        standing = (
            self.correct,
            self.samples - self.broken_as_returned,
            self.samples - self.broken_at_best,
        )
        return Accuracy(*(min(1.0, max(0.0, each / self.samples)) for each in standing))

    def _indicator(self, code: str) -> Indicator:
        if code in self.not_applicable:
            return Indicator("not_applicable", reason=self.not_applicable[code])
        total = self.counts.get(code) or self._probes.counts.get(code)
        if total is None:
            return Indicator("not_measured", reason=self.skipped_because or "probes=False")
        details: dict[str, Scalar] = dict(total.parts)
        allowed = self.thresholds.convergence_share * total.of if code == "I4" else 0
        if total.count > allowed:
            advice = self.advice.get(code)
            if code == "I3":
                advice = _FIXED if self.fixed_calls else "fix=True returns it."
            return Indicator("triggered", total.count, total.of, total.note, advice, details)
        gap = total.gap or (None if code in PROBED else self.skipped_because)
        status: Status = "not_measured" if gap else "clear"
        return Indicator(status, total.count, total.of, gap or total.note, None, details)

    def _explain_instability(self, indicator: Indicator) -> Indicator:
        if indicator.status == "triggered":
            tests = ", ".join(f"{name} test: {count}" for name, count in indicator.details.items())
            kind = "random" if self.random_model else "deterministic"
            indicator = replace(indicator, reason=f"the model is {kind} ({tests})")
        return replace(indicator, details=indicator.details | {"random": self.random_model})

    def all_findings(self) -> list[Finding]:
        samples = self.samples + self.skipped_samples
        valid = 1 - self.valid_successes / max(1, self.samples)
        found = [setup.finding(code, fault, samples, valid) for code, fault in self.faults.items()]
        if self.samples and self.skipped_samples:
            message = f"The figures leave out {self.skipped_samples} further samples."
            found.append(Finding("partial", message))
        found += self.findings.values()
        return found + [
            describe(defect, mended, self.fixed_calls > 0)
            for defect, mended in self.defects.items()
        ]

    def _unchecked_because(self, indicators: dict[str, Indicator]) -> str:
        missing = [code for code, each in indicators.items() if each.status == "not_measured"]
        doubt = f"{', '.join(missing)} went unmeasured" if missing else "something is ambiguous"
        return self.skipped_because or f"nothing triggered, but {doubt}"


_FIXED = "Done: your program received these points."
