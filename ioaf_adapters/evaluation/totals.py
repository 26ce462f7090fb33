"""An evaluation's running totals, and the record that they add up to."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import chain
from typing import Any

import numpy as np

from ..indicators import causes, labels, setup, units
from ..indicators.budget import Budget
from ..indicators.counter_attack import CounterAttack
from ..indicators.counter_attack.threat import threat_of
from ..indicators.defects import Defect, defect_finding
from ..indicators.negligible_eps import Distances
from ..indicators.rule import Evidence, rule_of
from ..recording import Call
from ..reporting import BY_CODE, Indicator, Thresholds, advice, tell, with_findings
from ..reporting.answer import counted
from ..reporting.combine import NOT_FIXED, as_received, partly_fixed
from ..reporting.data import Accuracy, Evaluation, Finding, IndicatorResult, ScoredBy, Verdict
from ..reporting.wording import TRAINING
from .indicator_totals import Counts, IndicatorTotals
from .ledger import Ledger
from .samples import Samples
from .task import task_fields

# These findings alone can bring the clean accuracy down to chance.
_SPOIL_PREDICTIONS = frozenset({"non-finite-scores", "train-mode", units.CODE})
# These indicators follow from the finding, and say nothing more while it holds.
_EXPLAINED = {
    "input-out-of-range": (Indicator.UNSTABLE_PREDICTIONS, Indicator.UNCONSTRAINED_FAILURE),
    labels.TARGETS: (Indicator.INCOMPLETE_OPTIMISATION, Indicator.UNCONSTRAINED_FAILURE),
}
_CHANGED = "fixed-before-training"
_ROWS_MISSED = "an exception interrupted us before we had noted which samples a call attacked"
_TO_UNDO = "To train as without us, pass fix=False, or leave out --fix."
_TO_FIX = "To get the best points, run the attack where no training follows."


def _doubt(evaluation: Evaluation) -> str | None:
    """Why it is not checked, unless the overstatement tells."""
    results = evaluation.indicators
    if missing := [code for code in results if results[code].status == "not_measured"]:
        return f"{', '.join(missing)} went unmeasured"
    doubts = [each.code for each in evaluation.findings if each.effect == "not_checked"]
    return f"see the finding {doubts[0]}" if doubts else None


def threat_fields(call: Call) -> dict[str, Any]:
    """The fields of an `Evaluation` that state this call's ball."""
    threat = call.threat
    eps = threat.largest_eps if call.has_ball and math.isfinite(threat.largest_eps) else None
    norm = threat.norm if call.has_ball else None
    return {"norm": norm, "eps": eps, "minimum_norm": threat.minimal}


class Totals:
    """`heading` has what is known of the evaluation apart from its results."""

    def __init__(self, heading: Evaluation, thresholds: Thresholds) -> None:
        self.heading, self.thresholds = replace(heading, thresholds=asdict(thresholds)), thresholds
        self.indicators, self.samples = IndicatorTotals(thresholds), Samples()
        self.ledger: Ledger | None = None  # of a program whose scoring we follow
        self.sources: dict[Totals, None] = {}  # whose results it scores in some other way
        self.budget = Budget(thresholds)
        self.counter_attack, self.tested_backward = CounterAttack(self.budget), False
        self.noise: float | None = None  # of the model that decides success
        self.is_stateful = False  # so that scores from the attack's path no longer hold
        self.distances, self._labels = Distances(), labels.LabelCounts()
        self._more_steps: str | None = None
        self._sums: Counter[str] = Counter()
        self._valid_successes = 0.0
        self._faults: dict[str, setup.Fault] = {}
        self._defects: dict[Defect, bool] = {}
        self._findings: dict[str, Finding] = {}
        self._skipped_because: str | None = None
        self._latest_rows = range(0)
        self._fixed_rows: list[range] = []
        self._unfixed_because: str | None = None
        self._amendments: list[Callable[[Evaluation], Evaluation]] = []

    @property
    def calls(self) -> int:
        return self._sums["calls"]

    @property
    def is_invalid(self) -> bool:
        return any(each.effect == "invalid" for each in self.findings())

    @property
    def has_slope(self) -> bool:
        """Whether nothing says that the model's gradient is missing or misleads."""
        stuck = Indicator.UNAVAILABLE_GRADIENTS, Indicator.UNSTABLE_PREDICTIONS
        return not any(map(self.triggers, stuck)) and not self.has("wrong-backward", "obstacle")

    def triggers(self, indicator: Indicator) -> bool:
        return self.indicators.triggers(indicator)

    def has(self, *codes: str) -> bool:
        """Whether any of these findings has been noted."""
        return any(each.code in codes for each in self._findings.values())

    def expect(self, call: Call, has_target: bool) -> None:
        """A call is about to be measured."""
        # A hand-written attack may show only after some calls that it minimises the norm.
        is_news = call.threat.minimal and not self.heading.minimum_norm
        self.indicators.expect(call, has_target, anew=is_news)
        self._more_steps = self._more_steps or call.more_steps
        if not len(self.samples):
            bounds = setup.with_evident_box(call.threat).plain_bounds
            self.heading = replace(self.heading, bounds=bounds)

    def add(self, evidence: Evidence, counts: Counts, valid_successes: float) -> range:
        """Add a measured call. Returns the places of its samples."""
        recording, threat = evidence.recording, evidence.recording.call.threat
        rows = range(len(self.samples), len(self.samples) + len(threat.clean))
        self.samples.add(recording, evidence.outcome, counts[Indicator.SILENT_SUCCESS].flags)
        self._latest_rows = rows
        self.indicators.add(counts, rows)
        self._count_labels(evidence)
        self._sums["calls"] += 1
        self._sums["scored by library"] += len(rows) if evidence.is_scored_by_library else 0
        self._sums["queries"] += recording.queries
        self._sums["unmatched"] += recording.unmatched
        self._valid_successes += valid_successes
        known = self.heading.eps
        eps = max(known, threat.largest_eps) if known else known
        goal, shown = recording.goal, threat_of(recording) or threat
        threat = threat if shown.mask is threat.mask else replace(threat, mask=shown.mask)
        bounds = setup.with_evident_box(threat).plain_bounds
        found: dict[str, Any] = {
            "eps": eps,
            "random_model": evidence.random,
            "bounds": bounds if bounds == self.heading.bounds else None,
            **task_fields(
                recording.call.threat, goal, (evidence.target or recording.call.model).readout
            ),
        }
        if (call := recording.call).stage is not None:  # each call tells more of its ball
            found |= threat_fields(call)
        if not found.items() <= vars(self.heading).items():
            self.heading = replace(self.heading, **found)
        return rows

    @property
    def is_ahead_of_ledger(self) -> bool:
        """Whether a call has been added whose rows the ledger lacks."""
        return len(self.samples) > (self.ledger.rows if self.ledger else 0)

    def open_ledger(self, keys: Iterable[Hashable] | None = None) -> Ledger:
        """Return the ledger, with the latest call's rows. `keys` may tell its samples apart."""
        self.ledger = ledger = self.ledger or Ledger()
        columns = self.samples.columns
        missed_rows = range(ledger.rows, self._latest_rows.start)
        if keys is not None and missed_rows:
            ledger.why_no_accuracy = _ROWS_MISSED
            ledger.add(missed_rows)
        keys = columns["id"][ledger.rows :] if keys is None else keys
        ledger.add(zip(keys, columns["label"][ledger.rows :], strict=True))
        return ledger

    def _count_labels(self, evidence: Evidence) -> None:
        call, goal, outcome = evidence.recording.call, evidence.recording.goal, evidence.outcome
        if not call.labels_predicted:
            width, tags = outcome.returned_scores.shape[1], outcome.tags.get("clean")
            wrong = 1 - outcome.correct if evidence.random else outcome.clean_margin < 0
            own = replace(goal, reject=None) if evidence.target else goal  # as `width` is
            self._labels.add(own, width, outcome.correct, wrong, tags)
            if not goal.targeted and not evidence.random and not self.heading.is_our_attack:
                self._labels.add_margins(outcome.clean_margin, outcome.returned_margin)

    def skip(self, samples: int, code: str, reason: str) -> None:
        """Add a call that was not measured."""
        self._sums.update(calls=1, skipped=samples)
        self._skipped_because = self._skipped_because or reason
        self.note(Finding(code, reason))

    def absorb(self, earlier: Sequence["Totals"]) -> None:
        """These were measured before their calls turned out to be part of training."""
        measured = [each.evaluation() for each in earlier]
        self._sums.update(calls=sum(it.calls for it in measured))
        self._sums.update(skipped=sum(it.samples for it in measured))
        if known := [it for it in measured if it.received_accuracy is not None]:
            calls = counted(sum(each.calls for each in known), "call")
            shares = ", ".join(f"{each.received_accuracy:.1%}" for each in known)
            done = "measured"
            if any(totals._sums["fixed"] for totals in earlier):
                done = "measured and fixed"
            message = f"Before that showed, we {done} {calls}, with an accuracy of {shares}."
            self.note(Finding(TRAINING, message), topic=message)
        changed = sum(totals._sums["changed"] for totals in earlier)
        if changed:
            self._admit(
                f"Our fix had changed the results of {counted(changed, 'call')} by then, "
                f"so this training differs from one without us. {_TO_UNDO}"
            )

    def count_fixed(self) -> None:
        """The program got the latest call's best points."""
        self._sums["fixed"] += 1
        self._fixed_rows.append(self._latest_rows)

    def count_changed(self) -> None:
        """The latest call has returned other points than it would have without us."""
        self._sums["changed"] += 1

    def admit_change(self) -> None:
        """An optimiser has stepped, which we did not foresee when we fixed the calls so far."""
        changed = self._sums["changed"]
        if changed and not self.has(_CHANGED):
            self._admit(
                f"An optimiser stepped after our fix had changed the results of "
                f"{counted(changed, 'call')}. If it trains on them, that training differs from one "
                f"without us. {_TO_UNDO}"
            )

    def _admit(self, message: str) -> None:
        self.note(Finding(_CHANGED, message))
        tell(f"{self.heading.site}: {message}")

    def note_unfixed(self, reason: str, is_probed: bool = True) -> None:
        """The latest call was not fixed, so as not to change a training."""
        what = "not fixed" if is_probed else "neither fixed nor probed"
        self._unfixed_because = self._unfixed_because or f"{what}, because {reason}"

    def _of_fixing(self) -> list[Finding]:
        """Say which calls were not fixed and why, unless the options or the attack tell that."""
        sentences = []
        unfixed = self.calls - self._sums["fixed"]
        if self._unfixed_because:
            verb = "was" if unfixed == 1 else "were"
            sentences.append(f"{counted(unfixed, 'call')} {verb} {self._unfixed_because}.")
        if self._is_partly_fixed:
            sentences.append(partly_fixed(sum(map(len, self._fixed_rows)), len(self.samples)))
        return [Finding(NOT_FIXED, " ".join(sentences))] if sentences else []

    @property
    def _is_partly_fixed(self) -> bool:
        return 0 < self._sums["fixed"] < self.calls

    def note(self, finding: Finding, topic: str | None = None) -> None:
        """Only the first on each topic, by default its code, is kept."""
        self._findings.setdefault(topic or finding.code, finding)

    def revise(self, code: str, message: str | None, effect: Verdict | None = None) -> None:
        """Replace the finding with this code, or with None withdraw it."""
        self._findings.pop(code, None)
        if message:
            self.note(Finding(code, message, effect))

    def note_setup(self, faults: Mapping[str, setup.Fault], defects: Mapping[Defect, bool]) -> None:
        for code, fault in faults.items():
            self._faults[code] = self._faults.get(code, setup.Fault(0)) + fault
        self._defects |= defects

    def amend(self, change: Callable[[Evaluation], Evaluation]) -> None:
        """Change the record until it grows, as it does when a checkpoint is loaded again."""
        samples = len(self.samples)
        self._amendments.append(lambda each: change(each) if each.samples == samples else each)

    def findings(self) -> list[Finding]:
        measured, skipped, fixed = len(self.samples), self._sums["skipped"], self._sums["fixed"] > 0
        valid = 1 - self._valid_successes / max(1, measured)
        found = [setup.finding(*each, measured + skipped, valid) for each in self._faults.items()]
        if measured and skipped:
            found.append(Finding("partial", f"The accuracies leave out {skipped} further samples."))
        found += self._findings.values()
        found += self._of_labels(found)
        return found + [defect_finding(*each, fixed) for each in self._defects.items()]

    def _of_labels(self, others: list[Finding]) -> list[Finding]:
        found = self._labels.finding()
        return [found] if found and _SPOIL_PREDICTIONS.isdisjoint(it.code for it in others) else []

    def _at_the_end(self) -> list[Finding]:
        """Those that hold only if nothing else has turned out to explain what they see."""
        if self.is_invalid:
            return []
        found = [self._labels.unattacked()]
        if self.has_slope:
            found.append(self._labels.raised_accuracy())
            found.append(self.distances.finding(self.heading.norm, self.heading.eps))
        return list(filter(None, found))

    def evaluation(self) -> Evaluation:
        evaluation = self.evaluation_of_rows()
        return self.ledger.applied(evaluation) if self.ledger else evaluation

    def evaluation_of_rows(self) -> Evaluation:
        """Return it with a record for each sample of each call, and with our own scoring."""
        results: dict[str, IndicatorResult] = {}
        so_far = replace(self.heading, indicators=results, fixed=self._sums["fixed"] > 0)
        findings = [*self.findings(), *self._at_the_end(), *self._of_fixing()]
        explained = {it: each.code for each in findings for it in _EXPLAINED.get(each.code, ())}
        for each in Indicator:
            result = self.indicators.result(each, self._skipped_because)
            if result.status == "triggered" and each in explained:
                result = IndicatorResult("not_applicable", reason=f"{explained[each]} explains it")
            results[each.code] = rule_of(each).explain(result, so_far)
        records = {column: list(values) for column, values in self.samples.columns.items()}
        if self._is_partly_fixed:
            records = as_received(records, chain.from_iterable(self._fixed_rows))
        evaluation = with_findings(
            so_far,
            findings,
            samples=len(self.samples) or self._sums["skipped"],
            accuracy=Accuracy.of(records),
            scored_by=self._scored_by(),
            fixed=self._sums["fixed"] == self.calls > 0,
            curves=self.samples.curves(),
            pictures=self.samples.pictures(),
            records=records | self.indicators.columns(len(self.samples)),
            own_queries=self.budget.scoring + self.budget.spent,
            **{name: self._sums[name] for name in ("calls", "queries", "unmatched")},
        )
        evaluation = self._advised(evaluation)
        if evaluation.verdict == "not_checked":
            evaluation = replace(evaluation, reason=self._skipped_because or _doubt(evaluation))
        for amend in self._amendments:
            evaluation = amend(evaluation)
        return evaluation

    def examples(self) -> dict[int, np.ndarray]:
        """The recovered examples, by their samples' places in the `evaluation`."""
        examples = dict(self.samples.examples)
        return self.ledger.renumbered(examples) if self.ledger else examples

    def _scored_by(self) -> ScoredBy | None:
        if not len(self.samples):
            return None
        is_librarys = self._sums["scored by library"] == len(self.samples)
        return "library" if is_librarys and not self._is_partly_fixed else "ioaf"

    def _advised(self, evaluation: Evaluation) -> Evaluation:
        """With the code that answers each failure, and without causes that explain none."""
        failed = evaluation.verdict == "unreliable" or self.has("wrong-backward")
        shown = (it for it in evaluation.findings if failed or it.code not in causes.SUGGESTIVE)
        findings = [advice.completed(each, evaluation, self._more_steps) for each in shown]
        indicators = dict(evaluation.indicators)
        for code in evaluation.triggered:
            words = advice.for_indicator(BY_CODE[code], evaluation, self._more_steps)
            if code == Indicator.SILENT_SUCCESS.code and self._unfixed_because:
                words = words if evaluation.epoch else _TO_FIX
            indicators[code] = replace(indicators[code], advice=words)
        return replace(evaluation, findings=findings, indicators=indicators)
